"""``np.linalg`` of tall and wide matrices, beside LAPACK on the whole of them."""

import zlib
from unittest import mock

import dask
import numpy as np
import pytest
from budgeted import Usage, check_call
from forcing import all_compiled, forced, forced_plans, planning_with
from nodes import opaque
from test_resuming import failing_after

import contractile as ct
from contractile.api.numpy import by_numpy
from contractile.ir.linalg import running_qr, tsqr
from contractile.ir.linalg.running_qr import RunningQR

norm = np.linalg.norm
ROWS, COLUMNS = 1500, 12


@pytest.fixture
def small_blocks(monkeypatch):
    """Give a matrix of this file's size a tree of three levels, and many batches."""
    monkeypatch.setattr(tsqr, "_BLOCK_VALUES", 2**10)
    monkeypatch.setattr(running_qr, "_PIECE_VALUES", 2**8)
    monkeypatch.setattr(running_qr, "_BATCH_VALUES", 2**12)


def draw(rng, shape, dtype="f8"):
    values = rng.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    return values.astype(dtype)


def conditioned(rng, condition, dtype):
    left, right = (np.linalg.qr(draw(rng, (n, COLUMNS), dtype))[0] for n in (ROWS, 12))
    return left * np.geomspace(1, 1 / condition, COLUMNS) @ right


def sorted_dummies(rng, dtype):
    dummies = np.arange(ROWS)[:, None] * 8 // ROWS == np.arange(8)
    return np.column_stack([np.ones(ROWS), dummies, draw(rng, (ROWS, 3), dtype)])


def late_columns(rng, dtype):
    """Columns that are short for many rows, and then long."""
    a = conditioned(rng, 1e6, dtype)
    a[: ROWS // 2, ::2] *= 1e-9
    return a


KINDS = {
    **{f"1e{n}": lambda r, t, n=n: conditioned(r, 10**n, t) for n in (0, 1, 4, 8, 12)},
    "rising rows": lambda r, t: (
        conditioned(r, 1e3, t) * np.logspace(-12, 0, ROWS)[:, None]
    ),
    "a few heavy rows": lambda r, t: (
        draw(r, (ROWS, 12), t) * np.where(np.arange(ROWS) % 401 == 400, 1e9, 1)[:, None]
    ),
    "unequal columns": lambda r, t: conditioned(r, 1e2, t) * np.logspace(0, 9, COLUMNS),
    "late columns": late_columns,
    "repeated columns": lambda r, t: draw(r, (ROWS, 5), t)[:, np.arange(12) // 2 % 5],
    "zero columns": lambda r, t: conditioned(r, 1e4, t) * (np.arange(12) % 4 > 0),
    "sorted dummies": sorted_dummies,
}


def cases(*dtypes):
    return pytest.mark.parametrize(
        ("kind", "dtype"), [(x, dtypes[n % len(dtypes)]) for n, x in enumerate(KINDS)]
    )


def matrix(kind, dtype):
    rng = np.random.default_rng(zlib.crc32(kind.encode()))
    return KINDS[kind](rng, np.promote_types(dtype, "f8")).astype(dtype)


def assert_like_lapack(ours, theirs, dtype):
    """Errors are within ten times LAPACK's, or ten roundings where it is exact."""
    assert np.all(np.array(ours) <= 10 * np.maximum(theirs, np.finfo(dtype).eps))


def departure(q):
    return norm(q.conj().T @ q - np.eye(q.shape[1]), 2)


def widened(arrays):
    return [x.astype(np.promote_types(x.dtype, "f8")) for x in arrays]


@cases("f8", "f8", "c16", "f8", "f8", "f4", "f8")
def test_qr_and_svd_have_lapacks_residual_and_orthogonality(kind, dtype, small_blocks):
    def errors(factors):
        q, r, u, s, vh = widened(factors)
        residuals = [norm(x - a, 2) / norm(a, 2) for x in (q @ r, u * s @ vh)]
        return [*residuals, *map(departure, (q, u, vh))]

    def factors(x):
        return *np.linalg.qr(x), *np.linalg.svd(x, full_matrices=False)

    a = matrix(kind, dtype)
    ours, theirs = ct.compute(*factors(ct.asarray(a))), factors(a)
    assert [(x.shape, x.dtype) for x in ours] == [(x.shape, x.dtype) for x in theirs]
    assert_like_lapack(errors(ours), errors(theirs), dtype)


@cases("f8", "c16", "f8", "f8", "f8", "f8", "f8")
@pytest.mark.parametrize("plan", ["compiled", "random"])
def test_one_pass_gives_lapacks_values_and_fit(kind, dtype, plan, small_blocks):
    a, rng = matrix(kind, dtype), np.random.default_rng(1)
    b = a @ draw(rng, COLUMNS)  # An exact fit, so that the residual is all error.
    x, y = ct.asarray(a), ct.asarray(b)
    seed = zlib.crc32(kind.encode())
    with all_compiled() if plan == "compiled" else forced_plans(seed):
        solution, _, rank, _ = np.linalg.lstsq(x, y)
        lazies = np.linalg.qr(x, "r"), np.linalg.svdvals(x), solution, rank
        r, values, solution, rank = ct.compute(*lazies)
    theirs, _, their_rank, their_values = np.linalg.lstsq(a, b)
    assert rank == their_rank

    def errors(r, x):
        """The error of each product of two columns, by their lengths, and the fit's."""
        exact, r = a.astype(np.clongdouble), r.astype(np.clongdouble)
        lengths = norm(a, axis=0) + 1e-8 * np.median(norm(a, axis=0))
        gram = (r.conj().T @ r - exact.conj().T @ exact) / np.outer(lengths, lengths)
        return abs(gram).max(), norm(a @ x - b) / (norm(a, 2) * norm(x))

    assert_like_lapack(errors(r, solution), errors(np.linalg.qr(a, "r"), theirs), dtype)
    assert_like_lapack(abs(values - their_values) / values[0], 0, dtype)


@pytest.mark.parametrize("kind", ["1e0", "1e12", "repeated columns", "zero columns"])
def test_most_rows_are_not_reflected(kind, monkeypatch, small_blocks):
    reflected, reflect = [], RunningQR.reflect
    monkeypatch.setattr(
        RunningQR,
        "reflect",
        lambda self, rows: reflected.append(len(rows[0])) or reflect(self, rows),
    )
    with dask.config.set(num_workers=1):
        np.linalg.svdvals(ct.asarray(matrix(kind, "f8"))).compute()
    assert sum(reflected) < ROWS / 4


def test_a_stopped_factor_goes_on_from_its_checkpoint(tmp_path, small_blocks):
    a, target = matrix("1e8", "f8"), tmp_path / "values.npy"
    values = np.linalg.svdvals(ct.asarray(a))

    def in_one_task(sizes):
        panel = tuple(100 if n == ROWS else n for n in sizes)
        return sizes, panel, panel

    with planning_with(in_one_task):
        with failing_after(9), pytest.raises(ZeroDivisionError):
            ct.store(values, target)
        with mock.patch.object(
            RunningQR, "add", autospec=True, side_effect=RunningQR.add
        ) as add:
            ct.store(values, target, resume=True)
    assert 0 < sum(len(call.args[1][0]) for call in add.call_args_list) < ROWS / 2
    np.testing.assert_allclose(
        np.load(target), np.linalg.svdvals(a), rtol=0, atol=2e-15
    )


def test_many_light_rows_are_not_rounded_away_beside_heavy_ones():
    a = draw(np.random.default_rng(0), (40_000, 20))
    a[3000::9000] *= 1e8
    exact = a.astype(np.longdouble)
    squares = (exact**2).sum(0)

    def error(r):
        return abs((np.asarray(r, np.longdouble) ** 2).sum(0) / squares - 1).max()

    ours, theirs = (error(np.linalg.qr(x, "r")) for x in (ct.asarray(a), a))
    assert_like_lapack(ours, theirs, "f8")


@pytest.mark.parametrize("scale", [1e-250, 1e-120, 1e120, 1e250])
@pytest.mark.parametrize("kind", ["1e0", "1e8"])
def test_squares_may_be_out_of_range(kind, scale, small_blocks):
    a = matrix(kind, "f8")
    values = np.linalg.svdvals(ct.asarray(a * scale)).compute() / scale
    np.testing.assert_allclose(values, np.linalg.svdvals(a), rtol=0, atol=1e-14)


def test_q_fits_a_triangle_of_rows_that_were_rounded_otherwise():
    rng = np.random.default_rng(0)
    a = matrix("repeated columns", "c16")[:50]
    one, other = (a * (1 + 1e-16 * rng.standard_normal(a.shape)) for _ in range(2))
    r = np.linalg.qr(one, "r")
    assert norm(np.linalg.qr(other).Q @ r - a) > 0.1
    q = tsqr.q_product(other, r, np.eye(COLUMNS), False)
    assert norm(q @ r - a) < 1e-14 * norm(a) and departure(q) < 1e-14


# Longley, "An Appraisal of Least Squares Programs for the Electronic Computer from the
# Viewpoint of the User" (JASA 62, 1967), as in NIST's Statistical Reference Datasets,
# whose certified values follow. The first column is the response.
LONGLEY = np.array(
    [
        [60323, 83.0, 234289, 2356, 1590, 107608, 1947],
        [61122, 88.5, 259426, 2325, 1456, 108632, 1948],
        [60171, 88.2, 258054, 3682, 1616, 109773, 1949],
        [61187, 89.5, 284599, 3351, 1650, 110929, 1950],
        [63221, 96.2, 328975, 2099, 3099, 112075, 1951],
        [63639, 98.1, 346999, 1932, 3594, 113270, 1952],
        [64989, 99.0, 365385, 1870, 3547, 115094, 1953],
        [63761, 100.0, 363112, 3578, 3350, 116219, 1954],
        [66019, 101.2, 397469, 2904, 3048, 117388, 1955],
        [67857, 104.6, 419180, 2822, 2857, 118734, 1956],
        [68169, 108.4, 442769, 2936, 2798, 120445, 1957],
        [66513, 110.8, 444546, 4681, 2637, 121950, 1958],
        [68655, 112.6, 482704, 3813, 2552, 123366, 1959],
        [69564, 114.2, 502601, 3931, 2514, 125368, 1960],
        [69331, 115.7, 518173, 4806, 2572, 127852, 1961],
        [70551, 116.9, 554894, 4007, 2827, 130081, 1962],
    ]
)
CERTIFIED = [
    -3482258.63459582,
    15.0618722713733,
    -0.0358191792925910,
    -2.02022980381683,
    -1.03322686717359,
    -0.0511041056535807,
    1829.15146461355,
]
CERTIFIED_SQUARES = 836424.055505915


@pytest.mark.parametrize("repeats", [1, 1000, 20_000])
def test_longley_is_matched_as_closely_as_by_numpy(repeats):
    """Repeating the rows leaves the solution as it is, and makes the matrix tall."""
    table = np.tile(LONGLEY, (repeats, 1))
    a, b = np.column_stack([np.ones(len(table)), table[:, 1:]]), table[:, 0].copy()

    def error(a, b):
        x, squares, _, _ = np.linalg.lstsq(a, b, 1e-15)
        found = [*np.asarray(x), np.asarray(squares)[0] * len(LONGLEY) / len(b)]
        return abs(np.divide(found, [*CERTIFIED, CERTIFIED_SQUARES]) - 1).max()

    assert error(ct.asarray(a), b) <= error(a[:16], b[:16]) < 1e-10


CALLS = """
qr(a); qr(a, "r"); qr(a.T); qr(a.T, "r"); qr(a.T, "complete"); qr(stack); qr(stack, "r")
qr(a[:, :1]); qr(a[:, :1], "r"); svd(a, False); svd(a.T, False); svd(stack, False)
svd(a.T, compute_uv=False); svdvals(stack); svdvals(a[:, :1]); pinv(a); pinv(a.T, 0.9)
pinv(stack, rtol=np.array([0.0, 0.9])); cond(a); cond(stack, -2); cond(a * 0)
matrix_rank(a[:, [0, 1, 0]]); matrix_rank(stack.mT, 27.0); matrix_rank(a, rtol=0.97)
norm(a, 2); norm(a.T, "nuc"); norm(stack.T, -2, (1, 0), True); matrix_norm(stack, ord=2)
lstsq(a, b[:, 0]); lstsq(a, b); lstsq(a, b, 0.97); lstsq(a[:, [0, 1, 0]], b)
lstsq(a.T, b[:5]); lstsq(a[:20], b.T[[0] * 20]); lstsq(a, b[:, [0, 1] * 35], -1)
lstsq(a, b * [1, np.nan]); solve(a[:5], a.T); solve(stack[:, :5], a[0])
"""


@pytest.mark.parametrize("call", CALLS.strip().replace("\n", "; ").split("; "))
def test_a_call_gives_numpys_results_lazily(call, small_blocks, monkeypatch):
    monkeypatch.delattr(by_numpy, "call")
    rng = np.random.default_rng(seed := zlib.crc32(call.encode()))
    dtype = ["f8", "f4", "c16", "c8", "i4"][seed % 5]
    shapes = {"a": (1500, 5), "b": (1500, 2), "stack": (2, 700, 5)}
    arrays = {name: draw(rng, shape, dtype) for name, shape in shapes.items()}
    lazies = {name: ct.asarray(x) for name, x in arrays.items()}
    theirs, ours = (
        eval(f"np.linalg.{call}", {"np": np}, names) for names in (arrays, lazies)
    )
    if isinstance(theirs, tuple):
        assert type(ours) is type(theirs)
    else:
        theirs, ours = [theirs], [ours]
    assert all(isinstance(x, ct.Array) and not opaque(x) for x in ours)
    with forced_plans(seed) if seed % 3 == 0 else forced():
        found = ct.compute(*ours, 0)
    for x, y in zip(found, map(np.asarray, theirs), strict=False):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        tolerance = 1e-4 if dtype in ("f4", "c8") else 1e-10
        scale = abs(y[np.isfinite(y)]).max(initial=0)
        if call.startswith("svd(") and y.ndim > found[1].ndim:
            x, y = abs(x), abs(y)  # A singular vector's sign is arbitrary.
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * scale)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("svd(spoilt, False)[1]", "SVD did not converge"),
        ("svdvals(spoilt.T)", "SVD did not converge"),
        ("pinv(spoilt)", "SVD did not converge"),
        ("lstsq(spoilt, a[:, 0])[0]", "did not converge in Linear Least Squares"),
        ("lstsq(np.nan_to_num(spoilt, nan=np.inf), a)[0]", "did not converge"),
        ("solve(a.T @ a * 0, a[0])", "Singular matrix"),
        ("inv(a.T @ a * 0)", "Singular matrix"),
        ("cholesky(-a.T @ a)", "not positive definite"),
    ],
)
def test_the_job_raises_numpys_error(call, words, small_blocks):
    a = draw(np.random.default_rng(0), (ROWS, 4))
    spoilt = a.copy()
    spoilt[700, 2] = np.nan
    names = {"a": ct.asarray(a), "spoilt": ct.asarray(spoilt)}
    result = eval(f"np.linalg.{call}", {"np": np}, names)
    with forced(eager=False), pytest.raises(np.linalg.LinAlgError, match=words):
        result.compute()


def unread(shape):
    return ct.from_function(lambda _: pytest.fail("it was read"), shape, "f8")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("svd(square, False)", r"svd .*\(5000, 5000\).*budget of 50 MB.*truncated_svd"),
        ("qr(tall)", "qr .*truncated_svd"),
        ("matrix_rank(tall.T)", "matrix_rank .*truncated_svd"),
        ("lstsq(tall, tall[:, 0])", "lstsq .*lsqr"),
        ("solve(square, square[0])", "solve .*cg"),
        ("eigh(square)", "eigh .*eigsh"),
        ("svd(tall[:, :5].T)", "svd .*full_matrices=False"),
        ("qr(tall[:, :5], 'complete')", 'qr .*mode="reduced"'),
    ],
)
def test_a_matrix_that_is_large_both_ways_is_refused_at_its_line(call, words):
    names = {"square": unread((5000, 5000)), "tall": unread((10**6, 4000))}
    with (
        dask.config.set({"contractile.memory": "50MB"}),
        pytest.raises(ValueError, match=f"np.linalg.{words}"),
    ):
        eval(f"np.linalg.{call}", {"np": np}, names)


@pytest.mark.parametrize("rows", [2000, 10**6])
def test_a_job_with_a_smaller_budget_refuses_it_too(rows):
    values = np.linalg.svdvals(unread((rows, 2000)))
    with pytest.raises(ValueError, match=r"length .*2,000.*truncated_svd.*memory="):
        values.compute(memory="30MB")


@pytest.fixture(scope="module")
def tall_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("linalg") / "tall.npy"
    np.save(path, np.random.default_rng(0).random((500_000, 8)))
    return path


def test_least_squares_takes_one_pass_inside_the_budget(tall_file, tmp_path):
    np.save(tmp_path / "y.npy", np.exp(np.load(tall_file)[:, 0]))
    paths = tall_file, tmp_path / "y.npy"
    check_call(lambda x, y: np.linalg.lstsq(x, y)[0], *paths, passes=1)


def test_a_small_solve_stands_between_two_passes(tall_file):
    def leverage(x):
        return (np.linalg.solve(np.linalg.cholesky(x.T @ x), x.T) ** 2).sum(0).max()

    check_call(leverage, tall_file, passes=2)


def test_a_large_factor_is_stored_inside_the_budget(tall_file, tmp_path):
    usage, target = Usage(), tmp_path / "q.npy"
    with usage.measuring():
        ct.store(np.linalg.qr(ct.open(tall_file)).Q, target)
    assert usage.peak <= usage.budget
    wanted = np.linalg.qr(np.load(tall_file)).Q
    assert abs(np.load(target) - wanted).max() < 1e-14


@pytest.mark.parametrize(
    "call", ["lstsq(x, x[:, 0] ** 2)[0]", "svd(x, False).U.max(0)"]
)
def test_memory_does_not_grow_with_the_rows(call):
    for rows in 10**7, 10**8, 10**9:
        result = eval(f"np.linalg.{call}", {"np": np, "x": unread((rows, 50))})
        assert ct.explain(result, memory="40MB").peak_memory <= 40e6


@pytest.mark.parametrize("rank", [0, 2])
def test_columns_of_zeros_add_no_rank_beside_far_larger_targets(rank):
    rng = np.random.default_rng(0)
    a, b = np.zeros((40_000, 3)), 1e40 * rng.random((40_000, 4))
    a[:, :rank] = rng.random((40_000, rank))
    x, residuals, found, values = map(np.asarray, np.linalg.lstsq(ct.asarray(a), b))
    assert (found, residuals.size) == (rank, 0) and not values[rank:].any()
    np.testing.assert_allclose(x, np.linalg.lstsq(a, b)[0], atol=1e28)


@pytest.mark.parametrize("size", [1e-6, 1, 1e3, 1e9])
def test_a_column_may_be_zero_in_all_the_first_rows(size):
    half = 8 * running_qr.piece_rows(6)
    a = np.random.default_rng(0).standard_normal((2 * half, 6))
    a[:half, 1], a[half:, 1] = 0, size
    state = RunningQR(np.zeros(1, int), np.zeros((6, 6)), np.zeros((6, 6)))
    for rows in a[:half], a[half:]:
        state.add([rows], True, running_qr.gram_of)
    lengths = np.linalg.norm(a, axis=0)
    found, expected = (np.linalg.svdvals(x / lengths) for x in (state.factor(), a))
    np.testing.assert_allclose(found, expected, rtol=1e-12)
