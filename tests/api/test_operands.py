"""Each kind of operand: narrow Dask arrays, files, results and sparse arrays."""

import pickle
from contextlib import nullcontext

import dask
import dask.array as da
import h5py
import numpy as np
import pytest
import scipy.sparse
import zarr
from forcing import forced_plans
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from nodes import opaque, origins
from safetensors.numpy import save_file
from strategies import assert_same, chunkings, equations, seeded

import contractile as ct


def values(*shape):
    return np.asarray(np.random.default_rng(shape).integers(-3, 4, shape) * 1.0)


ARITHMETIC = [
    lambda x: x * x - 1,
    lambda x: 2 - x,
    lambda x: abs(x).astype("f4"),
    lambda x: np.where(x > 0, x, 5),
    lambda x: x.clip(-1, 2),
    lambda x: np.add(x, 1, dtype="f8"),
    lambda x: x + values(*x.shape[1:]),
    lambda x: x - x.max(axis=0, keepdims=True) if x.ndim and x.size else x,
    lambda x: x.T,
    lambda x: x.swapaxes(0, -1) if x.ndim else x,
    lambda x: x * np.array(2, "f4"),
    lambda x: x.rechunk(2) if isinstance(x, da.Array) and x.size else x,
]


@seeded(150)
@given(st.data(), st.sampled_from(["memory", "zarr", "result"]))
@pytest.mark.slow
def test_slices_transposes_and_arithmetic(data, source):
    expected = values(7, 6, 5)
    chunks = data.draw(chunkings(expected.shape))
    lazy = {
        "memory": lambda: da.from_array(expected, chunks),
        "zarr": lambda: da.from_zarr(zarr.array(expected, chunks=(3, 4, 2))),
        "result": lambda: ct.matmul(expected, np.eye(5), chunks=chunks),
    }[source]()
    for _ in range(data.draw(st.integers(1, 4))):
        if data.draw(st.booleans()):
            index = data.draw(basic_indices(expected.shape, allow_newaxis=True))
            lazy, expected = lazy[index], np.asarray(expected[index])
        else:
            function = data.draw(st.sampled_from(ARITHMETIC))
            lazy, expected = function(lazy), np.asarray(function(expected))
    with forced_plans(data.draw(st.integers(0, 99))):
        assert_same(ct.compute(lazy), expected)
        assert_same(ct.einsum("...,", lazy, 2.0).compute(), expected.astype("f8") * 2)


def test_what_is_planned_and_what_is_left_to_dask(tmp_path):
    np.save(tmp_path / "g.npy", values(8, 6))
    g = ct.open(tmp_path / "g.npy").rechunk(3)
    for x in (g, g[1:, ::-2].T, g[2], (g - g.mean(0)) / 2, ct.matmul(g, g.T) / 8):
        assert not opaque(x)
    for x in (g[[0, 2, 3]], g.reshape(2, 4, 6), g.cumsum(0) + 1):
        assert not opaque(x)
        assert_same(ct.compute(x), x.compute(scheduler="sync"))
    for x in (da.cumsum(g, 0) + 1, g.map_blocks(np.sort)):
        assert opaque(x)
        assert_same(ct.compute(x), x.compute())


@pytest.mark.parametrize(
    "build",
    [
        lambda z: da.from_zarr(z).swapaxes(0, 1),
        lambda z: da.from_zarr(z) * np.array(2.0),
        lambda z: da.from_zarr(z, inline_array=True) + 1,
        lambda z: sum(range(1, 65), da.from_zarr(z)),
    ],
    ids=["swapaxes", "rank 0", "inline", "64 operations"],
)
def test_narrow_operands_are_inside_the_promise(build):
    x = build(zarr.array(values(4, 6), chunks=(2, 3)))
    assert "promise" not in str(ct.explain(ct.matmul(x, x.T)))
    assert_same(ct.compute(x), x.compute())


def test_a_view_of_a_memory_map_is_read_from_its_file(tmp_path):
    np.save(tmp_path / "a.npy", values(4, 6))
    view = np.asarray(np.load(tmp_path / "a.npy", mmap_mode="r"))[1:].T
    (source,) = origins(ct.asarray(view))
    assert source.locations() == (str(tmp_path / "a.npy"),)
    assert_same(ct.compute(view), values(4, 6)[1:].T)
    with pytest.raises(TypeError, match="masked"):
        ct.matmul(np.ma.masked_less(view, 0), np.ones(3))


def test_a_private_memory_map_keeps_its_changes_and_gets_a_note(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((4, 6)))
    private = np.load(tmp_path / "a.npy", mmap_mode="c")
    private += 1
    result = ct.matmul(ct.asarray(private), np.ones(6))
    assert "outside the memory promise" in " ".join(str(ct.explain(result)).split())
    assert_same(ct.compute(result), np.full(4, 6.0))


def test_a_getter_of_the_users_is_obeyed():
    stored = zarr.array(values(4, 4))
    x = da.from_array(stored, 2, getitem=lambda a, index, *_, **__: a[index] + 1)
    assert_same(ct.compute(ct.matmul(x, np.eye(4))), values(4, 4) + 1)


@pytest.mark.parametrize(
    ("block", "error", "words"),
    [
        (lambda x: np.ma.masked_less(x, 0), TypeError, "masked blocks"),
        (
            lambda x: x * 1j,
            TypeError,
            "blocks of complex128, but its dtype says float64",
        ),
        (lambda x: x[:1], ValueError, r"shape \(1, 2\), but its chunks say \(2, 2\)"),
    ],
)
def test_blocks_that_are_not_what_dask_claims(block, error, words):
    x = da.from_array(values(4, 4), 2).map_blocks(block, meta=np.empty((0, 0)))
    with pytest.raises(error, match=words):
        ct.compute(ct.matmul(x, np.eye(4)))


def test_any_dask_array_can_be_computed():
    x = da.arange(6, chunks=2)
    strings, unknown, plain = ct.compute(x.astype("U1"), x[x > 2], x.cumsum(0))
    assert ("".join(strings), unknown.tolist()) == ("012345", [3, 4, 5])
    assert_same(plain, np.arange(6).cumsum())


def test_a_persisted_result_is_not_computed_again():
    a = values(5, 5)
    result = ct.matmul(a, np.eye(5)).persist()
    a[:] = 0
    assert_same(ct.compute(result), values(5, 5))


def test_a_result_survives_pickling_and_other_schedulers():
    result = ct.matmul(values(5, 4), values(4, 3))
    expected = values(5, 4) @ values(4, 3)
    assert_same(pickle.loads(pickle.dumps(result)).compute(), expected)
    with dask.config.set(scheduler="processes", num_workers=1):
        assert_same(result.compute(), expected)
        assert_same(ct.compute(result), expected)


def every_format(folder, a):
    np.save(folder / "a.npy", np.asfortranarray(a.astype(">f8")))
    np.savez_compressed(folder / "a.npz", x=a)
    zarr.create_array(folder / "2.zarr", data=a, chunks=(4, 5), zarr_format=2)
    zarr.create_array(
        folder / "3.zarr", name="g/x", data=a, chunks=(2, 2), shards=(4, 4)
    )
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("g/x", data=a, chunks=(3, 3), compression="gzip")
    save_file({"x": a}, folder / "a.safetensors")
    names = "a.npy a.npz:x 2.zarr 3.zarr/g/x a.h5:/g/x a.safetensors:x"
    with h5py.File(folder / "a.h5") as file:
        yield from (f"{folder}/{name}" for name in names.split())
        yield file["g/x"]
    yield np.load(folder / "a.npy", mmap_mode="r")
    yield zarr.open_array(folder / "2.zarr")
    yield zarr.array(a)


@pytest.mark.parametrize("where", ["threads", "client"])
def test_every_format(where, request, tmp_path):
    if where == "client":
        request.getfixturevalue("client")
    a, b = values(11, 9), values(9, 4)
    for seed, operand in enumerate(every_format(tmp_path, a)):
        with forced_plans(seed):
            ct.store(ct.matmul(operand, b), tmp_path / f"out{seed}.npy")
        assert_same(np.load(tmp_path / f"out{seed}.npy"), a @ b)


def test_a_rewritten_file_gives_its_new_values(tmp_path):
    for number in range(2):
        zarr.create_array(tmp_path / "a.zarr", data=np.full(3, number), overwrite=True)
        assert ct.einsum("i->", ct.open(tmp_path / "a.zarr")).compute() == 3 * number


@seeded(150)
@given(st.data(), equations())
def test_a_sparse_operand_in_any_position(data, equation):
    subscripts, shapes = equation
    arrays = [values(*shape) * (values(*shape) > 0) for shape in shapes]
    operands, position = list(arrays), data.draw(st.integers(0, len(arrays) - 1))
    if arrays[position].ndim and arrays[position].size:
        forms = ["coo", "csr", "csc", "lil"] if arrays[position].ndim == 2 else ["coo"]
        form = data.draw(st.sampled_from(forms))
        operands[position] = scipy.sparse.coo_array(arrays[position]).asformat(form)
    seed = data.draw(st.none() | st.integers(0, 99))
    with nullcontext() if seed is None else forced_plans(seed):
        result = ct.einsum(subscripts, *operands)
        assert_same(ct.compute(result), np.einsum(subscripts, *arrays))
        assert_same(result.compute(), np.einsum(subscripts, *arrays))


def test_a_sparse_operand_is_never_made_dense_and_skips_nan():
    weights = scipy.sparse.eye_array(10**6, format="csr")[::2]
    x = np.tile([1.0, np.nan], (3, 10**6 // 2))
    assert_same(ct.compute(ct.linear(x, weights), memory="300MB"), x[:, ::2])


def test_dense_operands_beside_a_sparse_one_are_multiplied_pairwise():
    weights, x, y = scipy.sparse.eye_array(200, k=1), values(200, 50), values(50, 50)
    y[0, 0] = np.nan
    result = ct.einsum("ij,jk,kl,lm->im", weights, x, y, y)
    assert ct.explain(result).flops == 2 * (50**3 + 200 * 50 * 50 + 199 * 50)
    assert_same(ct.compute(result), np.vstack([(x @ y @ y)[1:], np.zeros(50)]))


@pytest.mark.parametrize(
    ("data", "total"), [([True, True], 1), (np.int8([100, 100]), -56)]
)
def test_sparse_duplicates_are_summed_before_the_cast(data, total):
    weights = scipy.sparse.coo_array((data, ([0, 0], [1, 1])), shape=(2, 2))
    assert ct.compute(ct.matmul(weights, np.ones(2))).tolist() == [total, 0]
    assert weights.nnz == 2


def test_arithmetic_that_is_not_of_the_dtype_dask_claims():
    x = da.from_array(np.arange(4.0)).map_blocks(np.sqrt, dtype="i8")
    with pytest.raises(TypeError, match="float64, but its dtype says int64"):
        ct.compute(x)


def test_an_operand_on_a_cluster_that_is_not_in_use(client):
    x = da.ones((4, 4), chunks=2).persist()
    with (
        dask.config.set(scheduler="threads"),
        pytest.raises(ValueError, match="persisted"),
    ):
        ct.compute(ct.matmul(x, x))


@seeded(100)
@given(st.data(), equations())
def test_any_part_of_a_result(data, equation):
    subscripts, shapes = equation
    arrays = [values(*shape) for shape in shapes]
    forms = [np.asarray, lambda x: da.from_array(x, 2), lambda x: -da.from_array(-x, 2)]
    operands = [data.draw(st.sampled_from(forms))(array) for array in arrays]
    expected = np.einsum(subscripts, *arrays)
    index = data.draw(basic_indices(expected.shape))
    assert_same(ct.compute(ct.einsum(subscripts, *operands)[index]), expected[index])


def test_files_that_dask_has_opened_are_read_in_the_task(tmp_path):
    np.save(tmp_path / "a.npy", a := values(6, 6))
    zarr.create_array(tmp_path / "a.zarr", data=a)
    mapped = da.from_array(np.load(tmp_path / "a.npy", mmap_mode="r"), 2)
    result = ct.matmul(
        mapped * 2, da.from_zarr(str(tmp_path / "a.zarr")), memory="30MB"
    )
    assert "promise" not in str(ct.explain(result))
    assert_same(ct.compute(result), 2 * a @ a)
