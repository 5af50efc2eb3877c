"""Python loops: what a round repeats, and what it does not."""

import gc
import warnings
import weakref

import dask
import numpy as np
import pytest
import scipy.sparse
from allocations import reads_of, saved
from scipy.special import expit

import contractile as ct
from contractile.dask_interop import as_lazy, own_graph
from contractile.driver import tiled_plans
from contractile.partition.planner import forget_plans
from contractile.partition.tiling.stage_costs import forget_stages

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((3000, 8)), RNG.random(3000).round()
ROWS = np.sort(RNG.choice(3000, 500, replace=False))


@pytest.fixture
def plans(monkeypatch, in_tasks):
    """One entry for each time that the planner has been run."""
    forget_plans()
    made = []
    for module, name in (tiled_plans, "plan_for_budget"), (own_graph, "plan_job"):
        plan = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *x, f=plan: made.append(1) or f(*x))
    return made


def step(x, y, w, rate, link=expit):
    return w - rate * (x.T @ (link(x @ w) - y))


def own_link(z):
    if isinstance(z, np.ndarray):
        return expit(z)
    return ct.apply_gufunc(own_link, "()->()", z, output_dtypes=float)


@pytest.mark.parametrize("end", [ct.compute, ct.persist])
@pytest.mark.parametrize("kind", ["plain", "chosen rows", "own function"])
def test_only_the_first_round_is_planned(kind, end, plans, tmp_path):
    rows = ROWS if kind == "chosen rows" else slice(None)
    link = own_link if kind == "own function" else expit
    x, w = saved(tmp_path / "x.npy", X)[rows], np.zeros(8)
    expected, counts = w, []
    for rate in (1e-3, 2e-3, 2e-3, 3e-3):
        w = end(step(x, Y[rows], w, rate, link))
        expected = step(X[rows], Y[rows], expected, rate)
        counts.append(len(plans))
    assert counts[0] == counts[-1] > 0
    np.testing.assert_allclose(w, expected)


def test_a_plan_that_holds_positions_goes_with_its_input(in_tasks):
    x = ct.asarray(X.copy())[ROWS]
    x.sum(0).compute()
    alive = weakref.ref(as_lazy(x, "x").node.picks[0].index.indices)
    del x
    forget_stages()
    gc.collect()
    assert alive() is None


def test_a_loop_over_its_whole_history_is_warned_once():
    x, w = ct.asarray(X), ct.asarray(np.zeros(8))
    with pytest.warns(RuntimeWarning, match=r"ct\.compute\(x\).*ct\.persist") as found:
        for _ in range(12):
            w = step(x, Y, w, 1e-3)
            float((w**2).sum())
    assert [x.filename for x in found] == [__file__]


def test_other_loops_are_not_warned():
    x, w, lazy = ct.asarray(X), np.zeros(8), ct.asarray(np.zeros(8))
    centred = x - x.mean(0)
    with warnings.catch_warnings(action="error"):
        for _ in range(12):
            w = ct.compute(step(centred, Y, w, 1e-3))
            lazy = step(centred, Y, lazy, 1e-3)
        np.testing.assert_allclose(lazy, w)


def test_results_that_read_one_operand_share_a_pass(tmp_path):
    a = RNG.standard_normal((40_000, 40))
    x, y = saved(tmp_path / "x.npy", a), saved(tmp_path / "y.npy", a[:, 0] * 2)
    with reads_of(tmp_path / "x.npy") as sizes:
        gram, moment, total = ct.compute(x.T @ x, x.T @ y, x.sum(0), memory="20MB")
    assert sum(sizes) == a.size
    np.testing.assert_allclose(gram, a.T @ a, atol=1e-8)
    np.testing.assert_allclose([moment, total], [2 * gram[0], a.sum(0)], atol=1e-8)


def test_on_a_cluster_large_operands_are_sent_once(client, monkeypatch, tmp_path):
    sent, scatter = [], client.scatter

    def counting(values, **keywords):
        sent.extend(np.prod(x.shape) for x in values)
        return scatter(values, **keywords)

    def values_sent(x, dense, memory):
        sent.clear()
        w = RNG.standard_normal(dense.shape[1])
        np.testing.assert_allclose(
            ct.compute(ct.matmul(x, w), memory=memory), dense @ w
        )
        return sum(sent)  # The tasks carry the vector.

    monkeypatch.setattr(client, "scatter", counting)
    a = RNG.standard_normal((20_000, 70))
    for memory in ("1GB", "60MB"):  # It goes to every worker, and then is spread.
        for _ in range(2):
            assert [values_sent(a, a, memory) for _ in range(2)] == [a.size, 0]
            a[5, 5] += 1
    sparse = ct.asarray(scipy.sparse.csr_array(X))
    assert [values_sent(sparse, X, None) for _ in range(2)] == [X.size, 0]

    with dask.config.set({"contractile.scratch": str(tmp_path)}):
        small, large = ct.persist(X * 2, ct.asarray(a) + 1, memory="40MB")
        assert [values_sent(small, 2 * X, None) for _ in range(2)] == [X.size, 0]
        assert values_sent(large, a + 1, "40MB") == 0
        assert len(list(tmp_path.iterdir())) == 1
    del a, sparse, small, large
    gc.collect()
    assert not list(tmp_path.iterdir())
    client.submit(int, pure=False).result()
    assert not [key for key in client.futures if "int" not in str(key)]
