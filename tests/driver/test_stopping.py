"""A signal stops a job promptly, whatever its kernels do, and keeps its totals."""

import signal
import subprocess
import sys
import time
from math import prod
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from forcing import forced_plans, planning_with
from programs import random_program

import contractile as ct
from contractile.driver import watching
from contractile.driver.watching import JobWatch
from contractile.kernels import SliceLoop, Workspace, interrupts
from contractile.kernels.llvm import gemm_calls
from contractile.kernels.numpy import dots, long_products, matmul
from contractile.worker import checkpoints

# The promise is 2 s. Left alone, each job's first panel takes several times this.
GENEROUS_SECONDS = 6


def appears(path, seconds):
    deadline = time.monotonic() + seconds
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    return path.exists()


@pytest.mark.parametrize(
    ("arguments", "number"),
    [
        (["sines"], signal.SIGINT),
        (["sines", "numpy", "store"], signal.SIGTERM),
        (["sines", "workers", "store"], signal.SIGINT),
        (["one loop"], signal.SIGINT),
        (["a tape"], signal.SIGINT),
        (["BLAS"], signal.SIGINT),
        (["no BLAS", "numpy"], signal.SIGINT),
    ],
    ids=lambda x: "-".join(x) if isinstance(x, list) else x.name,
)
def test_a_signal_stops_a_long_panel(arguments, number, tmp_path):
    script = Path(__file__).parents[1] / "long_jobs.py"
    with subprocess.Popen([sys.executable, script, *arguments], cwd=tmp_path) as job:
        try:
            assert appears(tmp_path / "begun", 120)
            time.sleep(0.5)
            job.send_signal(number)
            assert appears(tmp_path / "stopped", GENEROUS_SECONDS)
            assert job.wait(30) == 0
        finally:
            job.kill()


def stopping_in(panel, log, patience=True):
    """Return a ``SliceLoop.run`` that is stopped in that panel, after it has added.

    Without ``patience``, the panel is interrupted even if it is meant to finish.
    """
    run = SliceLoop.run

    def stopped(self, fetch, box, out, *, add):
        run(self, fetch, box, out, add=add)
        finishing = any(state.finishing for state in watching._STATES.values())
        if len(log) == panel and not (finishing and patience):
            interrupts.current().request()
            interrupts.check()
        log.append(box)

    return stopped


def stop_and_resume(result, path, panel, copied=False, patience=True, panels=(3, 3)):
    """Return the boxes that were added before a stop in that panel, and after it."""
    first, second = [], []
    with (
        planning_with(lambda sizes: (tuple(sizes), panels, panels)),
        mock.patch.object(checkpoints, "_TINY_BYTES", 1000 * copied),
        mock.patch.object(checkpoints, "_COPIED_BYTES_PER_SECOND", 0),
    ):
        with (
            mock.patch.object(SliceLoop, "run", stopping_in(panel, first, patience)),
            mock.patch.object(JobWatch, "stopping", lambda _: len(first) > panel),
            pytest.raises(interrupts.StoppingError),
        ):
            ct.store(result, path, resume=True)
        with mock.patch.object(SliceLoop, "run", stopping_in(None, second)):
            ct.store(result, path, resume=True)
    return first, second


def points(boxes):
    return sum(prod(b - a for a, b in box.values()) for box in boxes)


VALUES = np.random.default_rng(0).integers(1, 9, (6, 9)) * 1.0
REDUCTIONS = ["sum", "argmax", "var", "prod"]


@pytest.mark.parametrize("panel", [1, 2, 3, 4])
@pytest.mark.parametrize("copied", [True, False])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_half_added_panel_is_undone_and_the_others_are_kept(
    name, copied, panel, tmp_path
):
    result, path = getattr(ct.asarray(VALUES), name)(1), tmp_path / "out.npy"
    first, second = stop_and_resume(result, path, panel, copied)
    np.testing.assert_allclose(np.load(path), getattr(VALUES, name)(1), 1e-14)
    # The fourth panel is the first of its rows, and can be undone without a copy.
    assert len(first) == (panel if copied or panel == 3 else panel + 1)
    assert len(first) + len(second) == 6


@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_long_panel_of_large_totals_stops_between_its_parts(name, tmp_path):
    result, path = getattr(ct.asarray(VALUES), name)(1), tmp_path / "out.npy"
    with mock.patch.object(checkpoints, "_PART_SECONDS", 1e-12):
        first, second = stop_and_resume(result, path, 1)
    np.testing.assert_allclose(np.load(path), getattr(VALUES, name)(1), 1e-14)
    assert points(first) == 9 + 3
    assert points(first + second) == VALUES.size


@pytest.mark.parametrize(("panel", "again"), [(2, 6), (5, 3)])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_part_that_overruns_the_wait_loses_only_its_rows(
    name, panel, again, tmp_path
):
    result, path = getattr(ct.asarray(VALUES), name)(1), tmp_path / "out.npy"
    _, second = stop_and_resume(result, path, panel, patience=False)
    np.testing.assert_allclose(np.load(path), getattr(VALUES, name)(1), 1e-14)
    assert len(second) == again


def test_the_wait_for_a_part_is_bounded_whatever_other_jobs_have_run():
    watch = JobWatch("a long job", 300)
    with pytest.raises(interrupts.StoppingError), watch.running(1), watch.finishing():
        for number in range(300):
            watching.status(f"job {number}")
        began = time.monotonic()
        watching.status("a long job", stop=True)
        while time.monotonic() < began + GENEROUS_SECONDS:
            interrupts.check()
            time.sleep(0.01)
    assert time.monotonic() - began > 1


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("small_result", [0, 2**20])
@pytest.mark.parametrize("dtype", "fdD")
def test_a_long_product_is_the_sum_of_its_parts(dtype, small_result, compiled):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-4, 5, x).astype(dtype) for x in [(3, 70, 50), (1, 50, 41)])
    with (
        mock.patch.dict(long_products._MOST_POINTS, {dtype: 20_000}),
        mock.patch.object(matmul, "_SMALL_RESULT_BYTES", small_result),
    ):
        for right, add in [(b, False), (b, compiled), (a.mT, False)]:
            out = np.ones((a @ right).shape, dtype)
            if compiled:
                gemm_calls.multiply(a, right, out, add, Workspace(), right is not b)
            else:
                matmul.multiply(a, right, out)
            np.testing.assert_array_equal(out, a @ right + add)


def test_a_long_einsum_is_made_of_its_parts():
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-4, 5, x) for x in [(30, 1, 7), (1, 21, 7)])
    out = np.empty((21, 30), a.dtype)
    with mock.patch.object(dots, "_MOST_POINTS", 100):
        dots.einsum([a, b], [[0, 1, 2]] * 2, out, [1, 0])
    np.testing.assert_array_equal(out, (a * b).sum(2).T)


def test_random_programs_in_parts_of_panels(tmp_path):
    parts_of, divided = checkpoints.Checkpointer.parts_of, []

    def counting(*arguments):
        divided.append(len(parts := parts_of(*arguments)) > 1)
        return parts

    for seed in range(25):
        program = random_program(seed)
        paths = [tmp_path / f"{seed}-{n}.npy" for n in range(len(program.results))]
        with (
            forced_plans(seed),
            mock.patch.multiple(checkpoints, _TINY_BYTES=0, _PART_SECONDS=1e-12),
            mock.patch.object(checkpoints, "_COPIED_BYTES_PER_SECOND", 0),
            mock.patch.object(checkpoints.Checkpointer, "parts_of", counting),
        ):
            ct.store(program(map(ct.asarray, program.inputs)), paths)
        program.check(map(np.load, paths))
    assert any(divided)
