"""Getting operands that lie in memory to the tasks on a cluster's workers."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from math import log2, prod
from typing import TYPE_CHECKING, Any

import numpy as np
from dask.array.core import normalize_chunks

from contractile.contraction import Chunks
from contractile.dask_interop.builder import writing_graph
from contractile.dask_interop.handles import (
    BlocksHandle,
    Handle,
    direct_handle,
    held_handle,
)
from contractile.dask_interop.operands import Blocks
from contractile.dask_interop.program import scratch_sink, source_of
from contractile.driver import sent_operands
from contractile.driver.cluster_runs import on_cluster, require_visible
from contractile.driver.held_memory import PERSISTED
from contractile.driver.lasting_scratch import lasting_array
from contractile.driver.sent_operands import Sent
from contractile.ir import Load, Node
from contractile.partition import Layout, Pipeline, in_blocks
from contractile.partition.placement import read_back
from contractile.scheduler_config import Resources
from contractile.storage import Scratch, Source, Target
from contractile.storage.formats.sparse.compressed import SparseSource
from contractile.storage.regions import batches, whole
from contractile.storage.scratch import Form
from contractile.storage.scratch_folders import chosen_scratch, scratch_folder
from contractile.worker.arrays import ArraySource, Grid, read_block

if TYPE_CHECKING:
    from distributed import Client

_SMALL_BYTES = 2**25
_RESIDENT_SHARE = 0.3
_PIECE_BYTES = 2**24
# The copies of operands inside tasks may take so many bytes in all, and so long on the
# link of each worker.
_CARRIED_BYTES, _CARRIED_SECONDS = 2**24, 0.1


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
        scratch_form: Form,
    ) -> None:
        self._held: dict[Load, int] = {}
        self.layouts: dict[Load, Layout] = {}
        """Where the loads will lie that the workers cannot read as they are."""
        self.uncounted: set[Load] = set()
        """Persisted operands whose copies on the workers the plan leaves out."""
        self._frugal, self._scratch_form = frugal, scratch_form
        self._several_hosts = resources.hosts > 1
        self._workers = max(1, resources.workers - resources.on_demand)
        self._chunks: dict[Load, Chunks] = {}
        self._carried: list[Load] = []
        self._sent: dict[Load, Sent] = {}
        self._staged: dict[Load, Source] = {}
        for load, layout in loads.items() if resources.distributed else ():
            origin = load.origin
            if isinstance(origin, SparseSource):
                if not origin.portable:  # A worker may hold it twice as it arrives.
                    nbytes = origin.count * (load.dtype.itemsize + 8)
                    self._held[load] = 2 * (nbytes + 8 * origin.shape[origin.axis])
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
        return any(sent.is_lost() for sent in self._sent.values())

    def put_in_tasks(self, pipeline: Pipeline) -> None:
        """Let each task carry the tiny operands, if the plan has few enough tasks.

        That saves the round trips of a broadcast, before which no task could start.
        """
        tiny = [
            load
            for load, layout in self.layouts.items()
            if layout.home == "memory" and load.nbytes < sent_operands.LEAST_BYTES
        ]
        if tiny:
            machine = pipeline.machine
            tasks = sum(prod(map(x.parts, x.tile)) for x in pipeline.stages)
            in_time = _CARRIED_SECONDS * machine.link_rate * self._workers
            room = min(_CARRIED_BYTES, in_time, machine.memory - pipeline.peak_memory)
            self._carried = tiny if tasks * sum(x.nbytes for x in tiny) <= room else []

    def send(self, client: Client, scratch: Scratch, spare: int) -> dict[Node, Handle]:
        """Send what the workers lack.

        Operands of other jobs may stay, in up to ``spare`` bytes of each worker.
        """
        versions = {
            load: version
            for load, layout in self.layouts.items()
            # Any other's copy in scratch storage goes with the job.
            if (layout.home != "stored" or self._lasts(load))
            and (version := sent_operands.version_of(client, load, layout))
        }
        found = ((x, sent_operands.find(version)) for x, version in versions.items())
        self._sent = {load: sent for load, sent in found if sent}
        sent_operands.make_room(self._sent.values(), spare)
        for load in self._carried:
            self._sent[load] = Sent(direct_handle(_whole(load)), [], 0)
        lacking = [x for x in self.layouts if x not in self._sent]
        small = [x for x in lacking if self.layouts[x].home in ("memory", "sparse")]
        futures = _scatter(client, list(map(_whole, small)), True) if small else []
        for load, future in zip(small, futures, strict=True):
            self._sent[load] = Sent(held_handle(future.key), [future], self._held[load])
        for number, (load, layout) in enumerate(self.layouts.items()):
            if load in self._sent:
                continue
            if layout.home == "stored":
                if load not in self._staged:
                    key = f"operand {number}"
                    self._staged[load] = self._stage(load, key, client, scratch)
                self._sent[load] = Sent(direct_handle(self._staged[load]), [], 0)
            elif load in self._chunks:
                self._sent[load] = self._spread(load, client)
        for load in versions.keys() & lacking:
            sent_operands.keep(versions[load], self._sent[load])
        return {load: sent.handle for load, sent in self._sent.items()}

    @property
    def resident(self) -> int:
        """The bytes of operands that each worker is given."""
        return sum(self._held.values())

    def _lasts(self, operand: Load) -> bool:
        """Tell whether an operand's copy in scratch storage may serve later jobs.

        It cannot lie beside an output, which may be the only place that all hosts see.
        """
        is_shared = bool(chosen_scratch()) or not self._several_hosts
        return operand.key is PERSISTED and is_shared

    def seconds(self, link_rate: float) -> float:
        """Estimate the time to send all operands. Each leaves the driver once, and the
        workers that have a small one pass it on to the others."""
        seconds = 0.0
        for load, layout in self.layouts.items():
            if load in self._carried:
                seconds += load.nbytes / link_rate
            elif layout.home in ("memory", "sparse"):
                seconds += self._held[load] * (1 + log2(self._workers)) / link_rate
            elif not isinstance(load.origin, Blocks):
                seconds += load.nbytes / link_rate
            elif layout.home == "stored":
                seconds += load.nbytes / self._workers / link_rate
        return seconds

    def _place(self, operand: Load, budget: int) -> Layout:
        shape, dtype = operand.shape, operand.dtype
        nbytes, room = (
            prod(shape) * dtype.itemsize,
            _RESIDENT_SHARE * budget - self.resident,
        )
        layout = Layout("memory", dtype, tuple(range(len(shape))))
        if nbytes <= max(2**16, min(_SMALL_BYTES, room / 2)):
            self._held[operand] = nbytes
            return layout
        block = max(dtype.itemsize, min(_SMALL_BYTES, budget // 32))
        share = nbytes // self._workers + 2 * block
        if share <= room and not self._frugal:
            self._held[operand] = share
            self._chunks[operand] = normalize_chunks("auto", shape, block, dtype)
            layout = in_blocks("tasks", self._chunks[operand], dtype)
            return replace(layout, copies=max(0, nbytes - share))
        return self._in_scratch(operand)

    def _in_scratch(self, operand: Load) -> Layout:
        shape, dtype = operand.shape, operand.dtype
        sink = scratch_sink(self._scratch_form, shape, dtype)
        return replace(read_back(operand, sink), streams=0)

    def _spread(self, operand: Load, client: Client) -> Sent:
        source = source_of(operand)
        grid = Grid(self._chunks[operand])
        futures: dict[Any, Any] = {}
        indices = iter(grid)
        while batch := list(islice(indices, self._workers)):
            blocks = [read_block(source, grid.region(x)) for x in batch]
            futures.update(zip(batch, _scatter(client, blocks), strict=True))
        handle = BlocksHandle(grid, operand.dtype, lambda index: futures[index].key)
        return Sent(handle, list(futures.values()), operand.nbytes)

    def _stage(
        self, operand: Load, key: str, client: Client, scratch: Scratch
    ) -> Source:
        """Write an operand to scratch storage, from wherever its values are held."""
        origin = source_of(operand)
        cells = tuple(map(max, origin.chunks)) if isinstance(origin, Blocks) else None
        shape, dtype, several_hosts = operand.shape, operand.dtype, self._several_hosts
        if self._lasts(operand):
            folder = scratch.folder.parent if chosen_scratch() else scratch_folder()
            target, source = lasting_array(folder, shape, dtype, several_hosts)
        else:
            target, source, _ = scratch.array(key, shape, dtype, several_hosts, cells)
        if isinstance(origin, Blocks):
            require_visible(client, [target])
            graph, keys = writing_graph(origin, target)
            on_cluster(client, graph, {}, keys, {}, uuid.uuid4().hex)
        else:
            _write(origin, target)
        return source


def _scatter(client: Client, values: list[Any], broadcast: bool = False) -> list[Any]:
    return client.scatter(values, broadcast=broadcast, hash=False)


def _whole(load: Load) -> Source:
    if isinstance(source := source_of(load), SparseSource):
        return source.held()
    return ArraySource(read_block(source, whole(load.shape)))


def _write(source: Source, target: Target) -> None:
    cells = max(1, _PIECE_BYTES // (prod(target.cells) * source.dtype.itemsize))
    for region in batches(whole(source.shape), target.cells, cells):
        target.write(region, read_block(source, region))
