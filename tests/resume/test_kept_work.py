"""What a stop keeps of a program, and what tells one job from another."""

import os
import random
import subprocess
import sys
from itertools import count
from pathlib import Path

import dask
import numba
import numpy as np
import pytest
from forcing import forced, forced_plans, planning_with, stages_of
from programs import random_program
from slow_job import lengths_of
from strategies import assert_same
from test_resuming import (
    computed,
    every_step_kept,
    failing_after,
    points,
    values,
    wait_for_panels,
)
from test_stored_formats import counting
from whole_programs import (
    check,
    check_stored_selections,
    from_files,
    neighbours,
    save_inputs,
)

import contractile as ct

TESTS = Path(__file__).parents[1]
BOTH = {"resume": True, "overwrite": True}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def python(code):
    paths = os.pathsep.join([str(TESTS), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-c", f"import contractile as ct, numpy as np\n{code}"]
    environment = os.environ | {"PYTHONPATH": paths}
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)


def stopped_by_sigterm(result, target, panels):
    """Store on slow panels, all in one task. Gives those that were computed."""
    Path("log").write_text("")
    process = python(f"""
import os, forcing, slow_job, whole_programs
from contractile.kernels import SliceLoop
SliceLoop.run = slow_job.noting(SliceLoop.run, os.open("log", os.O_WRONLY), 0.02)
with forcing.planning_with(slow_job.lengths_of(1, 4)):
    ct.store({result}, {target!r}, resume=True)
""")
    wait_for_panels(process, panels)
    process.terminate()
    assert "KeyboardInterrupt" in process.communicate()[1]
    return computed()


def test_sums_beneath_a_map_are_kept():
    tall = values(400, 24)
    ct.store(tall, "tall.zarr")
    result = 'ct.einsum("ni,nj->ij", *[ct.open("tall.zarr") - 0.25] * 2) / 7'
    before = points(stopped_by_sigterm(result, "o.zarr", 20))
    with counting() as work:
        ct.store(eval(result), "o.zarr", resume=True)
    assert before + work() == 400 * 24 * 24
    expected = (tall - 0.25).T @ (tall - 0.25) / 7
    assert_same(ct.compute(ct.open("o.zarr")), expected)


def test_a_reduction_that_is_stopped_does_not_start_again():
    save_inputs(neighbours)
    result = "whole_programs.from_files(whole_programs.neighbours)"
    before = points(stopped_by_sigterm(result, "o.npy", 5))
    with counting() as work:
        ct.store(from_files(neighbours), "o.npy", resume=True)
    assert 0 < work() == 30 * 900 - before
    check(neighbours, "o.npy")


@pytest.mark.parametrize("spilling", [False, True])
def test_selections_are_stored_and_then_left_as_they_are(spilling):
    check_stored_selections(spilling)
    written = os.stat("0.npy").st_mtime_ns
    x = ct.open("x.npy")
    again = [x[x > 0.2], np.argwhere(x > 0.2), *np.nonzero(x > 0.9), x[x > 2]]
    ct.store(again, ["0.npy", "1.npy", "2.zarr", "3.npy", "4.npy"], resume=True)
    assert os.stat("0.npy").st_mtime_ns == written


def test_an_early_stage_in_memory_is_not_repeated():
    a, b, c = values(12, 9), values(9, 14), values(14, 10)

    def build():
        return ct.matmul(ct.matmul(a, b), c)

    with planning_with(lengths_of(2, 2)), every_step_kept():
        assert stages_of(build())[0].keepings == ("memory",)
        with failing_after(8), pytest.raises(ZeroDivisionError):
            ct.store(build(), "o.npy")
    with every_step_kept(), counting() as work:
        ct.store(build(), "o.npy", resume=True)
    assert work() == 12 * 14 * 10
    assert_same(np.load("o.npy"), a @ b @ c)


def test_an_intermediate_in_scratch_is_used_by_a_plan_that_needs_none():
    a, b, c = values(12, 9), values(9, 14), values(14, 10)

    def build():
        return ct.matmul(np.abs(ct.matmul(a, b)), c)

    with (
        planning_with(lengths_of(2, 2)),
        every_step_kept(),
        forced(materialised_share=0),
        failing_after(6),
        pytest.raises(ZeroDivisionError),
    ):
        ct.store(build(), "o.npy")
    with counting() as work:
        ct.store(build(), "o.npy", resume=True)
    assert 12 * 14 * 10 < work() < 12 * 14 * (10 + 9 / 2)
    assert_same(np.load("o.npy"), np.abs(a @ b) @ c)


@pytest.mark.parametrize(
    "program",
    [
        lambda x: x - x.sum(axis=1, keepdims=True),
        lambda x: x + x.T,
        lambda x: (np if type(x) is np.ndarray else ct).cross(x[:, :3], x[:, 3:6]) + 1,
    ],
    ids=["sum", "transpose", "cross"],
)
def test_a_plan_that_cuts_nothing_continues_one_that_did(program):
    x = values(12, 12)
    for panels in (1, 3):
        with (
            planning_with(lengths_of(4, 4)),
            dask.config.set(num_workers=1),
            failing_after(panels),
            pytest.raises(ZeroDivisionError),
        ):
            ct.store(program(ct.asarray(x)), "o.npy", overwrite=True)
        ct.store(program(ct.asarray(x)), "o.npy", resume=True)
        assert_same(np.load("o.npy"), program(x))


@pytest.mark.parametrize("seed", range(25))
def test_random_programs_survive_stops_on_any_plans(seed):
    program, rng = random_program(seed), random.Random(seed)
    results = program(map(ct.asarray, program.inputs))
    targets = [f"{n}{rng.choice(['.npy', '.npy', '.zarr'])}" for n in program.results]
    for run in count():
        share = forced(materialised_share=rng.choice([0, 0.4]))
        plans = forced_plans(rng.random())
        if rng.random() < 0.3:
            plans = planning_with(lengths_of(1, 1))
        try:
            with plans, share, failing_after(rng.randint(1, 4 * 3**run)):
                ct.store(results, targets, resume=True)
            break
        except ZeroDivisionError:
            continue
    program.check(ct.compute(ct.open(x)) for x in targets)
    assert sorted(os.listdir()) == sorted(targets)


def test_swapped_targets_get_their_own_results():
    p, q = (ct.matmul(values(5, n), values(n, 5)) for n in (3, 4))
    ct.store([p, q], ["x.npy", "y.npy"], resume=True)
    ct.store([p, q], ["y.npy", "x.npy"], **BOTH)
    assert_same(np.load("y.npy"), ct.compute(p))
    assert_same(np.load("x.npy"), ct.compute(q))


def test_a_writable_memory_map_needs_a_job_id():
    ones = np.lib.format.open_memmap("m.npy", "w+", "f8", (600, 600))
    ones[...] = 1
    with pytest.raises(ValueError, match="may be written to.*job_id="):
        ct.store(ct.matmul(ones, np.ones(600)), "o.npy", **BOTH)
    for job_id, value in (("one", 1), ("two", 5)):
        ones[300] = value
        ones.flush()
        ct.store(ct.matmul(ones, np.ones(600)), "o.npy", job_id=job_id, **BOTH)
        assert np.load("o.npy")[300] == 600 * value


def test_a_ufunc_of_the_users_needs_a_job_id():
    x = ct.asarray(np.arange(4.0))
    for factor in (2, 3):
        scaled = numba.vectorize(["f8(f8)"])(eval(f"lambda x: x * {factor}")).ufunc
        with pytest.raises(ValueError, match="not NumPy's.*job_id="):
            ct.store(scaled(x), "o.npy", **BOTH)
        ct.store(scaled(x), "o.npy", job_id=str(factor), **BOTH)
        assert_same(np.load("o.npy"), np.arange(4.0) * factor)


@pytest.mark.parametrize("opened", ['ct.open("g.zarr")', 'da.from_zarr("g.zarr")'])
def test_another_process_resumes_the_same_program(opened):
    g = values(40, 12)
    ct.store(g, "g.zarr")
    result = f'ct.einsum("ni,nj->ij", *[(g := {opened}).clip(0, g.max() / 2)] * 2)'
    process = python(f"""
import dask.array as da, forcing, slow_job, test_resuming
with forcing.planning_with(slow_job.lengths_of(1, 2)), test_resuming.failing_after(6):
    ct.store({result}, "o.npy", resume=True, job_id="one")
""")
    assert "ZeroDivisionError" in process.communicate()[1]
    assert Path("o.npy.partial").exists()
    lazy = eval(result, {"ct": ct, "da": dask.array})
    ct.store(lazy, "o.npy", resume=True, job_id="one")
    assert_same(np.load("o.npy"), g.clip(0, 1.5).T @ g.clip(0, 1.5))
