"""Seeded property tests of the engine against NumPy."""

import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorferry
from tensorferry import boxes, derived
from tensorferry.casting import recast
from tensorferry.copying import copy_into
from tensorferry.dtypes import BY_NAME
from tensorferry.host_tensor import HostTensor
from tensorferry.serializer import executor, grouping
from tensorferry.tensor import Stored, evaluate
from tests.support import assert_same_bits, assert_same_tensors, flatten, read_orbax, read_safetensors


def shapes(low=1, high=7, axes=4):
    return st.lists(st.integers(low, high), max_size=axes).map(tuple)


def counting(shape, dtype=np.int32):
    return (np.arange(int(np.prod(shape))) % 30011).astype(dtype).reshape(shape)


def draw_box(draw, shape):
    starts = [draw(st.integers(0, size - 1)) for size in shape]
    return tuple((start, draw(st.integers(start + 1, size))) for start, size in zip(starts, shape, strict=True))


def draw_groups(draw, factors):
    groups = []
    for factor in factors:
        if groups and draw(st.booleans()):
            groups[-1] += (factor,)
        else:
            groups.append((factor,))
    return tuple(groups)


@given(shapes(), st.integers(1, 300), st.integers(1, 600))
def test_contiguous_cells_tile_a_tensor_in_order_and_nest(shape, small, large):
    block = boxes.contiguous_cell(shape, small)
    piece = boxes.contiguous_cell(shape, large, block)
    assert np.prod(block) <= small and np.prod(piece) <= max(large, np.prod(block))
    everything, values = boxes.whole(shape), counting(shape)
    nested = [cell for each in boxes.tiles(everything, piece) for cell in boxes.tiles(each, block)]
    assert nested == list(boxes.tiles(everything, block))
    assert [boxes.cell_number(cell, block, shape) for cell in nested] == list(range(boxes.cell_count(shape, block)))
    assert_same_bits(np.concatenate([values[boxes.index(cell)].ravel() for cell in nested]), values.ravel())


@given(
    st.data(),
    st.lists(st.sampled_from([1, 2, 3, 17, 64, 600]), min_size=2, max_size=4),
    st.sampled_from(["u1", "bfloat16", "f4", "c16"]),
)
def test_the_tiled_copy_is_a_copy(data, shape, dtype):
    while np.prod(shape) > 500_000:
        shape.remove(max(shape))
    source = counting(shape, dtype).transpose(data.draw(st.permutations(range(len(shape)))))
    out = np.zeros((2, *source.shape[:-1], source.shape[-1] + 1), dtype)[1, ..., 1:]
    copy_into(out, source)
    assert_same_bits(out, source)


@settings(max_examples=300)
@given(st.data(), shapes(high=4, axes=5))
def test_any_box_of_any_rearrangement(data, sizes):
    order = data.draw(st.permutations(range(len(sizes))))
    before, after = draw_groups(data.draw, range(len(sizes))), draw_groups(data.draw, order)
    values = counting(sizes)
    source = HostTensor(values.reshape([int(np.prod([sizes[f] for f in group])) for group in before]))
    tensor = derived.Rearranged(source, sizes, before, after)
    box = draw_box(data.draw, tensor.shape)
    assert_same_bits(evaluate(tensor, box), values.transpose(order).reshape(tensor.shape)[boxes.index(box)])


class Chunked(Stored):
    """Counts its reads, and streams in slabs as a compressed chunk does."""

    def __init__(self, values, chunk):
        super().__init__(values.dtype, values.shape)
        self.values, self._chunk, self.reads = values, chunk, []

    chunk = property(lambda self: self._chunk)
    slab = property(lambda self: boxes.contiguous_cell(self._chunk, 11))

    def read_chunk(self, chunk, out):
        self.reads.append(chunk)
        out[...] = self.values[boxes.index(chunk)]

    def stream(self, chunk):
        self.reads.append(chunk)
        return ((slab, self.values[boxes.index(slab)]) for slab in boxes.tiles(chunk, self.slab))


@settings(max_examples=150)
@given(st.data(), st.tuples(*[st.integers(1, 12)] * 3), st.sampled_from([300, 2000, 10**6]), st.booleans())
def test_any_plan_gives_the_right_bytes_and_reads_each_chunk_once(small_io, data, shape, budget_bytes, stacking):
    def chunked(values):
        return Chunked(values, tuple(data.draw(st.integers(1, size)) for size in values.shape))

    def transposed(tensor):
        return derived.Rearranged(tensor, tensor.shape, ((0,), (1,)), ((1,), (0,)))

    stacked = counting(shape)
    if stacking:
        sources = [chunked(stacked[:, layer].T) for layer in range(shape[1])]
        outputs = [(derived.Stacked([transposed(each) for each in sources], 1), stacked)]
    else:
        sources = [chunked(stacked)]
        outputs = [(transposed(derived.Taken(sources[0], 1, n)), stacked[:, n].T) for n in range(shape[1])]
    plan = grouping.plan(
        ((str(n), t) for n, (t, _) in enumerate(outputs)), budget_bytes=budget_bytes, max_file_bytes=900
    )
    files = [bytearray(file.size) for file in plan.files]

    def sink(write, arrays):
        files[write.file][write.offset : write.offset + write.nbytes] = b"".join(map(np.ndarray.tobytes, arrays))

    with tempfile.TemporaryDirectory() as scratch:
        executor.execute(plan, sink, Path(scratch), None)
    for entry, (_, expected) in zip(plan.entries, outputs, strict=True):
        assert files[entry.file][entry.offset :][: expected.nbytes] == expected.tobytes()
    assert plan.cache_bytes <= budget_bytes
    assert all(sorted(source.reads) == list(source.chunks()) for source in sources)


arrays = st.builds(counting, shapes(low=0), st.sampled_from(["bool", "i1", "bfloat16", "f4", "i8", "c8"]))
keys = st.text("abé _-'\"", min_size=1, max_size=3)
trees = st.recursive(
    arrays,
    lambda inner: st.lists(inner, min_size=1, max_size=3) | st.dictionaries(keys, inner, min_size=1, max_size=3),
    max_leaves=8,
)


@settings(max_examples=40)
@given(st.dictionaries(keys, trees, min_size=1, max_size=3))
def test_three_readers_agree_on_any_tree(small_io, tree):
    with tempfile.TemporaryDirectory() as folder:
        tensorferry.save(f"{folder}/a", tree)
        tensorferry.convert(f"{folder}/a", f"{folder}/b", max_file_size=200, memory=1000)
        for found in (
            flatten(tensorferry.load(f"{folder}/b")),
            read_safetensors(f"{folder}/b"),
            read_orbax(f"{folder}/b"),
        ):
            assert_same_tensors(found, flatten(tree))


def test_rounding_to_bfloat16_matches_ml_dtypes_at_every_tie():
    bits = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | np.array(
        [0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32
    )
    values = bits.view(np.float32)
    values = values[np.abs(values) <= float(ml_dtypes.finfo("bfloat16").max)]
    rounded = recast(values, BY_NAME["bfloat16"], "w")
    assert_same_bits(rounded, values.astype(ml_dtypes.bfloat16))
    assert_same_bits(recast(rounded, BY_NAME["float32"], "w"), rounded.astype(np.float32))


@pytest.mark.parametrize(
    ("dtype", "fits", "overflows"),
    [
        ("float16", 65519, 65520),
        ("bfloat16", 3.39e38, 3.4e38),
        ("float8_e4m3fn", 460, 470),
        ("float4_e2m1fn", 6.5, 100),
    ],
)
def test_a_cast_may_round_but_not_overflow(dtype, fits, overflows):
    largest = float(ml_dtypes.finfo(dtype).max)
    assert recast(np.array([-fits], np.float32), BY_NAME[dtype], "w").astype(np.float32) == [-largest]
    with pytest.raises(tensorferry.MappingError, match=f"'w' holds .* overflows {dtype}"):
        recast(np.array([1, overflows], np.float32), BY_NAME[dtype], "w")


def test_a_cast_keeps_nan_and_infinity_or_refuses():
    values = np.array([np.nan, -np.inf, 1], np.float32)
    np.testing.assert_equal(recast(values, BY_NAME["bfloat16"], "w").astype(np.float32), values)
    with pytest.raises(tensorferry.MappingError, match="holds -inf"):
        recast(values, BY_NAME["float8_e4m3fn"], "w")
