"""Match `like` with a checkpoint, and read from each of its leaves what the loaded one must be."""

from typing import Any

import jax
import numpy as np

from tensorferry.checkpoint import Array, Checkpoint, Composite, Constant, TreePath, by_name, name_of
from tensorferry.dtypes import FLOATING, NAMES, DType
from tensorferry.errors import MappingError, listing
from tensorferry.schema import SCHEMAS, composites, pytree, schema_for, shardings
from tensorferry.schema.base import ArraySchema, CompositeSchema, Parts
from tensorferry.schema.composites import Gathered
from tensorferry.schema.prng_key import is_key
from tensorferry.types import TensorKind


def match(checkpoint: Checkpoint, like: Any) -> tuple[Gathered, dict[TreePath, Any]]:
    """The saved leaves, and the leaf of `like` for each. They are matched by name, and empty nodes are ignored."""
    wanted: dict[str, Any] = {}
    forms: dict[str, Composite] = {}

    def collect(path: TreePath, leaf: Any) -> Any:
        if not pytree.is_empty(leaf):
            wanted[name_of(path)] = leaf
            if (parts := _split(name_of(path), leaf)) is not None:
                forms[name_of(path)] = parts[0]
        return leaf

    def composite_at(parent: TreePath, leaf: Array) -> Composite | None:
        # Orbax stores the arrays of a sparse tensor and nothing more, so there the template says what they make.
        if leaf.composite is None:
            return forms.get(name_of(parent)) if forms else None
        return leaf.composite if name_of(parent) in wanted else None

    pytree.map_leaves(collect, like)
    leaves = composites.gather(checkpoint.leaves, composite_at)
    saved = by_name(path for path, leaf in leaves.items() if not isinstance(leaf, Constant) or leaf.kind == "string")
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
    return leaves, {path: wanted[name] for name, path in saved.items()}


def for_array(name: str, leaf: Array, template: Any) -> tuple[ArraySchema, DType, jax.sharding.Sharding | None]:
    tensor, schema = leaf.tensor, schema_for(template) or SCHEMAS[TensorKind.DENSE]
    if not isinstance(schema, ArraySchema):
        raise MappingError(f"{name!r} is a {type(template).__qualname__} in `like`, but not in the checkpoint.")
    sharding, shape = shardings.concrete(getattr(template, "sharding", None)), tuple(getattr(template, "shape", ()))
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


def for_parts(name: str, leaf: Parts, template: Any) -> list[Any]:
    """A template for each part. A tensor that records its own form may have any number of entries."""
    if template is None:
        return [None] * len(leaf.arrays)
    wanted, arrays = _split(name, template) or (None, [])
    saved = leaf.composite
    if wanted is None or (wanted.form, wanted.shape) != (saved.form, saved.shape):
        raise MappingError(
            f"{name!r} is a {saved.form} of shape {saved.shape} in the checkpoint, "
            f"but a {type(template).__qualname__} of shape {getattr(template, 'shape', ())} in `like`."
        )
    if leaf.arrays[0].composite is None:
        return list(arrays)
    return [_resized(array, part.tensor.shape) for array, part in zip(arrays, leaf.arrays, strict=True)]


def _resized(template: Any, shape: tuple[int, ...]) -> Any:
    if len(shape) != len(template.shape) or np.count_nonzero(np.subtract(shape, template.shape)) != 1:
        return template
    if isinstance(template, np.ndarray):
        return np.broadcast_to(np.zeros((), template.dtype), shape)
    return jax.ShapeDtypeStruct(shape, template.dtype, sharding=getattr(template, "sharding", None))


def _split(name: str, template: Any) -> tuple[Composite, Any] | None:
    try:
        return schema.split(template) if isinstance(schema := schema_for(template), CompositeSchema) else None
    except TypeError as error:
        raise MappingError(f"{name!r} in `like` cannot be used: {error}.") from None
