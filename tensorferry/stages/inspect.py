"""Describe a checkpoint."""

import hashlib
from functools import partial
from typing import Any

import msgspec

from tensorferry import boxes
from tensorferry.checkpoint import Array, name_of
from tensorferry.dtypes import NAMES, as_bytes
from tensorferry.errors import storage_errors
from tensorferry.machine import gc_paused, memory_budget
from tensorferry.parallel import Job, Runner
from tensorferry.readers import open_checkpoint
from tensorferry.tensor import Stored
from tensorferry.types import PathLike, Result


def inspect(path: PathLike, *, step: int | None = None, item: str | None = None, sha256: bool = False) -> Result:
    """What is at `path`, from metadata alone. `sha256` reads the data too, and adds each tensor's digest."""
    with storage_errors(), gc_paused():
        checkpoint = open_checkpoint(path, step=step, item=item)
        tensors: dict[str, dict[str, Any]] = {}
        other, jobs = {}, []
        for leaf_path, leaf in checkpoint.leaves.items():
            if not isinstance(leaf, Array):
                other[name_of(leaf_path)] = msgspec.to_builtins(leaf)
                continue
            tensors[name_of(leaf_path)] = described = _describe(leaf)
            if sha256:
                tensor = leaf.tensor
                assert isinstance(tensor, Stored)
                jobs.append(Job(partial(_add_digest, described, tensor), tensor.bytes_in(boxes.whole(_band(tensor)))))
        Runner(memory_budget()).run(jobs)
    return {
        "format": checkpoint.format,
        "uri": checkpoint.uri,
        "step": checkpoint.step,
        "item": checkpoint.item,
        "bytes": sum(each["bytes"] for each in tensors.values()),
        "tensors": tensors,
        "other": other,
        "files": list(checkpoint.side_files),
        "metadata": checkpoint.metadata,
        "provenance": checkpoint.provenance,
    }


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
    if leaf.key_impl is not None:
        described["key_impl"] = leaf.key_impl
    return described


def _band(tensor: Stored) -> boxes.Shape:
    """The smallest contiguous cell of the tensor that is made of whole chunks."""
    first_wide = next((axis for axis, size in enumerate(tensor.chunk) if size > 1), len(tensor.shape))
    return (*tensor.chunk[: first_wide + 1], *(max(size, 1) for size in tensor.shape[first_wide + 1 :]))


def _add_digest(described: dict[str, Any], tensor: Stored) -> None:
    digest = hashlib.sha256()
    for box in boxes.tiles(boxes.whole(tensor.shape), _band(tensor)):
        digest.update(as_bytes(tensor.read(box)).data)
    described["sha256"] = digest.hexdigest()
