"""``np.bincount``, and the sums into numbered bins that histograms are made of too."""

from __future__ import annotations

import operator
from math import prod
from typing import Any

import numpy as np

from contractile import driver
from contractile.api.array import Array
from contractile.api.numpy.handlers import as_planned, result_of
from contractile.api.numpy.table import composed
from contractile.dask_interop import as_lazy
from contractile.ir import Node, Reduce, build
from contractile.ir.ops.scatter import MOST_UNCUT_GROUPS, scatter
from contractile.ir.reducers import ArgExtreme, Sum
from contractile.ir.tracing import is_traced


def totals(numbers: Array, size: int, weights: Array | None, dtype: Any) -> Array:
    """Count the positions of each number below ``size``, or add up their weights.

    Negative numbers are left out. The weights have the shape of the numbers.
    """
    labels = as_lazy(numbers, "the numbers of bins").node
    if weights is None:
        values = build.full(labels.shape, True, bool)
    else:
        values = as_lazy(weights, "weights").node
    values, labels = (build.reshape(x, x.shape or (1,)) for x in (values, labels))
    node = scatter(values, labels, size, 0, Sum(), np.dtype(dtype))
    return result_of("bincount", node, numbers, weights)


@composed(np.bincount)
def _bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Array:
    numbers = as_planned(x)
    weights = None if weights is None else as_planned(weights)
    dtype = _checked_dtype(numbers, weights, minlength)
    size = operator.index(minlength)
    if not numbers.size or _lies_below(as_lazy(numbers, "x").node, size):
        return totals(numbers, size, weights, dtype)
    # The values decide the length. The pass that finds it also counts them, which
    # settles the result unless there turn out to be many bins.
    signed = numbers.astype(np.intp)
    early: Any = np.where(signed < MOST_UNCUT_GROUPS, signed, -1)
    jobs = [signed.min(), signed.max()]
    is_variable = weights is not None and is_traced(as_lazy(weights, "weights").node)
    if size <= MOST_UNCUT_GROUPS and not is_variable:
        jobs.append(totals(early, MOST_UNCUT_GROUPS, weights, dtype))
    least, greatest, *counts = driver.compute(*jobs)
    if least < 0:
        raise ValueError(
            f"'list' argument must have no negative elements, but it has {least}"
        )
    if (size := max(size, int(greatest) + 1)) > MOST_UNCUT_GROUPS or not counts:
        return totals(numbers, size, weights, dtype)
    return result_of("bincount", build.load(counts[0][:size].copy()), numbers, weights)


def _checked_dtype(numbers: Array, weights: Array | None, minlength: Any) -> np.dtype:
    """Call NumPy on tiny stand-ins, to raise its errors now and to learn its dtype."""
    sample = np.zeros([min(n, 1) for n in numbers.shape], numbers.dtype)
    if weights is not None:
        lengths = sample.shape if weights.shape == numbers.shape else [2] * weights.ndim
        weights = np.zeros(lengths, weights.dtype)  # type: ignore[assignment]
    return np.bincount(sample, weights, min(operator.index(minlength), 1)).dtype


def _lies_below(node: Node, size: int) -> bool:
    """Tell whether the program alone shows that all values are in ``range(size)``."""
    if isinstance(node, Reduce) and isinstance(node.reducer, ArgExtreme):
        return prod(node.operands[0].shape[axis] for axis in node.axes) <= size
    if node.dtype.kind == "u":
        return np.iinfo(node.dtype).max < size
    return node.dtype.kind == "b" and size > 1
