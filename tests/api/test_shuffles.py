"""Gathers and masks on files larger than the budget: what they read, and hold."""

import gc
import pickle
from itertools import count

import dask
import numpy as np
import pytest
import zarr
from allocations import reads_of, saved
from budgeted import Usage, check_call
from forcing import forced, planning_with, stages_of
from numpy.testing import assert_array_equal
from test_resuming import failing_after

import contractile as ct
from contractile.api.numpy import selections

RNG = np.random.default_rng(0)
BUDGET, ROWS = 24_000_000, 600_000
ORDER = RNG.permutation(ROWS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shuffles")
    values = RNG.integers(-9, 9, (ROWS, 20), "i1").astype("f8")
    np.save(folder / "narrow.npy", values)
    np.save(folder / "wide.npy", values.reshape(-1, 1000))
    np.save(folder / "order.npy", ORDER)
    zarr.create_array(
        folder / "x.zarr", data=values, chunks=(5000, 20), compressors=None
    )
    return folder


def weighed(rows):
    """Reduce rows to a few values that depend on their order."""
    return rows.T @ (np.arange(len(rows)) % 7.0)


@pytest.mark.parametrize(
    ("name", "call", "passes"),
    [
        ("wide", lambda x: weighed(x[ORDER[len(x) > ORDER]]), 1),
        ("narrow", lambda x: weighed(x[ORDER]), 2.2),
        ("narrow", lambda x: x[ORDER[:5000]], 0.01),
        ("narrow", lambda x: x[ORDER[:5000], ORDER[:5000] % 20], 0.001),
        ("narrow", lambda x: weighed(x[x[:, 0] > 0]), 2),
    ],
)
def test_reads_are_as_planned(folder, name, call, passes):
    check_call(call, folder / f"{name}.npy", passes=passes, budget=BUDGET)


def test_a_shuffle_reads_chunks_about_once(folder, tmp_path):
    x, order = ct.open(folder / "x.zarr"), ct.open(folder / "order.npy")
    with dask.config.set(num_workers=2), reads_of(folder / "x.zarr") as sizes:
        ct.store(x[order], tmp_path / "out.npy", memory="40MB")
    assert sum(sizes) < 1.5 * x.size
    assert_array_equal(
        np.load(tmp_path / "out.npy"), np.load(folder / "narrow.npy")[ORDER]
    )


@pytest.mark.parametrize("width", [1, 20, 1000])
def test_passes_do_not_grow_with_the_rows(width, tmp_path):
    def empty(name, shape, dtype):  # The files are holes, and only planned for.
        np.lib.format.open_memmap(tmp_path / name, "w+", dtype, shape)
        return ct.open(tmp_path / name)

    passes = []
    for rows in (40_000_000 // width, 400_000_000 // width):
        x, order = (
            empty(f"x{rows}.npy", (rows, width), "f8"),
            empty(f"k{rows}.npy", (rows,), "i8"),
        )
        plan = ct.explain(x[order].max(0), memory="80MB")
        assert plan.peak_memory <= 80e6
        passes.append(plan.bytes_read / (x.nbytes + order.nbytes))
    assert passes[1] < 1.3 * passes[0] < 5


@pytest.fixture
def in_scratch(tmp_path, monkeypatch):
    """Keep even the smallest selection in scratch storage, and give its folder."""
    monkeypatch.setattr(selections, "_HELD_BYTES", 0)
    with dask.config.set({"contractile.scratch": str(tmp_path / "scratch")}):
        yield tmp_path / "scratch"


X = RNG.integers(-9, 9, (200, 4)).astype("f8")


@pytest.mark.parametrize(
    "text",
    [
        "x[x[:, 0] > 0].mean(0)",
        "np.cov(x[x[:, 0] > 0].T)",
        "x[x[:, 0] > 0][:, :3] * 2",
        "x[:, x.sum(0) > 0]",
        "x[x > 0].sum()",
        "x[x > 99].sum()",
        "x.reshape(50, 4, 4)[x[:50] > 0]",
        "x[np.nonzero(x > 0)]",
    ],
)
def test_a_program_goes_on_after_a_mask(text, in_scratch):
    lazy, expected = (eval(text, {"np": np, "x": x}) for x in (ct.asarray(X), X))
    assert lazy.shape == expected.shape
    np.testing.assert_allclose(ct.compute(lazy), expected)


def test_a_search_runs_once_and_its_file_goes_with_the_last_array(in_scratch, tmp_path):
    x = saved(tmp_path / "x.npy", X)
    mask, last_step = x[:, 0] > 0, x[x > 0]
    with (usage := Usage(BUDGET)).measuring():
        assert_array_equal(pickle.loads(pickle.dumps(last_step)).compute(), X[X > 0])
    assert len(usage.plans) == 1 and usage.bytes_read == X.nbytes
    first, second = x[mask], (x + 1)[mask]
    assert len(list(in_scratch.iterdir())) == 1
    assert_array_equal((second - first).compute(), np.ones(first.shape))
    del mask, first, second
    with forced():  # Cached plans hold no data either.
        gc.collect()
    assert not list(in_scratch.iterdir())


def test_a_mask_from_a_quantile_is_searched_once(tmp_path):
    x = saved(tmp_path / "x.npy", X)
    mask = x[:, 0] < np.quantile(x[:, 0], 0.9)
    rows = len(x[mask])
    with (usage := Usage(BUDGET)).measuring():
        assert len((x + 1)[mask]) == rows
    assert not usage.plans


def test_a_mask_that_has_changed_is_searched_again():
    flags = np.array([True, False, True])
    x, mask = ct.asarray(X[:3]), ct.asarray(flags)
    assert len(x[mask]) == 2
    flags[0] = False
    assert len(x[mask]) == 1


def test_a_job_after_a_mask_resumes(in_scratch, tmp_path):
    def lengths(sizes):
        return sizes, *[[min(n, 10) if n < 200 else n for n in sizes]] * 2

    x = saved(tmp_path / "x.npy", X)
    for stops in count():
        assert stops < 10  # No run could finish alone.
        total = x[x[:, 0] > 0].sum(0)
        try:
            with planning_with(lengths), failing_after(4):
                ct.store(total, tmp_path / "out.npy", resume=True)
            break
        except ZeroDivisionError:
            del total
            gc.collect()
    assert stops
    assert_array_equal(np.load(tmp_path / "out.npy"), X[X[:, 0] > 0].sum(0))


def test_on_two_worker_processes(client, in_scratch, tmp_path):
    order = RNG.permutation(len(X))
    x, k = saved(tmp_path / "x.npy", X), saved(tmp_path / "k.npy", order)
    assert_array_equal(x[x[:, 0] > 0].sum(0).compute(), X[X[:, 0] > 0].sum(0))
    bad = np.where(k == 5, np.uint64(2**64 - 1), k.astype("u8"))
    with forced(materialised_share=0, shuffle=lambda: (30, 70)):
        assert any(each.scratch_bytes for each in stages_of(x[k]))
        assert_array_equal(ct.compute(x[k]), X[order])
        with pytest.raises(IndexError, match=f"index {2**64 - 1} is out of bounds"):
            ct.compute(x[bad].sum())
