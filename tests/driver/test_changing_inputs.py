"""``ct.compute`` never returns a mix of an input's old and new values."""

import dask
import numpy as np
import pytest
import zarr
from web_fixture import serving

import contractile as ct
from contractile.kernels import SliceLoop

A = np.arange(48.0).reshape(6, 8)


@pytest.mark.parametrize("where", ["web", "store", "dask"])
def test_an_input_that_tasks_do_not_watch(where, tmp_path, monkeypatch, in_tasks):
    np.save(tmp_path / "a.npy", A)
    url = f"memory://{tmp_path}/a.zarr" if where == "store" else tmp_path / "a.zarr"
    array = zarr.create_array(url, data=A, chunks=(3, 8))
    run = SliceLoop.run

    def changing(*arguments, **keywords):
        run(*arguments, **keywords)
        np.save(tmp_path / "a.npy", -A)
        array[:3] = -1

    with serving(tmp_path) as site, dask.config.set(num_workers=1):
        x = ct.open(f"http://{site.host}/a.npy" if where == "web" else url)
        x = x.map_blocks(lambda block: block) if where == "dask" else x
        product = ct.einsum("ik,jk->ij", x, A)
        np.testing.assert_array_equal(ct.compute(product), A @ A.T)
        monkeypatch.setattr(SliceLoop, "run", changing)
        with pytest.raises(OSError, match="has changed during the job"):
            ct.compute(product)
