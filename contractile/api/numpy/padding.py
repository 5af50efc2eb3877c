"""``np.pad``, one axis after another, so that a corner is the padding of a padding."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from contractile.api.array import Array, as_array
from contractile.api.numpy.constructors import arange
from contractile.api.numpy.handlers import function, node_of
from contractile.api.numpy.rearranging import along, joined_parts
from contractile.api.numpy.table import leaves, require
from contractile.dask_interop import Lazy, as_lazy
from contractile.dask_interop.inputs import from_node
from contractile.ir import Node, build

Widths = tuple[int, int]

_STATISTICS: dict[str, Callable[..., Any]] = {
    "maximum": np.max,
    "minimum": np.min,
    "mean": np.mean,
    "median": np.median,
}


@function(np.pad)
def _pad(array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Node:
    node = node_of(array)
    require(isinstance(mode, str) and node.ndim)
    require(not any(isinstance(x, Lazy) for x in leaves((pad_width, options))))
    require(np.asarray(pad_width).dtype.kind == "i")
    # NumPy checks the arguments, on at most one value.
    sample = np.ones([min(n, 1) for n in node.shape], node.dtype)
    np.pad(sample, np.minimum(pad_width, 1), mode, **options)  # type: ignore[call-overload]
    require(node.size or mode in ("constant", "empty"))

    def pairs(value: Any) -> Any:
        return np.broadcast_to(value, (node.ndim, 2))

    for axis, (before, after) in enumerate(pairs(pad_width).tolist()):
        widths = before, after
        if not (before or after):
            continue
        if mode in ("constant", "empty"):
            values = pairs(options.get("constant_values", 0))[axis]
            node = _between(node, axis, widths, [_constant(x, node) for x in values])
        elif mode in _STATISTICS:
            lengths = pairs(options.get("stat_length"))[axis]
            node = _with_statistic(node, axis, widths, _STATISTICS[mode], lengths)
        elif mode == "linear_ramp":
            ends = pairs(options.get("end_values", 0))[axis]
            node = _with_ramps(node, axis, widths, ends)
        elif options.get("reflect_type") == "odd":
            node = _with_odd_reflections(node, axis, widths, mode)
        else:
            parts = _sources(mode, node.shape[axis], widths)
            node = joined_parts(node, axis, [parts[0], node.whole_part[axis], parts[1]])
    return node


def _constant(value: Any, node: Node) -> Node:
    converted = np.empty((), node.dtype)
    converted[...] = value
    return build.load(converted)


def _between(node: Node, axis: int, widths: Widths, sides: list[Node]) -> Node:
    """Put a node between two others, which are cast and broadcast to these widths."""
    first, last = (
        build.broadcast_to(
            build.cast(side, node.dtype),
            (*node.shape[:axis], width, *node.shape[axis + 1 :]),
        )
        for side, width in zip(sides, widths, strict=True)
    )
    return build.concat([first, node, last], axis)


def _sources(mode: str, length: int, widths: Widths) -> list[build.Index]:
    """Return the positions in an axis whose values the two paddings repeat."""

    def source(places: np.ndarray) -> np.ndarray:
        if mode == "edge" or length == 1:
            return places.clip(0, length - 1)
        if mode == "wrap":
            return places % length
        repeats_edge = mode == "symmetric"
        period = 2 * (length - 1 + repeats_edge)
        places = places % period
        return np.where(places < length, places, period - repeats_edge - places)

    outside = np.arange(-widths[0], 0), np.arange(length, length + widths[1])
    return [build.as_index(source(places)) for places in outside]


def _edges(node: Node, axis: int) -> list[Node]:
    whole = range(node.shape[axis])
    return [along(node, axis, whole[:1]), along(node, axis, whole[-1:])]


def _with_odd_reflections(node: Node, axis: int, widths: Widths, mode: str) -> Node:
    # A wider padding would be reflected again, about its own edge.
    require(max(widths) < node.shape[axis])
    sides = [
        build.elementwise(
            np.subtract,
            build.elementwise(np.multiply, 2, edge),
            along(node, axis, places),
        )
        for edge, places in zip(
            _edges(node, axis), _sources(mode, node.shape[axis], widths), strict=True
        )
    ]
    return _between(node, axis, widths, sides)


def _with_statistic(
    node: Node, axis: int, widths: Widths, reduce: Callable[..., Any], lengths: Any
) -> Node:
    whole = range(node.shape[axis])
    first, last = (len(whole) if n is None else round(n) for n in lengths)
    require(first and last)
    sides = []
    for part in whole[:first], whole[-last:]:
        side = reduce(_array(along(node, axis, part)), axis, keepdims=True)
        sides.append(_node(np.round(side) if node.dtype.kind in "iu" else side))
    return _between(node, axis, widths, sides)


def _with_ramps(node: Node, axis: int, widths: Widths, ends: Any) -> Node:
    first, last = map(partial(_ramp, axis), ends, _edges(node, axis), widths)
    return _between(
        node, axis, widths, [first, along(last, axis, range(widths[1])[::-1])]
    )


def _ramp(axis: int, start: Any, edge: Node, width: int) -> Node:
    """Go from ``start`` towards the edge, with the arithmetic of ``np.linspace``."""
    work = np.result_type(start, edge.dtype, 1.0)
    counts: Any = arange(width, dtype=work).reshape(
        width, *[1] * (edge.ndim - axis - 1)
    )
    delta = np.subtract(_array(edge), start, dtype=work)
    values = counts * (step := delta / max(width, 1))
    if edge.dtype.kind in "biu":
        # NumPy divides in another order if any step is 0, and the floor can show it.
        values = np.where(np.any(step == 0), counts / max(width, 1) * delta, values)
    values = values + start
    return _node(np.floor(values) if edge.dtype.kind in "iu" else values)


def _array(node: Node) -> Array:
    return as_array(from_node(node))


def _node(array: Any) -> Node:
    return as_lazy(array, "a padding").node
