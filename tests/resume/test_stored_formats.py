"""What a release left on disk still opens and resumes.

Each archive in ``formats`` was made by the code that first wrote its version, with
``python tests/resume/test_stored_formats.py``. Never make one again.
"""

import shutil
import tempfile
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from unittest import mock

import dask
import numpy as np
import pytest
from forcing import forced, planning_with
from slow_job import lengths_of
from strategies import assert_same
from test_resuming import failing_after, points

import contractile as ct
from contractile.dask_interop import as_lazy
from contractile.ir.digests import Digests
from contractile.kernels import SliceLoop
from contractile.storage.staging import VERSION

FORMATS = Path(__file__).parents[1] / "formats"
ARCHIVES = sorted(FORMATS.glob("version-*[0-9].zip"))
A, B = (np.arange(n * 8.0).reshape(n, 8) % 7 - 3 for n in (12, 16))
TALL = np.arange(32 * 6.0).reshape(32, 6) ** 2 % 37
# Two of four tiles, and a part of the third's sum.
PANELS_DONE = 5


def product():
    return ct.einsum("ik,jk->ij", A, B, chunks=(6, 8))


def reductions(x):
    """States of several arrays, and two results that share a pass."""
    return {"argmin": [x.argmin(0)], "var": [x.var(0)], "both": [x.max(0), x.sum(0)]}


@contextmanager
def counting():
    """Gives a function that tells the points of work so far."""
    spy = mock.patch.object(SliceLoop, "run", autospec=True, side_effect=SliceLoop.run)
    with spy as run:
        yield lambda: points(call.args[2] for call in run.call_args_list)


def merging_all():
    return forced(merge=lambda: True)


def test_this_version_has_an_archive():
    assert (FORMATS / f"version-{VERSION}.zip").exists()


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda x: x.stem)
@pytest.mark.parametrize(
    ("name", "left"),
    [("stopped.npy", 3 / 8), ("stopped.zarr", 3 / 8), ("whole.zarr", 0)],
)
def test_a_stored_job_resumes_with_its_work(archive, name, left, tmp_path):
    shutil.unpack_archive(archive, tmp_path)
    with counting() as work:
        ct.store(product(), tmp_path / name, resume=True)
    assert work() == left * 12 * 16 * 8
    assert_same(ct.compute(ct.open(tmp_path / name)), A @ B.T)


@pytest.mark.parametrize("archive", ARCHIVES[1:], ids=lambda x: x.stem)
@pytest.mark.parametrize("name", reductions(TALL))
@pytest.mark.parametrize("seed", [None, 0, 1])
def test_stored_states_are_used_on_any_plan(archive, name, seed, tmp_path):
    shutil.unpack_archive(archive, tmp_path)
    expected = reductions(TALL)[name]
    paths = [tmp_path / f"{name}{n}.npy" for n in range(len(expected))]
    plans = (
        planning_with(lengths_of(seed + 1, 5)) if seed is not None else nullcontext()
    )
    with plans, merging_all(), counting() as work:
        ct.store(reductions(ct.asarray(TALL))[name], paths, resume=True)
    assert work() == TALL.size * 3 / 8
    for path, values in zip(paths, expected, strict=True):
        np.testing.assert_allclose(np.load(path), values, rtol=1e-13, strict=True)


def test_digests_are_those_that_stopped_jobs_hold():
    """A change here needs a new version, and a way to take up this one."""
    x = ct.asarray(A)
    programs = [
        ct.einsum("ik,jk->ij", x, B) / np.float32(7),
        np.exp(x[::-2, [0, 3, 4]]).astype("f4").var(0, ddof=1),
        np.concatenate([x, x + 1]).reshape(6, 32).topk(2),
        np.argwhere(x > 0),
    ]
    digests = Digests(lambda load: str(load.shape))
    assert [digests.of(as_lazy(x, "", selections=True).node) for x in programs] == [
        "d043b97034c1d37c6b9a337b",
        "8e56054e6f2e7c955b152c39",
        "f04a38a75da85093dba7b4ec",
        "6a5088e662612e9debe807ee",
    ]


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
        for name, results in reductions(ct.asarray(TALL)).items():
            paths = [f"{folder}/{name}{n}.npy" for n in range(len(results))]
            with (
                planning_with(lambda sizes: [(32, 6), (8, 3), (8, 3)], merging_all()),
                failing_after(PANELS_DONE),
                suppress(ZeroDivisionError),
            ):
                ct.store(results, paths)
        for pointer in Path(folder).glob("*/contractile-scratch-at"):
            pointer.unlink()  # It holds a path.
        shutil.make_archive(FORMATS / f"version-{VERSION}", "zip", folder)


if __name__ == "__main__":
    make_archive()
