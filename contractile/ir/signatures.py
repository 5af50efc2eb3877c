"""Programs without their data, so that work on one serves all that are like it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from contractile.contraction import Shape
from contractile.ir.ops.base import Node
from contractile.ir.ops.load import Load
from contractile.ir.walking import program_nodes, transform


class Signature(NamedTuple):
    key: Hashable
    """Equal for programs that differ only in the origins of their loads."""
    loads: list[Load]


def signature_of(roots: Sequence[Node]) -> Signature | None:
    """Return the program's signature, or None if its operations may hold data.

    Raises ValueError if the program is past the limit on operations.
    """
    number: dict[Node, int] = {}
    key: list[Hashable] = []
    loads = []
    for node in program_nodes(roots):
        number[node] = len(number)
        if isinstance(node, Load):
            loads.append(node)
            key.append((node.shape, node.dtype))
        elif node.may_hold_data:
            return None
        else:
            operands = [number[x] for x in node.operands]
            key.append((type(node), node.shape, node.dtype, node.facts(), *operands))
    return Signature((*key, *[number[x] for x in roots]), loads)


def blank(number: int, shape: Shape, dtype: np.dtype) -> Load:
    """Make a placeholder load, whose values are given later."""
    return Load(shape, dtype, (), None, ("blank", number))


def blanks_for(loads: Sequence[Node]) -> dict[Node, Node]:
    return {x: blank(n, x.shape, x.dtype) for n, x in enumerate(loads)}


def exchanged(roots: Sequence[Node], new: Mapping[Node, Node]) -> list[Node]:
    """Replace some nodes by others, without simplifying what reads them."""

    def rule(node: Node, operands: tuple[Node, ...]) -> Node:
        if node in new or operands == node.operands:
            return new.get(node, node)
        return replace(node, operands=operands)

    return transform(roots, rule)
