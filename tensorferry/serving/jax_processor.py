"""A processor written in JAX, which every format can hold."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from tensorferry.serving import signature
from tensorferry.serving.processor import DataProcessor, function_name


class JaxDataProcessor(DataProcessor):
    """Wraps `function(*inputs)`. Arrays that it closes over become constants of the program."""

    def __init__(self, function: Callable[..., Any], *, name: str | None = None) -> None:
        super().__init__(name=name or function_name(function))
        self._function = function

    def trace(self, *inputs: Any) -> tuple[Callable[..., Any], Any]:
        jitted = jax.jit(lambda *arguments: self._function(*arguments))

        @functools.wraps(self._function, updated=())
        def function(*arguments: Any) -> Any:
            return jitted(*jax.tree.map(_accepted, arguments))

        return function, jitted.eval_shape(*signature.for_jax(inputs))


def _accepted(value: Any) -> Any:
    """A TensorFlow processor's result is a tensor."""
    return signature.narrowed(value.numpy() if hasattr(value, "numpy") else value)
