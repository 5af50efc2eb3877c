"""``np.interp``, as a function of any part of ``x`` and the whole table of points."""

from __future__ import annotations

from typing import Any

import numpy as np

from contractile.api.numpy.axes import tiny
from contractile.api.numpy.handlers import SCALARS, function, node_of
from contractile.api.numpy.table import require
from contractile.ir import Node, build
from contractile.ir.ops.apply import Output, apply


@function(np.interp, maps=True)
def _interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Node:
    x, xp, fp = node_of(x), node_of(xp), node_of(fp)
    options = [_option(value) for value in (left, right, period)]
    dtype = _checked_dtype(x, xp, fp, options)
    require(xp.size and xp.dtype.kind != "c")
    # NumPy would widen the table in every call, beyond the workspace of narrow values.
    table = [build.cast(xp, np.dtype(np.float64)), build.cast(fp, dtype)]
    ranks = [0, 1, 1, *(0 for value in options if isinstance(value, Node))]
    return apply(interp, [x, *table, *options], ranks, [Output((), dtype)])[0]


def interp(x: np.ndarray, xp: np.ndarray, fp: np.ndarray, *options: Any) -> Any:
    """Interpolate one slice. Stored digests hold this function's name."""
    # NumPy takes a complex ``left`` or ``right`` only as a scalar.
    scalars: list[Any] = [v[()] if isinstance(v, np.ndarray) else v for v in options]
    return np.interp(x, xp, fp, *scalars)


def _option(value: Any) -> Any:
    """Keep None or a scalar as it is, and turn an array without axes into a node."""
    if value is None or isinstance(value, SCALARS):
        return value
    node = node_of(value)
    require(node.ndim == 0)
    return node


def _checked_dtype(x: Node, xp: Node, fp: Node, options: list[Any]) -> np.dtype:
    """Call NumPy on tiny stand-ins, to raise its errors now and to learn its dtype."""
    points, values = tiny(xp), tiny(fp)
    if xp.ndim == fp.ndim == 1 and xp.size != fp.size and fp.size:
        values = np.ones(2, fp.dtype)
    given = [tiny(v) if isinstance(v, Node) else v for v in options]
    return np.asarray(interp(tiny(x), points, values, *given)).dtype
