"""Jobs that are killed, stopped or failed, and then resumed."""

import ast
import errno
import os
import random
import resource
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import count, pairwise
from pathlib import Path
from unittest import mock

import dask
import dask.array as da
import numpy as np
import psutil
import pytest
import zarr
from forcing import forced, forced_plans, planning_with
from slow_job import lengths_of
from strategies import assert_same

import contractile as ct
from contractile.kernels import SliceLoop
from contractile.storage import Journal, intersect
from contractile.storage.formats.zarr.local_chunks import ChunkFiles
from contractile.storage.places import place


def values(*shape):
    return np.random.default_rng(shape).integers(-3, 4, shape) * 1.0


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    a, b = values(120, 96), values(96, 110)
    np.save("a.npy", a)
    np.save("b.npy", b)
    return a @ b


def start(tile, panel, pause, interval, *flags):
    script = Path(__file__).parents[1] / "slow_job.py"
    Path("log").write_text("")
    settings = map(str, (tile, panel, pause, interval))
    job = ["einsum", "ik,kj->ij", "a.npy", "b.npy", "-o", "c.npy", "--threads", "2"]
    command = [sys.executable, script, "log", *settings, *job, "--quiet", *flags]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def computed():
    return [ast.literal_eval(line) for line in Path("log").read_text().splitlines()]


def points(boxes):
    return sum(np.prod([stop - at for at, stop in box.values()]) for box in boxes)


def wait_for_panels(process, number):
    while Path("log").read_text().count("\n") < number:
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.002)


def finished_regions():
    folders = Path().glob("c.npy.*/*/journal")
    return [x for folder in folders for x in Journal(place(folder)).finished()]


def test_twenty_kills(files):
    rng, progress = random.Random(0), []
    for _ in range(20):
        finished = finished_regions()
        process = start(rng.choice([3, 4, 6]), 12, 0.004, 0.01, "--resume")
        wait_for_panels(process, rng.randint(1, 60))
        time.sleep(rng.uniform(0, 0.005))
        process.kill()
        process.communicate()
        for box in computed():
            assert not any(intersect((box["i"], box["j"]), x) for x in finished)
        progress.append(points(computed()))
        with pytest.raises(FileNotFoundError, match="unfinished"):
            ct.open("c.npy")
    assert finished_regions()
    process = start(4, 12, 0, 300, "--resume")
    assert process.communicate() == (None, "")
    assert_same(np.load("c.npy"), files)
    assert points(computed()) < 120 * 96 * 110 - sum(progress) / 2
    assert sorted(os.listdir()) == ["a.npy", "b.npy", "c.npy", "log"]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1"])
def test_a_signal_loses_no_work(files, name):
    process = start(1, 6, 0.02, 300)  # one task, so only a running sum can be kept
    wait_for_panels(process, 20)
    process.send_signal(getattr(signal, name))
    assert "--resume" in process.communicate()[1]
    assert process.returncode == 75
    before = points(computed())
    assert 0 < before < 120 * 96 * 110
    process = start(2, 4, 0, 300, "--resume")
    assert process.communicate() == (None, "")
    assert before + points(computed()) == 120 * 96 * 110
    assert_same(np.load("c.npy"), files)


@contextmanager
def failing_after(panels, error=None):
    calls, run = count(), SliceLoop.run

    def limited(*arguments, **keywords):
        if next(calls) >= panels:
            raise error or ZeroDivisionError
        run(*arguments, **keywords)

    with (
        mock.patch.object(SliceLoop, "run", limited),
        dask.config.set({"contractile.checkpoint-interval": 0}),
    ):
        yield


def every_step_kept():
    """No product or reduction is computed inside the stage that reads it."""
    return forced(materialise=lambda node: True)


def interrupted(build, target, **keywords):
    with forced_plans(5), failing_after(12), pytest.raises(ZeroDivisionError):
        ct.store(build(), target, **keywords)


X, W, V = values(23, 17), values(11, 17), values(7, 7, 7, 7)
JOBS = {
    "gram": (lambda: ct.einsum("in,jn->ij", X, X), X @ X.T),
    "bias": (lambda: ct.linear(X, W, W[:, 0]), X @ W.T + W[:, 0]),
    "scalar": (lambda: ct.einsum("ij,ij", X, X + 1), (X * (X + 1)).sum()),
    "half": (lambda: ct.linear(X, W, dtype="f2"), (X @ W.T).astype("f2")),
    "chain": (
        lambda: ct.einsum("pqrs,pi,qj->ijrs", V, V[0, 0], V[1, 1]) / 2,
        np.einsum("pqrs,pi,qj->ijrs", V, V[0, 0], V[1, 1]) / 2,
    ),
}


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("suffix", [".npy", ".zarr"])
def test_each_run_may_have_another_plan(name, suffix, tmp_path):
    build, expected = JOBS[name]
    target, failures = tmp_path / f"out{suffix}", 0
    for seed in count():
        share = forced(materialised_share=0.4 * (seed % 3 == 2))
        try:
            with forced_plans(seed), share, failing_after(1 + seed):
                ct.store(build(), target, resume=True)
            break
        except ZeroDivisionError:
            failures += 1
    assert failures
    assert_same(ct.compute(ct.open(target)), expected)
    assert os.listdir(tmp_path) == [target.name]


def test_a_symmetric_run_continues_one_that_was_not(files):
    a = np.load("a.npy")
    interrupted(lambda: ct.einsum("ik,jk", ct.open("a.npy"), ct.open("a.npy")), "c.npy")
    with forced_plans(3):
        ct.store(ct.einsum("ik,jk", "a.npy", "a.npy"), "c.npy", resume=True)
    assert_same(np.load("c.npy"), a @ a.T)


def product():
    return ct.matmul("a.npy", "b.npy")


def test_a_changed_job_is_refused_and_its_work_kept(files):
    interrupted(product, "c.npy")
    with pytest.raises(ValueError, match="dtype has changed"):
        ct.store(ct.matmul("a.npy", "b.npy", dtype="f4"), "c.npy", resume=True)
    with pytest.raises(ValueError, match="input 0 has changed"):
        ct.store(ct.matmul(ct.open("a.npy") + 1, "b.npy"), "c.npy", resume=True)
    with pytest.raises(FileExistsError, match="unfinished job"):
        ct.store(product(), "c.npy")
    result = product()
    os.rename("b.npy", "moved.npy")
    with pytest.raises(OSError, match=r"b\.npy"):
        ct.store(result, "c.npy", resume=True)
    np.save("b.npy", np.load("moved.npy") + 1)
    with pytest.raises(ValueError, match="input 1 has changed"):
        ct.store(product(), "c.npy", resume=True)
    assert list(Path().glob("c.npy.*/*/journal/*"))
    os.replace("moved.npy", "b.npy")
    ct.store(product(), "c.npy", overwrite=True)
    assert_same(np.load("c.npy"), files)


@contextmanager
def after_panels(number, action):
    calls, run = count(1), SliceLoop.run

    def acting(*arguments, **keywords):
        run(*arguments, **keywords)
        if next(calls) == number:
            action()

    with (
        mock.patch.object(SliceLoop, "run", acting),
        planning_with(lengths_of(2, 4)),
        dask.config.set(num_workers=1),
    ):
        yield


@pytest.mark.parametrize("name", ["a.npy", "a.zarr"])
def test_an_input_replaced_during_a_job_spoils_none_of_its_work(files, name):
    a = np.load("a.npy")
    ct.store(a, name, overwrite=True)
    ct.store(2 * a, f"new-{name}")
    os.utime(name if name == "a.npy" else f"{name}/zarr.json", (0, 0))

    def swap():
        for old, new in pairwise(["spare", name, f"new-{name}", "spare"]):
            os.rename(new, old)

    for run in (ct.compute, lambda x: ct.store(x, "c.npy")):
        with after_panels(20, swap), pytest.raises(OSError, match="changed during"):
            run(ct.matmul(name, "b.npy"))
        swap()
    assert finished_regions()
    ct.store(ct.matmul(name, "b.npy"), "c.npy", resume=True)
    assert_same(np.load("c.npy"), files)


def test_a_zarr_chunk_rewritten_during_a_job_is_not_published(files):
    array = zarr.create_array("a.zarr", data=np.load("a.npy"), chunks=(30, 24))
    with (
        after_panels(20, lambda: array.__setitem__(..., 1)),
        pytest.raises(OSError, match=r"a\.zarr has changed during"),
    ):
        ct.store(ct.matmul("a.zarr", "b.npy"), "c.npy")
    assert not os.path.exists("c.npy")


def test_a_zarr_array_that_vanishes_during_a_read_is_not_taken_for_zeros(files):
    zarr.create_array("a.zarr", data=np.load("a.npy"), chunks=(30, 24))
    lazy, read = ct.open("a.zarr"), ChunkFiles.read

    def late(*arguments):
        os.rename("a.zarr", "moved")
        read(*arguments)

    with (
        mock.patch.object(ChunkFiles, "read", late),
        pytest.raises(OSError, match="no such Zarr array"),
    ):
        lazy.compute()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda: ct.store(2 * product(), zarr.open_array("c.zarr")),
        lambda: os.remove("c.zarr/c/0/0"),
    ],
    ids=["written in place", "purged"],
)
def test_a_finished_output_that_was_spoilt_is_not_this_jobs(files, spoil):
    ct.store(product(), "c.zarr")
    spoil()
    with pytest.raises(FileExistsError, match="not this job's output"):
        ct.store(product(), "c.zarr", resume=True)
    ct.store(product(), "c.zarr", resume=True, overwrite=True)
    assert_same(zarr.open_array("c.zarr")[:], files)


def test_a_log_that_has_gone_does_not_cost_the_result(files):
    reader, writer = os.pipe()
    os.close(reader)
    job = ["matmul", "a.npy", "b.npy", "-o", "c.npy"]
    for status in (0, 2):  # The second time, the output exists.
        done = subprocess.run(
            [sys.executable, "-m", "contractile", *job], stderr=writer
        )
        assert done.returncode == status
    os.close(writer)
    assert_same(np.load("c.npy"), files)


def test_an_array_changed_in_memory_is_noticed(files):
    a = np.load("a.npy")
    interrupted(lambda: ct.matmul(a, "b.npy"), "c.npy")
    a[5, 5] += 1
    with pytest.raises(ValueError, match="input 0 has changed"):
        ct.store(ct.matmul(a, "b.npy"), "c.npy", resume=True)


def test_a_computed_operand_needs_a_job_id(files):
    def build():
        return ct.matmul(da.from_array(np.load("a.npy")).map_blocks(np.copy), "b.npy")

    with pytest.raises(ValueError, match="operand 0 of matmul.*job_id="):
        ct.store(build(), "c.npy", resume=True)
    interrupted(build, "c.npy", job_id="one")
    with pytest.raises(ValueError, match="job_id has changed"):
        ct.store(build(), "c.npy", resume=True, job_id="two")
    ct.store(build(), "c.npy", resume=True, job_id="one")
    assert_same(np.load("c.npy"), files)


def test_resuming_a_finished_job_computes_nothing(files):
    ct.store(product(), "c.zarr")
    with failing_after(0):
        ct.store(product(), "c.zarr", resume=True)
    assert_same(zarr.open_array("c.zarr")[:], files)


def test_the_old_output_stays_until_the_new_one_is_whole(files):
    np.save("c.npy", [1, 2])
    interrupted(product, "c.npy", overwrite=True)
    assert np.load("c.npy").tolist() == [1, 2]
    ct.store(product(), "c.npy", overwrite=True, resume=True)
    assert_same(np.load("c.npy"), files)


@pytest.mark.parametrize("target", ["c.npy", "c.zarr"])
def test_a_write_that_the_system_refuses_loses_nothing(files, target):
    ct.store(np.arange(3), target)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"cannot write.*c\.") as failure:
            ct.store(product(), target, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert failure.value.errno in (None, errno.EFBIG)
    assert ct.compute(ct.open(target)).tolist() == [0, 1, 2]
    ct.store(product(), target, overwrite=True, resume=True)
    assert_same(ct.compute(ct.open(target)), files)


def test_a_target_that_the_result_reads_is_refused(files):
    ct.store(ct.open("a.npy"), "a.zarr")
    array = zarr.open_array("a.zarr", mode="r+")
    computed = [da.from_zarr(array, inline_array=x).cumsum(0) for x in (False, True)]
    for x in (ct.open("a.zarr") * 2, *computed):
        for target in ("a.zarr", array):
            with pytest.raises(ValueError, match="which the result reads"):
                ct.store(x, target, overwrite=True)


def test_several_outputs_share_their_work(files):
    result = product()
    existing = zarr.create_array("e.zarr", shape=(120, 110), chunks=(7, 9), dtype="f8")
    spy = mock.patch.object(SliceLoop, "run", autospec=True, side_effect=SliceLoop.run)
    with spy as run:
        ct.store([result, result + 1, result], ["c.npy", "d.zarr", existing])
    assert sum("k" in call.args[2] for call in run.call_args_list) == 1
    assert_same(np.load("c.npy"), files)
    assert_same(zarr.open_array("d.zarr")[:], files + 1)
    assert_same(existing[:], files)


def test_reading_writing_and_resuming_on_an_object_store(files, s3_bucket):
    a, c = f"{s3_bucket}/job/a.zarr", f"{s3_bucket}/job/c.zarr"
    ct.store(ct.open("a.npy"), a)

    def build():
        return ct.matmul(a, "b.npy", chunks=40)

    interrupted(build, c)
    with pytest.raises((ValueError, OSError), match="unfinished"):
        ct.open(c)
    ct.store(build(), c, resume=True)
    assert_same(zarr.open_array(c)[:], files)


@pytest.mark.parametrize("again", [{"overwrite": True}, {"resume": True}])
def test_scratch_storage_elsewhere_is_not_left_behind(files, again):
    def build():
        return ct.matmul(product(), np.eye(110))

    os.mkdir("elsewhere")
    with (
        planning_with(lengths_of(2, 4)),
        every_step_kept(),
        dask.config.set({"contractile.scratch": "elsewhere"}),
        failing_after(12),
        pytest.raises(ZeroDivisionError),
    ):
        ct.store(build(), "c.npy")
    assert os.listdir("elsewhere")
    ct.store(build(), "c.npy", **again)
    assert_same(np.load("c.npy"), files)
    assert not os.listdir("elsewhere")


def test_a_signal_while_workers_start_is_a_clean_stop(files):
    job = ["matmul", "a.npy", "b.npy", "-o", "c.npy", "--workers", "2"]
    command = [sys.executable, "-m", "contractile", *job]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    while len(psutil.Process(process.pid).children(recursive=True)) < 2:
        time.sleep(0.01)
    process.terminate()
    assert len(process.communicate()[1].splitlines()) == 1
    assert process.returncode == 75
