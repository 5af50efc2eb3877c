"""Maps, contractions and reductions in one form: a label for each axis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from contractile.contraction import Label, Term
from contractile.ir.nodes import Contract, Load, Map, Node, Reduce, Select, View

UNIT = "1"
"""The label of an operand's axis of length 1 that broadcasts."""
_EXTRA = "top"


class Labels(NamedTuple):
    inputs: tuple[Term, ...]
    output: Term
    size: Mapping[Label, int]
    whole: Term = ()
    """Those that the operation cannot take a part at a time."""


@cache
def axis_labels(rank: int) -> Term:
    letters = "ijklmnpqrs"
    return tuple(letters[n] if n < len(letters) else f"x{n}" for n in range(rank))


def labels_of(node: Node) -> Labels:
    if isinstance(node, Contract):
        stated = node.contraction
        whole = () if stated.component is None else (stated.component,)
        return Labels(stated.inputs, stated.output, stated.size, whole)
    shape = node.shape if isinstance(node, Map) else node.operands[0].shape
    labels = axis_labels(len(shape))
    size = dict(zip(labels, shape, strict=True))
    if isinstance(node, Select):
        return Labels((labels,) * len(node.operands), (), size)
    if isinstance(node, Reduce):
        kept = tuple(x for axis, x in enumerate(labels) if axis not in node.axes)
        extra = dict.fromkeys((_EXTRA,) * len(node.reducer.extra), abs(node.reducer.k))
        return Labels((labels,), (*kept, *extra), size | extra, tuple(extra))
    inputs = tuple(
        tuple(
            label if length == size[label] else UNIT
            for label, length in zip(
                labels[len(shape) - x.ndim :], x.shape, strict=True
            )
        )
        for x in node.operands
    )
    return Labels(inputs, labels, size | {UNIT: 1})


def resized(node: Node, operands: Sequence[Node], size: Mapping[Label, int]) -> Node:
    """The same operation on operands whose labels have other lengths."""
    shape = tuple(size[label] for label in labels_of(node).output)
    if not isinstance(node, Contract):
        return replace(node, shape=shape, operands=tuple(operands))
    sizes = tuple((label, size[label]) for label in node.contraction.size)
    stated = replace(node.contraction, sizes=sizes)
    return replace(node, shape=shape, operands=tuple(operands), contraction=stated)


def is_moving(node: Node) -> bool:
    """Whether it is a view that only transposes, repeats or takes a diagonal."""
    return isinstance(node, View) and not node.selects


def is_sparse(node: Node) -> bool:
    """Whether it is a sparse array, or a transpose of one."""
    if is_moving(node) and node.size == node.operands[0].size:
        places = [x for x, _ in node.picks if x is not None]  # type: ignore[attr-defined]
        node = node.operands[0] if len(set(places)) == len(places) else node
    return isinstance(node, Load) and getattr(node.origin, "is_sparse", False)


def reduces(node: Node) -> bool:
    return isinstance(node, Contract | Reduce | Select)
