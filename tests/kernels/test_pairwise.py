"""The generated kernel for sums over all pairs of rows."""

from unittest import mock

import numpy as np
import pytest
from forcing import all_compiled, planning_with, stages_of
from fuzzing import PROCESSORS, setting
from guard_pages import Guards

import contractile as ct
from contractile.kernels.llvm import pairwise, rates

FORMULAS = [
    lambda x, y, w: ((x[..., None, :] - y[..., None, :, :]) ** 2).sum(-1),
    lambda x, y, w: (abs(y[..., None, :] - x[..., None, :, :]) * w + 1).sum(-1).mT,
    lambda x, y, w: np.minimum(x[..., None, :], y[..., None, :, :]).sum(-1) @ y,
]


@pytest.mark.parametrize("seed", range(12))
def test_sums_of_any_shape_and_layout_stay_inside_their_arrays(seed):
    rng, guards = np.random.default_rng(seed), Guards(at_end=seed % 4 > 0)
    m, n, k = (rng.choice(x) for x in ([3, 9, 38], [5, 16, 67, 150], [2, 6, 23]))
    stack, dtypes = (2,) * (seed % 5 == 0), ["ff", "dd", "fd"][seed // 4]
    x, y, w = (
        rng.integers(-9, 10, shape).astype(dtype, order=rng.choice(["C", "F"]))
        for shape, dtype in zip([(*stack, m, k), (*stack, n, k), k], 2 * dtypes)  # noqa: B905
    )
    side, formula = rng.choice([7, 70, 200]), FORMULAS[seed % 3]

    def lengths(sizes):
        return tuple(sizes), tuple(sizes), tuple(min(x, int(side)) for x in sizes)

    with (
        setting(PROCESSORS[seed % 2], guards, small_blocks=False),
        mock.patch.multiple(rates, PAIRWISE_SHARE=0, PAIRWISE_STORE=0, GATHER=0),
        mock.patch.object(pairwise, "BLOCK_TERMS", 5),
        all_compiled(),
        planning_with(lengths),
    ):
        found = formula(*(ct.asarray(guards.copy(each)) for each in (x, y, w)))
        assert "pairwise sums" in "".join(map(str, stages_of(found)))
        np.testing.assert_array_equal(found.compute(), formula(x, y, w), strict=True)
    guards.check()


def test_near_points_far_from_the_origin_keep_their_accuracy():
    points = (1000 + np.random.default_rng(0).standard_normal((900, 6))).astype("f4")

    def smoothed(x):
        return np.exp(-((x[:, None] - x) ** 2).sum(-1) / 2) @ x[:, 0]

    with all_compiled():
        found = smoothed(ct.asarray(points))
        assert "pairwise sums" in "".join(map(str, stages_of(found)))
        np.testing.assert_allclose(found, smoothed(points.astype("f8")), rtol=2e-6)
