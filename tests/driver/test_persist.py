"""``ct.persist``, on threads and on worker processes."""

import gc
import time
import weakref

import dask
import dask.array as da
import numpy as np
import pytest
from allocations import traced

import contractile as ct

M = np.arange(24.0).reshape(4, 6)


@pytest.fixture(autouse=True)
def scratch(tmp_path):
    gc.collect()
    with dask.config.set({"contractile.scratch": str(tmp_path / "scratch")}):
        yield lambda: list(tmp_path.glob("scratch/*"))


@pytest.fixture
def without_collector():
    """A reference cycle would keep a large array until the collector happens to run."""
    gc.disable()
    yield
    gc.enable()


def counted(shape, reads):
    def values(region):
        i, j = np.ogrid[region]
        reads.append(i.size * j.size)
        return i + j / 2

    return ct.from_function(values, shape, "f8")


def soon(condition):
    """A thread lets go of its last task only after it has reported the result."""
    deadline = time.monotonic() + 5
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.001)
    return condition()


def expected(shape):
    return np.add.outer(np.arange(shape[0]), np.arange(shape[1]) / 2)


@pytest.mark.usefixtures("without_collector")
@pytest.mark.parametrize("rows", [1000, 20_000])
def test_values_are_made_once_and_go_with_the_last_reference(rows, scratch):
    reads = []
    held = (counted((rows, 100), reads) * 2).persist(memory="42MB")
    assert type(held) is ct.Array
    assert len(scratch()) == (held.nbytes > 10**7)
    total = held.sum(0)
    del held
    for _ in range(2):
        assert (total.compute() == 2 * expected((rows, 100)).sum(0)).all()
    assert sum(reads) == rows * 100
    del total
    assert soon(lambda: not scratch())


USES = {
    "product": lambda x: ct.compute(x.T @ x, (x - x.mean(0)).std(0)),
    "gradient": lambda x: ct.grad(lambda w: np.tanh(x @ w).sum())(np.ones(9)).compute(),
    "views": lambda x: ct.compute(np.cumsum(x, 0)[::7], np.concatenate([x, x]).max(1)),
    "selection": lambda x: x[x > 1].compute(),
    "store": lambda x: ct.store(x @ x[:5].T, "y.zarr", resume=True, job_id="y"),
    "explain": lambda x: ct.explain(x.T @ x),
}


@pytest.mark.usefixtures("without_collector")
@pytest.mark.parametrize("use", USES)
def test_no_job_leaves_a_cycle_that_holds_its_operand(use, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = expected((60_000 + len(use), 9))
    alive = weakref.ref(values)
    USES[use](ct.asarray(values) * 2)
    del values
    assert soon(lambda: alive() is None)


def test_an_array_beyond_the_budget_is_persisted_inside_it():
    x = counted((50_000, 100), []) + 1
    with traced() as found:
        ct.persist(x, memory="20MB")
    assert found.peak < 20e6


def test_the_smallest_stay_in_memory_and_later_jobs_count_them(scratch):
    x, other = counted((10_000, 100), []), counted((4000, 4000), []).sum()
    large, small = ct.persist(x * 2, x[:7000] + 1, memory="42MB")
    assert ct.explain(small.sum(0), memory="42MB").bytes_read == 0
    assert ct.explain(large.sum(0), memory="42MB").bytes_read >= large.nbytes
    plan = ct.explain(other, memory="42MB")
    assert "5.6 MB holds persisted arrays" in str(plan)
    assert plan.peak_memory + small.nbytes <= 42e6
    second = ct.persist(small + 1, memory="42MB")
    assert len(scratch()) == 2
    del small, second
    assert soon(lambda: "persisted" not in str(ct.explain(other, memory="42MB")))


def test_it_lets_go_of_its_inputs_and_keeps_its_chunks():
    a = M.copy()
    alive = weakref.ref(a)
    held = (ct.asarray(a) @ M.T).rechunk(2).persist()
    a[:] = 0
    del a
    gc.collect()
    assert alive() is None
    assert held.chunks == ((2, 2), (2, 2))
    held.compute()[:] = 0
    np.testing.assert_array_equal(dask.compute(held)[0], M @ M.T)


def test_it_takes_all_that_compute_takes():
    x, masked = ct.asarray(M), da.ma.masked_less(da.from_array(M), 3)
    given = [x[x > 3], x.sum(), x[:0], M, x.T, x.T, da.from_array(M, 2) + 1, masked]
    for held, each in zip(ct.persist(*given), given, strict=True):
        np.testing.assert_array_equal(ct.compute(held), ct.compute(each), strict=True)
    assert x[x > 3].persist().shape == (20,)
    assert ct.persist() == ()
    with pytest.raises(TypeError, match="memory= is for contractile's driver"):
        x.persist(memory="1GB", scheduler="sync")


def test_a_failed_job_leaves_no_scratch_storage(scratch):
    x = ct.from_function(lambda region: 1 / 0, (20_000, 100), "f8")
    with pytest.raises(ZeroDivisionError):
        x.persist(memory="42MB")
    gc.collect()
    assert not scratch()
