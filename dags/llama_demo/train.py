"""A few steps of gradient descent, with the weights and the batch sharded over every device."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import tensorferry
from llama_demo import model
from llama_demo.text import TEXT, Tokenizer

LEARNING_RATE = 0.05
LENGTH = 32


def fine_tune(imported: dict, steps: int) -> dict:
    """`imported` is the result of the import, whose checkpoint remembers its base's config and tokenizer."""
    base = f"{imported['uri']}/base"
    config, mesh = model.read_config(base), Mesh(np.array(jax.devices()), ("data",))

    def shard(array):
        return jax.device_put(array, NamedSharding(mesh, PartitionSpec(None if len(array) % mesh.size else "data")))

    params = jax.tree.map(shard, tensorferry.load(imported["uri"], select="params")["params"]["params"])
    batch = shard(np.resize(np.array(Tokenizer(base).encode(TEXT), np.int32), (mesh.size, LENGTH + 1)))

    def loss(params, batch):
        log_probabilities = jax.nn.log_softmax(model.logits(params, batch[:, :-1], config))
        return -jnp.take_along_axis(log_probabilities, batch[:, 1:, None], -1).mean()

    @partial(jax.jit, donate_argnums=0, out_shardings=(jax.tree.map(lambda p: p.sharding, params), None))
    def update(params, batch):
        value, gradients = jax.value_and_grad(loss)(params, batch)
        norm = jnp.sqrt(sum(jnp.sum(each * each) for each in jax.tree.leaves(gradients)))
        return jax.tree.map(lambda p, g: p - LEARNING_RATE * g / jnp.maximum(norm, 1), params, gradients), value

    for step in range(1, steps + 1):
        params, value = update(params, batch)
        print(f"step {step} on {mesh.size} devices: loss {float(value):.3f}")
    return {"params": {"params": params}, "step": steps}
