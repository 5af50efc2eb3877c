"""Recognise products of several sparse operands, which begin with a dense copy."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from contractile.contraction import Contraction
from contractile.ir import build
from contractile.ir.formula import through_moves
from contractile.ir.ops.base import Node
from contractile.ir.ops.contract import Contract
from contractile.ir.ops.map import Map
from contractile.ir.ops.sparse import density
from contractile.ir.passes.sparse.patterns import Patterns
from contractile.ir.walking import in_order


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


def reassociated(node: Contract, patterns: Patterns) -> Node | None:
    """Rewrite ``(x @ y) @ v`` as ``x @ (y @ v)``, if ``x`` and ``y`` are sparse and
    have fewer entries than their dense product has values."""
    stated = node.contraction
    if len(node.operands) != 2 or stated.conjugate:
        return None
    for n in 0, 1:
        term, theirs = stated.inputs[n], stated.inputs[1 - n]
        summed = [x for x in term if x in theirs and x not in stated.output]
        kept = [x for x in term if x not in theirs and x in stated.output]
        pair = _sparse_pair(node.operands[n], patterns)
        if pair is None or (len(summed), len(kept)) != (1, 1):
            continue
        result = node.operands[1 - n]
        if patterns.is_sparse(result) or len(set(theirs)) < len(theirs):
            continue
        # Each factor has an axis of the product, and then the one that they share.
        last, first = pair if term[0] in kept else pair[::-1]
        (near,), (far,) = summed, kept
        between = tuple(far if x == near else x for x in theirs)
        shared = first.shape[1]  # It takes the label that each step has to spare.
        for factor, inputs, output, size in (
            (first, ((near, far), theirs), between, stated.size | {far: shared}),
            (last, ((far, near), theirs), stated.output, stated.size | {near: shared}),
        ):
            step = Contraction(inputs, output, tuple(size.items()), stated.dtype)
            factors = [build.cast(x, node.dtype) for x in (factor, result)]
            result = build.contract(step, factors, operation=node.operation)
        return result
    return None


def _sparse_pair(node: Node, patterns: Patterns) -> list[Node] | None:
    """Return sparse ``x`` and ``y`` of few entries, if the node is ``x @ y.T``."""
    if isinstance(node, Map) and node.call.is_cast:
        below = node.operands[0]
        if below.dtype.kind in "fc" and np.can_cast(below.dtype, node.dtype):
            node = below
    if not isinstance(node, Contract) or (node.ndim, len(node.operands)) != (2, 2):
        return None
    stated, factors = node.contraction, list(map(uncopied, node.operands))
    if stated.conjugate or stated.component is not None or node.dtype.char == "e":
        return None
    left, right = map(set, stated.inputs)
    if not all(x.ndim == 2 and patterns.is_matrix(x) for x in factors):
        return None
    if len(left & right) != 1 or left ^ right != set(stated.output):
        return None
    if sum(x.size * _density_beneath(x) for x in factors) >= node.size:
        return None
    return [
        build.transpose(factor, [term.index(label), 1 - term.index(label)])
        for label in stated.output
        for factor, term in zip(factors, stated.inputs, strict=True)
        if label in term
    ]


def _density_beneath(node: Node) -> float:
    return max(density(x) for x in in_order([node]) if x.is_sparse and not x.operands)
