"""Load a checkpoint as a pytree."""

from collections.abc import Sequence
from typing import Any

from tensorferry.errors import storage_errors
from tensorferry.loaders import trees
from tensorferry.machine import gc_paused, memory_budget
from tensorferry.readers import open_checkpoint
from tensorferry.types import PathLike


def load(
    path: PathLike,
    like: Any = None,
    *,
    step: int | None = None,
    item: str | None = None,
    select: str | Sequence[str] | None = None,
) -> Any:
    """Read a Tensorferry, Orbax or safetensors checkpoint. The arrays are ready, and alias no file.

    Without `like`, the tree is made of dicts, lists and tuples, and each array has its saved sharding where this
    process's devices allow it. `like` is a pytree of arrays or `jax.ShapeDtypeStruct`s whose containers, dtypes and
    shardings the result takes. `select` keeps the names that match one of its globs, or have a parent that does.
    """
    patterns = [select] if isinstance(select, str) else select or ()
    with storage_errors(), gc_paused():
        return trees.restore(open_checkpoint(path, step=step, item=item).select(patterns), like, memory_budget())
