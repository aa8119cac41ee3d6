"""Trees that nothing was tuned on. At scale 1 each is about 100 MB, but for the one tensor, which is 400."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.cell import TINY_TENSORS

_POOL = np.random.default_rng(0).random(1_000_003, np.float32)
_DTYPES = ("float32", "bfloat16", "int8", "float16", "bool", "int32", "float8_e4m3fn", "uint16")


def _array(shape: tuple[int, ...], dtype: str = "bfloat16") -> jax.Array:
    values = (_POOL[: math.prod(shape)] * 100).astype(jnp.dtype(dtype))
    return jax.device_put(np.resize(values, shape))


def _nested(depth: int, leaves: int) -> dict:
    return {"child": _nested(depth - 1, leaves) if depth else None, "own": [_array((25, 1000)) for _ in range(leaves)]}


def _columns(count: int) -> list[jax.Array]:
    sharding = NamedSharding(Mesh(np.array(jax.devices()), "x"), PartitionSpec(None, "x"))
    return [jax.device_put(_array((19_531, 256)), sharding) for _ in range(count)]


_TREES = {
    "one tensor": lambda n: {"w": _array((20_000 * n, 5_000), "float32")},
    "tiny tensors": lambda n: {f"t{i}": _array((16, 16)) for i in range(TINY_TENSORS * n)},
    "prime sizes": lambda n: [_array(shape) for shape in [(1009, 4999), (3, 1_666_693), (101, 211, 233)] * 3 * n],
    "deep nesting": lambda n: _nested(99, 20 * n),
    "many experts": lambda n: {
        f"layer{layer}": {
            f"expert{e}": {name: _array((128, 256)) for name in ("gate", "up", "down")} for e in range(256)
        }
        for layer in range(2 * n)
    },
    "mixed dtypes": lambda n: {
        f"w{i}": _array((777, 1500), dtype) for i, dtype in zip(range(40 * n), itertools.cycle(_DTYPES))
    },
    "column shards": lambda n: _columns(10 * n),
}


def tree(shape: str, scale: int) -> object:
    jax.config.update("jax_num_cpu_devices", 8 if shape == "column shards" else 1)
    return jax.block_until_ready(_TREES[shape](scale))


def model(weights: object, x: jax.Array) -> jax.Array:
    """It computes almost nothing, so that exporting it times the handling of the weights."""
    return x + jax.tree.leaves(weights)[0].ravel()[0].astype(x.dtype)
