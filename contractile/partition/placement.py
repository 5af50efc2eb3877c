"""Where materialised intermediates lie, and what it costs to put them there."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from contractile.contraction import Shape
from contractile.ir import Node
from contractile.partition.cost import rates
from contractile.partition.request import (
    Driver,
    Layout,
    Machine,
    Sink,
    in_blocks,
    in_memory,
)
from contractile.partition.stage import Keeping, Stage
from contractile.storage.base import CONCURRENT_RATE, REMOTE_SECONDS

# Scratch storage may be slow, small or shared, so it must save far more than it costs.
_SCRATCH_BYTE = 8 * rates.WRITE_BYTE
_SCRATCH_PENALTY = 3
# Fetching an input again costs more than smaller tiles do.
_SHARE_WITH_COPIES = 0.6
# A worker has room for so many times the blocks that are counted for it.
_UNEVEN = 4
# What a task needs whatever its arrays, for its thread, its reads and its kernels.
_TASK_OVERHEAD, _LEAST_ROOM = 7 * 2**20, 3 * 2**20


class Placement:
    """Divides a worker's budget between the stages and their intermediates.

    ``reserved`` bytes of the budget are for neither. Without a ``driver`` there is no
    scratch storage, and every intermediate is left as Dask's blocks.
    """

    def __init__(self, machine: Machine, driver: Driver | None, reserved: int) -> None:
        self._machine, self._driver, self._reserved = machine, driver, reserved
        self.frugal = driver is not None and driver.frugal
        share = 0 if self.frugal else machine.options.materialised_share
        self.allowance = int(share * max(0, machine.memory - reserved))
        """The bytes of intermediates that a worker may hold in memory."""
        self.stored: set[Node] = set()
        """Intermediates that an earlier run has begun to put in scratch storage."""
        self.cells: dict[Node, Shape] = {}
        """Intermediates that go to scratch storage as chunks of these shapes."""
        self.any_cells = False
        """Whether to plan as if scratch storage took any box, to find good cells."""
        self.pairwise: set[Node] = set()
        """The steps within contractions of many operands. Users expect these to be
        materialised, so scratch storage carries no penalty for them."""

    def machine_beside(self, held: int) -> Machine:
        """Return the machine as a stage sees it, beside so many bytes that are held."""
        room = max(1, self._machine.memory - self._reserved - held)
        return replace(self._machine, memory=room)

    def make_room_for_copies(self, nbytes: int) -> None:
        """Enlarge the allowance, if that keeps copies of slow inputs in memory."""
        most = int(_SHARE_WITH_COPIES * (self._machine.memory - self._reserved))
        if self.allowance and not self._machine.distributed and nbytes <= most:
            self.allowance = max(self.allowance, min(most, self.allowance + nbytes))

    def task_room(self) -> int:
        """Return about the bytes that one task has for its arrays."""
        share = (self._machine.memory - self._reserved) // self._machine.threads
        return max(share - _TASK_OVERHEAD, _LEAST_ROOM)

    def operand_room(self) -> int:
        """Return the most bytes of an operand that one op may ask to hold whole. Each
        thread may have it three times: as it is read, rearranged and computed."""
        return self.allowance // (3 * self._machine.threads)

    def place(self, node: Node, held: int) -> tuple[Keeping, Sink]:
        """Choose where an intermediate goes, beside so many bytes of others."""
        if self._driver is None:
            return "blocks", Sink("blocks")
        if node in self.cells:
            plain = self._driver.scratch(node.shape, node.dtype)
            return "scratch", replace(plain, cells=self.cells[node], contiguous=False)
        if node in self.stored or not self._fits(node, held):
            sink = self._driver.scratch(node.shape, node.dtype)
            if self.any_cells and node not in self.stored:
                sink = Sink("stored", (1,) * node.ndim, sink.overhead)
            return "scratch", sink
        if self._machine.distributed:
            return "blocks", Sink("blocks")
        return "memory", Sink("memory")

    def shared_scratch(self, node: Node) -> Sink | None:
        """Return how scratch storage would hold a node, if all workers see it."""
        driver = self._driver
        if driver is None or (self._machine.distributed and not driver.shared):
            return None
        return driver.scratch(node.shape, node.dtype)

    def per_worker(self, node: Node) -> int:
        """Return the most bytes of an intermediate in memory that one worker holds."""
        present = max(1, self._machine.workers - self._machine.on_demand)
        return min(node.nbytes, 2 * node.nbytes // present)

    def held_on_a_worker(self, materialised: Collection[Node]) -> int:
        """Return the bytes to set aside on a cluster, where stages overlap."""
        shares = (min(x.nbytes, _UNEVEN * self.per_worker(x)) for x in materialised)
        return min(self.allowance, sum(shares))

    def seconds(self, node: Node) -> float:
        """Estimate what materialising a node adds to one thread's time."""
        if not self._fits(node, 0):
            byte = 2 * rates.WRITE_BYTE if node in self.pairwise else _SCRATCH_BYTE
        elif self._machine.workers > 1:
            # A worker's threads share its link, and not every block has to move.
            link_byte = self._machine.threads / self._machine.link_rate
            byte = rates.FRESH_BYTE + link_byte / 2
        else:
            byte = rates.FRESH_BYTE
        return node.nbytes * byte + rates.LOCAL_TASK

    def penalty(self, node: Node) -> float:
        """Return the factor by which materialising a node must beat other choices."""
        return 1 if node in self.pairwise or self._fits(node, 0) else _SCRATCH_PENALTY

    def layout_of_result(self, node: Node, stage: Stage, result: int) -> Layout:
        """Return where a stage's result lies, for the stages that read it."""
        if stage.keepings[result] != "blocks":
            return read_back(node, stage.stage_ir.results[result].sink)
        layout = in_blocks("tasks", stage.chunks(result), node.dtype)
        if self._driver is None:
            return layout
        return replace(layout, copies=node.nbytes - self.per_worker(node))

    def _fits(self, node: Node, held: int) -> bool:
        return held + self.per_worker(node) <= self.allowance


def read_back(node: Node, sink: Sink) -> Layout:
    """Return the layout of a node that has been written to a sink."""
    layout = in_memory(node.ndim, node.dtype)
    if sink.kind != "stored":
        return layout
    if sink.remote:
        layout = replace(
            layout,
            read_rate=CONCURRENT_RATE,
            request_seconds=REMOTE_SECONDS,
            concurrent=True,
        )
    return replace(
        layout,
        home="stored",
        chunks=sink.cells,
        overhead=sink.overhead,
        gap=sink.gap,
        streams=node.size if sink.contiguous else 0,
    )
