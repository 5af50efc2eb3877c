"""The nodes that only a rewrite makes: maps and gathers of a sparse array, and its
dense form.

All are virtual sources, so the only sparse arrays that a stage sees are its inputs.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any

import numpy as np

from contractile.ir.calls import scalar_digest
from contractile.ir.formula import Formula, Places
from contractile.ir.labels import UNIT, Labels, axis_labels
from contractile.ir.ops.base import Describe, Node
from contractile.ir.ops.view import View, view
from contractile.ir.printer import formula_text


@dataclass(frozen=True, eq=False, repr=False)
class Densify(Node):
    """A sparse operand, with zeros for its absent entries."""

    has_labels = True
    is_virtual_source = True
    may_hold_data = False
    recompute_limit = inf

    def facts(self) -> Hashable:
        return None

    def digest_facts(self, describe: Describe) -> Any:
        return "densify"

    def evaluate(self, *operands: np.ndarray) -> Any:
        return operands[0]

    def text(self, operands: Sequence[str]) -> str:
        return f"densify {operands[0]}"

    def labels(self) -> Labels:
        names = axis_labels(self.ndim)
        return Labels((names,), names, dict(zip(names, self.shape, strict=True)))


def densified(node: Node) -> Node:
    """Return the node in dense form. An array and its transpose share theirs."""
    if not node.is_sparse:
        return node
    if not node.size:
        return view(node, (), node.shape)
    if isinstance(node, View) and not node.selects:
        return view(densified(node.operands[0]), node.picks, node.shape)
    return Densify(node.shape, node.dtype, (node,))


@dataclass(frozen=True, eq=False, repr=False)
class SparseMap(Node):
    """A formula on the stored entries of a matrix. Absent entries stay absent.

    The formula's inputs are the operands: the matrix, and any scalars and vectors.
    """

    formula: Formula
    places: tuple[Places, ...]
    """For each operand, the axes of the matrix that its own lie along."""

    has_labels = True
    is_sparse = True
    is_virtual_source = True
    may_hold_data = False
    recompute_limit = inf

    def facts(self) -> Hashable:
        return self.formula, self.places

    def digest_facts(self, describe: Describe) -> Any:
        calls = [
            (
                call.known_name,
                list(map(scalar_digest, call.arguments)),
                [(key, scalar_digest(value)) for key, value in call.keywords],
            )
            for call, _ in self.formula.operations
        ]
        return "sparse map", calls, self.places

    def evaluate(self, *operands: np.ndarray) -> Any:
        grid = np.indices(self.shape, sparse=True)
        values = [
            array[tuple(0 if x is None else grid[x] for x in places)]
            for array, places in zip(operands, self.places, strict=True)
        ]
        for call, _ in self.formula.operations:
            values.append(call(values))
        return np.where(operands[0] != 0, values[-1], self.dtype.type(0))

    def text(self, operands: Sequence[str]) -> str:
        return f"{formula_text(self.formula, operands)} on the entries of {operands[0]}"

    def labels(self) -> Labels:
        names = axis_labels(2)
        terms = (tuple(UNIT if x is None else names[x] for x in y) for y in self.places)
        size = dict(zip(names, self.shape, strict=True))
        return Labels(tuple(terms), names, size | {UNIT: 1})


@dataclass(frozen=True, eq=False, repr=False)
class SparseGather(Node):
    """A matrix's rows or columns at the integers of a vector, the second operand."""

    axis: int
    named_axis: int
    """The number by which the user knows ``axis``, for errors."""
    rising: bool
    """Whether the indices are expected to ascend."""

    is_sparse = True
    is_virtual_source = True
    may_hold_data = False

    def facts(self) -> Hashable:
        return self.axis, self.named_axis, self.rising

    def digest_facts(self, describe: Describe) -> Any:
        return "sparse gather", self.axis

    def evaluate(self, *operands: np.ndarray) -> Any:
        return np.take(operands[0], operands[1], self.axis)

    def text(self, operands: Sequence[str]) -> str:
        return f"gather the entries of {operands[0]} at {operands[1]}, axis {self.axis}"


def density(node: Node) -> float:
    """Estimate the share of a node's entries that are stored: 1 unless it is sparse."""
    if not node.is_sparse:
        return 1.0
    while node.operands:
        node = node.operands[0]
    load: Any = node
    return min(1.0, load.origin.count / node.size)
