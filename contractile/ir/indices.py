"""The positions that a view takes along an axis: a range, or a list of them."""

from __future__ import annotations

import hashlib
from typing import Any, NamedTuple

import numpy as np

_PIECE = 2**16


class Positions:
    """The indices of a gather, compared by value."""

    def __init__(self, indices: Any) -> None:
        self.indices = np.array(indices, np.int64)
        self.indices.flags.writeable = False
        self.digest = hashlib.sha256(self.indices.data).hexdigest()[:24]

    def __len__(self) -> int:
        return len(self.indices)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Positions) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"positions {self.digest}"


Index = range | Positions
Part = tuple[Index, ...]
"""A part of an array, as one index for each axis."""


class Pick(NamedTuple):
    """At ``i`` along a view's ``axis``, an axis of its operand is at ``index[i]``.

    With no axis, the index has one entry.
    """

    axis: int | None
    index: Index  # type: ignore[assignment]  # It hides tuple.index.


def as_index(positions: Any) -> Index:
    """Make an index of non-negative positions: a range if they are evenly spaced."""
    if not isinstance(positions, range):
        steps = np.diff(positions := np.asarray(positions, np.int64))
        if len(steps) and (steps[0] == 0 or (steps != steps[0]).any()):
            return Positions(positions)
        start = int(positions[0]) if len(positions) else 0
        step = int(steps[0]) if len(steps) else 1
        positions = range(start, start + step * len(positions), step)
    if len(positions) > 1:
        return positions
    return range(positions[0], positions[0] + 1) if positions else range(0)


def as_range(values: np.ndarray, length: int) -> range | None:
    """Return the range that a vector of indices into an axis counts through, if any.

    Unlike `as_index`, it takes no memory in proportion to the vector.
    """
    first, last = int(values[0]), int(values[-1])
    step = int(values[1]) - first if len(values) > 1 else 1
    if (
        not step
        or (first < 0) != (last < 0)
        or last != first + step * (len(values) - 1)
    ):
        return None
    for start in range(0, len(values), _PIECE):
        piece = values[start : start + _PIECE]
        if (piece != first + step * np.arange(start, start + len(piece))).any():
            return None
    return range(first % length, last % length + (1 if step > 0 else -1), step)


def is_rising(values: np.ndarray) -> bool:
    """Tell whether no index of a vector is negative or below the one before it."""
    pieces = (values[at : at + _PIECE + 1] for at in range(0, len(values), _PIECE))
    return values[0] >= 0 and all((x[1:] >= x[:-1]).all() for x in pieces)


def require_inside(indices: int | np.ndarray, axis: int, length: int) -> None:
    """Raise NumPy's error for the first index that lies outside an axis, if any."""
    if not isinstance(indices, int):
        if (
            not indices.size
            or -length <= int(indices.min()) <= int(indices.max()) < length
        ):
            return
        indices = int(indices[(indices < -length) | (indices >= length)].flat[0])
    if not -length <= indices < length:
        raise IndexError(
            f"index {indices} is out of bounds for axis {axis} with size {length}"
        )


def as_array(index: Index) -> np.ndarray:
    if isinstance(index, Positions):
        return index.indices
    return np.arange(index.start, index.stop, index.step)


def compose(index: Index, within: Index) -> Index:
    """Return ``index[within]``."""
    if isinstance(index, Positions):
        return as_index(index.indices[as_array(within)])
    if isinstance(within, Positions):
        return as_index(index.start + index.step * within.indices)
    start, step = index.start + index.step * within.start, index.step * within.step
    return as_index(range(start, start + step * len(within), step))


def as_slice(index: range) -> slice:
    """Return the slice that takes the positions of a range that is not empty."""
    stop = index[-1] + (1 if index.step > 0 else -1)
    return slice(index.start, stop if stop >= 0 else None, index.step)


def index_text(index: Index) -> str:
    if isinstance(index, Positions):
        return f"<{len(index)} positions>"
    return f"{index.start}:{index.stop}" + (f":{index.step}" if index.step != 1 else "")
