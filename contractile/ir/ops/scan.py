"""The node for a running sum, or any other ``ufunc.accumulate``."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from contractile.contraction import Label, Shape
from contractile.ir.labels import Labels, axis_labels
from contractile.ir.ops.base import Describe, Node
from contractile.ir.slice_functions import SliceFunction

# ``accumulate`` takes one value at a time. If so many values lie side by side across
# the axis, one call of the ufunc for each position along it is faster.
_WIDE_ROW, _SHORTEST_RUN = 512, 16
_SERIAL_SECONDS, _ROW_SECONDS, _RUN_SECONDS, _BYTE_SECONDS = 3e-9, 1.5e-6, 1e-8, 5e-11


@dataclass(frozen=True, eq=False, repr=False)
class Scan(Node):
    """``ufunc.accumulate`` along an axis of an operand of the node's own dtype.

    A stage holds the whole axis. For an axis that is too long, the planner makes the
    node a virtual source with a second operand, the *carries*: the scan's value at the
    end of each ``block`` positions but the last. Each block can then be made alone.
    """

    ufunc: np.ufunc
    axis: int
    block: int = 0

    may_hold_data = False

    def facts(self) -> Hashable:
        return self.ufunc, self.axis, self.block

    def digest_facts(self, describe: Describe) -> Any:
        return "scan", self.ufunc.__name__, self.axis, self.block

    def evaluate(self, *operands: np.ndarray) -> Any:
        return self.ufunc.accumulate(operands[0], self.axis, self.dtype)

    def text(self, operands: Sequence[str]) -> str:
        text = f"{self.ufunc.__name__}.accumulate({operands[0]}, axis={self.axis})"
        blocks = f" in blocks of {self.block} after {operands[-1]}"
        return text + blocks if self.block else text

    @property
    def is_virtual_source(self) -> bool:
        return bool(self.block)

    @property
    def has_labels(self) -> bool:
        return not self.block

    @property
    def reduces(self) -> bool:
        return not self.block

    def labels(self) -> Labels:
        labels = axis_labels(self.ndim)
        size = dict(zip(labels, self.shape, strict=True))
        return Labels((labels,), labels, size, (labels[self.axis],))

    def split(self, operands: Sequence[Node], factors: Mapping[Label, Shape]) -> Node:
        lengths = [factors[x] for x in self.labels().output]
        axis = sum(map(len, lengths[: self.axis]))
        return replace(self, shape=sum(lengths, ()), operands=(*operands,), axis=axis)

    def slice_function(self) -> SliceFunction | None:
        if self.block:
            return None
        return _Accumulate(self.ufunc, self.axis, self.dtype.itemsize)


def scan(ufunc: np.ufunc, node: Node, axis: int) -> Node:
    """Make a scan by one of NumPy's ufuncs, which must keep the node's dtype."""
    if not node.size or node.shape[axis] == 1:
        return node
    return Scan(node.shape, node.dtype, (node,), ufunc, axis)


def accumulate(ufunc: np.ufunc, values: np.ndarray, axis: int, out: np.ndarray) -> None:
    """Do ``ufunc.accumulate`` into ``out``, which may be ``values`` itself."""
    pairs = zip(out.shape, out.strides, strict=True)
    across = prod(n for n, stride in pairs if abs(stride) < abs(out.strides[axis]))
    if not _by_rows(out.size, out.shape[axis], across):
        ufunc.accumulate(values, axis, out.dtype, out)
        return
    values, out = values.swapaxes(axis, 0), out.swapaxes(axis, 0)
    out[0] = values[0]
    for (before, row), given in zip(pairwise(out), values[1:], strict=True):
        ufunc(before, given, out=row)


def accumulate_seconds(size: int, length: int, across: int, itemsize: int) -> float:
    """Estimate the time of ``accumulate`` on so many values, along an axis of this
    length. ``across`` of them lie side by side at each of its positions."""
    if not _by_rows(size, length, across):
        return size * (_SERIAL_SECONDS + _RUN_SECONDS / length)
    each = itemsize * _BYTE_SECONDS + _RUN_SECONDS / across
    return size * each + length * _ROW_SECONDS


def _by_rows(size: int, length: int, across: int) -> bool:
    """Return whether ``accumulate`` calls the ufunc for each position of its axis."""
    return across >= _SHORTEST_RUN and size >= _WIDE_ROW * length


@dataclass(frozen=True)
class _Accumulate(SliceFunction):
    ufunc: np.ufunc
    axis: int
    itemsize: int

    @property
    def name(self) -> str:
        return f"{self.ufunc.__name__}.accumulate"

    def workspace_bytes(self, shapes: Sequence[Shape]) -> int:
        return 0

    def seconds(self, shapes: Sequence[Shape]) -> float:
        shape = shapes[-1]
        across = prod(shape[self.axis + 1 :])
        return accumulate_seconds(prod(shape), shape[self.axis], across, self.itemsize)

    def run(
        self, operands: Sequence[np.ndarray], state: Sequence[np.ndarray], add: bool
    ) -> None:
        accumulate(self.ufunc, operands[0], self.axis, state[0])
