"""Computing, indexing, weighing and filling, which xarray leaves to Dask."""

from __future__ import annotations

from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from contractile import driver
from contractile.api.array import Array, lazy_if_possible
from contractile.api.creation import asarray
from contractile.api.numpy.table import Function, require
from contractile.ir import Node
from contractile.ir.ops.apply import Output, apply, costs
from contractile.xarray.hooks.installing import built, hook, is_ours


@hook("xarray.namedarray.daskmanager", "DaskManager.compute")
def _compute(original: Function, manager: Any, *data: Any) -> tuple[Any, ...]:
    """Run ``.compute()`` and ``.load()`` in the budget, unless Dask's keywords come."""
    require(any(map(is_ours, data)) and all(isinstance(x, da.Array) for x in data))
    results = driver.compute(*data)
    return results if len(data) > 1 else (results,)


@hook("xarray.core.indexing", "DaskIndexingAdapter._vindex_get")
def _pointwise(original: Function, adapter: Any, indexer: Any) -> Array:
    """Index as xarray indexes NumPy's arrays, since ``vindex`` is left to Dask."""
    require(any(map(is_ours, (adapter.array, *indexer.tuple))))
    require(lazy_if_possible(adapter.array) is not None)
    return xr.core.nputils.NumpyVIndexAdapter(asarray(adapter.array))[indexer.tuple]


@hook("xarray.computation.weighted", "Weighted.__init__")
def _weighted(original: Function, weighted: Any, obj: Any, weights: Any) -> None:
    """Check lazy weights for NaN as a step of the program."""
    require(isinstance(weights, xr.DataArray) and is_ours(weights.variable._data))

    def check(values: Node) -> Node:
        return apply(checked_weights, [values], [0], [Output((), values.dtype)])[0]

    if weights.dtype.kind in "fc":
        weights = weights.copy(deep=False, data=built("weights", check, weights.data))
    original(weighted, obj, xr.DataArray(0))
    weighted.weights = weights


@costs(workspace=lambda x: x.size, seconds=lambda x: 1e-9 * x.size)
def checked_weights(weights: np.ndarray) -> np.ndarray:
    """Return the weights, or raise xarray's error if one is NaN."""
    xr.DataArray(0).weighted(xr.DataArray(weights))
    return weights


@hook("xarray.compat.dask_array_ops", "push")
def _push(
    original: Function, array: Any, n: int | None, axis: int, method: str = ""
) -> Any:
    """Plan ``ffill`` and ``bfill``. ``method`` only shapes Dask's tree of tasks."""
    require(is_ours(array) and array.size and (n is None or n >= 0))
    if array.dtype.kind not in "fc":
        return array.copy()
    length = array.shape[axis]
    limit = length if n is None else int(n)

    def fill(rows: Node) -> Node:
        output = Output((length,), rows.dtype)
        return apply(filled_forward, [rows, limit], [1], [output])[0]

    return np.moveaxis(built("ffill", fill, np.moveaxis(array, axis, -1)), -1, axis)


def filled_forward(rows: np.ndarray, limit: int) -> np.ndarray:
    """Replace each NaN with the last number before it, at most ``limit`` places back.

    >>> filled_forward(np.array([np.nan, 1, np.nan, np.nan, 2]), 1)
    array([nan,  1.,  1., nan,  2.])
    """
    length = rows.shape[-1]
    places = np.arange(length, dtype=np.min_scalar_type(length))
    sources = np.maximum.accumulate(places * (rows == rows), axis=-1)
    filled = np.take_along_axis(rows, sources, axis=-1)
    if limit < length:
        filled[places - sources > limit] = np.nan
    return filled
