"""The node for overlapping runs along some axes of an array."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import inf, prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from contractile.contraction import Shape
from contractile.ir.indices import Part
from contractile.ir.ops.base import Describe, Node
from contractile.ir.ops.view import move, take, view


@dataclass(frozen=True, eq=False, repr=False)
class Window(Node):
    """Sliding windows, as in ``np.lib.stride_tricks.sliding_window_view``.

    The first axes are the operand's, and count the windows. One more follows for each
    of ``axes``, and runs within a window. The last window ends where the operand does.
    """

    axes: tuple[int, ...]
    """The operand's axis for each axis of a window. One may occur several times."""
    steps: tuple[int, ...]
    """For each axis of the operand, the distance from one window to the next."""

    is_virtual_source = True
    may_hold_data = False
    recompute_limit = inf

    def facts(self) -> Hashable:
        return self.axes, self.steps

    def digest_facts(self, describe: Describe) -> Any:
        return "window", self.axes, self.steps

    def evaluate(self, *operands: np.ndarray) -> Any:
        lengths = self.shape[len(self.steps) :]
        windows = sliding_window_view(operands[0], lengths, self.axes)  # type: ignore[call-overload]
        return windows[tuple(slice(None, None, step) for step in self.steps)]

    def text(self, operands: Sequence[str]) -> str:
        text = f"windows of {operands[0]} along axes {list(self.axes)}"
        return text if max(self.steps) == 1 else f"{text} in steps {list(self.steps)}"

    def can_compute_part(self, part: Part) -> bool:
        counting = [part[axis] for axis in self.axes]
        within = part[len(self.steps) :]
        return all(isinstance(x, range) and x.step > 0 for x in counting) and all(
            isinstance(x, range) and x.step == 1 for x in within
        )

    def operand_parts(self, part: Part) -> list[tuple[Node, Part]]:
        given: Any = part  # Each index that is used here is a range.
        indices, within = list(part[: len(self.steps)]), given[len(self.steps) :]
        for axis in set(self.axes):
            runs = [x for n, x in zip(self.axes, within, strict=True) if n == axis]
            first, last = (
                given[axis][end] * self.steps[axis] + sum(x[end] for x in runs)
                for end in (0, -1)
            )
            indices[axis] = range(first, last + 1)
        return [(self.operands[0], tuple(indices))]

    def part_from(self, part: Part, operands: Sequence[Node]) -> Node:
        given: Any = part
        steps = [
            step * given[axis].step if axis in self.axes and len(part[axis]) > 1 else 1
            for axis, step in enumerate(self.steps)
        ]
        lengths = [len(index) for index in part[len(steps) :]]
        return window(operands[0], lengths, self.axes, steps)


def window(
    node: Node,
    lengths: Sequence[int],
    axes: Sequence[int],
    steps: Sequence[int] | None = None,
) -> Node:
    """Make windows of lengths that fit, or else a view if each has one value."""
    steps = (1,) * node.ndim if steps is None else tuple(steps)
    starts = list(node.shape)
    for axis, length in zip(axes, lengths, strict=True):
        starts[axis] -= length - 1
    firsts = [range(0, n, step) for n, step in zip(starts, steps, strict=True)]
    shape: Shape = (*map(len, firsts), *lengths)
    if not prod(shape):
        return view(node, (), shape)
    if prod(lengths) == 1:
        return move(take(node, firsts), range(node.ndim), shape)
    return Window(shape, node.dtype, (node,), tuple(axes), steps)
