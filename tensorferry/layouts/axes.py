"""Axis patterns such as `(heads head_dim) hidden -> hidden heads head_dim`: a reshape and transpose that inverts."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self, TypeAlias

from tensorferry.boxes import Shape
from tensorferry.derived import Groups, Rearranged
from tensorferry.errors import RequestError
from tensorferry.limits import MAX_DIMENSIONS
from tensorferry.tensor import Tensor

Side: TypeAlias = tuple[tuple[str, ...], ...]

_SIDE = re.compile(r"\s*(?:(?:\w+\b|\([\w\s]+\))\s*)*")
_AXIS = re.compile(r"\(([\w\s]+)\)|(\w+)")


@dataclass(frozen=True)
class Axes:
    """The factors of each axis before and after, with their sizes."""

    before: Side
    after: Side
    sizes: Mapping[str, int]

    @staticmethod
    def parse(pattern: str) -> tuple[Side, Side]:
        """A pattern with no arrow leaves the tensor as it is."""
        texts = pattern.split("->")
        if len(texts) > 2 or not all(map(_SIDE.fullmatch, texts)):
            raise RequestError(f"The axes {pattern!r} are not of the form '(a b) c -> c a b'.")
        sides = [tuple(tuple((group or one).split()) for group, one in _AXIS.findall(text)) for text in texts]
        before, after = (sorted(factor for axis in side for factor in axis) for side in (sides[0], sides[-1]))
        if before != after or len(set(before)) < len(before):
            raise RequestError(f"The axes {pattern!r} must name each factor exactly once on each side.")
        if len(before) >= MAX_DIMENSIONS:  # stacking adds one
            raise RequestError(f"The axes {pattern!r} must have fewer than {MAX_DIMENSIONS} factors.")
        if not all(axis for side in sides for axis in side):
            raise RequestError(f"The axes {pattern!r} have empty brackets.")
        return sides[0], sides[-1]

    @cached_property
    def inverse(self) -> Self:
        return type(self)(self.after, self.before, self.sizes)

    @cached_property
    def input_shape(self) -> Shape:
        return tuple(math.prod(self.sizes[factor] for factor in axis) for axis in self.before)

    def resized(self, **sizes: int) -> Self:
        return type(self)(self.before, self.after, {**self.sizes, **sizes})

    def apply(self, tensor: Tensor) -> Tensor:
        return tensor if self.before == self.after else Rearranged(tensor, *self._numbered)

    @cached_property
    def _numbered(self) -> tuple[Shape, Groups, Groups]:
        factors = [factor for axis in self.before for factor in axis]
        before, after = (tuple(tuple(map(factors.index, axis)) for axis in side) for side in (self.before, self.after))
        return tuple(self.sizes[factor] for factor in factors), before, after
