"""A linear model, for the example of reuse."""

import jax
import jax.numpy as jnp


def predict(params: dict, x: jax.Array) -> jax.Array:
    return x @ params["weight"] + params["bias"]


def fit(steps: int) -> dict:
    x = jax.random.normal(jax.random.key(0), (32, 3))
    y = x @ jnp.array([0.5, -1.0, 0.25]) + 0.1
    params = {"weight": jnp.zeros(3), "bias": jnp.zeros(())}
    gradient = jax.jit(jax.grad(lambda params: jnp.mean((predict(params, x) - y) ** 2)))
    for _ in range(steps):
        params = jax.tree.map(lambda value, slope: value - 0.1 * slope, params, gradient(params))
    return params
