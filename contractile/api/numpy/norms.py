"""The norms of vectors and of matrices."""

from __future__ import annotations

from math import inf
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from contractile.api.numpy.handlers import as_planned
from contractile.api.numpy.table import composed, require

Axes = tuple[int, ...]


@composed(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = _inexact(x)
    require(isinstance(axis, tuple | int | np.integer | None))
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    if len(axes) == 1 or (ord is None and axis is None):
        return _of_vectors(x, 2 if ord is None else ord, axes, keepdims)
    if len(axes) != 2:
        raise ValueError("Improper number of dimensions to norm.")
    return _of_matrices(x, ord, axes, keepdims)


@composed(np.linalg.vector_norm)
def _vector_norm(
    x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2
) -> Any:
    x = _inexact(x)
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    return _of_vectors(x, 2 if ord is None else ord, axes, keepdims)


@composed(np.linalg.matrix_norm)
def _matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return _norm(x, ord, (-2, -1), keepdims)


def _inexact(x: Any) -> Any:
    x = as_planned(x)
    return x if x.dtype.kind in "fc" else x.astype(float)


def _largest(sizes: Any, axes: Axes | int, keepdims: bool) -> Any:
    initial = {} if sizes.size else {"initial": 0}
    return sizes.max(axes, keepdims=keepdims, **initial)


def _of_vectors(x: Any, ord: Any, axes: Axes, keepdims: bool) -> Any:
    if isinstance(ord, str):
        raise ValueError(f"Invalid norm order '{ord}' for vectors")
    if ord == 2:
        squares = x * x if x.dtype.kind == "f" else x.real * x.real + x.imag * x.imag
        return np.sqrt(squares.sum(axes, keepdims=keepdims))
    sizes = abs(x)
    if ord == inf:
        return _largest(sizes, axes, keepdims)
    if ord == -inf:
        return sizes.min(axes, keepdims=keepdims)
    if ord == 0:
        return (x != 0).astype(sizes.dtype).sum(axes, keepdims=keepdims)
    if ord == 1:
        return sizes.sum(axes, keepdims=keepdims)
    total = np.power(sizes, float(ord)).sum(axes, keepdims=keepdims)
    return np.power(total, 1 / float(ord))


def _of_matrices(x: Any, ord: Any, axes: Axes, keepdims: bool) -> Any:
    if ord in (None, "fro", "f"):
        return _of_vectors(x, 2, axes, keepdims)
    matrices = np.moveaxis(x, axes, (-2, -1))
    if ord in (2, -2, "nuc"):
        sizes = np.linalg.svdvals(matrices)
    elif ord in (1, -1, inf, -inf):
        sizes = abs(matrices).sum(-2 if abs(ord) == 1 else -1)
    else:
        raise ValueError("Invalid norm order for matrices.")
    if ord == "nuc":
        norms = sizes.sum(-1)
    else:
        norms = _largest(sizes, -1, False) if ord > 0 else sizes.min(-1)
    return np.expand_dims(norms, axes) if keepdims else norms
