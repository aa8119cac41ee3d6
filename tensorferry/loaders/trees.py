"""Decide what each leaf becomes, load the tensors, and rebuild the tree."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import jax

from tensorferry.checkpoint import Array, Checkpoint, Constant, TreePath, name_of, nest
from tensorferry.errors import CorruptCheckpointError, MappingError
from tensorferry.loaders import direct, templates
from tensorferry.loaders.direct import Target
from tensorferry.schema import COMPOSITE_SCHEMAS, SCHEMAS, composites, pytree, schema_for, shardings
from tensorferry.schema.base import ArraySchema, Parts, stored
from tensorferry.schema.sparse import SparseSchema
from tensorferry.units import MiB

_TRANSFORM_BUDGET_BYTES = 256 * MiB  # how much may have arrived and not yet been through `transform`


@dataclass(frozen=True)
class Options:
    selections: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """By the name of a tensor, or of the parts of a sparse or ragged one."""
    dense: bool = False
    transform: Callable[[str, Any], Any] | None = None
    stream: Callable[[Sequence[Target], int], Iterator[Any]] = direct.stream


def restore(checkpoint: Checkpoint, like: Any, budget_bytes: int, options: Options | None = None) -> Any:
    """The checkpoint as dicts, lists and tuples, or in the containers of `like` if that is not None."""
    options = options or Options()
    leaves, wanted = (composites.gather(checkpoint.leaves), {}) if like is None else templates.match(checkpoint, like)
    planner = _Planner(options)
    plans = [(path, planner.add(path, leaf, wanted.get(path))) for path, leaf in leaves.items()]
    transform = options.transform
    arrays = options.stream(planner.targets, min(budget_bytes, _TRANSFORM_BUDGET_BYTES) if transform else budget_bytes)
    values = []
    for path, (schema, leaf, name) in plans:
        value = leaf.value() if schema is None else _decode(schema, leaf, name, arrays)
        values.append((path, transform(name, value) if transform and schema else value))
    if like is None:
        return nest(values)
    named = {name_of(path): value for path, value in values}
    return pytree.map_leaves(lambda path, leaf: leaf if pytree.is_empty(leaf) else named[name_of(path)], like)


def _decode(schema: Any, leaf: Array | Parts, name: str, arrays: Iterator[Any]) -> Any:
    data = next(arrays) if isinstance(leaf, Array) else [next(arrays) for _ in leaf.arrays]
    try:
        return schema.decode(leaf, data)
    except ModuleNotFoundError:  # JAX's sparse classes need SciPy too, which JAX does not always bring
        raise MappingError(f"{name!r} is sparse: install scipy, or load it with dense=True.") from None
    except (ValueError, TypeError) as error:
        if isinstance(leaf, Array):
            raise CorruptCheckpointError(f"{name!r} is recorded as a {leaf.kind}, and cannot be one: {error}") from None
        raise MappingError(f"{name!r} cannot be a {leaf.composite.form}: {error} Load it with dense=True.") from None


def _require_consistent(name: str, leaf: Parts) -> None:
    """Only where the parts are interpreted: a stack of sparse tensors is none itself, and still loads as it was."""
    composite, tensors = leaf.composite, [part.tensor for part in leaf.arrays]
    shapes, has_indices = [each.shape for each in tensors], all(each.dtype.kind in "iu" for each in tensors[1:])
    if not (has_indices and COMPOSITE_SCHEMAS[composite.kind].fits(composite, shapes)):
        raise CorruptCheckpointError(
            f"The parts of {name!r}, of shapes {shapes}, do not make a {composite.form} of shape {composite.shape}."
        )


class _Planner:
    """Picks a leaf's schema, dtype and sharding: from its template where that says, else as it was saved."""

    def __init__(self, options: Options) -> None:
        self.targets: list[Target] = []
        self._options = options
        default = shardings.default()
        restore = cache(shardings.restore)
        self._saved_sharding = cache(lambda saved, shape: shardings.if_it_fits(restore(saved), shape) or default)
        self._jax_has = cache(lambda dtype: jax.dtypes.canonicalize_dtype(dtype) == dtype)

    def add(self, path: TreePath, leaf: Array | Parts | Constant, template: Any) -> tuple[Any, Any, str]:
        """The schema that will decode the leaf, the leaf as it will be loaded, and its name."""
        name = name_of(path)
        if isinstance(leaf, Constant):
            return None, leaf, name
        if isinstance(leaf, Parts):
            return self._add_parts(name, leaf, template)
        if selectors := self._options.selections.get(name):
            leaf = SCHEMAS[leaf.kind].select(leaf, selectors, name)
        return self._add_array(name, leaf, template), leaf, name

    def _add_parts(self, name: str, leaf: Parts, template: Any) -> tuple[Any, Any, str]:
        schema = COMPOSITE_SCHEMAS[leaf.composite.kind]
        names = [f"{name}/{key}" if name else str(key) for key in schema.keys(leaf.composite)]
        selectors = self._options.selections.get(names[0], ())
        wants_dense = self._options.dense if template is None else schema_for(template) is not schema
        if selectors or (isinstance(schema, SparseSchema) and wants_dense):
            _require_consistent(name, leaf)
        if isinstance(schema, SparseSchema) and wants_dense:
            dense = schema.as_dense(leaf, selectors, name)
            return self._add_array(name, dense, template), dense, name
        leaf = schema.select(leaf, selectors, name) if selectors else leaf
        for arguments in zip(names, leaf.arrays, templates.for_parts(name, leaf, template), strict=True):
            self._add_array(*arguments)
        return schema, leaf, name

    def _add_array(self, name: str, leaf: Array, template: Any) -> ArraySchema:
        schema, dtype, sharding = SCHEMAS[leaf.kind], leaf.tensor.dtype, None
        if template is not None:
            schema, dtype, sharding = templates.for_array(name, leaf, template)
        # Without jax_enable_x64, JAX would silently narrow 64-bit values. They come back as NumPy arrays instead.
        if not (schema.on_device and self._jax_has(dtype)):
            sharding = None
        elif sharding is None:
            sharding = self._saved_sharding(leaf.sharding, leaf.tensor.shape)
        self.targets.append(Target(name, stored(leaf), dtype, sharding))
        return schema
