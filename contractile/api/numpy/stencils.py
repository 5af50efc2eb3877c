"""``gradient``, ``convolve`` and ``correlate``: weighted sums of neighbours."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from contractile.api.array import Array
from contractile.api.numpy.axes import is_index
from contractile.api.numpy.by_dask import is_concrete
from contractile.api.numpy.constructors import arange
from contractile.api.numpy.handlers import as_ours
from contractile.api.numpy.table import composed, leaves, require


@composed(np.gradient)
def _gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    f = as_ours(f)
    require(not np.isnan(f.size) and f.dtype != bool)
    require(is_index(edge_order) and edge_order in (1, 2))
    require(axis is None or all(map(is_index, leaves(axis))))
    f = f if f.dtype.kind in "fc" else f.astype(np.float64)
    axes = normalize_axis_tuple(range(f.ndim) if axis is None else axis, f.ndim)
    if len(varargs) < 2 and not any(map(np.ndim, varargs)):
        varargs = (varargs or (1.0,)) * len(axes)
    if len(varargs) != len(axes):
        raise TypeError("invalid number of arguments")
    if any(f.shape[n] <= edge_order for n in axes):
        raise ValueError(
            "Shape of array too small to calculate a numerical gradient, "
            "at least (edge_order + 1) elements are required."
        )
    found = [
        _slopes(f, n, _steps(spacing, f.shape[n]), edge_order)
        for n, spacing in zip(axes, varargs, strict=True)
    ]
    return found[0] if len(found) == 1 else tuple(found)


def _steps(spacing: Any, length: int) -> Any:
    """Return the distances between neighbouring points, or one if all are the same."""
    if not np.ndim(spacing):
        return spacing
    points = np.asarray(spacing) if is_concrete(spacing) else as_ours(spacing)
    require(points.dtype.kind in "iuf" and not np.isnan(points.size))
    if points.ndim != 1:
        raise ValueError("distances must be either scalars or 1d")
    if len(points) != length:
        raise ValueError(
            "when 1d, distances must match the length of the corresponding dimension"
        )
    points = points if points.dtype.kind == "f" else points.astype(np.float64)
    steps = points[1:] - points[:-1]
    return steps[0] if is_concrete(steps) and (steps == steps[0]).all() else steps


def _slopes(f: Any, axis: int, steps: Any, edge_order: int) -> Any:
    """Differentiate along an axis, with a formula for each end and one for the rest.

    All three are maps of the same few shifted slices, so a file is read once.
    """
    length, spread = f.shape[axis], (..., *[None] * (f.ndim - 1 - axis))
    padded = np.pad(f, [(edge_order * (n == axis),) * 2 for n in range(f.ndim)])

    def shifted(by: int) -> Any:
        start = edge_order + by
        return padded[(slice(None),) * axis + (slice(start, start + length),)]

    if np.ndim(steps):
        around = np.pad(steps, 1, "edge")
        left, right = around[:-1][spread], around[1:][spread]
        inner = (
            -right / (left * (left + right)) * shifted(-1)
            + (right - left) / (left * right) * shifted(0)
            + left / (right * (left + right)) * shifted(1)
        )
    else:
        inner, steps = (shifted(1) - shifted(-1)) / (2.0 * steps), [steps] * 2
    near = range(edge_order + 1)
    first = _one_sided([shifted(n) for n in near], [steps[n] for n in near[:-1]])
    last = -_one_sided([shifted(-n) for n in near], [steps[~n] for n in near[:-1]])
    first, inner, last = (x.astype(f.dtype) for x in (first, inner, last))
    place = arange(length)[spread]
    return np.where(place == 0, first, np.where(place == length - 1, last, inner))


def _one_sided(f: list[Any], steps: list[Any]) -> Any:
    """Return the slope, at the first point, of the line or parabola through all."""
    if len(f) == 2:
        return (f[1] - f[0]) / steps[0]
    near, far = (x * 1.0 for x in steps)
    return (
        -(2 * near + far) / (near * (near + far)) * f[0]
        + (near + far) / (near * far) * f[1]
        - near / (far * (near + far)) * f[2]
    )


@composed(np.convolve)
def _convolve(a: Any, v: Any, mode: Any = "full") -> Any:
    signal, weights = (np.atleast_1d(x) for x in (a, v))
    signal, weights = _vectors(signal, weights, mode)
    if len(weights) > len(signal):
        signal, weights = weights, signal
    return _slid(signal, weights[::-1], mode, len(weights) // 2)


@composed(np.correlate)
def _correlate(a: Any, v: Any, mode: Any = "valid") -> Any:
    signal, weights = _vectors(a, v, mode)
    weights = weights.conj()
    if len(weights) <= len(signal):
        return _slid(signal, weights, mode, len(weights) // 2)
    return _slid(weights[::-1], signal[::-1], mode, (len(signal) - 1) // 2)


def _vectors(a: Any, v: Any, mode: Any) -> list[Any]:
    """Cast the operands to their common dtype. NumPy raises for those left to it."""
    require(isinstance(mode, str) and mode in ("full", "same", "valid"))
    operands = [np.asarray(x) if is_concrete(x) else as_ours(x) for x in (a, v)]
    require(
        all(x.ndim == 1 and x.size > 0 and x.dtype.kind in "biufc" for x in operands)
    )
    return [x.astype(np.result_type(*operands), copy=False) for x in operands]


def _slid(signal: Any, weights: Any, mode: str, lead: int) -> Array:
    """Multiply each window of the longer vector by the shorter one.

    In the mode ``"same"``, the first window begins ``lead`` places before the signal.
    """
    halo = len(weights) - 1
    ends = {"valid": (0, 0), "same": (lead, halo - lead), "full": (halo, halo)}[mode]

    def windows(values: Any) -> Any:
        pads = [np.broadcast_to(as_ours(values.dtype.type(0)), (n,)) for n in ends]
        padded = np.concatenate([pads[0], as_ours(values), pads[1]])
        return sliding_window_view(padded, len(weights))

    is_finite = weights.dtype.kind in "biu" or (
        is_concrete(weights) and np.isfinite(weights).all()
    )
    if is_finite or not any(ends):
        return windows(signal) @ weights
    # A weight that lies beyond the signal takes no part, even if it is NaN or infinite.
    inside = windows(np.broadcast_to(as_ours(True), signal.shape))
    return np.where(inside, windows(signal) * weights, 0).sum(1)
