"""The import of xarray, and lazy access to variables that it has not yet read."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from contractile.api.array import as_array
from contractile.dask_interop.inputs import from_node
from contractile.dask_interop.xarray_files import load_lazy
from contractile.extras import require

if TYPE_CHECKING:
    import xarray as xr
else:
    xr = require("xarray", "xarray")

__all__ = ["unloaded", "xr"]


def unloaded(array: Any) -> Any:
    """Return the DataArray or Variable, made lazy if ``.data`` would load a file."""
    variable = array if isinstance(array, xr.Variable) else array.variable
    # xarray has no public way to tell loaded data from data that is still on disk.
    indexing = xr.core.indexing
    on_disk = isinstance(variable._data, indexing.ExplicitlyIndexed)
    if not on_disk or variable._in_memory or array.dtype.kind not in "biufc":
        return array
    node = load_lazy(indexing.ImplicitToExplicitIndexingAdapter(variable._data))
    return array.copy(deep=False, data=as_array(from_node(node)))
