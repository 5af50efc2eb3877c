"""Medians, quantiles and percentiles, with and without NaN."""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from contractile.api.numpy.axes import is_index, moved_last, tiny
from contractile.api.numpy.handlers import SCALARS, function, node_of
from contractile.api.numpy.table import leaves, require
from contractile.dask_interop import Lazy
from contractile.ir import Node, build
from contractile.ir.along_axis.quantiles import quantile
from contractile.ir.ops.apply import Output, apply


def _median(
    target: Any,
    a: Any,
    axis: Any = None,
    *,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Node:
    """Plan a median. ``overwrite_input`` only permits a change, and none is made."""
    node = _operand(a, axis, keepdims)
    dtype = _tried(target, node, axis=axis)
    half = build.load(np.array(0.5))
    return _quantiles(target, node, half, axis, "median", keepdims, dtype)


def _quantile(
    target: Any,
    a: Any,
    q: Any,
    axis: Any = None,
    *,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
) -> Node:
    node, shares = _operand(a, axis, keepdims), node_of(q)
    require(shares.size and shares.dtype.kind in "iuf")
    # A lazy ``q`` is checked when the job runs.
    stand_in = np.zeros_like(tiny(shares)) if isinstance(q, Lazy) else q
    dtype = _tried(target, node, stand_in, axis=axis, method=method)
    if "percentile" in target.__name__:
        shares = build.elementwise(np.divide, shares, 100)
    elif shares.dtype.kind != "f":  # These are 0 or 1, and NumPy does not interpolate.
        shares = build.cast(shares, float)
        method = "lower" if method == "linear" or dtype.kind != "f" else method
    return _quantiles(target, node, shares, axis, method, keepdims, dtype)


def _operand(a: Any, axis: Any, keepdims: Any) -> Node:
    node = node_of(a)
    require(axis is None or all(map(is_index, leaves(axis))))
    require(node.size and isinstance(keepdims, SCALARS))
    return node


def _tried(target: Any, node: Node, *arguments: Any, **keywords: Any) -> np.dtype:
    """Call NumPy on one value, to raise its errors now and to learn its dtype."""
    with warnings.catch_warnings(action="ignore"):
        return np.asarray(target(tiny(node), *arguments, **keywords)).dtype


def _quantiles(
    target: Any,
    node: Node,
    q: Node,
    axis: Any,
    method: str,
    keepdims: bool,
    dtype: np.dtype,
) -> Node:
    """Make the result, which has the axes of ``q`` before those that are kept."""
    every = range(node.ndim)
    axes = sorted(normalize_axis_tuple(every if axis is None else axis, node.ndim))
    rows = moved_last(node, axes) if axes else build.reshape(node, (*node.shape, 1))
    rank, skip_nan = max(1, len(axes)), target.__name__.startswith("nan")
    arguments = [rows, build.reshape(q, (q.size,)), rank, method, skip_nan, dtype]
    (found,) = apply(quantile, arguments, [rank, 1], [Output((q.size,), dtype)])
    found = build.transpose(found, [found.ndim - 1, *range(found.ndim - 1)])
    kept = [
        1 if n in axes else node.shape[n] for n in every if keepdims or n not in axes
    ]
    return build.reshape(found, (*q.shape, *kept))


_target: Any
for _target in (np.median, np.nanmedian):
    function(_target)(partial(_median, _target))
for _target in (np.quantile, np.nanquantile, np.percentile, np.nanpercentile):
    function(_target)(partial(_quantile, _target))
