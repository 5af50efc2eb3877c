"""Histograms, ``bincount``, ``ufunc.at`` and ``unique``: exact, and inside the budget.

``numpy_calls.GROUPS`` holds their arguments and errors to NumPy's.
"""

from contextlib import nullcontext

import dask
import numpy as np
import pytest
from budgeted import check_call
from forcing import all_compiled, forced_plans, stages_of

import contractile as ct
from contractile.api.numpy import distinct
from contractile.dask_interop import as_lazy
from contractile.driver import TooLargeError
from contractile.ir.ops import scatter
from contractile.ir.printer import program_text


def around(edges, dtype):
    """Each edge and its neighbours in a dtype, and values that are in no bin."""
    if np.dtype(dtype).kind != "f":
        return (edges.astype(dtype)[:, None] + np.arange(-1, 2)).astype(dtype)
    near = edges.astype(dtype)
    beside = [np.nextafter(near, near + step) for step in (-1, 1)]
    return np.concatenate([near, *beside, np.array([np.nan, np.inf, -np.inf], dtype)])


@pytest.mark.parametrize(
    ("dtype", "bins", "limits", "searches"),
    [
        ("f8", 997, (-0.3, 77.7), False),
        ("f4", 1000, (0.1, 0.7), False),
        ("f4", 300, (np.float32(-5.1), np.float32(1e4)), False),
        ("f4", np.linspace(0.1, 0.9, 50), None, False),
        ("i2", 7, (-100, 1000), False),
        ("i8", np.arange(0, 90, 3), None, False),
        ("i8", 4, (0, 2**53), False),
        ("i8", np.array([2**60, 2**60 + 1, 2**60 + 5]), None, True),
        ("f8", np.geomspace(1e-3, 1e3, 40), None, True),
        ("f4", np.array([-np.inf, 0, 0, 1, 1]), None, True),
        ("f2", 20, (0.1, 3), True),
    ],
)
def test_values_at_the_edges_fall_in_numpys_bins(dtype, bins, limits, searches):
    x = around(np.histogram_bin_edges(np.empty(0, dtype), bins, limits), dtype)
    expected, edges = np.histogram(x, bins, limits)
    counts, found = np.histogram(ct.asarray(x), bins, limits)
    np.testing.assert_array_equal(found.compute(), edges, strict=True)
    for plan in (nullcontext(), all_compiled()):
        with plan, forced_plans(dtype):
            np.testing.assert_array_equal(ct.compute(counts), expected, strict=True)
    assert ("search_bins" in program_text([as_lazy(counts, "counts").node])) == searches


@pytest.mark.parametrize("plan", [nullcontext, all_compiled])
def test_labels_of_several_axes_on_any_plan(plan, monkeypatch):
    monkeypatch.setattr(scatter, "MOST_UNCUT_GROUPS", 4)
    for seed in range(4):
        rng = np.random.default_rng(seed)
        values = np.asarray(
            rng.integers(0, 9, (3, 7, 6, 17)), "f4", order="CF"[seed % 2]
        )
        places, expected = rng.integers(-11, 11, (7, 6)), np.ones((3, 11, 17), "f4")
        lazy, ufunc = ct.asarray(expected.copy()), [np.add, np.maximum][seed // 2]
        ufunc.at(expected, (slice(None), places), values)
        ufunc.at(lazy, (slice(None), ct.asarray(places)), values)
        with plan(), forced_plans(seed):
            np.testing.assert_array_equal(ct.compute(lazy), expected, strict=True)


def test_a_histogram_of_a_product_never_forms_it(tmp_path):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "f4", (40_000, 32))
    x = ct.open(tmp_path / "x.npy")
    counts, _ = np.histogram(x @ x[:30_000].T, 100, (-1, 1))
    plan = ct.explain(counts, memory="40MB")
    assert len(stages_of(counts, memory="40MB")) == 1 and not plan.scratch_bytes


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Points and labels, each larger than the budget."""
    folder, rng = tmp_path_factory.mktemp("counting"), np.random.default_rng(0)
    np.save(folder / "x.npy", rng.integers(-50, 50, (700_000, 3)) / 4)
    np.save(folder / "labels.npy", rng.integers(0, 1000, 2_100_000))
    return {"x": folder / "x.npy", "k": folder / "labels.npy"}


def added_at(k):
    np.add.at(out := np.zeros(1000), k, k / 2)
    return out


@pytest.mark.parametrize(
    ("name", "call", "passes"),
    [
        ("x", lambda x: np.histogram(x, 30, density=True)[0], 2),
        ("x", lambda x: np.histogramdd(x, 8, [(-9, 9)] * 3)[0], 1),
        ("x", lambda x: np.unique((x - x.min()).T, return_counts=True), 2),
        ("k", lambda k: np.bincount(k), 1),
        ("k", added_at, 1),
    ],
)
def test_calls_keep_the_budget_and_their_passes(name, call, passes, files):
    check_call(call, files[name], passes=passes)


@pytest.mark.parametrize("equal_nan", [True, False])
def test_distinct_values_are_merged_from_pieces(equal_nan, monkeypatch):
    monkeypatch.setattr(distinct, "_LONGEST_PIECE", 7)
    rng = np.random.default_rng(0)
    x = rng.choice([*range(-9, 9), -0.0, np.inf, np.nan, np.nan], (9, 11))
    found = np.unique(ct.asarray(x), True, True, True, equal_nan=equal_nan)
    expected = np.unique(x, True, True, True, equal_nan=equal_nan)
    for ours, theirs in zip(ct.compute(*found), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_too_many_distinct_values_are_refused_by_name():
    with (
        dask.config.set({"contractile.memory": "16MB"}),
        pytest.raises(TooLargeError, match=r"np\.unique needs its distinct values"),
    ):
        np.unique(np.arange(10**9, like=ct.asarray([0])), return_counts=True)


@pytest.mark.parametrize("index", [5, -6, 2**62])
def test_an_index_out_of_range_is_named_and_nothing_is_written(index):
    indices, message = ct.asarray([0, index]), f"index {index} is out of bounds"
    with pytest.raises(IndexError, match=message):
        np.add.at(out := np.zeros(5), indices, 1)
    assert not out.any()
    np.add.at(lazy := ct.asarray(out), indices, 1)
    with pytest.raises(IndexError, match=message):
        ct.compute(lazy)
    with pytest.raises(ValueError, match="no negative elements, but it has -"):
        np.bincount(-abs(indices))
