"""Typed PRNG keys, stored as their data and the name of their implementation."""

from collections.abc import Sequence
from typing import Any

import jax
import msgspec

from tensorferry import selection
from tensorferry.checkpoint import Array
from tensorferry.schema.dense import DenseSchema
from tensorferry.types import TensorKind


def is_key(value: Any) -> bool:
    return bool(jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key))


class PrngKeySchema(DenseSchema):
    def accepts(self, value: object) -> bool:
        return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer) and is_key(value)

    def encode(self, value: Any) -> Array:
        data = super().encode(jax.random.key_data(value))
        return msgspec.structs.replace(data, kind=TensorKind.PRNG_KEY, key_impl=str(jax.random.key_impl(value)))

    def select(self, leaf: Array, selectors: Sequence[Any], name: str) -> Array:
        selection.resolve(selectors, leaf.tensor.shape[:-1], name)  # the last axis is the inside of a key
        return super().select(leaf, selectors, name)

    def decode(self, leaf: Array, data: Any) -> Any:
        return jax.random.wrap_key_data(data, impl=leaf.key_impl)
