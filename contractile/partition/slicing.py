"""The time and memory of running a stage's steps over a panel, slice by slice."""

from __future__ import annotations

from itertools import pairwise
from math import ceil, prod
from typing import NamedTuple

from contractile.contraction import Label, Term
from contractile.partition import rates
from contractile.partition.lowering import Lengths, Lowered, Lying, lower, lying, volume
from contractile.partition.order import bare
from contractile.partition.work import Input, Link, Work
from contractile.recipe import Cut, Recipe, Step, with_padding

_BYTES_PER_ENTRY = 72


class Sliced(NamedTuple):
    seconds: float
    memory: int
    steps: tuple[Lowered, ...]
    viewed: tuple[int, ...]
    """The inputs whose slices are views of their blocks, and need no gathering."""
    lengths: Lengths
    halved: bool
    """Whether BLAS sees a matrix times its transpose, on tiles of the diagonal."""


class SliceModel:
    def __init__(self, work: Work, compiled: bool) -> None:
        self._work, self._compiled = work, compiled
        self._chunks = {
            slot: dict(zip(each.term, each.layout.chunks, strict=True))
            for slot, each in enumerate(work.inputs)
            if each.layout.home in ("blocks", "tasks")
        }
        made_from = [set(order) for order in work.orders[: len(work.inputs)]]
        for link in work.links:
            made_from.append(set().union(*(made_from[slot] for slot in link.slots)))
        self._made_from = made_from
        self._link_labels = [
            tuple({x: 0 for slot in link.slots for x in work.orders[slot]})
            for link in work.links
        ]
        self._lowered: dict[object, Lowered] = {}
        self._pieces: dict[object, tuple[int, int]] = {}

    def estimate(self, tile: Lengths, panel: Lengths, wanted: Lengths) -> Sliced:
        work = self._work
        if not work.links:
            return Sliced(rates.PYTHON, 0, (), (), wanted, False)
        viewed = tuple(
            slot
            for slot, chunk in self._chunks.items()
            if all(wanted[label] <= chunk[label] for label in work.orders[slot])
        )
        lengths, counts = self._divide(panel, wanted, viewed)
        times = [repeats(work.labels, counts, labels) for labels in self._made_from]
        seconds, memory = 0.0, 0
        arrays: list[Lying] = []
        for slot in range(len(work.inputs)):
            array, cost, buffers = self._fetch(slot, panel, lengths, slot in viewed)
            arrays.append(array)
            seconds += times[slot] * cost
            memory += buffers

        item, steps = work.dtype.itemsize, []
        in_place = work.sink.kind == "memory" and work.dtype == work.result_dtype
        in_place = in_place and all(tile[x] == work.size[x] for x in work.summed)
        out_held = work.size if in_place else tile
        shared = 0
        for number, link in enumerate(work.links):
            last = number == len(work.links) - 1
            arrays.append(lying(link.result, lengths, out_held if last else lengths))
            step = self._lower(number, link, arrays, lengths)
            steps.append(step)
            nbytes = volume(link.result, lengths) * item
            cost = step.seconds + 3 * rates.PYTHON
            memory += sum(step.buffers[:-1])
            shared = max(shared, step.buffers[-1])
            if last:
                far = rates.reach(volume(link.result, out_held) * item)
                cost += nbytes * far * _scatter(arrays[-1], lengths, item)
                if not step.buffers[-2] and any(
                    lengths[x] < tile[x] or counts[x] > 1 for x in work.summed
                ):
                    cost += nbytes * (rates.COPY_BYTE + 2 * rates.reach(nbytes))
                    memory += with_padding(nbytes)
            else:
                cost += 2 * nbytes * rates.reach(nbytes)
                memory += nbytes
            seconds += times[len(arrays) - 1] * cost
            for slot, copying in zip(link.slots, step.copies, strict=False):
                seconds += times[slot] * copying
        halved = bool(work.mirror) and all(counts[x] == 1 for x in work.mirror)
        return Sliced(seconds, memory + shared, tuple(steps), viewed, lengths, halved)

    def recipe(self, sliced: Sliced) -> Recipe:
        work = self._work
        steps = tuple(
            Step(step.kernel, link.slots, link.result, step.matrices)
            for link, step in zip(work.links, sliced.steps, strict=True)
        )
        cuts = tuple(
            Cut(label, sliced.lengths[label], self._edges(label, sliced.viewed))
            for label in work.labels
        )
        return Recipe(
            terms=tuple(bare(each.term, work.size) for each in work.inputs),
            steps=steps,
            cuts=cuts,
            casts=tuple(each.cast for each in work.inputs),
            dtype=work.dtype,
            conjugate=frozenset(n for n, x in enumerate(work.inputs) if x.conjugate),
            twins=tuple(each.twin for each in work.inputs),
            component=work.component,
            compiled=self._compiled,
        )

    def _edges(self, label: Label, viewed: tuple[int, ...]) -> tuple[int, ...]:
        edges: set[int] = set()
        for slot in viewed:
            each = self._work.inputs[slot]
            for theirs, starts in zip(each.term, each.layout.edges, strict=True):
                if theirs == label:
                    edges.update(starts)
        return tuple(sorted(edges - {0}))

    def _divide(
        self, panel: Lengths, wanted: Lengths, viewed: tuple[int, ...]
    ) -> tuple[dict[Label, int], dict[Label, float]]:
        """The longest slice along each label, and how many a panel has."""
        lengths: dict[Label, int] = {}
        counts: dict[Label, float] = {}
        for label, length in wanted.items():
            span, size = panel[label], self._work.size[label]
            count: float = -(-span // length)
            longest = -(-span // int(count))
            if viewed:
                key = (label, viewed, length)
                if key not in self._pieces:
                    marks = (0, *self._edges(label, viewed), size)
                    gaps = [b - a for a, b in pairwise(marks) if b > a]
                    parts = [-(-gap // length) for gap in gaps]
                    most = max(-(-g // p) for g, p in zip(gaps, parts, strict=True))
                    self._pieces[key] = (sum(parts) if len(gaps) > 1 else 0, most)
                total, most = self._pieces[key]
                if total:
                    longest = min(most, span)
                    count = max(ceil(span / longest), total * span / size)
            lengths[label], counts[label] = longest, count
        return lengths, counts

    def _fetch(
        self, slot: int, panel: Lengths, lengths: Lengths, viewed: bool
    ) -> tuple[Lying, float, int]:
        """How a slice of an input lies, and the time and buffers to get it."""
        work = self._work
        each, order = work.inputs[slot], work.orders[slot]
        layout, count = each.layout, volume(order, lengths)
        if layout.home == "sparse":
            mean = layout.entries * count / volume(order, work.size)
            seconds = 1e-3 + mean * 4e-8 + layout.entries * 2e-9
            memory = _most_entries(each, lengths) * _BYTES_PER_ENTRY
            return Lying((), True), seconds, memory
        item = layout.dtype.itemsize
        whole = panel if layout.home == "stored" else work.size
        chunk = self._chunks.get(slot)
        held = whole if chunk is None else chunk
        array = lying(order, lengths, held)
        if layout.strided or len(set(each.term)) < len(each.term):
            array = Lying(tuple((x,) for run in array.runs for x in run), False)
        far = rates.reach(volume(order, whole) * item)
        seconds = rates.PYTHON + count * item * far * _scatter(array, lengths, item)
        buffers = []
        if chunk is not None and not viewed:
            blocks = prod(-(-lengths[x] // chunk[x]) for x in order)
            seconds += blocks * rates.PYTHON / 2
            seconds += (
                count * rates.SHORT_RUN / min(lengths[order[-1]], chunk[order[-1]])
            )
            buffers.append(volume(each.term, {**work.size, **lengths}) * item)
        if layout.dtype != each.cast:
            buffers.append(count * each.cast.itemsize)
        buffers += [count * work.dtype.itemsize] * (
            (each.cast != work.dtype) + each.conjugate
        )
        for nbytes in buffers:
            seconds += nbytes * (rates.COPY_BYTE + rates.reach(nbytes))
        if buffers and len(set(each.term)) == len(each.term):
            array = lying(order, lengths, lengths)
        return array, seconds, sum(buffers)

    def _lower(
        self, number: int, link: Link, arrays: list[Lying], lengths: Lengths
    ) -> Lowered:
        involved = (*(arrays[slot] for slot in link.slots), arrays[-1])
        key = (number, involved, *[lengths[x] for x in self._link_labels[number]])
        if key not in self._lowered:
            if link.kernel is None:
                step = lower(involved, lengths, self._work.dtype, self._compiled)
            else:
                step = self._special(link, involved, lengths)
            self._lowered[key] = step
        return self._lowered[key]

    def _special(
        self, link: Link, arrays: tuple[Lying, ...], lengths: Lengths
    ) -> Lowered:
        """Kernels that pass several times over temporaries as large as a slice."""
        assert link.kernel is not None
        work, item = self._work, self._work.dtype.itemsize
        points = volume(work.labels, lengths)
        largest = max(arrays, key=lambda x: volume(sum(x.runs, ()), lengths))
        run = volume(largest.runs[-1], lengths) if largest.runs else 1
        if link.kernel == "sparse":
            slot = next(
                n for n, x in enumerate(work.inputs) if x.layout.home == "sparse"
            )
            order = work.orders[slot]
            density = work.inputs[slot].layout.entries / volume(order, work.size)
            spare = sum(volume(x, lengths) for x in work.orders if x is not order)
            dense = [x for x in work.orders[:-1] if x is not order]
            if len(dense) != 1 or not set(dense[0]) <= {*order, *link.result}:
                most = _most_entries(work.inputs[slot], lengths)
                spare += most * points // volume(order, lengths) * (len(dense) + 1)
            entries = density * volume(order, lengths)
            seconds = 1e-4 + entries * 3e-9 + points * density * 5e-10
            seconds += spare * (
                rates.TRANSPOSE_ELEMENT + item * rates.reach(spare * item)
            )
            # SciPy's row pointers, and blocks that the allocator holds on to.
            spare = 2 * spare + 2 * volume(link.result, lengths)
        else:
            spare = points * (2 if link.kernel == "skipna" else 1)
            passes = 1 if self._compiled else 6
            seconds = passes * (rates.PYTHON + points * rates.SHORT_RUN / run)
            seconds += points * (passes - 1) * item * rates.reach(4 * points * item)
            seconds += points * passes * rates.LOOP_ELEMENT / 2
            seconds += points * item * rates.reach(points * item) / 50
        return Lowered(seconds, link.kernel, None, (0, spare * item))


def repeats(loops: Term, counts: dict[Label, float], labels: set[Label]) -> float:
    """How often nested loops change a value that depends on ``labels`` alone."""
    total = changes = 1.0
    for label in loops:
        if counts[label] > 1:
            total *= counts[label]
            if label in labels:
                changes = total
    return changes


def _most_entries(sparse: Input, lengths: Lengths) -> int:
    axes = zip(sparse.term, sparse.layout.crowding, strict=True)
    bounds = [n for x, spans in axes for span, n in spans if span >= lengths.get(x, 1)]
    return min([sparse.layout.entries, *bounds])


def _scatter(array: Lying, lengths: Lengths, item: int) -> float:
    """How much slower than a contiguous one such a slice is to bring into cache."""
    run = volume(array.runs[-1], lengths) if array.runs and array.unit else 1
    return 1 + rates.SCATTER / (run * item)
