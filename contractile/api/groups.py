"""Reductions into groups."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from contractile.api.contractions.arguments import as_axis, as_integer
from contractile.api.contractions.call import Call
from contractile.ir import Node, build
from contractile.ir.grouping import require_below
from contractile.ir.ops.scatter import scatter
from contractile.ir.reducers import (
    ArgMax,
    ArgMin,
    First,
    Last,
    Max,
    Mean,
    Min,
    Product,
    Reducer,
    Sum,
    Variance,
)
from contractile.ir.reducers.base import INDEX, double_of

if TYPE_CHECKING:
    from contractile.api.array import Array

PICKS = {"min": Min, "max": Max, "first": First, "last": Last}
"""The reducers whose result is one of the group's values."""
_WAYS = (
    *("sum", "count", "mean", "var", "std", "prod", "any", "all"),
    *(*PICKS, "argmin", "argmax"),
)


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
        IndexError, which lazy labels raise when the job runs.
    how
        ``"sum"``, ``"count"``, ``"mean"``, ``"var"``, ``"std"``, ``"prod"``,
        ``"any"``, ``"all"``, ``"min"``, ``"max"``, ``"first"``, ``"last"``,
        ``"argmin"`` or ``"argmax"``. The last two give positions along ``axis``. With
        ``"nan"`` in front, as in ``"nanmean"``, NaN is left out.
    size
        The number of groups.
    axis
        The axis of ``x`` that is reduced.

    Returns
    -------
    An array like ``x``, with ``size`` as the length of ``axis``. An empty group gives
    0 for sums and counts, 1 for products, False for ``"any"``, True for ``"all"``, -1
    for positions, and otherwise NaN. So the minimum, maximum, first and last of
    integers are ``float64``; other dtypes are those of NumPy's reductions.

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
    values, groups = (lazy.node for lazy in call.lazies)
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
    return call.finish(Scatters(groups, size, axis).reduce(values, how), None)


class Scatters:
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
        if name == "count":
            return self._count(x, skip_nan)
        if name in ("sum", "prod"):
            reducer, neutral = (Sum(), 0) if name == "sum" else (Product(), 1)
            dtype = np.zeros(0, x.dtype).sum().dtype
            return self._scatter(_filled(x, skip_nan, neutral), reducer, dtype)
        if name in ("any", "all"):
            truths = build.cast(_filled(x, skip_nan, name == "all"), bool)
            return self._scatter(
                truths, Max() if name == "any" else Min(), truths.dtype
            )
        if name == "mean":
            return self._scatter(x, Mean(skip_nan), inexact)
        if name == "var":
            return self._scatter(x, Variance(skip_nan), real)
        if name == "std":
            variance = self._scatter(x, Variance(skip_nan), double_of(real))
            return build.cast(build.elementwise(np.sqrt, variance), real)
        if name in ("argmin", "argmax"):
            search, worst = (ArgMin(), np.inf) if "min" in name else (ArgMax(), -np.inf)
            places = self._scatter(_filled(x, skip_nan, worst), search, INDEX)
            return self._unless_empty(places, x, skip_nan, -1)
        picked = self._scatter(x, PICKS[name](skip_nan), x.dtype)
        if skip_nan:  # The reducer starts from NaN.
            return picked
        return self._unless_empty(build.cast(picked, inexact), x, False, np.nan)

    def _unless_empty(self, result: Node, x: Node, skip_nan: bool, other: Any) -> Node:
        met = self._scatter(_present(x, skip_nan), Max(), np.dtype(bool))
        return build.elementwise(np.where, met, result, other)

    def _count(self, x: Node, skip_nan: bool) -> Node:
        return self._scatter(_present(x, skip_nan), Sum(), INDEX)

    def _scatter(self, x: Node, reducer: Reducer, dtype: np.dtype) -> Node:
        return scatter(x, self._labels, self._size, self._axis, reducer, dtype)


def _present(x: Node, skip_nan: bool) -> Node:
    if skip_nan:
        return build.elementwise(np.equal, x, x)
    return build.full(x.shape, True, bool)


def _filled(x: Node, skip_nan: bool, value: Any) -> Node:
    """Put a value that changes no result in the place of NaN, if that is skipped."""
    if not skip_nan:
        return x
    return build.elementwise(np.where, build.elementwise(np.isnan, x), value, x)
