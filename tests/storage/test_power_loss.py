"""Whenever the power fails, the old output or the new is whole, and the job resumes."""

import os
from contextlib import nullcontext
from unittest import mock

import dask
import dask.array as da
import h5netcdf
import numpy as np
import pytest
import zarr
from forcing import planning_with
from power_loss import Disk
from test_stored_programs import intermediates_in_scratch

import contractile as ct
from contractile.storage import disk

A, B = (np.arange(n * 6.0).reshape(n, 6) % 7 + 1 for n in (8, 4))
NEW, OLD = A @ B.T, np.arange(100.0, 132).reshape(8, 4)


def lengths(sizes):
    """Two tiles, each the sum of two panels, with a checkpoint between them."""
    tile = tuple(4 if n == 8 else n for n in sizes)
    panel = tuple(3 if n == 6 else n for n in tile)
    return tile, panel, panel


def product(first=A):
    return ct.einsum("ik,jk->ij", first, B, chunks=(4, 4))


class Job:
    """Writes ``NEW`` over ``OLD``."""

    is_atomic = True

    def __init__(self, name, build=product, context=nullcontext):
        self.name, self.build, self.context = name, build, context

    def prepare(self, folder):
        self.path = f"{folder}/{self.name}"
        ct.store(OLD, self.path)

    def run(self):
        with self.context():
            ct.store(self.build(), self.path, overwrite=True, resume=True)

    def read(self):
        if self.path.endswith(".npy"):
            return np.load(self.path)
        if self.path.endswith(".nc"):
            with h5netcdf.File(self.path, "r") as file:
                return file["result"][...]
        return zarr.open_array(self.path, mode="r")[...]


class InPlace(Job):
    is_atomic = False

    def prepare(self, folder):
        self.path = f"{folder}/{self.name}"
        zarr.create_array(self.path, data=OLD, chunks=(4, 4), compressors=None)

    def run(self):
        array = zarr.open_array(self.path)
        ct.store(self.build(), array, resume=True, job_id="one")


class InNetcdf(Job):
    """Replaces one variable of two."""

    def prepare(self, folder):
        ct.store([OLD, -OLD], [f"{folder}/o.nc:v", f"{folder}/o.nc:other"])
        self.path = f"{folder}/o.nc"

    def run(self):
        ct.store(self.build(), f"{self.path}:v", overwrite=True, resume=True)

    def read(self):
        with h5netcdf.File(self.path, "r") as file:
            assert np.array_equal(file["other"][...], -OLD)
            return file["v"][...]


def without_exchange():
    return mock.patch.object(disk, "exchange", lambda *_: False)


JOBS = {
    "npy": Job("o.npy"),
    "zarr": Job("o.zarr"),
    "netcdf": Job("o.nc"),
    "netcdf variable": InNetcdf("o.nc"),
    "variable": Job("g.zarr/v"),
    "two renames": Job("o.zarr", context=without_exchange),
    "scratch": Job("o.npy", lambda: product() * 1, intermediates_in_scratch),
    "in place": InPlace("o.zarr"),
    "copied in": InPlace("o.zarr", lambda: product(da.from_array(A).map_blocks(abs))),
}
JOBS["two renames"].is_atomic = False


def lose_power_at_every_step(job, folder, skipping=()):
    with (
        mock.patch.object(os, "fsync"),
        planning_with(lengths),
        dask.config.set({"num_workers": 1, "contractile.checkpoint-interval": 0}),
    ):
        job.prepare(folder)
        layer = Disk(folder, skipping)
        with layer.recording():
            job.run()
        for image in layer.at_the_end:
            layer.restore(image)
            assert np.array_equal(job.read(), NEW), "a finished output was lost"
        for image in layer.images:
            layer.restore(image)
            if job.is_atomic:
                found = job.read()
                assert np.array_equal(found, OLD) or np.array_equal(found, NEW)
            job.run()
            assert np.array_equal(job.read(), NEW), "resuming gave wrong values"
            assert not os.path.exists(f"{job.path}.partial")
    return [path for image in layer.images for path, _ in image]


@pytest.mark.parametrize("name", JOBS)
def test_a_crash_at_any_step(name, tmp_path):
    paths = lose_power_at_every_step(JOBS[name], tmp_path)
    assert any("/sum-" in path for path in paths)
    assert any("/done-" in path for path in paths)


@pytest.mark.parametrize(
    ("name", "flush"),
    [
        ("npy", "Journal.mark"),
        ("npy", "RawTarget.flush"),
        ("npy", "Journal.save_partial"),
        ("npy", "Staging.save"),
        ("npy", "OneFile.seal"),
        ("npy", "OneFile.publish"),
        ("netcdf variable", "DatasetFile.publish"),
        ("zarr", "flush_together"),
        ("zarr", "ZarrFolder.describe"),
        ("zarr", "swap_in"),
        ("scratch", "RawTarget.flush"),
        ("in place", "flush_chunks"),
        ("copied in", "CopiedIn.publish"),
    ],
)
def test_the_crashes_show_a_flush_that_is_taken_out(name, flush, tmp_path):
    with pytest.raises((AssertionError, ValueError, OSError, EOFError)):
        lose_power_at_every_step(JOBS[name], tmp_path, [flush])
