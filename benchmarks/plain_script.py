"""The peer for conversions: restore everything with Orbax, transpose with NumPy, save with safetensors, and back.

Usage: plain_script.py huggingface|maxtext SOURCE DESTINATION CONFIG DTYPE. It shares no code with Tensorferry.
"""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from safetensors.numpy import load_file, save_file

SHARDS = 16  # as MaxText's importer writes


def layer_rules(config: dict) -> dict:
    """For each MaxText leaf of a layer: the Hugging Face module, and functions to it and from it."""
    family, hidden, head = config["model_type"], config["hidden_size"], config["head_dim"]
    gemma, llama = family == "gemma3_text", family == "llama"
    norm = (lambda w: scaled(w, 1, -1), lambda w: scaled(w, 1, 1)) if gemma else (lambda w: w, lambda w: w)
    dense = (lambda w: w.T, lambda w: w.T)

    def projection(scale=1.0, lanes=False):
        def to_huggingface(w):
            w = w.reshape(hidden, -1, head // 2, 2).swapaxes(2, 3) if lanes else w
            return scaled(w.reshape(hidden, -1).T, 1 / scale)

        def to_maxtext(w):
            w = w.T.reshape(hidden, -1, 2, head // 2).swapaxes(2, 3) if lanes else w.T
            return scaled(w.reshape(hidden, -1, head), scale)

        return to_huggingface, to_maxtext

    suffix = "norm" if gemma else "layer_norm"
    rules = {
        f"pre_self_attention_{suffix}/scale": ("input_layernorm", *norm),
        f"post_self_attention_{suffix}/scale": ("post_attention_layernorm", *norm),
        "self_attention/query/kernel": ("self_attn.q_proj", *projection(head**-0.5 if llama else 1, llama)),
        "self_attention/key/kernel": ("self_attn.k_proj", *projection(lanes=llama)),
        "self_attention/value/kernel": ("self_attn.v_proj", *projection()),
        "self_attention/out/kernel": (
            "self_attn.o_proj",
            lambda w: w.reshape(-1, hidden).T,
            lambda w: w.T.reshape(-1, head, hidden),
        ),
    }
    if not llama:
        rules |= {
            f"self_attention/{name}_norm/scale": (f"self_attn.{name[0]}_norm", *norm) for name in ("query", "key")
        }
    if gemma:
        rules |= {f"{when}_ffw_norm/scale": (f"{when}_feedforward_layernorm", *norm) for when in ("pre", "post")}
    for leaf, part in (("wi_0", "gate"), ("wi_1", "up"), ("wo", "down")):
        if family == "qwen3_moe":
            rules[f"moe_block/{leaf}"] = (f"mlp.experts.{{}}.{part}_proj", *dense)
            rules["moe_block/gate/kernel"] = ("mlp.gate", *dense)
        else:
            rules[f"mlp/{leaf}/kernel"] = (f"mlp.{part}_proj", *dense)
    return rules


def scaled(w: np.ndarray, scale: float, offset: float = 0) -> np.ndarray:
    if (scale, offset) == (1, 0):
        return w
    w32 = w.astype(np.float32)
    return (w32 + np.float32(offset) if offset else w32 * np.float32(scale)).astype(w.dtype)


def layer_groups(config: dict) -> dict[str, list[int] | int]:
    """The layers under each MaxText prefix: a list where they are stacked."""
    layers = list(range(config["num_hidden_layers"]))
    if config["model_type"] != "gemma3_text":
        return {"decoder/layers": layers}
    full = len(layers) // 6 * 6
    groups = {f"decoder/layers/layers_{j}": layers[j:full:6] for j in range(6)}
    return groups | {f"decoder/layers_remainder/layers_{k}": layer for k, layer in enumerate(layers[full:])}


def ends(config: dict) -> tuple[float, float]:
    """The embedding's scale and the final norm's offset."""
    if config["model_type"] != "gemma3_text":
        return 1, 0
    return float(jax.dtypes.bfloat16(config["hidden_size"] ** 0.5)), 1


def to_huggingface(source: Path, destination: Path, config: dict, dtype: str) -> None:
    checkpointer, item = ocp.PyTreeCheckpointer(), source / "0" / "items"
    as_numpy = jax.tree.map(
        lambda _: ocp.RestoreArgs(restore_type=np.ndarray), checkpointer.metadata(item).item_metadata.tree
    )
    tree = checkpointer.restore(item, restore_args=as_numpy)["params"]["params"]
    flat = {"/".join(key.key for key in path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
    scale, offset = ends(config)
    tensors = {
        "model.embed_tokens.weight": scaled(flat["token_embedder/embedding"], 1 / scale),
        "model.norm.weight": scaled(flat["decoder/decoder_norm/scale"], 1, -offset),
    }
    for prefix, layers in layer_groups(config).items():
        for leaf, (module, convert, _) in layer_rules(config).items():
            stored = flat[f"{prefix}/{leaf}"]
            per_layer = {layers: stored} if isinstance(layers, int) else {n: stored[:, i] for i, n in enumerate(layers)}
            for layer, w in per_layer.items():
                for expert, each in enumerate(w if "{}" in module else [w]):
                    tensors[f"model.layers.{layer}.{module.format(expert)}.weight"] = convert(each)
    destination.mkdir()
    (destination / "config.json").write_text(json.dumps(config))
    tensors = {name: np.ascontiguousarray(w, dtype) for name, w in tensors.items()}
    save_file(tensors, destination / "model.safetensors", metadata={"format": "pt"})


def to_maxtext(source: Path, destination: Path, config: dict, dtype: str) -> None:
    jax.config.update("jax_num_cpu_devices", SHARDS)
    tensors, (scale, offset) = load_file(source / "model.safetensors"), ends(config)

    def one_layer(layer, module, convert):
        if "{}" not in module:
            return convert(tensors.pop(f"model.layers.{layer}.{module}.weight"))
        return np.stack([one_layer(layer, module.format(expert), convert) for expert in range(config["num_experts"])])

    def leaves():
        yield "token_embedder/embedding", scaled(tensors.pop("model.embed_tokens.weight"), scale)
        yield "decoder/decoder_norm/scale", scaled(tensors.pop("model.norm.weight"), 1, offset)
        for prefix, layers in layer_groups(config).items():
            for leaf, (module, _, convert) in layer_rules(config).items():
                if isinstance(layers, int):
                    yield f"{prefix}/{leaf}", one_layer(layers, module, convert)
                else:
                    yield f"{prefix}/{leaf}", np.stack([one_layer(layer, module, convert) for layer in layers], 1)

    mesh, tree = jax.sharding.Mesh(np.array(jax.devices()), ("shards",)), {}
    for name, w in leaves():
        *parents, last = name.split("/")
        node = tree
        for key in parents:
            node = node.setdefault(key, {})
        spec = jax.P(None if len(w) % SHARDS else "shards")
        node[last] = jax.device_put(w.astype(dtype, copy=False), jax.NamedSharding(mesh, spec))
    with ocp.CheckpointManager(
        destination, item_handlers={"items": ocp.PyTreeCheckpointHandler(use_zarr3=True)}
    ) as manager:
        manager.save(0, args=ocp.args.Composite(items=ocp.args.PyTreeSave({"params": {"params": tree}})))


if __name__ == "__main__":
    to, source, destination, config_file, dtype = sys.argv[1:]
    run = to_huggingface if to == "huggingface" else to_maxtext
    run(Path(source), Path(destination), json.loads(Path(config_file).read_text()), dtype)
