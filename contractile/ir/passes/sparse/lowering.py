"""Give sparse operands to the nodes that can read them, and dense ones to others."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from contractile.contraction import Contraction
from contractile.ir import build
from contractile.ir.calls import Slot
from contractile.ir.formula import (
    Formula,
    Operation,
    formula_of,
    in_place,
    shared_formula,
    through_moves,
)
from contractile.ir.ops.base import Node
from contractile.ir.ops.contract import Contract
from contractile.ir.ops.gather import Gather
from contractile.ir.ops.map import Map
from contractile.ir.ops.reduce import Reduce
from contractile.ir.ops.scatter import Scatter
from contractile.ir.ops.sparse import SparseGather, SparseMap, densified, density
from contractile.ir.ops.view import View
from contractile.ir.passes.sparse.patterns import Patterns, zeroing_slots
from contractile.ir.passes.sparse.products import uncopied
from contractile.ir.reducers import ArgMax, ArgMin, Max, Mean, Min, Sum, Variance
from contractile.ir.walking import in_order

_FOLDED = (Sum, Mean, Variance, Min, Max, ArgMin, ArgMax)
"""The reducers to which the absent entries can be given all at once."""


def lower_sparse(roots: Sequence[Node], patterns: Patterns) -> list[Node]:
    """Rewrite a program so that only products and reductions read sparse nodes."""
    lowering = _Lowering(patterns)
    for node in in_order(roots):
        # A sparse map is made on demand, since most go into the formula of another.
        if not (isinstance(node, Map) and patterns.is_sparse(node)):
            lowering.of(node)
    return list(map(lowering.dense, roots))


class _Lowering:
    def __init__(self, patterns: Patterns) -> None:
        self._patterns = patterns
        self._new: dict[Node, Node] = {}

    def of(self, node: Node) -> Node:
        if node not in self._new:
            self._new[node] = self._lowered(node)
        return self._new[node]

    def dense(self, node: Node) -> Node:
        return densified(self.of(node))

    def _lowered(self, node: Node) -> Node:
        patterns = self._patterns
        if isinstance(node, Map):
            return (
                self._on_entries(node) if patterns.is_sparse(node) else self._map(node)
            )
        if patterns.is_sparse(node) and isinstance(node, Gather):
            given = self.of(node.operands[0]), self.dense(node.operands[1])
            facts = node.lookup.axis, node.lookup.named_axis, node.lookup.rising
            return SparseGather(node.shape, node.dtype, given, *facts)
        if _is_diagonal(node) and patterns.is_matrix(node.operands[0]):
            return self._diagonal(node)
        if patterns.is_sparse(node):
            return node.with_operands(list(map(self.of, node.operands)))
        if isinstance(node, Contract) and node.contraction.component is None:
            return self._product(node)
        operands = list(map(self.dense, node.operands))
        if _can_fold(node) and patterns.is_matrix(node.operands[0]):
            operands[0] = self.of(node.operands[0])
        return node.with_operands(operands)

    def _on_entries(self, node: Map) -> Node:
        """Make one sparse map of a node and all the maps beneath it."""
        pattern = self._patterns.of(node)
        assert pattern is not None
        base, places = pattern.base

        def is_inlined(each: Node) -> bool:
            theirs = self._patterns.of(each)
            return theirs is not None and theirs.base[0] is base

        formula, leaves = formula_of(in_place(node), is_inlined)
        matrix, places = through_moves(self.of(base), places)
        axis = {place: n for n, place in enumerate(places) if place is not None}
        first = leaves.index(pattern.base)
        operands, along = [matrix], [in_place(matrix)[1]]
        for leaf, theirs in leaves[:first] + leaves[first + 1 :]:
            operands.append(self.dense(leaf))
            along.append(tuple(None if x is None else axis[x] for x in theirs))
        formula = _with_input_first(formula, first)
        made = SparseMap(matrix.shape, node.dtype, tuple(operands), formula, (*along,))
        return build.move(made, places, node.shape)

    def _map(self, node: Map) -> Node:
        """Make a dense map, in which an absent factor gives zero even against NaN."""
        operands = list(map(self.dense, node.operands))
        made = node.with_operands(operands)
        if node.dtype.kind in "fc" and self._patterns.of(node) is None:
            for n in zeroing_slots(node.call):
                if self._patterns.is_sparse(node.operands[n]):
                    stored = build.elementwise(np.not_equal, operands[n], 0)
                    made = build.elementwise(np.where, stored, made, 0)
        return made

    def _diagonal(self, node: Any) -> Node:
        sizes = (("i", node.operands[0].shape[0]),)
        stated = Contraction((("i", "i"),), ("i",), sizes, node.dtype)
        values = build.contract(stated, [self.of(node.operands[0])], ((),))
        return build.move(values, [node.picks[0].axis], node.shape)

    def _product(self, node: Contract) -> Node:
        """Keep both factors of a matrix product sparse, and otherwise the sparsest."""
        factors = list(map(self.of, node.operands))
        if _multiplies_matrices(node, pair := list(map(uncopied, factors))):
            return node.with_operands(pair)
        kept = min(
            range(len(factors)),
            key=lambda n: density(factors[n]) - factors[n].is_sparse,
        )
        return node.with_operands(
            [x if n == kept else densified(x) for n, x in enumerate(factors)]
        )


def _is_diagonal(node: Node) -> bool:
    if not isinstance(node, View) or node.selects or len(node.picks) != 2:
        return False
    return node.picks[0].axis is not None and node.picks[0].axis == node.picks[1].axis


def _can_fold(node: Node) -> bool:
    if not isinstance(node, Reduce | Scatter) or type(node.reducer) not in _FOLDED:
        return False
    if node.reducer.needs_indices:
        return isinstance(node, Reduce) and node.operands[0].dtype.kind != "c"
    return all(x.ndim == 1 and x.size > 1 for x in node.operands[1:])


def _with_input_first(formula: Formula, first: int) -> Formula:
    order = [first, *range(first), *range(first + 1, len(formula.inputs))]
    slots = {old: Slot(new) for new, old in enumerate(order)}
    operations = []
    for call, dtype in formula.operations:
        given = (slots.get(x, x) if type(x) is Slot else x for x in call.arguments)
        operations.append(Operation(replace(call, arguments=tuple(given)), dtype))
    return shared_formula(tuple(formula.inputs[n] for n in order), tuple(operations))


def _multiplies_matrices(node: Contract, factors: Sequence[Node]) -> bool:
    stated = node.contraction
    if len(factors) != 2 or stated.conjugate or not all(x.is_sparse for x in factors):
        return False
    if any(through_moves(*in_place(x))[0].ndim != 2 for x in factors):
        return False
    left, right, result = (
        {x for x in term if stated.size[x] > 1}
        for term in (*stated.inputs, stated.output)
    )
    return len(left) == len(right) == len(result) == 2 and left ^ right == result
