"""Plans for a cluster have tasks to share out, where that costs little."""

import shutil
import threading
from math import inf, prod
from unittest import mock

import dask
import numpy as np
import pytest
import zarr
from forcing import forced, pipeline_behind
from strategies import assert_same

import contractile as ct
from contractile.kernels import SliceLoop
from contractile.partition.tiling import refining


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def unwritten(name, *shape):
    np.lib.format.open_memmap(f"{name}.npy", "w+", "float32", shape)
    return ct.open(f"{name}.npy")


def product():
    return unwritten("a", 20_000, 20_000) @ unwritten("b", 20_000, 20_000)


def search():
    scores = unwritten("a", 3000, 128) @ unwritten("b", 10**7, 128).T
    return scores.topk(10, axis=1)


def covariance():
    x = unwritten("a", 4 * 10**6, 500)
    return (x - x.mean(0)).T @ (x - x.mean(0))


def planned(x, workers, threads=1, rate="10GB", **keywords):
    with forced(), dask.config.set({"contractile.link-rate": rate}):
        given = {"workers": workers, "threads": threads, "memory": "2GB"} | keywords
        return pipeline_behind(ct.explain, x, **({"target": "c.npy"} | given))


def coarse(*arguments, **keywords):
    with mock.patch.object(refining, "_ENOUGH_WAVES", 1):
        return planned(*arguments, **keywords)


def longest(plan):
    return max(plan.stages, key=lambda stage: stage.seconds)


def tiles(stage):
    return prod(map(stage.parts, stage.tile))


@pytest.mark.parametrize(("workers", "threads"), [(1, 1), (2, 1), (2, 2)])
@pytest.mark.parametrize("program", [product, search, covariance])
def test_each_thread_has_many_tasks_for_a_few_percent(program, workers, threads):
    fine, even = (f(program(), workers, threads) for f in (planned, coarse))
    stage = longest(fine)
    assert tiles(stage) * stage.threads >= 8 * workers * threads
    assert stage.queued and not stage.seated and not stage.grouped
    assert fine.seconds <= 1.025 * even.seconds + 0.6 * len(fine.stages)
    assert fine.peak_memory <= 2e9


@pytest.mark.parametrize("source", ["file", "function"])
def test_small_blocks_beneath_a_virtual_source_do_not_hold_its_tasks(source):
    """The blocks here are the totals that each stretch of the scan starts from."""
    x = unwritten("a", 10**8)
    x = x if source == "file" else ct.from_function(np.empty, x.shape, x.dtype)
    *_, stage = planned(np.cumsum(x, 0), 2, memory="100MB").stages
    assert 0 < stage.stage_ir.block_bytes < x.nbytes / 16
    assert stage.queued


@pytest.mark.parametrize("rows", [10**8, 10**9])
def test_a_scan_fits_though_its_totals_are_larger_than_the_budget(rows):
    plan = planned(np.cumsum(unwritten("a", rows, 64), 0), 2, memory="100MB")
    assert plan.peak_memory <= 10**8


@pytest.mark.parametrize("workers", [2, 16])
def test_a_product_behind_slow_links_moves_hardly_more(workers):
    fine, even = (f(product(), workers, rate="5MB") for f in (planned, coarse))
    assert fine.bytes_moved <= 1.05 * even.bytes_moved


def test_a_job_that_reads_once_is_cut_finer_behind_slow_links_too():
    plan = planned(unwritten("a", 10**7, 100).max(1), 4, rate="5MB")
    assert tiles(longest(plan)) >= 40
    assert plan.bytes_read == pytest.approx(4e9, rel=0.01)


def test_a_top_k_list_makes_tasks_dearer_than_a_maximum_does():
    scores = unwritten("a", 3000, 128) @ unwritten("b", 10**6, 128).T
    plans = (planned(x, 2) for x in (scores.topk(50, axis=1), scores.max(1)))
    ranked, plain = (longest(x).shares for x in plans)
    assert ranked < plain


def test_local_threads_keep_their_tiles():
    with dask.config.set(num_workers=2):
        (stage,) = pipeline_behind(ct.explain, search(), memory="2GB").stages
    assert stage.refinement == 1 and not stage.queued


@pytest.mark.parametrize("workers", [None, 4])
def test_an_output_of_one_chunk_gives_all_threads_work(workers):
    x = np.median(unwritten("a", 10**6, 1000), axis=1)
    with dask.config.set(num_workers=8):
        threads = workers and 2
        plan = planned(x, workers, threads, target="c.zarr", chunks=-1)
    assert tiles(longest(plan)) >= 8
    assert tiles(plan.stages[-1]) == 1
    assert plan.bytes_read == pytest.approx(4e9, rel=0.01)


def test_tiles_smaller_than_a_chunk_are_written_whole():
    x = np.random.default_rng(0).random((20_001, 101))
    np.save("a.npy", x)
    lazy = np.median(ct.open("a.npy"), axis=1)
    with (
        forced(),
        dask.config.set(num_workers=4),
        mock.patch.object(refining, "_LEAST_TASK_SECONDS", 1e-4),
    ):
        plan = pipeline_behind(ct.explain, lazy, target="c.zarr", chunks=-1)
        ct.store(lazy, "c.zarr", chunks=-1)
    assert tiles(plan.stages[0]) > 1
    assert zarr.open_array("c.zarr").chunks == (20_001,)
    assert_same(zarr.open_array("c.zarr")[:], np.median(x, axis=1))


@pytest.mark.parametrize("threads", [(1, 8), (8, 8)])
def test_a_stopped_job_keeps_its_work_under_tiles_smaller_than_a_chunk(threads):
    """One thread writes whole chunks, and eight share them through an intermediate."""
    x = np.random.default_rng(0).integers(1000, size=(24_000, 100)) * 1.0
    np.save("a.npy", x)
    lazy = np.sort(ct.open("a.npy"), axis=1)
    rows, usual, lock = [], SliceLoop.run, threading.Lock()

    def store(count, most):
        def run(loop, fetch, box, *given, **keywords):
            with lock:
                if sum(rows) >= most:
                    raise OSError("the disk has gone")
                usual(loop, fetch, box, *given, **keywords)
                rows.append(max(b - a for a, b in box.values()))

        rows.clear()
        with (
            forced(),
            dask.config.set(
                {"num_workers": count, "contractile.checkpoint-interval": 0}
            ),
            mock.patch.object(refining, "_LEAST_TASK_SECONDS", 1e-4),
            mock.patch.object(SliceLoop, "run", run),
        ):
            ct.store(lazy, "c.zarr", chunks=(12_000, -1), resume=True, memory="400MB")
        return sum(rows)

    whole = store(threads[1], inf)
    shutil.rmtree("c.zarr")
    with pytest.raises(OSError, match="gone"):
        store(threads[0], 12_000)
    assert whole == 2 * 24_000  # The last stage copies each row.
    assert store(threads[1], inf) <= whole - 12_000 * (2 if threads[0] == 1 else 1)
    assert_same(zarr.open_array("c.zarr")[:], np.sort(x, axis=1))
