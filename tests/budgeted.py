"""Holds a call on files to NumPy's values, to the budget, and to its own plan."""

import os
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import dask
import numpy as np
from allocations import traced
from nodes import opaque

import contractile as ct
from contractile.driver.executable import NEW_ARRAYS, Executable
from contractile.storage import strided

BUDGET = 16_000_000
"""About the least in which any job on files can run. Give it 64 MB of data."""


@dataclass
class Usage:
    """What some jobs took, and the plan of each."""

    budget: int = BUDGET
    peak: int = 0
    reads: list = field(default_factory=list)
    plans: list = field(default_factory=list)

    @property
    def bytes_read(self):
        return sum(self.reads)

    @contextmanager
    def measuring(self):
        """Set the budget, and add what the block allocates, reads and runs.

        It counts the reads of local files without chunks, scratch storage among them.
        """
        run, preadv = Executable.run, os.preadv

        def planned_run(job, parameters=(), destination=NEW_ARRAYS, progress=False):
            self.plans.append(job.explain(destination))
            return run(job, parameters, destination, progress)

        def counted_read(*arguments):
            self.reads.append(count := preadv(*arguments))
            return count

        with (
            dask.config.set({"contractile.memory": self.budget}),
            mock.patch.object(Executable, "run", planned_run),
            mock.patch.object(os, "preadv", counted_read),
            mock.patch.object(strided, "_read_runs", None),
            traced() as memory,
        ):
            yield self
        self.peak = max(self.peak, memory.peak)

    def check(self):
        """Assert that the jobs kept the budget and their plans."""
        plans = "\n".join(map(str, self.plans))
        planned_peak = max(plan.peak_memory for plan in self.plans)
        planned_reads = sum(plan.bytes_read for plan in self.plans)
        assert self.peak <= planned_peak <= self.budget, f"{self.peak:,} held\n{plans}"
        assert abs(self.bytes_read - planned_reads) <= 0.1 * planned_reads, (
            f"{self.bytes_read:,} read\n{plans}"
        )


def check_call(call, *paths, passes=None, budget=BUDGET, rtol=1e-9, expected=None):
    """Check ``call`` on the ``.npy`` files at these paths, and return its `Usage`.

    It gives one lazy array or several, which must be planned and equal what it gives
    for NumPy's arrays, or else ``expected``. Jobs that it runs at its own line are
    measured too. With ``passes``, it may read the files that many times, and 10% more.
    """
    arrays = [np.load(path, mmap_mode="r").view(np.ndarray) for path in paths]
    expected = _listed(call(*arrays) if expected is None else expected)
    operands, usage = list(map(ct.open, paths)), Usage(budget)
    with usage.measuring():
        results = _listed(call(*operands))
    lazy = {n: x for n, x in enumerate(results) if isinstance(x, ct.Array)}
    assert not any(map(opaque, lazy.values())), "a part is left to Dask"
    if lazy:
        found = _computed(list(lazy.values()), usage)
        for n, values in zip(lazy, found, strict=True):
            results[n] = values
    for ours, theirs in zip(results, expected, strict=True):
        _assert_close(np.asarray(ours), np.asarray(theirs), rtol)
    usage.check()
    if passes is not None:
        once = sum(x.nbytes for x in arrays)
        assert usage.bytes_read <= 1.1 * passes * once, usage.plans
    return usage


def _listed(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def _computed(lazies, usage):
    """Compute into arrays that exist already, since the budget is beside them."""
    outs = [None if np.isnan(x.size) else np.empty(x.shape, x.dtype) for x in lazies]
    settings = {"num_workers": 2, "contractile.compiled": False}
    with dask.config.set(settings):  # Planning is slow while allocations are traced.
        ct.explain(*lazies, memory=usage.budget)
    with usage.measuring():
        found = ct.compute(*lazies, out=tuple(outs) if len(outs) > 1 else outs[0])
    return _listed(found)


def _assert_close(ours, theirs, rtol):
    """Compare floats to within ``rtol`` of the largest, and other values exactly."""
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    if np.array_equal(ours, theirs):  # This is many times faster than what follows.
        return
    if theirs.dtype.kind not in "fc":
        np.testing.assert_array_equal(ours, theirs)
    scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=rtol * scale)
