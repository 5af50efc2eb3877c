"""Libraries that are written against the standard find our namespace, and run."""

import os
import subprocess
import sys
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from array_api_compat import array_namespace
from nodes import opaque

import contractile as ct


def test_array_api_compat_tells_our_arrays_from_dasks():
    ours, theirs = ct.asarray([1.0]), da.ones(1)
    for _ in range(2):  # It remembers classes, and these two compare equal.
        assert array_namespace(ours, 2.0) is ct.array_api
        assert array_namespace(theirs).__name__ == "array_api_compat.dask.array"


def test_xarray_still_gets_all_of_numpy():
    x = xr.DataArray(ct.asarray([1.0, np.nan, 4.0]), dims="t")
    spread = x.pad(t=1).std(ddof=1).data
    assert not opaque(spread) and float(spread) == np.std([1, 4], ddof=1)


@pytest.mark.parametrize(
    "calls",
    [
        pytest.param(["softmax", "rbf_kernel", "PCA"], id="some"),
        pytest.param([], id="all", marks=pytest.mark.slow),
    ],
)
def test_scipy_and_scikit_learn_keep_the_budget(calls, tmp_path):
    script, path = Path(__file__).with_name("libraries.py"), tmp_path / "x.npy"
    done = subprocess.run(
        [sys.executable, script, path, *calls],
        env=os.environ | {"SCIPY_ARRAY_API": "1"},
        capture_output=True,
        text=True,
    )
    path.unlink(missing_ok=True)
    assert done.returncode == 0, done.stderr
