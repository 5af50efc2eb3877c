"""The gradient rules of reductions, over axes or into groups."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from contractile.api.gradients.backward import Cotangent, pull_back, rule
from contractile.dask_interop.operands import load_range
from contractile.ir import Node, Reduce, Reducer, Scatter, build, tracing
from contractile.ir.operators import Symbol
from contractile.ir.ops.gather import gather, gather_along
from contractile.ir.ops.scatter import scatter
from contractile.ir.reducers import (
    ArgMax,
    ArgMin,
    ArgTopK,
    Max,
    Min,
    Product,
    Sum,
    TopK,
    Variance,
)
from contractile.ir.reducers.by_ufunc import ByUfunc


class _Parts:
    """The parts of an operand, each of which a node reduces to one value."""

    def __init__(self, node: Any) -> None:
        self.node = node
        self.values: Any = Symbol(build.cast(node.operands[0], node.dtype))

    def reduced(self, values: Node, reducer: Reducer) -> Node:
        raise NotImplementedError

    def spread(self, result: Node) -> Any:
        """Give each position its part's value in an array like the result."""
        raise NotImplementedError

    def total(self, values: Any, reducer: Reducer | None = None) -> Any:
        """Give each position the sum, or another reduction, of its part."""
        full = build.cast(values.node, self.node.dtype)
        full = build.broadcast_to(full, self.node.operands[0].shape)
        return self.spread(self.reduced(full, reducer or Sum()))

    def extremes(self) -> Any:
        """Mark the positions that have their part's minimum or maximum."""
        return self.values == self.spread(self.node)


class _Axes(_Parts):
    def reduced(self, values: Node, reducer: Reducer) -> Node:
        return build.reduce(values, self.node.axes, reducer, values.dtype)

    def spread(self, result: Node) -> Any:
        return Symbol(build.reshape(result, self._lengths(reduced=False)))

    def extremes(self) -> Any:
        # An operand that is computed twice may round differently, and then no value
        # would equal the extreme. Its position is the same for each use.
        reducer, x = self.node.reducer, self.values
        search = ArgMax() if isinstance(reducer, Max) else ArgMin()
        if reducer.skip_nan:
            x = np.where(np.isnan(x), search.identity(x.dtype)[0], x)
        found = build.reduce(x.node, self.node.axes, search, np.intp)
        lengths = self._lengths(reduced=True)
        positions = Symbol(build.reshape(load_range(0, prod(lengths)), lengths))
        return super().extremes() | (positions == self.spread(found))

    def _lengths(self, reduced: bool) -> tuple[int, ...]:
        """Return the operand's shape, with 1 for each kept axis or each reduced one."""
        shape, axes = self.node.operands[0].shape, self.node.axes
        return tuple(n if (a in axes) == reduced else 1 for a, n in enumerate(shape))


class _Groups(_Parts):
    def reduced(self, values: Node, reducer: Reducer) -> Node:
        axis, labels = self.node.axis, self.node.operands[1]
        return scatter(
            values, labels, self.node.shape[axis], axis, reducer, values.dtype
        )

    def spread(self, result: Node) -> Any:
        labels = build.cast(self.node.operands[1], np.intp)
        return Symbol(
            gather(result, build.elementwise(np.maximum, labels, 0), self.node.axis)
        )


def _extreme(parts: _Parts, g: Any) -> Any:
    """Share the cotangent equally among the values that tie."""
    chosen = parts.extremes()
    return np.where(chosen, g / np.maximum(parts.total(chosen), 1), 0)


def _product(parts: _Parts, g: Any) -> Any:
    """Multiply by the other factors, without dividing by a zero."""
    x = parts.values
    is_zero = x == 0
    nonzero = np.where(is_zero, 1, x)
    other_zeros = parts.total(is_zero) - is_zero
    # The one other zero stays a factor, since the second derivative by it is not zero.
    zeros = np.where(is_zero, x, 0)
    other_zero = np.where(other_zeros == 1, parts.total(zeros) - zeros, 0)
    others = parts.total(nonzero, Product()) / nonzero
    return g * others * np.where(other_zeros == 0, 1, other_zero)


def _variance(parts: _Parts, g: Any) -> Any:
    x, reducer = parts.values, parts.node.reducer
    present = x == x if reducer.skip_nan else Symbol(build.full((), True, bool))
    count, x = parts.total(present), np.where(present, x, 0)
    slopes = 2 * g / (count - reducer.ddof)
    return np.where(present, slopes * (x - parts.total(x) / count), 0)


def _by_ufunc(parts: _Parts, g: Any) -> Any:
    x, result = parts.values, parts.spread(parts.node)
    match name := parts.node.reducer.ufunc_name:
        case "hypot":
            return g * x / result
        case "logaddexp":
            return g * np.exp(x - result)
        case "logaddexp2":
            return g * np.exp2(x - result)
    raise tracing.NoGradientError(name)


_BY_REDUCER: dict[type[Reducer], Callable[[_Parts, Any], Any]] = {
    Sum: lambda parts, g: g,
    Max: _extreme,
    Min: _extreme,
    Product: _product,
    Variance: _variance,
    ByUfunc: _by_ufunc,
}


def _spread_back(parts: _Parts, cotangent: Cotangent) -> Node:
    reducer = parts.node.reducer
    if type(reducer) not in _BY_REDUCER:
        raise tracing.NoGradientError(reducer.full_name)
    return _BY_REDUCER[type(reducer)](parts, parts.spread(cotangent.node)).node


@rule(Reduce)
def _reduce(node: Reduce, cotangent: Cotangent, position: int) -> Node:
    if not isinstance(node.reducer, TopK):
        return _spread_back(_Axes(node), cotangent)
    (x,), (axis,) = node.operands, node.axes
    best = build.reduce(x, node.axes, ArgTopK(node.reducer.k), np.intp)
    rows = build.transpose(x, [*range(axis), *range(axis + 1, x.ndim), axis])
    same = gather_along(rows, best, x.ndim - 1)
    return pull_back(same, cotangent.node, [x])[0]


@rule(Scatter)
def _scatter(node: Scatter, cotangent: Cotangent, position: int) -> Cotangent:
    values, labels = node.operands
    lengths = (labels.size, *[1] * (values.ndim - 1 - node.axis))
    kept = build.elementwise(np.greater_equal, build.reshape(labels, lengths), 0)
    return Cotangent(_spread_back(_Groups(node), cotangent), kept)
