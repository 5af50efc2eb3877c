"""Sorts, quantiles, scans and transforms give NumPy's values under any plan."""

import warnings

import numpy as np
import pytest
from forcing import forced_plans

import contractile as ct

METHODS = [
    "inverted_cdf",
    "averaged_inverted_cdf",
    "closest_observation",
    "interpolated_inverted_cdf",
    "hazen",
    "weibull",
    "linear",
    "median_unbiased",
    "normal_unbiased",
    "lower",
    "higher",
    "midpoint",
    "nearest",
]


def awkward(shape, dtype, seed=0):
    """Values with ties, and if they are floats, with NaN, infinities and both zeros."""
    rng = np.random.default_rng(seed)
    values = rng.integers(-40, 40, shape).astype(dtype)
    if values.dtype.kind == "f":
        values /= 7
        for special in (np.nan, -np.nan, np.inf, -np.inf, -0.0):
            values[rng.random(shape) < 0.01] = special
    return values


def check_exactly(call, *arrays):
    with warnings.catch_warnings(action="ignore"):
        expected = call(*arrays)
        found = ct.compute(call(*map(ct.asarray, arrays)))
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("method", METHODS)
def test_each_method_of_quantiles_has_numpys_bits_at_every_count(method):
    values = np.random.default_rng(0).standard_normal((41, 40))
    values[np.triu_indices(40, 1)] = np.nan  # Row n has n + 1 values.
    values[-1] = np.nan
    q = np.arange(41) / 40
    check_exactly(lambda x: np.nanquantile(x, q, 1, method=method), values)
    check_exactly(lambda x: np.quantile(x, q, 1, method=method), values)


@pytest.mark.parametrize("q", [0.02, 0.5, 0.95, [0.3, 0.31], [0, 1]])
@pytest.mark.parametrize("dtype", ["f4", "i2"])
def test_long_rows_are_partitioned_around_the_ranks_of_all(q, dtype):
    values = awkward((1500, 12), dtype)
    if dtype == "f4":
        values[:900, 3], values[:, 5], values[:, 7] = np.nan, np.nan, np.arange(1500)
    for function in (np.quantile, np.nanquantile):
        check_exactly(lambda x, f=function: f(x, np.array(q), 0), values)


@pytest.mark.parametrize("dtype", ["f8", "f4", "f2", "i8", "i4", "u4", "i1", "?", "c8"])
def test_every_argsort_is_the_stable_one(dtype):
    values = awkward((300, 7), dtype)
    found = ct.compute(np.argsort(ct.asarray(values), 0))
    np.testing.assert_array_equal(
        found, np.argsort(values, 0, stable=True), strict=True
    )


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.sort(x, 1) + np.sort(x, 0),
        lambda x: np.argsort(x, None, stable=True)[::3],
        lambda x: np.nanmedian(x, (0, 2), keepdims=True) - x,
        lambda x: np.nancumsum(np.floor(x), 0)[:, 1:].max(1),
        lambda x: np.fmax.accumulate(x.T, 1).reshape(-1, 2),
        lambda x: np.cumulative_sum(x > 0, axis=2, include_initial=True),
        lambda x: np.fft.irfftn(
            np.fft.rfftn(np.nan_to_num(x.clip(-9, 9))), axes=(1, 2)
        ),
        lambda x: np.gradient(x, 0.5, axis=1),
    ],
)
def test_any_plan_gives_the_same_bits(call, seed):
    with forced_plans(seed):
        check_exactly(call, awkward((6, 8, 10), "f8", seed))


def test_a_scan_of_wide_rows_goes_row_by_row_to_the_same_bits():
    check_exactly(lambda x: np.cumsum(x, 0), awkward((9, 2000), "f4"))


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("function", [np.convolve, np.correlate])
def test_convolutions_line_up_at_odd_and_even_lengths(function, mode):
    rng = np.random.default_rng(0)
    for lengths in (7, 4), (7, 3), (4, 7), (3, 6), (4, 4):
        a, v = (rng.integers(1, 9, n) + 1j * rng.integers(1, 9, n) for n in lengths)
        check_exactly(lambda a, v=v: function(a, v, mode), a)
    a, v = np.arange(6.0), np.array([np.nan, 1, 2])
    check_exactly(lambda a, v: function(a, v, mode), a, v)


def test_a_lazy_share_out_of_range_is_an_error_of_the_job():
    found = np.quantile(ct.asarray(np.arange(9.0)), ct.asarray([0.5, 1.5]))
    with pytest.raises(ValueError, match=r"range \[0, 1\]"):
        found.compute()


def test_dasks_schedulers_run_them_from_their_own_graphs():
    values = awkward((30, 20), "i8")
    x = ct.asarray(values).rechunk(7)
    for call in np.cumsum, np.sort, np.median:
        found = call(x, axis=0).compute(scheduler="sync")
        np.testing.assert_array_equal(found, call(values, axis=0), strict=True)
