"""How a task is given a source, with no more of Dask's blocks than it needs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from dask.task_spec import Task, TaskRef

from contractile.contraction import Region
from contractile.ir import Node
from contractile.partition import Layout
from contractile.partition.virtual.base import VirtualRead
from contractile.storage import Source
from contractile.worker.arrays import Grid, delivered
from contractile.worker.virtual_sources import VirtualSource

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
    """Return the handle of a source that is the value of a Dask key."""
    return lambda _: TaskRef(key)


def direct_handle(source: Source) -> Handle:
    """Return the handle of a source that is only a path, and goes in each task."""
    return lambda _: source


def reader_handle(
    node: Node, layout: Layout, reader: VirtualRead, operands: Sequence[Handle]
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
