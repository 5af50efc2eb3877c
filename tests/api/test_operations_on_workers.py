"""Every operation gives NumPy's answer on real worker processes."""

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from distributed import get_task_stream
from forcing import forced_plans, stages_of
from sampling import one_in
from strategies import assert_same, every_operation

import contractile as ct
from contractile.xarray import weighted_mean

FORMS = {
    "numpy": lambda array: array,
    "lazy": lambda array: da.from_array(array, chunks=3),
    "persisted": lambda array: da.from_array(array, chunks=3).persist(),
}


@pytest.mark.parametrize("form", one_in(2, FORMS))
def test_every_operation(client, form):
    for seed, (build, expected) in enumerate(every_operation(FORMS[form]).values()):
        assert_same(ct.compute(build()), expected)
        with forced_plans(seed):
            result = build()
            assert_same(result.compute(), expected)
            assert_same(ct.compute(result), expected)


@pytest.mark.parametrize("compute", [da.Array.compute, ct.compute])
def test_a_long_sum_is_shared_by_the_workers_and_reduced(client, compute, tmp_path):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, (200_000, 96), dtype="int8") for _ in range(2))
    np.save(tmp_path / "a.npy", a)
    np.save(tmp_path / "b.npy", b)
    # Paths, so that no task is there just to read: each one does part of the sum.
    result = ct.einsum("ki,kj->ij", tmp_path / "a.npy", tmp_path / "b.npy", dtype="f4")
    (stage,) = stages_of(result)
    assert stage.schedule == "reduce"
    with get_task_stream(client) as stream:
        computed = compute(result)
    assert_same(computed, a.T.astype("f4") @ b.astype("f4"))
    assert len({task["worker"] for task in stream.data}) == 2
    assert len(stream.data) > 2


def test_weighted_mean_of_a_file(client, tmp_path):
    values = np.arange(35.0).reshape(5, 7)
    values[values % 3 == 0] = np.nan
    data = xr.DataArray(values, dims=("time", "site"))
    weights = xr.DataArray(np.arange(7.0), dims="site")
    data.to_netcdf(tmp_path / "data.nc", engine="h5netcdf")
    with xr.open_dataarray(tmp_path / "data.nc", engine="h5netcdf") as opened:
        mean = weighted_mean(opened, weights, "site").compute()
    xr.testing.assert_allclose(mean, data.weighted(weights).mean("site"))
