"""Jobs that the second release stopped, over calls that it left to Dask's functions.

That release made ``formats/version-2-numpy-calls.zip`` by running this file. Never make
it again, and never change a case.
"""

import os
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import dask
import numpy as np
import pytest
import stored_jobs
from stored_jobs import HOME, A, B, Case, save_npy, setting, store, store_afresh

import contractile as ct
from contractile.storage.checks import BadFileError

ARCHIVE = Path(__file__).parents[1] / "formats" / "version-2-numpy-calls.zip"
PICKS = np.random.default_rng(0).integers(8, size=2**20 + 8)

CALLS = {
    "diff": lambda x: np.diff(x, axis=0),
    "roll": lambda x: np.roll(x, 5, 0),
    "flip": lambda x: np.flip(x, 0),
    "tile": lambda x: np.tile(x, (2, 1)),
    "repeat": lambda x: np.repeat(x, 2, 0),
    "pad": lambda x: np.pad(x, ((1, 1), (0, 0))),
    "insert": lambda x: np.insert(x, 3, 1.0, axis=0),
    "delete": lambda x: np.delete(x, [3, 7], 0),
    "cov": lambda x: x @ np.cov(x.T),
    "corrcoef": lambda x: x @ np.corrcoef(x.T),
    "average": lambda x: x - np.average(x, 0, np.arange(12.0)),
    "ptp": lambda x: x / np.ptp(x, axis=0),
    "cumsum": lambda x: np.cumsum(x, 0),
    "cumsum-method": lambda x: x.cumsum(0),
    "median": lambda x: x - np.median(x, axis=0),
    "isin": lambda x: np.isin(x, [1, 2]) * x,
    "fft": lambda x: np.fft.fft(x).real,
    "nested": lambda x: np.diff(np.cumsum(np.roll(x, 1, 0), 1), axis=0) * 2,
    "norm": lambda x: x / np.linalg.norm(x, axis=1, keepdims=True),
    "take": lambda x: np.take(x, [3, 1, 1, 8, 0, 2], 0),
    "many-indices": lambda x: x * x[0][PICKS].max(),
}
CASES = {
    name: Case(
        lambda f=f: [f(ct.open("a.npy")) @ B.T],
        lambda f=f: [f(A) @ B.T],
        options={"job_id": "the same"},
        prepare=save_npy,
        panels=3,
    )
    for name, f in CALLS.items()
}


pytestmark = pytest.mark.skipif(
    os.path.realpath(HOME) != str(HOME), reason="the records hold another path"
)
PLANNED_THEN = ("flip", "ptp", "norm", "take")
# These two had saved nothing yet when they were stopped.
STOPPED = [name for name in CASES if name not in ("cov", "corrcoef")]


@contextmanager
def stopped(name):
    with setting(name), mock.patch.object(stored_jobs, "ARCHIVE", ARCHIVE):
        stored_jobs.unpack(name, "stopped")
        yield


def trusting():
    return dask.config.set({"contractile.trust-program": True})


@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_job_goes_on(name):
    case = CASES[name]
    with setting(name):
        everything = store_afresh(case)
    with stopped(name):
        if name in PLANNED_THEN:
            left = store(case)
        else:
            with pytest.raises(BadFileError, match="set contractile.trust-program"):
                store(case)
            with trusting():
                left = store(case)
        found = ct.compute(ct.open("out.npy"))
    np.testing.assert_allclose(found, *case.expected(), atol=1e-9, strict=True)
    # A scan needs all of its axis, also for the tiles that are left.
    assert left == everything if "cumsum" in name else 0 < left < everything


def test_trust_in_the_program_covers_neither_a_file_nor_the_job_id():
    case = CASES["average"]
    with stopped("average"), trusting():
        with pytest.raises(BadFileError, match="job_id has changed"):
            store(replace(case, options={"job_id": "another"}))
        np.save("a.npy", A + 1)
        with pytest.raises(BadFileError, match="input 0 has changed"):
            store(case)


if __name__ == "__main__":
    with mock.patch.multiple(stored_jobs, ARCHIVE=ARCHIVE, CASES=CASES):
        stored_jobs.make_archive()
