"""One conversion by several hosts."""

import json
from collections import Counter

import numpy as np
import pytest

import tensorferry
from benchmarks.models import shapes
from tensorferry import boxes
from tensorferry.checkpoint import Array, Checkpoint
from tensorferry.dtypes import BFLOAT16
from tensorferry.layouts.base import Base
from tensorferry.layouts.translate import translate
from tensorferry.layouts.translation import Options
from tensorferry.serializer import shares
from tensorferry.tensor import IO_BYTES, Stored, trace
from tests.distributed import free_port, run_all
from tests.support import (
    assert_same_tensors,
    flip_byte,
    logits,
    python_command,
    read_orbax,
    read_safetensors,
    write_safetensors,
)

HOST = """
import json, sys
from tensorferry import TensorferryError
from tensorferry.hosts import Hosts
from tensorferry.readers.zarr import ZarrTensor
from tensorferry.serializer import shares
from tensorferry.stages import convert, requests

index, count, port, fields, shares._MIN_CONVERTED_PART_BYTES = map(json.loads, sys.argv[1:])
chunks, read_many = set(), ZarrTensor.read_many
def note(tensor, chunk):
    chunks.add(f"{tensor._name} {chunk}")
def spy(method):
    return lambda tensor, chunk, *rest: note(tensor, chunk) or method(tensor, chunk, *rest)
ZarrTensor.read_chunk, ZarrTensor.stream = spy(ZarrTensor.read_chunk), spy(ZarrTensor.stream)
ZarrTensor.read_many = lambda _, tensors: [note(t, c) for t in tensors for c in t.chunks()] and read_many(tensors) or []
try:
    hosts = Hosts(index, count, f"127.0.0.1:{port}", "secret")
    result = convert.run(requests.build(requests.ConvertRequest, **fields), hosts=hosts)
except TensorferryError as error:
    result = f"{type(error).__name__}: {error}"
assert "jax" not in sys.modules
print(json.dumps([result, sorted(chunks)]))
"""


def convert_on(count, source, destination, min_part_bytes=2**30, **options):
    """Each host's result, and how many hosts read each Orbax chunk."""
    fields = json.dumps({"source": source, "destination": destination, **options}, default=str)
    port = free_port()
    outputs = run_all([python_command(HOST, index, count, port, fields, min_part_bytes) for index in range(count)])
    results, chunks = zip(*map(json.loads, outputs), strict=True)
    return results, Counter(chunk for each in chunks for chunk in each)


def test_a_scanned_checkpoint_to_hugging_face(llama, tmp_path):
    import orbax.checkpoint as ocp

    scanned = tensorferry.convert(llama, tmp_path / "scanned", to="maxtext")["uri"]
    ocp.PyTreeCheckpointer().save(tmp_path / "stock", tensorferry.load(scanned))
    options = {"to": "huggingface", "base": llama}
    tensorferry.convert(tmp_path / "stock", tmp_path / "alone", **options)
    results, readers = convert_on(3, tmp_path / "stock", tmp_path / "split", **options)
    assert results[0] == results[1] == results[2] and not results[0]["skipped"]
    assert len(list((tmp_path / "split").glob("model-0000?-of-00003.safetensors"))) == 3
    assert_same_tensors(read_safetensors(tmp_path / "split"), read_safetensors(tmp_path / "alone"))
    np.testing.assert_array_equal(logits(tmp_path / "split"), logits(tmp_path / "alone"))
    assert 0 < max(readers.values()) < 3
    assert all(result["skipped"] for result in convert_on(2, tmp_path / "stock", tmp_path / "split", **options)[0])


def test_large_stacked_arrays_are_written_as_shards(llama, tmp_path):
    alone = tensorferry.convert(llama, tmp_path / "alone", to="maxtext")["uri"]
    [result, _], _ = convert_on(2, llama, tmp_path / "split", min_part_bytes=4096, to="maxtext")
    assert any("@" in name for name in read_safetensors(result["uri"]))
    assert_same_tensors(read_orbax(result["uri"]), read_orbax(alone))


def test_a_request_that_the_leader_refuses_fails_all(tmp_path):
    assert all("SourceNotFoundError" in result for result in convert_on(3, tmp_path / "none", tmp_path / "split")[0])


def test_more_hosts_than_tensors(tmp_path):
    source = write_safetensors(tmp_path / "source", {"w": np.arange(5)})
    convert_on(3, source, tmp_path / "split")
    assert read_orbax(tmp_path / "split")["w"].tolist() == [0, 1, 2, 3, 4]


def test_damage_that_one_host_finds_fails_all(tmp_path):
    tensorferry.save(tmp_path / "source", {name: np.ones(1000) for name in "ab"})
    flip_byte(next((tmp_path / "source").glob("*.safetensors")), -1)
    for result in convert_on(2, tmp_path / "source", tmp_path / "split")[0]:
        assert result.startswith("CorruptCheckpointError") and "'b'" in result
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


class Shaped(Stored):
    """A tensor with no values."""

    chunk = read_chunk = None

    def __init__(self, shape, chunk=None):
        super().__init__(BFLOAT16, shape)
        self.chunk = chunk or boxes.contiguous_cell(shape, IO_BYTES // 2)


@pytest.mark.parametrize("sharded_axis", [0, -1])
def test_the_plan_for_671_billion_parameters_on_32_hosts_is_balanced(sharded_axis):
    config = {"model_type": "qwen3_moe", "num_hidden_layers": 59, "hidden_size": 7168, "intermediate_size": 2048}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "num_experts": 256}
    config |= {"vocab_size": 129280, "moe_intermediate_size": 2048, "tie_word_embeddings": True}
    base = Base.of({"config.json": json.dumps(config).encode()}, "base")
    source = Checkpoint({(name,): Array(Shaped(shape)) for name, shape in shapes(config).items()})
    scanned = translate(source, Options("maxtext", base=base)).checkpoint

    def sharded(shape):
        chunk = list(shape)
        chunk[sharded_axis] = -(-shape[sharded_axis] // 128)
        return Array(Shaped(shape, tuple(chunk)))

    stock = Checkpoint(
        {path: sharded(leaf.tensor.shape) for path, leaf in scanned.arrays().items() if path != ("step",)}
    )
    exported = translate(stock, Options("huggingface", base=base)).checkpoint
    for checkpoint in scanned, exported:
        tensors = [leaf.tensor for leaf in checkpoint.arrays().values()]
        divided = shares.of_stored(tensors, 32, may_cut=checkpoint is scanned)
        loads = [sum(tensors[number].bytes_in(box) for number, box in parts) for parts in divided]
        assert sum(loads) == sum(tensor.nbytes for tensor in tensors) > 2 * 670e9
        assert max(loads) < 1.1 * sum(loads) / 32 and min(loads) > 0.9 * sum(loads) / 32
    readers = Counter()
    for parts in divided:
        needs = [need for number, box in parts for need in trace(tensors[number], box)[0]]
        readers.update({(tensor, next(tensor.chunks(box))) for tensor, box in needs})
    assert max(readers.values()) < 16
