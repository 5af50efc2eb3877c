"""The gradient rule of contractions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from contractile.api.gradients.backward import Cotangent, rule
from contractile.api.gradients.views import unmoved
from contractile.contraction import Contraction, Term
from contractile.ir import Contract, Node, build
from contractile.ir.formula import in_place, through_moves
from contractile.partition import find_paths


def adjoint(stated: Contraction, position: int, given: Term) -> Contraction:
    """State the contraction that gives the cotangent of one input.

    The result's cotangent, whose labels are ``given``, takes that input's place. The
    output has each of the input's labels once, unless no factor has it.
    """
    inputs = (*stated.inputs[:position], given, *stated.inputs[position + 1 :])
    present = {label for term in inputs for label in term}
    output = tuple(x for x in dict.fromkeys(stated.inputs[position]) if x in present)
    sizes = tuple((label, n) for label, n in stated.sizes if label in present)
    return Contraction(inputs, output, sizes, stated.dtype)


@rule(Contract)
def _contract(node: Contract, cotangent: Cotangent, position: int) -> Node:
    stated, factors = node.contraction, list(node.operands)
    if stated.component is not None:
        return _cross(node, cotangent.node, position)
    factors[position], given = _without_broadcasts(cotangent.node, stated)
    backward = adjoint(stated, position, given)
    product = _product(backward, factors, node.operation)
    return _spread(product, backward.output, stated.inputs[position], stated)


def _without_broadcasts(cotangent: Node, stated: Contraction) -> tuple[Node, Term]:
    """Look beneath a cotangent that repeats, as a sum's does, to multiply less."""
    beneath, places = through_moves(*in_place(cotangent))
    kept = sorted({x for x in places if x is not None})
    shape = tuple(cotangent.shape[axis] for axis in kept)
    if len(kept) == sum(n > 1 for n in cotangent.shape):
        return cotangent, stated.output
    places = tuple(x if x is None else kept.index(x) for x in places)
    return build.move(beneath, places, shape), tuple(stated.output[n] for n in kept)


def _cross(node: Contract, cotangent: Node, position: int) -> Node:
    """The cotangents of ``a x b`` are ``b x g`` and ``g x a``."""
    stated, other = node.contraction, 1 - position
    pairs = [(node.operands[other], stated.inputs[other]), (cotangent, stated.output)]
    factors, inputs = zip(*(pairs[::-1] if position else pairs), strict=True)
    present = {label for term in inputs for label in term}
    sizes = tuple((label, n) for label, n in stated.sizes if label in present)
    backward = replace(stated, inputs=inputs, sizes=sizes)
    product = _product(backward, factors, node.operation)
    return _spread(product, stated.output, stated.inputs[position], stated)


def _product(stated: Contraction, factors: Sequence[Node], operation: str) -> Node:
    return build.contract(stated, factors, find_paths(stated, "auto"), operation)


def _spread(product: Node, labels: Term, wanted: Term, stated: Contraction) -> Node:
    """Give a product the axes of an input, whose labels may repeat or be missing."""
    missing = tuple(x for x in dict.fromkeys(wanted) if x not in labels)
    labels += missing
    shape = tuple(stated.size[label] for label in labels)
    whole = build.move(product, range(product.ndim), shape)
    lengths = tuple(stated.size[label] for label in wanted)
    return unmoved(whole, [labels.index(label) for label in wanted], lengths)
