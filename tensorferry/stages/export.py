"""Export a JAX function and a checkpoint as a StableHLO bundle. The weights are streamed, never loaded."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec

from tensorferry.checkpoint import Array, Checkpoint
from tensorferry.dtypes import parse_floating_dtype
from tensorferry.errors import RequestError, TensorferryError, storage_errors
from tensorferry.layouts.keep import cast_leaves
from tensorferry.layouts.translation import Translation
from tensorferry.readers import open_checkpoint
from tensorferry.serving import bundle, signature, stablehlo
from tensorferry.stages import functions, requests
from tensorferry.stages.requests import ExportRequest
from tensorferry.stages.transfer import transfer
from tensorferry.types import PathLike, Progress, Result


def export(
    source: PathLike,
    destination: PathLike,
    *,
    function: str | Callable[..., Any],
    inputs: Sequence[Any],
    arguments: Mapping[str, Any] | None = None,
    platforms: Sequence[str] | None = None,
    step: int | None = None,
    item: str | None = None,
    select: str | Sequence[str] | None = None,
    dtype: Any = None,
    memory: int | str | None = None,
    scratch: PathLike | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Result:
    """Export `function(tree, *inputs, **arguments)`, where `tree` is what `load(source)` would return.

    `function` is a callable or an import path. Each of `inputs` is text such as `"int32[batch, 128]"`, in which a name
    is a symbolic size, or a `jax.ShapeDtypeStruct`, or a dict or list of those. See docs/export.md.
    """
    fields = dict(locals())
    del fields["progress"]
    fields["inputs"] = signature.describe(inputs)
    if callable(function):
        fields["function"] = getattr(function, "__qualname__", type(function).__qualname__)
    return run(requests.build(ExportRequest, **fields), progress, function if callable(function) else None)


def run(request: ExportRequest, progress: Progress | None = None, function: Callable[..., Any] | None = None) -> Result:
    dtype = None if request.dtype is None else parse_floating_dtype(request.dtype)
    function = partial(function or functions.resolve(request.function), **request.arguments)
    inputs = signature.parse(request.inputs)
    with storage_errors():
        source = open_checkpoint(request.source, step=request.step, item=request.item)
        leaves = cast_leaves(source.select(request.patterns), dtype).leaves
        # The program runs on one device, wherever the weights were trained.
        placeless = {
            p: msgspec.structs.replace(v, sharding=None) if isinstance(v, Array) else v for p, v in leaves.items()
        }
        try:
            exported = stablehlo.trace(function, Checkpoint(placeless), inputs, request.platforms)
            description = bundle.describe(exported, request.function)
            files = bundle.side_files(exported, description)
        except TensorferryError:
            raise
        except Exception as error:
            raise RequestError(
                f"{request.function} cannot be exported on {request.inputs} with the weights in {source.uri}: "
                f"{type(error).__name__}: {error}"
            ) from error
        result = transfer(
            request,
            [source],
            Translation(Checkpoint(placeless, metadata=source.metadata, side_files=files)),
            recipe=[request.patterns, str(dtype)],
            provenance={"source": source.uri, "function": request.function},
            progress=progress,
        )
    return result | {"inputs": description.inputs, "outputs": description.outputs, "platforms": description.platforms}
