"""Getting operands that lie in memory to the tasks on a cluster's workers."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
from dask.array.core import normalize_chunks

from contractile.contraction import Chunks
from contractile.dask_interop.builder import writing_graph
from contractile.dask_interop.handles import (
    Handle,
    blocks_handle,
    direct_handle,
    held_handle,
)
from contractile.dask_interop.operands import Blocks
from contractile.dask_interop.program import scratch_sink, source_of
from contractile.driver.cluster_runs import on_cluster, require_visible
from contractile.ir import Load, Node
from contractile.partition import Layout, in_blocks
from contractile.scheduler_config import Resources
from contractile.storage import Scratch, Source, Target
from contractile.storage.regions import batches, whole
from contractile.worker.arrays import ArraySource, Grid, SparseSource, read_block

if TYPE_CHECKING:
    from distributed import Client

_SMALL_BYTES = 2**25
_RESIDENT_SHARE = 0.3
_PIECE_BYTES = 2**24


class Shipping:
    """A small operand goes to every worker. A large one is spread over them in
    blocks or, if their budgets have no room for it, written to scratch storage.

    A ``frugal`` plan leaves no blocks for workers to fetch. Persisted ones go to
    scratch storage too, if that is ``shared``.
    """

    def __init__(
        self,
        loads: Mapping[Load, Layout],
        resources: Resources,
        frugal: bool,
        shared: bool,
    ) -> None:
        self.resident = 0
        self.layouts: dict[Load, Layout] = {}
        """Where the loads will lie that the workers cannot read as they are."""
        self.uncounted: set[Load] = set()
        """Persisted operands whose copies on the workers the plan leaves out."""
        self._frugal = frugal
        self._several_hosts = resources.hosts > 1
        self._workers = max(1, resources.workers - resources.on_demand)
        self._chunks: dict[Load, Chunks] = {}
        self._futures: list[Any] = []
        self._staged: dict[Load, Source] = {}
        for load, layout in loads.items() if resources.distributed else ():
            origin = load.origin
            if isinstance(origin, SparseSource):
                entry = load.dtype.itemsize + 8 * load.ndim
                self.resident += 2 * origin.matrix.nnz * entry
                self.layouts[load] = layout
            elif not isinstance(origin, Blocks):
                if isinstance(origin, np.ndarray) or not origin.portable:
                    self.layouts[load] = self._place(load, resources.memory)
            elif origin.held and frugal and not shared:
                self.uncounted.add(load)
            elif origin.held:
                spread = replace(layout, copies=load.nbytes * (self._workers > 1))
                self.layouts[load] = self._in_scratch(load) if frugal else spread

    @property
    def staged(self) -> list[Source]:
        """What has been written to scratch storage."""
        return list(self._staged.values())

    def is_lost(self) -> bool:
        """Return whether something that was sent lay only on workers that have gone."""
        return any(future.status != "finished" for future in self._futures)

    def send(self, client: Client, scratch: Scratch) -> dict[Node, Handle]:
        """Send everything, in place of what was sent before."""
        self._futures = []
        small = [x for x, at in self.layouts.items() if at.home in ("memory", "sparse")]
        keys = self._scatter(client, list(map(_whole, small)), True) if small else []
        handles: dict[Node, Handle] = dict(
            zip(small, map(held_handle, keys), strict=True)
        )
        for number, (load, layout) in enumerate(self.layouts.items()):
            if layout.home == "stored":
                if load not in self._staged:
                    key = f"operand {number}"
                    self._staged[load] = self._stage(load, key, client, scratch)
                handles[load] = direct_handle(self._staged[load])
            elif load in self._chunks:
                handles[load] = self._spread(load, client)
        return handles

    def _place(self, operand: Load, budget: int) -> Layout:
        shape, dtype = operand.shape, operand.dtype
        nbytes, room = (
            prod(shape) * dtype.itemsize,
            _RESIDENT_SHARE * budget - self.resident,
        )
        layout = Layout("memory", dtype, tuple(range(len(shape))))
        if nbytes <= max(2**16, min(_SMALL_BYTES, room / 2)):
            self.resident += nbytes
            return layout
        block = max(dtype.itemsize, min(_SMALL_BYTES, budget // 32))
        share = nbytes // self._workers + 2 * block
        if share <= room and not self._frugal:
            self.resident += share
            self._chunks[operand] = normalize_chunks("auto", shape, block, dtype)
            layout = in_blocks("tasks", self._chunks[operand], dtype)
            return replace(layout, copies=max(0, nbytes - share))
        return self._in_scratch(operand)

    def _in_scratch(self, operand: Load) -> Layout:
        shape, dtype = operand.shape, operand.dtype
        sink = scratch_sink(self._several_hosts, shape, dtype)
        order = tuple(range(len(shape)))
        return Layout(
            "stored", dtype, order, sink.cells, overhead=sink.overhead, gap=sink.gap
        )

    def _spread(self, operand: Load, client: Client) -> Handle:
        source = source_of(operand)
        grid = Grid(self._chunks[operand])
        futures: dict[Any, Any] = {}
        indices = iter(grid)
        while batch := list(islice(indices, self._workers)):
            blocks = [read_block(source, grid.region(x)) for x in batch]
            futures.update(zip(batch, self._scatter(client, blocks), strict=True))
        return blocks_handle(grid, operand.dtype, futures.__getitem__)

    def _stage(
        self, operand: Load, key: str, client: Client, scratch: Scratch
    ) -> Source:
        """Write an operand to scratch storage, from wherever its values are held."""
        origin = source_of(operand)
        cells = tuple(map(max, origin.chunks)) if isinstance(origin, Blocks) else None
        target, source, _ = scratch.array(
            key, operand.shape, operand.dtype, self._several_hosts, cells
        )
        if isinstance(origin, Blocks):
            require_visible(client, [target])
            graph, keys = writing_graph(origin, target)
            on_cluster(client, graph, {}, keys, {}, uuid.uuid4().hex)
        else:
            _write(origin, target)
        return source

    def _scatter(
        self, client: Client, values: list[Any], broadcast: bool = False
    ) -> list[Any]:
        futures = client.scatter(values, broadcast=broadcast, hash=False)
        self._futures += futures
        return [future.key for future in futures]


def _whole(load: Load) -> ArraySource | SparseSource:
    if isinstance(source := source_of(load), SparseSource):
        return source
    return ArraySource(read_block(source, whole(load.shape)))


def _write(source: Source, target: Target) -> None:
    cells = max(1, _PIECE_BYTES // (prod(target.cells) * source.dtype.itemsize))
    for region in batches(whole(source.shape), target.cells, cells):
        target.write(region, read_block(source, region))
