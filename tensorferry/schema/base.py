"""What every kind of leaf provides."""

from abc import ABC, abstractmethod
from typing import Any

from tensorferry.checkpoint import Array


class TensorSchema(ABC):
    on_device = False
    """Whether `decode` takes a `jax.Array` and not a NumPy one."""

    @abstractmethod
    def accepts(self, value: object) -> bool:
        """The answer must depend on the value's type alone."""

    @abstractmethod
    def encode(self, value: Any) -> Array:
        """Describe `value` without copying it. Raises TypeError, with the reason, if it cannot be stored."""

    def decode(self, leaf: Array, array: Any) -> Any:
        """The value that `leaf` stands for, given its data."""
        return array
