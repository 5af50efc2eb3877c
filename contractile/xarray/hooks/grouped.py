"""xarray's reductions by group, on arrays without labels."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np

from contractile.api.creation import asarray
from contractile.api.groups import PICKS, Scatters, group_reduce
from contractile.api.numpy.table import require
from contractile.ir import Node, build
from contractile.ir.along_axis.quantiles import RESULT_BYTES, quantile
from contractile.ir.ops.apply import Output, apply, costs
from contractile.ir.ops.scatter import scatter
from contractile.ir.reducers import Variance
from contractile.ir.reducers.base import double_of
from contractile.xarray.hooks.installing import built

_IN_ANY_ORDER = ("sum", "count", "mean", "prod", "min", "max", "any", "all")
REDUCTIONS = (*_IN_ANY_ORDER, "var", "std", "first", "last", "median", "quantile")


class Groups:
    """Numbered groups over the last axes of some arrays.

    ``codes`` gives each position's group, or -1. It has length 1 along any further
    axis that is reduced. ``size`` is the number of groups.
    """

    def __init__(self, codes: Any, size: int) -> None:
        self._codes, self._size = codes, size

    @property
    def are_lazy(self) -> bool:
        return not isinstance(self._codes, np.ndarray)

    @property
    def lengths(self) -> Any:
        """The number of codes that name each group. It is lazy if they are."""
        codes = self._codes.reshape(-1)
        if self.are_lazy:
            return group_reduce(codes, codes, "count", size=self._size)
        return np.bincount(codes[codes >= 0], minlength=self._size)

    def where_empty(self, value: Any, result: Any) -> Any:
        """Put a value into the groups that have no position, along the last axis."""
        is_empty = self.lengths == 0
        if self.are_lazy or is_empty.any():
            return np.where(is_empty, value, result)
        return result

    def reduce(
        self, x: Any, how: str, skip_nan: bool, ddof: float = 0, **options: Any
    ) -> Any:
        """Reduce the last axes to one of groups. ``count`` never counts NaN.

        An empty group gets 0 as its sum or count, 1 as its product, and otherwise any
        value. The options are those of ``np.quantile``, whose ``q`` comes first.
        """
        x = asarray(x)
        skip_nan = (skip_nan or how == "count") and x.dtype.kind in "fc"
        if how in ("median", "quantile"):
            return self._quantiles(x, skip_nan, **options)
        require(how not in ("first", "last") or self._codes.ndim == 1)
        axes = range(-self._codes.ndim, 0)
        further = tuple(n for n in axes if self._codes.shape[n] < x.shape[n])
        if further and how in _IN_ANY_ORDER:
            return self._in_two_steps(x, how, skip_nan, further)
        return self._scatter(x, how, skip_nan, ddof)

    def scan(self, x: Any, how: str) -> Any:
        """Apply a NumPy scan, such as ``nancumsum``, within groups of the last axis."""
        dtype = getattr(np, how)(np.ones(1, x.dtype)).dtype

        def scan(values: Node, codes: Node) -> Node:
            output = Output(codes.shape, dtype)
            return apply(scan_of_groups, [values, codes, how], [1, 1], [output])[0]

        return built(f"group-{how}", scan, x, self._codes)

    def _in_two_steps(
        self, x: Any, how: str, skip_nan: bool, axes: tuple[int, ...]
    ) -> Any:
        """Reduce the further axes first, which is faster than to give them codes."""
        if how == "mean":
            dtype = x.dtype if x.dtype.kind in "fc" else np.dtype(float)
            total = self._in_two_steps(
                x.astype(double_of(dtype)), "sum", skip_nan, axes
            )
            if skip_nan:
                count = self._in_two_steps(x, "count", True, axes)
            else:
                count = self.lengths * prod(x.shape[n] for n in axes)
            return (total / count).astype(dtype)
        if how == "count":
            x, how, skip_nan = x == x, "sum", False
        skip_nan = skip_nan and how not in ("any", "all")
        first = getattr(np, f"nan{how}" if skip_nan else how)
        partial = first(x, axis=axes, keepdims=True)
        return self._scatter(partial, how, skip_nan and how in PICKS)

    def _scatter(self, x: Any, how: str, skip_nan: bool, ddof: float = 0) -> Any:
        rank, size = self._codes.ndim, self._size
        # xarray has moved a lone dimension to the end, most often from the front.
        axis = 0 if rank == 1 else x.ndim - rank

        def reduce(values: Node, codes: Node) -> Node:
            codes = build.broadcast_to(codes, x.shape[-rank:])
            if how in PICKS and values.dtype.kind in "biu":  # They must not be rounded.
                return scatter(values, codes, size, axis, PICKS[how](), values.dtype)
            if ddof:
                real = np.var(np.ones(1, values.dtype)).dtype
                reducer = Variance(skip_nan, ddof)
                spread = scatter(values, codes, size, axis, reducer, double_of(real))
                if how == "std":
                    spread = build.elementwise(np.sqrt, spread)
                return build.cast(spread, real)
            name = f"nan{how}" if skip_nan and how not in ("any", "all") else how
            return Scatters(codes, size, axis).reduce(values, name)

        values = np.moveaxis(x, -rank, axis)
        return np.moveaxis(built(f"group-{how}", reduce, values, self._codes), axis, -1)

    def _quantiles(
        self, x: Any, skip_nan: bool, q: Any = None, method: str = "linear"
    ) -> Any:
        """Find quantiles, or without ``q`` medians, with the grouped axes whole."""
        require(x.dtype.kind in "iuf")
        rank, one = self._codes.ndim, np.ones(1, x.dtype)
        if q is None:
            dtype, shares, method = np.median(one).dtype, np.array([0.5]), "median"
        else:
            shares = np.ravel(q).astype(float)
            dtype = np.quantile(one, shares, method=method).dtype  # type: ignore[call-overload]

        def reduce(values: Node, codes: Node, shares: Node) -> Node:
            codes = build.broadcast_to(codes, x.shape[-rank:])
            arguments = [values, codes, shares, self._size, method, skip_nan, dtype]
            output = Output((self._size, shares.size), dtype)
            return apply(quantiles_of_groups, arguments, [rank, rank, 1], [output])[0]

        found = built("group-quantile", reduce, x, self._codes, shares)
        return np.moveaxis(found, -1, 0) if np.ndim(q) else found[..., 0]


def _quantiles_bytes(rows: Output, codes: Output, q: Output, size: int, *_: Any) -> int:
    results = rows.size // codes.size * size * q.size
    return 4 * rows.nbytes + 6 * codes.nbytes + results * (RESULT_BYTES + 8)


@costs(workspace=_quantiles_bytes, seconds=lambda rows, *_: 5e-4 + 2e-8 * rows.size)
def quantiles_of_groups(
    rows: np.ndarray,
    codes: np.ndarray,
    q: np.ndarray,
    size: int,
    method: str,
    skip_nan: bool,
    dtype: np.dtype,
) -> np.ndarray:
    """Replace the axes of ``codes`` with one of groups, and one of quantiles."""
    rows = rows.reshape(*rows.shape[: rows.ndim - codes.ndim], -1)
    result = np.zeros((*rows.shape[:-1], size, len(q)), dtype)
    for groups, members in _by_length(codes.ravel()):
        values = rows[..., members]
        result[..., groups, :] = quantile(values, q, 1, method, skip_nan, dtype)
    return result


def scan_of_groups(rows: np.ndarray, codes: np.ndarray, how: str) -> np.ndarray:
    """Scan the last axis within each group. Every position must have one."""
    scan = getattr(np, how)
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
