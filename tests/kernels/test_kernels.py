"""Exact integer products, and compiled kernels against NumPy's."""

import subprocess
import sys
from unittest import mock

import dask
import numpy as np
import pytest
import xarray as xr
from forcing import all_compiled, planning_with
from strategies import assert_same

import contractile as ct
from contractile.kernels import Workspace, copy
from contractile.kernels.command_buffers import Native
from contractile.kernels.numpy import dots, exact_integers, matmul
from contractile.kernels.numpy.matmul import multiply
from contractile.xarray import weighted_mean


def exactly(a, b):
    out = np.empty((len(a), b.shape[1]), a.dtype)
    with mock.patch.object(
        exact_integers, "multiply", side_effect=exact_integers.multiply
    ) as spy:
        exact_integers.multiply_exactly(a, b, out, Workspace())
    assert_same(out, a @ b)
    return [call.args[0].dtype.name for call in spy.call_args_list]


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("bits", "below", "above"),
    [(24, ["float32"], ["float64"]), (53, ["float64"], ["float64"] * 2)],
)
def test_both_sides_of_what_a_float_holds(bits, below, above, sign):
    a, b = np.full((2, 2), sign * 2 ** (bits - 1)), np.ones((2, 2), "int64")
    a[0, 0] -= sign
    assert exactly(a, b) == below
    a[0, 0] += 2 * sign  # The sum is one more than the power of two.
    assert exactly(a, b)[:2] == above


@pytest.mark.parametrize("dtype", [f"{kind}{n}" for kind in "iu" for n in (1, 2, 4, 8)])
def test_integers_wrap_as_in_numpy(dtype):
    rng, info = np.random.default_rng(0), np.iinfo(dtype)
    a, b = rng.integers(info.min, info.max, (2, 150, 150), dtype, endpoint=True)
    a[0], b[:, 0], a[1] = info.min, info.min, info.max
    exactly(a, b)
    result = ct.matmul(a, b, dtype=dtype)
    assert "BLAS, exact" in str(ct.explain(result))
    assert_same(ct.compute(result), a @ b)


def test_booleans_are_or_and():
    a, b = np.random.default_rng(0).random((2, 200, 200)) < 0.05
    assert exactly(a, b) == ["float32"]
    assert_same(ct.compute(ct.matmul(a, b)), a @ b)


def test_a_large_transposing_copy():
    values = np.arange(2.0**18).reshape(16, 128, 128).transpose(2, 0, 1)
    out = np.ones(values.shape)
    copy(out, values, add=True)
    assert_same(out, values + 1)


@pytest.fixture(params=[True, False], ids=["compiled", "numpy"])
def compiled(request):
    with (
        all_compiled(),
        mock.patch.object(
            Native, "__call__", autospec=True, side_effect=Native.__call__
        ) as call,
        dask.config.set({"contractile.compiled": request.param}),
    ):
        yield request.param
    assert call.called == request.param


LAYOUTS = {"c": np.asarray, "fortran": np.asfortranarray, "gaps": lambda x: x[::2]}


def pair(shapes, layout, dtype):
    rng = np.random.default_rng(0)
    unit = 1 + 1j if dtype == "c16" else 1
    return [
        LAYOUTS[layout]((rng.integers(-9, 9, x) * unit).astype(dtype)) for x in shapes
    ]


@pytest.mark.parametrize("dtype", ["f4", "c16"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("other", [(5000, 3), (1, 3)])
def test_cross(compiled, layout, dtype, other):
    a, b = pair([(5000, 3), other], layout, dtype)
    assert ("compiled" in str(ct.explain(ct.cross(a, b)))) == compiled
    assert_same(ct.compute(ct.cross(a, b)), np.cross(a, b))


@pytest.mark.parametrize("dtype", ["f8", "c16"])
@pytest.mark.parametrize("batch", [(5000,), (2, 1)], ids=["stack", "broadcast"])
def test_tiny_matrices(compiled, batch, dtype):
    a, b = pair([(*batch, 2, 3), (5000, 3, 4)], "c", dtype)
    assert ("compiled" in str(ct.explain(ct.matmul(a, b)))) == compiled
    assert_same(ct.compute(ct.matmul(a, b)), a @ b)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_skipping_nan(compiled, layout):
    (values,) = pair([(6, 70, 80)], layout, "f8")
    values[values % 3 == 0] = np.nan
    data = xr.DataArray(values, dims=("t", "y", "x"))
    weights = xr.DataArray(np.arange(70.0), dims="y")
    found = weighted_mean(data, weights, ("y", "x")).compute()
    xr.testing.assert_allclose(found, data.weighted(weights).mean(("y", "x")))


def test_a_small_job_imports_neither_the_compiler_nor_distributed():
    code = (
        "import sys\n"
        # Or Dask imports these, and they import Numba.
        "sys.modules['sparse'] = sys.modules['numbagg'] = None\n"
        "import numpy as np, contractile as ct\n"
        "ct.compute(ct.cross(np.ones((1000, 3)), np.ones(3)))\n"
        "print(sorted({'llvmlite', 'distributed'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.parametrize("side", [65, 97])
def test_a_small_gram_matrix_is_exactly_symmetric(side):
    x = np.random.default_rng(0).random((200, side))
    gram = ct.compute(ct.einsum("ki,kj->ij", x, x))
    np.testing.assert_array_equal(gram, gram.T)


@pytest.mark.parametrize("output", ["c.npy", "c.zarr"])
@pytest.mark.parametrize("pieces", [1, 2])
@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ik,kj->ij", [(48, 64), (64, 512)]),
        ("ik,kj->ji", [(512, 64), (64, 48)]),
        ("abk,kj->abj", [(6, 8, 64), (64, 512)]),
        ("bik,bkj->ibj", [(4, 48, 64), (4, 64, 512)]),
        ("ki,kj->ij", [(64, 512)]),
    ],
)
def test_rows_of_whole_pages_are_written_apart(
    tmp_path, subscripts, shapes, pieces, output
):
    operands = (pair(shapes, "c", "f8") * 2)[:2]

    def lengths(sizes):
        return sizes, sizes, [n // pieces if n == 64 else n for n in sizes]

    with (
        planning_with(lambda sizes: map(tuple, lengths(sizes))),
        mock.patch.object(matmul, "multiply", side_effect=multiply) as spy,
    ):
        ct.store(ct.einsum(subscripts, *operands), tmp_path / output)
    assert_same(ct.open(tmp_path / output).compute(), np.einsum(subscripts, *operands))
    steps = [max(call.args[2].strides[-2:]) for call in spy.call_args_list]
    assert len(steps) >= pieces
    assert all(step > 4096 and step % 4096 for step in steps)


@pytest.mark.parametrize("dtype", ["f8", "f4", "c16", "i1", "?"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "subscripts",
    ["ij,ij,ij->i", "ij,ij,ij->j", "ij,ji,ij->", "ij,ij,ji,ij->ji", "ii,i,i"],
)
def test_operands_with_the_same_labels(subscripts, layout, dtype, in_tasks):
    terms = subscripts.split("->")[0].split(",")
    arrays = pair([(80,) * len(x) for x in terms], layout, dtype)
    arrays = [x[(slice(40),) * x.ndim] for x in arrays]
    arrays = [np.roll(x, n) if layout == "c" else x for n, x in enumerate(arrays)]
    result = ct.einsum(subscripts, *arrays, dtype=dtype)
    assert "BLAS" not in str(ct.explain(result))
    assert_same(ct.compute(result), np.einsum(subscripts, *arrays))


@pytest.mark.parametrize("kept", ["i", "j", ""])
def test_a_sum_of_products_takes_one_pass(kept, in_tasks):
    a, b = pair([(50, 40)] * 2, "c", "f8")
    a[3, 5] = np.nan
    with mock.patch.object(np, "einsum", wraps=np.einsum) as einsum:
        found = ct.compute(ct.einsum(f"ij,ij,ij->{kept}", a, b, a))
    assert [len(call.args) for call in einsum.call_args_list] == [7]
    assert_same(found, np.einsum(f"ij,ij,ij->{kept}", a, b, a))
    x = ct.asarray(a)
    assert_same(ct.compute(np.nansum(x * x, 1)), np.nansum(a * a, 1))


@pytest.mark.parametrize("rows", [(100_003,), (7, 14_285)])
@pytest.mark.parametrize("count", [2, 3])
def test_short_rows_taken_from_several_places_keep_their_sums(rows, count):
    rng = np.random.default_rng(0)
    factors = [rng.integers(-9, 9, (*rows, 2, 3)).astype("f8") for _ in range(count)]
    term, out = list(range(len(rows) + 2)), np.full(rows, np.nan)
    with mock.patch.object(dots, "sum_rows", wraps=dots.sum_rows) as in_turns:
        dots.einsum(factors, [term] * count, out, term[:-2])
    assert in_turns.called
    assert_same(out, np.prod(factors, 0).sum((-2, -1)))


def test_maps_beneath_a_matrix_times_a_vector_are_done_in_its_loop():
    rng = np.random.default_rng(0)
    row, weights = rng.random((2, 2**20), "f4")
    row[::3] = np.nan
    data = xr.DataArray(np.broadcast_to(row, (256, 2**20)), dims=["t", "x"])
    mean = weighted_mean(data, xr.DataArray(weights, dims="x"), "x").data
    plan = str(ct.explain(mean))
    assert "sum (compiled)" in plan and "BLAS" not in plan
    known = ~np.isnan(row)
    expected = np.average(row[known].astype("f8"), weights=weights[known])
    np.testing.assert_allclose(ct.compute(mean), np.full(256, expected), rtol=1e-6)


@pytest.mark.parametrize("dtype", ["f4", "f8", "c16"])
@pytest.mark.parametrize("cut", [1, 3])
@pytest.mark.parametrize(
    "subscripts", ["pqrs,qs->pr", "sq,pqrs->rp", "qpsr,qs->pr", "bqrs,bqs->br"]
)
def test_sums_that_lie_apart(subscripts, cut, dtype):
    size = {"b": 3, "p": 3, "q": 7, "r": 90, "s": 100}
    terms = subscripts.split("->")[0].split(",")
    rng = np.random.default_rng(0)
    shapes = [[size[x] for x in term] for term in terms]
    arrays = [rng.integers(-9, 10, shape).astype(dtype) for shape in shapes]

    def lengths(sizes):
        return sizes, sizes, [-(-n // cut) if n < 10 else n for n in sizes]

    with planning_with(lengths):
        found = ct.compute(ct.einsum(subscripts, *arrays))
    assert_same(found, np.einsum(subscripts, *arrays))


def test_numpy_runs_a_compiled_plan_on_a_worker_without_the_compiler():
    a, b, c = pair([(60, 50), (50, 3), (60, 3)], "c", "f8")
    result = (ct.cross(ct.matmul(a, b), c) ** 2).sum(1)
    with (
        all_compiled(),
        mock.patch("contractile.kernels.llvm.backend.compiler", return_value=None),
        mock.patch.object(Native, "__call__", side_effect=AssertionError),
    ):
        assert "cross (compiled)" in str(ct.explain(result))
        assert_same(ct.compute(result), (np.cross(a @ b, c) ** 2).sum(1))


def test_a_negated_column_beneath_a_join():
    """Its input and its output both have gaps, which NumPy 2.4's negative misreads."""
    x = np.arange(300_000 * 8.0).reshape(-1, 8)

    def joined(x):
        return np.concatenate([-x[:, :1], x[:, 1:2]], 1).reshape(-1)

    assert_same(ct.compute(joined(ct.asarray(x))), joined(x))
