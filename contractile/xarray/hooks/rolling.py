"""Rolling windows, which xarray makes with Dask's function or gives to bottleneck."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from contractile.api.numpy.table import Function, require
from contractile.xarray.hooks.installing import hook, is_ours

_SPREAD_NAN = ("sum", "mean", "min", "max", "var", "std", "median")
_XARRAYS_KEYWORDS = {
    *("numbagg_move_func", "rolling_agg_func", "keep_attrs", "fillna"),
    "sliding_window_view_kwargs",
}
"""Those that xarray adds to a reduction. Any other is the user's."""


@hook("xarray.core.duck_array_ops", "sliding_window_view")
def _windows(
    original: Function,
    array: Any,
    window_shape: Any,
    axis: Any = None,
    automatic_rechunk: bool = True,
) -> Any:
    require(is_ours(array))
    return sliding_window_view(array, window_shape, axis)


@hook("xarray.computation.rolling", "DataArrayRolling._array_reduce")
def _reduce(
    original: Function,
    rolling: Any,
    *,
    bottleneck_move_func: Any,
    array_agg_func: Any,
    **keywords: Any,
) -> Any:
    require(is_ours(rolling.obj.variable._data))
    # The mean is the only reduction that comes without a function of arrays.
    name = "mean" if array_agg_func is None else array_agg_func.__name__
    is_plain = keywords.keys() <= _XARRAYS_KEYWORDS
    needs_all = rolling.min_periods == prod(rolling.window)
    if name in _SPREAD_NAN and is_plain and needs_all and rolling.obj.dtype.kind == "f":
        return _of_full_windows(rolling, name, keywords["keep_attrs"])
    return original(
        rolling, bottleneck_move_func=None, array_agg_func=array_agg_func, **keywords
    )


def _of_full_windows(rolling: Any, name: str, keep_attrs: bool) -> Any:
    """Reduce windows that must be full, without counting what each one holds.

    A NaN in the data or in the padding makes its windows NaN by itself.
    """
    obj, axes = rolling.obj, rolling.obj.get_axis_num(rolling.dim)
    widths = [(0, 0)] * obj.ndim
    for axis, width, centred in zip(axes, rolling.window, rolling.center, strict=True):
        before = width // 2 if centred else width - 1
        widths[axis] = before, width - 1 - before
    padded = np.pad(obj.data, widths, constant_values=np.nan)
    windows = sliding_window_view(padded, rolling.window, axes)
    values = getattr(np, name)(windows, axis=tuple(range(obj.ndim, windows.ndim)))
    attributes = obj.attrs if keep_attrs else {}
    return type(obj)(values, obj.coords, obj.dims, obj.name, attributes)
