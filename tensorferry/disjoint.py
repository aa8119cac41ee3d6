"""Group things that are linked, directly or through others."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


def connected(items: Sequence[T], keys: Callable[[T], Iterable[object]]) -> list[list[T]]:
    """Split `items`, by union-find, into groups that share no key. Order is kept."""
    parent = list(range(len(items)))

    def root(number: int) -> int:
        while parent[number] != number:
            parent[number] = parent[parent[number]]
            number = parent[number]
        return number

    first_user: dict[object, int] = {}
    for number, item in enumerate(items):
        for key in keys(item):
            parent[root(number)] = root(first_user.setdefault(key, number))
    groups = defaultdict(list)
    for number, item in enumerate(items):
        groups[root(number)].append(item)
    return list(groups.values())
