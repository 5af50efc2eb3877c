"""Getting operands that lie in memory to the tasks on a cluster's workers."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from math import prod
from typing import TYPE_CHECKING, Any

from dask.array.core import normalize_chunks

from contractile.execution.workers import on_cluster, require_visible
from contractile.graph.arrays import ArraySource, Chunks, Grid
from contractile.graph.builder import (
    Handle,
    blocks_handle,
    direct_handle,
    held_handle,
    writing_graph,
)
from contractile.graph.inputs import read_block
from contractile.graph.operands import Blocks, LocalBlocks, Operand, Readable, Sparse
from contractile.graph.program import layout_of, scratch_sink
from contractile.partition import Layout, in_blocks
from contractile.scheduler_config import Resources
from contractile.storage import Scratch, Source, Target
from contractile.storage.regions import batches, whole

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
        leaves: Sequence[Operand],
        resources: Resources,
        frugal: bool,
        shared: bool,
    ) -> None:
        self.resident = 0
        self.uncounted: set[Operand] = set()
        """Persisted operands whose copies on the workers the plan leaves out."""
        self._frugal = frugal
        self._several_hosts, self._workers = resources.hosts > 1, resources.workers
        self._layouts: dict[Operand, Layout | None] = {}
        self._chunks: dict[Operand, Chunks] = {}
        self._first: dict[Operand, Operand] = {}
        self._futures: list[Any] = []
        self._staged: dict[Operand, Source] = {}
        seen: dict[object, Operand] = {}
        for leaf in leaves if resources.distributed else ():
            if isinstance(leaf, Sparse):
                matrix = leaf.source.matrix
                self.resident += (
                    2 * matrix.nnz * (leaf.dtype.itemsize + 8 * matrix.ndim)
                )
                self._first[leaf], self._layouts[leaf] = leaf, None
            elif isinstance(leaf, Readable) and not leaf.source.portable:
                self._first[leaf] = seen.setdefault(_identity(leaf), leaf)
                if self._first[leaf] is leaf:
                    self._layouts[leaf] = self._place(leaf, resources.memory)
            elif isinstance(leaf, Blocks) and leaf.held and all(leaf.shape):
                if frugal and not shared:
                    self.uncounted.add(leaf)
                else:
                    self._first[leaf] = seen.setdefault(leaf.name, leaf)
                    self._layouts[self._first[leaf]] = self._place_persisted(leaf)

    def layout(self, operand: Operand) -> Layout | None:
        return self._layouts[self._first[operand]] if operand in self._first else None

    @property
    def staged(self) -> list[Source]:
        """What has been written to scratch storage."""
        return list(self._staged.values())

    def is_lost(self) -> bool:
        """Whether something that was sent lay only on workers that have gone."""
        return any(future.status != "finished" for future in self._futures)

    def send(self, client: Client, scratch: Scratch) -> dict[Operand, Handle]:
        """Send everything, in place of what was sent before."""
        self._futures = []
        handles = {
            operand: self._send(operand, f"operand {number}", client, scratch)
            for number, operand in enumerate(self._layouts)
            if self._frugal or not isinstance(operand, Blocks)
        }
        return {
            x: handles[first] for x, first in self._first.items() if first in handles
        }

    def _place(self, operand: Readable, budget: int) -> Layout:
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

    def _place_persisted(self, blocks: Blocks) -> Layout:
        if self._frugal:
            return self._in_scratch(blocks)
        nbytes = prod(blocks.shape) * blocks.dtype.itemsize
        return replace(layout_of(blocks), copies=nbytes * (self._workers > 1))

    def _in_scratch(self, operand: Operand) -> Layout:
        shape, dtype = operand.shape, operand.dtype
        sink = scratch_sink(self._several_hosts, shape, dtype)
        order = tuple(range(len(shape)))
        return Layout("stored", dtype, order, sink.cells, overhead=sink.overhead)

    def _send(
        self, operand: Operand, key: str, client: Client, scratch: Scratch
    ) -> Handle:
        layout = self._layouts[operand]
        if isinstance(operand, Sparse):
            return held_handle(*self._scatter(client, [operand.source], broadcast=True))
        assert layout is not None
        if layout.home == "stored":
            if operand not in self._staged:
                self._staged[operand] = self._stage(operand, key, client, scratch)
            return direct_handle(self._staged[operand])
        assert isinstance(operand, Readable)
        if layout.home == "memory":
            values = ArraySource(read_block(operand.source, whole(operand.shape)))
            return held_handle(*self._scatter(client, [values], broadcast=True))
        grid = Grid(self._chunks[operand])
        futures: dict[Any, Any] = {}
        indices = iter(grid)
        while batch := list(islice(indices, self._workers)):
            blocks = [read_block(operand.source, grid.region(x)) for x in batch]
            futures.update(zip(batch, self._scatter(client, blocks), strict=True))
        return blocks_handle(grid, operand.dtype, futures.__getitem__)

    def _stage(
        self, operand: Operand, key: str, client: Client, scratch: Scratch
    ) -> Source:
        """Whoever holds the values writes them to scratch storage."""
        cells = None
        if isinstance(operand, Blocks):
            cells = tuple(map(max, operand.chunks))
        target, source, _ = scratch.array(
            key, operand.shape, operand.dtype, self._several_hosts, cells
        )
        if isinstance(operand, Readable):
            _write(operand.source, target)
        elif isinstance(operand, Blocks):
            require_visible(client, [target])
            graph, keys = writing_graph(operand, target)
            on_cluster(client, graph, keys, {}, uuid.uuid4().hex)
        return source

    def _scatter(
        self, client: Client, values: list[Any], broadcast: bool = False
    ) -> list[Any]:
        futures = client.scatter(values, broadcast=broadcast, hash=False)
        self._futures += futures
        return [future.key for future in futures]


def _identity(leaf: Readable) -> object:
    if isinstance(leaf, LocalBlocks):
        return leaf.blocks.name
    return id(
        leaf.source.array if isinstance(leaf.source, ArraySource) else leaf.source
    )


def _write(source: Source, target: Target) -> None:
    cells = max(1, _PIECE_BYTES // (prod(target.cells) * source.dtype.itemsize))
    for region in batches(whole(source.shape), target.cells, cells):
        target.write(region, read_block(source, region))
