"""Reducers as objects: each agrees with NumPy, and a new one needs no other code."""

import os
import tracemalloc
from dataclasses import dataclass
from itertools import count

import numpy as np
import pytest
from forcing import all_compiled, forced_plans, planning_with, smallest_tiles
from slow_job import lengths_of
from test_resuming import failing_after
from test_stored_formats import counting

import contractile as ct
from contractile.api.numpy.reductions import reduce_with
from contractile.ir import reducers
from contractile.ir.formula import Formula
from contractile.ir.reducers import Reducer, UfuncReducer
from contractile.ir.reducers.by_ufunc import ByUfunc
from contractile.kernels import Workspace, backend_for
from contractile.kernels.numpy.formula_kernel import workspace_bytes


@dataclass(frozen=True)
class GeometricMean(Reducer):
    """The state is a count, and a sum of logarithms."""

    name = "geometric_mean"

    def parts(self, values, result):
        return (np.dtype(np.int64), ()), (np.dtype(np.float64), ())

    def identity(self, dtype):
        return 0, 0.0

    def update(self, state, rows, indices):
        self.merge(state, (rows.shape[-1], np.log(rows, dtype=np.float64).sum(-1)))

    def merge(self, state, other):
        for ours, theirs in zip(state, other, strict=True):
            ours += theirs

    def finish(self, state):
        return np.exp(state[1] / state[0])


def geometric_mean(x, axis=None):
    return reduce_with(GeometricMean(), x, axis, np.float64)


@dataclass(frozen=True)
class FirstAndLastAbove(Reducer):
    """It has a parameter, needs indices, and adds an axis."""

    level: float

    name = "first_and_last_above"
    needs_indices = True
    extra = (2,)

    def parts(self, values, result):
        return ((np.dtype(np.int64), (2,)),)

    def identity(self, dtype):
        return ((2**62, -1),)

    def update(self, state, rows, indices):
        above = rows > self.level
        first = np.where(above, indices, 2**62).min(-1)
        last = np.where(above, indices, -1).max(-1)
        self.merge(state, [np.stack([first, last], -1)])

    def merge(self, state, other):
        np.minimum(state[0][..., 0], other[0][..., 0], out=state[0][..., 0])
        np.maximum(state[0][..., 1], other[0][..., 1], out=state[0][..., 1])

    def finish(self, state):
        return state[0]


@dataclass(frozen=True)
class BitwiseOr(UfuncReducer):
    name = "bitwise_or"

    def ufunc(self, dtype):
        return np.bitwise_or

    def identity(self, dtype):
        return (0,)


X = np.random.default_rng(0).uniform(0.5, 2, (24, 18, 10))


def expected(x, axis=None):
    return np.exp(np.log(x).mean(axis))


def assert_close(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=1e-12, strict=True)


@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2), ()])
def test_a_new_reducer_runs_in_any_plan(axis):
    assert_close(ct.compute(geometric_mean(X, axis)), expected(X, axis))
    for seed in range(6):
        with forced_plans(seed):
            assert_close(ct.compute(geometric_mean(X, axis)), expected(X, axis))


def test_a_new_reducer_is_fused_with_compiled_neighbours():
    x = ct.asarray(X)
    result = (x / geometric_mean(x * x + 1, 2)[..., None]).sum(0)[2:9]
    wanted = (X / expected(X * X + 1, 2)[..., None]).sum(0)[2:9]
    for seed in range(6):
        with forced_plans(seed), all_compiled():
            assert_close(ct.compute(result), wanted)
    assert "geometric_mean" in str(ct.explain(result))


def test_a_new_reducer_runs_on_a_cluster(client):
    with smallest_tiles():
        assert_close(ct.compute(geometric_mean(X, (0, 1))), expected(X, (0, 1)))


def test_a_new_reducer_goes_on_from_its_checkpoint(tmp_path):
    target = tmp_path / "mean.npy"
    with planning_with(lengths_of(1, 3)):  # One task, so only its state can be kept.
        with failing_after(13), pytest.raises(ZeroDivisionError):
            ct.store(geometric_mean(X, (0, 1)), target)
        with counting() as work:
            ct.store(geometric_mean(X, (0, 1)), target, resume=True)
    assert 0 < work() < X.size
    assert_close(np.load(target), expected(X, (0, 1)))
    assert os.listdir(tmp_path) == [target.name]


def test_a_reducer_with_indices_and_an_extra_axis_resumes_in_any_plan(tmp_path):
    above = X.transpose(1, 0, 2).reshape(18, -1) > 1.9
    wanted = [np.flatnonzero(row)[[0, -1]] for row in above]
    target = tmp_path / "ends.npy"

    def build(level):
        return reduce_with(FirstAndLastAbove(level), X, (0, 2), np.int64)

    with smallest_tiles(), failing_after(3), pytest.raises(ZeroDivisionError):
        ct.store(build(1.9), target)
    with pytest.raises(ValueError, match="program has changed"):
        ct.store(build(1.8), target, resume=True)
    for seed in count():
        try:
            with forced_plans(seed), failing_after(1 + seed):
                ct.store(build(1.9), target, resume=True)
            break
        except ZeroDivisionError:
            continue
    np.testing.assert_array_equal(np.load(target), wanted)


def test_a_ufunc_is_enough_for_a_reducer():
    bits = 1 << (X * 20).astype(np.int64)
    for seed in range(4):
        with forced_plans(seed):
            found = ct.compute(reduce_with(BitwiseOr(), bits, 1, bits.dtype))
        np.testing.assert_array_equal(found, np.bitwise_or.reduce(bits, 1))


def test_a_new_reducer_of_nothing_finishes_its_identity():
    assert np.isnan(ct.compute(geometric_mean(np.ones((3, 0)), 1))).all()


@pytest.mark.parametrize("shape", [(2, 400_000), (400_000, 2), (900, 900)])
def test_a_new_reducer_stays_within_its_workspace(shape):
    values, reducer = np.full(shape, 2.0), GeometricMean()
    formula, out = Formula((values.dtype,)), np.empty(shape[1])
    state = [np.empty(shape[1], dtype) for dtype, _ in reducer.parts(None, None)]
    tracemalloc.start()
    try:
        executor = backend_for().executor(Workspace())
        executor.fold(
            formula, [values], (0,), reducer, state, (0,), shape[:1], fresh=True
        )
        executor.finish(reducer, state, out)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak <= workspace_bytes(formula, reducer, values.size) < values.nbytes
    np.testing.assert_allclose(out, 2)


def test_a_missing_method_is_named():
    class Unfinished(Reducer):
        name = "unfinished"

    with pytest.raises(NotImplementedError, match="Unfinished does not define parts"):
        Unfinished().evaluate(X, X.dtype)


OURS = [
    reducers.Sum(),
    reducers.Product(),
    reducers.Min(),
    reducers.Max(skip_nan=True),
    reducers.ArgMin(),
    reducers.ArgMax(),
    reducers.Variance(),
    reducers.Variance(skip_nan=True, ddof=1),
    reducers.SumExp(),
    ByUfunc("logaddexp"),
    reducers.TopK(3),
    reducers.ArgTopK(2),
    reducers.ArgTopK(-4),
]


@pytest.mark.parametrize("reducer", OURS, ids=repr)
def test_updates_and_merges_in_any_order_give_numpys_answer(reducer):
    rows = np.round(X.reshape(-1, 30), 1)  # Rounding makes ties.
    rows[::7, 11] = np.nan
    dtype = np.dtype(np.int64) if reducer.needs_indices else rows.dtype
    parts = reducer.parts(rows.dtype, dtype)
    states = [[np.empty((len(rows), *x), kind) for kind, x in parts] for _ in range(3)]
    for state in states:
        reducer.reset(state)
    for number, columns in (0, np.s_[20:]), (1, np.s_[1:20]), (0, np.s_[:1]):
        reducer.update(states[number], rows[:, columns], np.arange(30)[columns])
    reducer.merge(states[2], states[0])
    reducer.merge(states[2], states[1])
    assert_close(reducer.finish(states[2]), reducer.evaluate(rows, dtype))
