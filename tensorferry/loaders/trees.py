"""Decide what each leaf becomes, load the tensors, and rebuild the tree."""

from functools import cache
from typing import Any

import jax
import numpy as np

from tensorferry.checkpoint import Array, Checkpoint, Constant, TreePath, by_name, name_of, nest
from tensorferry.dtypes import FLOATING, NAMES, DType
from tensorferry.errors import MappingError, listing
from tensorferry.loaders import direct, shardings
from tensorferry.loaders.direct import Target
from tensorferry.schema import SCHEMAS, pytree, schema_for
from tensorferry.schema.base import TensorSchema
from tensorferry.schema.prng_key import is_key
from tensorferry.tensor import Stored
from tensorferry.types import TensorKind


def restore(checkpoint: Checkpoint, like: Any, budget_bytes: int) -> Any:
    """The checkpoint as dicts, lists and tuples, or in the containers of `like` if that is not None."""
    templates = {} if like is None else _match(checkpoint, like)
    choose = _Chooser()
    arrays = checkpoint.arrays()
    chosen = [choose(name_of(path), leaf, templates.get(path)) for path, leaf in arrays.items()]
    loaded = direct.load([target for _, target in chosen], budget_bytes)
    decoded = (schema.decode(leaf, a) for leaf, (schema, _), a in zip(arrays.values(), chosen, loaded, strict=True))
    values = [
        (path, next(decoded) if isinstance(leaf, Array) else leaf.value()) for path, leaf in checkpoint.leaves.items()
    ]
    if like is None:
        return nest(values)
    named = {name_of(path): value for path, value in values}
    return pytree.map_leaves(lambda path, leaf: leaf if pytree.is_empty(leaf) else named[name_of(path)], like)


def _match(checkpoint: Checkpoint, like: Any) -> dict[TreePath, Any]:
    """The leaf of `like` for each saved one. They are matched by name, and empty nodes on either side are ignored."""
    wanted: dict[str, Any] = {}

    def collect(path: TreePath, leaf: Any) -> Any:
        if not pytree.is_empty(leaf):
            wanted[name_of(path)] = leaf
        return leaf

    pytree.map_leaves(collect, like)
    leaves = checkpoint.leaves
    saved = by_name(path for path, leaf in leaves.items() if isinstance(leaf, Array) or leaf.kind == "string")
    problems = []
    if missing := [name for name in wanted if name not in saved]:
        problems.append(f"The checkpoint lacks {listing(missing)}.")
    if extra := [name for name in saved if name not in wanted]:
        problems.append(f"`like` lacks {listing(extra)}; to load only a part, pass `select`.")
    if mixed := [
        n for n, p in saved.items() if n in wanted and isinstance(leaves[p], Constant) != isinstance(wanted[n], str)
    ]:
        problems.append(f"Only one of them has a string at {listing(mixed)}.")
    if problems:
        raise MappingError(f"`like` does not match {checkpoint.uri}. {' '.join(problems)}")
    return {path: wanted[name] for name, path in saved.items()}


class _Chooser:
    """Picks a leaf's schema, dtype and sharding: from its template where that says, else as it was saved."""

    def __init__(self) -> None:
        default = shardings.default()
        self._saved_sharding = cache(lambda saved: shardings.restore(saved) or default)
        self._jax_has = cache(lambda dtype: jax.dtypes.canonicalize_dtype(dtype) == dtype)

    def __call__(self, name: str, leaf: Array, template: Any) -> tuple[TensorSchema, Target]:
        tensor, schema, dtype, sharding = leaf.tensor, SCHEMAS[leaf.kind], leaf.tensor.dtype, None
        assert isinstance(tensor, Stored)
        if template is not None:
            schema, dtype, sharding = _from_template(name, leaf, template)
        # Without jax_enable_x64, JAX would silently narrow 64-bit values. They come back as NumPy arrays instead.
        on_device = schema.on_device and self._jax_has(dtype)
        return schema, Target(
            name, tensor, dtype, (sharding or self._saved_sharding(leaf.sharding)) if on_device else None
        )


def _from_template(name: str, leaf: Array, template: Any) -> tuple[TensorSchema, DType, jax.sharding.Sharding | None]:
    tensor, sharding = leaf.tensor, shardings.concrete(getattr(template, "sharding", None))
    schema, shape = schema_for(template) or SCHEMAS[TensorKind.DENSE], tuple(getattr(template, "shape", ()))
    if schema is SCHEMAS[TensorKind.SCALAR]:
        dtype = tensor.dtype
    elif not hasattr(template, "dtype"):
        raise MappingError(f"{name!r} in `like` is a {type(template).__qualname__}, which has no shape and dtype.")
    elif is_key(template) != (leaf.kind is TensorKind.PRNG_KEY):
        raise MappingError(f"{name!r} is a typed PRNG key in only one of `like` and the checkpoint.")
    elif is_key(template):
        if template.dtype != jax.random.key(0, impl=leaf.key_impl).dtype:
            raise MappingError(
                f"The key {name!r} is {leaf.key_impl} in the checkpoint, but {template.dtype} in `like`."
            )
        schema, dtype, shape = SCHEMAS[TensorKind.PRNG_KEY], tensor.dtype, (*shape, *tensor.shape[-1:])
    else:
        dtype = np.dtype(template.dtype)

    if shape != tensor.shape:
        raise MappingError(f"Tensor {name!r} has the shape {tensor.shape} in the checkpoint, but {shape} in `like`.")
    same_family = {dtype, tensor.dtype} <= FLOATING or {dtype.kind, tensor.dtype.kind} <= {"i", "u"}
    if dtype not in NAMES or not (dtype == tensor.dtype or same_family or leaf.kind is TensorKind.SCALAR):
        raise MappingError(f"Tensor {name!r} is {tensor.dtype} in the checkpoint, but {dtype} in `like`.")
    if sharding is not None:
        try:
            sharding.addressable_devices_indices_map(shape)
        except Exception as error:  # JAX raises several types for a sharding that does not fit
            raise MappingError(f"The sharding of {name!r} in `like` cannot be used: {error}") from None
    return schema, dtype, sharding
