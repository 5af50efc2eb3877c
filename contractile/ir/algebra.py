"""Rules that take work off a large product, where nothing else reads that product."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real

import numpy as np

from contractile.ir import build
from contractile.ir.labels import is_moving, is_sparse, labels_of
from contractile.ir.nodes import Call, Combiner, Contract, Map, Node, Reduce, Slot, View
from contractile.ir.walking import in_order, transform

# A scalar in this range takes no ordinary operand to zero or infinity.
_MILD = 2.0**-12, 2.0**12
_WORTH_MOVING = 4
_DIVIDE = Call(np.true_divide, (Slot(0), Slot(1)))
_EXP = Call(np.exp, (Slot(0),))
_SUBTRACT = Call(np.subtract, (Slot(0), Slot(1)))


def lighten(roots: Sequence[Node]) -> list[Node]:
    nodes = in_order(roots)
    if not any(isinstance(x, Map) for x in nodes):
        return list(roots)
    readers = Counter([*roots, *(x for node in nodes for x in node.operands)])

    def rule(old: Node, operands: tuple[Node, ...]) -> Node:
        node = build.with_operands(old, operands)
        if isinstance(node, Map) and readers[old.operands[0]] == 1:
            return scalar_into_operand(node) or node
        if isinstance(node, Reduce) and readers[old.operands[0]] == 1:
            return running_maximum(node) or node
        return late_normalising(node) or node

    return transform(roots, rule)


def scalar_into_operand(node: Map) -> Node | None:
    """``c * (a @ b)`` is ``(c * a) @ b``, if ``a`` is far smaller than the product."""
    if len(node.operands) != 1 or len(node.call.arguments) != 2 or node.call.keywords:
        return None
    product, function = node.operands[0], node.call.function
    scalars = [x for x in node.call.arguments if type(x) is not Slot]
    divides = function is np.true_divide and type(node.call.arguments[0]) is Slot
    if (
        not (function is np.multiply or divides)
        or not isinstance(product, Contract)
        or product.dtype != node.dtype
        or node.dtype.kind != "f"
        or not (scalars and isinstance(scalars[0], Real))
        or not _MILD[0] <= abs(float(scalars[0])) <= _MILD[1]
    ):
        return None
    operands = list(product.operands)
    beneath = [x.operands[0] if is_moving(x) else x for x in operands]
    n = min(range(len(operands)), key=lambda n: operands[n].size)
    # Scaling one side of a symmetric product would cost it its symmetry.
    if (
        _WORTH_MOVING * operands[n].size > node.size
        or beneath.count(beneath[n]) > 1
        or is_sparse(operands[n])
    ):
        return None
    operands[n] = replace(node, shape=operands[n].shape, operands=(operands[n],))
    return build.with_operands(product, operands)


def late_normalising(node: Node) -> Node | None:
    """A softmax times a matrix is divided by its sums after the product.

    Those sums are at least 1 or are NaN, so no NaN comes or goes.
    """
    if not isinstance(node, Contract) or len(node.operands) != 2:
        return None
    stated = node.contraction
    for n, operand in enumerate(node.operands):
        if not _is_softmax(operand) or stated.component is not None:
            continue
        weights, sums = operand.operands
        term = labels_of(operand).inputs[1]
        ours = stated.inputs[n][operand.ndim - len(term) :]
        labels = [x if n > 1 else None for x, n in zip(ours, sums.shape, strict=True)]
        if operand.size > node.size and set(labels) <= {None, *stated.output}:
            places = [x if x is None else stated.output.index(x) for x in labels]
            shape = tuple(n if at in places else 1 for at, n in enumerate(node.shape))
            operands = [weights if x is operand else x for x in node.operands]
            if operands.count(weights) == 1 + node.operands.count(weights):
                product = build.with_operands(node, operands)
                return build.elementwise(
                    np.true_divide, product, build.move(sums, places, shape)
                )
    return None


def running_maximum(node: Reduce) -> Node | None:
    """The sum in a log-sum-exp need not wait for a pass that finds the maximum."""
    found = _shifted(node.operands[0])
    if found is None or node.combiner != Combiner("sum") or found[1] != node.axes:
        return None
    scores = found[0]
    same = scores.dtype == node.dtype
    return (
        build.reduce(scores, node.axes, Combiner("sumexp"), node.dtype)
        if same
        else None
    )


def _is_softmax(node: Node) -> bool:
    """Whether it is ``w / w.sum(axes)``, of ``w = exp(s - s.max(axes))``."""
    if not isinstance(node, Map) or node.call != _DIVIDE:
        return False
    weights, sums = node.operands
    found = _shifted(weights)
    return (
        found is not None
        and weights.dtype == node.dtype
        and found[1] == _axes_kept_as_ones(sums, weights, "sum")
    )


def _shifted(node: Node) -> tuple[Node, tuple[int, ...]] | None:
    """``s`` and the axes, if it is ``exp(s - s.max(axes, keepdims=True))``."""
    if not isinstance(node, Map) or node.call != _EXP or node.dtype.char not in "fd":
        return None
    (shifted,) = node.operands
    if not isinstance(shifted, Map) or shifted.call != _SUBTRACT:
        return None
    scores, largest = shifted.operands
    axes = _axes_kept_as_ones(largest, scores, "max")
    return None if axes is None else (scores, axes)


def _axes_kept_as_ones(node: Node, of: Node, name: str) -> tuple[int, ...] | None:
    """The axes, if it is that reduction of ``of``, lined up to broadcast back."""
    reduced = node.operands[0] if isinstance(node, View) else node
    if not isinstance(reduced, Reduce) or reduced.operands != (of,):
        return None
    shape = tuple(1 if axis in reduced.axes else n for axis, n in enumerate(of.shape))
    lined_up = build.reshape(node, (1,) * (of.ndim - node.ndim) + node.shape)
    matches = reduced.combiner == Combiner(name)  # type: ignore[arg-type]
    return (
        reduced.axes if matches and lined_up is build.reshape(reduced, shape) else None
    )
