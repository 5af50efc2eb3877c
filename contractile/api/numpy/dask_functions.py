"""NumPy's functions that Dask answers, as adapters for the route in ``by_dask``.

Each adapter names the parameters that Dask honours, and requires what else must hold
for Dask's answer to be NumPy's. ``tests/api/test_numpy_table.py`` compares every
adapter, with each of its parameters, to NumPy.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from contractile.api.array import lazy_if_possible
from contractile.api.numpy.by_dask import aligned
from contractile.api.numpy.handlers import SCALARS, call_in_dask
from contractile.api.numpy.table import F, Function, entry, leaves, require


def _adapts(*targets: Function) -> Callable[[F], F]:
    def register(adapter: F) -> F:
        for target in targets:
            entry(target).by_dask = adapter
        return adapter

    return register


def _adapts_each(*targets: Function) -> Callable[[F], F]:
    """Register an adapter whose first parameter is Dask's function of the same name."""

    def register(adapter: F) -> F:
        for target in targets:
            entry(target).by_dask = partial(adapter, partial(call_in_dask, target))
        return adapter

    return register


def _is_unplanned(*values: Any) -> bool:
    """Tell whether some operand is masked, of unknown length, or not numeric."""
    for value in leaves(values):
        if isinstance(value, da.Array):
            if lazy_if_possible(value) is None:
                return True
        elif (
            isinstance(value, np.ma.MaskedArray)
            or np.asarray(value).dtype.kind not in "biufc"
        ):
            return True
    return False


# Planned functions, on operands that cannot be planned


@_adapts_each(np.sum, np.prod, np.mean, np.nansum, np.nanprod, np.nanmean)
def _total(
    reduce: Function,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
) -> Any:
    require(_is_unplanned(a) and a.dtype != np.float16)
    require(dtype is None or np.can_cast(a.dtype, dtype, "same_kind"))
    return reduce(a, axis, dtype, keepdims)


@_adapts_each(np.var, np.std, np.nanvar, np.nanstd)
def _spread(
    reduce: Function, a: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False
) -> Any:
    require(_is_unplanned(a) and a.dtype != np.float16)
    return reduce(a, axis, keepdims=keepdims, ddof=ddof)


@_adapts_each(np.min, np.max, np.any, np.all)
def _extreme(
    reduce: Function, a: Any, axis: Any = None, *, keepdims: bool = False
) -> Any:
    require(_is_unplanned(a))
    return reduce(a, axis, keepdims)


@_adapts(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None) -> Any:
    return da.count_nonzero(a, axis)


@_adapts(np.where)
def _where(condition: Any, x: Any, y: Any, /) -> Any:
    require(isinstance(condition, da.Array) and _is_unplanned(condition, x, y))
    return da.core.elemwise(np.where, *aligned((condition, x, y)))


@_adapts(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None) -> Any:
    require(
        isinstance(a, da.Array)
        and all(x is None or isinstance(x, SCALARS) for x in (a_min, a_max))
    )
    return a.map_blocks(np.clip, a_min, a_max)


@_adapts(np.round, np.around)
def _round(a: Any, decimals: int = 0) -> Any:
    return a.map_blocks(np.round, decimals)


@_adapts_each(np.concatenate, np.stack)
def _join(join: Function, arrays: Any, axis: int = 0) -> Any:
    require(
        isinstance(arrays, list | tuple) and _is_unplanned(arrays) and axis is not None
    )
    return join(arrays, axis)


@_adapts_each(np.zeros_like, np.ones_like, np.empty_like)
def _like(make: Function, a: Any, dtype: Any = None) -> Any:
    return make(a, dtype=dtype)


@_adapts(np.full_like)
def _full_like(a: Any, fill_value: Any, dtype: Any = None) -> Any:
    require(np.isscalar(fill_value))
    return da.full_like(a, fill_value, dtype=dtype)


# Sets


@_adapts(np.union1d)
def _union1d(ar1: Any, ar2: Any) -> Any:
    return da.union1d(ar1, ar2)
