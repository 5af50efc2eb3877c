"""The area-weighted mean temperature of the equatorial sea, month by month.

The NetCDF file is the OSTIA sample in iris-sample-data (British Crown copyright, Open
Government Licence). Land is missing in it, and is skipped. Needs the extra `netcdf`
and `pip install iris-sample-data`.
"""

from pathlib import Path

import iris_sample_data
import numpy as np
import xarray as xr

import contractile.xarray as cx

path = Path(iris_sample_data.path, "ostia_monthly.nc")
grid = ["latitude", "longitude"]

with xr.open_dataset(path, chunks={"time": 12}) as dataset:
    temperature = dataset.surface_temperature
    area = np.cos(np.deg2rad(dataset.latitude.astype("float64")))
    mean = cx.weighted_mean(temperature, area, dim=grid).compute()
    reference = temperature.weighted(area).mean(grid).compute()

for name, month in [("warmest", mean.idxmax()), ("coolest", mean.idxmin())]:
    kelvin = mean.sel(time=month).item()
    print(f"{name} month: {month.dt.strftime('%Y-%m').item()}, {kelvin:.2f} K")

xr.testing.assert_allclose(mean, reference, rtol=1e-12, atol=0)
print(f"all {mean.size} months agree with xarray")
