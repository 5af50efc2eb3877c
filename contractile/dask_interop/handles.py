"""How a task is given a source, with no more of Dask's blocks than it needs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from dask.task_spec import Task, TaskRef

from contractile.contraction import Region
from contractile.ir import Concat, Node, Reshape, View
from contractile.ir.formula import formula_of, in_place
from contractile.partition import Layout
from contractile.storage import Source
from contractile.worker.arrays import Grid, delivered
from contractile.worker.virtual_sources import (
    Evaluating,
    Joining,
    Reader,
    Reshaping,
    Taking,
    VirtualSource,
)

Handle = Callable[[Sequence[Region]], Any]
"""Gives the task argument that becomes a source holding at least these regions."""


def blocks_handle(grid: Grid, dtype: np.dtype, key: Callable[[Any], Any]) -> Handle:
    def handle(regions: Sequence[Region]) -> Task:
        indices = tuple(
            dict.fromkeys(x for each in regions for x in grid.touching(each))
        )
        blocks = (TaskRef(key(index)) for index in indices)
        return Task(None, delivered, grid, dtype, indices, *blocks)

    return handle


def held_handle(key: Any) -> Handle:
    """For a source that is the value of a key."""
    return lambda _: TaskRef(key)


def direct_handle(source: Source) -> Handle:
    """For a source that is only a path, and goes in each task."""
    return lambda _: source


def reader_of(
    node: Node, is_known: Callable[[Node], bool], compiled: bool
) -> tuple[Reader, list[Node]]:
    """How a node is made as it is read, and from what."""
    if isinstance(node, Concat):
        lengths = (x.shape[node.axis] for x in node.operands)
        reader: Reader = Joining(node.axis, tuple(accumulate(lengths, initial=0)))
    elif isinstance(node, Reshape):
        reader = Reshaping(node.operands[0].shape, node.shape)
    elif isinstance(node, View) and node.selects:
        reader = Taking(tuple(pick.index for pick in node.picks))
    else:
        formula, leaves = formula_of(in_place(node), lambda x: not is_known(x))
        places = tuple(x for _, x in leaves)
        return Evaluating(formula, places, compiled), [x for x, _ in leaves]
    return reader, list(node.operands)


def reader_handle(
    node: Node, layout: Layout, reader: Reader, operands: Sequence[Handle]
) -> Handle:
    facts = reader, node.shape, node.dtype, layout.chunks, layout.order

    def handle(regions: Sequence[Region]) -> Task:
        needed: dict[int, list[Region]] = defaultdict(list)
        for region in regions:
            for number, part in reader.needs(region):
                needed[number].append(part)
        given = (operands[number](parts) for number, parts in needed.items())
        return Task(None, VirtualSource, facts, tuple(needed), *given)

    return handle
