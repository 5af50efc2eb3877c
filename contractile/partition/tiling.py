"""The time, memory and traffic of a stage that is cut into tiles, panels and slices.

A tile is one task's share of the work. A panel is what a task reads from storage
at once, and the unit after which it reports progress and may stop. A slice is
what one round of kernel calls sees.
"""

from __future__ import annotations

from math import ceil, gcd, log2, prod
from typing import NamedTuple

from contractile.contraction import Label, Shape, Term
from contractile.partition import rates
from contractile.partition.facts import Machine
from contractile.partition.lowering import Lengths, volume
from contractile.partition.slicing import Sliced, SliceModel, repeats
from contractile.partition.work import Input, Work
from contractile.recipe import with_padding

_THREAD_BYTES = 3 * 2**19
"""A thread's stack and heap, and the rounding of buffers to pages."""
# In less room, tiles are so small that a job takes thousands of times as long.
_LEAST_ROOM = 2**20
_GRAPH_BYTES_PER_TASK = 2500
_MOST_DEPENDENCIES = 512
_LONG_TASK = 2.0
# The busiest worker's tasks, as a multiple of the mean.
_IMBALANCE = 1.5


class Cutting(NamedTuple):
    """Lengths at each level, in the order of ``Work.labels``."""

    tile: Shape
    panel: Shape
    slice: Shape


class Estimate(NamedTuple):
    seconds: float
    memory: int
    """Bytes in one worker, all its threads together."""
    tasks: int
    bytes_moved: int
    panel_seconds: float
    idle_seconds: float
    """The part of ``seconds`` that is due to a short last tile or last wave."""
    sliced: Sliced


class _Received(NamedTuple):
    """The blocks of one input that a task depends on."""

    seconds: float
    sent: float
    nbytes: int
    block: int
    copies: int


class TileModel:
    def __init__(self, work: Work, machine: Machine) -> None:
        self.work, self.machine = work, machine
        self.slices = SliceModel(work, machine.compiled)
        self._inputs = (*work.inputs, *([work.bias] if work.bias else []))
        self._sliced: dict[object, Sliced] = {}
        self.estimates: dict[Cutting, Estimate] = {}

    def sliced(self, cutting: Cutting) -> Sliced:
        if cutting not in self._sliced:
            self._sliced[cutting] = self.slices.estimate(*map(self._named, cutting))
        return self._sliced[cutting]

    def estimate(self, cutting: Cutting) -> Estimate:
        if cutting not in self.estimates:
            self.estimates[cutting] = self._estimate(cutting)
        return self.estimates[cutting]

    def _estimate(self, cutting: Cutting) -> Estimate:
        work, machine, size = self.work, self.machine, self.work.size
        tile, panel = ({**size, **self._named(x)} for x in cutting[:2])
        sliced = self.sliced(cutting)
        parts = {label: -(-size[label] // tile[label]) for label in work.labels}
        shares = prod(parts[label] for label in work.summed)
        tiles = prod(parts[label] for label in work.kept)
        computing = sliced.seconds
        if work.mirror:
            side = prod(parts[x] for x, y in work.mirror.items() if x < y)
            tiles = tiles // side * (side + 1) // 2
            if sliced.halved and all(panel[x] == tile[x] for x in work.mirror):
                computing *= 1 - 0.45 * 2 / (side + 1) * (1 if side == 1 else 0.5)
        tasks = tiles * shares
        panels = {label: tile[label] / panel[label] for label in work.labels}
        seconds = computing * prod(0.95 * n + 0.05 * ceil(n) for n in panels.values())
        seconds += 4 * rates.PYTHON * prod(map(ceil, panels.values()))

        memory, moved, overhead = sliced.memory, 0.0, 0
        received: list[_Received] = []
        for each in self._inputs:
            if each.layout.home == "stored":
                cost, buffer, read = self._reading(each, tile, panel, panels)
                twin = work.mirror and each is work.inputs[1]
                if twin and all(panel[x] == size[x] for x in work.mirror):
                    continue
                seconds, memory, moved = seconds + cost, memory + buffer, moved + read
                overhead = max(overhead, each.layout.overhead)
                if machine.distributed and each.layout.after:
                    memory += 2 * volume(each.term, tile) * work.dtype.itemsize
            elif each.layout.home == "tasks" and not self._repeats_blocks(each):
                received.append(self._receiving(each, tile, tasks))
        for blocks in received:
            seconds, moved = seconds + blocks.seconds, moved + blocks.sent
            memory += blocks.nbytes - blocks.block
        if work.bias is not None:
            memory += 2 * volume(work.bias.term, tile) * max(8, work.dtype.itemsize)

        item, points = work.dtype.itemsize, volume(work.kept, tile)
        rounded = work.dtype != work.result_dtype
        if work.sink.kind != "memory" or shares > 1 or rounded:
            memory += with_padding(points * item) if shares == 1 else points * item
            memory += points * rounded * work.result_dtype.itemsize
        seconds += memory * rates.FRESH_BYTE
        finishing, written = self._writing(tile)

        slots = machine.workers * machine.threads
        # Or a tight budget would be met by one task that does everything.
        busy = machine.threads if seconds > _LONG_TASK else min(machine.threads, tasks)
        per_task = rates.CLUSTER_TASK if machine.distributed else rates.LOCAL_TASK
        # The slowest of many threads finishes well after the mean.
        total = (ceil(tasks / slots) + 0.03 + 0.005 * log2(slots)) * (
            seconds + per_task
        )
        total += ceil(tiles / slots) * finishing
        full = prod(size[x] / (parts[x] * tile[x]) for x in work.labels)
        idle = (ceil(tasks / slots) - max(1, full * tasks / slots)) * seconds
        moved = (moved * tasks + written * tiles) * full
        if shares > 1:
            # A thread holds a share or a sum's three arrays; parts wait for partners.
            memory = max(memory, (2 + rounded) * points * item) + points * item
        if work.sink.kind == "driver" and tiles > 1:  # One waits to be fetched.
            memory += points * work.result_dtype.itemsize
        memory = max(memory, _LEAST_ROOM)
        memory = busy * (memory + max(overhead, work.sink.overhead) + _THREAD_BYTES)
        memory += self._lingering(received, tasks, busy)
        # Blocks beneath a narrow operand may all come to one worker.
        memory += sum(
            x.layout.copies for x in self._inputs if x.layout.home == "stored"
        )
        if shares > 1:
            levels, sums = ceil(log2(shares)), tiles * (shares - 1)
            byte = rates.FRESH_BYTE + 3 * rates.reach(points * item) + rates.COPY_BYTE
            if machine.workers > 1:
                byte += 2 * rates.NETWORK_BYTE * machine.threads  # in and out
                moved += sums * points * item
            total += (levels + sums / slots) * (points * item * byte + per_task)
            memory += (levels - 1) * points * item
            tasks += sums
        if machine.distributed:
            total += tasks * rates.SCHEDULER_TASK
        else:
            total += tasks * rates.LOCAL_TASK / 2
            memory += tasks * _GRAPH_BYTES_PER_TASK
        return Estimate(total, memory, tasks, int(moved), computing, idle, sliced)

    def _named(self, lengths: Shape) -> dict[Label, int]:
        return dict(zip(self.work.labels, lengths, strict=True))

    def _reading(
        self, each: Input, tile: Lengths, panel: Lengths, panels: dict[Label, float]
    ) -> tuple[float, int, float]:
        """One task's time, buffer and bytes for reading an input from storage."""
        work, layout = self.work, each.layout
        item = layout.dtype.itemsize
        # A short last panel reads less only of the inputs that have its label.
        counts = {x: n if x in each.term else ceil(n) for x, n in panels.items()}
        loads = repeats(work.labels, counts, set(each.term))
        buffer = volume(each.term, panel) * item
        if prod(layout.chunks) > 1:
            decoded, requests = item, 1.0
            for label, chunk in zip(each.term, layout.chunks, strict=True):
                step = panel[label]
                if step < tile[label] < work.size[label]:
                    step = gcd(step, tile[label])
                touched = _touched(panel[label], step, chunk, work.size[label])
                decoded, requests = (
                    decoded * touched,
                    requests * max(1, touched / chunk),
                )
        else:
            order = tuple(each.term[axis] for axis in layout.order)
            decoded, requests = buffer, _runs(order, panel, work.size)
        seconds = decoded / layout.read_rate + requests * layout.request_seconds
        if self.machine.distributed and self.machine.workers > 1:
            # A worker's threads share its link to the storage.
            seconds += decoded * rates.NETWORK_BYTE * (self.machine.threads - 1)
        return loads * (seconds + 10 * rates.PYTHON), buffer, loads * decoded

    def _repeats_blocks(self, each: Input) -> bool:
        """Whether an earlier input brings each task the same blocks."""
        if each is self.work.bias or each is (first := self.work.inputs[each.twin]):
            return False
        axes = zip(each.term, first.term, each.layout.edges, strict=True)
        return all(ours == theirs or len(edges) == 1 for ours, theirs, edges in axes)

    def _lingering(self, received: list[_Received], tasks: int, busy: int) -> int:
        """The blocks that a worker has fetched, beyond those of its running tasks."""
        count = ceil(min(tasks, _IMBALANCE * tasks / self.machine.workers))
        # A task goes to one block of its largest input.
        largest = max(received, key=lambda x: x.nbytes, default=None)
        total = 0
        for each in received:
            fetched = each.nbytes - each.block * (each is largest)
            running = busy * (each.nbytes - each.block)
            total += max(0, min(each.copies, count * fetched) - running)
        return total

    def _receiving(self, each: Input, tile: Lengths, tasks: int) -> _Received:
        size, layout, workers = self.work.size, each.layout, self.machine.workers
        nbytes = block = layout.dtype.itemsize
        count = 1.0
        for label, chunk in zip(each.term, layout.chunks, strict=True):
            touched = _touched(tile[label], tile[label], chunk, size[label])
            nbytes, block = nbytes * touched, block * chunk
            count *= max(1, touched / chunk)
        seconds = count * rates.PYTHON * max(1, count / _MOST_DEPENDENCIES) ** 4
        # A task goes to one of its blocks, and a worker keeps what it has fetched.
        whole = volume(each.term, size) * layout.dtype.itemsize
        sent = max(0, nbytes - block) * (workers - 1) / workers
        sent = min(sent, whole * (workers - 1) / tasks)
        seconds += sent * rates.NETWORK_BYTE
        return _Received(seconds, sent, max(nbytes, block), block, layout.copies)

    def _writing(self, tile: Lengths) -> tuple[float, int]:
        work, sink = self.work, self.work.sink
        nbytes = volume(work.kept, tile) * work.result_dtype.itemsize
        if sink.kind == "driver":
            return nbytes * rates.FRESH_BYTE, nbytes
        if work.mirror and any(tile[x] < work.size[x] for x in work.mirror):
            nbytes *= 2
        if sink.kind != "stored":
            return nbytes * rates.FRESH_BYTE, 0
        runs = _runs(work.kept, tile, work.size) if sink.contiguous else 1
        return nbytes * rates.WRITE_BYTE + runs * 3e-6 + 3e-4, nbytes


def _touched(length: int, step: int, chunk: int, size: int) -> int:
    """The mean length of the chunks met by a span that starts at multiples of step."""
    if length >= size:
        return size
    return min(size, max(chunk, length + chunk - gcd(step, chunk)))


def _runs(order: Term, lengths: Lengths, size: Lengths) -> int:
    """The contiguous runs in a box of a dense array."""
    cut = [n for n, label in enumerate(order) if lengths[label] < size[label]]
    return volume(order[: cut[-1]], lengths) if cut else 1
