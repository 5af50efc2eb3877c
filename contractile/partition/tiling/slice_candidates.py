"""Heuristic slices for a stage, from which the search starts."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from math import ceil, prod

from contractile.contraction import Label, Shape, Term
from contractile.partition.cost.slice_model import SliceModel
from contractile.partition.lowering.loop_nest import LoopNestBuilder, LoopOp

# An elementwise operation takes about as long as so many points of a product.
_FORMULA_POINTS = 16
# An op is heavy if it has this share of the work of the heaviest.
_HEAVY_SHARE = 0.05
# With fewer, a large product would go to the generated kernel, which AVX2 runs slower
# than BLAS.
_TERMS = 1024
# A slice of sliding windows is at least so many windows long.
_WINDOWS_PER_HALO = 6
# The entries of the sparse slices that are tried.
_SPARSE_SLICES = 2**23, 2**21, 2**19, 2**17
_SIDES = sorted(x << n for x in (1, 3) for n in range(24))

Lengths = dict[Label, int]


def candidate_slices(model: SliceModel) -> Iterator[list[Shape]]:
    """Yield slices that cut the stage's largest array to fit in the caches.

    Each list cuts it in one way, from large to small, and the likeliest ways come
    first. Slices are smaller where they are replayed without Python, and for the inputs
    that may be streamed from their files.
    """
    nest, streams = model.nest_builder, model.streaming.slots
    replayed = model.steps.replayable
    stage_ir, knobs = nest.stage_ir, nest.knobs
    arrays = [array_of(nest, x) for x, _ in nest.computed if x.accumulator is None]
    inner = bool(arrays)  # Whether there are intermediates, which should stay in cache.
    arrays = arrays or [array_of(nest, x) for x in nest.reference.items]
    arrays = list(dict.fromkeys(arrays))

    def size_of(array: tuple[Term, int]) -> int:
        return prod(nest.size[x] for x in array[0])

    term, width = max(arrays, key=size_of)
    flowing = [array_of(nest, x) for x in nest.reads if x.slot in streams]
    stream = max(flowing, key=size_of, default=((), 0))
    stream_bytes = size_of(stream) * stream[1]
    free = _in_all_heavy_ops(nest)
    most_read = max(prod(x.shape) for x in stage_ir.inputs)
    made = array_of(nest, nest.reference.items[-1])
    large, middle, small = (2**21, 2**19, 2**18) if replayed else (2**23, 2**21, 2**19)

    def nbytes(lengths: Lengths, of: Term = term, item: int = width) -> int:
        return prod(lengths.get(x, 1) for x in of) * item

    def capped(start: Lengths, labels: list[Label], limit: int) -> Lengths:
        """Shrink these labels alike, which keeps the sides of matrices long."""

        def within(side: int) -> Lengths:
            return start | {x: min(side, start[x]) for x in labels}

        def largest(side: int) -> int:
            lengths = within(side)
            return max([nbytes(lengths, *x) for x in arrays])

        return within(_SIDES[max(0, bisect_right(_SIDES, limit, key=largest) - 1)])

    def in_order(
        start: Lengths, limit: int, labels: Sequence[Label] = term, of: Term = term
    ) -> Lengths:
        """Shrink one label after another until the array is within the limit."""
        lengths = dict(start)
        for label in labels:
            if label in free and (now := nbytes(lengths, of)) > limit:
                lengths[label] = max(1, lengths[label] * limit // now)
        return lengths

    def shrunk(start: Lengths, gathered: bool) -> Iterator[list[Lengths]]:
        if stream_bytes > 4 * large and size_of(stream) >= size_of((term, width)):
            for limit in (small * width // stream[1], large * width // stream[1]):
                yield [in_order(start, limit, stream[0], stream[0])]
        # An array in memory that is the largest of all must keep its runs long.
        if inner and size_of(made) > max(most_read, size_of((term, width))):
            yield [in_order(start, 4 * large, made[0], made[0])]
        elif inner and most_read >= size_of((term, width)):
            yield [in_order(start, small)]
        if inner:
            square = capped(start, free, middle)
            by_size = in_order(start, large, sorted(term, key=nest.size.__getitem__))
            # Short sides are due to many labels, or else to long sums.
            if sum(start[x] > square[x] for x in free) > 2:
                yield from ([by_size], [square])
            elif min(square.values(), default=0) < 32:
                yield from ([square], [by_size])
            else:
                yield [square]
                yield [capped(start, free, 2 * large)] * replayed
        elif replayed and gathered:
            yield [_with_short_sums(start, stage_ir.summed)]
        if not (inner and nbytes(start) > 32 * large):
            yield [start]
        batch = () if inner else in_all_large_arrays(nest, term, large)
        if batch != term[: len(batch)]:
            yield [in_order(start, large, batch)]
        yield [in_order(start, limit) for limit in (large, small)]
        if inner:
            cut = [x for x in term if x in free and x in stage_ir.parallel]
            share = min(1, middle / nbytes(start)) ** (1 / max(1, len(cut)))
            yield [{x: ceil(n * share) if x in cut else n for x, n in start.items()}]
            yield [capped(start, [x for x in knobs if x not in nest.whole], large)]

    if sliding := sliding_slices(nest, (large, middle, small)):
        yield sliding
    if ways := _by_entries(nest):
        yield [tuple(lengths.values()) for lengths in ways]
    for gathered, start in enumerate(reversed(_starts(nest))):
        for way in shrunk(start, bool(gathered)):
            yield [tuple(lengths.values()) for lengths in way]


def shortest_for_slides(nest: LoopNestBuilder) -> Lengths:
    """Return lengths that keep sliding windows whole, and that repay their halo."""
    least = {}
    for item, op in nest.computed:
        for slide in op.slides:
            along, within = nest.knobs_of(item, (slide.along, slide.within))
            least[within] = width = op.sizes[slide.within]
            least[along] = _WINDOWS_PER_HALO * width // slide.step
    return least


def sliding_slices(nest: LoopNestBuilder, limits: Sequence[int]) -> list[Shape]:
    """Return slices of any sliding windows, whose results take about so many bytes."""
    sliding = [(item, op) for item, op in nest.computed if op.slides]
    if not sliding:
        return []
    (item, op), least, found = sliding[0], shortest_for_slides(nest), []
    term = [x for x in nest.outer if x in nest.knobs_of(item, tuple(range(op.rank)))]
    for limit in limits:
        lengths = {knob: nest.size[knob] for knob in nest.knobs}
        for knob in (x for x in term if x not in nest.whole):
            nbytes = prod(lengths[x] for x in term) * op.dtype.itemsize
            length = max(least.get(knob, 1), lengths[knob] * limit // nbytes)
            lengths[knob] = min(lengths[knob], length)
        found.append(tuple(lengths.values()))
    return found


def _by_entries(nest: LoopNestBuilder) -> list[Lengths]:
    """Return slices of whole lines of the sparse inputs, from long to short."""
    inputs = nest.stage_ir.inputs
    reads = [(x, inputs[x.slot]) for x in nest.reads if inputs[x.slot].layout.sparsity]
    ways = []
    for entries in _SPARSE_SLICES if reads else ():
        lengths = {knob: nest.size[knob] for knob in nest.knobs}
        for item, each in reads:
            knobs = nest.knobs_of(item, tuple(range(len(item.places))))
            for knob, axis in zip(knobs, each.axes, strict=True):
                if axis == each.layout.order[0]:
                    lines = entries * each.shape[axis] // (1 + each.sparsity.scanned)
                    lengths[knob] = max(1, min(lengths[knob], lines))
        ways.append(lengths)
    return ways


def array_of(nest: LoopNestBuilder, item: LoopOp) -> tuple[Term, int]:
    """Return the loops of an op's value, slowest first, and the bytes of an element."""
    knob = nest.reference.knob
    knobs = tuple(knob[item.labels[axis]] for axis in item.order)
    return knobs, nest.stage_ir.dtype(item.slot).itemsize


def _starts(nest: LoopNestBuilder) -> list[Lengths]:
    """Return the whole, and slices that are views of the inputs' blocks."""
    whole = {knob: nest.size[knob] for knob in nest.knobs}
    viewed = block_lengths(nest)
    return [whole] if viewed == whole else [whole, viewed]


def _with_short_sums(whole: Lengths, summed: Sequence[Label]) -> Lengths:
    """Shorten the sums. Products add in place, so fewer blocks are gathered at once."""
    lengths, room = dict(whole), _TERMS
    for label in reversed(summed):
        lengths[label] = max(1, min(lengths[label], room))
        room //= lengths[label]
    return lengths


def block_lengths(nest: LoopNestBuilder) -> Lengths:
    """Return the longest lengths that fit in one block of each input."""
    viewed = {knob: nest.size[knob] for knob in nest.knobs}
    for item in nest.reads:
        each = nest.stage_ir.inputs[item.slot]
        if each.layout.home in ("blocks", "tasks"):
            knobs = nest.knobs_of(item, tuple(range(len(item.places))))
            for knob, axis in zip(knobs, each.axes, strict=True):
                if knob in viewed:
                    viewed[knob] = min(viewed[knob], each.layout.chunks[axis])
    return viewed


def in_all_large_arrays(nest: LoopNestBuilder, term: Term, least: int) -> Term:
    """Return the labels of ``term`` that every array of over ``least`` bytes has.
    Cutting any other would go through one of those arrays again."""
    for item in nest.reference.items:
        theirs, width = array_of(nest, item)
        if prod(nest.size[x] for x in theirs) * width > least:
            term = tuple(x for x in term if x in theirs)
    return term


def _in_all_heavy_ops(nest: LoopNestBuilder) -> list[Label]:
    """Return the labels that every heavy op has. Cutting another would repeat one."""
    weights = [
        op.points
        * (1 if op.formula is None and op.function is None else _FORMULA_POINTS)
        for _, op in nest.computed
    ]
    free = set(nest.outer) - nest.whole
    for (item, _), weight in zip(nest.computed, weights, strict=True):
        if weight >= _HEAVY_SHARE * max(weights):
            free &= set(item.labels)
    return [label for label in nest.outer if label in free]
