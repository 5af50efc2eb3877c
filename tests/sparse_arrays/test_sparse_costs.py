"""Sparse programs cost what their entries cost, and absent entries never meet NaN."""

import tempfile

import dask
import numpy as np
import pytest
import scipy.sparse
from budgeted import Usage
from forcing import all_compiled, forced, stages_of
from sparse_cases import random_dense, untidy, write_group

import contractile as ct

N = 100_000
RNG = np.random.default_rng(0)
V, LABELS, PICKED = RNG.random(N), RNG.integers(0, 3, N), RNG.integers(0, N, 500)


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """80 GB if it were dense. Two rows hold most of the entries, out of order."""
    rng = np.random.default_rng(1)
    rows = np.sort(np.append(rng.integers(0, N, 30_000), np.repeat([5, 7000], 70_000)))
    arrays = rng.random(len(rows)), rng.integers(0, N, len(rows))
    matrix = scipy.sparse.csr_array(
        (*arrays, np.searchsorted(rows, range(N + 1))), (N, N)
    )
    path = write_group(tmp_path_factory.mktemp("sparse") / "a.h5", matrix)
    matrix.sum_duplicates()
    return ct.open(path), matrix


def deviations(a):
    return np.sqrt((a * a).mean(0) - a.mean(0) ** 2)


PROGRAMS = {
    "products": (lambda x: x.T @ (x @ V),) * 2,
    "slices": (lambda x: x[5:90_000:2, ::-3].sum(0),) * 2,
    "gathers": (lambda x: x[PICKED][:, PICKED[::-1]].sum(1) + x[:, PICKED].sum(0),) * 2,
    "lazy gather": (lambda x: x[ct.asarray(PICKED)] @ V, lambda a: a[PICKED] @ V),
    "scaling": (lambda x: np.log1p(x * V).sum(1), lambda a: (a * V).log1p().sum(1)),
    "extremes": (lambda x: x.argmax(1), lambda a: a.argmax(1)),
    "zeros": (lambda x: (x == 0).sum(0), lambda a: N - a.count_nonzero(0)),
    "groups": (
        lambda x: ct.group_reduce(x, LABELS, "mean", size=3)[1],
        lambda a: a[LABELS == 1].mean(0),
    ),
    "Gram matrix": (
        lambda x: x[:, :300].T @ x[:, :300],
        lambda a: (a[:, :300].T @ a[:, :300]).toarray(),
    ),
    "standardising": (
        lambda x: (x - x.mean(0)) / (x.std(0) + 1) @ V,
        lambda a: a @ (w := V / (deviations(a) + 1)) - a.mean(0) @ w,
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_crowded_matrix_is_never_dense_and_keeps_the_budget(name, crowded):
    (ours, theirs), (x, matrix) = PROGRAMS[name], crowded
    usage, result = Usage(40 * 10**6), ours(x)
    assert ct.explain(result, memory=usage.budget).flops < 50 * (matrix.nnz + N)
    with usage.measuring():
        found = ct.compute(result)
    assert usage.peak <= usage.plans[0].peak_memory + found.nbytes
    np.testing.assert_allclose(found, theirs(matrix), 1e-9, 1e-9)


@pytest.fixture(scope="module")
def counts(tmp_path_factory):
    dense = abs(random_dense(np.random.default_rng(0), (6000, 300), "f4", 0.2))
    matrix = scipy.sparse.csr_array(dense)
    path = write_group(tmp_path_factory.mktemp("sparse") / "a.h5", matrix)
    nbytes = matrix.data.nbytes + matrix.indices.nbytes + matrix.indptr.nbytes
    return ct.open(path), dense, nbytes


def test_a_centred_product_and_its_transpose_share_a_pass(counts):
    x, dense, nbytes = counts
    scale, block = np.float32(RNG.random((6000, 1))), np.float32(RNG.random((300, 20)))
    z, expected = (np.log1p(a * scale) - dense.mean(0) for a in (x, dense))
    usage = Usage()
    with usage.measuring():
        found = ct.compute(z.T @ (z @ block), memory="60MB")
    np.testing.assert_allclose(found, expected.T @ (expected @ block), 1e-3, 1)
    assert usage.bytes_read == pytest.approx(nbytes, 0.02)
    assert usage.plans[0].bytes_read == pytest.approx(nbytes, 0.02)


def test_the_plan_counts_the_entries_and_names_the_kernel(counts):
    x, dense, nbytes = counts
    product = x @ np.ones((300, 7), "f4")
    plan = ct.explain(product)
    assert (plan.flops, plan.bytes_read) == (2 * 7 * np.count_nonzero(dense), nbytes)
    with all_compiled():
        assert "sparse matrix product (compiled)" in str(ct.explain(product))
        with dask.config.set({"contractile.compiled": False}):
            assert "sparse matrix product (SciPy)" in str(ct.explain(product))


def test_any_other_program_is_dense_a_part_at_a_time(counts):
    x, dense, _ = counts
    usage = Usage(24 * 10**6)
    with usage.measuring():
        found = ct.compute(np.exp(np.tile(x, (4, 1))).max(1))
    usage.check()
    np.testing.assert_allclose(found, np.tile(np.exp(dense).max(1), 4), 1e-6)


@pytest.mark.parametrize("form", ["csr", "csc"])
def test_an_absent_entry_never_meets_nan(form):
    rng, nan = np.random.default_rng(0), np.nan
    dense = np.array([[1.0, 0, 3], [0, 0, 0], [0, 2, 2]])
    x = ct.asarray(scipy.sparse.coo_array(dense).asformat(form))
    shares = x / x.sum(1, keepdims=True)
    expected = np.array([[0.25, 0, 0.75], [0, 0, 0], [0, 0.5, 0.5]])
    spoilt, kept = x * np.array([1, nan, 1]), np.where(dense == 0, 0, nan)
    for found, wanted in [
        (shares, expected),
        (shares[1], expected[1]),
        (np.cos(shares).reshape(-1), np.cos(expected).reshape(-1)),
        ((shares - shares.mean(0)) @ dense, (expected - expected.mean(0)) @ dense),
        (x @ np.array([1, nan, 1]), [4, 0, nan]),
        (x * np.full((3, 3), nan), kept),
        (x * nan, kept),
        (spoilt.T @ spoilt, [[1, 0, 3], [0, nan, nan], [3, nan, 13]]),
        (np.nanmean(spoilt, 0), [1 / 3, 0, 5 / 3]),
        (np.nanvar(spoilt, 1), [14 / 9, 0, 1]),
        (np.nanmax(spoilt, 1), [3, 0, 2]),
        (spoilt.max(0), [1, nan, 3]),
        (spoilt.argmin(1), [1, 0, 1]),
        (ct.asarray(untidy(rng, dense, form)) ** 2, dense**2),
    ]:
        np.testing.assert_allclose(ct.compute(found), wanted, 1e-14, 1e-15)


def test_squares_of_a_centred_column_lose_no_digits_to_its_mean():
    dense = random_dense(np.random.default_rng(0), (500, 4), "f4")
    dense[:, 0] = 2000 + RNG.integers(0, 2, 500)
    x, expected = ct.asarray(scipy.sparse.csr_array(dense)), np.cov(dense.T) * 499
    z = x - x.mean(0)
    gram, squares, variances = ct.compute(z.T @ z, (z**2).sum(0), x.var(0))
    assert all(
        x.layout.home != "stored" for y in stages_of(z.T @ z) for x in y.stage_ir.inputs
    )
    np.testing.assert_allclose(gram, expected, 1e-4, 1e-2)
    np.testing.assert_allclose(
        [squares, 500 * variances], [expected.diagonal()] * 2, 1e-5
    )


@pytest.mark.parametrize("planning", [all_compiled, forced])
@pytest.mark.parametrize("form", ["csr", "csc"])
def test_long_sums_in_single_precision_do_not_drift(form, planning):
    rows = np.zeros((4, 300_000), "f4")
    rows[1] = rows[3, :2048] = 285.01
    x = ct.asarray(scipy.sparse.csr_array(rows).asformat(form))
    with planning():
        found = ct.compute(x @ np.ones(300_000, "f4"), x.sum(1))
    np.testing.assert_allclose(found, [rows.sum(1, "f8")] * 2, 3e-5)


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "f4"])
def test_zeros_are_counted_by_group_in_any_dtype(dtype, counts):
    x, dense, labels = counts[0][:50], counts[1][:50], LABELS[:50]
    found = ct.compute(ct.group_reduce((x == 0).astype(dtype), labels, size=3))
    np.testing.assert_array_equal(
        found, [(dense[labels == n] == 0).sum(0) for n in range(3)]
    )


def test_reductions_of_a_single_entry(counts):
    x, dense = counts[0][:1, :1], counts[1][:1, :1]
    for name in ("sum", "max", "var", "argmin"):
        assert ct.compute(getattr(x, name)()) == getattr(dense, name)()


def test_a_lazy_index_out_of_range(counts):
    with pytest.raises(IndexError, match="index 300 is out of bounds for axis 1"):
        ct.compute(counts[0][:, ct.asarray([1, 300]) + 0].sum())


@pytest.mark.parametrize("dtype", ["f4", "f8", "i1", "?"])
@pytest.mark.parametrize(
    "program",
    [
        lambda x, y, v: x @ y @ v[:, 0],
        lambda x, y, v: x @ y @ v.astype(x.dtype),
        lambda x, y, v: v.T.astype(x.dtype) @ (y.T @ y),
        lambda x, y, v: np.einsum("ij,ik->kj", (x @ y).T.copy(), v),
    ],
)
def test_a_chain_of_two_sparse_factors_gives_numpys_values(program, dtype):
    rng = np.random.default_rng(0)
    x, y = (
        (rng.integers(1, 99, shape) * (rng.random(shape) < 0.05)).astype(dtype)
        for shape in [(40, 30), (30, 50)]
    )
    v = rng.random((50, 3)) * 9
    found = program(*(ct.asarray(scipy.sparse.csr_array(a)) for a in (x, y)), v)
    np.testing.assert_allclose(found.compute(), program(x, y, v), 1e-5, strict=True)


@pytest.mark.parametrize(
    "program",
    [
        lambda x, v: x.T @ x @ v,
        lambda x, v: x @ x @ v.astype("f4"),
        lambda x, v: np.nan_to_num((x - x.mean(0)) / x.std(0)) @ v,
    ],
)
def test_a_usual_spelling_costs_what_the_entries_cost(program):
    x = scipy.sparse.random_array((9000, 9000), density=1e-3, dtype="f4", rng=0)
    plan = ct.explain(program(ct.asarray(x.tocsr()), np.ones(9000)))
    assert plan.flops < 50 * x.nnz


@pytest.mark.parametrize("function", [np.nan_to_num, lambda z: np.clip(z, -2, 2)])
def test_columns_without_variance_are_scaled_as_by_numpy(function):
    x = scipy.sparse.random_array((64, 5), density=0.3, rng=0).toarray()
    x[:, 1], x[:, 3] = 0, 2
    weights = np.arange(64.0)

    def program(a, mean):
        return weights @ function((a - mean) / x.std(0))

    means = [x.mean(0)] + [x.mean(0) + 1] * (function is not np.nan_to_num)
    for mean in means:
        with np.errstate(all="ignore"):
            found = program(ct.asarray(scipy.sparse.csr_array(x)), mean).compute()
            np.testing.assert_allclose(found, program(x, mean), atol=1e-9)


def test_unordered_entries_are_sorted_in_the_scratch_folder(tmp_path, monkeypatch):
    x = scipy.sparse.random_array((500, 500), density=0.2, rng=0, format="coo")
    scipy.sparse.save_npz(tmp_path / "x.npz", x)
    folders, make = set(), tempfile.TemporaryFile

    def noted(**options):
        folders.add(options["dir"])
        return make(**options)

    monkeypatch.setattr(tempfile, "TemporaryFile", noted)
    with dask.config.set({"contractile.scratch": str(tmp_path / "scratch")}):
        sums = ct.open(tmp_path / "x.npz").sum(0).compute()
    np.testing.assert_allclose(sums, x.sum(0))
    assert folders == {str(tmp_path / "scratch")}
