"""SciPy's solvers on lazy matrices."""

import gc
import weakref

import dask
import numpy as np
import pytest
from budgeted import Usage
from scipy.sparse.linalg import cg, eigsh, gmres, lsqr, svds

import contractile as ct
from contractile.driver import invariants, tiled_plans
from contractile.partition.planner import forget_plans

RNG = np.random.default_rng(0)
X = RNG.standard_normal((60, 12))
B = RNG.standard_normal(60)


@pytest.fixture
def plans(monkeypatch, in_tasks):
    """The machines for which the planner has been run."""
    forget_plans()
    made, plan = [], tiled_plans.plan_for_budget
    monkeypatch.setattr(
        tiled_plans, "plan_for_budget", lambda *x: made.append(x[1]) or plan(*x)
    )
    return made


@pytest.mark.parametrize("solve", [cg, gmres])
def test_square_systems_are_solved_with_one_plan(solve, plans):
    dense = np.exp(X @ X.T / 50) + 9 * np.eye(60)
    found, failed = solve(np.log(ct.asarray(np.exp(dense))), B, rtol=1e-10)
    assert (failed, len(plans)) == (0, 1)
    np.testing.assert_allclose(found, np.linalg.solve(dense, B), atol=1e-9)


def test_least_squares_eigenvalues_and_singular_values():
    x, centred = ct.asarray(X), X - X.mean(0)
    found = lsqr(x - x.mean(0), B, atol=1e-12, btol=1e-12)[0]
    np.testing.assert_allclose(found, np.linalg.lstsq(centred, B)[0], atol=1e-9)
    values = np.linalg.svdvals(centred)[2::-1]
    np.testing.assert_allclose(svds(x - x.mean(0), 3, rng=0)[1], values)
    np.testing.assert_allclose(eigsh(x @ x.T, 3)[0], np.linalg.svdvals(X)[2::-1] ** 2)


@pytest.mark.parametrize("dtype", ["i4", "f4", "c16"])
def test_products_have_numpys_values_shapes_and_dtypes(dtype):
    a = RNG.integers(-5, 5, (4, 3)) * (1 + 2j if dtype == "c16" else 1)
    x = ct.asarray(a := a.astype(dtype))
    for name, matrix in [("mat", a), ("rmat", a.conj().T)]:
        m = np.arange(2 * matrix.shape[1]).reshape(-1, 2) * (1 - 1j)
        for kind, v in [("vec", m[:, 0].real), ("vec", m[:, :1]), ("mat", m)]:
            found = getattr(x, name + kind)(v)
            np.testing.assert_array_equal(found, matrix @ v, strict=True)


def test_wrong_shapes_are_named():
    x = ct.asarray(X)
    with pytest.raises(ValueError, match=r"matvec: .* shape \(12,\), not \(60,\)"):
        x.matvec(B)
    with pytest.raises(ValueError, match=r"rmatmat: .* \(60, k\), not \(60,\)"):
        x.rmatmat(B)
    with pytest.raises(ValueError, match="needs a matrix"):
        x[0].matvec(B)


@pytest.mark.parametrize("home", ["file", "memory"])
def test_means_are_computed_once_and_again_after_a_change(home, tmp_path, plans):
    a, v = RNG.standard_normal((8000, 50)), np.ones(50)
    np.save(path := tmp_path / "a.npy", a)
    x = ct.open(path) if home == "file" else ct.asarray(a)
    z = (x - x.mean(0)) / x.std(0)
    runs = []
    with (
        dask.config.set({"contractile.memory": "20MB"}),
        dask.callbacks.Callback(start=lambda graph: runs.append(len(graph))),
    ):
        for _ in range(2):
            for _ in range(3):
                expected = (a - a.mean(0)) / a.std(0) @ v
                np.testing.assert_allclose(z.matvec(v), expected, atol=1e-12)
            a[0] += 100
            np.save(path, a)
    # One job for the statistics, and a smaller one for each product.
    assert runs == 2 * [runs[0], *3 * [runs[1]]]
    assert len(plans) == 2


def test_a_matrix_that_was_multiplied_is_freed():
    a = X.copy()
    alive, x = weakref.ref(a), ct.asarray(a)
    for matrix in (x, x - x.mean(0), x.T @ x):
        matrix.matvec(X[0])
    del a, x, matrix
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("dtype", ["f8", "c16", "i1"])
@pytest.mark.parametrize(
    "call",
    [
        "x @ y.T / 7",
        "-(2 * (x @ y.conj().T)).T - y @ x.T",
        "x @ y.T * x.mean() + 3 * np.eye(60)",
        "np.cov(x)",
        "np.einsum('ik,k,jk->ji', x, y[0], y)",
        "np.einsum('ik,jk->ij', x[:1], y)",
        "x @ y.T + 1",
        "x @ y.T * y[:, :1]",
        "1 / (x @ y.T + 0.5)",
        "(x @ y.T) * (x @ y.T)",
        "(x @ y.T)[::-1]",
    ],
)
def test_a_matrix_of_products_acts_as_its_values_do(call, dtype, monkeypatch):
    values = RNG.integers(1, 99, (2, 60, 12)) * (1 + 2j if dtype == "c16" else 1)
    values = dict(zip("xy", values.astype(dtype), strict=True))
    dense = eval(call, {"np": np, **values})
    lazy = eval(call, {"np": np} | {k: ct.asarray(x) for k, x in values.items()})
    monkeypatch.setattr(invariants, "_MOST_BYTES", 0)  # A small matrix would be kept.
    for found, expected in [
        (lazy.matvec(B), dense @ B),
        (lazy.rmatmat(X[: len(dense)]), dense.conj().T @ X[: len(dense)]),
    ]:
        np.testing.assert_allclose(found, expected, 1e-9, 1e-6, strict=True)


def test_a_solver_never_forms_a_relationship_matrix():
    a, v = RNG.standard_normal((3000, 20)), RNG.standard_normal(3000)
    z = ct.asarray(a) - ct.asarray(a).mean(0)
    kinship, centred = z @ z.T / 20 + 2 * ct.array_api.eye(3000), a - a.mean(0)
    with (usage := Usage()).measuring():
        found = kinship.matvec(v), kinship.rmatvec(v)
    np.testing.assert_allclose(found, [centred @ (centred.T @ v) / 20 + 2 * v] * 2)
    assert sum(plan.flops for plan in usage.plans) < 50 * a.size


@pytest.mark.parametrize(("dtype", "scale"), [("f2", 10), ("f4", 1e18)])
def test_no_regrouping_overflows_where_the_matrix_does_not(dtype, scale, monkeypatch):
    monkeypatch.setattr(invariants, "_MOST_BYTES", 0)
    a, v = np.full((500, 4), scale, dtype), np.ones(500, dtype)
    z = ct.asarray(a)
    found = (z @ z.T / 500).matvec(v)
    np.testing.assert_allclose(found, 4 * scale**2, rtol=1e-2)
