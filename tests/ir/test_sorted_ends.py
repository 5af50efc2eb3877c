"""A sort that is only sliced at an end is a top k, with a stable sort's ties."""

import numpy as np
import pytest
from forcing import forced_plans
from nodes import node_of

import contractile as ct
from contractile.ir import Apply, in_order
from contractile.ir.passes.pipeline import rewrite


def sorts(lazy):
    return any(isinstance(x, Apply) for x in in_order(rewrite([node_of(lazy)])))


@pytest.mark.parametrize("dtype", ["f4", "i2", "?"])
@pytest.mark.parametrize(
    "call",
    [
        lambda d: np.argsort(d, 1, stable=True)[:, -10:],
        lambda d: np.argsort(d, 1, stable=True)[2:, :10],
        lambda d: np.argsort(d, 1, stable=True)[:, ::-1][:, 1:10:2],
        lambda d: np.argsort(d.T, 0, stable=True)[[-1, -7, -3]],
        lambda d: np.argsort(d, None, stable=True)[-1],
        lambda d: np.argsort(-1 * d, stable=True)[:, :10],
        lambda d: np.sort(d)[:, -10:],
        lambda d: (2 * np.sort(d))[:, 3],
        lambda d: np.partition(d, 4)[:, 4],
    ],
)
def test_an_end_of_a_sort_has_its_values_without_sorting(call, dtype):
    rng = np.random.default_rng(0)
    values = rng.integers(-9, 9, (6, 100)).astype(dtype)
    if dtype == "f4":
        values[1, ::15], values[2, 5:], values[3] = np.nan, np.nan, -np.inf
    lazy = call(ct.asarray(values))
    assert not sorts(lazy)
    with forced_plans(1):
        np.testing.assert_array_equal(ct.compute(lazy), call(values), strict=True)


def test_the_parts_of_a_partition_fit_together_though_computed_apart():
    values = np.random.default_rng(0).integers(0, 3, (4, 100))
    order = np.argpartition(ct.asarray(values), 5)
    assert not sorts(order[:, :5]) and sorts(order[:, 5:])
    joined = np.hstack([ct.compute(order[:, :5]), ct.compute(order[:, 5:])])
    np.testing.assert_array_equal(joined, np.argsort(values, stable=True))


def test_the_nearest_of_a_product_take_the_memory_of_argtopk():
    x = ct.from_function(lambda region: pytest.fail("read"), (20_000, 32), "f4")
    scores = x @ x.T
    theirs = ct.explain(scores.argtopk(10), memory="40MB")
    for ours in np.argsort(scores)[:, -10:], np.argpartition(-scores, 10)[:, :10]:
        plan = ct.explain(ours, memory="40MB")
        assert plan.scratch_bytes == 0 and plan.peak_memory < 1.5 * theirs.peak_memory
