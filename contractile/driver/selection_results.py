"""From what the tasks have found to the arrays that a selection gives."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from contractile.contraction import Shape
from contractile.ir import Node, Select
from contractile.partition import amount
from contractile.storage import Scratch, Target
from contractile.storage.regions import whole
from contractile.worker.selections import Found, Overflow


def searches(results: Sequence[Node]) -> tuple[list[Node], list[int]]:
    """Return the nodes to compute, and for each result the number of its node.

    The selections of one mask share a search, since every search finds the places.
    """
    by_mask: dict[Node, Node] = {}
    for node in results:
        if isinstance(node, Select):
            first = by_mask.setdefault(node.operands[0], node)
            if len(node.operands) > len(first.operands):
                by_mask[node.operands[0]] = node
    goals: list[Node] = []
    numbers, known = [], dict[Node, int]()
    for node in results:
        if isinstance(node, Select) and node.form != "values":
            node = by_mask[node.operands[0]]
        if node.has_known_shape or node not in known:
            known[node] = len(goals)
            goals.append(node)
        numbers.append(known[node])
    return goals, numbers


def overflow(scratch: Scratch, nodes: Sequence[Select], budget: int | None) -> Overflow:
    """Return where a search spills. Its results, ``nodes``, must fit any ``budget``."""
    if budget is None:
        return Overflow(scratch.use())
    most = budget // sum(node.nbytes // max(1, node.shape[0]) or 1 for node in nodes)
    refusal = (
        f"compute: the selection has more than {most:,} values, which outgrow the "
        f"memory budget of {amount(budget, 'B')}: write it to a file with "
        "contractile.store, raise the budget, or select less"
    )
    return Overflow(scratch.use(), most, refusal)


def shape_of(node: Select, found: Found | None) -> Shape:
    return (found.count if found else 0, *node.shape[1:])


def write_selection(node: Select, found: Found | None, target: Target) -> None:
    done = 0
    for piece in _in_multiples(_pieces(node, found), target.cells[0]):
        target.write(((done, done + len(piece)), *whole(node.shape[1:])), piece)
        done += len(piece)


def _in_multiples(pieces: Iterator[np.ndarray], rows: int) -> Iterator[np.ndarray]:
    """Cut arrays anew, so that all but the last have a multiple of so many rows."""
    rest = None
    for piece in pieces:
        rest = piece if rest is None else np.concatenate([rest, piece])
        if count := len(rest) // rows * rows:
            yield rest[:count]
            rest = rest[count:] if count < len(rest) else None
    if rest is not None:
        yield rest


def _pieces(node: Select, found: Found | None) -> Iterator[np.ndarray]:
    shape = node.operands[0].shape
    for index, *values in found.in_order() if found else ():
        if node.form == "values":
            (piece,) = values
        elif node.form == "flat" or (node.form == 0 and len(shape) == 1):
            piece = index
        else:
            places = np.unravel_index(index, shape) if shape else ()
            if node.form == "argwhere":
                piece = np.array(places, node.dtype).reshape(len(shape), len(index)).T
            else:
                piece = places[node.form]
        yield piece
