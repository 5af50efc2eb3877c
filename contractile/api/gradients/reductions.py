"""The gradient rules of reductions, over axes or into groups."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from contractile.api.gradients.backward import Cotangent, lazy, node_in, rule, through
from contractile.api.gradients.views import needs_mask
from contractile.dask_interop.operands import load_range
from contractile.ir import Node, Reduce, Reducer, Scatter, build, tracing
from contractile.ir.operators import Symbol
from contractile.ir.ops.gather import gather
from contractile.ir.ops.scatter import scatter
from contractile.ir.reducers import (
    ArgMax,
    ArgMin,
    ArgTopK,
    First,
    Last,
    Max,
    Mean,
    Min,
    Product,
    Sum,
    TopK,
    Variance,
)
from contractile.ir.reducers.by_ufunc import ByUfunc


class _Parts:
    """The parts of an operand, each of which a node reduces to one value."""

    def __init__(self, node: Any, axes: Sequence[int]) -> None:
        self.node, self.axes = node, axes
        self.shape = node.operands[0].shape
        self.values: Any = Symbol(build.cast(node.operands[0], node.dtype))

    def reduced(self, values: Node, reducer: Reducer, dtype: DTypeLike) -> Node:
        raise NotImplementedError

    def spread(self, result: Node) -> Any:
        """Give each position its part's value in an array like the result."""
        raise NotImplementedError

    def total(self, values: Any, reducer: Reducer | None = None) -> Any:
        """Give each position the sum, or another reduction, of its part."""
        full = build.broadcast_to(build.cast(values.node, self.node.dtype), self.shape)
        return self.spread(self.reduced(full, reducer or Sum(), full.dtype))

    def is_found(self, values: Any, search: Reducer) -> Any:
        """Mark, in each part, the position that an argmin or an argmax finds."""
        full = build.broadcast_to(values.node, self.shape)
        return self.positions == self.spread(self.reduced(full, search, np.intp))

    @property
    def positions(self) -> Any:
        """Counts along the reduced axes, in C order."""
        lengths = tuple(n if a in self.axes else 1 for a, n in enumerate(self.shape))
        return Symbol(build.reshape(load_range(0, prod(lengths)), lengths))

    @property
    def present(self) -> Any:
        """Marks the values that the reducer does not skip."""
        x, skips = self.values, self.node.reducer.skip_nan
        return x == x if skips else Symbol(build.full((), True, bool))


class _Axes(_Parts):
    def reduced(self, values: Node, reducer: Reducer, dtype: DTypeLike) -> Node:
        return build.reduce(values, self.axes, reducer, dtype)

    def spread(self, result: Node) -> Any:
        lengths = tuple(1 if a in self.axes else n for a, n in enumerate(self.shape))
        return Symbol(build.reshape(result, lengths))


class _Groups(_Parts):
    def reduced(self, values: Node, reducer: Reducer, dtype: DTypeLike) -> Node:
        axis, labels = self.node.axis, self.node.operands[1]
        if reducer.needs_indices:  # They count along one axis.
            merged = (*self.shape[:axis], labels.size, *self.node.shape[axis + 1 :])
            values = build.reshape(values, merged)
            labels = build.reshape(labels, (labels.size,))
        size = self.node.shape[axis]
        return scatter(values, labels, size, axis, reducer, np.dtype(dtype))

    def spread(self, result: Node) -> Any:
        labels = build.cast(self.node.operands[1], np.intp)
        labels = build.elementwise(np.maximum, labels, 0)
        return Symbol(gather(result, labels, self.node.axis))


def _extreme(parts: _Parts, g: Any) -> Any:
    """Share the cotangent equally among the values that tie."""
    x, search = parts.values, ArgMax() if type(parts.node.reducer) is Max else ArgMin()
    # An operand that is computed twice may round differently, and then no value would
    # equal the extreme. Its position is the same for each use.
    filled = np.where(parts.present, x, search.identity(x.dtype)[0])
    chosen = (x == parts.spread(parts.node)) | parts.is_found(filled, search)
    return np.where(chosen, g / np.maximum(parts.total(chosen), 1), 0)


def _end(parts: _Parts, g: Any) -> Any:
    """Give the cotangent to the first value, or to the last."""
    order = np.where(parts.present, parts.positions * parts.node.reducer.step, 2**62)
    return np.where(parts.present & parts.is_found(order, ArgMin()), g, 0)


def _mean(parts: _Parts, g: Any) -> Any:
    return np.where(parts.present, g / parts.total(parts.present), 0)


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
    present = parts.present
    count, x = parts.total(present), np.where(present, parts.values, 0)
    slopes = 2 * g / (count - parts.node.reducer.ddof)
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
    Mean: _mean,
    First: _end,
    Last: _end,
    Product: _product,
    Variance: _variance,
    ByUfunc: _by_ufunc,
}


def _spread_back(parts: _Parts, cotangent: Cotangent, *masks: Node) -> Cotangent:
    """Return the operand's cotangent, masked where its part is or it is skipped."""
    reducer = parts.node.reducer
    if type(reducer) not in _BY_REDUCER:
        raise tracing.NoGradientError(reducer.full_name)
    values = _BY_REDUCER[type(reducer)](parts, parts.spread(cotangent.node)).node
    if reducer.skip_nan:
        masks += (parts.present.node,)
    # A sum's zeros are exact, and a mask would hide that they repeat.
    ends = type(reducer) is Sum and not needs_mask(parts.node.operands[0])
    if cotangent.mask is not None and not ends:
        whole = build.broadcast_to(cotangent.mask, parts.node.shape)
        masks += (parts.spread(whole).node,)
    both = partial(build.elementwise, np.logical_and)
    return Cotangent(values, reduce(both, masks) if masks else None)


@rule(Reduce)
def _reduce(node: Reduce, cotangent: Cotangent, position: int) -> Node | Cotangent:
    if not isinstance(node.reducer, TopK):
        return _spread_back(_Axes(node, node.axes), cotangent)
    (x,), (axis,) = node.operands, node.axes
    best = lazy(build.reduce(x, node.axes, ArgTopK(node.reducer.k), np.intp))

    def chosen(x: Any) -> Any:
        return np.take_along_axis(np.moveaxis(x, axis, -1), best, -1)

    return node_in(through(chosen, lazy(cotangent.node), lazy(x)))


@rule(Scatter)
def _scatter(node: Scatter, cotangent: Cotangent, position: int) -> Cotangent | None:
    if position:  # Labels may be floats, but are whole numbers.
        return None
    values, labels = node.operands
    axes = range(node.axis, node.axis + labels.ndim)
    aligned = build.reshape(labels, (*labels.shape, *[1] * (values.ndim - axes.stop)))
    kept = build.elementwise(np.greater_equal, aligned, 0)
    return _spread_back(_Groups(node, axes), cotangent, kept)
