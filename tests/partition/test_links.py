"""Plans for clusters: behind slow links, and on thousands of cores."""

import dask
import numpy as np
import pytest
from forcing import pipeline_behind
from sampling import slow

import contractile as ct
from benchmarks.suites import planned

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
