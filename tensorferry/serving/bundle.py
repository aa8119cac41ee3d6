"""An export bundle: a checkpoint of the weights, with the program and its description as side files."""

from typing import Any

import jax
import msgspec
import numpy as np

from tensorferry import documents
from tensorferry.casting import change_dtype
from tensorferry.checkpoint import Checkpoint, name_of
from tensorferry.errors import CorruptCheckpointError, RequestError, SourceNotFoundError, storage_errors
from tensorferry.loaders import direct, shardings
from tensorferry.loaders.direct import Target
from tensorferry.machine import memory_budget
from tensorferry.readers import open_checkpoint
from tensorferry.serving import signature, stablehlo
from tensorferry.tensor import Stored
from tensorferry.types import PathLike

PROGRAM = "program.jax_export"
DESCRIPTION = "export.json"


class Description(msgspec.Struct):
    format: str
    function: str
    inputs: list[Any]
    outputs: Any
    platforms: list[str]
    jax_version: str


def describe(exported: jax.export.Exported, function_name: str) -> Description:
    (_, *inputs), _ = jax.tree.unflatten(exported.in_tree, exported.in_avals)
    outputs = signature.describe(jax.tree.unflatten(exported.out_tree, exported.out_avals))
    return Description(
        "stablehlo", function_name, signature.describe(inputs), outputs, list(exported.platforms), jax.__version__
    )


def side_files(exported: jax.export.Exported, description: Description) -> dict[str, bytes]:
    return {PROGRAM: bytes(exported.serialize()), DESCRIPTION: documents.pretty(msgspec.to_builtins(description))}


class ExportedModel:
    """Call it with the inputs that `inputs` describes. Each new input shape compiles once."""

    def __init__(self, exported: jax.export.Exported, weights: tuple[jax.Array, ...], description: Description) -> None:
        self._call, self._weights = jax.jit(exported.call), weights
        self.inputs, self.outputs, self.platforms = description.inputs, description.outputs, description.platforms

    def __call__(self, *inputs: Any) -> Any:
        inputs = jax.tree.map(_narrowed, inputs)
        try:
            return self._call(self._weights, *inputs)
        except (ValueError, TypeError) as error:
            raise RequestError(
                f"The program takes {self.inputs} on {' or '.join(self.platforms)}, and cannot run on "
                f"{signature.describe(list(inputs))} on {jax.default_backend()}: {error}"
            ) from error


def _narrowed(value: Any) -> Any:
    """JAX would wrap a 64-bit integer that does not fit."""
    if isinstance(value, np.ndarray) and (dtype := jax.dtypes.canonicalize_dtype(value.dtype)) != value.dtype:
        return change_dtype(value, dtype, "input") if value.dtype.kind in "iu" else value
    return value


def load_exported(path: PathLike) -> ExportedModel:
    """Load a bundle that `export` wrote, onto the default device. The model's code is not needed."""
    with storage_errors():
        checkpoint = open_checkpoint(path)
        if PROGRAM not in checkpoint.side_files:
            raise SourceNotFoundError(f"{checkpoint.uri} is a checkpoint but not an export: it has no {PROGRAM}.")
        description = documents.decode(checkpoint.side_files[DESCRIPTION], Description, DESCRIPTION)
        program = checkpoint.side_files[PROGRAM]
        try:
            exported = jax.export.deserialize(bytearray(program))
        except Exception as error:  # its checksum holds, so the cause is the JAX version
            raise CorruptCheckpointError(
                f"{checkpoint.uri} was exported with JAX {description.jax_version}, and JAX {jax.__version__} cannot "
                f"read its program ({error}). Export it again: the bundle is itself a checkpoint of the weights."
            ) from error
        return ExportedModel(exported, _load_weights(checkpoint, exported), description)


def _load_weights(checkpoint: Checkpoint, exported: jax.export.Exported) -> tuple[jax.Array, ...]:
    device, targets = shardings.default(), []
    for (path, leaf), abstract in zip(stablehlo.weights_of(checkpoint).items(), exported.in_avals, strict=False):
        assert isinstance(leaf.tensor, Stored)
        if jax.dtypes.canonicalize_dtype(abstract.dtype) != abstract.dtype:
            raise RequestError(f"{checkpoint.uri} was exported with 64-bit weights. Set JAX_ENABLE_X64=1 to run it.")
        targets.append(Target(name_of(path), leaf.tensor, abstract.dtype, device))
    return tuple(direct.load(targets, memory_budget()))
