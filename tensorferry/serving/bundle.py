"""An export bundle: a checkpoint of the weights, with the programs and their description as side files."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
from jax.sharding import Mesh

from tensorferry import documents
from tensorferry.checkpoint import Checkpoint, name_of
from tensorferry.errors import CorruptCheckpointError, RequestError, SourceNotFoundError, storage_errors
from tensorferry.loaders import direct
from tensorferry.machine import memory_budget
from tensorferry.readers import open_checkpoint
from tensorferry.schema import shardings
from tensorferry.serving import placement, signature
from tensorferry.serving.description import DEFAULT, FILE, GRAPH, Description, Interface
from tensorferry.serving.weights import arrays_of, target
from tensorferry.storage.paths import children_of, source_path
from tensorferry.types import PathLike

PROGRAM = "program.jax_export"


def _program_files(names: Sequence[str]) -> dict[str, str]:
    return {name: f"{name}.{PROGRAM}" if position else PROGRAM for position, name in enumerate(names)}


def side_files(programs: Mapping[str, jax.export.Exported], description: Description) -> dict[str, bytes]:
    files = {FILE: description.encode()}
    for name, file in _program_files(list(programs)).items():
        try:
            files[file] = bytes(programs[name].serialize())
        except Exception as error:
            raise RequestError(f"The program of {name} cannot be stored: {type(error).__name__}: {error}") from error
    return files


class Signature:
    """Call it with the inputs that `inputs` describes. Each new input shape compiles once."""

    def __init__(
        self,
        exported: jax.export.Exported,
        weights: tuple[jax.Array, ...],
        mesh: Mesh | None,
        interface: Interface,
        description: Description,
    ) -> None:
        self._call, self._weights, self._mesh = jax.jit(exported.call), weights, mesh
        self._jax_version = description.jax_version
        self.inputs, self.outputs, self.platforms = interface.inputs, interface.outputs, description.platforms

    def __call__(self, *inputs: Any) -> Any:
        inputs = jax.tree.map(signature.narrowed, inputs)
        try:
            if self._mesh is None:
                return self._call(self._weights, *inputs)
            with jax.set_mesh(self._mesh):
                return self._call(self._weights, *inputs)
        except (ValueError, TypeError) as error:
            raise RequestError(
                f"The program takes {self.inputs} on {' or '.join(self.platforms)}, and cannot run on "
                f"{signature.describe(list(inputs))} on {jax.default_backend()}: {error}"
            ) from error
        except jax.errors.JaxRuntimeError as error:
            if self._jax_version != jax.__version__:  # an operation that it calls may have been retired
                error.add_note(f"The program was exported with JAX {self._jax_version}, and this is {jax.__version__}.")
            raise


class ExportedModel:
    """Calling it calls the first of its `signatures`, which `inputs` and `outputs` describe."""

    def __init__(self, signatures: dict[str, Signature]) -> None:
        self.signatures = signatures
        self._first = first = next(iter(signatures.values()))
        self.inputs, self.outputs, self.platforms = first.inputs, first.outputs, first.platforms

    def __call__(self, *inputs: Any) -> Any:
        return self._first(*inputs)


def load_exported(path: PathLike) -> ExportedModel:
    """Load a StableHLO bundle, without the model's code, onto the default device or, if sharded, the first ones."""
    return load(path)


def load(path: PathLike, *, run_on: str | None = None) -> ExportedModel:
    """`run_on` names a platform that stands in for the bundle's first, if the bundle is not for it."""
    with storage_errors():
        checkpoint = _open(path)
        if PROGRAM not in checkpoint.side_files:
            raise SourceNotFoundError(f"{checkpoint.uri} is a checkpoint but not an export: it has no {PROGRAM}.")
        description = documents.decode(_side_file(checkpoint, FILE), Description, FILE)
        interfaces = description.signatures or {DEFAULT: description}
        files = _program_files(list(interfaces))
        programs = {name: _read(checkpoint, file, description.jax_version) for name, file in files.items()}
        if run_on and run_on not in description.platforms:
            platforms = (run_on, *description.platforms[1:])
            programs = {name: dataclasses.replace(each, platforms=platforms) for name, each in programs.items()}
        mesh = _mesh(checkpoint, description.mesh)
        weights = _load_weights(checkpoint, next(iter(programs.values())), mesh)
    return ExportedModel(
        {n: Signature(programs[n], weights, mesh, each, description) for n, each in interfaces.items()}
    )


def _open(path: PathLike) -> Checkpoint:
    try:
        return open_checkpoint(path)
    except SourceNotFoundError:
        folder = source_path(path)
        if folder.is_dir() and any((each / GRAPH).exists() for each in (folder, *children_of(folder, "[0-9]*"))):
            raise RequestError(f"{path} holds a SavedModel. Load a version of it with tf.saved_model.load.") from None
        raise


def _side_file(checkpoint: Checkpoint, name: str) -> bytes:
    if name not in checkpoint.side_files:
        raise CorruptCheckpointError(f"The export {checkpoint.uri} is incomplete: it has no {name}.")
    return checkpoint.side_files[name]


def _read(checkpoint: Checkpoint, file: str, jax_version: str) -> jax.export.Exported:
    program = _side_file(checkpoint, file)
    try:
        exported = jax.export.deserialize(bytearray(program))
        oldest = jax.export.minimum_supported_calling_convention_version
        newest = jax.export.maximum_supported_calling_convention_version
        if not oldest <= (version := exported.calling_convention_version) <= newest:
            raise ValueError(f"its calling convention is {version}, not {oldest} to {newest}")
        exported.mlir_module()  # JAX would not read the StableHLO until the first call
    except Exception as error:  # its checksum holds, so the cause is the JAX version
        raise CorruptCheckpointError(
            f"{checkpoint.uri} was exported with JAX {jax_version}, and JAX {jax.__version__} cannot "
            f"read its program ({error}). Export it again: the bundle is itself a checkpoint of the weights."
        ) from error
    return dataclasses.replace(exported, module_kept_var_idx=_Positions(exported.module_kept_var_idx))


class _Positions(tuple[int, ...]):
    """JAX searches this tuple once for each argument, which is quadratic in a model's tensors."""

    @cached_property
    def _members(self) -> frozenset[int]:
        return frozenset(self)

    def __contains__(self, position: object) -> bool:
        return position in self._members


def _mesh(checkpoint: Checkpoint, axes: placement.Axes) -> Mesh | None:
    if (count := placement.device_count(axes)) > jax.device_count():
        raise RequestError(
            f"{checkpoint.uri} is sharded over {count} devices, as {axes}, and JAX has {jax.device_count()} here. "
            "Run it where there are enough, or export it again with another mesh."
        )
    return placement.concrete(axes, jax.devices()) if axes else None


def _load_weights(checkpoint: Checkpoint, exported: jax.export.Exported, mesh: Mesh | None) -> tuple[jax.Array, ...]:
    device, targets = shardings.default(), []
    for (path, leaf), abstract in zip(arrays_of(checkpoint).items(), exported.in_avals, strict=False):
        if jax.dtypes.canonicalize_dtype(abstract.dtype) != abstract.dtype:
            raise RequestError(f"{checkpoint.uri} was exported with 64-bit weights. Set JAX_ENABLE_X64=1 to run it.")
        try:
            sharding = device if mesh is None else placement.sharding(leaf.sharding, mesh)
        except ValueError:  # it names an axis that the mesh lacks
            sharding = None
        if leaf.tensor.shape != abstract.shape or shardings.if_it_fits(sharding, abstract.shape) is None:
            raise CorruptCheckpointError(f"{name_of(path)!r} in {checkpoint.uri} does not fit the program or its mesh.")
        targets.append(target(path, leaf, abstract.dtype, sharding))
    return tuple(direct.load(targets, memory_budget()))
