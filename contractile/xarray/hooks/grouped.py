"""xarray's reductions by group, on arrays without labels."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import prod
from typing import Any

import numpy as np

from contractile.api.array import Array
from contractile.api.creation import asarray
from contractile.api.groups import group_reduce
from contractile.dask_interop import as_lazy
from contractile.dask_interop.inputs import from_node
from contractile.ir import Node
from contractile.ir.ops.apply import Output, apply
from contractile.ir.ops.scatter import scatter
from contractile.ir.reducers import Max, Min
from contractile.xarray.hooks.installing import built

SCATTERED = ("sum", "count", "mean", "var", "std", "min", "max", "any", "all")
"""The reductions that take one pass, at any length."""
OF_WHOLE_GROUPS = ("median", "quantile", "prod", "first", "last")
"""Those that need all positions of the grouped axes at once."""
REDUCTIONS = SCATTERED + OF_WHOLE_GROUPS


class Groups:
    """Numbered groups over the last axes of some arrays.

    ``codes`` gives each position's group, or -1. It has length 1 along any further
    axis that is reduced. ``size`` is the number of groups.
    """

    def __init__(self, codes: Any, size: int) -> None:
        self._codes, self._size = codes, size

    @property
    def lengths(self) -> Any:
        """The number of codes that name each group. It is lazy if they are."""
        codes = self._codes.reshape(-1)
        if isinstance(codes, np.ndarray):
            return np.bincount(codes[codes >= 0], minlength=self._size)
        return group_reduce(codes, codes, "count", size=self._size)

    def where_empty(self, value: Any, result: Any) -> Any:
        """Put a value into the groups that have no position, along the last axis."""
        is_empty = self.lengths == 0
        if isinstance(is_empty, np.ndarray) and not is_empty.any():
            return result
        return np.where(is_empty, value, result)

    def reduce(
        self, x: Any, how: str, skip_nan: bool, ddof: float = 0, **options: Any
    ) -> Any:
        """Reduce the last axes to one of groups, whose empty ones hold any value.

        ``count`` never counts NaN. The options are those of ``np.quantile``, whose
        axis for ``q`` comes first.
        """
        x = asarray(x)
        skip_nan = (skip_nan or how == "count") and x.dtype.kind in "fc"
        if how in ("any", "all"):
            return self.reduce(x.astype(bool), "max" if how == "any" else "min", False)
        if how in OF_WHOLE_GROUPS:
            return self._of_whole_groups(x, how, skip_nan, **options)
        if how in ("var", "std") and ddof:
            spread = self._scatter(x, how, skip_nan)
            count = self._count(x, skip_nan)
            factor = count / np.where(count > ddof, count - ddof, np.nan)
            factor = factor if how == "var" else np.sqrt(factor)
            return spread * factor.astype(spread.dtype)
        further = tuple(
            n for n in range(-self._codes.ndim, 0) if self._codes.shape[n] < x.shape[n]
        )
        if further and how not in ("var", "std"):
            return self._in_two_steps(x, how, skip_nan, further)
        return self._scatter(x, how, skip_nan)

    def _count(self, x: Any, skip_nan: bool) -> Any:
        if skip_nan:
            return self.reduce(x, "count", True)
        return self.lengths * (prod(x.shape[-self._codes.ndim :]) // self._codes.size)

    def _in_two_steps(
        self, x: Any, how: str, skip_nan: bool, axes: tuple[int, ...]
    ) -> Any:
        """Reduce the further axes first, which is faster than to give them codes."""
        if how == "mean":
            dtype = x.dtype if x.dtype.kind in "fc" else np.dtype(float)
            wide = x.astype(np.promote_types(dtype, float))
            total = self._in_two_steps(wide, "sum", skip_nan, axes)
            return (total / self._count(x, skip_nan)).astype(dtype)
        if how == "count":
            x, how, skip_nan = x == x, "sum", False
        first = getattr(np, f"nan{how}" if skip_nan else how)
        partial = first(x, axis=axes, keepdims=True)
        return self._scatter(partial, how, skip_nan and how != "sum")

    def _flattened(self, x: Any) -> tuple[Any, Any]:
        """Return the values and the codes, with one axis in place of the grouped."""
        codes, grouped = self._codes, x.shape[-self._codes.ndim :]
        if codes.shape != grouped:
            codes = np.broadcast_to(asarray(codes), grouped)
        return x.reshape(*x.shape[: -codes.ndim], codes.size), codes.reshape(-1)

    def _scatter(self, x: Any, how: str, skip_nan: bool) -> Any:
        values, codes = self._flattened(x)
        # xarray has moved a dimension to the end, most often from the front.
        axis = 0 if self._codes.ndim == 1 else values.ndim - 1
        values = np.moveaxis(values, -1, axis)

        def reduce(values: Node, codes: Node) -> Node:
            if how in ("min", "max") and values.dtype.kind in "biu":
                # ``group_reduce`` would round these to floats, for its empty groups.
                reducer = Min() if how == "min" else Max()
                return scatter(values, codes, self._size, axis, reducer, values.dtype)
            name = f"nan{how}" if skip_nan else how
            operands = from_node(values), from_node(codes)
            result = group_reduce(*operands, name, size=self._size, axis=axis)
            return as_lazy(result, name).node

        return np.moveaxis(built(f"group-{how}", reduce, values, codes), axis, -1)

    def _of_whole_groups(
        self, x: Any, how: str, skip_nan: bool, q: Any = None, method: str = "linear"
    ) -> Any:
        options = {}
        if how == "quantile":
            options = {"q": tuple(np.ravel(q).tolist()), "method": method}
        sample = _reduced(np.ones((1, 1), x.dtype), how, skip_nan, **options)
        output = Output((*sample.shape[:-1], self._size), sample.dtype)

        def reduce(values: Node, codes: Node) -> Node:
            arguments = [values, codes, self._size, how, skip_nan]
            return apply(reduce_each_group, arguments, [1, 1], [output], **options)[0]

        result: Any = built(f"group-{how}", reduce, *self._flattened(x))
        if how != "quantile":
            return result
        return np.moveaxis(result, -2, 0) if np.ndim(q) else result[..., 0, :]

    def scan(self, x: Any, how: str) -> Array:
        """Apply a NumPy scan, such as ``nancumsum``, within each group."""
        dtype = getattr(np, how)(np.ones(1, x.dtype)).dtype

        def scan(values: Node, codes: Node) -> Node:
            output = Output(codes.shape, dtype)
            return apply(scan_each_group, [values, codes, how], [1, 1], [output])[0]

        return built(f"group-{how}", scan, *self._flattened(x)).reshape(x.shape)


def reduce_each_group(
    rows: np.ndarray,
    codes: np.ndarray,
    size: int,
    how: str,
    skip_nan: bool,
    **options: Any,
) -> np.ndarray:
    """Reduce the last axis to ``size`` groups. Any quantiles come before those."""
    sample = _reduced(np.ones((1, 1), rows.dtype), how, skip_nan, **options)
    result = np.zeros((*sample.shape[:-1], *rows.shape[:-1], size), sample.dtype)
    for groups, members in _by_length(codes):
        result[..., groups] = _reduced(rows[..., members], how, skip_nan, **options)
    return np.moveaxis(result, 0, -2) if options else result


def scan_each_group(rows: np.ndarray, codes: np.ndarray, how: str) -> np.ndarray:
    """Scan the last axis within each group. Every position must have one."""
    scan: Callable[..., np.ndarray] = getattr(np, how)
    result = np.empty(rows.shape, scan(np.ones(1, rows.dtype)).dtype)
    for _, members in _by_length(codes):
        result[..., members] = scan(rows[..., members], axis=-1)
    return result


def _by_length(codes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the groups of each length, with a row of positions for each of them.

    Groups have few distinct lengths, so this needs few calls of NumPy.
    """
    order = np.argsort(codes, kind="stable")[np.count_nonzero(codes < 0) :]
    lengths = np.bincount(codes[order])
    starts = np.cumsum(lengths) - lengths
    for length in np.unique(lengths[lengths > 0]):
        groups = np.flatnonzero(lengths == length)
        yield groups, order[starts[groups, None] + np.arange(length)]


def _reduced(
    rows: np.ndarray, how: str, skip_nan: bool, q: Any = None, method: str = "linear"
) -> np.ndarray:
    """Reduce the last axis."""
    if how == "prod":
        return (np.nanprod if skip_nan else np.prod)(rows, axis=-1)
    if how == "median":
        return (np.nanmedian if skip_nan else np.median)(rows, axis=-1)
    if how == "quantile":
        quantile: Any = np.nanquantile if skip_nan else np.quantile
        return quantile(rows, np.array(q), axis=-1, method=method)
    rows = rows if how == "first" else rows[..., ::-1]
    if not skip_nan:
        return rows[..., 0]
    places = np.argmax(rows == rows, axis=-1, keepdims=True)
    return np.take_along_axis(rows, places, axis=-1)[..., 0]
