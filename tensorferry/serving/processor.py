"""A step before or after the model, which becomes part of the export."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

from tensorferry.errors import RequestError, TensorferryError, UsageError
from tensorferry.serving import signature


class _Prepared(NamedTuple):
    inputs: tuple[Any, ...]
    function: Callable[..., Any]
    outputs: Any


class DataProcessor(ABC):
    """A function that `prepare` traces. A subclass implements `trace`."""

    needs_tensorflow: ClassVar[bool] = False
    """Whether the function is TensorFlow's. Otherwise it is JAX's."""

    _prepared: _Prepared | None = None
    _name: str | None = None

    def __init__(self, *, name: str | None = None) -> None:
        self._name = name

    @abstractmethod
    def trace(self, *inputs: Any) -> tuple[Callable[..., Any], Any]:
        """The function for these arguments, and what it returns. Arrays are `jax.ShapeDtypeStruct`s in both."""

    def prepare(self, input_signature: Any) -> Self:
        """Trace the function. A list or tuple has one description for each argument, as `export`'s `inputs` does."""
        if self.is_prepared:
            raise RequestError(
                f"{self.name} is already prepared, for {signature.describe(list(self.input_signature))}. "
                "Make another processor for other inputs."
            )
        inputs = signature.parse(input_signature)
        inputs = tuple(inputs) if type(inputs) in (list, tuple) else (inputs,)
        try:
            self._prepared = _Prepared(inputs, *self.trace(*inputs))
        except TensorferryError:
            raise
        except Exception as error:
            raise RequestError(
                f"{self.name} cannot take {signature.describe(list(inputs))}: {type(error).__name__}: {error}"
            ) from error
        return self

    def prepared_copy(self, inputs: tuple[Any, ...]) -> Self:
        """This processor on abstract `inputs`. It stays as it is, so that any number of exports can use it."""
        if self.is_prepared:
            seen = (lambda tree: tree) if self.needs_tensorflow else signature.for_jax
            if not signature.fits(seen(inputs), seen(self.input_signature)):
                raise TypeError(f"it was prepared for {signature.describe(list(self.input_signature))}")
        other = copy.copy(self)
        other._prepared = _Prepared(inputs, *other.trace(*inputs))
        return other

    @property
    def name(self) -> str:
        return self._name or type(self).__name__

    @property
    def is_prepared(self) -> bool:
        return self._prepared is not None

    @property
    def input_signature(self) -> tuple[Any, ...]:
        """One pytree of `jax.ShapeDtypeStruct`s for each argument. Strings have the dtype `object`."""
        return self._traced().inputs

    @property
    def output_signature(self) -> Any:
        """What the function returns. It can be given to the next processor's `prepare`."""
        return self._traced().outputs

    @property
    def function(self) -> Callable[..., Any]:
        return self._traced().function

    def __call__(self, *inputs: Any) -> Any:
        return self.function(*inputs)

    def _traced(self) -> _Prepared:
        if self._prepared is None:
            raise RequestError(f"{self.name} is not prepared. Call prepare(input_signature) first.")
        return self._prepared


def function_name(function: object) -> str:
    if not callable(function):
        raise UsageError(f"Expected a function, not a {type(function).__qualname__}.")
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)
