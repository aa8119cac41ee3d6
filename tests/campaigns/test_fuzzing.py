"""Whatever a file or a request holds, only TensorferryError comes out, in little time and memory."""

import json
import os
import shutil
import subprocess
import sys

import flax.serialization
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import scipy.sparse
from jax.experimental import sparse
from safetensors.numpy import save_file

import tensorferry
from tests.campaigns import fuzzer
from tests.support import ROOT, unavailable, write_safetensors


def write_llama(folder):
    layer = {f"self_attn.{name}_proj": (8, 8) for name in "qkvo"} | {"mlp.down_proj": (8, 16)}
    layer |= {"mlp.up_proj": (16, 8), "mlp.gate_proj": (16, 8), "input_layernorm": 8, "post_attention_layernorm": 8}
    shapes = {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": (32, 8), "model.norm": 8, "lm_head": (32, 8)}
    config = {"model_type": "llama", "hidden_size": 8, "intermediate_size": 16, "vocab_size": 32, "dtype": "float32"}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "tie_word_embeddings": False}
    write_safetensors(folder, {f"{name}.weight": np.ones(shape, np.float32) for name, shape in shapes.items()}, config)
    (folder / "table.json").write_text(json.dumps(fuzzer.TABLE))
    (adapter := folder / "adapter").mkdir()
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_{}.weight"
    factors = {name.format("A"): np.ones((2, 8), np.float32), name.format("B"): np.ones((8, 2), np.float32)}
    save_file(factors, adapter / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "lora_alpha": 4, "alpha_pattern": {"q_proj": 2}, "init_lora_weights": True}
    (adapter / "adapter_config.json").write_text(json.dumps(config))


def write_good_inputs(good):
    shutil.copytree(ROOT / "tests" / "stored", good)
    eye = np.eye(2, 3, dtype=np.float32)
    forms = [sparse.BCSR.fromdense(eye), sparse.COO.fromdense(eye), sparse.BCOO.fromdense(eye, n_batch=1)]
    tensorferry.save(good / "composites", [*forms, scipy.sparse.csr_array(eye), scipy.sparse.coo_array(eye)])
    write_llama(good / "llama")
    options = {"mapping": good / "llama/table.json", "lora": good / "llama/adapter"}
    tensorferry.convert(good / "llama", good / "unused", to="maxtext", **options)
    tensorferry.convert(good / "llama", good / "maxtext", to="maxtext")

    (good / "sharded").mkdir()
    files = {name: f"model-0000{number}-of-00002.safetensors" for number, name in enumerate("ab", 1)}
    for name, file in files.items():
        save_file({name: eye}, good / "sharded" / file, {"format": "pt"})
    (good / "sharded/model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))

    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("x",))
    tree = {"w": jax.device_put(eye, jax.NamedSharding(mesh, jax.P("x"))), "list": [np.zeros(2), 3], "text": "a"}
    ocp.PyTreeCheckpointer().save(good / "orbax", tree | {"key": jax.random.key(0), "none": None})
    for version in (2, 3):
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=version == 3)
        ocp.Checkpointer(handler).save(good / f"orbax-zarr{version}", tree)
    path = good / "orbax-zarr3/_METADATA"  # as before Orbax 0.7, a chunk that is absent is one of zeros
    path.write_text(json.dumps(json.loads(path.read_text()) | {"store_array_data_equal_to_fill_value": False}))

    packed = {"a": eye, "empty": np.zeros((0, 1)), "b": [np.float32(1), 2, 1j, "text", None]}
    (good / "flax").mkdir()
    (good / "flax/flax_model.msgpack").write_bytes(flax.serialization.msgpack_serialize(packed))
    shutil.copytree(good / "orbax-zarr2/w", good / "early-orbax/w")
    early = packed | {"w": "PLACEHOLDER://w"}
    (good / "early-orbax/checkpoint").write_bytes(flax.serialization.msgpack_serialize(early))
    for name in {name for name, _, _ in fuzzer.FILES}:
        assert tensorferry.verify(good / name)["ok"]


def test_only_our_errors_come_out(tmp_path, capsys):
    if sys.platform != "linux":
        unavailable("only Linux enforces a cap on memory")
    write_good_inputs(tmp_path / "good")
    (tmp_path / "case").mkdir()
    write_safetensors(tmp_path / "case/outside", {"a": np.ones(2)})
    command = [sys.executable, "-X", "faulthandler", "-m", fuzzer.__name__, tmp_path]
    env = os.environ | {"MALLOC_ARENA_MAX": "2", "PYTHONPATH": str(ROOT)}  # an arena reserves 64 MB of the cap
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    findings, case, ends = {}, None, {}
    for event in map(json.loads, done.stdout.splitlines()):
        case, ends = event.get("case", case), event.get("ends", ends)
        if "finding" in event:
            findings.setdefault(event["finding"], f"{event['finding']}: {event['message']!a} ({case})")
    if done.returncode:
        findings["death"] = f"The process died in {case}: {done.stderr[-3000:]}"
    with capsys.disabled():
        print(f"\n{ends}")
    if findings:
        pytest.fail("\n".join(sorted(findings.values())), pytrace=False)
    assert ends["accepted"] and ends["CorruptCheckpointError"]
