"""Tasks that take all of a worker's threads, and shares that are added in bands."""

import sys
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from distributed import WorkerPlugin, get_task_stream, wait
from forcing import (
    MOST_TILES,
    coarsened,
    forced_plans,
    in_bands,
    in_teams,
    pipeline_behind,
    planning_with,
)
from measured import reset_peak, status
from programs import random_program
from strategies import assert_same
from test_lost_workers import killing_workers, panels, values

import contractile as ct
from contractile.driver import job, tiled, watching
from contractile.partition import using_options
from contractile.scheduler_config.resources import Resources
from contractile.storage import Journal
from contractile.worker import accumulators

A, B = values(60, 30), values(30, 90)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", A)
    np.save("b.npy", B)


@pytest.fixture(scope="module")
def workers():
    with ct.cluster(workers=3, threads=2) as client:
        yield client


@pytest.fixture
def stages():
    """Those of the last job that was run."""
    with mock.patch.object(tiled, "_Run", wraps=tiled._Run) as run:
        yield lambda: run.call_args.args[1].pipeline.stages


def cutting(cuts):
    return planning_with(lambda sizes: [tuple(cuts.get(n, n) for n in sizes)] * 3)


def product():
    return ct.open("a.npy") @ ct.open("b.npy")


def places(stream, role):
    return Counter(x["worker"] for x in stream.data if f"-{role}-" in x["key"][0])


def test_a_tile_is_let_go_before_its_threads_are(stages):
    """Or the next task would start beside it, whenever a thread is slow to go on."""
    tiles, left, arguments = [], [], []
    new_states, usual = accumulators.new_states, watching.JobWatch.running
    submit = ThreadPoolExecutor.submit

    def noting(*given):
        states = list(new_states(*given))
        tiles.append(weakref.ref(states[0][0]))
        return states

    @contextmanager
    def holding(*given):
        with usual(*given):
            yield
            left.append(sum(tile() is not None for tile in tiles))

    def keeping(pool, function, *given):
        arguments.append(given)  # as a pool's thread does, for a moment
        return submit(pool, function, *given)

    with (
        dask.config.set(scheduler="threads", num_workers=2),
        cutting({60: 20}),
        in_teams(bands=False),
        mock.patch.object(accumulators, "new_states", noting),
        mock.patch.object(watching.JobWatch, "running", holding),
        mock.patch.object(ThreadPoolExecutor, "submit", keeping),
    ):
        ct.store(product(), "c.npy")
    assert [(x.tasks, x.threads) for x in stages()] == [(3, 2)]
    assert (len(tiles), left) == (3, [0, 0, 0])
    assert_same(np.load("c.npy"), A @ B)


def test_each_worker_gets_its_part_of_a_stage_that_follows_another(workers, stages):
    first = product()
    with (
        cutting({60: 20}),
        in_teams(bands=False),
        using_options(materialised_share=0),
        mock.patch(
            "contractile.partition.fusion.materialisation.Fusion.cuts",
            lambda x: x.cuttable,
        ),
        get_task_stream() as stream,
    ):
        ct.store(first @ ct.open("b.npy").T, "c.npy")
    assert [(x.tasks, x.threads) for x in stages()] == [(3, 2)] * len(stages())
    assert len(stages()) > 1
    assert list(places(stream, "tile").values()) == [len(stages())] * 3
    assert_same(np.load("c.npy"), A @ B @ B.T)


@pytest.mark.parametrize("method", ["ring", "scatter"])
@pytest.mark.parametrize("shares", [2, 3])
@pytest.mark.parametrize("target", ["c.npy", "c.zarr"])
def test_shares_are_added_in_bands(workers, stages, method, shares, target):
    scale = values(90)
    np.save("s.npy", scale)
    rows = 25 if method == "ring" else 60
    with cutting({60: rows, 30: 30 // shares}), in_bands(method):
        lazy = np.maximum(product(), 1) * ct.open("s.npy")
        if target == "c.zarr":
            ct.store(
                lazy,
                zarr.create_array(target, shape=(60, 90), chunks=(5, 7), dtype="f8"),
            )
        else:
            ct.store(lazy, target)
    assert [(x.shares, x.adding) for x in stages()] == [(shares, method)]
    assert_same(np.asarray(ct.open(target)), np.maximum(A @ B, 1) * scale)


def test_in_a_reduce_scatter_each_worker_writes_a_band_and_no_whole_share_moves(
    workers,
):
    def received(dask_worker):
        return [x for y in dask_worker.transfer_incoming_log for x in y["keys"]]

    before = {x for keys in workers.run(received).values() for x in keys}
    with cutting({30: 10}), in_bands("scatter"), get_task_stream() as stream:
        ct.store(product(), "c.npy")
    moved = {x for keys in workers.run(received).values() for x in keys} - before
    assert list(places(stream, "sum").values()) == [1, 1, 1]
    assert moved and not any("-partial-" in x[0] for x in moved)
    assert_same(np.load("c.npy"), A @ B)


def test_dask_does_not_time_brief_tasks_on_blocks_by_those_that_read_files(workers):
    """It would expect them to be as long, and move the blocks to share them out."""

    def timed_as(lazy, cuts, expected):
        with cutting(cuts), get_task_stream() as stream:
            assert_same(ct.compute(lazy), expected)
        return {dask.utils.key_split(x["key"]) for x in stream.data}

    blocks = da.ones((3000, 500), chunks=(500, 500)).persist()
    wait(blocks)
    sums = ct.matmul(blocks.T, np.ones((3000, 4)))
    on_blocks = timed_as(sums, {3000: 500}, np.full((500, 4), 3000.0))
    on_files = timed_as(product(), {30: 10}, A @ B)
    assert "stage1-matmul-partial" in on_files - on_blocks
    assert "stage1-matmul-brief-partial" in on_blocks - on_files


@pytest.mark.parametrize(("rate", "adding"), [("2MB", "scatter"), ("100GB", "tree")])
def test_a_reduce_scatter_is_chosen_only_where_the_links_set_the_time(rate, adding):
    x = ct.open(np.lib.format.open_memmap("x.npy", "w+", "f4", (4096, 4096)).filename)
    with dask.config.set({"contractile.link-rate": rate}):
        size = {"workers": 8, "threads": 1, "memory": "2GB"}
        plan = pipeline_behind(ct.explain, x @ x, target="y.npy", **size)
    assert [stage.adding for stage in plan.stages] == [adding]


@pytest.mark.parametrize("method", ["ring", "scatter"])
def test_no_partial_is_given_a_worker_that_is_still_queued(method, monkeypatch):
    """The workers that are running would hold all the partials."""
    x = ct.open(np.lib.format.open_memmap("x.npy", "w+", "f4", (4096, 4096)).filename)
    for queued, adding in (0, method), (7, "tree"):
        cluster = Resources(8, 1 + (method == "ring"), 10**9, 8, True, queued=queued)
        monkeypatch.setattr(job, "find_resources", lambda _, found=cluster: found)
        with planning_with(lambda _: [(4096, 512, 4096)] * 3), in_bands(method):
            plan = pipeline_behind(ct.explain, x @ x, target="y.npy")
        assert [stage.adding for stage in plan.stages] == [adding]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ring", "scatter"])
def test_random_programs_in_bands(workers, stages, method):
    def halves(sizes):
        most = MOST_TILES if method == "ring" else 3
        lengths = coarsened([-(-n // 2) for n in sizes[::-1]], sizes[::-1], most)
        return [lengths[::-1]] * 3

    count = 0
    for seed in range(150):
        program = random_program(seed)
        inputs = [f"in{seed}-{n}.npy" for n in range(len(program.inputs))]
        for name, each in zip(inputs, program.inputs, strict=True):
            np.save(name, each)
        targets = [f"out{seed}-{n}.npy" for n in range(len(program.results))]
        with forced_plans(seed), planning_with(halves), in_bands(method):
            ct.store(program(map(ct.open, inputs)), targets)
        program.check(map(np.load, targets))
        count += any(x.adding == method for x in stages())
        if count == 6:
            return
    pytest.fail("too few of the plans have bands")


class Failing(WorkerPlugin):
    """The disk fills when so many bands have been written."""

    name = "failing"

    def __init__(self, count):
        self.count = count

    def is_full(self, journal, regions):
        return len(journal.next_run().finished()) >= self.count

    def setup(self, worker):
        self.mark = usual = Journal.mark

        def mark(journal, regions):
            if self.is_full(journal, regions):
                raise OSError("the disk is full")
            usual(journal, regions)

        Journal.mark = mark

    def teardown(self, worker):
        Journal.mark = self.mark


class FailingAt(Failing):
    """The disk fills at the band that begins after so many columns."""

    def is_full(self, journal, regions):
        return regions[0][1][0] == self.count


@pytest.mark.parametrize("later", [{60: 30, 30: 10}, {60: 20, 90: 45, 30: 15}, {}])
def test_a_job_that_stopped_between_bands_is_resumed(workers, stages, later):
    workers.register_plugin(Failing(3))
    with (
        dask.config.set({"contractile.checkpoint-interval": 0}),
        cutting({60: 30, 30: 10}),
        in_teams(bands=True),
        pytest.raises(OSError, match="full"),
    ):
        ct.store(product() + 1, "c.npy", resume=True)
    assert stages()[0].band
    workers.unregister_worker_plugin("failing")
    assert len(list(Path().glob("c.npy.*/*/journal/done-*"))) == 3
    with cutting(later), in_teams(bands=True):
        ct.store(product() + 1, "c.npy", resume=True)
    assert_same(np.load("c.npy"), A @ B + 1)


@pytest.mark.parametrize("later", [{30: 10}, {30: 15}, {60: 20}])
def test_a_reduce_scatter_that_stopped_is_resumed(workers, stages, later):
    workers.register_plugin(FailingAt(60))
    with (
        dask.config.set({"contractile.checkpoint-interval": 0}),
        cutting({30: 10}),
        in_bands("scatter"),
        pytest.raises(OSError, match="full"),
    ):
        ct.store(product() + 1, "c.npy", resume=True)
    assert stages()[0].band == {"j": 30}
    workers.unregister_worker_plugin("failing")
    assert list(Path().glob("c.npy.*/*/journal/sum-*"))
    with cutting(later), in_bands("scatter"):
        ct.store(product() + 1, "c.npy", resume=True)
    assert_same(np.load("c.npy"), A @ B + 1)


@pytest.mark.slow
def test_a_worker_is_lost_in_a_reduce_scatter(stages, tmp_path):
    with (
        ct.cluster(workers=3, threads=1) as client,
        planning_with(
            lambda sizes: [
                [10 if n == 30 else n for n in sizes],
                *[[10 if n == 30 else 30 for n in sizes]] * 2,
            ]
        ),
        in_bands("scatter"),
        killing_workers(client, 1, tmp_path / "log", after=8),
    ):
        ct.store(product(), "c.npy")
    assert stages()[0].adding == "scatter"
    assert_same(np.load("c.npy"), A @ B)


def test_a_worker_is_lost_between_tiles_in_bands(stages, tmp_path):
    log = tmp_path / "log"
    with (
        ct.cluster(workers=3, threads=2) as client,
        cutting({60: 10, 30: 10}),
        in_teams(bands=True),
        killing_workers(client, 1, log, after=20),
    ):
        ct.store(product(), "c.npy")
    assert stages()[0].band
    assert_same(np.load("c.npy"), A @ B)
    # Each of the 18 shares has a panel for each of two threads.
    assert 36 <= len(panels(log)) <= 36 + 6


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_worker_holds_one_share_and_a_few_bands(workers, stages):
    a, b = values(6000, 30), values(30, 3001)
    np.save("a.npy", a)
    np.save("b.npy", b)
    with cutting({6000: 2000, 30: 10}), in_teams(bands=True):
        ct.store(product()[:20], "small.npy")  # The workers import what they need.
        before = workers.run(reset_peak)
        ct.store(product(), "c.npy", memory="72MB")
    peaks = workers.run(status, "VmHWM")
    (stage,) = stages()
    assert stage.band and stage.task_memory < 1.5 * 8 * 2000 * 3001
    assert max(peaks[x] - before[x] for x in peaks) <= stage.task_memory
    assert_same(np.load("c.npy"), a @ b)
