"""The bytes that workers send each other, by their own counters."""

import os
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from distributed import Client, LocalCluster, wait
from forcing import forced, forced_plans, pipeline_behind, planning_with
from measured import reset_peak, status
from programs import random_program
from sampling import one_in, slow
from test_lost_workers import killing_workers

import contractile as ct
from contractile.driver import job
from contractile.partition import using_options
from contractile.worker import tasks
from contractile.worker.arrays import Grid
from contractile.worker.pieces import from_pieces

WORKERS = 4
TRANSFORM = "pqrs,pi,qj,rk,sl->ijkl"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def values(*shape):
    return np.random.default_rng(shape).integers(-3, 4, shape) * 1.0


def transform(n):
    """The transform of a stored tensor, and its value."""
    tensor, matrix = values(n, n, n, n), values(n, n)
    zarr.create_array("tensor.zarr", data=tensor, chunks=(1, n, n, n), compressors=None)
    given = TRANSFORM, tensor, *[matrix] * 4
    lazy = ct.einsum(TRANSFORM, ct.open("tensor.zarr"), *given[2:])
    return lazy, np.einsum(*given, optimize=True)


def sent_so_far(client):
    counts = client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total)
    return sum(counts.values())


def sent_by(client, lazy, expected, **keywords):
    """Store an array, and return the bytes that were sent with the plan."""
    plan, before = ct.explain(lazy, target="out.npy", **keywords), sent_so_far(client)
    ct.store(lazy, "out.npy", **keywords)
    np.testing.assert_array_equal(np.load("out.npy"), expected)
    return sent_so_far(client) - before, plan


def failing_in(stage):
    """Tasks of any stage with this one's equation raise."""
    usual = tasks._accumulate

    def accumulate(tile, *arguments, **keywords):
        if tile.stage.equation == stage.equation:
            raise ZeroDivisionError
        usual(tile, *arguments, **keywords)

    return mock.patch.object(tasks, "_accumulate", accumulate)


def without_stealing(client):
    stealing = client.cluster.scheduler.extensions["stealing"]
    return mock.patch.object(stealing, "move_task_request")


def in_blocks(array, chunks):
    return da.from_array(array, chunks, name=False).map_blocks(np.copy).persist()


@contextmanager
def hosts_behind_slow_links(count):
    """Plan as if storage too were far, so that no task would read all of a file."""
    usual = job.find_resources

    def apart(*arguments):
        return replace(usual(*arguments), hosts=count, workers=count)

    with (
        mock.patch.object(job, "find_resources", apart),
        dask.config.set({"contractile.link-rate": "1MB"}),
    ):
        yield


def tiles_of(lengths):
    """Tiles with the length that is given for a loop's size, and otherwise whole."""
    return planning_with(lambda sizes: [tuple(lengths.get(n, n) for n in sizes)] * 3)


class TestInOneProcess:
    @pytest.fixture(scope="class")
    @classmethod
    def workers(cls):
        """Workers in this process, which send over TCP as any others do."""
        with (
            LocalCluster(
                n_workers=WORKERS,
                threads_per_worker=1,
                processes=False,
                memory_limit=None,
                protocol="tcp",
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                worker_dashboard_address="127.0.0.1:0",
            ) as cluster,
            Client(cluster) as client,
            dask.config.set({"contractile.compiled": False}),
        ):
            yield client

    def test_the_transform_sends_its_intermediate_about_once(self, workers):
        lazy, expected = transform(32)
        with hosts_behind_slow_links(WORKERS), without_stealing(workers):
            sent, plan = sent_by(workers, lazy, expected, memory="200MB")
        assert 0.5 * lazy.nbytes <= sent <= 1.5 * lazy.nbytes
        assert 0.7 * lazy.nbytes <= plan.bytes_sent <= lazy.nbytes

    def test_many_tasks_go_to_the_few_blocks_that_they_read(self, workers):
        array = values(400, 1200)
        held = in_blocks(array, (100, -1))
        wait(held)
        with tiles_of({400: 100, 1200: 150}), without_stealing(workers):
            sent, _ = sent_by(workers, ct.asarray(held) * 2, array * 2)
        assert sent < array.nbytes / 10

    def test_scratch_cells_suit_both_stages_and_a_later_run(self, workers):
        lazy, expected = transform(32)
        with hosts_behind_slow_links(8):
            with forced(materialised_share=0):
                stored = {"target": "out.npy", "memory": "200MB"}
                first, last = pipeline_behind(ct.explain, lazy, **stored).stages
                with failing_in(last), pytest.raises(ZeroDivisionError):
                    ct.store(lazy, "out.npy", memory="200MB")
            assert first.bytes_read == last.bytes_read == lazy.nbytes
            assert first.tasks >= WORKERS
            assert first.stage_ir.results[0].sink.cells[0] < 16  # The usual side.
            # With room for blocks, a new job would need no scratch storage.
            with failing_in(first):
                ct.store(lazy, "out.npy", memory="300MB", resume=True)
        np.testing.assert_array_equal(np.load("out.npy"), expected)

    def test_a_worker_adds_its_partial_sums_before_it_sends_any(self, workers):
        a, b = values(300, 960), values(960, 200)
        np.save("a.npy", a)
        np.save("b.npy", b)
        with tiles_of({960: 30}), without_stealing(workers):
            lazy = ct.matmul("a.npy", "b.npy")
            sent, plan = sent_by(workers, lazy, a @ b)
        assert plan.bytes_sent == (WORKERS - 1) * lazy.nbytes
        assert sent == pytest.approx(plan.bytes_sent, rel=0.05)

    @pytest.mark.parametrize(
        "program",
        [
            lambda x: x * 2,
            slow(lambda x: x[::-1] * 2),
            lambda x: x.reshape(20, 32, 800) * 2,
        ],
        ids=["map", "slice", "reshape"],
    )
    def test_rows_that_are_read_by_columns_move_about_once(self, workers, program):
        x = values(640, 800)
        lazy = program(ct.asarray(in_blocks(x, (80, 800))))
        with tiles_of({800: 100}), without_stealing(workers):
            sent, _ = sent_by(workers, lazy, program(x))
        assert sent <= 1.5 * x.nbytes

    @pytest.mark.parametrize("seed", one_in(32, range(32)))
    def test_random_programs_on_pieces_of_any_size(self, workers, seed):
        program = random_program(seed)
        inputs = [
            in_blocks(x, [-(-n // 2) for n in x.shape]) if x.ndim and x.size else x
            for x in program.inputs
        ]
        results = program(map(ct.asarray, inputs))
        with forced_plans(seed), using_options(saved_by_a_piece=1):
            program.check(ct.compute(*results))

    def test_a_block_of_the_wrong_shape_is_refused_before_it_is_cut(self, workers):
        rows = da.zeros((640, 800), chunks=(80, 800))
        wrong = rows.map_blocks(lambda x: np.vstack([x, x]), dtype=float).persist()
        with tiles_of({800: 100}), pytest.raises(ValueError, match="its chunks say"):
            ct.compute(ct.asarray(wrong) * 2)


def test_a_task_cannot_read_outside_its_pieces():
    grid, part = Grid([(4,), (6,)]), ((0, 4), (2, 4))
    source = from_pieces(grid, np.dtype(float), [((0, 0), part)], values(4, 2))
    np.testing.assert_array_equal(source.view(((1, 3), (3, 4))), values(4, 2)[1:3, 1:])
    with pytest.raises(KeyError, match="was not given"):
        source.view(((0, 4), (1, 3)))


@pytest.mark.slow
@pytest.mark.parametrize("after", [3, 12], ids=["while making", "while reading"])
def test_an_exchange_survives_a_killed_worker(client, after, tmp_path):
    x, a, b = values(640, 30), values(30, 800), values(50, 640)
    np.save("x.npy", x)
    lazy = ct.matmul(b, np.maximum(ct.matmul("x.npy", a), 0))

    def lengths(sizes):
        cuts = {640: 80} if 30 in sizes else {800: 100}
        return [tuple(cuts.get(n, n) for n in sizes)] * 3

    with (
        planning_with(lengths, materialise=lambda node: node.shape == (640, 800)),
        killing_workers(client, 1, tmp_path / "log", after),
    ):
        ct.store(lazy, "out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), b @ np.maximum(x @ a, 0))


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="needs Linux")
def test_the_transform_on_32_processes():
    lazy, expected = transform(80)
    with (
        dask.config.set({"contractile.compiled": False}),
        ct.cluster(workers=32, threads=1, memory="200MB") as client,
    ):
        idle = client.run(reset_peak)
        sent, plan = sent_by(client, lazy, expected)
        peaks = client.run(status, "VmHWM")
    growth = max(peaks[x] - idle[x] for x in idle)
    assert 0.5 * lazy.nbytes <= sent <= 2 * lazy.nbytes
    assert sent == pytest.approx(plan.bytes_sent, rel=0.3)
    assert growth <= plan.peak_memory


@pytest.mark.parametrize("n", [48, slow(96), slow(160)])
def test_the_plan_for_32_workers_sends_the_intermediate_once(n):
    np.lib.format.open_memmap("tensor.npy", "w+", float, (n,) * 4)
    lazy = ct.einsum(TRANSFORM, ct.open("tensor.npy"), *[values(n, n)] * 4)
    plan = ct.explain(lazy, target="out.npy", workers=32, threads=1, memory="4GB")
    assert plan.bytes_read == lazy.nbytes
    assert 0 < plan.bytes_sent <= lazy.nbytes


@pytest.mark.parametrize("axis", [0, slow(3)])
def test_the_axis_that_is_stored_in_chunks_is_summed_last(axis):
    chunks = tuple(1 if n == axis else 64 for n in range(4))
    zarr.create_array("tensor.zarr", shape=(64,) * 4, chunks=chunks, dtype=float)
    lazy = ct.einsum(TRANSFORM, ct.open("tensor.zarr"), *[values(64, 64)] * 4)
    with dask.config.set({"contractile.link-rate": "4MB"}):
        plan = ct.explain(lazy, target="out.npy", workers=8, threads=1, memory="1GB")
    assert plan.bytes_read + plan.bytes_sent <= 2 * lazy.nbytes


@pytest.mark.slow
def test_the_transform_on_8000_cores_takes_two_passes():
    n = 500
    np.lib.format.open_memmap("tensor.npy", "w+", float, (n,) * 4)
    lazy = ct.einsum(TRANSFORM, ct.open("tensor.npy"), *[values(n, n)] * 4)
    plan = ct.explain(lazy, target="out.npy", workers=1000, threads=8, memory="16GB")
    assert plan.bytes_read + plan.bytes_sent <= 2.1 * lazy.nbytes
