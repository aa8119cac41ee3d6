"""Walk any registered pytree, naming leaves as Orbax does."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import msgspec
from jax.tree_util import DictKey, FlattenedIndexKey, GetAttrKey, SequenceKey

from tensorferry.checkpoint import Constant, Key, Leaf, Leaves, NumberKey, TreePath, name_of
from tensorferry.errors import RequestError
from tensorferry.limits import MAX_DEPTH
from tensorferry.schema import schema_for
from tensorferry.schema.base import ArraySchema, CompositeSchema


def map_leaves(function: Callable[[TreePath, Any], Any], tree: Any, path: TreePath = ()) -> Any:
    """Like `jax.tree.map_with_path`, but None and empty containers are leaves, and dicts keep their order."""
    kind = type(tree)
    if schema_for(tree) is not None or kind is str:
        return function(path, tree)
    if len(path) >= MAX_DEPTH:
        raise RequestError(
            f"The tree is more than {MAX_DEPTH} levels deep at {name_of(path[:6])!r}. Does it hold itself?"
        )
    if kind is dict and tree:
        return {
            key: map_leaves(function, child, (*path, key if type(key) is str else _dict_key(key)))
            for key, child in tree.items()
        }
    if kind is list and tree:
        return [map_leaves(function, child, (*path, number)) for number, child in enumerate(tree)]
    if kind is tuple and tree:
        return tuple([map_leaves(function, child, (*path, NumberKey("tuple", n))) for n, child in enumerate(tree)])
    structure: Any
    children, structure = jax.tree_util.tree_flatten_with_path(tree, is_leaf=lambda node: node is not tree)
    if not children or not children[0][0]:
        return function(path, tree)
    return structure.unflatten([map_leaves(function, child, (*path, _key(keys[0]))) for keys, child in children])


def flatten(tree: Any) -> Leaves:
    leaves: Leaves = {}

    def add(path: TreePath, value: Any) -> Any:
        if path in leaves:
            raise RequestError(f"Two leaves are named {name_of(path)!r}. Rename one of them.")
        schema = schema_for(value)
        try:
            if isinstance(schema, ArraySchema):
                leaves[path] = schema.encode(value)
            elif schema is None:
                leaves[path] = _constant(value)
            else:
                leaves.update(_parts(path, schema, value))
        except TypeError as error:
            raise RequestError(f"Cannot save {name_of(path)!r}: {error}.") from None
        return value  # a custom node is rebuilt around it, and may check its children

    map_leaves(add, tree)
    return leaves


def _parts(path: TreePath, schema: CompositeSchema, value: Any) -> Iterator[tuple[TreePath, Leaf]]:
    composite, arrays = schema.split(value)
    for key, array in zip(schema.keys(composite), arrays, strict=True):
        if not isinstance(part_schema := schema_for(array), ArraySchema):
            raise TypeError(f"it holds a {type(array).__qualname__} in place of an array")
        yield (*path, key), msgspec.structs.replace(part_schema.encode(array), composite=composite)


def is_empty(value: Any) -> bool:
    """Whether a leaf of `map_leaves` is None or a container with nothing in it."""
    return schema_for(value) is None and not jax.tree.leaves(value)


def _constant(value: Any) -> Constant:
    if isinstance(value, str):
        return Constant("string", str.__str__(value))
    if hasattr(value, "tocsr"):
        raise TypeError("of SciPy's sparse formats, only COO and CSR are stored; call its tocsr()")
    if not is_empty(value):
        raise TypeError(f"a {type(value).__qualname__} is not an array, a scalar, a string or a registered pytree")
    if isinstance(value, Mapping):
        return Constant("dict")
    return Constant("list" if type(value) is list else "tuple" if type(value) is tuple else "none")


def _dict_key(key: Any) -> Key:
    return NumberKey("dict", key) if type(key) is int else str(key)


def _key(key: Any) -> Key:
    match key:
        case DictKey():
            return _dict_key(key.key)
        case GetAttrKey():
            return str(key.name)
        case SequenceKey():
            return int(key.idx)
        case FlattenedIndexKey():
            return int(key.key)
    return str(key)
