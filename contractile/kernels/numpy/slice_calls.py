"""Calls of a node's slice function, on arrays that have their nodes' own axes again."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from contractile.contraction import Shape
from contractile.ir.formula import Places
from contractile.recipe import Axes, Box, Instruction, slice_shapes


def run(
    step: Instruction,
    arrays: Sequence[np.ndarray],
    here: Box,
    state: Sequence[np.ndarray],
    add: bool,
) -> None:
    """Run the step's function on the slice that covers ``here``."""
    assert step.function is not None
    sides = [here[x][1] - here[x][0] for x in step.value.labels + step.reduced]
    shapes = slice_shapes(step.node_axes, sides)
    # Broadcasting restores the axes along which values repeat, and forbids writing.
    operands = [
        np.broadcast_to(_with_axes(array, term, axes), shape)
        for array, term, axes, shape in zip(
            arrays, step.terms, step.node_axes, shapes, strict=False
        )
    ]
    result = tuple(range(len(step.value.labels)))
    parts = [_with_axes(part, result, step.node_axes[-1]) for part in state]
    step.function.run(operands, parts, add)


def _with_axes(array: np.ndarray, term: Axes, axes: Places) -> np.ndarray:
    """View an array that lies along ``term`` as one that lies along ``axes``."""
    order: Shape = tuple(term.index(x) for x in axes if x in term)
    index = (*(slice(None) if x in term else None for x in axes), ...)
    return array.transpose(order)[index]
