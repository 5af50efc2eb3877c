"""Plans for clusters: behind slow links, and on thousands of cores."""

from dataclasses import replace
from unittest import mock

import dask
import numpy as np
import pytest
import zarr
from forcing import pipeline_behind
from sampling import slow
from web_fixture import serving

import contractile as ct
from benchmarks.suites import planned
from contractile.scheduler_config.resources import local_resources

RATE = 4e6


@pytest.fixture
def slow_links():
    with dask.config.set({"contractile.link-rate": RATE}):
        yield


def unwritten(folder, name, shape):
    np.lib.format.open_memmap(folder / f"{name}.npy", "w+", "f4", shape)
    return ct.open(folder / f"{name}.npy")


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize("workers", [2, 16])
def test_one_pass_takes_as_long_as_a_workers_share_on_its_link(
    workers, threads, slow_links, tmp_path
):
    x = unwritten(tmp_path, "x", (2_000_000, 128))
    plan = ct.explain((x**2).sum(0), workers=workers, threads=threads, memory="1GB")
    assert plan.bytes_read == pytest.approx(x.nbytes, rel=0.01)
    assert 1 <= plan.seconds / (x.nbytes / workers / RATE) < 1.15


@pytest.mark.parametrize("threads", [1, 4])
def test_a_product_behind_slow_links_moves_near_the_least(
    threads, slow_links, tmp_path
):
    a, b = (unwritten(tmp_path, name, (4096, 4096)) for name in "ab")
    cluster = {"workers": 16, "threads": threads, "memory": "1GB"}
    plan = ct.explain(a @ b, target=tmp_path / "c.zarr", **cluster)
    assert plan.bytes_read + plan.bytes_sent <= 8.01 * a.nbytes  # As on a 4 x 4 grid.
    assert plan.seconds > plan.bytes_read / 16 / RATE


@pytest.mark.parametrize("workers", [25, slow(250)])
def test_a_roomy_budget_costs_no_threads(workers, tmp_path):
    lazy = planned.Case("attention", [(32, 2**17, 128)] * 3).lazy(tmp_path)
    plan = pipeline_behind(planned.explained, lazy, tmp_path, workers, 32)
    assert plan.machine.threads == 32


@pytest.mark.parametrize(
    ("name", "workers", "threads"),
    [
        (name, *cluster)
        if (name, cluster[1]) == ("mp2", 32)
        else slow((name, *cluster))
        for name in ("attention", "search", "kinship", "mp2")
        for cluster in planned.CLUSTERS
    ],
)
def test_large_programs_keep_8000_cores_busy(name, workers, threads, tmp_path):
    lazy = planned.CASES[name].lazy(tmp_path)
    alone = planned.explained(lazy, tmp_path, 1, 1)
    plan = planned.explained(lazy, tmp_path, workers, threads)
    assert plan.peak_memory <= 16e9
    assert 0.7 <= alone.seconds / (8000 * plan.seconds) <= 1.05


def test_a_compressed_input_takes_its_stored_bytes_on_the_link(tmp_path):
    values = np.random.default_rng(0).integers(0, 4, (4000, 500)).astype(float)
    zarr.create_array(tmp_path / "x.zarr", data=values, chunks=(250, 500))
    stored = sum(x.stat().st_size for x in tmp_path.glob("x.zarr/c/*/*"))
    assert stored < values.nbytes / 5
    with serving(tmp_path) as site:
        x = ct.open(f"http://{site.host}/x.zarr")
        ct.explain(x.sum(), workers=2)
        assert not [path for path in site.requests if "/c/" in path]
        with dask.config.set({"contractile.link-rate": "10kB"}):
            for lazy in x.sum(), (x[1:] * 2).max(0):
                plan = ct.explain(lazy, threads=2)
                assert plan.seconds == pytest.approx(stored / 1e4, rel=0.15)
        assert len([path for path in site.requests if "/c/" in path]) == 8


def test_a_remote_input_is_copied_in_one_block_for_each_worker(slow_links, tmp_path):
    zarr.create_array(
        tmp_path / "x.zarr", shape=(480_000, 128), chunks=(1500, 128), dtype="f4"
    )
    with serving(tmp_path) as site:
        x = ct.open(f"http://{site.host}/x.zarr")
        centred = x - x.mean(0)
        plan = pipeline_behind(
            ct.explain, centred.T @ centred, workers=8, threads=1, memory="1GB"
        )
    assert plan.stages[0].keepings == ("blocks",)
    assert plan.stages[0].tasks == 8


def test_files_behind_a_link_are_read_ahead_where_that_saves_time(tmp_path):
    values = np.random.default_rng(0).integers(-3, 4, (8000, 600)).astype("f4")
    np.save(tmp_path / "x.npy", values)
    x = ct.open(tmp_path / "x.npy")
    found = replace(local_resources("200MB"), threads=1, hosts=2)
    with mock.patch("contractile.driver.job.find_resources", return_value=found):
        for rate, ahead in ("300MB", True), ("1TB", False):
            with dask.config.set({"contractile.link-rate": rate}):
                (stage,) = pipeline_behind(ct.explain, x.T @ x).stages
                assert stage.reads_ahead == bool(stage.hidden_reading) == ahead
                np.testing.assert_array_equal(ct.compute(x.T @ x), values.T @ values)
