"""Keeps xarray's operations planned where xarray would turn to Dask or flox by name.

Most of xarray calls NumPy's functions, which `Array` answers. The rest has no public
seam: xarray's manager of Dask arrays claims every Dask collection, and refuses a second
manager. So importing this package wraps a few functions of xarray and flox. Each
wrapper acts only if it is given an `Array`, and otherwise calls the original.

``tests/xarray/test_xarray_hooks.py`` pins what the wrappers assume.
"""

from contractile.xarray.hooks import (  # noqa: F401  They install their hooks.
    arrays,
    flox_groups,
    groupby,
    gufuncs,
    interpolation,
    least_squares,
    rolling,
)
