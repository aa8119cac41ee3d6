"""A conversion with no target layout, which keeps the tree."""

from dataclasses import replace

import msgspec

from tensorferry.checkpoint import Checkpoint, name_of
from tensorferry.derived import cast
from tensorferry.dtypes import DType
from tensorferry.layouts import huggingface, lora
from tensorferry.layouts.base import CONFIG
from tensorferry.layouts.report import Report
from tensorferry.layouts.translation import Options, Translation
from tensorferry.types import TensorKind


def cast_leaves(checkpoint: Checkpoint, dtype: DType | None) -> Checkpoint:
    """Cast the floating tensors. A Python float, such as a learning rate, is not a tensor."""
    leaves = dict(checkpoint.leaves)
    for path, leaf in checkpoint.arrays().items() if dtype is not None else ():
        if leaf.kind is not TensorKind.SCALAR:
            leaves[path] = msgspec.structs.replace(leaf, tensor=cast(leaf.tensor, dtype, name_of(path)))
    return replace(checkpoint, leaves=leaves)


def keep_tree(source: Checkpoint, options: Options, *, is_whole: bool) -> Translation:
    """A Hugging Face or PEFT folder stays one that its library loads, unless its names were changed."""
    result, base, report = cast_leaves(source, options.dtype), options.base, Report()
    tensors = {name_of(path): leaf.tensor for path, leaf in result.arrays().items()}
    if base is None:
        files = dict(source.side_files)
    elif CONFIG in source.side_files and is_whole:
        if options.source_family is not None:
            huggingface.check_against_config(tensors, base.config, options.source_family, report)
        files = base.beside(tensors.values())
    else:
        files = base.remembered()
    checkpoint = Checkpoint(result.leaves, metadata=source.metadata, side_files=files)
    return Translation(checkpoint, plain_file=lora.PEFT_WEIGHTS if lora.PEFT_CONFIG in files else None, report=report)
