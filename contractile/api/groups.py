"""Reductions into groups."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from contractile.api.contractions.arguments import as_axis, as_integer
from contractile.api.contractions.call import Call
from contractile.ir import Node, build
from contractile.ir.grouping import require_below
from contractile.ir.ops.scatter import scatter
from contractile.ir.reducers import Max, Min, Reducer, Sum, Variance

if TYPE_CHECKING:
    from contractile.api.array import Array

_WAYS = ("sum", "count", "mean", "var", "std", "min", "max")


def group_reduce(
    x: Any, labels: Any, how: str = "sum", *, size: int, axis: int = 0
) -> Array:
    """Reduce one axis of ``x`` to ``size`` groups, lazily and in one pass.

    Parameters
    ----------
    x
        The values.
    labels
        One integer for each position along ``axis``, lazy or not: the number of its
        group. A negative label leaves the position out. One of ``size`` or more is an
        error, which lazy labels raise when the job runs.
    how
        ``"sum"``, ``"count"``, ``"mean"``, ``"var"``, ``"std"``, ``"min"`` or
        ``"max"``. With ``"nan"`` in front, as in ``"nanmean"``, NaN is left out.
    size
        The number of groups.
    axis
        The axis of ``x`` that is reduced.

    Returns
    -------
    An array like ``x``, with ``size`` as the length of ``axis``. An empty group gives
    0 for sums and counts, and otherwise NaN. So the minimum and maximum of integers
    are ``float64``; other dtypes are those of NumPy's reductions.

    Examples
    --------
    >>> import contractile as ct
    >>> ct.group_reduce([1, 2, 4, 8], [0, 2, 0, -1], "mean", size=3).compute()
    array([2.5, nan, 2. ])
    """
    if not isinstance(how, str) or how.removeprefix("nan") not in _WAYS:
        raise ValueError(
            f"group_reduce: how is {how!r}, but must be one of {', '.join(_WAYS)}, "
            "with or without 'nan' in front"
        )
    call = Call("group_reduce", {"x": x, "labels": labels}, None)
    values, groups = (lazy.dense() for lazy in call.lazies)
    call.require_rank(0, 1)
    axis = as_axis(axis, values.ndim, f"group_reduce: {call.describe(0)}")
    if (size := as_integer(size, "group_reduce: size")) < 0:
        raise call.error(f"size is {size}, but must not be negative")
    if groups.shape != (values.shape[axis],):
        raise call.error(
            f"{call.describe(1)}, must have one entry for each position along axis "
            f"{axis} of {call.describe(0)}"
        )
    if groups.dtype.kind not in "iub" and groups.size:
        raise TypeError(f"group_reduce: labels must be integers, not {groups.dtype}")
    if isinstance(labels, np.ndarray | list | tuple | range):
        require_below(np.asarray(labels), size)
    return call.finish(_Groups(groups, size, axis).reduce(values, how), None)


class _Groups:
    """Builds each grouped reduction from scatters that have the result's shape.

    The common shape lets one stage compute the scatters side by side.
    """

    def __init__(self, labels: Node, size: int, axis: int) -> None:
        self._labels, self._size, self._axis = labels, size, axis

    def reduce(self, x: Node, how: str) -> Node:
        name = how.removeprefix("nan")
        skip_nan = name != how and x.dtype.kind in "fc"
        inexact = x.dtype if x.dtype.kind in "fc" else np.dtype(np.float64)
        real = np.finfo(inexact).dtype
        wide = np.promote_types(inexact, np.float64)
        if name == "count":
            return self._count(x, skip_nan)
        if name == "sum":
            return self._sum(x, skip_nan, np.zeros(0, x.dtype).sum().dtype)
        if name == "mean":
            total, count = self._sum(x, skip_nan, wide), self._count(x, skip_nan)
            return build.cast(build.elementwise(np.divide, total, count), inexact)
        if name == "var":
            return self._scatter(x, Variance(skip_nan), real)
        if name == "std":
            variance = self._scatter(x, Variance(skip_nan), np.finfo(wide).dtype)
            return build.cast(build.elementwise(np.sqrt, variance), real)
        reducer = Min(skip_nan) if name == "min" else Max(skip_nan)
        extreme = self._scatter(x, reducer, x.dtype)
        if skip_nan:  # The reducer starts from NaN.
            return extreme
        filled = build.elementwise(np.greater, self._count(x, False), 0)
        return build.elementwise(np.where, filled, build.cast(extreme, inexact), np.nan)

    def _count(self, x: Node, skip_nan: bool) -> Node:
        counted = build.full(x.shape, True, bool)
        if skip_nan:
            counted = build.elementwise(np.equal, x, x)
        return self._scatter(counted, Sum(), np.dtype(np.int64))

    def _sum(self, x: Node, skip_nan: bool, dtype: np.dtype) -> Node:
        if skip_nan:
            x = build.elementwise(np.where, build.elementwise(np.isnan, x), 0, x)
        return self._scatter(x, Sum(), dtype)

    def _scatter(self, x: Node, reducer: Reducer, dtype: np.dtype) -> Node:
        return scatter(x, self._labels, self._size, self._axis, reducer, dtype)
