"""What every kind of leaf provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from tensorferry import selection
from tensorferry.boxes import Shape
from tensorferry.checkpoint import Array, Composite, Key
from tensorferry.selection import Selected
from tensorferry.tensor import Stored


class Parts(NamedTuple):
    """A sparse or ragged tensor, as the arrays that store it."""

    composite: Composite
    arrays: list[Array]


L = TypeVar("L", Array, Parts)


class TensorSchema(ABC, Generic[L]):
    """A kind of leaf. `L` is its stored form."""

    @abstractmethod
    def accepts(self, value: object) -> bool:
        """The answer must depend on the value's type alone."""

    @abstractmethod
    def decode(self, leaf: L, data: Any) -> Any:
        """The value that `leaf` stands for, given its data."""

    @abstractmethod
    def select(self, leaf: L, selectors: Sequence[Any], name: str) -> L:
        """`leaf`, with only the positions that `selectors` name."""


class ArraySchema(TensorSchema[Array]):
    """A kind that is stored as one array."""

    on_device = False
    """Whether `decode` takes a `jax.Array` and not a NumPy one."""

    @abstractmethod
    def encode(self, value: Any) -> Array:
        """Describe `value` without copying it. Raises TypeError, with the reason, if it cannot be stored."""

    def decode(self, leaf: Array, data: Any) -> Any:
        return data

    def select(self, leaf: Array, selectors: Sequence[Any], name: str) -> Array:
        picks = selection.resolve(selectors, leaf.tensor.shape, name)
        return msgspec.structs.replace(leaf, tensor=Selected(stored(leaf), picks))


class CompositeSchema(TensorSchema[Parts]):
    """A kind that is stored as several arrays."""

    @abstractmethod
    def split(self, value: Any) -> tuple[Composite, Sequence[Any]]:
        """What `value` is, and its arrays in the order of `keys`."""

    @abstractmethod
    def keys(self, composite: Composite) -> Sequence[Key]:
        """What its arrays are called."""

    @abstractmethod
    def fits(self, composite: Composite, shapes: Sequence[Shape]) -> bool:
        """Whether arrays of these shapes make up one such tensor."""


def stored(leaf: Array) -> Stored:
    assert isinstance(leaf.tensor, Stored)
    return leaf.tensor
