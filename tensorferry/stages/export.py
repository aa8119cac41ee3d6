"""Export JAX functions and a checkpoint for serving, as a StableHLO bundle or a TensorFlow SavedModel."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import msgspec
from xxhash import xxh3_128

import tensorferry
from tensorferry.checkpoint import Checkpoint
from tensorferry.dtypes import parse_floating_dtype
from tensorferry.errors import RequestError, UsageError, storage_errors
from tensorferry.layouts.translation import Translation
from tensorferry.limits import MAX_PROGRAM_ARGUMENTS
from tensorferry.machine import gc_paused, memory_budget
from tensorferry.readers import open_checkpoint
from tensorferry.report import record
from tensorferry.serving import bundle, chain, description, placement, saved_model, signature, stablehlo, tf_writer
from tensorferry.serving.chain import Chain, Definition
from tensorferry.serving.description import Description, Interface
from tensorferry.serving.extra import tensorflow
from tensorferry.serving.validation import Subject, Validation
from tensorferry.serving.weights import Weights, arrays_of
from tensorferry.stages import requests, versions
from tensorferry.stages.requests import ExportRequest
from tensorferry.stages.signatures import FIELDS, definitions
from tensorferry.stages.transfer import require_apart, transfer
from tensorferry.storage.local import local_path
from tensorferry.storage.paths import create_files, destination_path
from tensorferry.types import PathLike, Progress, Result

_FORMATS = {"stablehlo": "stablehlo", "savedmodel": "saved_model"}


def export(
    source: PathLike,
    destination: PathLike,
    *,
    function: str | Callable[..., Any] | None = None,
    inputs: Any = None,
    arguments: Mapping[str, Any] | None = None,
    preprocessors: Any = None,
    postprocessors: Any = None,
    constraints: str | Sequence[str] | None = None,
    examples: Any = None,
    signatures: PathLike | Mapping[str, Mapping[str, Any]] | None = None,
    format: str | None = None,
    platforms: str | Sequence[str] | None = None,
    mesh: Any = None,
    shardings: Mapping[str, Any] | None = None,
    version: int | None = None,
    validate: bool = True,
    atol: float | None = None,
    step: int | None = None,
    item: str | None = None,
    select: str | Sequence[str] | None = None,
    dtype: Any = None,
    memory: int | str | None = None,
    scratch: PathLike | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Result:
    """Export `function(tree, *inputs, **arguments)` between its processors. `tree` is what `load(source)` would return.

    `function` is a callable or an import path. Each of `inputs` is text such as `"int32[batch, 128]"`, in which a name
    is a symbolic size, or a `jax.ShapeDtypeStruct`, or a dict or list of those. `format` is `stablehlo` or
    `saved_model`. The export is run in a fresh process and compared with the function before it is published.
    See docs/export.md.
    """
    fields = dict(locals())
    del fields["progress"]
    given = {name: fields.pop(name) for name in FIELDS}, fields.pop("signatures")
    fields["mesh"] = getattr(mesh, "shape", mesh)
    if isinstance(shardings, Mapping):
        specs = {glob: getattr(each, "spec", each) for glob, each in shardings.items()}
        fields["shardings"] = {glob: list(each) if isinstance(each, jax.P) else each for glob, each in specs.items()}
    return _export(requests.build(ExportRequest, **fields), *given, progress)


def run(request: ExportRequest, progress: Progress | None = None) -> Result:
    return _export(request, {name: getattr(request, name) for name in FIELDS}, request.signatures, progress)


@gc_paused()
def _export(request: ExportRequest, default: Mapping[str, Any], signatures: Any, progress: Progress | None) -> Result:
    started = time.monotonic()
    record.phase("Read metadata and plan")
    format = _FORMATS.get(re.sub(r"[\s_-]", "", request.format.lower()))
    if format is None:
        raise UsageError(f"format must be {' or '.join(_FORMATS.values())}, not {request.format!r}.")
    if request.atol is not None and not request.atol >= 0:
        raise UsageError(f"atol must be 0 or more, not {request.atol}.")
    dtype = None if request.dtype is None else parse_floating_dtype(request.dtype)
    memory_budget(request.memory)
    here = [jax.export.default_export_platform(), *["cpu"] * (format == "saved_model")]
    platforms = stablehlo.parse_platforms(request.platforms) or stablehlo.parse_platforms(here)
    wanted = definitions(default, signatures)
    with storage_errors():
        source = open_checkpoint(request.source, step=request.step, item=request.item).select(request.patterns)
        axes = placement.parse_mesh(request.mesh, source)
        _require_suits(format, request, wanted, axes)
        if format == "stablehlo":
            _require_few_arguments(source, wanted)
        weights = Weights(source, dtype, axes, request.shardings)
        record.phase("Trace and lower")
        chains = [chain.prepare(definition, weights) for definition in wanted]
        write = _write_bundle if format == "stablehlo" else _write_saved_model
        result, described, validation = write(request, weights, chains, platforms, progress)
    return result | {
        "format": format,
        "inputs": described.inputs,
        "outputs": described.outputs,
        "platforms": platforms,
        "signatures": msgspec.to_builtins(described.signatures),
        "validation": validation and validation.report,
        "notes": validation.notes if validation else [],
        "seconds": round(time.monotonic() - started, 3),
    }


def _require_suits(format: str, request: ExportRequest, wanted: list[Definition], axes: placement.Axes) -> None:
    if format == "saved_model":
        tensorflow()
        if placement.device_count(axes) > 1:
            raise RequestError(f"A SavedModel runs on one device, not on {axes}. Give each axis the size 1.")
    elif request.version is not None:
        raise UsageError("version numbers a SavedModel, so it needs format='saved_model'.")
    elif names := [name for definition in wanted for name in definition.tensorflow_processors]:
        raise RequestError(
            f"{names[0]} is a TensorFlow processor, which StableHLO cannot hold. "
            "Export a SavedModel, with format='saved_model'."
        )


def _require_few_arguments(source: Checkpoint, wanted: list[Definition]) -> None:
    count = len(arrays_of(source)) + max(len(jax.tree.leaves(each.inputs)) for each in wanted)
    if count > MAX_PROGRAM_ARGUMENTS:
        raise RequestError(
            f"The tensors of {source.uri} and the inputs are {count:,} arguments, and JAX can store a program with at "
            f"most {MAX_PROGRAM_ARGUMENTS:,}. Select the tensors that the function uses, or stack layers and experts."
        )


def _write_bundle(
    request: ExportRequest, weights: Weights, chains: list[Chain], platforms: list[str], progress: Progress | None
) -> tuple[Result, Description, Validation | None]:
    """The weights are streamed into the bundle. Only validation loads them."""
    source, programs, interfaces, subjects = weights.source, {}, {}, []
    for each in chains:
        name, [link] = each.definition.name, each.segments
        programs[name] = stablehlo.lower(link, weights, platforms, each.definition.constraints)
        texts = signature.describe([list(each.inputs), each.outputs])
        interfaces[name] = Interface(each.definition.function_name, *texts)
        subjects.append(Subject(each, [programs[name]]))
    described = description.of(
        interfaces, format="stablehlo", platforms=platforms, jax_version=jax.__version__, mesh=weights.axes
    )
    validation = Validation(subjects, weights, described, request.atol) if request.validate else None
    result = transfer(
        request,
        [source],
        Translation(replace(weights.checkpoint, side_files=bundle.side_files(programs, described))),
        recipe=[request.patterns, str(weights.dtype)],
        provenance={"source": source.uri, "function": described.function},
        check=validation,
        progress=progress,
    )
    if validation and result["skipped"]:  # it may have been written unchecked
        validation(result["uri"])
    return result, described, validation


def _write_saved_model(
    request: ExportRequest, weights: Weights, chains: list[Chain], platforms: list[str], progress: Progress | None
) -> tuple[Result, Description, Validation | None]:
    source, base = weights.source, destination_path(request.destination)
    require_apart(destination_path(source.uri), base)
    programs = [saved_model.Program(each, weights, platforms) for each in chains]
    described = description.of(
        {each.chain.definition.name: each.interface for each in programs},
        format="saved_model",
        platforms=platforms,
        jax_version=jax.__version__,
        tensorflow_version=tensorflow().__version__,
    )
    subjects = [Subject(each.chain, each.lowered, each.named_inputs, saved_model.named_outputs) for each in programs]
    validation = Validation(subjects, weights, described, request.atol) if request.validate else None
    content = [xxh3_128(part).hexdigest() for each in programs for part in each.content]
    recipe = [tensorferry.__version__, source.stamp, request.patterns, str(weights.dtype), described, content]
    size_bytes = sum(array.size * array.dtype.itemsize for array in weights.abstract)

    record.subject(replace(weights.checkpoint, provenance={"function": described.function}), [source])

    def build(folder: Path) -> None:
        record.phase("Read and write")
        tf_writer.write(programs, weights, folder, progress)
        create_files(folder, {f"{versions.EXTRAS}/{description.FILE}": described.encode()})

    folder, written = versions.publish(
        base,
        request.version,
        recipe=xxh3_128(msgspec.json.encode(recipe)).hexdigest(),
        size_bytes=size_bytes,
        overwrite=request.overwrite,
        scratch=None if request.scratch is None else local_path(request.scratch),
        build=build,
        check=validation or (lambda _: None),
    )
    result = {"uri": str(folder), "version": int(folder.name), "step": source.step, "item": None, "source": source.uri}
    amounts: Result = {"tensors": len(weights.abstract), "bytes": size_bytes, "left_out": [], "skipped": not written}
    return result | amounts, described, validation
