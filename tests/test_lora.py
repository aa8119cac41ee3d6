import json

import numpy as np
import pytest

import tensorferry
from tensorferry import MappingError, RequestError
from tests.support import assert_same_tensors, edited_base, logits, read_safetensors


@pytest.mark.parametrize("source", ["hf", "tunix", "maxtext-scanned"])
@pytest.mark.parametrize("family", ["qwen3", "gemma3"])
def test_merging_a_tunix_adapter(tmp_path, models, family, source):
    case = models / family
    tensorferry.convert(
        case / source, tmp_path, to="huggingface", base=case / "hf", lora=case / "tunix-lora", lora_alpha=8
    )
    assert_same_tensors(read_safetensors(tmp_path), read_safetensors(case / "hf-merged"), 3e-7)
    np.testing.assert_allclose(logits(tmp_path), logits(case / "hf-merged"), atol=1e-4)


@pytest.mark.filterwarnings("error:.*missing adapter keys")
@pytest.mark.parametrize("family", ["qwen3", "gemma3"])
def test_a_tunix_adapter_as_a_folder_that_peft_loads(tmp_path, models, family):
    case = models / family
    tensorferry.convert(case / "tunix-lora", tmp_path, to="peft", base=case / "hf", lora_alpha=8)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"]) == (5, 8)
    np.testing.assert_allclose(logits(case / "hf", adapter=tmp_path), logits(case / "hf-merged"), atol=1e-4)


def test_alpha_is_never_guessed(tmp_path, models):
    with pytest.raises(RequestError, match="--lora-alpha"):
        tensorferry.convert(models / "qwen3/hf", tmp_path, to="huggingface", lora=models / "qwen3/tunix-lora")


def test_an_adapter_for_another_model(tmp_path, models, llama):
    with pytest.raises(MappingError, match=r"has the shape|not a dense projection"):
        tensorferry.convert(llama, tmp_path / "out", to="huggingface", lora=models / "qwen3/tunix-lora", lora_alpha=8)


def peft_adapter(base, folder, **options):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    config = LoraConfig(
        **{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False} | options
    )
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_rslora": True},
        {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"1.mlp.up_proj": 1}},
        {"layers_to_transform": [1], "target_modules": ["v_proj"]},
    ],
)
@pytest.mark.filterwarnings("error:.*missing adapter keys")
def test_a_peft_adapter(tmp_path, llama, options, small_io):
    adapter = peft_adapter(llama, tmp_path / "adapter", **options)
    expected = logits(llama, adapter)
    assert np.abs(expected - logits(llama)).max() > 0.1
    tensorferry.convert(llama, tmp_path / "a", to="maxtext", lora=adapter)
    tensorferry.convert(tmp_path / "a", tmp_path / "b", to="huggingface")
    np.testing.assert_allclose(logits(tmp_path / "b"), expected, atol=1e-4)
    tensorferry.convert(llama, tmp_path / "c", to="peft", lora=adapter)
    np.testing.assert_allclose(logits(llama, tmp_path / "c"), expected, atol=1e-4)
    with pytest.raises(RequestError, match="records a LoRA alpha of 6, but 7"):
        tensorferry.convert(llama, tmp_path / "d", to="huggingface", lora=adapter, lora_alpha=7)


@pytest.mark.parametrize(
    ("options", "message"), [({"use_dora": True}, "use_dora"), ({"modules_to_save": ["lm_head"]}, "would be lost")]
)
def test_a_peft_adapter_that_is_more_than_lora(tmp_path, llama, options, message):
    with pytest.raises(MappingError, match=message):
        tensorferry.convert(
            llama, tmp_path / "out", to="huggingface", lora=peft_adapter(llama, tmp_path / "adapter", **options)
        )


@pytest.mark.parametrize("together", [False, True], ids=["adapter-alone", "adapter-among-the-weights"])
def test_a_scanned_maxtext_adapter_is_merged_in_maxtexts_lanes_and_scale(tmp_path, models, together):
    """The reference adds each product to the kernel as stored, which is what MaxText computes."""
    base, random = models / "llama3.1/hf", np.random.default_rng(0)
    weights, merged = (tensorferry.load(models / "llama3.1/maxtext-scanned")["params"]["params"] for _ in range(2))
    adapter = weights if together else {"decoder": {"layers": {"self_attention": {}}}}
    for name, inputs, outputs in (("query", 40, 80), ("key", 40, 20), ("out", 80, 40)):
        a, b = random.normal(0, 0.1, (inputs, 3, 2)).astype("f4"), random.normal(0, 0.1, (2, 3, outputs)).astype("f4")
        adapter["decoder"]["layers"]["self_attention"].setdefault(name, {}).update(kernel_lora_a=a, kernel_lora_b=b)
        module = merged["decoder"]["layers"]["self_attention"][name]
        by_layer = np.moveaxis(module["kernel"], 1, 0)
        module["kernel"] = np.moveaxis(by_layer + 3 * np.einsum("ilr,rlo->lio", a, b).reshape(by_layer.shape), 0, 1)
    tensorferry.save(
        tmp_path / "adapter", adapter, step=5, item="items", metadata={"lora": {"lora_rank": 2, "lora_alpha": 6.0}}
    )
    tensorferry.save(tmp_path / "merged", merged)
    tensorferry.convert(tmp_path / "merged", tmp_path / "expected", to="huggingface", base=base)

    source = tmp_path / "adapter" if together else models / "llama3.1/maxtext-scanned"
    if together:
        with pytest.raises(MappingError, match=r"kernel_lora_a.*--lora"):
            tensorferry.convert(source, tmp_path / "out", to="huggingface", base=base)
    tensorferry.convert(source, tmp_path / "out", to="huggingface", base=base, lora=tmp_path / "adapter")
    assert_same_tensors(read_safetensors(tmp_path / "out"), read_safetensors(tmp_path / "expected"), 1e-6)
    tensorferry.convert(tmp_path / "adapter", tmp_path / "peft", to="peft", base=base)
    np.testing.assert_allclose(logits(base, tmp_path / "peft"), logits(tmp_path / "expected"), atol=1e-4)


def test_a_changed_adapter_config_is_a_changed_request(tmp_path, llama):
    adapter = peft_adapter(llama, tmp_path / "adapter")
    tensorferry.convert(llama, tmp_path / "out", to="huggingface", lora=adapter)
    config = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": 1}))
    tensorferry.convert(llama, tmp_path / "out", to="huggingface", lora=adapter, overwrite=True)
    np.testing.assert_allclose(logits(tmp_path / "out"), logits(llama, adapter), atol=1e-4)


def test_a_peft_folder_stays_one_and_must_fit_its_base(tmp_path, llama):
    adapter = peft_adapter(llama, tmp_path / "adapter")
    tensorferry.convert(adapter, tmp_path / "wide", dtype="float64")
    np.testing.assert_allclose(logits(llama, tmp_path / "wide"), logits(llama, adapter), atol=1e-5)
    with pytest.raises(MappingError, match="do not fit"):
        tensorferry.convert(
            adapter, tmp_path / "out", to="peft", base=edited_base(llama, tmp_path / "b", intermediate_size=9)
        )


def test_a_quantised_model_takes_no_adapter(tmp_path, llama):
    adapter = peft_adapter(llama, tmp_path / "adapter")
    edited_base(llama, llama, quantization_config={"quant_method": "fp8"})
    with pytest.raises(MappingError, match="Dequantise"):
        tensorferry.convert(llama, tmp_path / "out", to="huggingface", lora=adapter)


def test_weights_trained_beside_an_adapter_are_reported(tmp_path, models):
    tree = tensorferry.load(models / "qwen3/tunix-lora") | {"final_norm": {"w": {"value": np.ones(28)}}}
    tensorferry.save(tmp_path / "run", tree, step=1, item="model_params")
    tensorferry.save(tmp_path / "run", {"count": 1}, step=1, item="optimizer_state")
    result = tensorferry.convert(tmp_path / "run", tmp_path / "out", to="peft", base=models / "qwen3/hf", lora_alpha=8)
    assert result["left_out"] == ["final_norm/w", "the step's optimizer_state"]
