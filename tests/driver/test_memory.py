"""The memory promise, by measuring a process."""

import json
import re
import shutil
import subprocess
import sys
import time
import warnings
from dataclasses import replace
from pathlib import Path
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import zarr
from budgeted import Usage
from distributed import wait
from forcing import pipeline_behind
from measured import JOBS, reset_peak, run_tiny_job, status
from sampling import one_in, slow
from strategies import assert_same

import contractile as ct
from contractile.driver import explain_store
from contractile.scheduler_config import find_resources
from contractile.worker.arrays import ArrayTarget

BUDGET = 48_000_000
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def values(*shape, dtype="f8"):
    return np.random.default_rng(shape).integers(-2, 3, shape, "int8").astype(dtype)


def standardised(g, mean, sd):
    z = (g - mean) / sd
    return z.T @ z


def transformed(v, c):
    return np.einsum("pqrs,pi,qj,rk,sl->ijkl", v, c, c, c, c, optimize=True)


# The operands, whose values are small integers so that results are exact, and NumPy.
CASES = {
    "product": (lambda: [values(2000, 8000), values(8000, 1900)], np.matmul),
    "gram": (lambda: [values(250_000, 256, dtype="f4")], lambda x: x.T @ x),
    "transform": (lambda: [values(75, 75, 75, 75), values(75, 60)], transformed),
    "bilinear": (
        lambda: [values(500_000, 32), values(500_000, 30), values(6, 32, 30)],
        lambda x, y, w: np.stack([((x @ each) * y).sum(1) for each in w], 1),
    ),
    "cross": (lambda: [values(5_100_000, 3), values(5_100_001, 3)[1:]], np.cross),
    "narrow": (
        lambda: [values(1_900_000, 128, dtype="i1"), *np.full((2, 128), 2, "f4")],
        standardised,
    ),
    "integer": (
        lambda: [values(950_000, 64, dtype="i4")],
        lambda x: (x.T * 1.0 @ x).astype("int64"),
    ),
    "scaled": (lambda: [values(6000, 40), values(40, 5100)], lambda a, b: a @ b / 4),
    "chained": (lambda: [values(6000, 40), values(40, 5100)], lambda a, b: a @ b @ b.T),
    "sparse": (
        lambda: [values(8000, 4000), np.eye(100, 4000) + np.eye(100, 4000, 2000)],
        lambda x, w: x @ w.T,
    ),
}
FROM_EVERY_FORM = ("product", "gram", "transform", "bilinear", "cross", "narrow")


def saved(array, form, path):
    if form == "zarr":
        side = max(1, round((2**20 / array.itemsize) ** (1 / array.ndim)))
        chunks = [min(side, n) for n in array.shape]
        chunks[0] = max(1, 2**20 // array.itemsize // int(np.prod(chunks[1:])))
        zarr.create_array(path.with_suffix(".zarr"), data=array, chunks=chunks)
        return str(path.with_suffix(".zarr"))
    np.save(path, np.asfortranarray(array) if form == "fortran" else array)
    return f"{'=' * (form == 'memory')}{path}.npy"


@linux_only
@pytest.mark.parametrize(
    ("name", "form"),
    [
        *(
            (name, form) if (n + m) % 3 == 2 else slow((name, form))
            for n, name in enumerate(FROM_EVERY_FORM)
            for m, form in enumerate(("c", "fortran", "zarr"))
        ),
        *((name, "c") for name in CASES if name not in FROM_EVERY_FORM),
        ("transform", "memory"),
    ],
)
def test_a_job_of_five_times_the_budget_stays_inside_it(name, form, tmp_path):
    make, reference = CASES[name]
    arrays = make()
    paths = [saved(x, form, tmp_path / str(n)) for n, x in enumerate(arrays)]
    output = tmp_path / ("out.zarr" if form == "zarr" else "out.npy")
    script = Path(__file__).parents[1] / "measured.py"
    command = [sys.executable, script, name, str(BUDGET), output, *paths]
    found = json.loads(subprocess.check_output(command))
    assert found["peak"] <= found["planned"] <= BUDGET, found["plan"]
    assert_same(ct.compute(ct.open(output)), reference(*arrays))
    # These two are large only on the way.
    data = (
        6000 * 5100 * 8
        if name in ("scaled", "chained")
        else sum(x.nbytes for x in arrays)
    )
    assert data >= 5 * BUDGET
    assert not list(tmp_path.rglob("*contractile*")), "scratch storage is left"
    shutil.rmtree(tmp_path)  # pytest would keep gigabytes


def watch_workers(client, output):
    """A function that gives the workers' highest peak, above a tiny job's."""
    for worker in client.nthreads():
        tiny = client.submit(
            run_tiny_job, np.eye(2), output, workers=worker, pure=False
        )
        tiny.result()
    before = client.run(reset_peak)
    return lambda: max(n - before[x] for x, n in client.run(status, "VmHWM").items())


@linux_only
@pytest.mark.parametrize(
    ("name", "form"),
    [
        *(("product", "zarr"), ("gram", "fortran"), slow(("transform", "c"))),
        *(slow(("narrow", "zarr")), ("chained", "c"), ("bilinear", "memory")),
    ],
)
def test_workers_stay_inside_the_budget(client, name, form, tmp_path):
    make, reference = CASES[name]
    arrays = operands = make()
    if form != "memory":
        paths = [saved(x, form, tmp_path / str(n)) for n, x in enumerate(arrays)]
        operands = [ct.open(path) for path in paths]
    result, output = JOBS[name](*operands), tmp_path / "out.zarr"
    plan = explain_store(result, output, memory=BUDGET, overwrite=False, resume=False)
    peak = watch_workers(client, output)
    ct.store(result, output, memory=BUDGET)
    assert peak() <= plan.peak_memory <= BUDGET, plan
    assert_same(zarr.open_array(output)[...], reference(*arrays))
    shutil.rmtree(tmp_path)


@linux_only
@pytest.mark.parametrize(("threads", "symmetric"), one_in(2, [(2, True), (1, False)]))
def test_tiles_do_not_pile_up_on_workers_for_a_slow_driver(
    threads, symmetric, tmp_path, monkeypatch
):
    a, write = values(7800, 8), ArrayTarget.write
    b = a if symmetric else a + 1

    def slowly(target, region, tile):
        time.sleep(tile.nbytes / 5e8)
        write(target, region, tile)

    monkeypatch.setattr(ArrayTarget, "write", slowly)
    with ct.cluster(workers=2, threads=threads) as client:
        peak = watch_workers(client, tmp_path / "out.npy")
        result = ct.einsum("ik,jk->ij", a, b, memory=BUDGET)
        found = ct.compute(result)
        assert peak() <= ct.explain(result).peak_memory <= BUDGET
    assert found.nbytes > 2 * 5 * BUDGET
    assert np.array_equal(found, a @ b.T)


@linux_only
@pytest.mark.parametrize(
    ("hosts", "memory", "home"),
    one_in(
        3, [(1, BUDGET, "stored"), (2, BUDGET, "stored"), (1, 500_000_000, "tasks")]
    ),
)
def test_copies_of_persisted_blocks_count(client, hosts, memory, home, tmp_path):
    a, b, output = values(3000, 3100), values(3100, 2900), tmp_path / "out.zarr"
    x, y = (spread(client, each, (500, 400)) for each in (a, b))
    result = ct.matmul(x, y)
    with on_hosts(hosts):
        plan = pipeline_behind(
            explain_store, result, output, memory=memory, overwrite=False, resume=False
        )
        assert plan.stages[0].stage_ir.inputs[0].layout.home == home
        peak = watch_workers(client, output)
        ct.store(result, output, memory=memory)
    assert peak() <= plan.peak_memory <= memory, plan
    assert_same(zarr.open_array(output)[...], a @ b)


@pytest.mark.parametrize("narrow", one_in(2, [False, True]))
def test_persisted_blocks_on_hosts_that_share_no_scratch(client, narrow, tmp_path):
    a, zeros = values(1800, 1400), tmp_path / "zeros.npy"
    np.save(zeros, 0 * a)
    x = spread(client, a, ((100, 200, *[150] * 10), (50, *[150] * 9)))  # uneven
    left = x + ct.open(zeros) if narrow else x
    result = ct.matmul(left, spread(client, a.T + 1, 200), memory="20MB")
    with on_hosts(2):
        assert "keep the blocks" in " ".join(str(ct.explain(result)).split())
        assert_same(ct.compute(result), a @ (a.T + 1))
        with dask.config.set({"contractile.scratch": tmp_path}):
            assert "promise" not in str(ct.explain(result))
            assert_same(ct.compute(result), a @ (a.T + 1))
    assert list(tmp_path.iterdir()) == [zeros]


def spread(client, array, chunks):
    lazy = da.from_array(array.astype("i1"), chunks).astype(array.dtype)
    with warnings.catch_warnings(action="ignore"):  # about a large graph
        persisted = client.persist(lazy)
    wait(persisted)
    return persisted


def on_hosts(count):
    """Plan as if the workers were on so many hosts."""

    def found(memory):
        return replace(find_resources(memory), hosts=count)

    return mock.patch("contractile.driver.job.find_resources", found)


def test_the_call_accepts_a_budget_that_needs_scratch_storage(tmp_path):
    v, c = values(64, 64, 64, 64), values(64, 64)
    np.save(tmp_path / "v.npy", v)
    with ct.cluster(workers=2, threads=4, memory="100MB"):
        ct.store(JOBS["transform"](tmp_path / "v.npy", c), tmp_path / "out.npy")
    assert_same(np.load(tmp_path / "out.npy"), transformed(v, c))


def test_a_budget_that_is_too_small_is_refused_with_the_smallest(tmp_path):
    a = values(1200, 1200)
    zarr.create_array(tmp_path / "a.zarr", data=a, chunks=(600, 600))
    result = ct.matmul(tmp_path / "a.zarr", a)
    with pytest.raises(ValueError, match="store: .*1 MB is too small") as refusal:
        ct.store(result, tmp_path / "out.npy", memory="1MB")
    smallest = int(re.search(r"memory='(\d+)MB'", str(refusal.value))[1])
    assert [path.name for path in tmp_path.iterdir()] == ["a.zarr"]
    with pytest.raises(ValueError, match="too small"):
        ct.store(result, tmp_path / "out.npy", memory=f"{smallest - 1}MB")
    ct.store(result, tmp_path / "out.npy", memory=f"{smallest}MB")
    assert_same(np.load(tmp_path / "out.npy"), a @ a)


def test_the_budget_of_the_call_holds_for_the_driver():
    x = np.ones((3000, 3000), "int8")
    assert ct.explain(ct.matmul(x, x.T, dtype="f8")).peak_memory > 60e6
    assert ct.explain(ct.matmul(x, x.T, dtype="f8", memory="30MB")).peak_memory <= 30e6
    with dask.config.set({"contractile.memory": "20MB"}):
        assert ct.explain(ct.matmul(x, x.T, dtype="f8")).peak_memory <= 20e6


def test_the_compiler_is_left_out_of_a_small_budget():
    a = np.broadcast_to(1.0, (10**7, 3))
    assert "cross (compiled)" in str(ct.explain(ct.cross(a, a, memory="2GB")))
    assert "cross (NumPy)" in str(ct.explain(ct.cross(a, a, memory="100MB")))


def test_a_result_too_large_for_the_machine_points_to_store():
    x = np.ones(10**7)
    with pytest.raises(MemoryError, match=r"800 TB.*contractile\.store"):
        ct.compute(ct.einsum("i,j->ij", x, x))


def test_the_plan_names_an_operand_outside_the_promise():
    x = da.from_array(np.ones((4, 4)), chunks=2)
    assert "promise" not in str(ct.explain(ct.matmul(x, (x + 1).T)))
    words = " ".join(str(ct.explain(ct.matmul(x, x.cumsum(0)))).split())
    assert "operand 1 of matmul, shape (4, 4), is outside the memory promise" in words


def test_scratch_storage_is_used_and_removed(tmp_path):
    a, b, order = values(2000, 20), values(20, 2000), np.arange(20000) * 7 % 2000
    result = ct.matmul(ct.matmul(a, b)[order], a, memory="20MB")
    assert ct.explain(result).scratch_bytes == 8 * 2000 * 2000
    with dask.config.set({"contractile.scratch": tmp_path}):
        before = tmp_path.stat().st_mtime_ns
        assert_same(ct.compute(result), (a @ b @ a)[order])
    assert tmp_path.stat().st_mtime_ns > before
    assert not list(tmp_path.iterdir())


def test_the_smallest_budget_on_a_cluster_is_enough_for_a_sane_plan(client):
    a, b = values(1001, 1001), values(1001, 300)
    result = ct.matmul(ct.matmul(a, b), b[0])
    with pytest.raises(ValueError, match="too small") as refusal:
        ct.compute(result, memory="1MB")
    smallest = re.search(r"memory='(\d+MB)'", str(refusal.value))[1]
    with dask.config.set({"contractile.memory": smallest}):
        assert ct.explain(result).tasks < 1000
        assert_same(ct.compute(result), a @ b @ b[0])


def test_a_zarr_array_in_memory_needs_no_room_for_requests():
    result = ct.matmul(zarr.array(np.ones((10, 10))), np.ones(10), memory="20MB")
    assert_same(ct.compute(result), np.full(10, 10.0))


@pytest.mark.parametrize("form", ["csr", "csc", "coo"])
def test_crowded_sparse_entries_are_cut_to_fit(form):
    weights = scipy.sparse.csr_array(np.ones((1000, 1000)))
    weights.resize((100_000, 20_000))
    result = ct.matmul(weights.asformat(form), np.ones((20_000, 2)), memory="30MB")
    usage = Usage(30 * 10**6)
    with usage.measuring():
        assert ct.compute(result).sum() == 2e6
    assert usage.peak < 30e6
