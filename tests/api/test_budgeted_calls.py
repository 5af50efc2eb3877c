"""Ordinary NumPy calls on files four times the budget.

Each gives NumPy's values, stays inside the budget and its plan, reads what its plan
says, and takes no more passes over its files than the table allows.
"""

import re
import shutil

import numpy as np
import pytest
from budgeted import check_call
from numpy.lib.stride_tricks import sliding_window_view

import contractile as ct

BUDGET = 24_000_000
ROWS, COLUMNS = 187_500, 64

# The files are a tall matrix x, a long vector v, and as many labels k below 1,000.
# Names in upper case are small NumPy arrays.
PASSES = {
    # Products and statistics
    "np.cov(x, rowvar=False)": 2,
    "np.cov(x.T, aweights=WEIGHTS)": 2,
    "np.corrcoef(x.T)": 2,
    "np.average(x, 0, WEIGHTS)": 1,
    "np.ptp(x, 0)": 1,
    "np.count_nonzero(np.isclose(x, 0.5, atol=0.1), axis=0)": 1,
    "np.allclose(x, 0.5, atol=1), np.size(x), x[7, 3].item()": 1,
    "np.vecdot(x, x)": 1,
    "np.vdot(x, x)": 1,
    "np.inner(x, SQUARE[:3])": 1,
    "np.kron(x, [1, 2]).max(0)": 1,
    "np.kron([[1], [2]], x).max(0)": 2,
    "np.cov(x[:, 0], x[:, 1])": 2,
    "x[:, [3, 1, 7]], x[:, [0, 5, 7]] * x[:, [9, 1, 2]]": 1,
    "np.cross(v.reshape(-1, 3), [1, 2, 3]).sum(0)": 1,
    "np.linalg.multi_dot([x, SQUARE, ROW])": 1,
    "np.linalg.matmul(x, ROW), np.linalg.vecdot(x, ROW), np.matvec(x, ROW)": 1,
    "np.linalg.tensordot(x, x), np.linalg.trace(x)": 1,
    "np.linalg.outer(v, [1, 2]).max(0)": 1,
    "np.linalg.norm(x, 1), np.linalg.matrix_norm(x)": 1,
    "np.linalg.vector_norm(x, axis=1, ord=np.inf)": 1,
    "x.sum(0, where=x > 0.5, initial=1)": 1,
    "np.var(x, 0, correction=1)": 1,
    "np.add.reduce(np.subtract.outer(v, [0.1, 0.2]))": 1,
    "np.bitwise_xor.reduce(k)": 1,
    # Rearranging
    "np.vstack([x, ROW]).sum(0)": 1,
    "np.hstack([x, WEIGHTS[:, None]]).sum(0)": 1,
    "np.dstack([x, x]).max(0)": 1,
    "np.column_stack([v, v]).sum(0)": 1,
    "np.block([[x], [SQUARE]]).sum(0)": 1,
    "np.vsplit(np.array_split(x, 1)[0], [9])[1].sum(0)": 1,
    "np.hsplit(x, 4)[1].sum(0)": 1,
    "np.unstack(np.dsplit(x.reshape(-1, 8, 8), 2)[0], axis=1)[3]": 1,
    "np.pad(x, 2).sum(0)": 1,
    "np.pad(x, 2, 'reflect')": 1,
    "np.roll(x, (5, 3), (0, 1))": 1,
    "np.flip(x)": 1,
    "np.repeat(x, 2, axis=0).sum(0)": 1,
    "np.tile(x, (2, 1)).sum(0)": 1,
    "np.diff(x, axis=0)": 1,
    "np.diff(x, 2).max(0)": 1,
    "np.diag(x), np.diag(x[:70].sum(1), 1)": 0.01,
    # Choosing and searching
    "np.select([x < 0.2, x > 0.8], [x, -x]).sum(0)": 1,
    "np.isin(k, np.arange(0, 40, 3)).sum()": 1,
    "np.isin([3, 1000], k)": 1,
    "np.digitize(x, [0.001, 0.999]).sum(0)": 1,
    "np.searchsorted([0.001, 0.999], v).sum()": 1,
    "np.interp(x, [0, 1], [5, 7]).sum(0)": 1,
    # Indexing by data
    "lazily(TABLE, k)[k].sum()": 1,
    "np.take_along_axis(x, x.argmax(1)[:, None], 1)": 2,
    "x[PLACES, PLACES % 64]": 1,
    "x[np.ix_(PLACES, [3, 1])]": 1,
    "x[PLACES.reshape(10, -1)]": 1,
    "x[SHUFFLE]": 3,
    "assigned(x, (PLACES, PLACES % 64), -1).sum(0)": 1,
    "x[x[:, 0] > 0.5].mean(0)": 2,
    # Groups
    "group_sums(x, LABELS)": 1,
    "np.bincount(k)": 2,
    "np.histogram(x @ ROW, 20, (0, 40))": 1,
    "np.histogram2d(x[:, 0], x[:, 1], 5, [(0, 1), (0, 1)])": 1,
    "np.histogramdd(x[:, :2], 5, [(0, 1), (0, 1)])[0]": 1,
    "added_at(np.zeros(1000, like=k), k, 0.5)": 1,
    "np.unique(k, return_counts=True)": 1,
    # Along an axis
    "np.sort(x)": 1,
    "np.argsort(x, stable=True)[:, -3:]": 1,
    "np.partition(x, 5)[:, 5]": 1,
    "np.median(x, 1)": 1,
    "np.nanmedian(v)": 5,
    "np.quantile(x, 0.9, axis=1)": 1,
    "np.nanquantile(v, 0.25)": 5,
    "np.cumsum(v)": 2,
    "np.cumprod(x, 1)": 1,
    "np.maximum.accumulate(x)": 2,
    "np.gradient(x, axis=0)": 1,
    "np.convolve(v, [1, 2, 3])": 1,
    "np.fft.rfft(x)": 1,
    "sliding_window_view(x, 4, 0).mean(-1)": 1,
}

RNG = np.random.default_rng(0)
NAMES = {
    "np": np,
    "sliding_window_view": sliding_window_view,
    "LABELS": RNG.integers(0, 50, ROWS),
    "PLACES": RNG.integers(0, ROWS, 1000),
    "ROW": RNG.random(COLUMNS),
    "SHUFFLE": RNG.permutation(ROWS),
    "SQUARE": RNG.random((COLUMNS, COLUMNS)),
    "TABLE": RNG.random(1000),
    "WEIGHTS": RNG.random(ROWS),
}


def usable(function):
    NAMES[function.__name__] = function


@usable
def lazily(values, like):
    return ct.asarray(values) if isinstance(like, ct.Array) else values


@usable
def assigned(x, index, value):
    x = x.copy()
    x[index] = value
    return x


@usable
def added_at(x, index, value):
    np.add.at(x, index, value)
    return x


@usable
def group_sums(x, labels):
    if isinstance(x, ct.Array):
        return ct.group_reduce(x, labels, size=labels.max() + 1)
    return np.stack([x[labels == n].sum(0) for n in range(labels.max() + 1)])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("budgeted"), np.random.default_rng(1)
    x = rng.random((ROWS, COLUMNS))
    assert x.nbytes == 4 * BUDGET
    arrays = {"x": x, "v": x.ravel(), "k": (1000 * x.ravel()).astype(np.int64)}
    for name in list(arrays):
        np.save(folder / f"{name}.npy", arrays.pop(name))
    del x
    yield folder
    shutil.rmtree(folder)


def cases():
    """Each call takes about half a second, so most are left to ``make test-slow``."""
    for n, text in enumerate(PASSES):
        yield pytest.param(text, marks=[pytest.mark.slow] if n % 6 else [])


@pytest.mark.parametrize("text", list(cases()))
def test_a_call_keeps_the_budget_and_its_plan(text, files):
    used = [name for name in "xvk" if re.search(rf"\b{name}\b", text)]
    call = eval(f"lambda {', '.join(used)}: ({text})", NAMES)
    paths = [files / f"{name}.npy" for name in used]
    check_call(call, *paths, passes=PASSES[text], budget=BUDGET)
