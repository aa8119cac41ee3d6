"""Every family, against what transformers, MaxText and Tunix really wrote."""

import json

import numpy as np
import pytest

import tensorferry
from tensorferry import MappingError
from tensorferry.layouts.config import DEFAULTS
from tests.support import (
    assert_same_tensors,
    edited_base,
    logits,
    read_config,
    read_orbax,
    read_safetensors,
    write_safetensors,
)

ROUNDING = 3e-7
LAYOUTS = {
    "maxtext": "maxtext-scanned/0/items",
    "maxtext-unscanned": "maxtext-unscanned/0/items",
    "tunix": "tunix/1/model_params",
}

# For each family: the layouts that have a fixture, and whether MaxText's changes values.
FAMILIES = {
    "llama3.1": (LAYOUTS, True),
    "mistral": (["maxtext"], True),
    "mixtral": (["maxtext-unscanned"], True),
    "qwen2.5": (LAYOUTS, False),
    "qwen3": (LAYOUTS, False),
    "qwen3-moe": (LAYOUTS, False),
    "gemma2": (LAYOUTS, True),
    "gemma3": (["maxtext", "tunix"], True),
}
CASES = [
    pytest.param(family, layout, ROUNDING * (rescales and layout != "tunix"), id=f"{family}-{layout}")
    for family, (layouts, rescales) in FAMILIES.items()
    for layout in layouts
]


@pytest.mark.parametrize(("family", "layout", "tolerance"), CASES)
def test_to_huggingface(tmp_path, models, family, layout, tolerance):
    twin = models / family / "hf"
    tensorferry.convert(models / family / LAYOUTS[layout], tmp_path, to="huggingface", base=twin)
    assert_same_tensors(read_safetensors(tmp_path), read_safetensors(twin), tolerance)
    np.testing.assert_allclose(logits(tmp_path), logits(twin), atol=1e-4)
    for name in ("config.json", "generation_config.json"):
        assert (tmp_path / name).read_bytes() == (twin / name).read_bytes()
    assert not (tmp_path / "_METADATA").exists()


@pytest.mark.parametrize("memory", [None, 16_000], ids=["in-memory", "through-scratch"])
@pytest.mark.parametrize(("family", "layout", "tolerance"), CASES)
def test_from_huggingface_and_back_with_no_base(tmp_path, models, family, layout, tolerance, memory, request):
    if memory:
        request.getfixturevalue("small_io")
    source, truth = models / family / "hf", models / family / LAYOUTS[layout]
    padding = 160 if family == "gemma2" and layout != "tunix" else None
    result = tensorferry.convert(source, tmp_path / "a", to=layout, vocab_size=padding, memory=memory)
    assert result["uri"] == str(tmp_path / "a" / "0" / truth.name)
    assert_same_tensors(read_orbax(tmp_path / result["uri"]), read_orbax(truth), tolerance)
    if layout != "tunix":
        step = json.loads((tmp_path / "a/0/_CHECKPOINT_METADATA").read_text())
        assert step["custom_metadata"] == {"scan_layers": layout == "maxtext"}
    tensorferry.convert(tmp_path / "a", tmp_path / "b", to="huggingface", memory=memory)
    assert_same_tensors(read_safetensors(tmp_path / "b"), read_safetensors(source), tolerance)
    assert read_config(tmp_path / "b") == read_config(source)


@pytest.mark.parametrize("family", ["llama3.1", "gemma2", "qwen3-moe"])
@pytest.mark.parametrize(("source", "to"), [("maxtext", "maxtext-unscanned"), ("maxtext-unscanned", "maxtext")])
def test_scanning_is_exact_and_needs_no_base(tmp_path, models, family, source, to):
    tensorferry.convert(models / family / LAYOUTS[source], tmp_path, to=to)
    assert_same_tensors(read_orbax(tmp_path / "0/items"), read_orbax(models / family / LAYOUTS[to]))


def test_gemma3_blocks_unscan_in_layer_order(tmp_path, models):
    scanned = read_orbax(models / "gemma3" / LAYOUTS["maxtext"])
    tensorferry.convert(models / "gemma3/maxtext-scanned", tmp_path / "a", to="maxtext-unscanned")
    unscanned, name = read_orbax(tmp_path / "a/0/items"), "params/params/decoder/{}/mlp/wo/kernel".format
    np.testing.assert_equal(unscanned[name("layers_7")], scanned[name("layers/layers_1")][:, 1])
    np.testing.assert_equal(unscanned[name("layers_12")], scanned[name("layers_remainder/layers_0")])
    tensorferry.convert(tmp_path / "a", tmp_path / "b", to="maxtext")
    assert_same_tensors(read_orbax(tmp_path / "b/0/items"), scanned)


def test_maxtext_to_tunix(tmp_path, models):
    result = tensorferry.convert(models / "gemma3/maxtext-scanned", tmp_path, to="tunix", base=models / "gemma3/hf")
    assert_same_tensors(
        read_orbax(tmp_path / result["uri"]), read_orbax(models / "gemma3" / LAYOUTS["tunix"]), ROUNDING
    )


def test_a_training_checkpoint_gives_only_its_weights(tmp_path, models):
    options = {"to": "huggingface", "base": models / "qwen3/hf"}
    plan = tensorferry.convert(models / "qwen3/maxtext-train", tmp_path, **options, dry_run=True)["plan"]
    result = tensorferry.convert(models / "qwen3/maxtext-train", tmp_path, **options)
    assert_same_tensors(read_safetensors(tmp_path), read_safetensors(models / "qwen3/hf-trained"))
    assert (set(result["left_out"]), result["step"]) == ({"opt_state", "nnx_aux", "step"}, 1)
    assert plan["read_bytes"] < 1.1 * plan["write_bytes"]


def test_multimodal_gemma3_converts_as_its_text_model(tmp_path, models):
    result = tensorferry.convert(models / "gemma3/hf-multimodal", tmp_path / "a", to="maxtext")
    assert set(result["left_out"]) == {"vision_tower", "multi_modal_projector"}
    assert_same_tensors(read_orbax(tmp_path / "a/0/items"), read_orbax(models / "gemma3" / LAYOUTS["maxtext"]))
    tensorferry.convert(tmp_path / "a", tmp_path / "b", to="huggingface")
    np.testing.assert_allclose(logits(tmp_path / "b"), logits(models / "gemma3/hf"), atol=1e-4)


@pytest.mark.parametrize(("family", "layout"), [("mixtral", "maxtext-unscanned"), ("qwen3-moe", "maxtext")])
def test_experts_fused_as_transformers_holds_them(tmp_path, models, family, layout):
    from transformers import AutoModelForCausalLM

    state = AutoModelForCausalLM.from_pretrained(models / family / "hf").state_dict()
    assert any(name.endswith("gate_up_proj") for name in state)
    source = write_safetensors(
        tmp_path / "hf", {k: v.numpy() for k, v in state.items()}, read_config(models / family / "hf")
    )
    tensorferry.convert(source, tmp_path / "out", to=layout)
    assert_same_tensors(read_orbax(tmp_path / "out/0/items"), read_orbax(models / family / LAYOUTS[layout]))


def test_rope_lanes_follow_the_config_in_either_spelling_or_the_override(tmp_path, models):
    source = models / "llama3.1/hf"
    key = read_safetensors(source)["model.layers.0.self_attn.k_proj.weight"].T.reshape(40, 2, 10)
    interleaved = key[..., [0, 5, 1, 6, 2, 7, 3, 8, 4, 9]]
    plain = edited_base(source, tmp_path / "plain", rope_parameters={"rope_type": "default"})
    old = edited_base(source, tmp_path / "old", rope_parameters=None, rope_scaling={"rope_type": "llama3"})
    for number, (base, order, expected) in enumerate(
        [(plain, None, key), (old, None, interleaved), (old, "split", key), (plain, "interleaved", interleaved)]
    ):
        tensorferry.convert(source, tmp_path / f"a{number}", to="maxtext", base=base, rope_order=order)
        stored = read_safetensors(tmp_path / f"a{number}/0/items")[
            "params/params/decoder/layers/self_attention/key/kernel"
        ]
        np.testing.assert_equal(stored[:, 0], expected)
        tensorferry.convert(tmp_path / f"a{number}", tmp_path / f"b{number}", to="huggingface")
        assert_same_tensors(read_safetensors(tmp_path / f"b{number}"), read_safetensors(source), ROUNDING)


def test_gemma2_folds_the_scale_that_transformers_applies(tmp_path, models):
    base = edited_base(models / "gemma2/hf", tmp_path / "base", query_pre_attn_scalar=16)
    tensorferry.convert(models / "gemma2/hf", tmp_path / "out", to="maxtext-unscanned", base=base)
    stored = read_safetensors(tmp_path / "out/0/items")[
        "params/params/decoder/layers_1/self_attention_global/query/kernel"
    ]
    np.testing.assert_equal(
        stored.reshape(30, -1).T * 4, read_safetensors(models / "gemma2/hf")["model.layers.3.self_attn.q_proj.weight"]
    )


def test_gemma_with_as_many_key_heads_as_query_heads_is_one_stack_in_tunix(tmp_path, models):
    tensors = {
        name: np.tile(w, (2, 1)) if "k_proj" in name or "v_proj" in name else w
        for name, w in read_safetensors(models / "gemma2/hf").items()
    }
    source = write_safetensors(tmp_path / "hf", tensors, read_config(models / "gemma2/hf") | {"num_key_value_heads": 6})
    stored = read_safetensors(tensorferry.convert(source, tmp_path / "out", to="tunix")["uri"])[
        "layers/1/attn/qkv_einsum/w/value"
    ]
    expected = [tensors[f"model.layers.1.self_attn.{p}_proj.weight"].reshape(6, 8, 30).swapaxes(1, 2) for p in "qkv"]
    np.testing.assert_equal(stored, np.stack(expected))


def test_only_padding_is_cropped(tmp_path, models):
    def convert(source, name, **options):
        return tensorferry.convert(source, tmp_path / name, to="huggingface", **options)

    padded = convert(models / "gemma2/maxtext-scanned", "a", base=models / "gemma2/hf")
    assert padded["notes"] == ["Cropped the padding of token_embedder/embedding from 160 to 150 rows."]
    for family, message in (("qwen3", "not zero"), ("llama3.1", "vocabulary of 144, but config.json says 128")):
        source, base = (
            models / family / "maxtext-scanned",
            edited_base(models / family / "hf", tmp_path / family, vocab_size=128),
        )
        with pytest.raises(MappingError, match=message):
            convert(source, "b", base=base)
        assert not (tmp_path / "b").exists()
        assert convert(source, f"{family}-cropped", base=base, vocab_size=128)["notes"]
    with pytest.raises(tensorferry.RequestError, match="would drop real tokens"):
        tensorferry.convert(models / "qwen3/hf", tmp_path / "c", to="maxtext", vocab_size=128)


@pytest.mark.parametrize(("family", "ours", "theirs"), [("gemma2", 256000, 256128), ("gemma3", 262208, 262144)])
def test_the_vocabularies_of_released_gemmas(tmp_path, models, family, ours, theirs):
    tensors, config = read_safetensors(models / family / "hf"), read_config(models / family / "hf")
    tensors["model.embed_tokens.weight"] = np.ones((ours, config["hidden_size"]), np.float32)
    source = write_safetensors(tmp_path / "hf", tensors, config | {"vocab_size": ours})
    imported = tensorferry.convert(source, tmp_path / "a", to="maxtext")
    assert (
        tensorferry.inspect(imported["uri"])["tensors"]["params/params/token_embedder/embedding"]["shape"][0] == theirs
    )
    assert imported["notes"] and tensorferry.convert(tmp_path / "a", tmp_path / "b", to="huggingface")["notes"]
    rows = read_safetensors(tmp_path / "b")["model.embed_tokens.weight"][:, 0]
    np.testing.assert_allclose(rows, np.arange(ours) < theirs, atol=1e-6)


@pytest.mark.parametrize("family", DEFAULTS)
def test_our_config_defaults_are_those_of_transformers(family):
    from transformers import AutoConfig

    config = AutoConfig.for_model(family)
    assert {key: getattr(config, key) for key in DEFAULTS[family]} == DEFAULTS[family]
