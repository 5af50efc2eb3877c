"""Arrays as stacks of matrices: views where strides allow, and otherwise buffers."""

from __future__ import annotations

from collections.abc import Hashable
from math import prod

import numpy as np

from contractile.kernels.workspace import Workspace
from contractile.recipe import Axes, padded_row


class Stacking:
    """Reads arrays labelled ``term`` as stacks of ``first`` by ``second`` matrices."""

    def __init__(self, term: Axes, loops: Axes, first: Axes, second: Axes) -> None:
        grouped = [label for label in (*loops, *first, *second) if label in term]
        # What the planner left out of the groups has length 1 in every slice.
        spare = [label for label in term if label not in grouped]
        self._axes = [term.index(label) for label in (*spare, *grouped)]
        self._back = [self._axes.index(axis) for axis in range(len(term))]
        self._loops = [term.index(x) if x in term else None for x in loops]
        self._first = [term.index(label) for label in first]
        self._second = [term.index(label) for label in second]
        self._last: tuple[np.ndarray | None, np.ndarray | None] = (None, None)
        self._views: dict[object, list[int] | None] = {}

    def view(self, array: np.ndarray) -> np.ndarray | None:
        """Return the stack as a view that BLAS can use, or None if there is none."""
        if array is not self._last[0]:  # A reused buffer comes again and again.
            moved = array.transpose(self._axes)
            layout = array.shape, array.strides, array.flags.aligned
            if layout not in self._views:
                shape = self._shape(array)
                self._views[layout] = shape if _is_stack(moved, shape) else None
            known = self._views[layout]
            self._last = array, None if known is None else moved.reshape(known)
        return self._last[1]

    def buffer(
        self,
        array: np.ndarray,
        dtype: np.dtype,
        workspace: Workspace,
        name: Hashable,
        padded: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a buffer to stand in for ``array``: in its shape, and as the stack."""
        *loops, height, width = self._shape(array)
        # Keeping the fastest axis fastest turns a transposition into block copies.
        turned = _least_stride(array, self._first) < _least_stride(array, self._second)
        if turned:
            height, width = width, height
        row = padded_row(width, dtype) if padded else width
        stack = workspace.take(name, (*loops, height, row), dtype)[..., :width]
        stack = stack.mT if turned else stack
        room = stack.reshape([array.shape[axis] for axis in self._axes], copy=False)
        return room.transpose(self._back), stack

    def _shape(self, array: np.ndarray) -> list[int]:
        shape = array.shape
        return [
            *[1 if axis is None else shape[axis] for axis in self._loops],
            prod([shape[axis] for axis in self._first]),
            prod([shape[axis] for axis in self._second]),
        ]


def _least_stride(array: np.ndarray, axes: list[int]) -> float:
    strides = (abs(array.strides[axis]) for axis in axes if array.shape[axis] > 1)
    return min(strides, default=float("inf"))


def _is_stack(array: np.ndarray, shape: list[int]) -> bool:
    """Whether an array has a view of this shape that suits BLAS."""
    try:
        stack = array.reshape(shape, copy=False)
    except ValueError:
        return False
    *_, rows, columns = stack.shape
    *_, down, across = stack.strides
    item = stack.itemsize
    if not stack.flags.aligned or down % item or across % item:
        return False
    if rows == 1 or columns == 1:
        return (rows == 1 or down > 0) and (columns == 1 or across > 0)
    return (across == item and down >= columns * item) or (
        down == item and across >= rows * item
    )
