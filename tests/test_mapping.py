"""Tables that users write for models of their own."""

import json
import re

import numpy as np
import pytest

import tensorferry
from tensorferry import MappingError, RequestError
from tests.support import (
    assert_same_tensors,
    edited_base,
    read_orbax,
    read_safetensors,
    write_safetensors,
)


def test_an_unknown_family_lists_the_known_ones(tmp_path, llama):
    base = edited_base(llama, tmp_path / "base", model_type="ferry")
    with pytest.raises(MappingError, match=r"'ferry'.*llama, mistral.*gemma3_text.*--mapping"):
        tensorferry.convert(llama, tmp_path / "out", to="maxtext", base=base)
    tensorferry.convert(llama, tmp_path / "a", to="maxtext", base=base, mapping={"extends": "llama"})
    tensorferry.convert(llama, tmp_path / "b", to="maxtext")
    assert_same_tensors(read_safetensors(tmp_path / "a/0/items"), read_safetensors(tmp_path / "b/0/items"))


TABLE = {
    "sizes": {"layers": "n_layer"},
    "rules": [
        {
            "huggingface": "wte.weight",
            "name": "embed/table",
            "axes": "n_vocab n_embd",
            "scale": {"size": "n_embd", "power": 0.5},
        },
        {"huggingface": "h.{layer}.qkv.weight", "name": "blocks/qkv", "axes": "(3 n_head) n_embd -> n_embd 3 n_head"},
        {"huggingface": "h.{layer}.norm.weight", "name": "norms/{layer}", "axes": "n_embd", "offset": -1},
    ],
}


def test_a_table_of_ones_own_serves_both_directions(tmp_path):
    random = np.random.default_rng(0)
    shapes = {"wte.weight": (5, 4)} | {
        f"h.{n}.{k}.weight": s for n in (0, 1) for k, s in (("qkv", (6, 4)), ("norm", (4,)))
    }
    tensors = {name: random.integers(9, size=shape).astype(np.float32) for name, shape in shapes.items()}
    source = write_safetensors(
        tmp_path / "hf", tensors, {"model_type": "mine", "n_layer": 2, "n_embd": 4, "n_head": 2, "n_vocab": 5}
    )
    (tmp_path / "table.json").write_text(json.dumps(TABLE, indent=1), encoding="utf-8-sig", newline="\r\n")

    tensorferry.convert(source, tmp_path / "a", mapping=tmp_path / "table.json")
    expected = {"embed/table": tensors["wte.weight"] * 2} | {
        f"norms/{n}": tensors[f"h.{n}.norm.weight"] - 1 for n in (0, 1)
    }
    expected["blocks/qkv"] = np.stack([tensors[f"h.{n}.qkv.weight"].T.reshape(4, 3, 2) for n in (0, 1)])
    assert_same_tensors(read_orbax(tmp_path / "a"), expected)
    tensorferry.save(tmp_path / "trained", {"params": tensorferry.load(tmp_path / "a")})
    tensorferry.convert(tmp_path / "trained", tmp_path / "b", to="huggingface", mapping=TABLE, base=source)
    assert_same_tensors(read_safetensors(tmp_path / "b"), tensors)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"axes": "vocab hidden -> hidden"}, "each factor exactly once"),
        ({"axes": "(vocab hidden"}, "not of the form"),
        ({"name": "x/{layer.real}"}, "may use {layer} and {expert}"),
        ({"name": "x/{"}, "malformed"),
        ({"scale": 0}, "scale of zero"),
        ({"axis": 1}, "unknown field `axis`"),
    ],
)
def test_a_malformed_table(tmp_path, llama, rule, message):
    table = {
        "extends": "llama",
        "rules": [{"huggingface": "lm_head.weight", "name": "head", "axes": "vocab hidden"} | rule],
    }
    with pytest.raises(RequestError, match=re.escape(message)):
        tensorferry.convert(llama, tmp_path / "out", to="maxtext", mapping=table)
