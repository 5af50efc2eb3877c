"""Tasks that cut Dask's blocks where they lie, so that only the wanted parts move."""

from __future__ import annotations

import uuid
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from dask.task_spec import Task, TaskRef

from contractile.contraction import Region
from contractile.dask_interop import internals
from contractile.dask_interop.handles import BlocksHandle, Handle
from contractile.partition import Machine
from contractile.partition.cost.pieces import is_worth_cutting
from contractile.storage import extent, intersect
from contractile.storage.regions import volume, within
from contractile.worker.arrays import Index
from contractile.worker.pieces import cut_piece, from_pieces

# A task that wants more parts of one block gets the box around them.
_MOST_PARTS = 4
# Pieces may overlap, as windows do. Once one stage's add up to so many times their
# block, its other tasks get the whole block.
_MOST_OVERLAP = 1.25


class Cutter:
    """Gives tasks pieces of blocks. The tasks that cut them go into ``graph``."""

    def __init__(self, machine: Machine, graph: dict[Any, Any]) -> None:
        self._machine, self._graph = machine, graph
        self._token, self._groups = uuid.uuid4().hex, 0
        self._pieces: dict[tuple[Any, Region], TaskRef] = {}
        self._points: Counter[Any] = Counter()
        """For each block's key, the values in this stage's pieces of it."""

    def begin_stage(self) -> None:
        self._pieces, self._points = {}, Counter()

    def cutting(self, handle: Handle) -> Handle:
        """Return a handle for the same array, which cuts its blocks if it has any."""
        if isinstance(handle, BlocksHandle) and self._machine.workers > 1:
            return partial(self._source, handle)
        return handle

    def _source(self, blocks: BlocksHandle, regions: Sequence[Region]) -> Task:
        # Dask would give the tasks of a large group with few inputs to any worker.
        self._groups += 1
        group = f"{internals.NEVER_STOLEN}-{self._token}{self._groups:x}"
        wanted = _parts_by_block(blocks, regions)
        places, values = list[tuple[Index, Region]](), list[TaskRef]()
        for index, parts in wanted.items():
            key, whole = blocks.key(index), blocks.grid.region(index)
            if not self._cuts(blocks, len(wanted), key, whole, parts):
                places.append((index, whole))
                values.append(TaskRef(key))
                continue
            for part in parts:
                if (key, part) not in self._pieces:
                    facts = index, extent(whole), blocks.dtype, within(part, whole)
                    name = group, len(values)
                    self._graph[name] = Task(name, cut_piece, TaskRef(key), *facts)
                    self._pieces[key, part] = TaskRef(name)
                    self._points[key] += volume(part)
                places.append((index, part))
                values.append(self._pieces[key, part])
        return Task(None, from_pieces, blocks.grid, blocks.dtype, places, *values)

    def _cuts(
        self,
        blocks: BlocksHandle,
        count: int,
        key: Any,
        whole: Region,
        parts: Sequence[Region],
    ) -> bool:
        """Tell whether a task that needs ``count`` blocks gets these parts of one."""
        points = volume(whole), sum(map(volume, parts))
        nbytes = (x * blocks.dtype.itemsize for x in points)
        if not is_worth_cutting(self._machine, count, *nbytes):
            return False
        new = sum(volume(x) for x in parts if (key, x) not in self._pieces)
        return self._points[key] + new <= _MOST_OVERLAP * volume(whole)


def _parts_by_block(
    blocks: BlocksHandle, regions: Sequence[Region]
) -> dict[Index, list[Region]]:
    """List what the regions have of each block, without parts that lie in others."""
    found: dict[Index, dict[Region, None]] = defaultdict(dict)
    for region in regions:
        for index in blocks.grid.touching(region):
            if (part := intersect(blocks.grid.region(index), region)) is not None:
                found[index][part] = None
    return {index: _fewest(list(parts)) for index, parts in found.items()}


def _fewest(parts: list[Region]) -> list[Region]:
    if len(parts) > _MOST_PARTS:
        axes = zip(*parts, strict=True)
        return [tuple((min(x for x, _ in xs), max(x for _, x in xs)) for xs in axes)]
    return [x for x in parts if not any(x != y and intersect(x, y) == x for y in parts)]
