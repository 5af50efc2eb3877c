"""A Dask array that we cannot see into, whose blocks each reader computes itself.

Dask counts tasks and not bytes, so blocks that many tasks need would pile up.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import dask.array as da
import dask.core
import numpy as np
from dask.task_spec import DataNode

from contractile.contraction import Region
from contractile.dask_interop.dask_memory import largest_block_bytes
from contractile.dask_interop.layers import LazyLayer
from contractile.dask_interop.operands import Blocks
from contractile.ir import in_order
from contractile.storage import Source, intersect
from contractile.storage.regions import within
from contractile.worker.arrays import Grid, Index, delivered

_MOST_TASKS_FOR_A_BLOCK = 32
_MOST_BLOCKS = 10**5
# Tasks that several blocks need may be run so many times, on average.
_MOST_REPETITION = 2
# A task's input, its result and one temporary.
_BLOCKS_ALIVE = 3


class GraphSource(Source):
    read_rate = 3e8
    request_seconds = 3e-4

    def __init__(
        self, blocks: Grid, dtype: np.dtype, name: str, tasks: Mapping[Index, Any]
    ) -> None:
        self._grid, self._name, self._tasks = blocks, name, tasks
        self.shape, self.dtype = blocks.shape, dtype.newbyteorder("=")
        self.chunks = tuple(max(1, *axis) for axis in blocks.chunks)
        self.order = tuple(range(len(self.shape)))

    def __str__(self) -> str:
        return self._name

    def part(self, regions: Sequence[Region]) -> GraphSource:
        """Return this source with only the tasks that these regions need."""
        indices = (x for region in regions for x in self._grid.touching(region))
        tasks = {index: self._tasks[index] for index in indices}
        return GraphSource(self._grid, self.dtype, self._name, tasks)

    def read(self, region: Region, out: np.ndarray) -> None:
        for index in self._grid.touching(region):
            (block,) = dask.core.get(self._tasks[index], [(self._name, *index)])
            part = intersect(self._grid.region(index), region)
            assert part is not None
            source = delivered(self._grid, self.dtype, [index], block)
            source.read(part, out[within(part, region)])
            del block, source


def inlined(blocks: Blocks, room: int) -> GraphSource | None:
    """Return a source that computes Dask's blocks as it is read, or None unless each
    block needs only a few others, which fit in ``room`` bytes."""
    overhead = _BLOCKS_ALIVE * largest_block_bytes(blocks)
    ours = [x.node for x in blocks.graph.layers.values() if isinstance(x, LazyLayer)]
    if (
        overhead > room
        or prod(map(len, blocks.chunks)) > _MOST_BLOCKS
        or any(x.reduces for x in in_order(ours))
        or any(layer.annotations for layer in blocks.graph.layers.values())
    ):
        return None
    keys = [blocks.key(index) for index in blocks.grid]
    graph = dict(da.Array.__dask_optimize__(blocks.graph, keys))
    tasks, runs = {}, 0
    for key in keys:
        if (needed := _needed(graph, key)) is None:
            return None
        tasks[key[1:]] = needed
        runs += sum(map(_is_work, needed.values()))
    if runs > _MOST_REPETITION * sum(map(_is_work, graph.values())):
        return None
    source = GraphSource(blocks.grid, blocks.dtype, blocks.name, tasks)
    source.overhead = overhead
    return source


def _is_work(task: Any) -> bool:
    return hasattr(task, "dependencies") and not isinstance(task, DataNode)


def _needed(graph: Mapping[Any, Any], key: Any) -> dict[Any, Any] | None:
    found: dict[Any, Any] = {}
    waiting = [key]
    while waiting:
        key = waiting.pop()
        task = graph.get(key)
        # A future's block lies on a worker, where only Dask can fetch it.
        if (
            key not in graph
            or hasattr(task, "client")
            or len(found) > _MOST_TASKS_FOR_A_BLOCK
        ):
            return None
        found[key] = task
        below = getattr(task, "dependencies", ())
        if key in below:
            return None
        waiting += [x for x in below if x not in found]
    return found
