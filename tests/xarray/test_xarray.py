"""contractile.xarray against xarray itself."""

import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from forcing import forced_plans
from hypothesis import given
from hypothesis import strategies as st
from nodes import interpreted, opaque, origins
from strategies import seeded

import contractile as ct
from contractile.xarray import cross, dot, weighted_mean

SIZES = {"time": 5, "lat": 7, "lon": 4, "xyz": 3, "band": 2}


def field(*dims, dtype="float64", seed=0, missing=0.0):
    rng = np.random.default_rng([seed, len(dims)])
    shape = [SIZES[dim] for dim in dims]
    values = np.asarray(rng.integers(0, 6, shape), dtype)
    if missing:
        values[rng.random(shape) < missing] = np.nan
    coords = {dim: 10 * np.arange(SIZES[dim]) for dim in dims}
    array = xr.DataArray(values, coords, dims, f"field{seed}", {"units": "K"})
    return array.assign_coords(height=2.0, **{f"{d}_id": array[d] + 1 for d in dims})


def assert_matches(result, expected, rtol=0.0):
    assert isinstance(result.data, da.Array)
    assert result.dtype == expected.dtype
    xr.testing.assert_identical(result.copy(data=expected.values), expected)
    for values in (result.values, ct.compute(result.data)):
        np.testing.assert_allclose(values, expected.values, rtol=rtol, strict=True)


@pytest.fixture(params=[None, 2], ids=["numpy", "chunked"])
def held(request):
    return lambda array: array if request.param is None else array.chunk(request.param)


LATITUDES = {
    "equal": slice(None),
    "reversed": slice(None, None, -1),
    "overlapping": [6, 2, 3, 5],
}


@pytest.mark.parametrize("dim", [None, "lat", ["lon", "lat"], "band", (), ...])
@pytest.mark.parametrize("latitudes", LATITUDES)
def test_dot(held, dim, latitudes):
    a = field("time", "lat", "lon").isel(lat=slice(6))
    b = field("lon", "band", "lat", seed=1)
    b = b.isel(lat=slice(6)) if latitudes != "overlapping" else b
    b = b.isel(lat=LATITUDES[latitudes])
    assert_matches(dot(held(a), held(b), dim=dim), xr.dot(a, b, dim=dim))


@pytest.mark.parametrize("count", [1, 3])
def test_dot_of_any_number_of_arrays(count):
    arrays = [field("time", "lat"), field("lat", "lon"), field("lon", dtype="int32")]
    assert_matches(dot(*arrays[:count]), xr.dot(*arrays[:count]))


def test_dot_of_coordinates_that_do_not_overlap():
    a, b = field("time", "lat").isel(lat=[0, 1]), field("lat").isel(lat=[2, 3])
    assert_matches(dot(a, b), xr.dot(a, b))


def test_dot_of_dimensions_that_are_not_strings():
    a = xr.DataArray(np.arange(6.0).reshape(2, 3), dims=[1, "1"])
    assert_matches(dot(a, a, dim=[1]), xr.dot(a, a, dim=[1]))


@pytest.mark.parametrize("join", ["inner", "outer", "left", "right", "override"])
def test_dot_joins_as_align_does(held, join):
    a = field("time", "lat").isel(time=[0, 1, 2]).reset_coords(drop=True)
    b = field("time", "lat", seed=1).isel(time=[3, 2, 1]).reset_coords(drop=True)
    expected = xr.dot(*xr.align(a, b, join=join), dim="lat")
    assert_matches(dot(held(a), held(b), dim="lat", join=join), expected)


def test_an_exact_join_refuses_unequal_coordinates():
    a = field("lat")
    with pytest.raises(ValueError, match="exact.*lat"):
        dot(a, a[::-1], join="exact")
    with xr.set_options(arithmetic_join="exact"):
        for operation in (dot, weighted_mean):
            with pytest.raises(ValueError, match="exact.*lat"):
                operation(a, a[::-1])


def test_dot_warns_of_small_integers_and_takes_dtype():
    a = field("lat", dtype="int8")
    with pytest.warns(RuntimeWarning, match="dot: .*dtype=") as caught:
        dot(a, a)
    assert caught[0].filename == __file__
    assert_matches(dot(a, a, dtype="int32"), xr.dot(a.astype("int32"), a))


@pytest.mark.parametrize("dim", [None, "lat", ["lat", "lon"], "time", ()])
@pytest.mark.parametrize("latitudes", LATITUDES)
def test_weighted_mean(held, dim, latitudes):
    data = field("time", "lat", "lon", missing=0.3)
    data[0] = np.nan
    weights = field("lat", seed=1).isel(lat=LATITUDES[latitudes])
    expected = data.weighted(weights).mean(dim)
    assert_matches(weighted_mean(held(data), held(weights), dim), expected)


@seeded(60)
@given(st.data())
def test_weighted_mean_over_any_dimensions_and_plan(draws):
    some_dims = st.lists(st.sampled_from(list(SIZES)), unique=True, max_size=3)
    data = field(*draws.draw(some_dims), missing=0.3).chunk(
        draws.draw(st.integers(2, 7))
    )
    weights = field(*draws.draw(some_dims), seed=1)
    present = dict.fromkeys(data.dims + weights.dims)
    dim = [name for name in present if draws.draw(st.booleans())]
    expected = data.compute().weighted(weights).mean(dim)
    with forced_plans(draws.draw(st.integers(0, 999))):
        assert_matches(weighted_mean(data, weights, dim), expected)


@pytest.mark.parametrize(
    ("data_dtype", "weight_dtype"),
    [
        ("float32", "float32"),
        ("float32", "float64"),
        ("int32", "int64"),
        ("int16", "float32"),
        ("float64", "bool"),
        ("complex128", "float64"),
    ],
)
def test_weighted_mean_has_xarrays_dtype(data_dtype, weight_dtype):
    missing = 0.3 * (np.dtype(data_dtype).kind in "fc")
    data = field("time", "lat", dtype=data_dtype, missing=missing)
    weights = field("lat", dtype=weight_dtype, seed=1)
    expected = data.weighted(weights).mean("lat")
    assert_matches(weighted_mean(data, weights, "lat"), expected, rtol=1e-6)


@pytest.mark.parametrize(("dtype", "result"), [("int8", "f8"), ("float16", "f2")])
def test_the_sums_of_a_weighted_mean_do_not_overflow(dtype, result):
    hundreds = xr.DataArray(np.full(1000, 100, dtype), dims="site")
    mean = weighted_mean(hundreds, hundreds)
    assert_matches(mean, xr.DataArray(np.array(100, result)))


def test_weights_that_sum_to_zero_give_nan():
    data = xr.DataArray([1.0, 2.0], dims="site")
    assert np.isnan(weighted_mean(data, data.copy(data=[1.0, -1.0])).values)


def test_weighted_mean_keeps_infinities():
    data = xr.DataArray([[np.inf, np.nan], [np.nan, 1.0]], dims=("time", "site"))
    weights = xr.DataArray([1.0, 2.0], dims="site")
    expected = data.weighted(weights).mean("site")
    assert_matches(weighted_mean(data, weights, "site"), expected)


def test_nan_weights_are_refused():
    data, weights = field("lat"), field("lat", missing=1.0)
    with pytest.raises(ValueError, match="cannot contain missing values"):
        weighted_mean(data, weights)
    lazy = weighted_mean(data, weights.chunk(2))
    with pytest.raises(ValueError, match="cannot contain missing values"):
        lazy.compute()


@pytest.mark.parametrize("compute", [da.Array.compute, ct.compute])
def test_weighted_mean_reads_each_block_once(compute):
    reads = []

    def watch(block, block_id=None):
        reads.append(block_id)
        return block

    data = field("time", "lat", missing=0.3).chunk(time=1)
    watched = data.copy(data=data.data.map_blocks(watch, meta=np.empty((0, 0))))
    compute(weighted_mean(watched, field("lat"), "lat").data)
    assert sorted(reads) == [(time, 0) for time in range(5)]


@pytest.mark.parametrize("chunks", [None, 1, {"xyz": -1, "time": 2}])
@pytest.mark.parametrize("other", [["xyz"], ["lat", "xyz"], ["xyz", "time"]])
def test_cross(chunks, other):
    a, b = field("time", "xyz", "lon"), field(*other, seed=1)
    result = cross(a if chunks is None else a.chunk(chunks), b, dim="xyz")
    assert_matches(result, xr.cross(a, b, dim="xyz"))


def test_cross_needs_equal_coordinates_as_xarray_does():
    a = field("time", "xyz")
    for operation in (xr.cross, cross):
        with pytest.raises(ValueError, match="exact.*time"):
            operation(a, a[::-1], dim="xyz")


OPERATIONS = {
    "dot": (lambda a, w: dot(a, w), xr.dot),
    "weighted_mean": (
        lambda a, w: weighted_mean(a, w, "xyz"),
        lambda a, w: a.weighted(w).mean("xyz"),
    ),
    "cross": (
        lambda a, w: cross(a, w, dim="xyz"),
        lambda a, w: xr.cross(a, w, dim="xyz"),
    ),
}


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf", "zarr"])
def test_a_file_is_not_read_at_the_call(tmp_path, monkeypatch, name, engine):
    def refuse(*args, **kwargs):
        raise AssertionError("the data was read")

    ours, theirs = OPERATIONS[name]
    path, weights = tmp_path / "packed", field("xyz", seed=1).reset_coords(drop=True)
    dataset = field("time", "xyz", missing=0.2).reset_coords(drop=True).to_dataset()
    packing = {"field0": {"dtype": "int16", "scale_factor": 0.5, "_FillValue": -1}}
    if engine == "zarr":
        dataset.to_zarr(path, encoding=packing, zarr_format=2)
    else:
        dataset.to_netcdf(path, encoding=packing, engine=engine)
    with xr.open_dataarray(path, engine=engine) as opened:
        with monkeypatch.context() as patch, dask.config.set(scheduler=refuse):
            patch.setattr(xr.core.indexing.LazilyIndexedArray, "get_duck_array", refuse)
            result = ours(opened, weights)
        assert_matches(result, theirs(opened.compute(), weights))


def test_bad_arguments():
    a = field("time", "lat")
    with pytest.raises(TypeError, match="dot: needs at least one DataArray"):
        dot()
    with pytest.raises(TypeError, match="dot: operand 1 must be a DataArray, not nd"):
        dot(a, a.values)
    with pytest.raises(TypeError, match="data must be .* Dataset; pick a variable"):
        weighted_mean(a.to_dataset(), a)
    with pytest.raises(ValueError, match=r"'lon' is in no operand.*\('time', 'lat'\)"):
        weighted_mean(a, a, "lon")
    with pytest.raises(
        ValueError, match="operand 0 needs a dimension 'lat' of length 3"
    ):
        cross(a, a, dim="lat")


def test_without_xarray_the_error_says_how_to_install_it():
    code = "import sys; sys.modules['xarray'] = None; import contractile.xarray"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install xarray" in run.stderr


def test_an_array_of_the_sparse_package():
    sparse = pytest.importorskip("sparse")
    halves = sparse.COO.from_numpy(np.kron(np.eye(2), [0.5, 0.5]))
    data = xr.DataArray([1, 3, 5, 7], dims="x")
    result = dot(data, xr.DataArray(halves, dims=("y", "x")))
    assert hasattr(origins(result.data)[1], "matrix")
    assert result.values.tolist() == [2, 6]
    with pytest.raises(ValueError, match="fill value 1"):
        ct.matmul(halves + 1, data.values)


STEPS = """
(a - a.mean("time")) / a.std("time"); a * w; np.cos(a); a.sum(("lat", "lon")); a.count()
a.sum("time", min_count=4); a.var("lat", ddof=1); a.min("lon"); a.max(skipna=False)
a.fillna(0).argmax("lat"); (a > 1).any("time"); a.where(a > 1); xr.where(a > 1, a, w)
a.clip(1, 2); a.astype("f4"); a.round(); a.isnull(); a.fillna(0).astype(int).notnull()
a.isel(time=0, lon=[3, 1]); a.isel(lat=[1, 0], lon=[0, 2]); a.sel(lat=slice(10, 40))
a.sortby("lat", ascending=False); a + a.isel(lat=[2, 1]); a.reindex(lat=[10, 15])
a.stack(cell=("lat", "lon")); a.transpose("lon", ...); a.expand_dims(band=2); a.T
xr.broadcast(a.isel(lat=0, drop=True), w)[0]; a.chunk(time=1); a.diff("time")
xr.dot(a, w); xr.dot(w, a); a @ a; a.weighted(w).mean("lat"); a.weighted(w).std("lat")
a.weighted(w).sum(); xr.concat([a, a], "time"); xr.concat([a, 2 * a], "run")
a.groupby("half").mean(); a.groupby("half") - a.groupby("half").mean()
a.coarsen(lon=2).mean(); a.to_dataset().mean("time").field0; a.copy()
"""


@pytest.mark.parametrize("text", STEPS.strip().replace("\n", "; ").split("; "))
def test_xarrays_own_operations_are_planned(text):
    a, w = field("time", "lat", "lon", missing=0.2), field("lat", seed=1)
    a = a.assign_coords(half=("time", [0, 1, 0, 1, 0]))
    expected = eval(text, globals(), {"a": a, "w": w})
    result = eval(text, globals(), {"a": a.copy(data=ct.asarray(a.values)), "w": w})
    assert isinstance(result.data, ct.Array)
    assert not opaque(result.data)
    assert result.dtype == expected.dtype
    xr.testing.assert_allclose(result.copy(data=interpreted(result.data)), expected)
