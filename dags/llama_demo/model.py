"""Llama in plain JAX, on MaxText's scanned parameter tree."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from tensorferry.storage.paths import source_path


def read_config(folder: str | Path) -> dict:
    config = json.loads((source_path(folder) / "config.json").read_bytes())
    if config["model_type"] != "llama":
        raise ValueError(f"The demo's JAX model is a Llama, and this model is a {config['model_type']}.")
    return config


def serve(tree: dict, tokens: jax.Array, *, huggingface: dict) -> jax.Array:
    """The function to export. `huggingface` is the result of the conversion, whose folder has the config."""
    return logits(tree["params"]["params"], tokens, read_config(huggingface["uri"]))


def logits(params: dict, tokens: jax.Array, config: dict) -> jax.Array:
    decoder, embedding = params["decoder"], params["token_embedder"]["embedding"]
    positions = jnp.arange(tokens.shape[1])

    def norm(x, module):
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + config["rms_norm_eps"]) * module["scale"]

    def block(x, layer):
        attention, mlp = layer["self_attention"], layer["mlp"]
        h = norm(x, layer["pre_self_attention_layer_norm"])
        q, k, v = (jnp.einsum("btd,dhk->bthk", h, attention[name]["kernel"]) for name in ("query", "key", "value"))
        q, k = _rotate(q, positions, config), _rotate(k, positions, config)
        k, v = (jnp.repeat(each, q.shape[2] // each.shape[2], axis=2) for each in (k, v))
        scores = jnp.einsum("bthk,bshk->bhts", q, k)  # the query kernel already holds the 1 / sqrt(head size)
        weights = jax.nn.softmax(jnp.where(positions[:, None] >= positions, scores, -jnp.inf))
        x += jnp.einsum("bthk,hkd->btd", jnp.einsum("bhts,bshk->bthk", weights, v), attention["out"]["kernel"])
        h = norm(x, layer["post_self_attention_layer_norm"])
        x += (jax.nn.silu(h @ mlp["wi_0"]["kernel"]) * (h @ mlp["wi_1"]["kernel"])) @ mlp["wo"]["kernel"]
        return x, None

    layers = jax.tree.map(lambda stacked: jnp.moveaxis(stacked, 1, 0), decoder["layers"])
    x = norm(jax.lax.scan(block, embedding[tokens], layers)[0], decoder["decoder_norm"])
    return x @ (decoder["logits_dense"]["kernel"] if "logits_dense" in decoder else embedding.T)


def rope_frequencies(config: dict) -> np.ndarray:
    rope, size = _rope(config), config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    frequencies = (rope.get("rope_theta") or config.get("rope_theta", 10000.0)) ** -(np.arange(0, size, 2) / size)
    if rope.get("rope_type") == "llama3":  # long wavelengths are stretched
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        kept = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
        frequencies = frequencies * (kept + (1 - kept) / rope["factor"])
    return frequencies.astype(np.float32)


def _rope(config: dict) -> dict:
    return config.get("rope_parameters") or config.get("rope_scaling") or {}


def _rotate(x: jax.Array, positions: jax.Array, config: dict) -> jax.Array:
    angles = positions[:, None, None] * rope_frequencies(config)
    is_llama3 = _rope(config).get("rope_type") == "llama3"  # for which MaxText pairs neighbouring lanes
    a, b = (x[..., 0::2], x[..., 1::2]) if is_llama3 else jnp.split(x, 2, -1)
    # Queries and keys get the same lane order here, so their products do not depend on it.
    return jnp.concatenate([a * jnp.cos(angles) - b * jnp.sin(angles), b * jnp.cos(angles) + a * jnp.sin(angles)], -1)
