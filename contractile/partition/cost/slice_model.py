"""The time and buffers of running a stage's steps over a panel, slice by slice."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import ceil, prod
from typing import NamedTuple

from contractile.contraction import Label, Term
from contractile.kernels import Estimate, processor
from contractile.kernels.slice_layouts import Lying, lying, scatter, volume
from contractile.partition.cost import rates
from contractile.partition.cost.step_model import StepModel
from contractile.partition.lowering.buffer_assignment import Buffering
from contractile.partition.lowering.loop_nest import LoopNest, LoopNestBuilder, LoopOp
from contractile.partition.lowering.stage_ir import StageIR
from contractile.partition.lowering.streaming import Streaming
from contractile.partition.request import Machine
from contractile.recipe import even_length, with_padding

_BYTES_PER_ENTRY = 72
# How many times as long Python takes over a call that it may record.
_RECORDING = 2
# What comes from memory with an element that has gaps around it, as a multiple.
_GAPS = 3

Named = Mapping[Label, int]
"""A length for each knob."""


class Sliced(NamedTuple):
    seconds: float
    memory: int
    unrolled: LoopNest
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
    least_panels: int
    """The bytes of the stored inputs' slices that tiles and panels cannot shorten."""


class SliceModel:
    def __init__(self, stage_ir: StageIR, machine: Machine) -> None:
        self.stage_ir, self.unrolling = stage_ir, LoopNestBuilder(stage_ir)
        self.team = machine.team
        self.steps = StepModel(stage_ir, machine)
        self._blocked: dict[int, list[tuple[Label, int, tuple[int, ...]]]] = {}
        """For each input in blocks: the knob, longest block and edges of its axes."""
        for item in self.unrolling.reads:
            each = stage_ir.inputs[item.slot]
            if each.layout.home in ("blocks", "tasks"):
                knobs = self.unrolling.knobs_of(item, tuple(range(len(item.places))))
                self._blocked.setdefault(item.slot, []).extend(
                    (knob, each.layout.chunks[axis], each.layout.edges[axis])
                    for knob, axis in zip(knobs, each.axes, strict=True)
                )
        self.streaming = Streaming(
            self.unrolling, self.steps.replayable and self.team == 1
        )
        self._edges: dict[tuple[int, ...], dict[Label, tuple[int, ...]]] = {}
        self._pieces: dict[object, tuple[int, int]] = {}
        self._bufferings: dict[object, Buffering] = {}
        self.known: dict[object, Sliced] = {}
        """The estimates that its users have kept."""

    def estimate(self, tile: Named, panel: Named, wanted: Named) -> Sliced:
        stage_ir, size = self.stage_ir, self.unrolling.size
        part = panel
        if self.team > 1:
            share = {x: -(-panel[x] // n) for x, n in self.team_parts(panel).items()}
            part = {**panel, **share}
            wanted = {x: min(n, share.get(x, n)) for x, n in wanted.items()}
        viewed = tuple(
            slot
            for slot, axes in self._blocked.items()
            if all(wanted[knob] <= chunk for knob, chunk, _ in axes)
        )
        cut = frozenset(x for x, length in wanted.items() if length < size[x])
        unrolled = self.unrolling.of(cut)
        lengths, counts = self._divide(part, wanted, viewed)
        times = self._times(unrolled, counts)
        direct = stage_ir.is_direct and all(tile[x] == size[x] for x in stage_ir.summed)
        held = size if direct else {**size, **{x: tile[x] for x in stage_ir.kept}}
        seconds, own, shared = 0.0, 0, [0, 0, 0, 0]
        arrays: list[Lying] = []
        steps: dict[int, Estimate] = {}
        copied: list[int] = []
        streamed = self.streaming.reads(unrolled, lengths, cut)
        arrays_handled, taped = 0.0, self.steps.replayable
        least_panels, box = 0, self.unrolling.box
        for index, item in enumerate(unrolled.items):
            knobs = [unrolled.knob[label] for label in item.labels]
            sides = tuple([lengths[x] for x in knobs])
            if item.slot < len(stage_ir.inputs):
                if index in streamed:
                    array, cost, copies = lying(item.order, sides, sides), 0.0, True
                else:
                    array, cost, copies = self._read(item, knobs, sides, panel, viewed)
                if (each := stage_ir.inputs[item.slot]).layout.home == "sparse":
                    spans = [sides[n] for n in item.places]
                    own += each.most_entries(spans) * _BYTES_PER_ENTRY
                elif each.layout.home == "stored" and not box.issuperset(knobs):
                    least_panels += prod(sides) * each.layout.dtype.itemsize
                arrays.append(array)
                copied += [index] * copies
                seconds += times[index] * cost
                arrays_handled += times[index]
                continue
            room = (
                sides if item.accumulator is None else tuple([held[x] for x in knobs])
            )
            arrays.append(lying(item.order, sides, room))
            given = [arrays[n] for n in item.operands]
            steps[index] = step = self.steps.estimate(item, given, arrays[-1], sides)
            turns = prod([counts[unrolled.knob[x]] for x in item.loops])
            nbytes = prod(sides[: item.rank]) * stage_ir.dtype(item.slot).itemsize
            cost, result = step.seconds, step.result_bytes
            if item.accumulator is None:
                cost += 2 * nbytes * processor.reach(nbytes)
                adds = bool(item.loops)
            else:
                width = nbytes // prod(sides[: item.rank])
                far = processor.reach(prod(room[: item.rank]) * width)
                cost += nbytes * far * scatter(arrays[-1], sides, width)
                adds = self._adds(item, knobs, tile, lengths, counts)
            in_place = step.kernel.adds_in_place or (
                step.kernel.adds_like_blas
                and len(set(item.operands)) == 2
                and not self._widens(item, turns)
            )
            arrays_handled += 3 * times[index] * turns
            taped &= step.kernel.replayable and item.twin is None
            if adds and not result and not in_place:
                cost += nbytes * (processor.COPY_BYTE + 2 * processor.reach(nbytes))
                result = with_padding(nbytes)
            seconds += times[index] * turns * cost
            for n in item.operands if step.kernel.rereads_operands else ():
                # One that has not changed may have left the cache all the same.
                theirs = unrolled.items[n]
                along = (
                    lengths[unrolled.knob[x]] for x in theirs.labels[: theirs.rank]
                )
                read = prod(along) * stage_ir.dtype(theirs.slot).itemsize
                seconds += (
                    (times[index] * turns - times[n]) * read * processor.reach(read)
                )
            shared[2:] = max(shared[2], result), max(shared[3], step.scratch)
            own += self.steps.state_bytes(item, sides, turns)
            for n, copying in enumerate(step.copies):
                if keeps_copy(unrolled, item, n):
                    seconds += times[item.operands[n]] * copying
                    own += step.copy_bytes[n]
                else:
                    seconds += times[index] * turns * copying
                    shared[n] = max(shared[n], step.copy_bytes[n])
        untaped: float = (
            _RECORDING if any(x.kernel.replayable for x in steps.values()) else 1
        )
        if taped and copied == streamed:
            untaped *= self._untaped(counts, part, viewed)
        seconds += arrays_handled * (untaped * rates.PYTHON + rates.REPLAYED)
        key = cut, tuple(copied)
        if key not in self._bufferings:
            self._bufferings[key] = Buffering(stage_ir, unrolled, set(copied))
        buffering = self._bufferings[key]
        own += sum(
            prod([lengths[x] for x in knobs]) * n for knobs, n in buffering.rooms
        )
        halved = bool(stage_ir.mirror) and all(counts[x] == 1 for x in stage_ir.swap)
        edges = self._edges_of(viewed)
        memory = own + sum(shared) + self.steps.workspace_bytes
        return Sliced(
            seconds,
            memory,
            unrolled,
            buffering,
            steps,
            edges,
            lengths,
            times,
            counts,
            halved,
            streamed,
            least_panels,
        )

    def team_parts(self, panel: Named) -> dict[Label, int]:
        """Into how many parts a task's threads divide each side of a panel."""
        parts = {x: 1 for x in self.stage_ir.kept if x not in self.unrolling.whole}
        for factor in _prime_factors(self.team) if parts else ():
            parts[max(parts, key=lambda x: panel[x] / parts[x])] *= factor
        return parts

    def _untaped(
        self, counts: Mapping[Label, float], panel: Named, viewed: tuple[int, ...]
    ) -> float:
        """The share of the turns that Python takes: the first, and up to two between
        two edges."""
        share, size = 1.0, self.unrolling.size
        for x, count in counts.items():
            if count > 3:
                span = panel[x] if x in self.unrolling.box else size[x]
                runs = 1 + len(self._edges_of(viewed)[x]) * span / size[x]
                share *= min(1, (1 + 2 * runs) / count)
        return share

    def _widens(self, item: LoopOp, turns: float) -> bool:
        """Whether a step's total has another dtype than its values."""
        if item.accumulator is None:
            return bool(self.steps.parts(item, turns))
        return self.stage_ir.accumulators[item.accumulator].parts[:1] != (
            (self.stage_ir.dtype(item.slot), ()),
        )

    def _adds(
        self,
        item: LoopOp,
        knobs: Sequence[Label],
        tile: Named,
        lengths: Named,
        counts: Mapping[Label, float],
    ) -> bool:
        """Whether an accumulator's step must add to its total, not just write it."""
        return (
            self._widens(item, 1)
            or len(self.stage_ir.accumulators) > 1
            or any(lengths[x] < tile[x] or counts[x] > 1 for x in knobs[item.rank :])
        )

    def _times(self, unrolled: LoopNest, counts: Mapping[Label, float]) -> list[float]:
        items, outer = unrolled.items, self.unrolling.outer
        times = [0.0] * len(items)
        known: dict[frozenset[Label], float] = {}
        for index in reversed(range(len(items))):
            item = items[index]
            if item.owner is not None:
                loops = items[item.owner].loops
                turns = {x: counts[unrolled.knob[x]] for x in loops}
                times[index] = times[item.owner] * repeats(loops, turns, item.depends)
                continue
            if item.depends not in known:
                known[item.depends] = repeats(outer, counts, item.depends)
            times[index] = known[item.depends]
        return times

    def _edges_of(self, viewed: tuple[int, ...]) -> dict[Label, tuple[int, ...]]:
        if viewed not in self._edges:
            found: dict[Label, set[int]] = {x: set() for x in self.unrolling.size}
            for slot in viewed:
                for knob, _, edges in self._blocked[slot]:
                    found[knob].update(edges)
            self._edges[viewed] = {x: tuple(sorted(n - {0})) for x, n in found.items()}
        return self._edges[viewed]

    def _divide(
        self, panel: Named, wanted: Named, viewed: tuple[int, ...]
    ) -> tuple[dict[Label, int], dict[Label, float]]:
        """The longest slice along each knob, and how many a panel or a loop has."""
        lengths = dict(self.unrolling.size)
        counts: dict[Label, float] = {}
        for label, length in wanted.items():
            size = lengths[label]
            span = panel[label] if label in self.unrolling.box else size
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

    def is_in_panel(self, knobs: Sequence[Label], panel: Named) -> bool:
        """Whether a stored input's slices lie in panels, or are each read alone."""
        box, size = self.unrolling.box, self.unrolling.size
        return all(x in box or panel.get(x, size[x]) == size[x] for x in knobs)

    def _read(
        self,
        item: LoopOp,
        knobs: Sequence[Label],
        sides: tuple[int, ...],
        panel: Named,
        viewed: tuple[int, ...],
    ) -> tuple[Lying, float, bool]:
        """How a slice of an input lies, the time to get it, and if it is copied."""
        each, size = self.stage_ir.inputs[item.slot], self.unrolling.size
        layout, count = each.layout, prod(sides)
        whole = held = tuple([size[x] for x in knobs])
        if layout.home == "sparse":
            mean = layout.entries * count / prod(whole)
            return Lying((), True), 1e-3 + mean * 4e-8 + layout.entries * 2e-9, False
        width, alone = layout.dtype.itemsize, False
        if layout.home == "stored":
            alone = not self.is_in_panel(knobs, panel)
            whole = held = (
                sides if alone else tuple([panel.get(x, size[x]) for x in knobs])
            )
        elif item.slot in self._blocked:
            chunks = dict(zip(item.places, each.axes, strict=True))
            held = tuple([layout.chunks[chunks[n]] for n in range(item.rank)])
        elif layout.cropped:
            gaps = dict(zip(item.places, each.axes, strict=True))
            held = tuple([x + (gaps[n] in layout.cropped) for n, x in enumerate(held)])
        array, diagonal = lying(item.order, sides, held), len(item.places) > item.rank
        far = processor.reach(prod(whole) * width)
        seconds = count * width * far * scatter(array, sides, width)
        if layout.strided or diagonal:
            array = Lying(tuple((x,) for run in array.runs for x in run), False)
            seconds *= _GAPS
        gathered = item.slot in self._blocked and item.slot not in viewed
        if gathered:
            blocks = prod(-(-n // x) for n, x in zip(sides, held, strict=True))
            fastest = item.order[-1]
            seconds += blocks * rates.PYTHON / 2
            seconds += count * rates.GATHERED_RUN / min(sides[fastest], held[fastest])
        if gathered or not layout.dtype.isnative:
            nbytes = volume(item.places, sides) * width
            seconds += nbytes * (processor.COPY_BYTE + processor.reach(nbytes))
            array = array if diagonal else lying(item.order, sides, sides)
            return array, seconds, True
        return array, seconds, alone


def _prime_factors(number: int) -> list[int]:
    """The largest first."""
    if number == 1:
        return []
    least = next(n for n in range(2, number + 1) if number % n == 0)
    return [*_prime_factors(number // least), least]


def keeps_copy(unrolled: LoopNest, item: LoopOp, operand: int) -> bool:
    """Whether an operand stays the same for several calls of a step."""
    theirs = unrolled.items[item.operands[operand]]
    return theirs.depends != item.depends.union(item.loops)


def repeats(
    loops: Term, counts: Mapping[Label, float], labels: frozenset[Label] | set[Label]
) -> float:
    """How often nested loops change a value that depends on ``labels`` alone."""
    total = changes = 1.0
    for label in loops:
        if counts[label] > 1:
            total *= counts[label]
            if label in labels:
                changes = total
    return changes
