"""Zarr arrays in archives, and on an object store that fails."""

import shutil

import numpy as np
import pytest
import xarray as xr
import zarr
from web_fixture import serving

import contractile as ct


def test_a_variable_in_a_chain_of_urls(tmp_path):
    expected = xr.DataArray(np.ones(3), {"x": [0, 1, 2]}, name="t")
    expected.to_zarr(tmp_path / "top/g", consolidated=False)
    archive = shutil.make_archive(tmp_path / "a", "zip", tmp_path / "top")
    np.testing.assert_array_equal(ct.open(f"zip://g/t::{archive}"), expected)


@pytest.mark.usefixtures("s3_bucket")  # It keeps real credentials from the client.
@pytest.mark.parametrize("status", [403, 429, 503])
def test_an_object_store_fails_on_a_chunk(status, tmp_path):
    zarr.create_array(tmp_path / "bucket/a.zarr", data=np.ones(3))
    with serving(tmp_path) as site:
        site.status_for = lambda request: status * request.path.endswith("/c/0")
        options = {
            "endpoint_url": f"http://{site.host}",
            "config_kwargs": {"retries": {"max_attempts": 0}},
        }
        array = zarr.open_array("s3://bucket/a.zarr", mode="r", storage_options=options)
        with pytest.raises(OSError, match=f"answered {status}") as caught:
            np.asarray(ct.asarray(array))
    assert "damaged" not in str(caught.value)
