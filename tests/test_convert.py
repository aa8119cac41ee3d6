"""Conversion's options, refusals and reruns, on a small Llama and on arbitrary trees."""

import json
import os
import re
import shutil

import jax
import ml_dtypes
import numpy as np
import pytest

import tensorferry
from tensorferry import DestinationError, MappingError, RequestError, UsageError
from tests.support import (
    assert_same_bits,
    assert_same_tensors,
    edited_base,
    flip_byte,
    logits,
    read_config,
    read_safetensors,
    run_python,
    snapshot,
    write_safetensors,
)


@pytest.fixture
def weights(tmp_path, llama):
    """The Llama's unscanned MaxText parameters."""
    imported = tensorferry.convert(llama, tmp_path / "imported", to="maxtext-unscanned")
    return tensorferry.load(imported["uri"])["params"]["params"]


def as_nnx(tree):
    return jax.tree.map(lambda leaf: {"value": leaf}, tree)


def with_numbered_layers(tree):
    others = {key: value for key, value in tree["decoder"].items() if not key.startswith("layers_")}
    return tree | {"decoder": others | {"layers": [tree["decoder"][f"layers_{n}"] for n in range(3)]}}


WRAPPERS = {
    "linen": lambda tree: {"params": {"params": tree}},
    "bare": lambda tree: tree,
    "nnx": as_nnx,
    "base": lambda tree: {"base": as_nnx(with_numbered_layers(tree))},
    "train state": lambda tree: {
        "model": tree,
        "opt_state": [{"mu": tree}],
        "key": jax.random.key(0),
        "step": np.int32(3),
        "name": "x",
        "n": 1,
        "none": None,
    },
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_layout_is_recognised_in_any_wrapper(tmp_path, llama, weights, wrapper):
    tensorferry.save(tmp_path / "wrapped", WRAPPERS[wrapper](weights))
    result = tensorferry.convert(tmp_path / "wrapped", tmp_path / "out", to="huggingface", base=llama)
    assert_same_tensors(read_safetensors(tmp_path / "out"), read_safetensors(llama), 1e-6)
    assert result["left_out"] == (["opt_state", "key", "step", "name", "n", "none"] if wrapper == "train state" else [])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tree: tree | {"value_head": np.ones(3)}, "No rule covers 'value_head'"),
        (lambda tree: {"params": tree, "batch_stats": np.ones(3)}, "No rule covers 'batch_stats'"),
        (lambda tree: {"decoder": tree["decoder"]}, "calls for 'token_embedder/embedding'"),
        (lambda tree: {"params": tree, "ema": tree}, "several models"),
        (lambda tree: {"w": np.ones(3)}, "is not Hugging Face's, MaxText's or Tunix's"),
        (lambda tree: jax.tree.map(lambda w: w.astype(np.int8), tree), "Dequantise"),
    ],
)
def test_a_tree_that_is_not_the_model(tmp_path, llama, weights, change, message):
    tensorferry.save(tmp_path / "odd", change(weights))
    with pytest.raises(MappingError, match=message):
        tensorferry.convert(tmp_path / "odd", tmp_path / "out", to="huggingface", base=llama)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("to", ["huggingface", "maxtext", "tunix"])
@pytest.mark.parametrize("source", ["llama", "imported"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 2}, r"No rule covers '\S*layers[._]2"),
        ({"num_hidden_layers": 4}, r"calls for '\S*layers[._]3"),
        ({"intermediate_size": 100}, r"mlp.*has the shape \(.*176.*implies \(.*100"),
        ({"num_key_value_heads": 2}, "has the shape"),
        ({"tie_word_embeddings": True}, "lm_head|logits_dense"),
        ({"hidden_size": "64"}, "must give hidden_size"),
        ({"num_hidden_layers": 10**9}, "limit"),
    ],
)
def test_a_config_that_disagrees_with_the_data(tmp_path, llama, weights, source, to, changes, message):
    base = edited_base(llama, tmp_path / "base", **changes)
    with pytest.raises(MappingError, match=message):
        tensorferry.convert(tmp_path / source, tmp_path / "out", to=to, base=base)
    assert not (tmp_path / "out").exists()


def test_a_tied_head_and_rotary_caches_in_the_file_are_left_out(tmp_path, llama):
    tensors = read_safetensors(llama)
    tensors |= {
        "lm_head.weight": tensors["model.embed_tokens.weight"],
        "model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4),
    }
    source = write_safetensors(tmp_path / "hf", tensors, read_config(llama) | {"tie_word_embeddings": True})
    left_out = tensorferry.convert(source, tmp_path / "out", to="maxtext")["left_out"]
    assert sorted(left_out) == ["lm_head.weight", "model.layers.*.self_attn.rotary_emb.inv_freq"]


@pytest.mark.parametrize("dtype", ["bf16", " BFloat16", "torch.bfloat16", ml_dtypes.bfloat16, np.dtype("bfloat16")])
def test_dtype_rounds_once_and_is_the_only_change_to_the_base(tmp_path, llama, dtype):
    config = read_config(llama) | {"unknown_field": {"dtype": "ünchanged"}}
    (llama / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    extras = {
        "tokenizer.json": b"{}\r\n",
        "chat_template.jinja": b"{{ x }}",
        "additional_chat_templates/tool.jinja": b"t",
    }
    (llama / "additional_chat_templates").mkdir()
    for name, data in extras.items():
        (llama / name).write_bytes(data)
    tensorferry.convert(llama, tmp_path / "a", to="MaxText", dtype=dtype)
    query = read_safetensors(llama)["model.layers.1.self_attn.q_proj.weight"].T * np.float32(8**-0.5)
    stored = read_safetensors(tmp_path / "a/0/items")["params/params/decoder/layers/self_attention/query/kernel"]
    assert_same_bits(stored[:, 1].reshape(64, 64), query.astype(ml_dtypes.bfloat16))

    shutil.rmtree(llama)
    tensorferry.convert(tmp_path / "a", tmp_path / "b", to="hf")
    assert read_config(tmp_path / "b") == config | {"dtype": "bfloat16"}
    assert {name: (tmp_path / "b" / name).read_bytes() for name in extras} == extras


def test_a_cast_that_overflows_publishes_nothing(tmp_path):
    tensorferry.save(tmp_path / "c", {"a": {"w": np.array([1e5], np.float32)}})
    with pytest.raises(MappingError, match="'a/w' holds 100000, which overflows float16"):
        tensorferry.convert(tmp_path / "c", tmp_path / "out", dtype="float16")
    assert os.listdir(tmp_path) == ["c"]


@pytest.mark.parametrize("to", [None, "huggingface"])
def test_max_file_size_gives_shards_that_transformers_loads(tmp_path, llama, to):
    tensorferry.convert(llama, tmp_path / "out", to=to, max_file_size="100 kB")
    sizes = [path.stat().st_size for path in (tmp_path / "out").glob("*.safetensors")]
    assert len(sizes) >= 7 and max(sizes) < 102_000
    np.testing.assert_equal(logits(tmp_path / "out"), logits(llama))


def test_select_and_rename_any_tree(tmp_path):
    one = np.ones(2, np.float32)
    tensorferry.save(tmp_path / "c", {"params": {"a": one, "list": [one, 2 * one]}, "opt": one})
    renames = {"params": "", "params/list/1": "list/last"}
    tensorferry.convert(tmp_path / "c", tmp_path / "out", select="params", rename=renames)
    np.testing.assert_equal(tensorferry.load(tmp_path / "out"), {"a": one, "list": {"0": one, "last": 2 * one}})
    for renames, message in (
        ({"opt": "params/a"}, "two leaves"),
        ({"opt": "params"}, "both a leaf and the parent"),
        ({"no": "x"}, "matches nothing"),
    ):
        with pytest.raises(tensorferry.TensorferryError, match=message):
            tensorferry.convert(tmp_path / "c", tmp_path / "bad", rename=renames)


def test_dry_run_writes_nothing_and_tells_the_truth(tmp_path, llama):
    plan = tensorferry.convert(llama, tmp_path / "new/out", to="maxtext", dry_run=True)["plan"]
    assert os.listdir(tmp_path) == ["llama"]
    result = tensorferry.convert(llama, tmp_path / "new/out", to="maxtext")
    assert plan["files"] == {
        path.name: path.stat().st_size for path in (tmp_path / result["uri"]).glob("*.safetensors")
    }
    assert plan["read_bytes"] == sum(array.nbytes for array in read_safetensors(llama).values()) + 8  # the step
    assert plan["mapping"]["params/params/decoder/layers/mlp/wo/kernel"]["from"] == [
        f"model.layers.{n}.mlp.down_proj.weight" for n in range(3)
    ]


@pytest.mark.parametrize("to", [None, "huggingface", "maxtext"])
def test_running_again(tmp_path, llama, to):
    def convert(**options):
        return tensorferry.convert(llama, tmp_path / "out", to=to, **options)

    first, source, written = convert(), snapshot(llama), snapshot(tmp_path / "out")
    assert not first["skipped"] and convert(memory="1GB")["skipped"] and convert(overwrite=True)["skipped"]
    (llama / "model.safetensors").touch()
    assert convert()["skipped"]
    with pytest.raises(DestinationError, match="overwrite"):
        convert(dtype="bf16")
    assert (snapshot(llama), snapshot(tmp_path / "out")) == (source, written)

    status = (llama / "model.safetensors").stat()
    flip_byte(llama / "model.safetensors", -1)
    os.utime(llama / "model.safetensors", ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(DestinationError, match="overwrite"):
        convert()
    assert not convert(overwrite=True)["skipped"]

    flip_byte(next((tmp_path / first["uri"]).glob("*.safetensors")), -1)
    assert not convert(overwrite=True)["skipped"]
    assert convert()["skipped"]


def test_our_huggingface_folder_may_be_edited_but_not_half_replaced(tmp_path, llama):
    tensorferry.convert(llama, tmp_path / "out", to="huggingface")
    edited_base(llama, tmp_path / "out", eos_token_id=9)
    tensorferry.convert(tmp_path / "out", tmp_path / "again", to="huggingface")
    assert read_config(tmp_path / "again")["eos_token_id"] == 9
    write_safetensors(tmp_path / "out", read_safetensors(llama))
    with pytest.raises(tensorferry.CorruptCheckpointError, match=r"delete tensorferry\.json"):
        tensorferry.inspect(tmp_path / "out")


@pytest.mark.parametrize("destination", ["llama", "llama/out", "."])
def test_the_destination_may_not_overlap_the_source(tmp_path, llama, destination):
    with pytest.raises(DestinationError, match="overlaps the source"):
        tensorferry.convert(llama, tmp_path / destination, to="maxtext", overwrite=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "onnx"}, "to must be one of huggingface"),
        ({"dtype": "int8"}, "floating"),
        ({"dtype": "bf17"}, "Unknown dtype"),
        ({"memory": "lots"}, "positive size"),
        ({"memory": 512}, "bare number counts bytes"),
        ({"step": "x"}, "step"),
        ({"vocab_size": 9}, "--to"),
        ({"to": "hf", "lora_alpha": 8}, "without lora"),
    ],
)
def test_malformed_options(tmp_path, llama, options, message):
    with pytest.raises(UsageError, match=message):
        tensorferry.convert(llama, tmp_path / "out", **options)


@pytest.mark.parametrize(
    ("text", "size"), [("512MB", 512e6), ("2 GiB", 2 << 30), ("1.5g", 1.5e9), ("256Mi", 256 << 20), (" 77 ", 77)]
)
def test_sizes_as_people_type_them(text, size):
    from tensorferry.units import parse_size

    assert parse_size(text, "memory") == size


def test_no_base(tmp_path, weights):
    tensorferry.save(tmp_path / "c", weights)
    with pytest.raises(RequestError, match="--base"):
        tensorferry.convert(tmp_path / "c", tmp_path / "out", to="huggingface")


def test_a_real_model_from_the_hub(tmp_path, hub_model):
    from transformers import AutoTokenizer

    imported = tensorferry.convert(f"hf://{hub_model}@main", tmp_path / "a", to="maxtext")
    assert re.fullmatch(f"hf://{hub_model}@[0-9a-f]{{40}}", imported["source"])
    assert tensorferry.inspect(tmp_path / "a")["provenance"]["source"] == imported["source"]
    tensorferry.convert(tmp_path / "a", tmp_path / "b", to="huggingface", base=f"hf://{hub_model}")
    np.testing.assert_equal(logits(tmp_path / "b"), logits(hub_model))
    assert (
        AutoTokenizer.from_pretrained(tmp_path / "b").chat_template
        == AutoTokenizer.from_pretrained(hub_model).chat_template
    )


def test_convert_and_inspect_import_neither_jax_nor_orbax(tmp_path, llama, weights):
    (tmp_path / "imported/0/items/tensorferry.json").unlink()  # it is then read as Orbax's
    code = """
        import sys, tensorferry
        assert not {"numpy", "tensorstore"} & set(sys.modules)
        assert tensorferry.inspect(sys.argv[1])["format"] == "orbax"
        tensorferry.convert(sys.argv[1], sys.argv[2], to="huggingface", base=sys.argv[3], dtype="bf16")
        print(sorted({"jax", "orbax", "airflow", "torch"} & set(sys.modules)))
    """
    assert run_python(code, tmp_path / "imported", tmp_path / "out", llama) == "[]\n"


def test_an_import_remembers_its_lane_order_whatever_a_later_base_says(tmp_path, llama):
    llama3 = edited_base(llama, tmp_path / "llama3", rope_scaling={"rope_type": "llama3"})
    tensorferry.convert(llama, tmp_path / "a", to="maxtext", base=llama3)
    tensorferry.convert(tmp_path / "a", tmp_path / "b", to="huggingface", base=llama)
    assert_same_tensors(read_safetensors(tmp_path / "b"), read_safetensors(llama), 1e-6)
    with pytest.raises(RequestError, match="imported with interleaved"):
        tensorferry.convert(tmp_path / "a", tmp_path / "c", to="maxtext-unscanned", rope_order="split")


def test_rounding_after_a_rescale_is_reported(tmp_path, llama):
    assert not tensorferry.convert(llama, tmp_path / "a", to="maxtext")["notes"]
    assert "rounded to bfloat16" in tensorferry.convert(llama, tmp_path / "b", to="maxtext", dtype="bf16")["notes"][0]


def test_restacking_an_unknown_family_is_refused(tmp_path, weights):
    weights["decoder"]["moe_layers"] = {"w": np.ones((2, 3))}
    tensorferry.save(tmp_path / "c", weights)
    with pytest.raises(MappingError, match="No rule covers 'decoder/moe_layers/w'"):
        tensorferry.convert(tmp_path / "c", tmp_path / "out", to="maxtext")


@pytest.mark.parametrize("to", [None, "huggingface"])
def test_a_base_of_another_family(tmp_path, llama, to):
    with pytest.raises(MappingError, match="is a llama model, but the base is a gpt2"):
        tensorferry.convert(llama, tmp_path / "out", to=to, base=edited_base(llama, tmp_path / "b", model_type="gpt2"))


def test_overwrite_spares_a_training_run_and_the_base_but_not_an_earlier_conversion(tmp_path, llama, weights):
    tensorferry.save(tmp_path / "run", weights, step=5000, item="items")
    with pytest.raises(DestinationError, match="holds '5000'"):
        tensorferry.convert(llama, tmp_path / "run", to="maxtext", overwrite=True)
    with pytest.raises(DestinationError, match="holds the base"):
        tensorferry.convert(tmp_path / "run", llama, to="huggingface", base=llama, overwrite=True)
    tensorferry.convert(llama, tmp_path / "imported", to="tunix", overwrite=True)
    assert tensorferry.inspect(tmp_path / "imported")["item"] == "model_params"


def test_dotted_names_have_parents_to_rename(tmp_path, llama):
    renames = {"model": "transformer", "model.layers.1": "last/block", "lm_head": ""}
    tensorferry.convert(llama, tmp_path / "out", select=["lm_*", "*.norm.*", "*.1.input*"], rename=renames)
    assert read_safetensors(tmp_path / "out").keys() == {
        "transformer.norm.weight",
        "last/block.input_layernorm.weight",
        "weight",
    }


def test_a_headless_model_and_a_folder_named_like_a_step(tmp_path, llama):
    tensors = {
        name.removeprefix("model."): w for name, w in read_safetensors(llama).items() if name != "lm_head.weight"
    }
    source = write_safetensors(tmp_path / "Instruct_2507", tensors, read_config(llama) | {"tie_word_embeddings": True})
    assert tensorferry.convert(source, tmp_path / "out", to="tunix")["step"] == 0
