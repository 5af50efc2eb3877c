"""The time-by-time covariance of area-weighted anomalies, from packed monthly files.

Reads FOLDER/sst-*.nc, which make_months.py writes, into FOLDER/covariance.nc.
"""

import argparse
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import xarray as xr

import contractile as ct
import contractile.xarray as cx


def covariance(folder: Path) -> xr.DataArray:
    sst = cx.open(sorted(folder.glob("sst-*.nc")), "sst")  # NaN on land
    anomaly = sst.groupby("time.month") - sst.groupby("time.month").mean()
    area = np.cos(np.deg2rad(sst.lat)).astype(sst.dtype)
    x = (anomaly * np.sqrt(area / area.mean())).fillna(0).drop_vars("month")
    total = xr.dot(x, x.rename(time="other_time"), dim=["lat", "lon"])
    result = total / (sst.lat.size * sst.lon.size)
    return result.rename("covariance").assign_attrs(units="K2")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--memory", default="250MB", help="of each process")
    parser.add_argument("--workers", type=int, help="default: this process's threads")
    args = parser.parse_args()

    result = covariance(args.folder)
    with ct.cluster(workers=args.workers) if args.workers else nullcontext():
        print(ct.explain(result.data, memory=args.memory))
        target = args.folder / "covariance.nc"
        cx.store(result, target, memory=args.memory, overwrite=True)


if __name__ == "__main__":
    main()
