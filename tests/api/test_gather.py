"""Indexing by lazy integers, with the table held by a stage and read in pieces."""

from itertools import count

import dask.array as da
import numpy as np
import pytest
import zarr
from allocations import reads_of, saved, traced
from budgeted import Usage
from forcing import forced, forced_plans, planning_with, stages_of
from nodes import interpreted, opaque
from numpy.testing import assert_allclose, assert_array_equal
from sampling import one_in
from test_resuming import failing_after

import contractile as ct
from contractile.ir.ops.gather import Lookup

RNG = np.random.default_rng(0)
X = RNG.integers(-9, 9, (7, 5, 6)).astype("f8")
K, M = RNG.integers(-5, 5, 9), RNG.integers(-5, 5, (3, 4)).astype("i1")

CALLS = [
    "x[k]",
    "x[:, m]",
    "x[..., abs(k).astype('u8')]",
    "x[1:6:2, k, ::-1]",
    "x[0, k]",
    "x[k, 0]",
    "x[2, :, m]",
    "x[None, m, None, 1]",
    "x.T[k] * 2",
    "x[k[0]]",
    "x[k[0], 1, k[1]]",
    "x[k[0], :, m]",
    "x[k[0], [1, 3, 0]]",
    "x[:1, :1][k * 0]",
    "x[k[:0]]",
    "x[m][1:, ::2].sum(0)",
    "x[k[k]].reshape(-1, 3)",
    "(x @ x[0].T)[k].max(1)",
    "np.broadcast_to(x[0], (7, 5, 6))[m]",
    "np.take(x, m)",
    "np.take(x, m, -1)",
    "np.take(x[0, 0], x.argmin(2))",
    "np.take_along_axis(x, x.argmax(1, keepdims=True), 1)",
    "np.take_along_axis(x[:1], m[:, None], 2)",
    "np.take_along_axis(x.T, m[:1, None, :1], 0)",
    "np.take_along_axis(x, k, None)",
    "np.take_along_axis(X, m[:1, :, None], 1)",
]


FORMS = {
    "fused": {},
    "compiled": {"eager": False, "compile_seconds": 0},
    # With no memory for intermediates, no stage may hold a table either.
    "virtual": {"materialised_share": 0},
    "shuffled": {"eager": False, "materialised_share": 0, "shuffle": lambda: (2, 4)},
}


@pytest.fixture(params=FORMS)
def form(request):
    with forced(**FORMS[request.param]):
        yield request.param


def called(text, x, k, m):
    return eval(text, {"np": np, "X": X, "x": x, "k": k, "m": m})


@pytest.mark.parametrize("text", one_in(2, CALLS))
def test_values_are_numpys_under_any_plan(text, form, tmp_path):
    expected = called(text, X, K, M)
    for seed, x in enumerate([ct.asarray(X), saved(tmp_path / "x.npy", X)]):
        lazy = called(text, x, ct.asarray(K), saved(tmp_path / f"m{seed}.npy", M))
        assert isinstance(lazy, ct.Array) and not opaque(lazy)
        assert_array_equal(interpreted(lazy), expected, strict=True)
        assert_array_equal(lazy.compute(), expected, strict=True)
        with forced_plans(f"{text} {seed}"):
            assert_array_equal(ct.compute(lazy), expected, strict=True)


@pytest.mark.parametrize("bad", [5, -6, np.uint64(2**64 - 1)])
def test_an_index_out_of_range_raises_when_the_job_runs(bad, form):
    lazy = ct.asarray(X)[0, ct.asarray(np.array([0, bad, 1], type(bad)))]
    with pytest.raises(IndexError, match=f"^index {bad} .* axis 1 with size 5"):
        lazy.compute()


@pytest.mark.parametrize("dtype", ["?", "f2", "f4", "c16"])
def test_a_lookup_in_each_row_is_generated_code(dtype):
    pytest.importorskip("llvmlite")
    table, k = RNG.integers(0, 3, (900, 10)).astype(dtype), RNG.integers(-10, 10, 900)
    lazy = ct.asarray(table)[np.arange(900), ct.asarray(k)]
    bad = ct.asarray(table)[np.arange(900), ct.asarray(np.append(k[1:], -11))]

    def lengths(sizes):  # Most slices are replayed.
        return sizes, sizes, [min(n, 30) for n in sizes]

    with planning_with(lengths, compile_seconds=0):
        assert "gather (compiled)" in str(ct.explain(lazy))
        assert_array_equal(ct.compute(lazy), table[np.arange(900), k], strict=True)
        with pytest.raises(IndexError, match="index -11 .* axis 1 with size 10"):
            ct.compute(bad)


def test_nothing_can_be_taken_from_an_empty_axis():
    with pytest.raises(IndexError, match="empty"):
        np.take(ct.asarray(X[:0]), ct.asarray(K), 0)


def test_a_write_through_a_lazy_scalar_index_is_not_lost_in_silence():
    x, i = ct.asarray(X.copy()), ct.asarray(K).argmax()
    taken = np.take(x, i, 0)
    taken[0] = -1
    assert_array_equal(x.compute(), X)
    x[i][1] = -1
    with pytest.raises(ValueError, match="may share memory"):
        x.compute()


def test_a_small_table_at_an_argmin_takes_one_pass(tmp_path):
    def error(points, centres):
        distances = (centres**2).sum(1) - 2 * points @ centres.T
        return ((points - centres[distances.argmin(1)]) ** 2).sum()

    points, centres = RNG.random((500_000, 16)), RNG.random((8, 16))
    lazy = error(saved(tmp_path / "x.npy", points), ct.asarray(centres))
    with traced() as memory, reads_of(tmp_path / "x.npy") as sizes:
        found = ct.compute(lazy, memory="24MB")
    assert_allclose(found, error(points, centres))
    assert memory.peak < 24e6 and sum(sizes) == points.size


def test_many_indices_into_a_small_table_stay_inside_the_budget(tmp_path):
    table, indices = RNG.random((100, 4)), RNG.integers(-100, 100, 4_000_000, "i1")
    lazy = np.take(ct.asarray(table), saved(tmp_path / "k.npy", indices), 0).max(1)
    with traced() as memory:
        found = ct.compute(lazy.sum(), memory="16MB")
    assert_allclose(found, table.max(1)[indices].sum())
    assert memory.peak < 16e6


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    table = RNG.integers(0, 100, (600_000, 20)).astype("f8")
    np.save(folder / "x.npy", table)
    zarr.create_array(folder / "x.zarr", data=table, chunks=(9000, 7), compressors=None)
    return folder, table


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("x.npy", "x[k].sum(1)"),
        ("x.npy", "(x + 1)[k[:3000].reshape(50, 60), 2:]"),
        ("x.npy", "x.T[:, k].max(0)"),
        ("x.npy", "x[:, k[:3] % 20].sum(0)"),
        ("x.npy", "np.take(x, k * 20)"),
        ("x.npy", "x[k * 0 + 7].sum(0)"),
        ("x.npy", "np.take_along_axis(x, k[:4000].reshape(-1, 20), 0)"),
        ("x.zarr", "x[k[:20000]]"),
    ],
)
def test_a_table_larger_than_the_budget(large, name, text):
    folder, table = large
    indices = np.random.default_rng(1).integers(-600_000, 600_000, 150_000)
    lazy = called(text, ct.open(folder / name), ct.asarray(indices), None)
    with traced() as memory:
        found = ct.compute(lazy, memory="40MB")
    assert_array_equal(found, called(text, table, indices, None))
    assert memory.peak < 40e6 + found.nbytes


def test_a_few_rows_of_a_large_table_are_read_alone(large):
    folder, table = large
    indices = np.array([599_999, 3, 300_000, 3])
    with (usage := Usage()).measuring():
        found = ct.open(folder / "x.npy")[ct.asarray(indices)].compute()
    assert_array_equal(found, table[indices])
    assert usage.bytes_read == 3 * table[0].nbytes


def test_a_large_table_that_dask_computes_is_not_refused(large):
    table, indices = large[1], np.array([599_999, 3, -5])
    sums = ct.asarray(da.from_array(table, (50_000, 20), name=False).cumsum(0))
    with pytest.warns(RuntimeWarning, match="Dask computes"):
        found = ct.compute(sums[ct.asarray(indices)], memory="60MB")
    assert_array_equal(found, table.cumsum(0)[indices])


def test_the_budget_decides_whether_a_stage_holds_the_table(large):
    lazy = ct.open(large[0] / "x.npy")[ct.asarray(np.zeros(10**6, int))].sum()
    for memory, held in ("40MB", False), ("40GB", True):
        ops = [x for each in stages_of(lazy, memory=memory) for x in each.stage_ir.ops]
        assert any(isinstance(op.function, Lookup) for op in ops) == held


def test_on_two_worker_processes(client, large, tmp_path):
    folder, table = large
    x, indices = saved(tmp_path / "x.npy", X), RNG.integers(0, 600_000, 5000)
    small = x[0, 0][x.argmin(2)] + x[ct.asarray(M)].sum()
    rows = ct.open(folder / "x.npy")[saved(tmp_path / "k.npy", indices) - 1]
    found = ct.compute(small, rows)
    assert_array_equal(found[0], X[0, 0][X.argmin(2)] + X[M].sum())
    assert_array_equal(found[1], table[indices - 1])
    with pytest.raises(IndexError, match="index 9 is out of bounds"):
        ct.compute(x[ct.asarray(np.array([0, 9]))])


def test_a_stopped_job_goes_on_with_its_work(form, tmp_path):
    indices = RNG.integers(-7, 7, 200)
    x, k = saved(tmp_path / "x.npy", X), saved(tmp_path / "k.npy", indices)

    def lengths(sizes):
        return sizes, *[[20 if n == 200 else n for n in sizes]] * 2

    for stops in count():
        assert stops < 10  # No run could finish alone.
        try:
            with planning_with(lengths), failing_after(4):
                ct.store(x[k].sum(0), tmp_path / "out.npy", resume=True)
            break
        except ZeroDivisionError:
            pass
    assert stops
    assert_array_equal(np.load(tmp_path / "out.npy"), X[indices].sum(0))
