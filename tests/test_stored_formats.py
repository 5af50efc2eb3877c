"""What a release left on disk still opens and resumes.

Each archive in ``formats`` was made by the code that first wrote its version, with
``python tests/test_stored_formats.py``. Never make one again.
"""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import dask
import numpy as np
import pytest
from forcing import planning_with
from slow_job import lengths_of
from strategies import assert_same
from test_resuming import failing_after, points

import contractile as ct
from contractile.kernels import SliceLoop
from contractile.storage.staging import VERSION

FORMATS = Path(__file__).with_name("formats")
ARCHIVES = sorted(FORMATS.glob("version-*[0-9].zip"))
A, B = (np.arange(n * 8.0).reshape(n, 8) % 7 - 3 for n in (12, 16))
# Two of four tiles, and a part of the third's sum.
PANELS_DONE = 5


def product():
    return ct.einsum("ik,jk->ij", A, B, chunks=(6, 8))


def test_this_version_has_an_archive():
    assert (FORMATS / f"version-{VERSION}.zip").exists()


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda x: x.stem)
@pytest.mark.parametrize(
    ("name", "left"),
    [("stopped.npy", 3 / 8), ("stopped.zarr", 3 / 8), ("whole.zarr", 0)],
)
def test_a_stored_job_resumes_with_its_work(archive, name, left, tmp_path):
    shutil.unpack_archive(archive, tmp_path)
    spy = mock.patch.object(SliceLoop, "run", autospec=True, side_effect=SliceLoop.run)
    with spy as run:
        ct.store(product(), tmp_path / name, resume=True)
    assert points(call.args[2] for call in run.call_args_list) == left * 12 * 16 * 8
    assert_same(ct.compute(ct.open(tmp_path / name)), A @ B.T)


def make_archive():
    def lengths(sizes):
        halves, _, _ = lengths_of(2, 2)(sizes)
        tile = tuple(n if n == 8 else x for n, x in zip(sizes, halves, strict=True))
        return tile, halves, halves

    with (
        tempfile.TemporaryDirectory() as folder,
        planning_with(lengths),
        dask.config.set(num_workers=1),
    ):
        ct.store(product(), f"{folder}/whole.zarr")
        for name in ("stopped.npy", "stopped.zarr"):
            with failing_after(PANELS_DONE), suppress(ZeroDivisionError):
                ct.store(product(), f"{folder}/{name}")
            Path(folder, f"{name}.partial/contractile-scratch-at").unlink()  # a path
        shutil.make_archive(FORMATS / f"version-{VERSION}", "zip", folder)


if __name__ == "__main__":
    make_archive()
