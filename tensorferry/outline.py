"""Names as an indented tree with sizes, folded so that a model of any size fits on a few screens."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorferry.units import format_size

_MIN_FOLDED = 3
_MAX_CHILDREN = 60
_MAX_LEVELS = 200
_LAST_NUMBER = re.compile(r"(.*?)([0-9]{1,18})([^0-9]*)", re.DOTALL)


class Leaf(NamedTuple):
    nbytes: int | None
    description: str
    digest: str = ""


@dataclass(slots=True)
class _Node:
    children: dict[str, "_Node"] = field(default_factory=dict)
    leaf: Leaf | None = None
    nbytes: int = 0
    form: int = 0
    """Equal for nodes with the same names, dtypes and shapes under them."""


def rows(leaves: Mapping[str, Leaf], *, fold: bool) -> list[list[str]]:
    """A row for each node: its name, description, size and digest. With `fold`, like siblings share their rows."""
    separator = "/" if any("/" in name for name in leaves) else "."  # Hugging Face's names are flat, with dots
    root = _Node()
    for name, leaf in leaves.items():
        node = root
        for key in name.split(separator, _MAX_LEVELS):
            node = node.children.get(key) or node.children.setdefault(key, _Node())
        node.leaf = leaf
    _measure(root, {})
    return list(_rows(root, "", separator, fold))


def _measure(node: _Node, forms: dict[object, int]) -> None:
    for child in node.children.values():
        _measure(child, forms)
    node.nbytes = sum(child.nbytes for child in node.children.values()) + ((node.leaf and node.leaf.nbytes) or 0)
    form = (node.leaf, frozenset((key, child.form) for key, child in node.children.items()))
    node.form = forms.setdefault(form, len(forms))


def _rows(parent: _Node, indent: str, separator: str, fold: bool) -> Iterator[list[str]]:
    groups = _groups(parent, fold)
    hidden = groups[_MAX_CHILDREN:] if fold else []
    for label, node, count in groups[: len(groups) - len(hidden)]:
        while len(node.children) == 1 and node.leaf is None:
            [(key, node)] = node.children.items()
            label += separator + key
        has_size = node.leaf is None or node.leaf.nbytes is not None
        size = (f"{count:,} x " * (count > 1) + format_size(node.nbytes)) * has_size
        leaf = node.leaf or Leaf(None, "")
        yield [indent + label + separator * (node.leaf is None), leaf.description, size, leaf.digest]
        yield from _rows(node, indent + "  ", separator, fold)
    if hidden:
        more, nbytes = sum(count for _, _, count in hidden), sum(node.nbytes * count for _, node, count in hidden)
        yield [f"{indent}... and {more:,} more (see --all)", "", format_size(nbytes), ""]


def _groups(parent: _Node, fold: bool) -> list[tuple[str, _Node, int]]:
    """The children in natural order, each with the number of siblings that it stands for."""
    alike: dict[object, list[tuple[str, int, str, str]]] = {}
    parts = [
        (match[1], int(match[2]), match[3], key) if (match := _LAST_NUMBER.fullmatch(key)) else (key, -1, "", key)
        for key in parent.children
    ]
    for each in sorted(parts):
        before, number, after, key = each
        alike.setdefault((before, after, parent.children[key].form) if number >= 0 else key, []).append(each)
    groups = []
    for members in alike.values():
        if fold and len(members) >= _MIN_FOLDED:
            before, _, after, key = members[0]
            label = f"{before}{{{_numbers([member[1] for member in members])}}}{after}"
            groups.append((members[0], (label, parent.children[key], len(members))))
        else:
            groups += [(member, (member[3], parent.children[member[3]], 1)) for member in members]
    return [group for _, group in sorted(groups, key=lambda pair: pair[0])]


def _numbers(numbers: list[int]) -> str:
    if numbers == list(range(numbers[0], numbers[0] + len(numbers))):
        return f"{numbers[0]}..{numbers[-1]}"
    return ",".join(map(str, numbers if len(numbers) <= 6 else [*numbers[:4], "...", numbers[-1]]))
