"""``ct.apply_gufunc`` gives its function's values on any plan, inside the budget."""

import tracemalloc
from dataclasses import dataclass
from functools import partial

import dask.array as da
import numpy as np
import pytest
from forcing import forced_plans, planning_with, stages_of
from nodes import interpreted
from programs import gufunc
from slow_job import lengths_of
from strategies import assert_same

import contractile as ct


def values(*shape):
    return np.random.default_rng(shape).integers(-9, 10, shape) * 1.0


def summary(x, weights):
    """Three results of different shapes and dtypes."""
    x = x * weights[..., None]
    return x.argmax(-1), np.sort(x, -1)[..., :2].astype("f4"), x[..., 0] > 0


def summarised(x, weights, function=summary):
    return ct.apply_gufunc(
        function,
        "(n),()->(),(k),()",
        x,
        weights,
        output_dtypes=[np.intp, "f4", bool],
        output_sizes={"k": 2},
    )


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    ("function", "signature", "shapes"),
    [
        (np.sort, "(n)->(n)", [(5, 1, 4, 7)]),
        (np.sort, " ( n ) -> ( n, ) ", [(7,)]),
        (np.matmul, "(m,n),(n,p)->(m,p)", [(6, 1, 3, 4), (5, 4, 1)]),
        (np.cross, "(3),(3)->(3)", [(3,), (3, 3)]),
        (lambda x: x[..., 0, :] - x[..., :, 1], "(n,n)->(n)", [(4, 4, 4)]),
        (lambda x: x.sum(axis=2), "(n)->()", [(1, 6, 5)]),
        (np.subtract, "(),()->()", [(), (4, 5)]),
        (np.subtract, "(),()->()", [(), ()]),
        (np.sort, "(n)->(n)", [(0, 3)]),
    ],
)
def test_values_on_any_plan(function, signature, shapes, seed):
    arrays = [values(*shape) for shape in shapes]
    operands = [da.from_array(x, 2) if seed % 2 else ct.asarray(x) + 0 for x in arrays]
    result = ct.apply_gufunc(function, signature, *operands, output_dtypes=float)
    expected = np.asarray(function(*arrays))
    assert_same(interpreted(result), expected)
    with forced_plans(seed):
        found = ct.compute(result, (2 * result).sum())
    assert_same(found[0], expected)
    assert found[1] == 2 * expected.sum()


@pytest.mark.parametrize("seed", range(6))
def test_parts_and_diagonals_of_a_result(seed):
    x = values(5, 5, 5)
    ordered = partial(gufunc, np.sort, "(n)->(n)")
    result = ordered(ct.asarray(x))
    for part in (
        lambda y: y[1:4, ::2, 3],
        lambda y: np.diagonal(y, 0, 0, 1) + 1,
        lambda y: np.diagonal(y, 0, 1, 2).sum(0),
        lambda y: y - y.T,
        lambda y: y.reshape(25, 5) @ y[0],
    ):
        with forced_plans(seed):
            assert_same(ct.compute(part(result)), part(np.sort(x)))


def test_a_core_axis_stays_whole_when_a_sum_runs_along_it_too():
    def program(x):
        y = gufunc(np.sort, "(n)->(n)", x)
        return (gufunc(np.vecdot, "(n),(n)->()", y, y) + y.sum(-1)).max()

    def halves(sizes):
        return (sizes, sizes, [-(-n // 2) for n in sizes])

    x = values(4, 6)
    with planning_with(halves, materialise=lambda node: False):
        assert ct.compute(program(ct.asarray(x))) == program(x)


@pytest.mark.parametrize("rows", [6, 4000])
def test_several_results_come_from_one_call(rows):
    x, weights, seen = values(rows, 3, 50), values(3), []

    def counting(x, weights):
        seen.append(x.size)
        return summary(x, weights)

    found = ct.compute(*summarised(x, weights, counting))
    for ours, theirs in zip(found, summary(x, weights), strict=True):
        assert_same(ours, theirs)
    assert sum(seen) == x.size


def test_it_is_fused_with_the_products_around_it():
    a, b = ct.asarray(values(20_000, 8)), values(8, 500)
    ordered = ct.apply_gufunc(np.sort, "(n)->(n)", a @ b, output_dtypes=float)
    assert len(stages_of(ordered @ b.T, memory="100MB")) == 1
    assert "sort (NumPy)" in str(ct.explain(ordered @ b.T))


def test_a_function_that_takes_its_allowance_stays_in_the_budget(tmp_path):
    x, allowances = values(3000, 1000), []
    np.save(tmp_path / "x.npy", x)

    def greedy(x):
        allowances.append(3 * x.nbytes)
        return np.stack([x, x, x]).sum((0, -1))

    result = ct.apply_gufunc(
        greedy, "(n)->()", ct.open(tmp_path / "x.npy"), output_dtypes=float
    )
    plan = ct.explain(result, memory="16MB")
    tracemalloc.start()
    try:
        found = ct.compute(result, memory="16MB")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_same(found, 3 * x.sum(-1))
    assert max(allowances) < peak < plan.peak_memory <= 16 * 2**20


def test_core_axes_that_outgrow_the_budget_are_refused():
    x = ct.from_function(np.zeros, (4, 10**8), "f8")
    result = ct.apply_gufunc(np.sort, "(n)->(n)", x, output_dtypes=float).max()
    with pytest.raises(ValueError, match="too small .*sort needs whole axes"):
        ct.compute(result, memory="100MB")


@pytest.mark.parametrize(
    ("signature", "shapes", "keywords", "error", "message"),
    [
        ("n->n", [(2,)], {}, ValueError, "not a signature"),
        ("(n m)->()", [(2,)], {}, ValueError, "not a signature"),
        (None, [(2,)], {}, TypeError, "must be a signature"),
        ("(n),(n)->()", [(2,)], {}, ValueError, "for 2 operand.*1 were given"),
        ("(m,n)->()", [(2,)], {}, ValueError, "has rank 1, but needs at least 2"),
        ("(n),(n)->()", [(2,), (1,)], {}, ValueError, "core axis 'n' differ"),
        ("(3)->()", [(2,)], {}, ValueError, "signature has 3"),
        ("(n)->(n)", [(2,)], {"output_sizes": {"n": 3}}, ValueError, "differ"),
        ("(n)->(k)", [(2,)], {}, ValueError, "pass output_sizes"),
        ("(n)->()", [(2, 0)], {}, ValueError, "cannot be empty"),
        ("(n),()->()", [(2, 3), (3,)], {}, ValueError, "do not broadcast"),
        ("(n)->(),()", [(2,)], {}, ValueError, "must give 2 dtype"),
        ("(n)->()", [(2,)], {"output_dtypes": str}, TypeError, "must be numeric"),
    ],
)
def test_bad_calls_are_refused_at_once(signature, shapes, keywords, error, message):
    keywords = {"output_dtypes": float} | keywords
    with pytest.raises(error, match=message):
        ct.apply_gufunc(np.sort, signature, *map(np.ones, shapes), **keywords)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x[..., :1], ValueError, r"shape \(4, 1\) .*calls for \(4, 3\)"),
        (lambda x: x * 1j, TypeError, "complex128, which float64"),
        (lambda x: (x, x), ValueError, "returned 2 result.*signature has 1"),
        (lambda x: np.ma.masked_less(x, 99), TypeError, "masked values"),
        (lambda x: np.negative(x, out=x), ValueError, "read-only"),
    ],
)
def test_a_function_that_breaks_its_signature_is_stopped(function, error, message):
    x = values(4, 3)
    result = ct.apply_gufunc(function, "(n)->(n)", ct.asarray(x), output_dtypes=float)
    with pytest.raises(error, match=message):
        ct.compute(result)
    assert_same(x, values(4, 3))


def test_an_operand_keeps_its_values_and_a_function_need_not_be_hashable():
    @dataclass
    class Scale:
        factor: float

        def __call__(self, x):
            return self.factor * x

    x = values(4)
    result = ct.apply_gufunc(Scale(2), "()->()", x, output_dtypes=float)
    x[:] = 0
    assert_same(ct.compute(result), 2 * values(4))


def test_a_stopped_job_needs_a_job_id_and_keeps_its_work(tmp_path):
    x, rows, target = values(40, 6), [], tmp_path / "o.npy"

    def store(most, **more):
        def failing(x):
            if len(rows) >= most:
                raise ZeroDivisionError
            rows.extend(x)
            return np.sort(x)

        result = ct.apply_gufunc(failing, "(n)->(n)", x, output_dtypes=float)
        ct.store(result, target, resume=True, **more)

    with pytest.raises(ValueError, match="function failing is not NumPy's.*job_id="):
        store(40)
    with planning_with(lengths_of(8, 8)), pytest.raises(ZeroDivisionError):
        store(20, job_id="first")
    rows.clear()
    store(40, job_id="first")
    assert 0 < len(rows) <= 30
    assert_same(np.load(target), np.sort(x))


def test_on_workers(client, tmp_path):
    x, weights, offset = values(40, 3, 9), values(3), 2
    np.save(tmp_path / "x.npy", x)

    def shifted(x, weights):
        x = (x + offset) * weights[..., None]
        return x.argmax(-1), np.sort(x, -1)[..., :2].astype("f4"), x[..., 0] > 0

    with forced_plans(1):
        found = ct.compute(*summarised(ct.open(tmp_path / "x.npy"), weights, shifted))
    for ours, theirs in zip(found, summary(x + offset, weights), strict=True):
        assert_same(ours, theirs)
