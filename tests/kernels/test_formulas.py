"""Maps and reductions on one slice, held to the interpreter."""

import tracemalloc
from functools import partial
from itertools import product
from math import prod

import numpy as np
import pytest
from formula_cases import (
    DTYPES,
    check_evaluate,
    check_fold,
    evaluate,
    executor,
    fold,
    folded,
    formula_of,
    pick,
    random_formula,
    random_shape,
    reducer_named,
)

from contractile.ir import Slot, build, interpreter
from contractile.ir.reducers import ArgTopK, Max, Sum, Variance
from contractile.kernels import Workspace
from contractile.kernels.llvm import formula_kernel as generated
from contractile.kernels.numpy import blocked_loops, ranking, reducer_states
from contractile.kernels.numpy import formula_kernel as ufuncs

NAMES = ["sum", "prod", "min", "max", "argmin", "argmax", "var", "topk", "argtopk"]


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


@pytest.fixture(params=["whole", "pieces"])
def pieces(request, monkeypatch):
    if request.param == "pieces":
        monkeypatch.setattr(blocked_loops, "BUFFER_BYTES", 4096)
        monkeypatch.setattr(blocked_loops, "TEMPORARY_BYTES", 16384)
        monkeypatch.setattr(reducer_states, "BLOCK", 64)
        monkeypatch.setattr(ranking, "BLOCK", 64)
    blocked_loops.plan_blocked_loop.cache_clear()
    yield
    blocked_loops.plan_blocked_loop.cache_clear()


def test_random_formulas_give_numpys_values(pieces):
    for seed in range(600):
        rng = np.random.default_rng(seed)
        check_evaluate(rng, random_formula(rng), random_shape(rng))


@pytest.mark.parametrize("name", NAMES)
def test_random_reductions_give_the_interpreters_values(name, pieces):
    for seed in range(100):
        rng = np.random.default_rng([seed, NAMES.index(name)])
        formula = random_formula(rng) if seed % 2 else formula_of([pick(rng, DTYPES)])
        check_fold(rng, formula, random_shape(rng), [name])


def reduced(values, axes, reducer, compiled=False):
    formula, shape = formula_of([values.dtype]), values.shape
    kept = tuple(n for axis, n in enumerate(shape) if axis not in axes)
    parts = reducer.parts(values.dtype, values.dtype)
    state = tuple(np.empty(kept + extra, dtype) for dtype, extra in parts)
    place = state, [0] * len(axes), [shape[n] for n in axes], Workspace()
    fold(formula, [values], axes, reducer, *place, compiled, fresh=True)
    out = np.empty(kept + reducer.extra, values.dtype)
    executor().finish(reducer, state, out)
    return out


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((10**5, 3), (0,)),
        ((3, 10**5), (1,)),
        ((3000, 100), (0,)),
        ((300, 40, 25), (0, 2)),
    ],
)
def test_long_sums_and_variances_do_not_drift(shape, axes, compiled):
    block = np.random.default_rng(0).normal(285.01, 0.01, shape).astype(np.float32)
    exact = block.astype(np.float64)
    # The block is repeated, so that 10**8 values take no memory.
    values = np.broadcast_to(block, (334, *shape))
    longer = (0, *(n + 1 for n in axes))
    total = reduced(values, longer, Sum(), compiled)
    np.testing.assert_allclose(total, 334 * exact.sum(axes), 4e-6)
    spread = reduced(values[:8], longer, Variance(), compiled)
    np.testing.assert_allclose(spread, exact.var(axes), 1e-6)


def test_a_variance_in_double_precision_survives_a_large_mean():
    small = np.random.default_rng(0).integers(0, 4, 5000).astype(float)
    spread = reduced(small + 2.0**50, (0,), Variance())
    np.testing.assert_allclose(spread, small.var(), 1e-12)


@pytest.mark.parametrize("name", ["topk", "argtopk"])
@pytest.mark.parametrize("k", [7, -7])
@pytest.mark.parametrize("axis", [0, 1])
def test_the_top_of_long_rows_that_are_random_sorted_or_tied(name, k, axis):
    rng = np.random.default_rng(0)
    values = rng.standard_normal((12, 60_000))
    values[1].sort()
    values[2, ::-1].sort()
    values[3], values[4], values[5] = 1, np.nan, rng.integers(0, 3, 60_000)
    values[6, ::20_000] = np.nan
    values[7] = values[7].round(1)
    for rows in (values, values[6:]):
        rows = np.ascontiguousarray(rows if axis else rows.T)
        reducer = reducer_named(name, k=k)
        dtype = np.dtype(np.intp) if name == "argtopk" else rows.dtype
        got = folded(rng, formula_of([float]), [rows], (axis,), reducer, dtype, most=6)
        node = build.reduce(build.load(rows), (axis,), reducer, dtype)
        np.testing.assert_array_equal(got, interpreter.evaluate(node))


def memory_cases():
    x, y = Slot(0), Slot(1)
    chain = [(np.less, x, 0), (np.where, y, np.nan, x), (np.round, Slot(2), 1)]
    shapes = [((400, 1000), 1), ((400, 1000), 0), ((200_000, 2), 1), ((40, 50), 1)]
    for dtype, (shape, axis) in product(["i1", "f4", "c16"], shapes):
        values = np.arange(prod(shape)).reshape(shape).astype(dtype)
        k = min(shape[axis], 100)
        for name in [None, "sum", "argmax", "var", "topk", "argtopk"]:
            reducer = name and reducer_named(name, name == "var", k=k * ("top" in name))
            if dtype != "c16" or name in (None, "sum", "var") or values.size < 10**4:
                calls = chain if name in (None, "sum") else []
                yield formula_of([dtype], *calls), values, axis, reducer


@pytest.mark.parametrize("compiled", [False, True])
def test_no_call_holds_more_than_its_stated_workspace(compiled):
    """The workspace is mapped by hand, where tracemalloc cannot see it."""
    for formula, values, axis, reducer in memory_cases():
        if compiled and (values.dtype != "f4" or values.shape != (400, 1000)):
            continue
        workspace = Workspace()
        if reducer is None:
            run = partial(
                evaluate, formula, [values], np.empty(values.shape, formula.dtype)
            )
        else:
            kept = (values.shape[1 - axis],)
            parts = reducer.parts(formula.dtype, formula.dtype)
            state = tuple(np.empty(kept + extra, dtype) for dtype, extra in parts)
            place = state, [0], [values.shape[axis]]
            run = partial(fold, formula, [values], (axis,), reducer, *place, fresh=True)
        run(workspace, compiled)
        tracemalloc.start()
        run(workspace, compiled)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        held = sum(x.nbytes for x in workspace._buffers.values())
        kernel = generated if compiled else ufuncs
        bound = kernel.workspace_bytes(formula, reducer, values.size)
        assert held + peak <= bound <= 6e6, (formula, values.shape, axis, reducer)


@pytest.mark.parametrize("k", [12, -12])
def test_the_top_of_many_rows_of_middling_length(k):
    values = np.random.default_rng(1).integers(0, 2000, (900, 600), np.int16)
    reducer = ArgTopK(k=k)
    node = build.reduce(build.load(values), (1,), reducer, np.int16)
    got = reduced(values, (1,), reducer)
    np.testing.assert_array_equal(got, interpreter.evaluate(node))


def test_numpys_buffer_size_is_left_as_it_was():
    before = np.getbufsize()
    reduced(np.ones((50, 300)), (0,), Max())
    assert np.getbufsize() == before


@pytest.mark.parametrize("test", [np.isnan, np.isinf, np.isfinite, np.signbit])
def test_tests_of_floats_into_an_output_with_gaps(test):
    x = np.random.default_rng(0).choice([np.nan, np.inf, -1, 0], 300)
    out = np.zeros((300, 2), bool)
    evaluate(formula_of([x.dtype], (test, Slot(0))), [x], out[:, 0], Workspace())
    np.testing.assert_array_equal(out, np.stack([test(x), np.zeros(300, bool)], 1))


@pytest.mark.parametrize("dtype", ["f8", "i8", "f4", "i4"])
@pytest.mark.parametrize("step", [4, 8])
@pytest.mark.parametrize("shape", [(300,), (300, 1), (3, 100)])
def test_negation_of_spaced_values_into_spaced_ones(dtype, step, shape):
    x = np.arange(300 * step, dtype=dtype)[::step].reshape(shape)
    out = np.zeros(600, dtype)[::2].reshape(shape)
    evaluate(formula_of([dtype], (np.negative, Slot(0))), [x], out, Workspace())
    np.testing.assert_array_equal(out, 0 - x)
