"""Works out how a panel is cut into slices, and which kernels run on them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import ceil, prod
from typing import NamedTuple

from contractile.contraction import Label, Shape, Term
from contractile.kernels import Estimate
from contractile.kernels.slice_layouts import Lying, lying
from contractile.partition.cost import memory, slice_time
from contractile.partition.cost.slice_steps import SliceCall, SliceRead
from contractile.partition.cost.step_model import StepModel
from contractile.partition.cost.teams import team_parts
from contractile.partition.lowering.buffer_assignment import Buffering
from contractile.partition.lowering.loop_nest import LoopNest, LoopNestBuilder, LoopOp
from contractile.partition.lowering.stage_ir import StageIR
from contractile.partition.lowering.streaming import Streaming
from contractile.partition.request import Machine
from contractile.recipe import even_length

Named = Mapping[Label, int]
"""A length for each knob: each loop whose length the search sets."""


class Sliced(NamedTuple):
    """How one thread goes through a panel."""

    seconds: float
    memory: int
    nest: LoopNest
    buffering: Buffering
    steps: dict[int, Estimate]
    edges: dict[Label, tuple[int, ...]]
    lengths: Named
    times: list[float]
    """How often each step runs in a panel."""
    counts: Mapping[Label, float]
    """The slices along each knob, in a panel or in a step's own loop."""
    halved: bool
    """Whether BLAS sees a matrix times its transpose, on tiles of the diagonal."""
    streamed: list[int]
    """The reads that native code makes from a file."""


class SliceModel:
    """Estimates one stage under any lengths of slices, whatever the budget."""

    def __init__(self, stage_ir: StageIR, machine: Machine) -> None:
        self.stage_ir, self.nest_builder = stage_ir, LoopNestBuilder(stage_ir)
        self.machine, self.team = machine, machine.team
        self.steps = StepModel(stage_ir, machine)
        self._blocked: dict[int, list[tuple[Label, int, tuple[int, ...]]]] = {}
        """For each input in blocks: the knob, longest block and edges of its axes."""
        for item in self.nest_builder.reads:
            each = stage_ir.inputs[item.slot]
            if each.layout.home in ("blocks", "tasks"):
                knobs = self.nest_builder.knobs_of(item, tuple(range(len(item.places))))
                self._blocked.setdefault(item.slot, []).extend(
                    (knob, each.layout.chunks[axis], each.layout.edges[axis])
                    for knob, axis in zip(knobs, each.axes, strict=True)
                )
        self.streaming = Streaming(
            self.nest_builder, self.steps.replayable and self.team == 1
        )
        self._edges: dict[tuple[int, ...], dict[Label, tuple[int, ...]]] = {}
        self._pieces: dict[object, tuple[int, int]] = {}
        self._bufferings: dict[object, Buffering] = {}
        self.known: dict[object, Sliced] = {}
        """The estimates that its users have kept."""

    def estimate(self, tile: Named, panel: Named, wanted: Named) -> Sliced:
        """Cut one thread's part of a panel into slices of at most ``wanted`` lengths,
        and return what happens to them, with its time and memory."""
        stage_ir, size = self.stage_ir, self.nest_builder.size
        part = panel
        if self.team > 1:
            parts = team_parts(self.nest_builder, self.team, panel, wanted)
            share = {x: -(-panel[x] // n) for x, n in parts.items()}
            part = {**panel, **share}
            wanted = {x: min(n, share.get(x, n)) for x, n in wanted.items()}
        # The inputs in blocks whose slices each lie in one block, and so are views.
        viewed = tuple(
            slot
            for slot, axes in self._blocked.items()
            if all(wanted[knob] <= chunk for knob, chunk, _ in axes)
        )
        cut = frozenset(x for x, length in wanted.items() if length < size[x])
        nest = self.nest_builder.of(cut)
        lengths, counts = self._divide(part, wanted, viewed)
        times = self._times(nest, counts)
        streamed = self.streaming.reads(nest, lengths, cut)

        steps: list[SliceRead | SliceCall] = []
        arrays: list[Lying] = []
        reads: dict[int, SliceRead] = {}
        calls: dict[int, SliceCall] = {}
        for n, item in enumerate(nest.items):
            knobs = [nest.knob[label] for label in item.labels]
            sides = tuple([lengths[x] for x in knobs])
            if item.slot < len(stage_ir.inputs):
                read = self._read(item, knobs, sides, times[n], panel, viewed)
                if n in streamed:
                    read.streamed = read.buffered = True
                reads[n] = read
                steps.append(read)
                arrays.append(_as_operand(read))
            else:
                given = [arrays[x] for x in item.operands]
                calls[n] = self._call(item, nest, sides, times[n], given, tile, counts)
                steps.append(calls[n])
                arrays.append(calls[n].result)

        buffered = [n for n, read in reads.items() if read.buffered]
        if (key := (cut, tuple(buffered))) not in self._bufferings:
            self._bufferings[key] = Buffering(stage_ir, nest, set(buffered))
        buffering, python_share = self._bufferings[key], 1.0
        if (
            self.steps.replayable
            and buffered == streamed
            and all(
                x.estimate.kernel.replayable and x.item.twin is None
                for x in calls.values()
            )
        ):
            python_share = self._python_share(counts, part, viewed)
        both = list(reads.values()), list(calls.values())
        return Sliced(
            slice_time.panel_seconds(steps, *both, python_share),
            memory.slice_bytes(*both, buffering, lengths, self.steps.workspace_bytes),
            nest,
            buffering,
            {n: call.estimate for n, call in calls.items()},
            self._edges_of(viewed),
            lengths,
            times,
            counts,
            bool(stage_ir.mirror)
            and all(counts[x] == 1 and part[x] == panel[x] for x in stage_ir.swap),
            streamed,
        )

    def least_panel_bytes(self, sliced: Sliced) -> int:
        """Return the bytes of the stored inputs' slices that tiles cannot shorten."""
        nest, inputs, nbytes = sliced.nest, self.stage_ir.inputs, 0
        for item in nest.items:
            if item.slot < len(inputs) and inputs[item.slot].layout.home == "stored":
                knobs = [nest.knob[label] for label in item.labels]
                if not self.nest_builder.box.issuperset(knobs):
                    itemsize = inputs[item.slot].layout.dtype.itemsize
                    nbytes += prod(sliced.lengths[x] for x in knobs) * itemsize
        return nbytes

    def _python_share(
        self, counts: Mapping[Label, float], panel: Named, viewed: tuple[int, ...]
    ) -> float:
        """Return the share of the iterations that Python runs: the first, and up to two
        between two edges of blocks. The others are replayed."""
        share, size = 1.0, self.nest_builder.size
        for x, count in counts.items():
            if count > 3:
                span = panel[x] if x in self.nest_builder.box else size[x]
                runs = 1 + len(self._edges_of(viewed)[x]) * span / size[x]
                share *= min(1, (1 + 2 * runs) / count)
        return share

    def _widens(self, item: LoopOp, iterations: float) -> bool:
        """Whether a step's total has another dtype than its values."""
        if item.accumulator is None:
            return bool(self.steps.parts(item, iterations))
        return self.stage_ir.accumulators[item.accumulator].parts[:1] != (
            (self.stage_ir.dtype(item.slot), ()),
        )

    def _call(
        self,
        item: LoopOp,
        nest: LoopNest,
        sides: Shape,
        runs: float,
        operands: Sequence[Lying],
        tile: Named,
        counts: Mapping[Label, float],
    ) -> SliceCall:
        """Choose the kernel for an op on a slice, and find where its result goes."""
        stage_ir, size = self.stage_ir, self.nest_builder.size
        iterations = prod([counts[nest.knob[x]] for x in item.loops])
        room, adds = sides, bool(item.loops)
        if item.accumulator is not None:
            # It writes into the task's state, or else straight into the whole result.
            knobs = [nest.knob[label] for label in item.labels]
            whole = all(tile[x] == size[x] for x in stage_ir.summed)
            tiled = () if stage_ir.is_direct and whole else stage_ir.parallel
            room = tuple([tile[x] if x in tiled else size[x] for x in knobs])
            reduced = zip(knobs[item.rank :], sides[item.rank :], strict=True)
            adds = (
                self._widens(item, 1)
                or len(stage_ir.accumulators) > 1
                or any(side < tile[x] or counts[x] > 1 for x, side in reduced)
            )
        result = lying(item.order, sides, room)
        estimate = self.steps.estimate(item, operands, result, sides)
        in_place = estimate.kernel.adds_in_place or (
            estimate.kernel.adds_like_blas
            and len(set(item.operands)) == 2
            and not self._widens(item, iterations)
        )
        itemsize = stage_ir.dtype(item.slot).itemsize
        return SliceCall(
            item,
            estimate,
            sides,
            itemsize,
            prod(sides[: item.rank]) * itemsize,
            result,
            room,
            runs,
            runs * iterations,
            self.steps.state_bytes(item, sides, iterations),
            adds and not (in_place or estimate.result_bytes),
            [keeps_copy(nest, item, n) for n in range(len(estimate.copies))],
        )

    def _times(self, nest: LoopNest, counts: Mapping[Label, float]) -> list[float]:
        """Return how often each op's value is computed in one panel."""
        items, outer = nest.items, self.nest_builder.outer
        times = [0.0] * len(items)
        known: dict[frozenset[Label], float] = {}
        for index in reversed(range(len(items))):
            item = items[index]
            if item.owner is not None:
                loops = items[item.owner].loops
                iterations = {x: counts[nest.knob[x]] for x in loops}
                times[index] = times[item.owner] * repeats(
                    loops, iterations, item.depends
                )
                continue
            if item.depends not in known:
                known[item.depends] = repeats(outer, counts, item.depends)
            times[index] = known[item.depends]
        return times

    def _edges_of(self, viewed: tuple[int, ...]) -> dict[Label, tuple[int, ...]]:
        """Return the edges of these inputs' blocks, which no slice may cross."""
        if viewed not in self._edges:
            found: dict[Label, set[int]] = {x: set() for x in self.nest_builder.size}
            for slot in viewed:
                for knob, _, edges in self._blocked[slot]:
                    found[knob].update(edges)
            self._edges[viewed] = {x: tuple(sorted(n - {0})) for x, n in found.items()}
        return self._edges[viewed]

    def _divide(
        self, panel: Named, wanted: Named, viewed: tuple[int, ...]
    ) -> tuple[dict[Label, int], dict[Label, float]]:
        """Return the longest slice along each knob, and how many there are of them."""
        lengths = dict(self.nest_builder.size)
        counts: dict[Label, float] = {}
        for label, length in wanted.items():
            size = lengths[label]
            span = panel[label] if label in self.nest_builder.box else size
            count: float = -(-span // length)
            longest = even_length(span, length)
            count = max(span / longest, count - 0.5)  # The last may be shorter.
            if viewed:
                key = (label, viewed, length)
                if key not in self._pieces:
                    marks = (0, *self._edges_of(viewed)[label], size)
                    gaps = [b - a for a, b in pairwise(marks) if b > a]
                    parts = [-(-gap // length) for gap in gaps]
                    most = max(even_length(gap, length) for gap in set(gaps))
                    self._pieces[key] = (sum(parts) if len(gaps) > 1 else 0, most)
                total, most = self._pieces[key]
                if total:
                    longest = min(most, span)
                    count = max(span / longest, ceil(span / longest) - 0.5)
                    count = max(count, total * span / size)
            lengths[label], counts[label] = longest, count
        return lengths, counts

    def _read(
        self,
        item: LoopOp,
        knobs: Sequence[Label],
        sides: Shape,
        runs: float,
        panel: Named,
        viewed: tuple[int, ...],
    ) -> SliceRead:
        """Find where a slice of an input comes from, and whether it is copied."""
        each, size = self.stage_ir.inputs[item.slot], self.nest_builder.size
        layout, alone = each.layout, False
        whole = held = tuple([size[x] for x in knobs])
        if layout.home == "sparse":
            return SliceRead(item, each, sides, runs, Lying((), True), whole)
        axes = dict(zip(item.places, each.axes, strict=True))
        if layout.home == "stored":
            # If an op's own loop cuts it, each slice is read alone, with no panel.
            inner = (x for x in knobs if x not in self.nest_builder.box)
            alone = any(panel.get(x, size[x]) < size[x] for x in inner)
            in_panel = tuple([panel.get(x, size[x]) for x in knobs])
            whole = held = sides if alone else in_panel
        elif item.slot in self._blocked:
            held = tuple([layout.chunks[axes[n]] for n in range(item.rank)])
        elif layout.cropped:
            held = tuple([x + (axes[n] in layout.cropped) for n, x in enumerate(held)])
        gathered = item.slot in self._blocked and item.slot not in viewed
        converted = gathered or not layout.dtype.isnative
        origin, block = lying(item.order, sides, held), held if gathered else ()
        return SliceRead(
            item, each, sides, runs, origin, whole, block, converted, converted or alone
        )


def _as_operand(read: SliceRead) -> Lying:
    """Return how a slice of an input lies in memory when a kernel gets it."""
    item, layout = read.item, read.source.layout
    diagonal = len(item.places) > item.rank
    if read.streamed or (read.converted and not diagonal):
        return lying(item.order, read.sides, read.sides)
    if layout.home != "sparse" and (layout.strided or diagonal):
        return Lying(tuple((x,) for run in read.origin.runs for x in run), False)
    return read.origin


def keeps_copy(nest: LoopNest, item: LoopOp, operand: int) -> bool:
    """Whether an operand stays the same for several calls of a step."""
    theirs = nest.items[item.operands[operand]]
    return theirs.depends != item.depends.union(item.loops)


def repeats(
    loops: Term, counts: Mapping[Label, float], labels: frozenset[Label] | set[Label]
) -> float:
    """Return how often nested loops change a value that depends on only ``labels``."""
    total = changes = 1.0
    for label in loops:
        if counts[label] > 1:
            total *= counts[label]
            if label in labels:
                changes = total
    return changes
