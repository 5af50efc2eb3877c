"""Loops whose turns are played from a tape give what Python's turns give."""

from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
from forcing import all_compiled, planning_with
from formula_cases import formula_of
from scipy.special import logsumexp, softmax

import contractile as ct
from contractile.ir import Slot
from contractile.kernels import SliceLoop, Workspace, backend_for
from contractile.kernels.llvm.reads import read_runs
from contractile.kernels.numpy import long_products
from contractile.storage import open_source, strided

ROWS, COLUMNS = 420, 500


def exponentials(x):
    return np.exp(x - x.max(1, keepdims=True))


def best(x, k):
    return np.argsort(-x if k > 0 else x, 1, stable=True)[:, : abs(k)]


# Each is a function of the scores and of the two tables, ours and then NumPy's.
PROGRAMS = {
    "map": [lambda s, a, b: s * 2 + a[:, :1]] * 2,
    "min": [lambda s, a, b: (s + (b**2).sum(1)).min(1)] * 2,
    "argmax": [lambda s, a, b: s.argmax(1)] * 2,
    "flat argmin": [lambda s, a, b: s.argmin()] * 2,
    "var": [lambda s, a, b: s.var(0)] * 2,
    "two layers": [lambda s, a, b: np.maximum(s, 0) @ b] * 2,
    "topk": [lambda s, a, b: s.topk(5, 1), lambda s, a, b: -np.sort(-s)[:, :5]],
    "argtopk": [lambda s, a, b: s.argtopk(-3, 1), lambda s, a, b: best(s, -3)],
    "attention": [
        lambda s, a, b: exponentials(s) / exponentials(s).sum(1, keepdims=True) @ b,
        lambda s, a, b: softmax(s, 1) @ b,
    ],
    "logsumexp": [
        lambda s, a, b: np.log(exponentials(s).sum(1)) + s.max(1),
        lambda s, a, b: logsumexp(s, 1),
    ],
}
FORMS = {
    "memory": lambda x, path: x,
    "file": lambda x, path: np.save(path, np.asfortranarray(x)) or path,
    "blocks": lambda x, path: da.from_array(x, (260, -1)).persist(),
}


def tables():
    rng = np.random.default_rng(0)
    return [rng.integers(-3, 4, (n, 6)) * 1.0 for n in (ROWS, COLUMNS)]


def run(result, panel=250, side=18):
    """Its values, and how many kernel calls Python made."""

    def lengths(sizes):
        cut = [[x if n > 100 else n for n in sizes] for x in (panel, side)]
        return tuple(sizes), *map(tuple, cut)

    spy = mock.patch.object(
        SliceLoop, "_step", autospec=True, side_effect=SliceLoop._step
    )
    with all_compiled(), planning_with(lengths), spy as kernels:
        return ct.compute(result), kernels.call_count


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_python_takes_few_of_the_iterations(name, form, tmp_path):
    a, b = tables()
    x, y = (
        ct.asarray(FORMS[form](values, tmp_path / f"{n}.npy"))
        for n, values in enumerate((a, b))
    )
    ours, numpys = PROGRAMS[name]
    found, count = run(ours(x @ y.T, x, y))
    np.testing.assert_allclose(found, numpys(a @ b.T, a, b), atol=1e-12)
    with dask.config.set({"contractile.compiled": False}):
        assert count < run(ours(x @ y.T, x, y))[1] / 4


def test_a_recorded_panel_serves_for_the_next():
    a, b = tables()
    found, count = run(ct.matmul(a, b.T).argmax(1), panel=20, side=20)
    np.testing.assert_array_equal(found, (a @ b.T).argmax(1))
    assert count < 20


def test_slices_of_one_array_that_coincide_are_told_apart():
    a, _ = tables()
    scores = ct.matmul(a, a.T)
    found, _ = run((scores * a[:, :1]).max(1))
    np.testing.assert_array_equal(found, (a @ a.T * a[:, :1]).max(1))


def test_blocks_that_lie_differently():
    a, b = tables()
    blocks = [b[:250], np.asfortranarray(b[250:])]
    y = da.Array(
        {("b", n, 0): x for n, x in enumerate(blocks)},
        "b",
        (250, 6),
        "f8",
        shape=b.shape,
    )
    found, _ = run(ct.matmul(a, y.T).sum(1) + ct.matmul(a, y.T).max(1), panel=500)
    np.testing.assert_array_equal(found, (a @ b.T).sum(1) + (a @ b.T).max(1))


def test_what_numpy_does_is_done_in_every_iteration():
    a, b = tables()
    found, _ = run(np.arctan(ct.matmul(a, b.T)) @ b)
    np.testing.assert_allclose(found, np.arctan(a @ b.T) @ b, atol=1e-11)


@pytest.mark.parametrize("k", [4, -4])
@pytest.mark.parametrize("dtype", ["f4", "i2"])
def test_ranks_among_ties_and_nan(k, dtype):
    x = np.random.default_rng(0).integers(-40, 40, (30, 300)).astype(dtype)
    x[0] = x[0, 0]
    if dtype == "f4":
        x[1], x[2, 2:], x[3, ::100], x[4] = np.nan, np.nan, np.nan, -np.inf
    order = best(np.nan_to_num(x, nan=99, neginf=-99), k)
    for lying in (x, np.asfortranarray(x)):
        given = ct.asarray(lying)
        np.testing.assert_array_equal(run(given.argtopk(k, 1))[0], order)
        found = run(given.topk(k, 1))[0]
        np.testing.assert_array_equal(found, np.take_along_axis(x, order, 1))


def test_runs_of_a_file_are_read_in_one_call(tmp_path, monkeypatch):
    values = np.arange(40 * 3000.0).reshape(40, 3000)
    np.save(tmp_path / "a.npy", values)
    spy = mock.Mock(wraps=read_runs)
    monkeypatch.setattr(strided, "_read_runs", spy)
    source, out = open_source(tmp_path / "a.npy"), np.empty((30, 100))
    source.read(((5, 35), (200, 300)), out)
    np.testing.assert_array_equal(out, values[5:35, 200:300])
    assert spy.call_count == 1
    with open(tmp_path / "a.npy", "rb") as file:
        end = file.seek(0, 2)
        offsets = [end - 800, end - 799, 0]
        assert read_runs(file.fileno(), out.ctypes.data, 800, offsets) == 1
    np.testing.assert_array_equal(out[0], values[-1, -100:])


def test_a_step_that_needs_python_half_way_is_done_once():
    """Its first commands, which copy an operand, are dropped with the attempt."""
    a, b = tables()
    spaced = np.repeat(a, 2, 1)[:, ::2], np.repeat(b, 2, 1)[:, ::2]
    with mock.patch.dict(long_products._MOST_POINTS, {"d": 500}):
        found, _ = run((ct.matmul(spaced[0], spaced[1].T) ** 2) @ spaced[1])
    np.testing.assert_array_equal(found, (a @ b.T) ** 2 @ b)


@pytest.mark.parametrize("function", [np.square, np.arctan])
def test_encoding_changes_no_value(function):
    x, out = np.arange(100.0), np.zeros(100)
    formula = formula_of([x.dtype], (function, Slot(0)))

    def work(executor):
        executor.copy(out, x)
        executor.evaluate(formula, [x], out)

    commands = backend_for(generated=True).encode(work, Workspace())
    assert not out.any()
    assert len(commands.calls) == 2 if function is np.square else commands is None
