"""Load a checkpoint as a pytree."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from tensorferry import selection
from tensorferry.checkpoint import Checkpoint, name_of
from tensorferry.errors import RequestError, UsageError, listing, storage_errors
from tensorferry.loaders import direct, trees, via_safetensors
from tensorferry.machine import gc_paused, memory_budget
from tensorferry.readers import open_checkpoint
from tensorferry.stages.requests import patterns_of
from tensorferry.types import PathLike, Selector

_LOADERS = ("auto", "direct", "safetensors")


def load(
    path: PathLike,
    like: Any = None,
    *,
    step: int | None = None,
    item: str | None = None,
    select: str | Sequence[str] | Mapping[str, Selector | Sequence[Selector | None] | None] | None = None,
    dense: bool = False,
    transform: Callable[[str, Any], Any] | None = None,
    loader: str = "auto",
) -> Any:
    """Read a Tensorferry, Orbax, Flax or safetensors checkpoint. The arrays are ready, and alias no file.

    Without `like`, the tree is made of dicts, lists and tuples, and each array has its saved sharding where the
    devices allow it. `like` is a pytree of arrays or `jax.ShapeDtypeStruct`s whose containers, dtypes and shardings
    the result takes.

    `select` keeps the names that match one of its globs, or have a parent that does. As a mapping, it also gives each
    glob a `Selector` for each dimension, or None for the whole tensor. `dense` makes sparse tensors dense.
    `transform(name, tensor)` is called as each tensor arrives, and its result takes the tensor's place.
    """
    if (chosen := str(loader).strip().lower()) not in _LOADERS:
        raise UsageError(f"loader must be one of {', '.join(_LOADERS)}, not {loader!r}.")
    cautious = chosen == "safetensors" or (chosen == "auto" and via_safetensors.is_pathways())
    patterns = patterns_of(select)
    with storage_errors(), nullcontext() if transform else gc_paused():
        checkpoint = open_checkpoint(path, step=step, item=item).select(patterns)
        selections = _selections(checkpoint, select) if isinstance(select, Mapping) else {}
        if cautious:
            checkpoint = via_safetensors.through_library(checkpoint)
        options = trees.Options(selections, dense, transform, via_safetensors.stream if cautious else direct.stream)
        return trees.restore(checkpoint, like, memory_budget(), options)


def _selections(checkpoint: Checkpoint, select: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
    """The selectors for each name."""
    given = {pattern: selectors for pattern, value in select.items() if (selectors := selection.per_dimension(value))}
    found = {}
    for path, patterns in checkpoint.matches(list(given)):
        if len(patterns) > 1:
            raise RequestError(f"select gives {name_of(path)!r} two selections, by {listing(patterns)}.")
        found[name_of(path)] = given[patterns[0]]
    return found
