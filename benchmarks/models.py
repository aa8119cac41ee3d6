"""Random Hugging Face models with the shapes of real ones."""

import json
import sys
from pathlib import Path


def _config(family: str, layers: int, hidden: int, mlp: int, heads: tuple[int, int, int], vocab: int, **more) -> dict:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp, "vocab_size": vocab}
    attention = dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True))
    return {"model_type": family, "tie_word_embeddings": True, "dtype": "bfloat16", **sizes, **attention, **more}


_LLAMA3 = {"rope_scaling": {"rope_type": "llama3"}}

CONFIGS = {
    "qwen3-0.6b": _config("qwen3", 28, 1024, 3072, (16, 8, 128), 151936),
    "qwen3-0.6b-float32": _config("qwen3", 28, 1024, 3072, (16, 8, 128), 151936, dtype="float32"),
    "llama3.2-1b": _config("llama", 16, 2048, 8192, (32, 8, 64), 128256, **_LLAMA3),
    "gemma3-1b": _config("gemma3_text", 26, 1152, 6912, (4, 1, 256), 262144),
    "128-experts": _config("qwen3_moe", 12, 1024, 192, (16, 4, 64), 32000, num_experts=128),
    "llama3.2-3b": _config("llama", 28, 3072, 8192, (24, 8, 128), 128256, **_LLAMA3),
}

# The largest mixtures of experts have about this many tensors. Only the count matters for planning.
MANY_TENSORS = _config("qwen3_moe", 87, 32, 16, (2, 1, 16), 256, num_experts=384)


def shapes(config: dict) -> dict[str, tuple[int, ...]]:
    family, hidden, mlp, head = (config[k] for k in ("model_type", "hidden_size", "intermediate_size", "head_dim"))
    query, key_value = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    layer = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,), "self_attn.o_proj": (hidden, query)}
    layer |= {f"self_attn.{p}_proj": (query if p == "q" else key_value, hidden) for p in "qkv"}
    if family != "llama":
        layer |= {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,)}
    if family == "gemma3_text":
        layer |= {"pre_feedforward_layernorm": (hidden,), "post_feedforward_layernorm": (hidden,)}
    if experts := config.get("num_experts", 0):
        layer["mlp.gate"] = (experts, hidden)
    for module in [f"mlp.experts.{number}" for number in range(experts)] or ["mlp"]:
        layer |= {f"{module}.{p}_proj": (hidden, mlp) if p == "down" else (mlp, hidden) for p in ("gate", "up", "down")}
    named = {f"layers.{i}.{name}": shape for i in range(config["num_hidden_layers"]) for name, shape in layer.items()}
    named |= {"embed_tokens": (config["vocab_size"], hidden), "norm": (hidden,)}
    return {f"model.{name}.weight": shape for name, shape in named.items()}


def write(config: dict, folder: Path) -> None:
    import ml_dtypes  # noqa: F401 (registers bfloat16)
    import numpy as np
    from safetensors.numpy import save_file

    # Drawing every value would take longer than the benchmark. The pool is far larger than zstd's window.
    random = np.random.default_rng(0)
    pool = (random.standard_normal(1 << 25, np.float32) * 0.02).astype(config["dtype"])
    tensors = {}
    for name, shape in shapes(config).items():
        start = random.integers(pool.size // 2)
        tensors[name] = np.resize(pool[start : start + np.prod(shape)], shape)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


if __name__ == "__main__":
    write(CONFIGS.get(sys.argv[1], MANY_TENSORS), Path(sys.argv[2]))
