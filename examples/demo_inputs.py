"""Write the two matrices that `make demo` multiplies: one .npy, one Zarr."""

import sys
from pathlib import Path

import numpy as np
import zarr

folder = Path(sys.argv[1])
folder.mkdir(exist_ok=True)
rng = np.random.default_rng(0)
np.save(folder / "A.npy", rng.standard_normal((6000, 4000), dtype="float32"))
b = rng.standard_normal((4000, 5000), dtype="float32")
zarr.create_array(folder / "B.zarr", data=b, chunks=(1000, 1000), overwrite=True)
