"""What a function takes or returns, and its text: `"int32[batch, 128]"` is an array, and a dict or list is a pytree.

In memory an array is a `jax.ShapeDtypeStruct`. Strings have the dtype `object`.
"""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tensorferry.casting import change_dtype
from tensorferry.dtypes import parse_dtype
from tensorferry.errors import RequestError

STRING = np.dtype(object)
NAME = re.compile(r"\b[^\W\d]\w*\b(?!\s*\()")
"""A symbolic size, as against a function such as `mod(`."""

_ARRAY = re.compile(r"\s*([\w.]+)\s*\[(.*)\]\s*")
_UNNAMED = re.compile(r"(?:^|(?<=,))\s*(?:None|\?|_|-1)\s*(?=,|$)")


def parse(tree: Any, constraints: Sequence[str] = ()) -> Any:
    """Abstract arrays, from text or specs. A dimension that is a name is the same size wherever it appears.

    A dimension with no name is `batch` if it is the first, and otherwise unrelated to any other.
    """
    tree, numbers = describe(tree), itertools.count(1)
    try:
        scope = jax.export.SymbolicScope(tuple(constraints))
    except (ValueError, TypeError) as error:
        raise RequestError(f"A constraint must be written like 'length <= 512', not {constraints}: {error}") from None

    def array(text: Any) -> jax.ShapeDtypeStruct:
        if not isinstance(text, str) or not (match := _ARRAY.fullmatch(text)):
            raise RequestError(f"An input must be written like 'int32[batch, 128]', not {text!r}.")
        dtype = STRING if match[1].lower().rpartition(".")[2] in ("string", "str") else parse_dtype(match[1])
        shape = _UNNAMED.sub(lambda unnamed: f"size{next(numbers)}" if unnamed.start() else "batch", match[2])
        try:
            return jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, scope=scope), dtype)
        except (ValueError, TypeError) as error:
            raise RequestError(f"The shape of the input {text!r} is not valid: {error}") from None

    return jax.tree.map(array, tree)


def describe(tree: Any) -> Any:
    """The inverse of `parse`, for anything with a shape and a dtype. Text is left as it is."""

    def text(array: Any) -> Any:
        if not hasattr(array, "shape"):
            return array
        dtype = getattr(array.dtype, "as_numpy_dtype", array.dtype)  # TensorFlow's dtypes have that
        if not jax.dtypes.issubdtype(dtype, jax.dtypes.extended):
            dtype = "string" if np.dtype(dtype).kind in "OSU" else np.dtype(dtype).name
        return f"{dtype}[{', '.join(map(str, array.shape))}]"

    return jax.tree.map(text, tree)


def structure(tree: Any) -> Any:
    """`jax.tree.structure`, whose result type checkers cannot follow."""
    return jax.tree.structure(tree)


def names(tree: Any) -> list[str]:
    """The symbolic sizes, in order of appearance."""
    dimensions = (str(size) for array in jax.tree.leaves(tree) for size in array.shape)
    return list(dict.fromkeys(name for size in dimensions for name in NAME.findall(size)))


def constraints_on(tree: Any, constraints: Sequence[str]) -> list[str]:
    """Those of `constraints` that speak only of sizes in `tree`."""
    return [each for each in constraints if set(NAME.findall(each)) <= set(names(tree))]


def arguments(outputs: Any) -> tuple[Any, ...]:
    """What the next function is called with: a plain tuple is spread, and anything else is one argument."""
    return outputs if type(outputs) is tuple else (outputs,)


def fits(given: Any, wanted: Any) -> bool:
    """Whether arrays, or abstract ones, can be passed where `wanted` is expected."""
    if structure(given) != structure(wanted):
        return False
    sizes: dict[str, str] = {}
    for array, spec in zip(jax.tree.leaves(given), jax.tree.leaves(wanted), strict=True):
        if array.dtype != spec.dtype or len(array.shape) != len(spec.shape):
            return False
        for size, expected in zip(map(str, array.shape), map(str, spec.shape), strict=True):
            if size != (expected if expected.isdigit() else sizes.setdefault(expected, size)):
                return False
    return True


def narrowed(value: Any) -> Any:
    """`value` as JAX will hold it. JAX itself would wrap a 64-bit integer that does not fit."""
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind not in "iu":
        return value
    dtype = jax.dtypes.canonicalize_dtype(value.dtype)
    return value if dtype == value.dtype else change_dtype(np.asarray(value), dtype, "input")


def for_jax(inputs: Any) -> Any:
    """Abstract arrays as a JAX function will see them."""
    if any(array.dtype == STRING for array in jax.tree.leaves(inputs)):
        raise TypeError("JAX has no strings. Turn them into numbers with a TfDataProcessor")

    def narrow(array: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
        return array.update(dtype=dtype)

    return jax.tree.map(narrow, inputs)
