"""Between the leaves of a pytree and stored tensors: one schema for each kind of leaf."""

from tensorferry.schema.base import ArraySchema, CompositeSchema
from tensorferry.schema.coo import CooSchema
from tensorferry.schema.csr import CsrSchema
from tensorferry.schema.dense import DenseSchema
from tensorferry.schema.host import NumpyScalarSchema, NumpySchema, ScalarSchema
from tensorferry.schema.prng_key import PrngKeySchema
from tensorferry.schema.ragged import RaggedSchema
from tensorferry.types import TensorKind

# In the order in which they are tried: a key is also a jax.Array, and np.float64 is also a float.
SCHEMAS: dict[TensorKind, ArraySchema] = {
    TensorKind.PRNG_KEY: PrngKeySchema(),
    TensorKind.DENSE: DenseSchema(),
    TensorKind.NUMPY: NumpySchema(),
    TensorKind.NUMPY_SCALAR: NumpyScalarSchema(),
    TensorKind.SCALAR: ScalarSchema(),
}
COMPOSITE_SCHEMAS: dict[TensorKind, CompositeSchema] = {
    TensorKind.SPARSE_COO: CooSchema(),
    TensorKind.SPARSE_CSR: CsrSchema(),
    TensorKind.RAGGED: RaggedSchema(),
}

_ALL: list[ArraySchema | CompositeSchema] = [*SCHEMAS.values(), *COMPOSITE_SCHEMAS.values()]
_by_type: dict[type, ArraySchema | CompositeSchema | None] = {}


def schema_for(value: object) -> ArraySchema | CompositeSchema | None:
    """The schema that stores `value`, or None if it is not a tensor."""
    if (kind := type(value)) not in _by_type:
        _by_type[kind] = next((schema for schema in _ALL if schema.accepts(value)), None)
    return _by_type[kind]
