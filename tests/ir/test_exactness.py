"""Rewrites and kernels keep exact results exact, and add no overflow or underflow.

Each program runs on NumPy arrays, through the rewrites and the interpreter, as a small
job, and under random plans with NumPy's kernels and with generated ones.
"""

from contextlib import ExitStack

import dask
import numpy as np
import pytest
from forcing import all_compiled, forced_plans
from nodes import node_of

import contractile as ct
from contractile.ir.interpreter import evaluate
from contractile.ir.passes.pipeline import rewrite

ROUTES = ["rewritten", "plain", "forced", "compiled"]
DTYPES = [np.float32, np.float64]


def outcome(route, seed, program, arrays):
    result = program(*map(ct.asarray, arrays))
    if route == "rewritten":
        return evaluate(*rewrite([node_of(result)]))
    with ExitStack() as stack:
        if route != "plain":
            stack.enter_context(forced_plans(seed))
            settings = {"contractile.compiled": route == "compiled"}
            stack.enter_context(dask.config.set(settings))
        if route == "compiled":
            stack.enter_context(all_compiled())
        return ct.compute(result)


def softmax(scores):
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


# On small whole numbers NumPy rounds no sum in these, so every bit is determined.
EXACT = {
    "floor of a quotient": lambda a, b: np.floor((a @ b) / 10),
    "ties of a quotient": lambda a, b: ((a @ b) / 10).argmax(1),
    "ties of a multiple": lambda a, b: (0.1 * (a @ b)).argmin(0),
    "a quotient": lambda a, b: (a @ b) / 49,
    "a shared quotient": lambda a, b: (s := a @ b / 3) - s.max(1, keepdims=True),
    "a negated product": lambda a, b: -1 * (a @ b),
    "a scaled factor": lambda a, b: (a / 4) @ b / 7,
    "terms": lambda a, b: (a @ b) / 3 - 0.7 * (abs(a) @ b),
    "a mean": lambda a, b: (a @ b).mean(1),
    "a broadcast product": lambda a, b: (a[:, :, None] * b).sum(1) / 10,
    "a square": lambda a, b: ((a @ b) ** 2).sum(0) / 10,
    "a slice": lambda a, b: ((a @ b) / 10)[::-2, 3:],
    "a join": lambda a, b: (np.concatenate([a @ b, -a @ b]) / 10).argmax(0),
    "a product of one term": lambda a, b: a[:, :1] @ b[:1],
    "a sum of one term": lambda a, b: (a * 0)[:, :1].sum(1),
    "a sum of zeros": lambda a, b: (-abs(a @ b) * 0).sum(0),
    "a sum of negative zeros": lambda a, b: (-abs(a) * 0) @ abs(b),
    "a product of sums": lambda a, b: np.einsum("ik,lj->ij", a, b),
    "a product along an axis": lambda a, b: b.prod(0),
    "rectified": lambda a, b: np.maximum(-(a @ b), 0),
    "clipped": lambda a, b: np.clip(-(a @ b), 0, 5),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", EXACT)
def test_whole_numbers_give_numpys_bits(name, route):
    for seed in range(4):
        rng, dtype = np.random.default_rng(seed), DTYPES[seed % 2]
        arrays = [rng.integers(-4, 5, x).astype(dtype) for x in [(40, 5), (5, 36)]]
        expected = EXACT[name](*arrays)
        found = outcome(route, seed, EXACT[name], arrays)
        np.testing.assert_array_equal(found, expected, strict=True)
        np.testing.assert_array_equal(np.signbit(found), np.signbit(expected))


def alternating(a, b):
    """Along the first axis, each large factor is followed by a small one."""
    return np.stack([a, b], 1).reshape(-1, a.shape[1])


# Each has the sizes of its square operands, as powers of the dtype's largest number.
EXTREME = {
    "a large multiple": (lambda a, b: 1000 * (a[:, :4] @ b[:4]), 0.96, -0.3),
    "a power of two": (lambda a, b: 1024 * (a[:, :4] @ b[:4]), 0.96, -0.3),
    "small quotients": (
        lambda a, b: (a[:, :4] @ b[:4]) / 4000 / 4000 / 4000 / 4000,
        -0.95,
        0.5,
    ),
    "a scaled factor": (lambda a, b: (a / 4096) @ b, 0.5, 0.5),
    "a softmax of large values": (lambda a, b: softmax(a) @ b[:, :4], -1, 0.99),
    "a softmax of small values": (lambda a, b: softmax(a * (a > 0)) @ b, 0.5, -0.97),
    "a log-sum-exp": (
        lambda a: np.exp(a - a.max(1, keepdims=True)).sum(1),
        0.99,
    ),
    "three factors": (lambda a, b, c: (a * (b * c)).sum(1), 0.7, 0.7, -0.7),
    "a factor and a square": (lambda a, b: (a * b**2).sum(0), -0.9, 0.4),
    "a chain from the left": (lambda a, b, c: (a @ b) @ c[:, :1], -0.7, 0.7, 0.7),
    "a chain from the right": (lambda a, b, c: a[:1] @ (b @ c), 0.7, 0.7, -0.7),
    "a factor in a sum": (lambda a, b: (a * b[:, :1]).sum(1), 0.99, -0.5),
    "a factor of a sum": (lambda a, b: a.sum(1) * b[:, 0], -0.5, 0.99),
    "a quotient in a sum": (lambda a, b: (a / b).sum(1), -0.9, -1.01),
    "alternating factors": (lambda a, b: alternating(a, b).prod(0), 0.4, -0.4),
    "a leading zero": (lambda a: np.concatenate([a[:1] * 0, a]).prod(0), 0.4),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", EXTREME)
def test_extreme_magnitudes_stay_in_range(name, route):
    program, *powers = EXTREME[name]
    for seed in range(4):
        rng, dtype = np.random.default_rng(seed), DTYPES[seed % 2]
        largest = float(np.finfo(dtype).max)
        sizes = [rng.uniform(0.9, 1.1, (48, 48)) * largest**power for power in powers]
        arrays = [x.astype(dtype) for x in sizes]
        with np.errstate(under="ignore"):
            expected = program(*arrays)
        assert np.isfinite(expected).all()
        found = outcome(route, seed, program, arrays)
        precision = 100 * np.finfo(dtype).eps
        np.testing.assert_allclose(found, expected, precision, strict=True)


@pytest.mark.parametrize("route", ROUTES)
def test_a_large_multiple_of_a_product_with_a_zero(route):
    a, b = np.full((40, 1), 1e36, "f4"), np.full((1, 50), 1e-10, "f4")
    b[0, 0] = 0
    found = outcome(route, 0, lambda a, b: 1000 * (a @ b), [a, b])
    np.testing.assert_array_equal(found, 1000 * (a @ b), strict=True)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "g", "c8", "c16"])
@pytest.mark.parametrize("seed", range(3))
def test_a_long_product_whose_parts_overflow(dtype, seed):
    factors = np.tile(np.array([4, 0.25], dtype), 20_000)
    factors[-1] *= -3
    assert outcome("forced", seed, np.prod, [factors]) == -3
    assert outcome("forced", seed, np.prod, [np.arange(5000).astype(dtype)]) == 0
    assert np.isinf(outcome("forced", seed, np.prod, [factors[::2]]))
