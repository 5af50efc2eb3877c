"""Copies between layouts, a cache-sized piece at a time."""

from __future__ import annotations

import numpy as np

# NumPy walks the destination in order. If that crosses the source's layout, each
# cache line of the source is fetched once per element, unless the piece is small.
_PIECE_BYTES = 2**19


def copy(out: np.ndarray, values: np.ndarray, *, add: bool = False) -> None:
    """Write or add ``values`` into ``out``, of the same shape, casting as needed."""
    if out.nbytes > _PIECE_BYTES and (axis := _axis_to_halve(out, values)) is not None:
        middle = out.shape[axis] // 2
        for half in (slice(middle), slice(middle, None)):
            index = (slice(None),) * axis + (half,)
            copy(out[index], values[index], add=add)
    elif add:
        np.add(out, values, out=out)
    else:
        np.copyto(out, values, casting="unsafe")


def _axis_to_halve(out: np.ndarray, values: np.ndarray) -> int | None:
    """Return the axis whose halving least shortens runs, or None if layouts agree."""
    axes = [axis for axis, length in enumerate(out.shape) if length > 1]
    written = min(axes, key=lambda axis: abs(out.strides[axis]))
    read = min(axes, key=lambda axis: abs(values.strides[axis]))
    if written == read:
        return None
    others = [axis for axis in axes if axis not in (written, read)]
    if others and out.shape[written] * out.shape[read] * out.itemsize > _PIECE_BYTES:
        others = []
    if others:
        return max(others, key=lambda axis: abs(values.strides[axis]))
    return max(written, read, key=lambda axis: out.shape[axis])
