"""JAX arrays, on one device or sharded over several."""

from functools import lru_cache
from typing import Any

import jax
import numpy as np

from tensorferry.checkpoint import Array, Sharding
from tensorferry.host_tensor import HostTensor
from tensorferry.schema import shardings
from tensorferry.schema.base import ArraySchema
from tensorferry.schema.device_tensor import DeviceTensor
from tensorferry.types import TensorKind


@lru_cache(maxsize=1024)
def _placement(sharding: jax.sharding.Sharding) -> tuple[Sharding | None, bool, bool]:
    """The sharding as it is stored, whether the data is in host memory, and whether it is one NumPy array."""
    if getattr(getattr(sharding, "spec", None), "unreduced", None):
        raise TypeError("its shards are unreduced partial sums; reshard it first")
    on_cpu = _is_on_cpu(sharding)
    is_plain = on_cpu and sharding.is_fully_replicated and sharding.is_fully_addressable
    return shardings.describe(sharding), on_cpu or sharding.memory_kind == "pinned_host", is_plain


def _is_on_cpu(sharding: jax.sharding.Sharding) -> bool:
    return all(device.platform == "cpu" for device in sharding.device_set)  # type: ignore[attr-defined]


class DenseSchema(ArraySchema):
    on_device = True

    def accepts(self, value: object) -> bool:
        return isinstance(value, jax.Array)

    def encode(self, value: Any) -> Array:
        if isinstance(value, jax.core.Tracer):
            raise TypeError("it is a tracer; call save outside jit")
        if value.is_deleted():
            raise TypeError("it has been deleted, or donated to a jitted function")
        sharding, in_host_memory, is_plain = _placement(value.sharding)
        if is_plain:
            return Array(HostTensor(np.asarray(value)), TensorKind.DENSE, sharding)
        return Array(DeviceTensor(value, in_host_memory=in_host_memory), TensorKind.DENSE, sharding)
