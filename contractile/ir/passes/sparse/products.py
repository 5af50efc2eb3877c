"""Recognise products of several sparse operands, which begin with a dense copy."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from contractile.ir import build
from contractile.ir.formula import through_moves
from contractile.ir.ops.base import Node
from contractile.ir.ops.contract import Contract
from contractile.ir.passes.sparse.patterns import Patterns


def uncopied(node: Node) -> Node:
    """Return the sparse array that a contraction merely copies, or else the node."""
    if not (isinstance(node, Contract) and len(node.operands) == 1):
        return node
    stated, (operand,) = node.contraction, node.operands
    (term,) = stated.inputs
    if stated.conjugate or sorted(term) != sorted(stated.output):
        return node
    return build.transpose(operand, [term.index(x) for x in stated.output])


def as_one_factor(node: Contract, patterns: Patterns) -> Node | None:
    """Rewrite a product of two functions of the same entries, as in ``"ij,ij->i"``."""
    stated, factors = node.contraction, list(map(uncopied, node.operands))
    if (
        len(factors) != 2
        or stated.conjugate
        or not all(map(patterns.is_matrix, factors))
    ):
        return None
    labels = [x for x in stated.size if stated.size[x] > 1]
    placed, bases = [], set()
    for factor, term in zip(factors, stated.inputs, strict=True):
        places = tuple(labels.index(x) if x in labels else None for x in term)
        pattern = patterns.of(factor)
        assert pattern is not None
        base, axes = pattern.base
        bases.add((base, tuple(None if x is None else places[x] for x in axes)))
        placed.append(through_moves(build.cast(factor, node.dtype), places))
    if len(bases) > 1 or len(labels) != 2 or set(placed[0][1]) - {None} != {0, 1}:
        return None
    shape = tuple(stated.size[x] for x in labels)
    product = build.elementwise(np.multiply, *(build.move(*x, shape) for x in placed))
    alone = replace(stated, inputs=(tuple(labels),), unroll=None, batch_limit=None)
    return build.contract(alone, [product], ((),), node.operation)
