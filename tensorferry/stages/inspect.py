"""Describe a checkpoint."""

from collections.abc import Sequence
from typing import Any

import msgspec

from tensorferry import __version__
from tensorferry.checkpoint import Array, Checkpoint, name_of
from tensorferry.dtypes import NAMES
from tensorferry.errors import DestinationError, storage_errors
from tensorferry.machine import gc_paused, memory_budget
from tensorferry.readers import beside_item, open_checkpoint
from tensorferry.report import contents, page
from tensorferry.stages import digests
from tensorferry.stages.budget import working_budget
from tensorferry.stages.requests import patterns_of
from tensorferry.storage.paths import AnyPath, destination_path, replace_file
from tensorferry.tensor import Stored
from tensorferry.types import PathLike, Progress, Result


def inspect(
    path: PathLike,
    *,
    step: int | None = None,
    item: str | None = None,
    select: str | Sequence[str] | None = None,
    sha256: bool = False,
    memory: int | str | None = None,
    scratch: PathLike | None = None,
    html: PathLike | None = None,
    progress: Progress | None = None,
) -> Result:
    """What is at `path`, from metadata alone. `sha256` reads the data too, and adds each tensor's digest.

    `html` is a file to write the report to. See docs/report.md.
    """
    requested_bytes = memory_budget(memory)
    with storage_errors(), gc_paused():
        checkpoint = open_checkpoint(path, step=step, item=item).select(patterns_of(select))
        beside, arrays = beside_item(checkpoint), checkpoint.arrays()
        tensors = {name_of(at): _describe(leaf) for at, leaf in arrays.items()}
        other = {name_of(at): msgspec.to_builtins(leaf) for at, leaf in checkpoint.leaves.items() if at not in arrays}
        if html is not None:
            _write_report(checkpoint, destination_path(html))
        if sha256:
            stored = [leaf.tensor for leaf in arrays.values() if isinstance(leaf.tensor, Stored)]
            found = digests.sha256(stored, working_budget(requested_bytes, len(stored))[0], scratch, progress)
            for described, digest in zip(tensors.values(), found, strict=True):
                described["sha256"] = digest
    return {
        "format": checkpoint.format,
        "uri": checkpoint.uri,
        "step": checkpoint.step,
        "item": checkpoint.item,
        "bytes": sum(each["bytes"] for each in tensors.values()),
        "tensors": tensors,
        "other": other,
        "files": list(checkpoint.side_files),
        "beside": sorted([*beside.files, *beside.others]),
        "metadata": checkpoint.metadata,
        "provenance": checkpoint.provenance,
    }


def _write_report(checkpoint: Checkpoint, file: AnyPath) -> None:
    if file.is_dir() or (file.exists() and not file.name.lower().endswith((".html", ".htm"))):
        raise DestinationError(f"{file} already exists and is not an .html file. Choose another name for the page.")
    where = {"uri": checkpoint.uri, "step": checkpoint.step, "item": checkpoint.item}
    document = {"stage": "inspect", "version": __version__, "result": where} | contents.of(checkpoint)
    replace_file(file, page.render(document))


def _describe(leaf: Array) -> dict[str, Any]:
    tensor = leaf.tensor
    described = {
        "dtype": NAMES[tensor.dtype],
        "shape": list(tensor.shape),
        "bytes": tensor.nbytes,
        "kind": leaf.kind.value,
    }
    if leaf.sharding is not None:
        described["sharding"] = msgspec.json.decode(msgspec.json.encode(leaf.sharding))
    if leaf.composite is not None:
        described["part_of"] = {"kind": leaf.composite.kind.value, "shape": list(leaf.composite.shape)}
    if leaf.key_impl is not None:
        described["key_impl"] = leaf.key_impl
    return described
