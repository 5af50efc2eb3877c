"""The node that reduces axes with a reducer."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from contractile.contraction import Label, Shape
from contractile.ir.labels import Labels, axis_labels
from contractile.ir.ops.base import Describe, Node, native
from contractile.ir.reducers import Reducer

_EXTRA = "top"
"""The label of the axis that a reducer adds."""


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Node):
    """A reduction. It has the operand's other axes, and then the reducer's extra one.

    If the reducer ``casts_values``, the operand is first cast to the node's dtype.
    """

    axes: tuple[int, ...]
    """The reduced axes, in rising order."""
    reducer: Reducer

    has_labels = True
    reduces = True
    may_hold_data = False

    def facts(self) -> Hashable:
        return self.axes, self.reducer

    def digest_facts(self, describe: Describe) -> Any:
        return "reduce", self.axes, *self.reducer.digest_facts()

    def evaluate(self, *operands: np.ndarray) -> Any:
        (operand,) = operands
        axes = self.axes
        kept = [axis for axis in range(operand.ndim) if axis not in axes]
        shape = (*self.shape[: len(kept)], prod(operand.shape[axis] for axis in axes))
        rows = operand.transpose([*kept, *axes]).reshape(shape)
        return self.reducer.evaluate(rows, self.dtype)

    def text(self, operands: Sequence[str]) -> str:
        return f"{self.reducer.full_name} of {operands[0]} over axes {list(self.axes)}"

    def labels(self) -> Labels:
        shape = self.operands[0].shape
        labels = axis_labels(len(shape))
        kept = tuple(x for axis, x in enumerate(labels) if axis not in self.axes)
        extra = dict(zip([_EXTRA], self.reducer.extra, strict=False))
        size = dict(zip(labels, shape, strict=True)) | extra
        return Labels((labels,), (*kept, *extra), size, tuple(extra))

    def split(self, operands: Sequence[Node], factors: Mapping[Label, Shape]) -> Node:
        labels = self.labels()
        owners = [n for n, x in enumerate(labels.inputs[0]) for _ in factors[x]]
        axes = tuple(n for n, owner in enumerate(owners) if owner in self.axes)
        shape = sum((factors[x] for x in labels.output), ())
        return replace(self, shape=shape, operands=tuple(operands), axes=axes)

    def combining_ufunc(self) -> np.ufunc | None:
        return None if self.dtype == np.float16 else self.reducer.ufunc(self.dtype)

    def value_of_nothing(self) -> Any:
        nothing = np.empty(0, self.operands[0].dtype)
        return self.reducer.in_one_update(nothing, self.dtype)


def reduce(node: Node, axes: Sequence[int], reducer: Reducer, dtype: DTypeLike) -> Node:
    """Make a reduction whose result has this dtype.

    The reduced axes may be empty only if the reducer has a value for that, and a top
    ``k`` is at most the length of its axis.
    """
    kept = tuple(n for axis, n in enumerate(node.shape) if axis not in axes)
    shape = kept + reducer.extra
    return Reduce(shape, native(dtype), (node,), tuple(sorted(axes)), reducer)
