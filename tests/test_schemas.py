"""Sparse and ragged leaves, and the containers of Flax and optax."""

import sys
from enum import Enum
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental import sparse
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import tensorferry
from tensorferry import MappingError, Ragged, RequestError
from tensorferry.checkpoint import Sharding
from tests.strategies import ix, selectors
from tests.support import assert_same_bits, read_orbax, unavailable

FORMS = {
    **{kind.__name__: kind.fromdense for kind in (sparse.BCOO, sparse.BCSR, sparse.COO, sparse.CSR)},
    **{name: getattr(scipy.sparse, name) for name in ("coo_array", "coo_matrix", "csr_array", "csr_matrix")},
}
rng = np.random.default_rng(0)
MATRIX = np.where(rng.random((9, 7)) < 0.3, rng.normal(size=(9, 7)), 0).astype(np.float32)


def densify(value):
    return value.toarray() if scipy.sparse.issparse(value) else np.asarray(value.todense())


@pytest.fixture(scope="module")
def every_form(tmp_path_factory):
    path = tmp_path_factory.mktemp("sparse") / "c"
    tree = {name: make(MATRIX) for name, make in FORMS.items()}
    tensorferry.save(path, tree)
    return path, tree


@pytest.mark.parametrize("loader", ["direct", "safetensors"])
@pytest.mark.parametrize("with_like", [False, True])
def test_each_sparse_class_comes_back(every_form, loader, with_like):
    path, tree = every_form
    loaded = tensorferry.load(path, tree if with_like else None, loader=loader)
    for name, value in tree.items():
        assert type(loaded[name]) is type(value)
        assert_same_bits(densify(loaded[name]), MATRIX)
    assert loaded["BCOO"].indices_sorted and loaded["COO"]._rows_sorted


def test_orbax_reads_the_parts(every_form):
    path, tree = every_form
    parts = read_orbax(path)
    assert_same_bits(parts["BCOO/1"], tree["BCOO"].indices)
    assert_same_bits(parts["csr_array/indptr"], tree["csr_array"].indptr)


@settings(max_examples=25)
@given(selectors(MATRIX.shape))
def test_a_selection_of_a_sparse_tensor_agrees_with_numpy(every_form, chosen):
    path, tree = every_form
    expected = MATRIX[ix(chosen, MATRIX.shape)]
    for value in tensorferry.load(path, select={"*": chosen}, dense=True).values():
        np.testing.assert_array_equal(value, expected, strict=True)
    for name, value in tensorferry.load(path, select={"*": chosen}).items():
        assert (type(value), value.shape) == (type(tree[name]), expected.shape)
        if expected.size and (name.islower() or name == "BCOO"):  # the others compile slowly
            np.testing.assert_array_equal(densify(value), expected, strict=True)
        elif "CSR" in name:
            assert (scipy.sparse.csr_array((value.data, value.indices, value.indptr), value.shape) == expected).all()


def test_dense_adds_duplicates_and_drops_padding(tmp_path):
    data, indices = jnp.array([1, 2, 4, 8], jnp.bfloat16), jnp.array([[0, 1], [0, 1], [2, 3], [1, 0]])
    value = sparse.BCOO((data, indices), shape=(2, 3))
    tensorferry.save(tmp_path / "c", value)
    assert_same_bits(tensorferry.load(tmp_path / "c", dense=True), value.todense())


def test_a_dense_template_gives_a_sharded_dense_array(every_form):
    sharding = NamedSharding(Mesh(np.array(jax.devices()[:3]), "x"), PartitionSpec("x"))
    like = {"csr_array": jax.ShapeDtypeStruct(MATRIX.shape, jnp.bfloat16, sharding=sharding)}
    loaded = tensorferry.load(every_form[0], like, select="csr_array")["csr_array"]
    assert loaded.sharding == sharding
    assert_same_bits(loaded, MATRIX.astype(jnp.bfloat16))


def test_a_few_rows_of_a_matrix_too_large_to_be_dense(tmp_path):
    huge = scipy.sparse.coo_array(([5.0, 6.0], ([3, 10**9], [2, 4])), shape=(10**10, 10**10))
    tensorferry.save(tmp_path / "c", {"m": huge})
    loaded = tensorferry.load(tmp_path / "c", select={"m": ([10**9, 3], slice(5))}, dense=True)["m"]
    assert loaded.tolist() == [[0, 0, 0, 0, 6], [0, 0, 5, 0, 0]]


def test_other_ranks_and_batches(tmp_path):
    cube = np.stack([MATRIX, MATRIX[::-1]])
    tree = {
        "batched": sparse.BCOO.fromdense(cube, n_batch=1),
        "cube": scipy.sparse.coo_array(cube),
        "vector": scipy.sparse.csr_array(MATRIX[:, 1]),
    }
    tensorferry.save(tmp_path / "c", tree)
    for name, value in tensorferry.load(tmp_path / "c").items():
        assert_same_bits(densify(value), densify(tree[name]))
    for name, value in tensorferry.load(tmp_path / "c", select={"*": [1]}, dense=True).items():
        np.testing.assert_array_equal(value, densify(tree[name])[[1]])
    with pytest.raises(RequestError, match=r"'batched' has batch.*dense=True"):
        tensorferry.load(tmp_path / "c", select={"batched": [1]})


def test_a_template_may_have_other_entries_but_not_another_shape(every_form):
    path, _ = every_form
    like = {"csr_array": scipy.sparse.csr_array(MATRIX.shape, dtype=np.float32)}
    assert_same_bits(tensorferry.load(path, like, select="csr_array")["csr_array"].toarray(), MATRIX)
    with pytest.raises(MappingError, match=r"'BCOO' is a BCOO of shape \(9, 7\).*\(7, 9\)"):
        tensorferry.load(path, {"BCOO": sparse.BCOO.fromdense(MATRIX.T)}, select="BCOO")


def test_a_template_says_what_the_arrays_of_an_orbax_checkpoint_make(tmp_path):
    import orbax.checkpoint as ocp

    tree = {"m": sparse.BCOO.fromdense(MATRIX)}
    ocp.PyTreeCheckpointer().save(tmp_path / "c", tree)
    assert_same_bits(tensorferry.load(tmp_path / "c", jax.eval_shape(lambda: tree))["m"].todense(), MATRIX)


def test_convert_keeps_a_sparse_tensor(every_form, tmp_path):
    tensorferry.convert(every_form[0], tmp_path / "c", dtype="bfloat16", rename={"BCSR": "a/b"})
    loaded = tensorferry.load(tmp_path / "c", select="a")["a"]["b"]
    assert_same_bits(loaded.todense(), MATRIX.astype(jnp.bfloat16))
    with pytest.raises(MappingError, match=r"'csr_array' cannot be a csr_array.*dense=True"):
        tensorferry.load(tmp_path / "c", select="csr_array")


ROWS = [np.arange(length * 2, dtype=np.int32).reshape(-1, 2) + 10 * length for length in (3, 0, 5, 1, 3, 2)]


@settings(max_examples=40)
@given(selectors((len(ROWS),)), st.slices(6), st.booleans())
def test_a_selection_of_a_ragged_tensor_agrees_with_lists(tmp_path_factory, rows, within, on_device):
    path, convert = tmp_path_factory.mktemp("ragged") / "c", jnp.asarray if on_device else np.asarray
    splits = np.cumsum([0, *map(len, ROWS)], dtype=np.int32)
    tensorferry.save(path, {"r": Ragged(convert(np.concatenate(ROWS)), convert(splits))})
    whole = tensorferry.load(path)["r"]
    assert type(whole) is Ragged and isinstance(whole.values, jax.Array) == on_device
    assert_same_bits(whole.row_splits, splits)
    values, splits = tensorferry.load(path, select={"r": (rows[0], within, [1])})["r"]
    found = [np.asarray(values)[start:stop].tolist() for start, stop in pairwise(splits)]
    assert found == [ROWS[row][within][:, [1]].tolist() for row in ix(rows, (len(ROWS),))[0]]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (Ragged(np.zeros(3), np.array([0, 2])), "rise from 0 to 3"),
        (Ragged(np.zeros(3), np.array([0, 4, 3])), "rise from 0 to 3"),
        (Ragged([1], [0, 1]), "must be an array"),
        (scipy.sparse.lil_array(MATRIX), "tocsr"),
    ],
)
def test_what_cannot_be_stored_is_named(tmp_path, value, message):
    with pytest.raises(RequestError, match=f"Cannot save 'bad'.*{message}"):
        tensorferry.save(tmp_path / "c", {"bad": value})


def test_flax_and_optax_states_come_back_in_their_own_containers(tmp_path):
    try:
        from flax import nnx
    except ImportError as error:
        unavailable(f"this Flax does not work with this JAX: {error}")
    import flax.linen as nn
    import optax
    from flax.training.train_state import TrainState

    def make(seed):
        layer, rngs = nn.Dense(3), nnx.Rngs(seed)
        params = layer.init(jax.random.key(seed), jnp.ones(2))
        return {
            "linen": TrainState.create(apply_fn=None, params=params, tx=optimizer),
            "nnx": nnx.state(nnx.Sequential(nnx.Linear(2, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))),
        }

    def bits(leaf):
        is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return jax.random.key_data(leaf) if is_key else leaf

    optimizer = optax.chain(optax.clip(1), optax.adamw(1e-3))
    tensorferry.save(tmp_path / "c", state := make(0))
    loaded = tensorferry.load(tmp_path / "c", make(1))
    assert jax.tree.structure(loaded) == jax.tree.structure(state)
    jax.tree.map(lambda a, b: assert_same_bits(bits(a), bits(b)), loaded, state)


def test_without_scipy_the_error_says_what_to_do(every_form, monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.sparse", None)
    with pytest.raises(MappingError, match=r"'csr_array' is sparse: install scipy"):
        tensorferry.load(every_form[0], select="csr_array")
    assert_same_bits(tensorferry.load(every_form[0], select="csr_array", dense=True)["csr_array"], MATRIX)


def test_both_names_of_a_cpu_device_are_one():
    assert len({Sharding("TFRT_CPU_0"), Sharding("cpu:0")}) == 1
    assert Sharding("TFRT_CPU_1") != Sharding("cpu:0") != "cpu:0"


@pytest.mark.parametrize("names", [(0, 1), tuple(Enum("Axis", {"DATA": "0", "MODEL": "1"}, type=str))])
def test_mesh_axes_that_are_not_plain_strings(tmp_path, names):
    sharding = NamedSharding(Mesh(np.array(jax.devices()).reshape(4, 2), names), PartitionSpec(None, names))
    tensorferry.save(tmp_path / "c", jax.device_put(np.ones((2, 8), np.float32), sharding))
    assert tensorferry.load(tmp_path / "c").sharding.spec == PartitionSpec(None, ("0", "1"))


def test_a_conversion_is_not_skipped_when_the_same_numbers_mean_something_else(tmp_path):
    def save(size):
        matrix = scipy.sparse.coo_array(([1.0], ([0], [0])), (size, size))
        tensorferry.save(tmp_path / "source", {"w": matrix}, overwrite=True)

    save(3)
    tensorferry.convert(tmp_path / "source", tmp_path / "c")
    save(5)
    with pytest.raises(tensorferry.DestinationError):
        tensorferry.convert(tmp_path / "source", tmp_path / "c")
