"""A checkpoint in memory: tree paths mapped to lazy tensors, with no values read."""

import fnmatch
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Literal, Self, TypeAlias

import msgspec

from tensorferry.errors import CorruptCheckpointError, MappingError, RequestError, UsageError, suggestion
from tensorferry.limits import MAX_DEPTH, MAX_TENSORS, shape_fault
from tensorferry.tensor import Tensor
from tensorferry.types import TensorKind

COMPOSITE_KINDS = frozenset({TensorKind.SPARSE_COO, TensorKind.SPARSE_CSR, TensorKind.RAGGED})


class NumberKey(msgspec.Struct, frozen=True):
    """A position in a tuple, or an integer key of a dict."""

    of: Literal["tuple", "dict"]
    number: int

    def __str__(self) -> str:
        return str(self.number)


Key: TypeAlias = str | int | NumberKey
"""A string is a dict key or a field name, and an integer is a position in a list."""

TreePath: TypeAlias = tuple[Key, ...]


class Sharding(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where an array was when it was saved: on one named device, or over a mesh."""

    device: str | None = None
    mesh_shape: tuple[int, ...] = ()
    axis_names: tuple[str, ...] = ()
    axis_types: tuple[str, ...] = ()
    device_ids: tuple[int, ...] = ()
    spec: tuple[str | tuple[str, ...] | None, ...] = ()

    def __post_init__(self) -> None:
        if self.device is not None:  # JAX has renamed its CPU devices
            msgspec.structs.force_setattr(self, "device", self.device.replace("TFRT_CPU_", "cpu:"))
        names, ids = self.axis_names, self.device_ids
        used = [str(name) for entry in self.spec for name in (entry if isinstance(entry, tuple) else [entry]) if name]
        if (
            any(len(set(each)) < len(each) for each in (names, ids, used))
            or not set(used) <= set(names)
            or len(self.mesh_shape) != len(names)
            or len(self.axis_types) not in (0, len(names))
            or len(ids) not in (0, math.prod(self.mesh_shape))
            or 0 in self.mesh_shape
            or shape_fault(self.mesh_shape)
        ):
            raise ValueError(f"the axes, devices and spec of a sharding over {self.mesh_shape} do not agree")


class Composite(msgspec.Struct, frozen=True, omit_defaults=True):
    """A sparse or ragged tensor. Its parts are ordinary arrays one level below its name, and each carries this."""

    kind: TensorKind
    form: str
    """The class that it had."""
    shape: tuple[int, ...] = ()
    flags: tuple[str, ...] = ()
    """The options of that class that were on."""

    def __post_init__(self) -> None:
        if self.kind not in COMPOSITE_KINDS or not all(0 <= size < 2**63 for size in self.shape):
            raise ValueError(f"no sparse or ragged tensor has the kind {self.kind} and the shape {self.shape}")


class Array(msgspec.Struct, frozen=True, gc=False):
    """A leaf with tensor data."""

    tensor: Tensor
    kind: TensorKind = TensorKind.DENSE
    sharding: Sharding | None = None
    key_impl: str | None = None
    composite: Composite | None = None


class Constant(msgspec.Struct, frozen=True, omit_defaults=True):
    """A leaf with no tensor data: a string, None or an empty container."""

    kind: Literal["string", "none", "dict", "list", "tuple"]
    text: str = ""

    def value(self) -> Any:
        return {"string": self.text, "none": None, "dict": {}, "list": [], "tuple": ()}[self.kind]


Leaf: TypeAlias = Array | Constant
Leaves: TypeAlias = dict[TreePath, Leaf]


def name_of(path: TreePath) -> str:
    return "/".join(map(str, path))


def by_name(leaves: Iterable[TreePath]) -> dict[str, TreePath]:
    """Each path under its name. Two paths with one name are an error."""
    paths: dict[str, TreePath] = {}
    for path in leaves:
        if (other := paths.setdefault(name_of(path), path)) is not path:
            raise MappingError(f"The leaves {other} and {path} are both named {name_of(path)!r}. Rename one of them.")
    return paths


def tree_fault(leaves: Leaves) -> str | None:
    """The limit that a tree exceeds, as the end of a sentence about it."""
    if len(leaves) > MAX_TENSORS:
        return f"has {len(leaves):,} leaves, and the limit is {MAX_TENSORS:,}"
    if (depth := max(map(len, leaves), default=0)) > MAX_DEPTH:
        return f"is {depth} levels deep, and the limit is {MAX_DEPTH}"
    return None


@dataclass(frozen=True)
class Checkpoint:
    leaves: Leaves
    format: str = "memory"
    uri: str = ""
    step: int | None = None
    item: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    """The user's own, and the same thing as Orbax's custom metadata."""
    provenance: dict[str, Any] = field(default_factory=dict)
    side_files: Mapping[str, bytes] = field(default_factory=dict)
    """Files that travel with the tensors, by relative path. A reader may load them lazily."""
    stamp: str = ""
    """Differs whenever the stored content differs."""
    indexes: Mapping[str, int] = field(default_factory=dict)
    """The checksums, as written, of the files that only other libraries read."""

    def arrays(self) -> dict[TreePath, Array]:
        return {path: leaf for path, leaf in self.leaves.items() if isinstance(leaf, Array)}

    def matches(self, patterns: Sequence[str]) -> Iterator[tuple[TreePath, list[str]]]:
        """Each leaf whose name, or a parent of it, equals or glob-matches some of `patterns`, with those patterns."""
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise UsageError(f"select takes names or globs, not {patterns!r}.")
        exact = defaultdict(list)
        for pattern in patterns:
            exact[pattern.strip("/")].append(pattern)
        globs = {p: re.compile(fnmatch.translate(p.strip("/"))) for p in patterns if re.search(r"[*?[]", p)}
        for path in self.leaves if patterns else ():
            parents = list(accumulate(name_of(path).split("/"), "{}/{}".format))
            matched = [pattern for parent in parents for pattern in exact.get(parent, ())]
            matched += [pattern for pattern, regex in globs.items() if any(map(regex.match, parents))]
            if matched:
                yield path, list(dict.fromkeys(matched))

    def select(self, patterns: Sequence[str]) -> Self:
        """Keep the leaves that match. A pattern that matches none is an error."""
        if not patterns:
            return self
        found = dict(self.matches(patterns))
        if unused := set(patterns).difference(*found.values()):
            pattern = min(unused)
            hint = suggestion(pattern, by_name(self.leaves))
            raise RequestError(f"select {pattern!r} matches nothing in {self.uri}. {hint}")
        return replace(self, leaves={path: self.leaves[path] for path in found})

    def rename(self, renames: Mapping[str, str]) -> Self:
        """Replace a leaf's name, or a parent of it. The longest match wins, and an empty new name drops the level."""
        if not renames:
            return self
        rules = {old.strip("/"): tuple(filter(None, new.split("/"))) for old, new in renames.items()}
        unused = set(rules)
        renamed: Leaves = {}
        for path, leaf in self.leaves.items():
            new_path, name = path, name_of(path)
            # A parent ends at a slash, or at a dot as in Hugging Face's names.
            ends = [len(name), *(match.start() for match in reversed(list(re.finditer("[./]", name)))), 0]
            if (old := next((name[:end] for end in ends if name[:end] in rules), None)) is not None:
                unused.discard(old)
                new_path = _with_new_parent(path, old, rules[old])
            if renamed.setdefault(new_path, leaf) is not leaf:
                raise MappingError(f"After renaming, two leaves are named {name_of(new_path)!r}.")
        if unused:
            old = min(unused)
            raise RequestError(f"rename {old!r} matches nothing in {self.uri}. {suggestion(old, by_name(self.leaves))}")
        if fault := tree_fault(renamed):
            raise MappingError(f"After renaming, the tree {fault}.")
        return replace(self, leaves=_as_valid_tree(renamed))


def _with_new_parent(path: TreePath, old: str, new: tuple[str, ...]) -> TreePath:
    depth = next(depth for depth in range(len(path) + 1) if len(name_of(path[:depth])) >= len(old))
    rest = name_of(path[:depth])[len(old) :]  # what is left of a key that `old` ends inside
    if not rest:
        return (*new, *path[depth:])
    joined = (*new[:-1], new[-1] + rest) if new and rest[0] == "." else (*new, rest[1:])
    return (*joined, *path[depth:])


def _as_valid_tree(leaves: Leaves) -> Leaves:
    """Refuse a leaf that is also a parent, and make a dict of any sequence that has gained a named child."""
    parents = {name_of(path[:depth]) for path in leaves for depth in range(1, len(path))}
    for path in leaves:
        if name_of(path) in parents or (not path and len(leaves) > 1):
            raise MappingError(f"After renaming, {name_of(path)!r} is both a leaf and the parent of other leaves.")
    dicts = {name_of(path[:depth]) for path in leaves for depth, key in enumerate(path) if isinstance(key, str)}
    return {
        tuple(str(key) if name_of(path[:depth]) in dicts else key for depth, key in enumerate(path)): leaf
        for path, leaf in leaves.items()
    }


def nest(values: Iterable[tuple[TreePath, Any]]) -> Any:
    """Build dicts, lists and tuples from paths. A sequence with gaps, as a selection leaves, is padded with None."""
    root = _Branch()
    for path, value in values:
        branch: Any = root
        last: Key = ""
        for key in path:
            branch = branch[last] if last in branch else branch.setdefault(last, _Branch())
            if type(branch) is not _Branch:
                break
            last = key
        if type(branch) is not _Branch or last in branch:
            raise CorruptCheckpointError(f"The checkpoint's tree is damaged: {name_of(path)!r} overlaps another leaf.")
        branch[last] = value
    return _containers(root).get("", {})


class _Branch(dict[Key, Any]):
    pass


def _containers(branch: _Branch) -> Any:
    children: dict[Any, Any] = {
        key.number if type(key) is NumberKey else key: _containers(child) if type(child) is _Branch else child
        for key, child in branch.items()
    }
    first = next(iter(branch), "")
    if isinstance(first, str) or (isinstance(first, NumberKey) and first.of == "dict"):
        return children
    if wrong := [key for key in children if isinstance(key, str) or not 0 <= key < MAX_TENSORS]:
        raise CorruptCheckpointError(f"The checkpoint's tree is damaged: a sequence has the position {wrong[0]!r}.")
    items = [children.get(position) for position in range(max(children) + 1)]
    return items if isinstance(first, int) else tuple(items)
