"""Reductions over sliding windows that share their terms, on both back ends."""

import warnings
from contextlib import ExitStack
from unittest import mock

import dask
import numpy as np
import pytest
from budgeted import check_call
from forcing import forced_plans, stages_of
from numpy.lib.stride_tricks import sliding_window_view as windows

import contractile as ct
from contractile.kernels.llvm.formula_kernel import FusedLoop
from contractile.kernels.numpy.formula_kernel import Ufuncs
from contractile.partition import using_options


def always_sliding(compiled):
    """Offer no kernel that goes window by window, however small the slice."""
    stack = ExitStack()
    for kernel in (Ufuncs, FusedLoop):

        def estimates(self, work, processor, usual=kernel.estimates):
            return () if work.op.slides else usual(self, work, processor)

        stack.enter_context(mock.patch.object(kernel, "estimates", estimates))
    stack.enter_context(dask.config.set({"contractile.compiled": compiled}))
    stack.enter_context(using_options(compile_seconds=0))
    return stack


def spoiled(dtype):
    """Small whole numbers, with a few values that would spoil a running sum."""
    values = np.random.default_rng(0).integers(-9, 9, (61, 3, 37)).astype(dtype)
    if values.dtype.kind == "f":
        values[5, 0, 1], values[20:40, 1, 2], values[30, 2, 20] = np.inf, np.nan, np.nan
        values[11, :, 30] = np.finfo(dtype).max / 4
    return values


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("call", "dtype"),
    [
        (lambda x: windows(x, 9, 0).sum(-1), "f4"),
        (lambda x: np.nanmean(windows(x, 10, 0), -1), "f8"),
        (lambda x: windows(x, 7, 2).max(-1), "f4"),
        (lambda x: np.nanmin(windows(x, 60, 0), -1), "f8"),
        (lambda x: windows(x, 8, 0)[::3].sum(-1), "i2"),
        (lambda x: windows(x, (5, 4), (0, 2))[:, :, ::2].sum((-1, -2)), "i8"),
        (lambda x: (windows(x.T, 12, 2) * np.arange(3)[:, None, None]).min(-1), "i8"),
        (lambda x: windows(x > 7, 6, 0).any(-1), "i2"),
        (lambda x: windows(x, 6, 0).sum(-1), "c8"),
        (lambda x: windows(x, 8, 0).var(-1), "f4"),
        (lambda x: np.nanstd(windows(x, 11, 0), -1, ddof=1), "f4"),
    ],
)
def test_each_window_has_numpys_value_whatever_lies_before_it(call, dtype, compiled):
    values = spoiled(dtype)
    with warnings.catch_warnings(action="ignore"):
        expected = call(values)
    for seed in range(2):
        with forced_plans(seed), always_sliding(compiled):
            lazy = call(ct.asarray(values))
            assert "sliding" in "".join(map(str, stages_of(lazy)))
            found = ct.compute(lazy)
        # NumPy squares in single precision, where the huge value overflows.
        kept = ~np.isinf(expected) | np.isinf(found)
        assert found.dtype == expected.dtype and kept.mean() > 0.98
        np.testing.assert_allclose(found[kept], expected[kept], 1e-6)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_wide_window_keeps_its_digits_and_its_count(compiled):
    values = np.full(9000, 0.1, "f4")
    with always_sliding(compiled):
        found = ct.compute(np.nanmean(windows(ct.asarray(values), 7000), -1))
    np.testing.assert_allclose(found, 0.1, 2e-7)


def test_a_variance_loses_no_digits_to_a_large_mean():
    values = 1e9 + np.random.default_rng(0).random((200, 2))
    values[:50] = 0
    with always_sliding(False):
        found = ct.compute(windows(ct.asarray(values), 20, 0).var(-1))
    np.testing.assert_allclose(found, windows(values, 20, 0).var(-1), 1e-6)


def test_ten_times_the_window_takes_the_same_work_in_the_same_budget(tmp_path):
    values = np.random.default_rng(0).integers(0, 9, (80_000, 100)).astype("f8")
    np.save(tmp_path / "x.npy", values)
    totals, plans = np.cumulative_sum(values, axis=0, include_initial=True), []
    for width in (30, 300):
        (plan,) = check_call(
            lambda x, width=width: windows(x, width, 0).sum(-1),
            tmp_path / "x.npy",
            passes=1.2,
            budget=24_000_000,
            expected=totals[width:] - totals[:-width],
        ).plans
        plans.append(plan)
    assert plans[1].flops <= plans[0].flops


@pytest.mark.parametrize("pad", [0, 1])
def test_the_sum_and_the_count_of_a_rolling_mean_share_their_windows(pad):
    def mean(x):
        present = ~np.isnan(x)
        total, count = (
            windows(np.pad(y, [(4, 5), (0, 0), (0, 0)], constant_values=n), 10, 0).sum(
                -1
            )
            for y, n in [(np.where(present, x, 0), pad), (present, False)]
        )
        return total / np.maximum(count, 1)

    values = spoiled("f8")
    lazy = mean(ct.asarray(values))
    (stage,) = stages_of(lazy)
    # Ones are not what the map makes of NaN, so those windows must stay apart.
    assert len(stage.stage_ir.inputs) == 1 + pad
    assert sum(bool(op.slides) for op in stage.stage_ir.ops) == 2
    np.testing.assert_allclose(ct.compute(lazy), mean(values), 1e-12)
