"""Measures what a job in this process reads and allocates."""

import tracemalloc
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import dask
import numpy as np

import contractile as ct
from contractile import buffers
from contractile.kernels import workspace
from contractile.storage import open_sources
from contractile.storage.regions import volume


def saved(path, values):
    np.save(path, values)
    return ct.open(path)


@contextmanager
def reads_of(path):
    """Count the calls that read a file through its source, and the values they read."""
    (source,) = open_sources(path, 0, False)
    kind, read = type(source), type(source).read
    sizes = []

    def counting(self, region, out):
        if self.locations() == source.locations():
            sizes.append(volume(region))
        read(self, region, out)

    with mock.patch.object(kind, "read", counting):
        yield sizes


@contextmanager
def traced():
    """Find the peak of what Python and NumPy allocate on two threads, with NumPy's
    kernels. Workspaces come from NumPy meanwhile, so that they are seen too."""
    found = SimpleNamespace(peak=0)
    with (
        dask.config.set({"num_workers": 2, "contractile.compiled": False}),
        mock.patch.object(workspace, "allocate", np.empty),
        mock.patch.object(buffers, "allocate", np.empty),
    ):
        tracemalloc.start()
        try:
            yield found
            found.peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
