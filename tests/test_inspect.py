"""The tree that `inspect` prints, and its digests."""

import hashlib

import numpy as np
import pytest
import tensorstore
from hypothesis import given
from hypothesis import strategies as st

import tensorferry
from tensorferry import outline
from tensorferry.readers import kvstore, zarr
from tensorferry.stages import budget, digests
from tests.support import write_safetensors
from tests.test_cli import cli


def shown(*arguments):
    done = cli("inspect", *arguments)
    assert done.returncode == 0, done.stderr
    return [" ".join(line.split()) for line in done.stdout.splitlines()[2:]]


def test_like_layers_share_their_rows(tmp_path):
    layers = [{"w": np.ones((10, 25), np.float32), "b": np.ones(5 if n else 7, np.int8)} for n in range(12)]
    tensorferry.save(tmp_path / "c", {"model": {"layers": layers}, "note": "\x1b[2J", "none": None})
    assert shown(tmp_path / "c") == [
        "model/layers/ 12.1 kB",
        "0/ 1.01 kB",
        "b int8 (7,) 7 B",
        "w float32 (10, 25) 1 kB",
        "{1..11}/ 11 x 1 kB",
        "b int8 (5,) 5 B",
        "w float32 (10, 25) 1 kB",
        "none None",
        "note '\\x1b[2J'",
    ]
    assert [line.split("/")[0] for line in shown(tmp_path / "c", "--all")[1:-2:3]] == list(map(str, range(12)))
    assert shown(tmp_path / "c", "--select", "*/3/b") == ["model/layers/3/b int8 (5,) 5 B"]


def test_dotted_names_are_a_tree_too(tmp_path):
    write_safetensors(tmp_path, {f"h.{n}.w": np.ones(2, np.int8) for n in range(3)})
    assert shown(tmp_path) == ["h. 6 B", "{0..2}.w int8 (2,) 3 x 2 B"]
    assert sum(hashlib.sha256(b"\1\1").hexdigest() in line for line in shown(tmp_path, "--sha256")) == 3


def test_a_hundred_thousand_tensors_fit_on_a_page():
    experts = {f"layer_{n // 1000}/expert_{n % 1000}/w": outline.Leaf(4, "int8 (4,)") for n in range(100_000)}
    assert [row[0] for row in outline.rows(experts, fold=True)] == ["layer_{0..99}/", "  expert_{0..999}/w"]
    unlike = outline.rows({f"w{n}": outline.Leaf(1, f"int8 ({n},)") for n in range(100_000)}, fold=True)
    assert len(unlike) == 61 and unlike[-1][0].startswith("... and 99,940 more")


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 10)), max_size=3), st.sampled_from([1, 10**6]))
def test_digests_of_any_chunking(tmp_path_factory, axes, budget_bytes):
    folder, shape = tmp_path_factory.mktemp("zarr"), [size for size, _ in axes]
    values = np.random.default_rng(0).random(shape, np.float32)
    metadata = {"chunks": [chunk for _, chunk in axes], "compressor": {"id": "zstd"}}
    spec = {"driver": "zarr", "kvstore": f"file://{folder}/w/", "metadata": metadata}
    tensorstore.open(spec, create=True, shape=shape, dtype=values.dtype).result().write(values).result()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(zarr, "IO_BYTES", 24)
        patch.setattr(digests, "IO_BYTES", 40)
        for module in (budget, digests):
            patch.setattr(module, "SMALL_BYTES", 16)
        patch.setattr(zarr, "_parse", zarr._parse.__wrapped__)
        tensor = zarr.ZarrTensor("w", "w/", kvstore.list_values(folder), sparse=False)
        assert digests.sha256([tensor], budget_bytes, None, None) == [hashlib.sha256(values.tobytes()).hexdigest()]
