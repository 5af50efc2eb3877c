"""``np.fft``. A transform of several axes is one of each in turn, in NumPy's order, so
that only one axis at a time has to fit in the budget."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from contractile.api.numpy.axes import is_index, last_moved_to, moved_last
from contractile.api.numpy.handlers import as_ours, function, node_of
from contractile.api.numpy.table import composed, leaves, require
from contractile.ir import Node, build
from contractile.ir.along_axis.transforms import fourier_transform
from contractile.ir.ops.apply import Output, apply

# Of these, the input is half of a symmetric signal; of the others, the result is.
_FROM_HALF, _TO_HALF = ("irfft", "hfft"), ("rfft", "ihfft")


def _transformed(name: str, node: Node, n: Any, axis: Any, norm: Any) -> Node:
    require(is_index(axis) and (n is None or is_index(n)))
    axis = normalize_axis_index(axis, node.ndim)
    if n is None:
        n = 2 * (node.shape[axis] - 1) if name in _FROM_HALF else node.shape[axis]
    dtype = getattr(np.fft, name)(np.ones(2, node.dtype), min(n, 2), norm=norm).dtype
    length = int(n // 2 + 1 if name in _TO_HALF else n)
    rows = moved_last(node, [axis])
    if not node.size:
        return last_moved_to(build.full((*rows.shape[:-1], length), 0, dtype), axis)
    used = min(rows.shape[-1], int(n // 2 + 1 if name in _FROM_HALF else n))
    rows = build.take(rows, [*map(range, rows.shape[:-1]), range(used)])
    arguments = [rows, name, int(n), norm]
    (rows,) = apply(fourier_transform, arguments, [1], [Output((length,), dtype)])
    return last_moved_to(rows, axis)


def _of_one_axis(
    name: str, a: Any, n: Any = None, axis: Any = -1, norm: Any = None
) -> Node:
    return _transformed(name, node_of(a), n, axis, norm)


def _of_axes(
    name: str, a: Any, s: Any = None, axes: Any = None, norm: Any = None
) -> Node:
    """Transform several axes. ``name`` is that of the function for the last of them."""
    node = node_of(a)
    if axes is None:
        axes = range(-(node.ndim if s is None else len(s)), 0)
    axes, lengths = list(axes), [None] * len(axes) if s is None else list(s)
    require(axes and all(map(is_index, axes)))
    if len(lengths) != len(axes):
        raise ValueError("Shape and axes have different lengths.")
    steps = []
    for number, (n, axis) in enumerate(zip(lengths, axes, strict=True)):
        is_last, whole = number == len(axes) - 1, node.shape[axis]
        if s is None:
            n = 2 * (whole - 1) if is_last and name == "irfft" else whole
        step = name if is_last else name.replace("r", "")
        steps.append((step, whole if is_index(n) and n == -1 else n, axis))
    for step, n, axis in steps if name == "irfft" else reversed(steps):
        node = _transformed(step, node, n, axis, norm)
    return node


def _of_two_axes(
    name: str, a: Any, s: Any = None, axes: Any = (-2, -1), norm: Any = None
) -> Node:
    return _of_axes(name, a, s, axes, norm)


def _shifted(direction: int, x: Any, axes: Any = None) -> Any:
    require(axes is None or all(map(is_index, leaves(axes))))
    x = as_ours(x)
    axes = range(x.ndim) if axes is None else leaves(axes)
    require(axes and not np.isnan(x.size))
    return np.roll(x, [direction * (x.shape[n] // 2) for n in axes], tuple(axes))


for _name in ("fft", "ifft", *_FROM_HALF, *_TO_HALF):
    function(getattr(np.fft, _name))(partial(_of_one_axis, _name))
for _name in ("fft", "ifft", "rfft", "irfft"):
    function(getattr(np.fft, f"{_name}n"))(partial(_of_axes, _name))
    function(getattr(np.fft, f"{_name}2"))(partial(_of_two_axes, _name))
composed(np.fft.fftshift)(partial(_shifted, 1))
composed(np.fft.ifftshift)(partial(_shifted, -1))
