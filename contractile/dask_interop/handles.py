"""How a task is given a source, with no more of Dask's blocks than it needs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.task_spec import Task, TaskRef

from contractile.contraction import Region
from contractile.ir import Node
from contractile.partition import Layout
from contractile.partition.virtual.base import VirtualRead
from contractile.storage import Source
from contractile.worker.arrays import Grid, Index, delivered
from contractile.worker.virtual_sources import VirtualSource

Handle = Callable[[Sequence[Region]], Any]
"""Gives the task argument that becomes a source holding at least these regions."""


@dataclass(frozen=True)
class BlocksHandle:
    """The handle of an array in Dask's blocks. ``key`` gives each block's key."""

    grid: Grid
    dtype: np.dtype
    key: Callable[[Index], Any]

    def __call__(self, regions: Sequence[Region]) -> Task:
        touched = (x for each in regions for x in self.grid.touching(each))
        indices = tuple(dict.fromkeys(touched))
        blocks = (TaskRef(self.key(index)) for index in indices)
        return Task(None, delivered, self.grid, self.dtype, indices, *blocks)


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
