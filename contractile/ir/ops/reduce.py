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
_PAIRS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
_PAIRS_WITHOUT_NAN = {"min": np.fmin, "max": np.fmax}


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Node):
    """A reduction. It has the operand's other axes, and then the reducer's extra one.

    A sum or product first casts its operand to the node's dtype.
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
        how = self.reducer
        return "reduce", self.axes, how.name, how.skip_nan, float(how.ddof), how.k

    def evaluate(self, *operands: np.ndarray) -> Any:
        (operand,) = operands
        reducer, axes = self.reducer, self.axes
        kept = [axis for axis in range(operand.ndim) if axis not in axes]
        shape = (*self.shape[: len(kept)], prod(operand.shape[axis] for axis in axes))
        rows = operand.transpose([*kept, *axes]).reshape(shape)
        function = "nan" * reducer.skip_nan + reducer.name
        if reducer.name in ("sum", "prod"):
            return getattr(np, function)(rows, -1, self.dtype)
        if reducer.name == "sumexp":
            return np.exp(rows - rows.max(-1, keepdims=True)).sum(-1)
        if reducer.name == "var":
            return getattr(np, function)(rows, -1, ddof=reducer.ddof)
        if not reducer.extra:
            return getattr(np, function)(rows, -1)
        if reducer.k < 0:
            order = np.argsort(rows, -1, stable=True)
        else:
            order = (
                shape[-1] - 1 - np.argsort(rows[..., ::-1], -1, stable=True)[..., ::-1]
            )
        order = order[..., : abs(reducer.k)]
        return (
            order if reducer.name == "argtopk" else np.take_along_axis(rows, order, -1)
        )

    def text(self, operands: Sequence[str]) -> str:
        return f"{self.reducer.name} of {operands[0]} over axes {list(self.axes)}"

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
        if self.dtype == np.float16:
            return None
        if self.reducer.name == "prod" and self.dtype.kind in "fc":
            return None  # One piece's product may overflow where the whole does not.
        pairs = _PAIRS_WITHOUT_NAN if self.reducer.skip_nan else _PAIRS
        return pairs.get(self.reducer.name)

    def value_of_nothing(self) -> Any:
        return {"sum": 0, "prod": 1, "var": np.nan}[self.reducer.name]


def reduce(node: Node, axes: Sequence[int], reducer: Reducer, dtype: DTypeLike) -> Node:
    """Make a reduction whose result has this dtype.

    The reduced axes may be empty only if the reducer has a value for that, and a top
    ``k`` is at most the length of its axis.
    """
    kept = tuple(n for axis, n in enumerate(node.shape) if axis not in axes)
    shape = kept + reducer.extra
    return Reduce(shape, native(dtype), (node,), tuple(sorted(axes)), reducer)
