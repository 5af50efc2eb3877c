"""``ct.group_reduce`` agrees with a reduction of each group, in one pass."""

import time
import tracemalloc
from contextlib import nullcontext
from functools import partial

import dask
import numpy as np
import pytest
from budgeted import Usage
from forcing import all_compiled, forced_plans, planning_with, stages_of
from nodes import interpreted
from programs import GROUPINGS, by_groups
from signalling import ReadLog
from slow_job import lengths_of
from strategies import assert_same

import contractile as ct
from contractile.ir.ops import scatter
from contractile.ir.ops.scatter import GroupUpdate

NAMES = [*GROUPINGS, "prod", "any", "all", "first", "last", "argmin", "argmax"]
HOWS = [prefix + name for name in NAMES for prefix in ("", "nan")]


def case(shape, size, axis=0, dtype="f8"):
    """Values with NaN among them, and labels that leave out some rows and a group."""
    rng = np.random.default_rng(shape)
    x = rng.integers(0, 9, shape).astype(dtype)
    if x.dtype.kind in "fc":
        x[rng.random(shape) < 0.05] = np.nan
    labels = rng.integers(-2, size, shape[axis])
    return x, np.where(labels == 1, -1, labels)


def assert_close(found, expected):
    exact = expected.dtype.kind in "biu"
    tolerance = 0 if exact else 50 * np.finfo(expected.dtype).eps
    np.testing.assert_allclose(found, expected, tolerance, tolerance, strict=True)


@pytest.mark.parametrize("how", HOWS)
def test_values_and_dtypes_on_any_plan(how):
    for seed, (shape, size, axis, dtype) in enumerate(
        [
            ((60,), 5, 0, "f8"),
            ((60, 3), 4, 0, "f4"),
            ((3, 40, 2), 4, -2, "i1"),
            ((4, 30), 100, 1, "c8"),
            ((9, 1100), 3, 0, "f2"),
            ((30, 2), 1, 0, "?"),
            ((1, 3), 2, 0, "u4"),
            ((0, 3), 2, 0, "f8"),
            ((3, 0), 2, 0, "f8"),
            ((3, 2), 0, 0, "f8"),
        ]
    ):
        x, labels = case(shape, size, axis, dtype)
        expected = by_groups(x, labels, how, size, axis)
        result = ct.group_reduce(x, ct.asarray(labels) + 0, how, size=size, axis=axis)
        assert_close(interpreted(result), expected)
        for plan in (nullcontext(), forced_plans(f"{how} {seed}")):
            with plan:
                assert_close(ct.compute(result), expected)


@pytest.mark.parametrize("how", ["sum", "mean", "nanvar", "max"])
@pytest.mark.parametrize("size", [3, 300_000])
def test_one_pass_and_one_stage_at_any_number_of_groups(how, size, tmp_path):
    paths = tmp_path / "x.npy", tmp_path / "labels.npy"
    for path, dtype, columns in zip(paths, ["f8", "i4"], [(4,), ()], strict=True):
        np.lib.format.open_memmap(path, "w+", dtype, (10**7, *columns))
    x, labels = map(ct.open, paths)
    result = ct.group_reduce(x, labels, how, size=size)
    assert len(stages_of(result, memory="1GB")) == 1
    read = ct.explain(result, memory="1GB").bytes_read
    assert read == pytest.approx(x.nbytes + labels.nbytes, 0.01)


@pytest.mark.parametrize("how", ["sum", "nanmean", "nanvar", "max", "argmin", "last"])
@pytest.mark.parametrize("plan", [nullcontext, all_compiled])
def test_tiles_panels_and_slices_may_cut_the_groups(how, plan, monkeypatch):
    monkeypatch.setattr(scatter, "MOST_UNCUT_GROUPS", 1)
    x, labels = case((90, 3), 40, dtype="f4")
    result = ct.group_reduce(x, ct.asarray(labels), how, size=40)
    expected = by_groups(x, labels, how, 40, 0)

    def lengths(sizes):
        return [[n if size == 40 else size for size in sizes] for n in (30, 10, 2)]

    for cuts in (planning_with(lengths), forced_plans(how)):
        with plan(), cuts:
            assert_close(ct.compute(result), expected)
            assert_close(ct.compute(result[7:20]), expected[7:20])


def test_more_groups_than_the_budget_holds(tmp_path):
    labels = np.random.default_rng(0).integers(0, size := 2_500_000, 100_000)
    np.save(tmp_path / "labels.npy", labels)
    lazy, usage = ct.open(tmp_path / "labels.npy"), Usage(16 * 10**6)
    result, out = ct.group_reduce(lazy, lazy, "max", size=size), np.empty(size)
    ct.explain(result, memory=usage.budget)  # Planning is slow while it is traced.
    with usage.measuring():
        ct.compute(result, out=out)
    usage.check()
    assert np.array_equal(out[np.isfinite(out)], np.unique(labels))
    assert np.array_equal(out[labels], labels)


def test_a_round_of_k_means_is_one_pass(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.integers(-9, 9, (200_000, 16)).astype("f4")
    centres = x[:100].copy()
    np.save(tmp_path / "x.npy", x)

    def nearest(x):
        return ((centres**2).sum(1) - 2 * x @ centres.T).argmin(1)

    lazy = ct.open(tmp_path / "x.npy")
    result = ct.group_reduce(lazy, nearest(lazy), "mean", size=100)
    assert len(stages_of(result)) == 1
    assert ct.explain(result).bytes_read < 1.1 * x.nbytes
    assert_close(ct.compute(result), by_groups(x, nearest(x), "mean", 100, 0))


@pytest.mark.parametrize("plan", [nullcontext, all_compiled])
@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-7), ("f8", 1e-12)])
def test_long_sums_are_accurate(dtype, tolerance, plan):
    x, labels = np.full(4_000_000, 0.1, dtype), np.arange(4_000_000) % 2
    with plan():
        found = ct.compute(ct.group_reduce(x, labels, size=2))
    np.testing.assert_allclose(found, 2_000_000 * float(x[0]), tolerance)


def test_variances_about_a_large_mean_and_large_integers_are_right():
    labels = np.arange(1000) % 2
    x = 1e9 + np.arange(1000) // 2 % 2
    assert_close(
        ct.compute(ct.group_reduce(x, labels, "var", size=2)), np.full(2, 0.25)
    )
    large = ct.group_reduce([2**60, 5, 1], [0, 1, 0], size=2)
    assert ct.compute(large).tolist() == [2**60 + 1, 5]


@pytest.mark.parametrize("how", ["sum", "nanmean", "nanvar", "prod", "nanfirst"])
@pytest.mark.parametrize(("shape", "size"), [((10**6,), 9), ((3000, 300), 2000)])
def test_an_update_stays_within_its_stated_workspace(how, shape, size):
    x, labels = case(shape, size, dtype="f4")
    node = ct.group_reduce(x, labels, how, size=size)
    (stage,) = stages_of(node)
    function, dtype = stage.stage_ir.ops[-1].function, node.dtype
    state = [np.empty(node.shape, each) for each, _ in function.parts(dtype)]
    for rows in (1000, len(x)):
        operands = x[:rows], labels[:rows]
        tracemalloc.start()
        with np.errstate(all="ignore"):
            function.run(operands, state, False)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < function.workspace_bytes([y.shape for y in (*operands, node)])


@pytest.mark.parametrize("plan", [nullcontext, all_compiled])
@pytest.mark.parametrize("largest", [3, 2**64 - 1])
def test_a_label_beyond_the_groups_is_an_error(largest, plan):
    x, labels = np.ones((3, 4), "f4"), np.array([0, largest, 1], "u8")
    with pytest.raises(IndexError, match=f"a label is {largest}, but with size=3"):
        ct.group_reduce(x, labels, size=3)
    result = ct.group_reduce(x, ct.asarray(labels), size=3)
    with plan(), pytest.raises(IndexError, match=f"a label is {largest}"):
        ct.compute(result)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"how": "median"}, ValueError, "must be one of sum, count"),
        ({"labels": [0.0, 1.0]}, TypeError, "must be integers"),
        ({"labels": [0]}, ValueError, "one entry for each position"),
        ({"size": -1}, ValueError, "must not be negative"),
        ({"size": 2.0}, TypeError, "size must be an integer"),
        ({"axis": 1}, np.exceptions.AxisError, "axis 1"),
    ],
)
def test_bad_calls_are_refused(keywords, error, message):
    with pytest.raises(error, match=message):
        ct.group_reduce(np.ones(2), **{"labels": [0, 1], "size": 2} | keywords)


@pytest.mark.parametrize("how", ["nansum", "nanmean", "nanvar", "nanmin", "nanlast"])
def test_a_stopped_job_keeps_its_partial_states(how, tmp_path, monkeypatch):
    (x, labels), rows, run = case((96, 1), 5), [], GroupUpdate.run
    result, most = ct.group_reduce(x, labels, how, size=5), 48

    def failing(self, operands, state, add):
        if len(rows) >= most:
            raise ZeroDivisionError
        rows.extend(operands[1])
        run(self, operands, state, add)

    monkeypatch.setattr(GroupUpdate, "run", failing)
    with (
        planning_with(lengths_of(1, 8)),
        dask.config.set({"contractile.checkpoint-interval": 0}),
        pytest.raises(ZeroDivisionError),
    ):
        ct.store(result, tmp_path / "o.npy", resume=True)
    most = 96
    ct.store(result, tmp_path / "o.npy", resume=True)
    assert len(rows) == 96
    assert_close(np.load(tmp_path / "o.npy"), by_groups(x, labels, how, 5, 0))


def test_on_workers_and_after_sigterm(client, tmp_path):
    x, labels = case((200, 3), 6)
    np.save(tmp_path / "x.npy", x)
    lazy = ct.open(tmp_path / "x.npy")
    with planning_with(lambda sizes: ([min(n, 30) for n in sizes],) * 3):
        results = [ct.group_reduce(lazy, labels, how, size=6) for how in HOWS]
        assert ct.explain(results[0]).tasks > 2
        found = ct.compute(*results)
    for how, ours in zip(HOWS, found, strict=True):
        assert_close(ours, by_groups(x, labels, how, 6, 0))
    assert_same(ct.compute(results[2]), found[2])
    resumes_after_sigterm(x, labels, tmp_path)


def resumes_after_sigterm(x, labels, folder):
    """A worker signals this process half way through its rows."""
    log = ReadLog(folder)

    def read(region):
        rows = range(len(x))[region[0]]
        log.note(len(rows))
        if 50 in rows:
            log.stop_driver()
        time.sleep(0.05)
        return x[region]

    lazy = ct.from_function(read, x.shape, x.dtype)
    result = ct.group_reduce(lazy, labels, "nanmean", size=6)
    store = partial(ct.store, result, folder / "o.npy", resume=True, job_id="means")

    def lengths(sizes):
        return [[n if size == len(x) else size for size in sizes] for n in (100, 5, 5)]

    with planning_with(lengths):
        with pytest.raises(KeyboardInterrupt):
            store()
        assert len(log.workers) == 2 and log.rows < len(x)
        store()
    # Only the two panels that were under way are read again.
    assert log.rows <= len(x) + 10
    assert_close(np.load(folder / "o.npy"), by_groups(x, labels, "nanmean", 6, 0))
