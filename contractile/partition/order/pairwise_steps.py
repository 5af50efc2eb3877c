"""Rewrites a contraction of many operands as pairwise ones, laid out for BLAS."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from math import prod

import numpy as np

from contractile import limits
from contractile.contraction import Path, Term
from contractile.ir import Contract, Node, build
from contractile.ir.formula import in_place, through_moves
from contractile.ir.reducers import Sum
from contractile.partition.order.paths import Pairing, around_sparse, bare, pairings

Order = Callable[[Node], Sequence[int]]
"""Gives the axes of an array that is read, from slowest to fastest."""

_MOST_FACTORS = 8
_WORTH_A_LOOP = 2**25


def pairwise(node: Contract, path: Path, order: Order) -> Node:
    """Rewrite a contraction as the steps of a path.

    Each contraction that is left is a product of two dense operands that sums some
    label, a cross product, or a product whose first operand is sparse.
    """
    stated, size = node.contraction, node.contraction.size
    if stated.component is not None:
        return node
    if _has_like_operands(node):
        return in_one_pass(node)
    sparse = [n for n, operand in enumerate(node.operands) if operand.is_sparse]
    if len(sparse) > 1:  # They are two matrices, and the only operands.
        return node
    steps = around_sparse(stated, *sparse) if sparse else pairings(stated, path)
    most = max(len(step.labels) for step in steps)
    limits.require(
        most, limits.AXES, "labels in one step", "find a better order with optimize="
    )
    nodes, terms = list(node.operands), list(stated.inputs)
    orders = []
    if len(steps) > 1:
        for operand, term in zip(nodes, terms, strict=True):
            orders.append(bare(tuple(term[n] for n in _order(operand, order)), size))
    users = {slot: step for step in steps for slot in step.slots}
    for slot, step in enumerate(steps, len(nodes)):
        result = stated.output
        if slot in users:
            user = users[slot]
            others = (x for x in user.slots if x != slot)
            partners = [
                set(orders[x])
                if x < len(node.operands)
                else steps[x - len(node.operands)].result
                for x in others
            ]
            result = _laid_out(step, user, partners, orders, size)
            orders.append(result)
        given = [nodes[x] for x in step.slots], [terms[x] for x in step.slots]
        nodes.append(_step(node, *given, result, last=slot not in users))
        terms.append(result)
    return nodes[-1]


def in_one_pass(node: Contract) -> Node:
    """Rewrite a contraction as a sum of elementwise products."""
    stated = node.contraction
    return _summed_maps(node, node.operands, stated.inputs, stated.output, True)


def reads_maps_once(node: Contract) -> bool:
    """Tell whether a long product uses each value of some map only once. One loop
    might then do both faster than BLAS does the product alone."""
    points = prod(node.contraction.size.values())
    if len(node.operands) != 2 or points < _WORTH_A_LOOP or not is_plain(node):
        return False
    beneath = (through_moves(*in_place(x))[0] for x in node.operands)
    return node.size < points and any(
        x.is_elementwise and x.size == points for x in beneath
    )


def _has_like_operands(node: Contract) -> bool:
    """Tell whether all operands have the same labels, so pairs would save nothing."""
    terms = node.contraction.inputs
    alike = 2 < len(terms) <= _MOST_FACTORS and len(set(map(frozenset, terms))) == 1
    return alike and is_plain(node)


def is_plain(node: Contract) -> bool:
    stated = node.contraction
    asked = (stated.batch_limit, stated.unroll, stated.component)
    return asked == (None, None, None) and not any(x.is_sparse for x in node.operands)


def _order(node: Node, order: Order) -> list[int]:
    """Return a node's axes, slowest first. A map lies as its largest operand does."""
    places = in_place(node)[1]
    beneath, theirs = through_moves(node, places)
    for _ in range(32):
        if not beneath.is_elementwise:
            break
        largest = max(beneath.operands, key=lambda x: x.size)
        pairs = zip(theirs[beneath.ndim - largest.ndim :], largest.shape, strict=True)
        beneath, theirs = through_moves(
            largest, tuple(x if n > 1 else None for x, n in pairs)
        )
    met = [theirs[axis] for axis in order(beneath)]
    missing = [axis for axis in range(node.ndim) if axis not in met]
    return [*missing, *(axis for axis in met if axis is not None)]


def _step(
    whole: Contract, operands: list[Node], terms: list[Term], result: Term, last: bool
) -> Node:
    stated, size = whole.contraction, whole.contraction.size
    labels = dict.fromkeys(label for term in (*terms, result) for label in term)
    summed = tuple(x for x in labels if x not in result and size[x] > 1)
    sparse = operands[0].is_sparse
    limited = last and stated.batch_limit is not None
    if sparse or (len(operands) == 2 and (summed or limited)):
        pair = replace(
            stated,
            inputs=tuple(terms),
            output=result,
            sizes=tuple((label, size[label]) for label in labels),
            conjugate=frozenset([0] if sparse and stated.conjugate else []),
            unroll=stated.unroll if stated.unroll in labels else None,
            batch_limit=stated.batch_limit if last else None,
        )
        return build.contract(pair, operands, operation=whole.operation)
    return _summed_maps(whole, operands, terms, result, last)


def _summed_maps(
    whole: Contract,
    operands: Sequence[Node],
    terms: Sequence[Term],
    result: Term,
    last: bool,
) -> Node:
    size = whole.contraction.size
    labels = dict.fromkeys(label for term in terms for label in term)
    summed = tuple(x for x in labels if x not in result and size[x] > 1)
    every = result + summed
    moved = [
        build.move(
            operand,
            [every.index(x) if x in every else None for x in term],
            tuple(size[x] if x in term else 1 for x in every),
        )
        for operand, term in zip(operands, terms, strict=True)
    ]
    moved = list(map(build.separated, moved))
    product = reduce(partial(build.elementwise, np.multiply), moved)
    if not summed:
        # A sum starts from 0, so it is never -0, even if the last step adds nothing.
        is_sum = last and whole.dtype.kind in "fc" and len(size) > len(result)
        return build.elementwise(np.add, product, 0) if is_sum else product
    axes = range(len(result), len(every))
    return build.reduce(product, axes, Sum(), whole.dtype)


def _laid_out(
    step: Pairing,
    user: Pairing,
    partners: Sequence[frozenset[str] | set[str]],
    orders: Sequence[Term],
    size: dict[str, int],
) -> Term:
    """Order a step's result like its larger input, with the new labels where the summed
    ones stood.

    BLAS then writes the result in place. Batch labels, this step's and the
    next one's, go first, so that each matrix of either is contiguous. But a next
    step that uses each value once is a loop, which takes any order.
    """
    *others, large = sorted(
        (orders[x] for x in step.slots), key=lambda x: prod(size[y] for y in x)
    )
    new = [x for other in others for x in other if x not in large]
    summed = [n for n, label in enumerate(large) if label not in step.result]
    place = summed[-1] if summed else 0
    order = [x for x in (*large[:place], *new, *large[place:]) if x in step.result]
    batch = {x for other in others for x in other if x in large} if summed else set()
    if user.labels not in (user.result, step.result):
        for theirs in partners:
            batch |= user.result & theirs
    return tuple(sorted(order, key=lambda label: label not in batch))
