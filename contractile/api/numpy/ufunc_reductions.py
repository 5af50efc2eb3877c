"""``ufunc.reduce``, for any of NumPy's ufuncs of two arguments."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from contractile.api.numpy.handlers import SCALARS, Operation, as_planned, node_of
from contractile.api.numpy.reductions import reduce_with
from contractile.api.numpy.table import require
from contractile.ir import Node
from contractile.ir.ops.apply import Output, apply
from contractile.ir.reducers.by_ufunc import ByUfunc

_NAMED: dict[np.ufunc, Callable[..., Any]] = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.maximum: np.max,
    np.minimum: np.min,
    np.fmax: np.nanmax,
    np.fmin: np.nanmin,
    np.logical_and: np.all,
    np.logical_or: np.any,
}


def reduce(
    ufunc: np.ufunc,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    keepdims: bool = False,
    **options: Any,
) -> Any:
    """Plan ``ufunc.reduce``, whose ``options`` are ``initial`` and ``where``."""
    require(getattr(np, ufunc.__name__, None) is ufunc)
    require(options.keys() <= {"initial", "where"})
    x, where = as_planned(array), options.pop("where", True)
    require(all(isinstance(value, SCALARS) for value in options.values()))
    # NumPy checks the arguments and gives the dtype, from at most one value.
    sample = np.ones([min(n, 1) for n in x.shape], x.dtype)
    mask: Any = True if where is True else np.ones((), bool)
    dtype = ufunc.reduce(sample, axis, dtype, where=mask, **options).dtype
    require(dtype.kind in "biufc" and x.ndim)
    x = x if ufunc in (np.add, np.multiply) else x.astype(dtype)
    if ufunc in _NAMED and not (dtype.kind == "b" and options):
        typed = {"dtype": dtype} if ufunc in (np.add, np.multiply) else {}
        named = _NAMED[ufunc]
        return named(x, axis, keepdims=keepdims, where=where, **typed, **options)
    require(x.size and axis != ())
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    if ufunc.identity is None:
        require(where is True and len(axes) == 1)
        in_order = Operation("reduce", partial(_in_order, ufunc, options), _dasks_sum)
        result = in_order(np.moveaxis(x, axes[0], -1))
    else:
        reducer = ByUfunc(ufunc.__name__)
        if where is not True:
            require((where := as_planned(where)).dtype == bool)
            x = np.where(np.broadcast_to(where, x.shape), x, *reducer.identity(dtype))
        result = reduce_with(reducer, x.astype(dtype), axes, dtype)
        if options:
            result = ufunc(
                ufunc.reduce(np.empty(0, dtype), 0, dtype, **options), result
            )
    return np.expand_dims(result, axes) if keepdims else result


def _in_order(ufunc: np.ufunc, options: dict[str, Any], x: Any) -> Node:
    node = node_of(x)
    arguments = [node, ufunc.__name__]
    return apply(reduced_in_order, arguments, [1], [Output((), node.dtype)], **options)[
        0
    ]


def _dasks_sum(x: da.Array) -> da.Array:
    return x.sum(-1)


def reduced_in_order(rows: np.ndarray, name: str, **options: Any) -> Any:
    """Reduce whole rows, for a ufunc whose result depends on their order."""
    return getattr(np, name).reduce(rows, -1, rows.dtype, **options)
