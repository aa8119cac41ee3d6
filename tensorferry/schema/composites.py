"""Find the sparse and ragged tensors among a checkpoint's leaves, where each of their parts is a leaf."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

from tensorferry.checkpoint import Array, Composite, Leaf, Leaves, TreePath
from tensorferry.schema import COMPOSITE_SCHEMAS
from tensorferry.schema.base import Parts

Gathered: TypeAlias = Mapping[TreePath, Leaf | Parts]


def gather(leaves: Leaves, composite_at: Callable[[TreePath, Array], Composite | None] | None = None) -> Gathered:
    """Put each tensor in the place of its parts. Where `select` or `rename` has left only some, they stay arrays.

    `composite_at` says what an array is a part of, given its parent's path, if not what the array records.
    """
    found: dict[TreePath, tuple[Composite, dict[str, Array]]] = {}
    for path, leaf in leaves.items():
        if type(leaf) is Array and (composite := composite_at(path[:-1], leaf) if composite_at else leaf.composite):
            found.setdefault(path[:-1], (composite, {}))[1][str(path[-1]) if path else ""] = leaf
    whole = {}
    for parent, (composite, parts) in found.items():
        keys = list(map(str, COMPOSITE_SCHEMAS[composite.kind].keys(composite)))
        if parts.keys() == set(keys):
            whole[parent] = Parts(composite, [parts[key] for key in keys])
    if not whole:
        return leaves
    gathered: dict[TreePath, Leaf | Parts] = {}
    for path, leaf in leaves.items():
        if path[:-1] in whole and str(path[-1]) in found[path[:-1]][1]:
            gathered[path[:-1]] = whole[path[:-1]]
        else:
            gathered[path] = leaf
    return gathered
