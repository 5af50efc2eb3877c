"""Changing an array's chunks from time to space, on files several times the budget."""

import os
from contextlib import ExitStack
from unittest import mock

import h5py
import numpy as np
import pytest
import zarr
from allocations import traced

import contractile as ct
from contractile.driver import explain_store
from contractile.storage import open_sources
from contractile.storage.blocked import BlockedSource, BlockedTarget
from contractile.storage.outputs.targets import NewZarrTarget
from contractile.storage.regions import cut

SHAPE, BUDGET = (300, 180, 360), 25_500_000
SERIES = (300, 45, 30)


@pytest.fixture(scope="module")
def values():
    return (np.arange(np.prod(SHAPE), dtype="i4") // 50).reshape(SHAPE)


def archive(name, values):
    chunks = (3, *SHAPE[1:])
    if name == "a.zarr":
        zarr.create_array(name, data=values, chunks=chunks)
    else:
        with h5py.File("a.nc", "w") as file:
            file.create_dataset("t", data=values, chunks=chunks, compression=1)
    return ct.open(name, decode=False)


@pytest.mark.parametrize(
    "name", ["a.zarr", pytest.param("a.nc:t", marks=pytest.mark.slow)]
)
def test_each_byte_is_read_and_written_at_most_twice(
    name, values, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    x, moved = archive(name, values).rechunk(SERIES), {"read": [], "write": []}

    def counting(kind, method):
        usual = getattr(kind, method)

        def counted(self, region, array):
            nbytes = array.nbytes
            if not isinstance(self, BlockedSource | BlockedTarget):
                cells = getattr(self, "chunks", None) or self.cells
                nbytes = len(list(cut(region, cells))) * np.prod(cells) * array.itemsize
            moved[method].append(nbytes)
            return usual(self, region, array)

        return mock.patch.object(kind, method, counted)

    with ExitStack() as stack, traced() as memory:
        for kind in type(open_sources(name, 0, False)[0]), BlockedSource:
            stack.enter_context(counting(kind, "read"))
        for kind in NewZarrTarget, BlockedTarget:
            stack.enter_context(counting(kind, "write"))
        ct.store(x, "b.zarr", memory=BUDGET)
    assert memory.peak <= BUDGET < values.nbytes / 3
    assert sum(moved["read"]) == sum(moved["write"]) == 2 * values.nbytes
    stored = zarr.open_array("b.zarr")
    assert stored.chunks == SERIES and np.array_equal(stored[...], values)
    assert not os.path.exists("b.zarr.partial")


@pytest.mark.parametrize(
    ("shape", "source", "target", "memory", "passes"),
    [
        ((14600, 721, 1440), (1, 721, 1440), (14600, 10, 10), "1GB", 2),
        ((14600, 721, 1440), (24, 361, 720), (8760, 16, 16), "4GB", 2),
        ((14600, 721, 1440), (14600, 10, 10), (1, 721, 1440), "1GB", 2),
        ((90000, 70001), (10, 70001), (90000, 7), "500MB", 2),
        ((14600, 721, 1440), (1, 721, 1440), (30, 100, 100), "1GB", 1),
    ],
)
def test_an_intermediate_is_planned_only_where_one_pass_would_reread(
    shape, source, target, memory, passes, tmp_path
):
    zarr.create_array(tmp_path / "a.zarr", shape=shape, chunks=source, dtype="f4")
    x = ct.open(tmp_path / "a.zarr") - 273
    options = {"memory": memory, "overwrite": False, "resume": False}
    plan = explain_store(x, tmp_path / "b.zarr", chunks=target, **options)
    assert plan.scratch_bytes == (passes - 1) * x.nbytes
    assert plan.bytes_read <= 1.05 * passes * x.nbytes
