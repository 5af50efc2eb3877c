"""Products with eye, diagonals and one-hot arrays."""

import numpy as np
import pytest

import contractile as ct
from contractile.dask_interop import as_lazy
from contractile.ir import Contract, in_order, interpreter
from contractile.ir.passes.pipeline import rewrite

N = 70
RNG = np.random.default_rng(0)
LABELS = RNG.integers(-2, N + 2, N)


def eye(x, *sizes, **more):
    return np.eye(*sizes or [N], **{"dtype": x.dtype, **more}, like=x)


def hot(x, labels=LABELS, first=0):
    labels = ct.asarray(labels) if isinstance(x, ct.Array) else labels
    return labels[..., None] == np.arange(first, first + N)


PRODUCTS = {
    "eye": lambda x, d: eye(x) @ x,
    "from the right": lambda x, d: x.T @ (eye(x, k=2) * 3),
    "a vector": lambda x, d: eye(x, 90, N, k=-5) @ x[:, 0],
    "three bands": lambda x, d: (eye(x, k=1) + eye(x, k=-1) - 2 * eye(x)) @ x,
    "sliced and turned": lambda x, d: eye(x, 80)[4:74, 3:].T @ x,
    "diag": lambda x, d: np.where(eye(x, dtype=bool), d, 0) @ x,
    "scaled columns": lambda x, d: (eye(x) * d + eye(x, k=1)) @ x,
    "scaled rows": lambda x, d: (d[:, None] * eye(x, k=-1)) @ x,
    "a lazy scalar": lambda x, d: (d[3] * eye(x)) @ x,
    "one-hot rows": lambda x, d: hot(x) @ x,
    "one-hot from 1": lambda x, d: x.T @ hot(x, first=1).astype(x.dtype).T,
    "one-hot stacks": lambda x, d: np.tensordot(hot(x, LABELS.reshape(7, 10)), x, 1),
    "one-hot sums": lambda x, d: hot(x).T @ x,
    "sums of stacks": lambda x, d: np.einsum(
        "abk,abc->ck", hot(x, LABELS.reshape(7, 10)), x.reshape(7, 10, 3)
    ),
    "rows of eye": lambda x, d: eye(x)[hot(x).argmax(1) - 3].T @ x,
}


def rewritten(x):
    return rewrite([as_lazy(x, "x").node])


def products_in(x):
    return sum(isinstance(node, Contract) for node in in_order(rewritten(x)))


@pytest.mark.parametrize("name", PRODUCTS)
def test_no_product_is_left_and_the_values_are_numpys(name):
    program = PRODUCTS[name]
    for dtype in ("i2", "f4", "c16"):
        x, d = (RNG.integers(-5, 6, n).astype(dtype) for n in [(N, 3), N])
        found = program(ct.asarray(x), ct.asarray(d))
        assert not products_in(found)
        values = interpreter.evaluate(*rewritten(found))
        np.testing.assert_array_equal(values, program(x, d), strict=True)
    np.testing.assert_array_equal(found.compute(), program(x, d), strict=True)


@pytest.mark.parametrize("name", PRODUCTS)
def test_nan_and_infinities_spread_as_in_numpy(name):
    for row, value, in_d in np.ndindex(3, 2, 2):
        x, d = RNG.integers(1, 6, (N, 3)) / 1, RNG.integers(1, 6, N) / 1
        (d if in_d else x[:, 0])[[0, 3, N - 1][row]] = [np.inf, np.nan][value]
        roots = rewritten(PRODUCTS[name](ct.asarray(x), ct.asarray(d)))
        with np.errstate(all="ignore"):
            found = interpreter.evaluate(*roots)
            np.testing.assert_array_equal(found, PRODUCTS[name](x, d))


def test_the_work_is_that_of_the_nonzeros():
    x = ct.asarray(np.ones(10**6))
    assert ct.explain(eye(x, 10**6) @ x).flops < 20 * 10**6
    assert (2 * eye(x, 10**6, k=1) @ x).sum().compute() == 2 * (10**6 - 1)


def test_a_shift_of_a_kernel_is_multiplied_by_itself():
    points, v = RNG.standard_normal((500, 2)), RNG.standard_normal(500)

    def kernel(x):
        return np.exp(-((x[:, None] - x) ** 2).sum(-1))

    x = ct.asarray(points)
    found = (kernel(x) + 20 * eye(x, 500)) @ v
    assert ct.explain(found).flops < 1.01 * ct.explain(kernel(x) @ v).flops
    np.testing.assert_allclose(found, (kernel(points) + 20 * np.eye(500)) @ v)


@pytest.mark.parametrize("program", [lambda k, e: k - e, lambda k, e: k + -1 * e])
def test_a_band_that_may_cancel_stays_in_its_sum(program):
    logs = np.where(np.eye(N), 0, -50.0)
    x = ct.asarray(logs)
    found = program(np.exp(x), eye(x)) @ np.ones(N)
    np.testing.assert_allclose(found, (N - 1) * np.exp(-50))


@pytest.mark.parametrize(
    "matrix",
    [
        lambda x: eye(x) + 1,
        lambda x: np.exp(eye(x)),
        lambda x: eye(x) * np.inf,
        lambda x: eye(x) / x[:, 0],
        lambda x: np.fmax(eye(x) * x[:, 1], 0),
        lambda x: hot(x) * 2 + eye(x),
        lambda x: x[:, :1] == np.arange(N),
    ],
)
def test_other_matrices_are_not_taken_for_these(matrix):
    x = RNG.integers(0, 9, (N, 3)) / 2
    x[5, 1] = np.inf
    with np.errstate(all="ignore"):
        expected = matrix(x) @ x[:, 2]
    np.testing.assert_allclose(matrix(ct.asarray(x)) @ x[:, 2], expected)


def test_rows_of_eye_still_check_their_indices():
    x = ct.asarray(np.ones((N, 2)))
    with pytest.raises(IndexError, match="out of bounds"):
        (eye(x)[ct.asarray(LABELS * 0 + N)] @ x).compute()
