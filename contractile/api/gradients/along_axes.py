"""The gradient rules of scans, sorts, quantiles and interpolation."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from contractile.api.gradients.applied import Use, function_rule
from contractile.api.gradients.backward import Cotangent, lazy, node_in, rule, through
from contractile.api.gradients.views import positions_along
from contractile.api.numpy.interpolation import interp
from contractile.ir import Node, Scan
from contractile.ir.along_axis.quantiles import quantile
from contractile.ir.along_axis.sorts import sort
from contractile.ir.ops.apply import Output, apply
from contractile.ir.tracing import NoGradientError

# For a running extreme, the comparison by which a value fails to set a record.
_FALLS_SHORT = {
    np.maximum: np.less,
    np.fmax: np.less,
    np.minimum: np.greater,
    np.fmin: np.greater,
}


@rule(Scan)
def _scan(node: Scan, cotangent: Cotangent, position: int) -> Node:
    given = (cotangent.node, node.operands[0], node)
    g, x, y = (np.moveaxis(lazy(each), node.axis, 0) for each in given)
    if node.ufunc is np.add:
        term = _sums_from_the_end(g)
    elif node.ufunc is np.multiply:
        term = _running_product(g, x)
    elif node.ufunc in _FALLS_SHORT:
        before = np.concatenate([x[:1], y[:-1]])
        is_record = (x == x) & ~_FALLS_SHORT[node.ufunc](x, before)
        positions = lazy(positions_along(0, x.shape))
        records = np.maximum.accumulate(np.where(is_record, positions, 0))
        term = through(lambda x: np.take_along_axis(x, records, 0), g, x)
    else:
        raise NoGradientError(f"{node.ufunc.__name__}.accumulate")
    return node_in(np.moveaxis(term, 0, node.axis))


def _sums_from_the_end(x: Any) -> Any:
    return np.cumsum(x[::-1], 0)[::-1]


def _running_product(g: Any, x: Any) -> Any:
    """Multiply by the other factors, without dividing by a zero.

    One other zero stays a factor, since the second derivative by it is not zero.
    """
    is_zero = x == 0
    nonzero, zeros = np.where(is_zero, 1, x), np.where(is_zero, x, 0)
    terms, count = g * np.cumprod(nonzero, 0), np.cumsum(is_zero, 0)
    zeros_so_far = np.cumsum(zeros, 0)

    def total(own: int) -> Any:
        factor = np.where(count == own + 1, zeros_so_far, count == own)
        return _sums_from_the_end(terms * factor)

    itself = zeros * _sums_from_the_end(terms * (count == 2))
    return np.where(is_zero, total(1) - itself, total(0) / nonzero)


@function_rule(sort)
def _sort(use: Use, rows: Any) -> Any:
    return np.take_along_axis(use.g, np.argsort(np.argsort(rows)), -1)


@function_rule(quantile)
def _quantile(use: Use, rows: Any, q: Any, rank: int, *options: Any) -> Any:
    if use.operand:
        raise NoGradientError("quantile, by q,")
    shape = (*rows.shape[:-rank], prod(rows.shape[-rank:]))
    order = np.argsort(flat := rows.reshape(shape))
    # Each method gives, as the quantile of the ranks, the place between two of them.
    missing = np.isnan(np.take_along_axis(flat, order, -1))
    ranks = np.where(missing, np.nan, lazy(positions_along(flat.ndim - 1, shape)))
    output = Output((q.size,), double := np.dtype(np.float64))
    arguments = [node_in(ranks), node_in(q), 1, *options[:-1], double]
    places = np.nan_to_num(lazy(apply(quantile, arguments, [1, 1], [output])[0]))
    ends = (f(places).astype(np.intp) for f in (np.floor, np.ceil))
    low, high = (np.take_along_axis(order, end, -1) for end in ends)

    def between(rows: Any) -> Any:
        a, b = (np.take_along_axis(rows.reshape(shape), x, -1) for x in (low, high))
        return a + (b - a) * (places % 1)

    term, skips_nan = through(between, use.g, rows), options[1]
    return Cotangent(node_in(term), node_in(rows == rows)) if skips_nan else term


@function_rule(interp)
def _interp(use: Use, *arguments: Any) -> Any:
    if arguments[-1] is not None:
        raise NoGradientError("interp with a period")
    arrays = [n for n, x in enumerate(arguments) if hasattr(x, "chunks")]

    def piecewise(x: Any, xp: Any, fp: Any, left: Any, right: Any, _: None) -> Any:
        above = np.searchsorted(xp, x, "right")
        low, high = np.maximum(above - 1, 0), np.minimum(above, xp.size - 1)
        share = np.where(low < high, (x - xp[low]) / (xp[high] - xp[low]), 0)
        y = fp[low] + (fp[high] - fp[low]) * share
        y = y if left is None else np.where(x < xp[0], left, y)
        return y if right is None else np.where(x > xp[-1], right, y)

    return through(piecewise, use.g, *arguments, by=arrays[use.operand])
