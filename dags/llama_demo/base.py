"""The model to start from."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from tensorferry.storage.paths import replace_file, source_path

SMALL_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "float32",
    "vocab_size": 256,  # a token is a byte
    "hidden_size": 64,
    "intermediate_size": 176,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}


def choose(model: str | None, folder: str) -> str:
    """A source for `convert`: the named model, or a small random one written to `folder`."""
    if model:
        return model if "://" in model or Path(model).expanduser().exists() else f"hf://{model}"
    path = source_path(folder)
    replace_file(path / "config.json", json.dumps(SMALL_CONFIG, indent=2).encode())
    replace_file(path / "model.safetensors", save(_random_weights(SMALL_CONFIG), metadata={"format": "pt"}))
    return str(path)


def _random_weights(config: dict) -> dict[str, np.ndarray]:
    hidden, mlp, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    key_value = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (key_value, hidden),
        "self_attn.v_proj": (key_value, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (mlp, hidden),
        "mlp.up_proj": (mlp, hidden),
        "mlp.down_proj": (hidden, mlp),
    }
    shapes = {"model.embed_tokens": (vocab, hidden), "model.norm": (hidden,), "lm_head": (vocab, hidden)}
    shapes |= {f"model.layers.{i}.{name}": s for i in range(config["num_hidden_layers"]) for name, s in layer.items()}
    random = np.random.default_rng(0)
    return {
        f"{name}.weight": random.normal(len(shape) == 1, 0.1, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
