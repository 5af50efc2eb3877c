"""Write two years of made-up daily sea temperatures, one packed NetCDF file a month."""

import argparse
from pathlib import Path

import numpy as np
import xarray as xr


def write_months(folder: Path, rows: int, compressed: bool = False) -> None:
    random = np.random.default_rng(0)
    lat = (np.arange(rows) + 0.5) * 180 / rows - 90
    lon = np.arange(2 * rows) * 180 / rows
    land = np.outer(np.cos(np.deg2rad(lat)), np.sin(np.deg2rad(2 * lon))) > 0.5
    climate = np.where(land, np.nan, 275 + 25 * np.cos(np.deg2rad(lat))[:, None])
    for month in np.arange("2020-01", "2022-01", dtype="datetime64[M]"):
        days = np.arange(month, month + np.timedelta64(1, "M"), dtype="datetime64[D]")
        season = 3 * np.sin(2 * np.pi * month.astype(int) / 12)
        values = random.standard_normal((len(days), *land.shape), "float32")
        values += climate + season
        coordinates = {"time": days.astype("datetime64[ns]"), "lat": lat, "lon": lon}
        sst = xr.DataArray(values, coordinates, name="sst", attrs={"units": "K"})
        sst.encoding = {
            "dtype": "int16",
            "scale_factor": np.float32(0.002),
            "add_offset": np.float32(285 + season),  # Each file has its own packing.
            "_FillValue": -32768,
        }
        if compressed:
            sst.encoding |= {
                "zlib": True,
                "complevel": 1,
                "chunksizes": (1, *land.shape),
            }
        sst.to_netcdf(folder / f"sst-{month}.nc", engine="h5netcdf")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=540, help="540 gives 850 MB")
    parser.add_argument("--compressed", action="store_true")
    args = parser.parse_args()

    args.folder.mkdir(parents=True, exist_ok=True)
    write_months(args.folder, args.rows, args.compressed)
    print(f"wrote 24 files to {args.folder}")


if __name__ == "__main__":
    main()
