"""Scans, quantiles and sorts along an axis that a task cannot hold, or not cheaply."""

import warnings
from unittest import mock

import numpy as np
import pytest
import zarr
from allocations import saved
from budgeted import BUDGET, check_call
from forcing import forced, forced_plans, pipeline_behind, stages_of

import contractile as ct
from contractile.driver import explain_store
from contractile.partition import long_axes, using_options

PRIME = 4_000_037


def steps_of(*arrays, memory=None):
    return "\n".join(map(str, stages_of(*arrays, memory=memory)))


def without_room(call, values, seed, words):
    """Compute under a random plan, as if no task could hold an axis."""
    with (
        forced_plans(seed),
        using_options(whole_axes_room=1),
        warnings.catch_warnings(action="ignore"),
    ):
        lazy = call(ct.asarray(values))
        assert words in steps_of(lazy)
        return ct.compute(lazy), call(values)


@pytest.mark.parametrize("shape", [(263, 3, 70), (9001, 1, 1), (2, 4099, 2)])
@pytest.mark.parametrize(
    ("ufunc", "dtype"),
    [
        (np.add, "f4"),
        (np.add, "i1"),
        (np.multiply, "u8"),
        (np.maximum, "f8"),
        (np.fmin, "f2"),
        (np.logical_xor, "?"),
    ],
)
def test_a_scan_in_blocks_is_numpys(ufunc, dtype, shape):
    rng, axis = np.random.default_rng(0), int(np.argmax(shape))
    values = (2 * rng.integers(-50, 50, shape) + 1).astype(dtype, order="F")
    if dtype == "?":
        values = rng.random(shape) < 0.3
    elif dtype[0] == "f":
        values.flat[-values.size // 5] = np.nan

    def call(x):
        return ufunc.accumulate(x, axis, dtype)[..., ::-1, :]

    words = "sum" if ufunc is np.add else "block_totals"
    found, expected = without_room(call, values, shape[0], words)
    np.testing.assert_array_equal(found, expected, strict=True)


def test_a_zero_outlasts_blocks_whose_products_overflow():
    values = np.full(20_000, 1e30)
    values[3] = 0
    np.testing.assert_array_equal(*without_room(np.cumprod, values, 0, "block_totals"))


@pytest.mark.parametrize("dtype", ["f8", "f4", "f2", "i8", "i2", "u4", "u1"])
def test_a_radix_selection_has_numpys_bits(dtype):
    rng = np.random.default_rng(0)
    values = rng.integers(0, 256, (301, 5, np.dtype(dtype).itemsize), "u1")
    values = values.view(dtype)[..., 0]  # Any bits: NaN, subnormal, of either sign.
    values[:, 1] = rng.integers(0, 3, 301)
    if dtype[0] == "f":
        values[np.isnan(values)] = np.nan
        values[:, 2], values[::7, 3], values[:9, 4] = np.nan, np.nan, -np.inf
    q = np.array([0, 0.013, 0.5, 0.5, 0.9, 1])
    for seed, call in enumerate(
        [
            lambda x: np.nanquantile(x, q, 0, method="hazen"),
            lambda x: np.quantile(x.T, q, 1, method="higher"),
            lambda x: np.nanmedian(x[1:]),
        ]
    ):
        found, expected = without_room(call, values, seed, "radix selection")
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("dtype", ["f8", "f4", "f2"])
def test_a_selection_between_limits_has_numpys_bits(dtype, tmp_path):
    rng, length = np.random.default_rng(0), 20_011
    values = rng.standard_normal((length, 7)).astype(dtype)
    values[:, 1] = rng.integers(0, 3, length)
    values[:, 2] = np.sort(values[:, 0])[::-1]
    values[:, 3], values[rng.random(length) < 0.7, 4] = np.nan, np.nan
    values[::3, 5], values[1::3, 5], values[:-3, 6] = -np.inf, np.inf, np.nan
    x, q = saved(tmp_path / "x.npy", values), np.array([0, 0.34, 1])
    for seed, call in enumerate(
        [
            lambda x: np.nanquantile(x, q, 0, method="hazen"),
            lambda x: np.quantile(abs(x).T, 0.999, 1, method="higher"),
            lambda x: np.nanmedian(x[1:]),
        ]
    ):
        with (
            forced_plans(seed),
            using_options(whole_axes_room=2**17 * values.itemsize),
            mock.patch.object(long_axes, "_BRACKET_PASSES", 0),
            warnings.catch_warnings(action="ignore"),
        ):
            assert "between limits" in steps_of(call(x))
            found, expected = ct.compute(call(x)), call(values)
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    values = np.random.default_rng(0).standard_normal(PRIME)
    np.save(folder / "vector.npy", values)
    np.save(folder / "tall.npy", values[: 10**5 * 40].reshape(-1, 40))
    return folder


@pytest.mark.parametrize(
    ("call", "name", "passes"),
    [
        (np.cumsum, "vector", 2),
        (lambda x: np.cumsum(x, 0), "tall", 2),
        (lambda x: np.cumsum(x, 1), "tall", 1),
        (np.median, "vector", 2),
        (lambda x: np.quantile(x.astype("f4"), 0.9, 0), "tall", 4),
        (lambda x: np.sort(x, 0), "tall", 3),
        (lambda x: np.argsort(x)[-5:], "vector", 1),
    ],
)
def test_the_budget_and_the_plan_are_kept_in_few_passes(files, call, name, passes):
    check_call(call, files / f"{name}.npy", passes=passes)


def test_the_form_follows_the_budget_of_the_job(files):
    x = ct.open(files / "vector.npy")
    for lazy, words in (np.cumsum(x), "sum of"), (np.median(x), "between limits"):
        assert words in steps_of(lazy, memory=BUDGET)
        assert len(stages_of(lazy, memory="100GB")) == 1


def test_blocks_follow_the_chunks_of_storage(tmp_path):
    values = np.random.default_rng(0).integers(0, 9, (1000, 60))
    zarr.create_array(tmp_path / "x.zarr", data=values, chunks=(101, 60))
    found = np.cumsum(ct.open(tmp_path / "x.zarr"), 0)
    with forced(whole_axes_room=10**5):
        assert ct.explain(found).bytes_read < 2.05 * values.nbytes
        np.testing.assert_array_equal(ct.compute(found), values.cumsum(0))


def test_a_median_across_chunks_of_rows_reads_them_once_into_a_copy(tmp_path):
    zarr.create_array(
        tmp_path / "x", shape=(3000, 10**5), dtype="f4", chunks=(2, 10**5)
    )
    x = ct.open(tmp_path / "x")
    plan = ct.explain(np.median(x, 0), memory="100MB")
    assert plan.scratch_bytes == x.nbytes and plan.bytes_read < 2.1 * x.nbytes


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (np.sort, "sort"),
        (np.argsort, "argsort"),
        (np.fft.rfft, "fourier_transform"),
        (np.subtract.accumulate, "subtract.accumulate"),
    ],
)
def test_what_needs_the_whole_axis_is_refused_by_name_before_any_work(call, name):
    x = ct.from_function(lambda region: pytest.fail("read"), (PRIME,), "f8")
    with pytest.raises(
        ValueError, match=f" {name} needs whole axes of length .*4,000,037"
    ):
        ct.compute(call(x), memory=BUDGET)


def test_many_groups_of_short_rows_read_a_copy_by_columns(tmp_path):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "f4", (10**7, 100))
    x = ct.open(tmp_path / "x.npy")
    groups = ct.group_reduce(x, (x[:, 0] * 10).astype("i4"), size=200_000)
    assert ct.explain(groups, memory="80MB").bytes_read < 3.5 * x.nbytes
    values = np.random.default_rng(0).integers(0, 9, (300, 2, 5))
    x, expected = saved(tmp_path / "few.npy", values), np.zeros((9, 2, 5), int)
    np.add.at(expected, values[:, 0, 0], values)
    with forced(eager=False, whole_axes_room=100):
        groups = ct.group_reduce(x, x[:, 0, 0], size=9)
        assert len(stages_of(groups)) > 1
        ct.store(groups, tmp_path / "out.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), expected)


def test_a_sorted_tall_array_is_written_in_whole_rows(tmp_path):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "f4", (800_000, 100))
    ordered, out = np.sort(ct.open(tmp_path / "x.npy"), 0), tmp_path / "out.npy"
    last = pipeline_behind(
        explain_store, ordered, out, memory="80MB", overwrite=False, resume=False
    ).stages[-1]
    assert last.tile[last.stage_ir.results[0].output[1]] == 100
