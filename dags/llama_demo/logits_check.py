"""A check for `VerifyCheckpointOperator`: a converted folder gives the logits that the trainer's weights give.

A wrong RoPE order keeps every name, shape and value, so nothing else catches it. It shows only on several tokens.
"""

import jax
import numpy as np

import tensorferry
from llama_demo import model

TOKENS = np.arange(3, 115, 7)
TOLERANCE = 0.05  # of the logits' spread. bfloat16 weights move them by about 0.01


def same_logits(uri: str) -> dict:
    source = tensorferry.inspect(uri)["provenance"]["source"]
    config = model.read_config(uri)
    params = _float32(tensorferry.load(source, select="params")["params"]["params"])
    expected = np.asarray(model.logits(params, TOKENS[None], config))[0]
    found = huggingface_logits(_float32(tensorferry.load(uri)), TOKENS, config)
    error = float(np.sqrt(np.mean((found - expected) ** 2)) / expected.std())
    assert error <= TOLERANCE, f"The logits are off by {error:.2f} of their spread. Is rope_order right?"
    return {"relative_error": error}


def huggingface_logits(weights: dict, tokens: np.ndarray, config: dict) -> np.ndarray:
    """What transformers computes from these tensors. Where it is installed, call it instead."""
    angles = np.arange(len(tokens))[:, None, None] * model.rope_frequencies(config)

    def norm(x, name):
        return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + config["rms_norm_eps"]) * weights[f"{name}.weight"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def heads(x, name):
        x = linear(x, name).reshape(len(tokens), -1, 2 * angles.shape[-1])
        return np.repeat(x, config["num_attention_heads"] // x.shape[1], axis=1)

    def rotate(x):
        a, b = np.split(x, 2, -1)
        return np.concatenate([a * np.cos(angles) - b * np.sin(angles), b * np.cos(angles) + a * np.sin(angles)], -1)

    x = weights["model.embed_tokens.weight"][tokens]
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (heads(h, f"{layer}.self_attn.{name}_proj") for name in "qkv")
        scores = np.einsum("thk,shk->hts", rotate(q), rotate(k)) / np.sqrt(q.shape[-1])
        attention = np.asarray(jax.nn.softmax(np.where(np.tri(len(tokens)), scores, -np.inf)))
        x = x + linear(np.einsum("hts,shk->thk", attention, v).reshape(len(tokens), -1), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gated = np.asarray(jax.nn.silu(linear(h, f"{layer}.mlp.gate_proj"))) * linear(h, f"{layer}.mlp.up_proj")
        x = x + linear(gated, f"{layer}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "lm_head" if "lm_head.weight" in weights else "model.embed_tokens")


def _float32(tree: dict) -> dict:
    return jax.tree.map(lambda array: np.asarray(array, np.float32), tree)
