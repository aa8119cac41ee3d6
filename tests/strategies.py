"""Random selections and shardings, and what NumPy makes of them."""

import jax
import numpy as np
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def selectors(shape):
    def one(size):
        return st.slices(size) | st.lists(st.integers(-size, size - 1), max_size=6) if size else st.slices(size)

    return st.tuples(*map(one, shape))


def ix(chosen, shape):
    return np.ix_(*[np.arange(size)[selector] for selector, size in zip(chosen, shape, strict=True)])


@st.composite
def mesh_shardings(draw, shape):
    """A sharding over a 2 x 2 x 2 mesh that divides `shape`."""
    spec, sizes = [() for _ in shape], list(shape)
    for name in "xyz":
        if (axis := draw(st.sampled_from([None, *(n for n, size in enumerate(sizes) if size % 2 == 0)]))) is not None:
            spec[axis], sizes[axis] = (*spec[axis], name), sizes[axis] // 2
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2, 2), tuple("xyz"))
    return NamedSharding(mesh, PartitionSpec(*(names or None for names in spec)))
