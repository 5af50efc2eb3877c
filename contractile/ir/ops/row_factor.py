"""The node that reduces the rows of a tall matrix to a square one, as QR does."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from contractile.contraction import Shape
from contractile.ir.labels import Labels, axis_labels
from contractile.ir.linalg import ITERATIVE_CALLS
from contractile.ir.linalg.running_qr import (
    GramOf,
    RunningQR,
    batch_rows,
    gram_of,
    householder_r,
    piece_rows,
)
from contractile.ir.ops.base import Describe, Node
from contractile.ir.ops.reshape import reshape
from contractile.ir.reducers import Parts, Reducer, State
from contractile.ir.reducers.base import double_of
from contractile.ir.slice_functions import SliceFunction

_FACTOR = "factor"
_CHECK_SECONDS, _ELEMENT_SECONDS, _FLOP_SECONDS = 1.5e-4, 5e-10, 1.5e-11
# A rotation is worth finding for a matrix with so many rows for each column.
_TURNING_ASPECT = 24


@dataclass(frozen=True, eq=False, repr=False)
class RowFactor(Node):
    """The factor R of each matrix in a stack, in double precision and flattened.

    The operands are the matrix's columns, side by side and of one dtype. R has their
    Gram matrix, and no negative entry on its diagonal. If columns are dependent,
    several triangles do, and the plan decides which one it is.
    """

    has_labels = True
    reduces = True
    may_hold_data = False

    def facts(self) -> Hashable:
        return None

    def digest_facts(self, describe: Describe) -> Any:
        return ("row factor",)

    def evaluate(self, *operands: np.ndarray) -> Any:
        joined = np.concatenate(operands, -1, dtype=self.dtype)
        return _triangle(joined).reshape(self.shape)

    def text(self, operands: Sequence[str]) -> str:
        return f"triangular factor of {', '.join(operands)}"

    def labels(self) -> Labels:
        lengths = (*self.operands[0].shape[:-1], *(x.shape[-1] for x in self.operands))
        every = axis_labels(len(lengths))
        shared, columns = every[: self.ndim], every[self.ndim :]
        size = dict(zip(every, lengths, strict=True)) | {_FACTOR: self.shape[-1]}
        inputs = tuple((*shared, x) for x in columns)
        return Labels(inputs, (*shared[:-1], _FACTOR), size, (*columns, _FACTOR))

    @property
    def columns(self) -> int:
        return sum(x.shape[-1] for x in self.operands)

    @property
    def points(self) -> int:
        return sum(x.size for x in self.operands) * self.columns

    def slice_function(self) -> SliceFunction:
        may_turn = self.operands[0].shape[-2] >= _TURNING_ASPECT * self.columns
        return FactorUpdate(Triangle(self.columns), self.dtype, may_turn)


def row_factor(*parts: Node) -> Node:
    """Make R, for matrices with several columns and at least as many rows."""
    stack, columns = parts[0].shape[:-2], sum(x.shape[-1] for x in parts)
    flat = RowFactor((*stack, columns**2), double_of(parts[0].dtype), parts)
    return reshape(flat, (*stack, columns, columns))


@dataclass(frozen=True)
class Triangle(Reducer):
    """Merges and finishes the states of `RunningQR`, which `FactorUpdate` updates."""

    columns: int

    name = "triangle"

    @property
    def extra(self) -> Shape:
        return (self.columns**2,)

    def parts(self, values: np.dtype, result: np.dtype) -> Parts:
        return (result, self.extra), (result, self.extra), (np.dtype(np.int64), (1,))

    def identity(self, dtype: np.dtype) -> tuple[Any, ...]:
        return 0, 0, 0

    def merge(self, state: State, other: State) -> None:
        for ours, theirs in zip(self.each(state), self.each(other), strict=True):
            ours.reflect([theirs.factor()])

    def finish(self, state: State) -> np.ndarray:
        factors = [_triangle(each.factor()) for each in self.each(state)]
        return np.reshape(factors, state[0].shape)

    def each(self, state: State) -> Iterator[RunningQR]:
        """Yield the state of each matrix in the stack, in C order."""
        gram, basis, form = state
        for index in np.ndindex(form.shape[:-1]):
            square = (x[index].reshape(-1, self.columns) for x in (gram, basis))
            yield RunningQR(form[index], *square)


@dataclass(frozen=True)
class FactorUpdate(SliceFunction):
    """Adds a slice's rows to the states of their matrices."""

    how: Triangle
    dtype: np.dtype
    may_turn: bool

    @property
    def name(self) -> str:
        return "triangular factor"

    @property
    def advice(self) -> str:
        return ITERATIVE_CALLS

    @property
    def reducer(self) -> Reducer:
        return self.how

    def parts(self, dtype: np.dtype) -> Parts:
        return self.how.parts(dtype, dtype)

    def workspace_bytes(self, shapes: Sequence[Shape]) -> int:
        rows, columns = shapes[0][-2], self.how.columns
        # What is reflected is joined, and NumPy copies it twice more. A merge reflects
        # a square.
        reflected = columns + max(columns, min(rows, 2 * piece_rows(columns)))
        squares = 11 if self.may_turn else 0  # For an SVD.
        values = max(4 * reflected + 3 * columns, squares * columns) + 80
        return values * columns * self.dtype.itemsize

    def seconds(self, shapes: Sequence[Shape]) -> float:
        (*stack, rows, _), columns = shapes[0], self.how.columns
        checks = -(-rows // batch_rows(columns))
        check = _CHECK_SECONDS + columns**2 * (2e-8 + columns * _FLOP_SECONDS)
        element = _ELEMENT_SECONDS + 2 * columns * _FLOP_SECONDS
        return prod(stack) * (checks * check + rows * columns * element)

    def run(
        self,
        operands: Sequence[np.ndarray],
        state: Sequence[np.ndarray],
        add: bool,
        gram_of: GramOf = gram_of,
    ) -> None:
        if not add:
            self.how.reset(state)
        indices = np.ndindex(operands[0].shape[:-2])
        with np.errstate(all="ignore"):
            for index, each in zip(indices, self.how.each(state), strict=True):
                each.add([x[index] for x in operands], self.may_turn, gram_of)


def _triangle(matrices: np.ndarray) -> np.ndarray:
    factor = householder_r(matrices)
    diagonal = factor.diagonal(axis1=-2, axis2=-1).real
    return np.where(diagonal[..., None] < 0, -factor, factor)
