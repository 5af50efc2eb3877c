"""The memory promise: the most bytes that one worker holds. It has no seconds in it.

From the inside out::

    slice_bytes    one thread's buffers and kernel workspace
    footprint      one task: slices, panels, states, what it makes from them, and I/O
    worker_bytes   one worker: running tasks, waiting partial sums and fetched blocks
                   (``ring_bytes`` or ``scatter_bytes`` if sums are added in bands)

A job's peak is that of its largest stage, with the intermediates that are materialised
in memory meanwhile (``planner``), and ``process_bytes`` and any loaded back end
(``budget``). Each kernel and each source states its own workspace, beside its code.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import ceil, log2, prod
from typing import TYPE_CHECKING, NamedTuple

from contractile.contraction import Label
from contractile.partition.cost.slice_steps import SliceCall, SliceRead
from contractile.partition.cost.teams import has_own_totals
from contractile.partition.lowering.buffer_assignment import Buffering
from contractile.partition.lowering.stage_ir import StageIR
from contractile.partition.request import Driver, Machine
from contractile.recipe import with_padding

if TYPE_CHECKING:
    from contractile.partition.cost.task_inputs import Received, StoredRead, TaskInputs

# Python objects, library pages touched for the first time, and the driver's threads.
_PROCESS_BYTES = 4 * 10**6
# A thread's stack and heap, and the rounding of buffers to pages.
_THREAD_BYTES = 3 * 2**19
# In less room, tiles are so small that a job takes thousands of times as long.
_LEAST_TASK_BYTES = 2**20
_GRAPH_BYTES_PER_TASK = 2500
# The busiest worker's tasks, as a multiple of the mean.
_IMBALANCE = 1.5
# A selection may fill this part of a thread's share of the budget, up to a limit.
_SELECTION_PARTS, _MOST_SELECTED_BYTES = 12, 2**26


def process_bytes(driver: Driver | None) -> int:
    """Return what a worker holds throughout a job, with the operands sent to it."""
    return _PROCESS_BYTES + (driver.resident if driver else 0)


def slice_bytes(
    reads: Sequence[SliceRead],
    calls: Sequence[SliceCall],
    buffering: Buffering,
    lengths: Mapping[Label, int],
    workspace: int,
) -> int:
    """Return the bytes that one thread needs to run a stage's ops on a slice.

    ``workspace`` is what the kernels hold whatever the slice.
    """
    # The ops' values and the inputs' copied slices, which share buffers where they can.
    values = sum(prod([lengths[x] for x in xs]) * size for xs, size in buffering.rooms)
    sparse = sum(
        x.source.sparse_slice_bytes([x.sides[n] for n in x.item.places])
        for x in reads
        if x.source.layout.home == "sparse"
    )
    # What lasts from one call to the next counts for every call. What does not is
    # reused by the next call, so only the largest of each kind counts.
    states = lasting_copies = stand_in = scratch = 0
    passing_copies = [0, 0]
    for call in calls:
        estimate = call.estimate
        states += call.state_bytes
        for n, lasts in enumerate(call.keeps_copy):
            if lasts:
                lasting_copies += estimate.copy_bytes[n]
            else:
                passing_copies[n] = max(passing_copies[n], estimate.copy_bytes[n])
        for_adding = with_padding(call.value_bytes) if call.adds_by_copy else 0
        stand_in = max(stand_in, estimate.result_bytes, for_adding)
        scratch = max(scratch, estimate.scratch)
    reused = sum(passing_copies) + stand_in + scratch + workspace
    return values + sparse + states + lasting_copies + reused


class Footprint(NamedTuple):
    """The bytes of one task."""

    slices: int
    """The ``slice_bytes`` of each of its threads."""
    panels: int
    """What it has read or fetched of its inputs."""
    totals: int
    """Its accumulators' states; 0 if it works in the array that they are for."""
    finishing: int
    """What it makes from the states: its results, or a checkpoint."""
    unfetched: int
    """A finished tile that waits for the driver."""
    overhead: int
    """The most that one read or write needs, such as a decompressed chunk."""

    @property
    def working(self) -> int:
        """What it holds by the end of its own work."""
        return self.slices + self.panels + self.totals + self.finishing


class LoopUse(NamedTuple):
    """What a task's own loops, or an epilogue's, have in memory."""

    slice_bytes: int
    inputs: TaskInputs


def footprint(
    stage_ir: StageIR,
    machine: Machine,
    spans: Mapping[Label, int],
    loops: LoopUse,
    epilogues: Sequence[LoopUse],
    tiles: int,
    partials: int,
) -> Footprint:
    """Return the bytes of one of the ``partials`` tasks of one of the ``tiles``.

    ``spans`` are a tile's lengths along the labels of the results.
    """
    states = state_bytes(stage_ir, machine, spans)
    in_place = stage_ir.is_direct and partials == 1
    finishing = sum(x.slice_bytes for x in epilogues)
    if stage_ir.is_packed:  # A checkpoint packs the states into one array.
        finishing += states
    if has_own_totals(stage_ir, machine.team):
        finishing += (machine.team - 1) * states
    if stage_ir.selects:  # What was selected is joined into one array.
        finishing += states
    unfetched = 0
    for result in stage_ir.results:
        points = prod([spans[label] for label in result.output])
        for accumulator in (stage_ir.accumulators[n] for n in result.accumulators):
            if not stage_ir.is_plain(accumulator):  # Its final values are a new array.
                finishing += points * stage_ir.dtype(accumulator.slot).itemsize
        if result.epilogue is not None and not stage_ir.in_one_array:
            finishing += points * result.dtype.itemsize
        if result.sink.kind == "driver" and tiles > 1:
            unfetched += points * result.dtype.itemsize
    # Every thread of a team may be reading, but one runs the epilogues and writes.
    overheads = [machine.team * _read_overhead(x) for x in loops.inputs.stored]
    overheads += [x.source.layout.overhead for y in epilogues for x in y.inputs.stored]
    overheads += [result.sink.overhead for result in stage_ir.results]
    return Footprint(
        slices=machine.team * loops.slice_bytes,
        panels=sum([_input_bytes(x.inputs) for x in (loops, *epilogues)]),
        totals=0 if in_place else with_padding(states),
        finishing=finishing,
        unfetched=unfetched,
        overhead=max(overheads),
    )


def _read_overhead(read: StoredRead) -> int:
    """Return what one read needs. A panel of windows is read as their operand is."""
    layout = read.source.layout
    return (layout.halo.layout if layout.halo and read.is_panel else layout).overhead


def state_bytes(stage_ir: StageIR, machine: Machine, spans: Mapping[Label, int]) -> int:
    """Return the bytes of the accumulators' states for one tile."""
    nbytes = selection_bytes(stage_ir, machine) if stage_ir.selects else 0
    for accumulator in stage_ir.accumulators:
        row = sum([dtype.itemsize * prod(extra) for dtype, extra in accumulator.parts])
        nbytes += row * prod([spans[label] for label in accumulator.labels])
    return nbytes


def selection_bytes(stage_ir: StageIR, machine: Machine) -> int:
    """Return the bytes of a selection that a task may hold before it writes them."""
    points = stage_ir.op(stage_ir.accumulators[0].slot).points
    share = machine.memory // (_SELECTION_PARTS * machine.threads)
    return min(32 * points + 2**12, share, _MOST_SELECTED_BYTES)


def _input_bytes(inputs: TaskInputs) -> int:
    """Return the bytes of a task's panels, and of the blocks that it has fetched."""
    nbytes = 0
    for read in inputs.stored:
        layout = read.source.layout
        if read.is_panel:
            panel = layout.values_held(read.sides) * layout.dtype.itemsize
            copies = read.source.share.copies if read.source.share else 0
            nbytes += panel + ceil(copies * panel)
        if layout.fetched:  # A virtual source is made from Dask's blocks.
            held = layout.fetched * layout.values_held(read.spans)
            nbytes += int(held * layout.dtype.itemsize)
    # A task runs where one of its blocks already is.
    return nbytes + sum([x.nbytes - x.block_bytes for x in inputs.received])


def worker_bytes(
    task: Footprint,
    received: Sequence[Received],
    machine: Machine,
    busy: int,
    tasks: int,
    partials: int,
) -> int:
    """Return a worker's bytes while it runs ``busy`` of the stage's ``tasks``."""
    each, waiting = task.working, 0
    if partials > 1:
        # A thread may add two partial sums into a third, while an earlier one of its
        # own waits for its partner. One more sum waits at each level of the tree.
        each = max(each, 2 * task.totals + task.finishing)
        each += task.totals if tasks > busy else 0
        waiting = (ceil(log2(partials)) - 1) * task.totals
    running = busy * (max(each + task.unfetched, _LEAST_TASK_BYTES) + task.overhead)
    threads = (busy + machine.team - 1) * _THREAD_BYTES
    # On a cluster, the graph is in the scheduler's process.
    graph_tasks = 0 if machine.distributed else tasks * min(2, partials)
    graph = graph_tasks * _GRAPH_BYTES_PER_TASK
    lingering = _lingering_bytes(received, machine.workers, busy, tasks)
    return running + waiting + threads + graph + lingering


def ring_bytes(task: Footprint, machine: Machine, partials: int, part: float) -> int:
    """Return a worker's bytes if its one task's states go round a ring, in parts that
    are this fraction of them.

    As many parts as partial sums are under way, and all may be here, beside one that
    has been added, its sum and a copy for sending.
    """
    adding = task.totals + ceil(part * ((partials + 3) * task.totals + task.finishing))
    return max(adding, task.working) + task.overhead + machine.team * _THREAD_BYTES


def scatter_bytes(task: Footprint, machine: Machine, partials: int, part: float) -> int:
    """Return a worker's bytes if it adds this fraction of each of a tile's partials.

    Beside what it would hold in a ring, all its own parts may be copied for sending.
    """
    return ring_bytes(task, machine, partials, part) + task.totals


def virtual_source_bytes(stage_ir: StageIR) -> int:
    """Return the blocks beneath virtual sources, which may all come to one worker."""
    return sum(x.layout.copies for x in stage_ir.inputs if x.layout.home == "stored")


def _lingering_bytes(
    received: Sequence[Received], workers: int, busy: int, tasks: int
) -> int:
    """Return the blocks that Dask keeps on a worker for tasks that are not running,
    and the pieces that are cut from its own blocks."""
    count = ceil(min(tasks, _IMBALANCE * tasks / workers))
    # A task goes to one block of its largest input.
    largest = max(received, key=lambda x: x.nbytes, default=None)
    total = 0
    for each in received:
        fetched = each.nbytes - (each.block_bytes if each is largest else 0)
        running = busy * (each.nbytes - each.block_bytes)
        total += max(0, min(each.source.layout.copies, count * fetched) - running)
        total += each.source.nbytes // workers if each.pieces else 0
    return total
