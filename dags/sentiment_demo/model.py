"""A bag of embeddings, in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np

from .reviews import LABELS, REVIEWS, WORDS

WIDTH = 16
LEARNING_RATE = 1.0


def logits(tree: dict, tokens: jax.Array) -> jax.Array:
    params, known = tree["params"], (tokens > 0)[..., None]
    mean = (params["embedding"][tokens] * known).sum(1) / jnp.maximum(known.sum(1), 1)
    return mean @ params["head"]


def train(steps: int) -> dict:
    rows = [[WORDS.index(word) for word in text.split()] for text, _ in REVIEWS]
    tokens = np.array([row + [0] * (max(map(len, rows)) - len(row)) for row in rows])
    targets = jax.nn.one_hot(np.array([label for _, label in REVIEWS]), len(LABELS))

    def loss(tree):
        return -(targets * jax.nn.log_softmax(logits(tree, tokens))).sum(-1).mean()

    def update(_, tree):
        return jax.tree.map(lambda value, slope: value - LEARNING_RATE * slope, tree, jax.grad(loss)(tree))

    first, second = jax.random.split(jax.random.key(0))
    params = {
        "embedding": 0.1 * jax.random.normal(first, (len(WORDS), WIDTH)),
        "head": 0.1 * jax.random.normal(second, (WIDTH, len(LABELS))),
    }
    return jax.lax.fori_loop(0, steps, update, {"params": params})
