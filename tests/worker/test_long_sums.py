"""The error of a single-precision sum does not grow with its length, on any kernel."""

import dask
import numpy as np
import pytest
import scipy.sparse
from forcing import planning_with

import contractile as ct

COUNT = 10**8
# One short stretch of values, repeated without taking memory for it.
VALUES = 280 + 10 * np.random.default_rng(0).random(10**6, "f4")
ONE = np.float32(1)


def repeated(*inner):
    block = VALUES[: len(VALUES) // int(np.prod(inner)) * int(np.prod(inner))]
    return np.broadcast_to(
        block.reshape(-1, *inner), (100, *block.reshape(-1, *inner).shape)
    )


def ones(*shape):
    return np.ones(shape, "f4")


def by_rows(x):
    return x.mean((0, 1), dtype="f8")


SUMS = {
    "sum": lambda: (ct.asarray(x := repeated()).mean(), x[:1].mean(dtype="f8")),
    "slow axis": lambda: (
        ct.einsum("bnk->k", x := repeated(4)) / (COUNT // 4),
        by_rows(x[:1]),
    ),
    "dot": lambda: (
        ct.einsum("bn,n->", x := repeated(), ones(10**6)) / COUNT,
        x[0].mean(dtype="f8"),
    ),
    "vector times matrix": lambda: (
        ct.einsum(
            "bn,bnk->k",
            np.broadcast_to(ones(250_000), (100, 250_000)),
            x := repeated(4),
        )
        / (COUNT // 4),
        by_rows(x[:1]),
    ),
    "matrices": lambda: (
        ct.einsum(
            "bnj,bnk->jk",
            np.broadcast_to(ones(250_000, 2), (100, 250_000, 2)),
            x := repeated(4),
        )
        / (COUNT // 4),
        np.tile(by_rows(x[:1]), (2, 1)),
    ),
    "complex": lambda: (
        ct.asarray(x := repeated()).astype("c8").mean(),
        x[0].mean(dtype="f8"),
    ),
}


@pytest.mark.parametrize("compiled", [False, True], ids=["numpy", "compiled"])
@pytest.mark.parametrize("name", SUMS)
def test_the_mean_of_a_hundred_million_values(name, compiled):
    result, expected = SUMS[name]()
    with dask.config.set({"contractile.compiled": compiled}):
        found = ct.compute(result)
    assert found.dtype in ("f4", "c8")
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize("subscripts", ["n,n->", "nk,n->k", "kn,n->k", "nj,nk->jk"])
@pytest.mark.parametrize("slice_length", [10**7, 10**4], ids=["one slice", "many"])
def test_equal_terms_whose_errors_all_point_one_way(subscripts, slice_length):
    size, value = {"n": 4 * 10**6, "j": 2, "k": 3}, np.float32(285.01)
    a, b = (
        tuple(size[x] for x in term) for term in subscripts.split("->")[0].split(",")
    )
    with planning_with(
        lambda sizes: (sizes, sizes, [min(n, slice_length) for n in sizes])
    ):
        found = ct.compute(ct.einsum(subscripts, np.full(a, value), ones(*b)))
    np.testing.assert_allclose(found / size["n"], value, rtol=1e-5)


def test_a_sum_that_is_broadcast_back_within_its_stage():
    x = ct.asarray(np.full((2, 4 * 10**6), np.float32(285.01)))
    with planning_with(lambda sizes: (sizes, sizes, [*sizes[:-1], 1000])):
        found = ct.compute((x[:, :3] * x.mean(1, keepdims=True)).max(1) / x[:, 0])
    np.testing.assert_allclose(found, 285.01, rtol=1e-5)


def test_a_sparse_row():
    count = 4 * 10**6
    weights = scipy.sparse.csr_array(ones(1, count))
    found = ct.compute(ct.matmul(weights, np.full(count, np.float32(285.01))))
    np.testing.assert_allclose(found / count, 285.01, rtol=1e-5)


def test_from_a_file_with_its_variance(tmp_path):
    y = (285 + 0.01 * np.random.default_rng(0).standard_normal((10**7, 3))).astype("f4")
    np.save(tmp_path / "y.npy", y)
    x = ct.open(tmp_path / "y.npy")
    mean, variance = ct.compute(ct.einsum("nk->k", x) / len(y), x.var(0), memory="50MB")
    np.testing.assert_allclose(mean, y.mean(0, dtype="f8"), rtol=1e-6)
    np.testing.assert_allclose(variance, y.var(0, dtype="f8"), rtol=1e-4)


def test_half_precision_is_added_in_more():
    x = np.broadcast_to(np.float16(0.001), (10**7,))
    np.testing.assert_allclose(
        ct.compute(ct.einsum("n->", x)), 10**7 * float(x[0]), rtol=1e-3
    )
