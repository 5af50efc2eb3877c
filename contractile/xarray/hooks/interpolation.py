"""``interp`` along one dimension, from the two neighbours of each point."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import xarray as xr

from contractile.api.numpy.table import Function, require
from contractile.ir import Node
from contractile.ir.ops.apply import Output, apply, costs
from contractile.xarray.hooks.installing import built, hook, is_ours

_MODULE = "xarray.core.missing"


@hook(_MODULE, "interpolate_variable")
def _interpolate(
    original: Function, var: Any, indexes_coords: Any, *, method: str, kwargs: Any
) -> Any:
    """Interpolate along the variable's last dimension, as SciPy's ``interp1d`` does.

    All other cases go on to ``apply_ufunc``, and so to SciPy itself.
    """
    require(is_ours(var._data) and len(indexes_coords) == 1)
    # SciPy gives a lone series to ``np.interp``, which differs beside NaN.
    require(method in ("linear", "nearest") and var.shape[-1] > 1 and var.ndim > 1)
    require(kwargs.keys() <= {"fill_value", "bounds_error"})
    require(not kwargs.get("bounds_error"))
    fill = np.nan if kwargs.get("fill_value") is None else kwargs["fill_value"]
    extrapolates = isinstance(fill, str) and fill == "extrapolate"
    require(extrapolates or isinstance(fill, int | float))
    ((old, new),) = indexes_coords.values()
    require(new.ndim <= 1 and set(new.dims).isdisjoint(var.dims[:-1]))
    require(not is_ours(new._data) and var.dtype.kind != "c")
    (old,), (new,) = sys.modules[_MODULE]._floatize_x([old.compute()], [new.compute()])
    known, wanted = old.values, np.atleast_1d(new.values)
    require(known.dtype.kind in "if" and wanted.dtype.kind in "if" and wanted.size)
    require((known[:-1] < known[1:]).all())

    data = var.data if var.dtype.kind == "f" else var.data.astype(float)
    wanted = wanted if wanted.dtype.kind == "f" else wanted.astype(float)
    values = (_linear if method == "linear" else _nearest)(data, known, wanted)
    outside = (wanted < known[0]) | (wanted > known[-1])
    if not extrapolates and outside.any():
        values = np.where(outside, fill, values)
    dims = (*var.dims[:-1], *new.dims)
    return xr.Variable(dims, values if new.ndim else values[..., 0], var.attrs)


def _linear(data: Any, known: np.ndarray, wanted: np.ndarray) -> Any:
    above = np.searchsorted(known, wanted).clip(1, len(known) - 1)
    steps, offsets = known[above] - known[above - 1], wanted - known[above - 1]
    if 2 * len(wanted) <= len(known):  # Two gathers read no more than one pass does.
        return between_neighbours(data, above, steps, offsets)

    def interpolate(*nodes: Node) -> Node:
        output = Output(wanted.shape, np.result_type(data.dtype, steps, offsets))
        return apply(between_neighbours, nodes, [1, 1, 1, 1], [output])[0]

    return built("interp", interpolate, data, above, steps, offsets)


@costs(
    workspace=lambda rows, above, *_: 40 * rows.size // rows.shape[-1] * above.size,
    seconds=lambda rows, above, *_: 6e-9 * rows.size / rows.shape[-1] * above.size,
)
def between_neighbours(rows: Any, above: Any, steps: Any, offsets: Any) -> Any:
    """Go from the value before each of ``above`` towards it, by offset over step."""
    low = rows[..., above - 1]
    return (rows[..., above] - low) / steps * offsets + low


def _nearest(data: Any, known: np.ndarray, wanted: np.ndarray) -> Any:
    halves = known / 2.0
    return data[..., np.searchsorted(halves[1:] + halves[:-1], wanted)]
