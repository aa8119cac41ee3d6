"""A program's inputs, as JSON: `"int32[batch, 128]"` is an array, and a dict or list of those is a pytree."""

import re
from typing import Any

import jax
import numpy as np

from tensorferry.dtypes import parse_dtype
from tensorferry.errors import RequestError

_ARRAY = re.compile(r"\s*([\w.]+)\s*\[(.*)\]\s*")


def parse(inputs: list[Any]) -> list[Any]:
    """Abstract arrays. A dimension that is a name is symbolic, and is the same size wherever it appears."""
    scope = jax.export.SymbolicScope()

    def array(text: Any) -> jax.ShapeDtypeStruct:
        if not isinstance(text, str) or not (match := _ARRAY.fullmatch(text)):
            raise RequestError(f"An input must be written like 'int32[batch, 128]', not {text!r}.")
        dtype = parse_dtype(match[1])
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise RequestError(
                f"The input {text!r} is 64-bit, which JAX would narrow. Use 32 bits, or set JAX_ENABLE_X64=1."
            )
        try:
            return jax.ShapeDtypeStruct(jax.export.symbolic_shape(match[2], scope=scope), dtype)
        except (ValueError, TypeError) as error:
            raise RequestError(f"The shape of the input {text!r} is not valid: {error}") from None

    return jax.tree.map(array, inputs)


def describe(tree: Any) -> Any:
    """The inverse of `parse`, for anything with a shape and a dtype. Text is left as it is."""

    def text(array: Any) -> Any:
        if not hasattr(array, "shape"):
            return array
        name = array.dtype if jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended) else np.dtype(array.dtype).name
        return f"{name}[{', '.join(map(str, array.shape))}]"

    return jax.tree.map(text, tree)
