"""Between the leaves of a pytree and stored tensors: one schema for each kind of leaf."""

from tensorferry.schema.base import TensorSchema
from tensorferry.schema.dense import DenseSchema
from tensorferry.schema.host import NumpyScalarSchema, NumpySchema, ScalarSchema
from tensorferry.schema.prng_key import PrngKeySchema
from tensorferry.types import TensorKind

# In the order in which they are tried: a key is also a jax.Array, and np.float64 is also a float.
SCHEMAS: dict[TensorKind, TensorSchema] = {
    TensorKind.PRNG_KEY: PrngKeySchema(),
    TensorKind.DENSE: DenseSchema(),
    TensorKind.NUMPY: NumpySchema(),
    TensorKind.NUMPY_SCALAR: NumpyScalarSchema(),
    TensorKind.SCALAR: ScalarSchema(),
}

_by_type: dict[type, TensorSchema | None] = {}


def schema_for(value: object) -> TensorSchema | None:
    """The schema that stores `value`, or None if it is not a tensor."""
    if (kind := type(value)) not in _by_type:
        _by_type[kind] = next((schema for schema in SCHEMAS.values() if schema.accepts(value)), None)
    return _by_type[kind]
