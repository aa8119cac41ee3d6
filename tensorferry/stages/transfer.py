"""What `convert` and `export` share: plan a checkpoint made from another, and publish it unless it is already there."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from xxhash import xxh3_128

from tensorferry.checkpoint import Checkpoint, name_of
from tensorferry.derived import Expected
from tensorferry.dtypes import NAMES
from tensorferry.errors import DestinationError, RequestError, StorageError, TensorferryError
from tensorferry.layouts.base import CONFIG
from tensorferry.layouts.lora import PEFT_WEIGHTS
from tensorferry.layouts.translation import Translation
from tensorferry.machine import memory_budget, worker_count
from tensorferry.readers import native
from tensorferry.report import record
from tensorferry.serializer import data_files, scratch, shares, writer
from tensorferry.serializer.executor import drain
from tensorferry.serializer.joint import Share
from tensorferry.serializer.shares import Part
from tensorferry.serializer.writer import Output, SoleOutput
from tensorferry.stages.budget import working_budget
from tensorferry.stages.occupancy import require_writable
from tensorferry.stages.publish import publish
from tensorferry.stages.requests import ConvertRequest, ExportRequest
from tensorferry.storage.gcs.path import GcsPath
from tensorferry.storage.local import local_path
from tensorferry.storage.paths import AnyPath, destination_path, is_within, source_path
from tensorferry.team.protocol import Team
from tensorferry.tensor import sources
from tensorferry.types import Progress, Result

_VALUES_VERSION = "0.1.0"  # the last release that changed what a conversion computes; earlier results are not reused


def transfer(
    request: ConvertRequest | ExportRequest,
    inputs: list[Checkpoint],
    translation: Translation,
    *,
    recipe: object,
    provenance: dict[str, Any],
    max_file_bytes: int | None = None,
    base_path: AnyPath | None = None,
    dry_run: bool = False,
    team: Team | None = None,
    check: Callable[[AnyPath], None] | None = None,
    progress: Progress | None = None,
) -> Result:
    """`inputs` starts with the source. `recipe` is everything else, as JSON, that decides the tensors' values."""
    started, source = time.monotonic(), inputs[0]
    destination = destination_path(request.destination)
    for each in inputs:
        require_apart(destination_path(each.uri), destination)
    if base_path and is_within(base_path.resolve(), destination):
        raise DestinationError(f"The destination {destination} holds the base. Choose a separate folder.")
    digest = xxh3_128(msgspec.json.encode([_VALUES_VERSION, recipe, max_file_bytes]))
    provenance = provenance | {
        "step": source.step,
        "item": source.item,
        "recipe": digest.hexdigest(),
        "stamps": [each.stamp for each in inputs],
    }
    checkpoint = replace(translation.checkpoint, provenance=provenance)
    record.subject(checkpoint, inputs)
    tensor_count = max(len(source.leaves), len(checkpoint.leaves))
    side_bytes = sum(map(len, checkpoint.side_files.values()))
    budget_bytes, process_bytes = working_budget(memory_budget(request.memory), tensor_count, 2 * side_bytes)
    layout: dict[str, Any] = {"max_file_bytes": max_file_bytes, "plain_file": translation.plain_file}
    planned: SoleOutput | Share
    if team is None:
        planned = writer.prepare(checkpoint, budget_bytes=budget_bytes, **layout)
    else:
        planned = Share(
            team, checkpoint, _own_parts(team, checkpoint, translation), budget_bytes=budget_bytes, **layout
        )
    plan = planned.plan
    scratch_folder = None if request.scratch is None else local_path(request.scratch)
    if plan.scratch_bytes:
        scratch_folder = scratch.choose_folder(scratch_folder, destination, plan.scratch_bytes, plan.write_bytes)

    step, item = translation.inner or (source.step, None)
    sizes = [leaf.tensor.nbytes for leaf in checkpoint.arrays().values()]
    result = {
        "uri": str(destination.joinpath(*map(str, translation.inner or ()))),
        "step": step,
        "item": item,
        "source": provenance["source"],
        "tensors": len(sizes),
        "bytes": sum(sizes),
        "left_out": list(translation.report.left_out),
        "notes": translation.report.notes,
    }

    def commit(output: Output) -> Result:
        written = publish(
            output,
            destination,
            inner=translation.inner,
            overwrite=request.overwrite,
            already_done=partial(_holds, checkpoint, budget_bytes, scratch_folder, compare=not request.overwrite),
            before_writing=partial(drain, translation.report.checks, budget_bytes, scratch_folder),
            check=check,
            scratch=scratch_folder,
            progress=progress,
        )
        return result | {"skipped": not written, "seconds": round(time.monotonic() - started, 3)}

    if isinstance(planned, Share):
        return planned.write(commit, scratch_folder, progress)
    if dry_run:
        described = _describe(planned, inputs, destination, process_bytes)
        pending = {"data_checks": len(translation.report.checks)}
        return result | {"plan": described | pending | {"obstacle": _obstacle(destination, translation, request)}}
    return commit(planned)


def _own_parts(team: Team, checkpoint: Checkpoint, translation: Translation) -> list[Part]:
    ours = data_files.content_of(checkpoint)
    if team.broadcast(ours) != ours:
        raise StorageError(
            f"Hosts 0 and {team.index} see different sources at {checkpoint.provenance['source']}. Either it has just "
            "changed, or they do not share the storage that holds it."
        )
    count = 1 if translation.plain_file == PEFT_WEIGHTS else team.count  # PEFT reads a single file
    tensors = [leaf.tensor for leaf in checkpoint.arrays().values()]
    divided = shares.of_stored(
        tensors, count, may_cut=not translation.plain_file and CONFIG not in checkpoint.side_files
    )
    return divided[team.index] if team.index < count else []


def require_apart(source: AnyPath, destination: AnyPath) -> None:
    if is_within(destination, source) or is_within(source, destination):
        raise DestinationError(f"The destination {destination} overlaps the source {source}. Choose a separate folder.")


def _holds(
    wanted: Checkpoint, budget_bytes: int, scratch_folder: Path | None, folder: AnyPath, *, compare: bool
) -> bool:
    """Whether `folder` is already this conversion's result, undamaged.

    A source that was only copied or touched has another stamp. `compare` then decides by the values.
    """
    try:
        existing = native.read(folder)
        same_source = existing.provenance.get("stamps") == wanted.provenance["stamps"]
        if (
            existing.provenance.get("recipe") != wanted.provenance["recipe"]
            or not (same_source or compare)
            or existing.metadata != wanted.metadata
            or dict(existing.side_files) != wanted.side_files
            or _meanings(existing) != _meanings(wanted)
        ):
            return False
        arrays, differs = wanted.arrays(), DestinationError()
        tensors = [
            leaf.tensor if same_source else Expected(arrays[path].tensor, leaf.tensor, differs)
            for path, leaf in existing.arrays().items()
        ]
        drain(tensors, budget_bytes, scratch_folder)
    except (StorageError, RequestError):  # which say nothing of what is there
        raise
    except TensorferryError:
        return False
    return True


def _meanings(checkpoint: Checkpoint) -> dict[Any, Any]:
    """What each leaf is, apart from its numbers."""
    return checkpoint.leaves | {path: (a.kind, a.key_impl, a.composite) for path, a in checkpoint.arrays().items()}


def _describe(output: SoleOutput, inputs: list[Checkpoint], destination: AnyPath, process_bytes: int) -> Result:
    plan = output.plan
    names = {leaf.tensor: name_of(path) for each in inputs for path, leaf in each.arrays().items()}
    mapping = {
        entry.name: {
            "from": list(dict.fromkeys(names[source] for source in sources(entry.tensor) if source in names)),
            "dtype": NAMES[entry.tensor.dtype],
            "shape": list(entry.tensor.shape),
            "file": output.file_names[entry.file],
        }
        for entry in plan.entries
    }
    largest_job = max((write.work_bytes for phase in plan.phases for write in phase.writes), default=0)
    job_bytes = worker_count() * (plan.cache_bytes + 2 * largest_job)
    # A bucket is given as many threads as the budget allows.
    is_remote = any(isinstance(path, GcsPath) for path in (destination, *(source_path(each.uri) for each in inputs)))
    return {
        "mapping": mapping,
        "files": {name: file.size for name, file in zip(output.file_names, plan.files, strict=True)},
        "side_files": list(output.checkpoint.side_files),
        "read_bytes": plan.read_bytes,
        "write_bytes": plan.write_bytes,
        "scratch_bytes": plan.scratch_bytes,
        "budget_bytes": plan.budget_bytes,
        "peak_memory_bytes": process_bytes + (plan.budget_bytes if is_remote else min(plan.budget_bytes, job_bytes)),
    }


def _obstacle(destination: AnyPath, translation: Translation, request: ConvertRequest | ExportRequest) -> str | None:
    try:
        require_writable(destination, translation.inner, overwrite=request.overwrite)
    except DestinationError as error:
        return str(error)
    return None
