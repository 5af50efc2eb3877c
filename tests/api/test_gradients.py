"""Gradients, held to finite differences of the same function on NumPy's arrays."""

from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import scipy.special
import xarray as xr
from allocations import reads_of, saved
from forcing import forced_plans
from numpy.lib.stride_tricks import sliding_window_view
from programs import by_groups, random_program, top

import contractile as ct
from contractile.api.gradients.maps import DERIVATIVES
from contractile.driver.executable import Executable
from contractile.ir import Reduce, in_order
from contractile.ir.reducers import ArgMax

STEP = 1e-6


def computed(*arrays):
    return ct.compute(*arrays) if len(arrays) > 1 else (ct.compute(*arrays),)


def scalar(f):
    """Weigh all of a function's results unequally, and sum them."""

    def loss(*xs):
        results = f(*xs)
        results = results if isinstance(results, tuple | list) else [results]
        weights = [np.cos(np.arange(y.size) + 0.5).reshape(y.shape) for y in results]
        return sum((y * w).sum() for y, w in zip(results, weights, strict=True))

    return loss


def slope(f, xs, directions):
    def at(step):
        return f(*(x + step * d for x, d in zip(xs, directions, strict=True)))

    with np.errstate(all="ignore"):
        return (np.asarray(at(STEP)) - np.asarray(at(-STEP))) / (2 * STEP)


def check(f, *xs, second=True):
    """Hold the gradient, and the Hessian times a vector, to central differences."""
    loss, every = scalar(f), tuple(range(len(xs)))
    rng = np.random.default_rng(0)
    directions = [rng.standard_normal(np.shape(x)) for x in xs]

    def along(*xs):
        gradients = ct.grad(loss, every)(*xs)
        assert [g.shape for g in gradients] == [np.shape(x) for x in xs]
        return sum((g * d).sum() for g, d in zip(gradients, directions, strict=True))

    close = {"rel": 1e-5, "abs": 1e-6 * (1 + abs(float(loss(*xs))))}
    assert float(along(*xs)) == pytest.approx(slope(loss, xs, directions), **close)
    if second:
        others = [rng.standard_normal(np.shape(x)) for x in xs]
        rows = computed(*ct.grad(along, every)(*xs))
        found = sum((row * d).sum() for row, d in zip(rows, others, strict=True))
        assert found == pytest.approx(slope(along, xs, others), **close)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def elementwise_functions():
    for name in DERIVATIVES:
        library, _, short = name.rpartition(".")
        function = getattr(
            {"numpy": np, "scipy.special": scipy.special}.get(library), short, None
        )
        if function and short not in ("where", "clip", "ldexp", "spacing"):
            yield pytest.param(function, id=name)


@pytest.mark.parametrize("function", list(elementwise_functions()))
def test_elementwise_functions(function):
    rng = np.random.default_rng(1)
    xs = [rng.uniform(0.1, 0.9, x) for x in [(3, 4), 4][: getattr(function, "nin", 1)]]
    xs[0] += function is np.arccosh
    second = function.__name__ not in ("gamma", "gammaln", "betaln", "i0")
    check(function, *xs, second=second)
    if len(xs) == 2:
        check(lambda x: (function(x, 0.37), function(0.61, x)), xs[0], second=False)


def groups(x, labels, how, axis=0):
    reduce = by_groups if isinstance(x, np.ndarray) else ct.group_reduce
    return np.nan_to_num(reduce(x, labels, how, size=4, axis=axis))


def softmax(x, axis):
    terms = np.exp(x - x.max(axis, keepdims=True))
    return terms / terms.sum(axis, keepdims=True)


def log_sum_exp(x, axis):
    largest = x.max(axis, keepdims=True)
    return largest + np.log(np.exp(x - largest).sum(axis, keepdims=True))


def assigned(x):
    y = x * 1
    y[1:3] = x[:2] ** 2
    y[y > 1] = 0
    y[0] += x[3]
    return y


def decomposed(a):
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    x, _, _, values = np.linalg.lstsq(a[:, 1:], a[:, :1])
    others = np.linalg.pinv(a), np.linalg.cond(a), np.linalg.norm(a, "nuc")
    return u**2, s, vh**2, x, values, *np.linalg.qr(a), np.linalg.qr(a, "r"), *others


LABELS = np.array([3, 0, -1, 3, 0, 3])
HOLES = np.where(normal(6, 6, seed=3) > 0.8, np.nan, 1.0)
MATRIX = scipy.sparse.random_array((5, 6), density=0.4, rng=0, format="csr")
PROGRAMS = {
    "slices": lambda x: (x[1:4, ::-2], x[::4, 5:0:-3], x[2], x[None, -1, 1:]),
    "positions": lambda x: (x[[0, 4, 4, 1]], x[:, LABELS > 0], x[[2, 2]]),
    "diagonals": lambda x: (np.diagonal(x, 1), np.trace(x), np.einsum("ii->i", x)),
    "reshape": lambda x: x.T.reshape(4, 9)[1:] ** 2,
    "joins": lambda x: np.concatenate([x, np.stack([x[0], x[:, 0]]) ** 2]),
    "broadcast": lambda x: np.broadcast_to(x[:, None, :1], (2, 6, 3, 4)) * x[0, :4],
    "windows": lambda x: (
        sliding_window_view(x, (2, 3)) ** 2,
        sliding_window_view(x, (2, 3), (0, 0))[::2].max(-1),
        sliding_window_view(x * x, 4, 0).mean(-1),
    ),
    "products": lambda x: (x @ x.T @ x[0], (x @ x).sum(), np.outer(x[0], x[1, :3])),
    "einsum": lambda x: (
        np.einsum("ij,jk,kk->i", x, x, x),
        np.einsum("ij,kl->k", x, x),
        np.einsum("ij,ij->ij", x[:1], x),
    ),
    "cross": lambda x: (ct.cross(x[:, :3], x[0, 3:]), ct.cross(x[:3, :1], x[3:], 0)),
    "bilinear": lambda x: ct.bilinear(x[:, :3], x[:, :4], x.reshape(3, 3, 4), x[0, :3]),
    "sparse factor": lambda x: ct.matmul(MATRIX, x) ** 2,
    "moments": lambda x: (
        x.mean(0),
        x.var(1, ddof=1),
        x.std(),
        np.linalg.norm(x, 3, 1),
    ),
    "extremes": lambda x: (x.max(0), x.min(), x.max(1, keepdims=True) * x),
    "product": lambda x: (x.prod(0), (x * np.eye(6, k=1)[::-1] + x[0]).prod(1)),
    "top": lambda x: (top("topk", x, 2, 0), top("topk", x, -3, 1) ** 2),
    "skipping NaN": lambda x: [
        f(np.exp(x * HOLES), 0) for f in (np.nansum, np.nanmean, np.nanprod)
    ],
    "NaN among values": lambda x: [
        f(x + HOLES, 1) for f in (np.nanvar, np.nanstd, np.nanmax, np.nanmin)
    ],
    "unchosen NaN": lambda x: np.where(x > 0, np.sqrt(x) * np.log(x), x**2),
    "clip": lambda x: (np.clip(x, x[0] - 1, 0.5), x.clip(None, x.T), x.clip(-1)),
    "powers": lambda x: (x**3, x**0, 2**x, x ** np.arange(6), np.ldexp(x, 2)),
    "softmax": lambda x: (softmax(x, 0) @ x, log_sum_exp(x, 1), softmax(x, None)),
    "maxima that stay": lambda x: (
        np.exp(x - x.max(0)).sum(0),
        np.exp(x - x.max(1)) / np.exp(x - x.max(1)).sum(1, keepdims=True),
        log_sum_exp(x.T, 1).T - x.T.max(1, keepdims=True),
    ),
    "gathers": lambda x: (
        np.take(x, (x[0] > 0) * -2, 1) ** 2,
        np.take(x[0], np.argmax(x.reshape(2, 3, 6), 2)),
        np.take_along_axis(x, x.argmin(1)[:, None], 1) ** 2,
        np.take_along_axis(x[:1], x.argmin(1)[:, None], 1),
        np.take_along_axis(x, np.concatenate([(x > 0) * 3] * 3), 0) ** 2,
    ),
    "assignment": assigned,
    "top of a transpose": lambda x: top("topk", x.T, 2, 0),
    "masks": lambda x: (x[x > 0.3] ** 2, x[x[:, 0] > 0].mean(0)),
    "index arrays": lambda x: (x[[0, 0, 3], [1, 1, 5]], x[np.argsort(x[0])[:3], ::2]),
    "scans": lambda x: (np.cumsum(x * x, 0), np.cumprod(x, 1), np.nancumsum(x + HOLES)),
    "running extremes": lambda x: (
        np.maximum.accumulate(x, 1),
        np.nan_to_num(np.fmin.accumulate(x + HOLES)),
    ),
    "sorts": lambda x: (np.sort(x, 0) ** 2, np.sort(x)[:, -2:], np.sort(x, None)),
    "quantiles": lambda x: (
        np.median(x, 0) ** 2,
        np.quantile(x, [0.1, 0.77]),
        np.nanpercentile(x + HOLES, 30, 1, method="hazen"),
        np.quantile(x, 0.4, 0, method="lower"),
    ),
    "interp": lambda x: (
        np.interp(x, np.sort(x[0]) + 0.01, x[1]),
        np.interp(x, [-1, 0, 1], x[2, :3], x[3, 3], 2),
    ),
    "stencils": lambda x: (np.gradient(x, axis=0), np.convolve(x[0], x[1, :3])),
    "rearranged": lambda x: (np.pad(x, 2, "reflect"), np.roll(x, 2), np.kron(x, x[0])),
    "counts": lambda x: (
        np.bincount(LABELS % 4, x[0] ** 2),
        np.histogram(x, [-1, 0, 2], weights=x.T)[0],
    ),
    "solve": lambda x: (
        np.linalg.solve(x, x[:, :2] ** 2),
        np.linalg.solve(x.reshape(4, 3, 3), x[0, :3]),
        np.linalg.inv(x + 3 * np.eye(6)),
    ),
    "determinants": lambda x: (
        np.linalg.det(x),
        np.linalg.slogdet(x.reshape(4, 3, 3))[1],
    ),
    "cholesky": lambda x: [
        np.linalg.cholesky(x + 9 * np.eye(6), upper=upper) for upper in (False, True)
    ],
    "eigh": lambda x: (np.linalg.eigvalsh(x, "U"), *(y**2 for y in np.linalg.eigh(x))),
    **{
        f"decompositions {shape}": lambda x, shape=shape: decomposed(x.reshape(shape))
        for shape in [(9, 4), (3, 12), (6, 6)]
    },
    **{
        f"group {how}": lambda x, how=how: (
            groups(x, LABELS, how, axis=len(how) % 2) ** 2
        )
        for how in ("sum", "mean", "var", "min", "nanmax", "nanmean", "nanvar")
    },
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_operations(name):
    second = not name.startswith("decompositions")  # Theirs follow from the others.
    with np.errstate(all="ignore"):
        check(PROGRAMS[name], normal(6, 6), second=second)


@pytest.mark.parametrize(
    "f",
    [
        lambda a: np.linalg.svd(a, full_matrices=False).U ** 2,
        lambda a: np.linalg.qr(a, "r"),
        lambda a: np.linalg.lstsq(a[:, 1:], a[:, 0])[:2],
    ],
)
def test_decompositions_of_a_tall_matrix(f):
    rows = normal(17_000, 3)
    check(lambda w: f(rows @ w), normal(3, 2), second=False)


def smooth_program(seed):
    """A random program and inputs, changed to real numbers that do not tie."""
    program, rng = random_program(seed, most_elements=300), np.random.default_rng(seed)
    names = " ".join(name for name, _, _ in program.steps)
    of_users = ("modf", "sort", "mT", "vecdot")
    if any(word in names for word in (*of_users, "float32")):
        return None
    xs = [
        np.nan_to_num(x.real) + rng.uniform(-0.4, 0.4, x.shape) for x in program.inputs
    ]
    results = program(xs)
    if not all(np.isfinite(y).all() for y in results):
        return None
    return (lambda *xs: [y * 1.0 for y in program(xs)]), xs


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("first", range(0, 120, 40))
def test_random_programs(first):
    drawn = {seed: smooth_program(seed) for seed in range(first, first + 40)}
    drawn = {seed: x for seed, x in drawn.items() if x}
    assert len(drawn) > 15
    for seed, (f, xs) in drawn.items():
        print(seed)
        if seed % 8:
            check(f, *xs, second=seed % 4 == 1)
        else:
            with forced_plans(seed):
                check(f, *xs, second=False)


def test_ties_share_the_gradient():
    x = np.array([1.0, 3.0, 3.0, 0.0])
    assert ct.grad(np.max)(x).compute().tolist() == [0, 0.5, 0.5, 0]
    rectified = ct.grad(lambda x: np.maximum(x, 0).sum())(x)
    assert rectified.compute().tolist() == [1, 1, 1, 0.5]


def test_a_product_with_a_zero_has_its_hessian():
    row = ct.grad(lambda x: ct.grad(np.prod)(x)[1])(np.array([0.0, 2.0, 5.0]))
    assert row.compute().tolist() == [5, 0, 0]


def test_a_running_product_with_zeros_has_its_hessian():
    def f(x):
        return ct.grad(lambda x: np.cumprod(x).sum())(x)

    x = np.array([2.0, 0.0, 3.0, 0.0])  # The sum is a + ab + abc + abcd.
    assert f(x).compute().tolist() == [1, 8, 0, 0]
    assert ct.grad(lambda x: f(x)[1])(x).compute().tolist() == [4, 0, 2, 6]


def test_an_argument_differs_from_the_same_array_as_a_constant():
    w = ct.asarray([1.0, 2.0])
    assert ct.grad(lambda v: (v * w).sum())(w).compute().tolist() == [1, 2]
    first, second = ct.grad(lambda a, b: (a * a * b).sum(), (0, 1))(w, w)
    assert (first.compute().tolist(), second.compute().tolist()) == ([2, 8], [1, 4])
    nested = ct.grad(lambda x: x * ct.grad(lambda y: x + y)(x))
    assert float(nested(5.0)) == 1


def test_nested_arguments_dtypes_and_further_results():
    weights = {"w": np.ones((2, 3), "f4"), "rest": [np.ones(3, "f2"), 2.0]}

    def f(scale, p, *, offset):
        y = scale * (p["w"] + p["rest"][0]) + offset
        return (y**2).sum(), {"y": y, "note": "text"}

    (value, aux), g = ct.value_and_grad(f, 1, has_aux=True)(2, weights, offset=1)
    weights["w"][:] = 7  # An optimiser's next step does not change this one.
    assert (float(value), aux["note"], float(aux["y"][0, 0])) == (150, "text", 5)
    np.testing.assert_array_equal(
        g["w"].compute(), np.full((2, 3), 20, "f4"), strict=True
    )
    np.testing.assert_array_equal(
        g["rest"][0].compute(), np.full(3, 40, "f2"), strict=True
    )
    assert float(g["rest"][1]) == 0


def test_nested_results_are_computed_together(tmp_path):
    x = saved(tmp_path / "x.npy", np.ones((50, 3)))
    both = ct.value_and_grad(lambda p, c: (x @ p["w"] + c).sum(), (0, 1))
    with mock.patch.object(
        Executable, "run", autospec=True, side_effect=Executable.run
    ) as run:
        value, (by_p, by_c) = ct.compute(*both({"w": np.ones(3)}, 2.0))
    assert (value, by_p["w"].tolist(), by_c) == (250, [50, 50, 50], 50)
    assert type(by_p["w"]) is np.ndarray and run.call_count == 1
    assert ct.compute(np.linalg.slogdet(x[:1, :1])).sign == 1
    assert ct.compute([x.sum(), "text"]) == [150, "text"]


def test_a_function_may_branch_on_its_argument():
    slope = ct.grad(lambda x: x**2 if x > 0 else -x)
    assert [float(slope(x)) for x in (3.0, -3.0)] == [6, -1]


@pytest.mark.parametrize(
    ("f", "named"),
    [
        (lambda x: scipy.special.j0(x).sum(), "j0"),
        (
            lambda x: ct.apply_gufunc(
                np.modf, "()->(),()", x, output_dtypes=["f8"] * 2
            )[0].sum(),
            "modf",
        ),
        (lambda x: np.abs(x * 1j).sum(), "multiply with a complex"),
        (lambda x: x.map_blocks(lambda b: b * 2).sum() + x.sum(), "Dask .lambda"),
        (lambda x: np.fft.irfft(np.fft.rfft(x)).sum(), "fourier"),
        (lambda x: np.unwrap(x).sum(), "np.unwrap"),
        (lambda x: x.sum() * float(x[0]), "compute"),
        (lambda x: (x * np.asarray(x)).sum(), "compute"),
        (lambda x: (x * dask.compute(x)[0]).sum(), "Dask"),
    ],
)
def test_no_gradient_is_lost_silently(f, named):
    with pytest.raises(TypeError, match=f"{named}.* has no gradient rule"):
        ct.grad(f)(np.arange(1.0, 5.0))


def test_dasks_functions_that_are_planned_have_gradients():
    check(lambda x: da.exp(x) * 2, normal(3, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ct.grad(np.sum)(np.arange(3)), "int64, but must hold real"),
        (lambda: ct.grad(np.sum)(np.ones(3, complex)), "complex128, but must"),
        (lambda: ct.grad(np.exp)(np.ones(3)), r"shape \(3,\)"),
        (lambda: ct.grad(np.argmax)(np.ones(3)), "dtype int64"),
        (lambda: ct.grad(np.sum, 1)(np.ones(3)), "argnums has 1"),
        (lambda: ct.grad(lambda x: (x, x))(1.0), "has_aux"),
        (lambda: ct.grad(np.sum, has_aux=True)(1.0), "a pair"),
        (lambda: ct.grad(3), "callable"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(TypeError, match=message):
        call()


def test_an_index_out_of_range_is_found_by_the_gradient_alone():
    labels = ct.asarray(np.array([[0], [7]]))
    gradient = ct.grad(lambda x: np.take_along_axis(x, labels, 1).sum())(normal(2, 3))
    with pytest.raises(IndexError, match="index 7"):
        gradient.compute()


def test_the_shift_of_a_softmax_takes_no_gradient():
    def searches(f):
        gradient = ct.grad(scalar(f))(normal(4, 5))
        nodes = in_order([ct.dask_interop.as_lazy(gradient, "g").node])
        return any(isinstance(x, Reduce) and x.reducer == ArgMax() for x in nodes)

    assert not searches(lambda x: [softmax(x, 1), x - log_sum_exp(x, 0)])
    assert searches(lambda x: np.exp(x - x.max(1, keepdims=True)))


def test_a_network_and_its_gradients_take_one_pass_and_keep_no_activations(tmp_path):
    rows = normal(200_000, 40).astype("f4")
    x = saved(tmp_path / "x.npy", rows)
    y = saved(tmp_path / "y.npy", rows[:, :5].argmax(1))
    weights = [normal(40, 64).astype("f4") / 8, normal(64, 5).astype("f4") / 8]

    def loss(weights):
        scores = np.tanh(x @ weights[0]) @ weights[1]
        return (
            log_sum_exp(scores, 1) - np.take_along_axis(scores, y[:, None], 1)
        ).mean()

    value, gradients = ct.value_and_grad(loss)(weights)
    plan = ct.explain(value, *gradients, memory="16MB")
    assert plan.scratch_bytes == 0
    assert plan.bytes_read < 1.1 * (x.nbytes + y.nbytes)
    with reads_of(tmp_path / "x.npy") as sizes:
        found = ct.compute(value, *gradients, memory="16MB")
    assert sum(sizes) <= x.size
    hidden = np.tanh(rows @ weights[0])
    errors = (softmax(hidden @ weights[1], 1) - np.eye(5)[y.compute()]) / len(rows)
    expected = rows.T @ (errors @ weights[1].T * (1 - hidden**2)), hidden.T @ errors
    for actual, desired in zip(found[1:], expected, strict=True):
        np.testing.assert_allclose(actual, desired, atol=1e-5)


def test_differences_averages_and_reductions_by_ufuncs(tmp_path):
    x, weights = normal(6, 3), np.exp(normal(6))
    stored = saved(tmp_path / "x.npy", x)

    def differences(w):
        return np.diff((stored if isinstance(w, ct.Array) else x) * w[:, None], 2, 0)

    check(differences, weights)
    check(lambda x, w: (np.average(x, 0, w), np.cov(x.T, aweights=w)), x, weights)
    check(lambda x: [f.reduce(x) for f in (np.hypot, np.logaddexp, np.logaddexp2)], x)


def test_a_singular_matrix_has_a_gradient_of_its_determinant():
    stack = np.array([[[1.0, 2], [2, 4]], [[0, 0], [0, 0]], [[1, 2], [3, 4]]])
    expected = stack[:, ::-1, ::-1] * [[1, -1], [-1, 1]]
    found = ct.grad(lambda a: np.linalg.det(a).sum())(stack)
    np.testing.assert_allclose(found.compute(), expected, atol=1e-14)
    alone = ct.grad(np.linalg.det)(stack[0])
    np.testing.assert_allclose(alone.compute(), expected[0], atol=1e-14)


def along_time(x):
    return xr.DataArray(x, {"g": ("t", np.arange(len(x)) % 3)}, ("t", "c"))


@pytest.mark.parametrize(
    "loss",
    [
        lambda x: np.nanmean(x**2),
        lambda x: np.nanstd(x, axis=0).sum() + np.nanmax(x),
        lambda x: np.nansum(np.concatenate([x.T, x.T]).ravel()[::2] ** 2),
        lambda x: np.nansum(x.std(1)),
        lambda x: x[np.arange(12) != 4].sum(),
        lambda x: x[~np.isnan(x).any(1)].mean(),
        lambda x: x[x == x].mean(),
        lambda x: x[np.arange(12) > 4].sum() + x[::3].sum(),
        lambda x: np.nanmedian(x, axis=0).sum(),
        lambda x: np.nansum(x[ct.asarray([4, 2, 4])] ** 2),
        lambda x: (np.nancumsum(x, 0) ** 2).sum() + np.nanprod(x),
        lambda x: np.nansum(ct.group_reduce(x, np.arange(12) // 3, "var", size=4)),
        lambda x: ct.group_reduce(x, np.arange(12) % 3, "nanmean", size=3).prod(),
        lambda x: along_time(x).rolling(t=3).std().mean().data,
        lambda x: (along_time(x).rolling(t=3, min_periods=1).mean() ** 2).sum().data,
        lambda x: along_time(x).groupby("g").std().sum().data,
    ],
)
def test_a_skipped_nan_stays_out_of_the_gradient(loss):
    data = np.random.default_rng(0).random((12, 3))
    data[4, 1] = np.nan

    def f(w):
        return loss(np.sin(ct.asarray(data) * w))

    w = np.array([1.0, 2, 3])
    expected = [float(f(w + step) - f(w - step)) / 2e-6 for step in 1e-6 * np.eye(3)]
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(ct.grad(f)(w).compute(), expected, 1e-5, 1e-8)
