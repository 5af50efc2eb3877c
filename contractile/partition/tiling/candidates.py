"""Obvious slices, tiles and panels for a stage, from which the search starts."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import product
from math import ceil, prod

from contractile.contraction import Label, Shape, Term
from contractile.partition.lowering.loop_nest import LoopNestBuilder, LoopOp

# An elementwise operation takes about as long as so many points of a product.
_FORMULA_POINTS = 16
_HEAVY_SHARE, _UNEVEN = 0.05, 0.1
# Each task that shares a sum has all of its totals.
_FEW_TOTALS_BYTES, _DWARFING = 2**24, 16
# With fewer, a large product would go to the generated kernel, which AVX2 runs slower
# than BLAS.
_TERMS = 1024
_STREAMED_PANEL_BYTES = 2**28
_SIDES = sorted(x << n for x in (1, 3) for n in range(24))

Lengths = dict[Label, int]


def candidate_slices(
    unrolling: LoopNestBuilder, taped: bool, streams: Collection[int]
) -> Iterator[list[Shape]]:
    """The largest array that the steps make, cut to a few sizes in a few ways.

    The likeliest ways come first, each with its sizes from large to small. They are
    smaller where Python need not handle each, and for the inputs that may be streams.
    """
    stage_ir, knobs = unrolling.stage_ir, unrolling.knobs
    arrays = [
        _array(unrolling, x) for x, _ in unrolling.computed if x.accumulator is None
    ]
    inner = bool(arrays)
    arrays = arrays or [_array(unrolling, x) for x in unrolling.reference.items]
    arrays = list(dict.fromkeys(arrays))

    def size_of(array: tuple[Term, int]) -> int:
        return prod(unrolling.size[x] for x in array[0])

    term, width = max(arrays, key=size_of)
    flowing = [_array(unrolling, x) for x in unrolling.reads if x.slot in streams]
    stream = max(flowing, key=size_of, default=((), 0))
    stream_bytes = size_of(stream) * stream[1]
    free = _in_all_heavy_steps(unrolling)
    most_read = max(prod(x.shape) for x in stage_ir.inputs)
    made = _array(unrolling, unrolling.reference.items[-1])
    large, middle, small = (2**21, 2**19, 2**18) if taped else (2**23, 2**21, 2**19)

    def nbytes(lengths: Lengths, of: Term = term, item: int = width) -> int:
        return prod(lengths.get(x, 1) for x in of) * item

    def capped(start: Lengths, labels: list[Label], limit: int) -> Lengths:
        """Shrinking all labels alike keeps the sides of matrices long."""

        def within(side: int) -> Lengths:
            return start | {x: min(side, start[x]) for x in labels}

        def largest(side: int) -> int:
            lengths = within(side)
            return max([nbytes(lengths, *x) for x in arrays])

        return within(_SIDES[max(0, bisect_right(_SIDES, limit, key=largest) - 1)])

    def in_order(
        start: Lengths, limit: int, labels: Sequence[Label] = term, of: Term = term
    ) -> Lengths:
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
            by_size = in_order(
                start, large, sorted(term, key=unrolling.size.__getitem__)
            )
            # Short sides are due to many labels, or else to long sums.
            if sum(start[x] > square[x] for x in free) > 2:
                yield from ([by_size], [square])
            elif min(square.values(), default=0) < 32:
                yield from ([square], [by_size])
            else:
                yield [square]
                yield [capped(start, free, 2 * large)] * taped
        elif taped and gathered:
            yield [_with_short_sums(start, stage_ir.summed)]
        if not (inner and nbytes(start) > 32 * large):
            yield [start]
        batch = () if inner else _in_all_large_arrays(unrolling, term, large)
        if batch != term[: len(batch)]:
            yield [in_order(start, large, batch)]
        yield [in_order(start, limit) for limit in (large, small)]
        if inner:
            cut = [x for x in term if x in free and x in stage_ir.kept]
            share = min(1, middle / nbytes(start)) ** (1 / max(1, len(cut)))
            yield [{x: ceil(n * share) if x in cut else n for x, n in start.items()}]
            yield [capped(start, [x for x in knobs if x not in unrolling.whole], large)]

    for gathered, start in enumerate(reversed(_starts(unrolling))):
        for way in shrunk(start, bool(gathered)):
            yield [tuple(lengths.values()) for lengths in way]


def candidate_tiles(
    unrolling: LoopNestBuilder,
    slices: Shape,
    tasks: Sequence[int],
    rooms: Sequence[int],
    streamed: Collection[int],
) -> Iterator[tuple[Shape, list[Shape]]]:
    """Tiles for each number of tasks, along kept labels or else summed ones, with
    panels of about so many bytes of each input that is not ``streamed``."""
    stage_ir, size = unrolling.stage_ir, unrolling.size
    least = dict(zip(unrolling.knobs, slices, strict=True))
    free = [x for x in unrolling.outer if x not in unrolling.whole]
    stored = (
        x for x in unrolling.reads if stage_ir.inputs[x.slot].layout.home == "stored"
    )
    read = [(_array(unrolling, x), x.slot in streamed) for x in stored]
    arrays = [array for array, _ in read]

    def unfitness(label: Label) -> tuple[bool, float]:
        """A length of 3 would leave one of two threads idle half the time. Of the
        labels that have slices enough, the outermost comes first."""
        idle = -size[label] % tasks[-1] / size[label]
        return idle > _UNEVEN, max(least[label] / size[label], 0.5 / tasks[-1])

    ranked = sorted(free, key=unfitness)
    choices = [
        tuple(x for x in ranked if x in y) for y in (stage_ir.kept, stage_ir.summed)
    ]

    def harm(term: Term, label: Label) -> tuple[int, ...]:
        """Of tiling it: reading again, short runs, and more passes over the totals."""
        lacking = sum(label not in other for other, _ in arrays)
        return lacking, label == term[-1], label not in stage_ir.kept

    def panel_of(tile: Lengths, room: int) -> Shape:
        panel = dict(tile)
        for (term, item), flows in read:
            limit = _STREAMED_PANEL_BYTES // len(streamed) if flows else room
            for label in sorted(
                filter(free.__contains__, term), key=partial(harm, term)
            ):
                parts = -(-prod(map(panel.__getitem__, term)) * item // limit)
                most = max(1, panel[label] // parts)
                panel[label] = -(-tile[label] // -(-tile[label] // most))
        return tuple(panel.values())

    totals = sum(prod(stage_ir.shape(x)) * x.dtype.itemsize for x in stage_ir.results)
    choices = choices[: 1 + (totals <= _FEW_TOTALS_BYTES)]
    # Tiling a kept label may have each task read an input that dwarfs all totals.
    dwarfing = _DWARFING * totals * tasks[-1]
    if not _in_all_large_arrays(unrolling, choices[0], dwarfing):
        choices.reverse()
    for wanted, labels in product(tasks, filter(None, choices)):
        tile = {x: size[x] for x in least}
        for label in labels:
            parts = min(wanted, tile[label])
            tile[label], wanted = -(-tile[label] // parts), -(-wanted // parts)
        panels = dict.fromkeys(panel_of(tile, room) for room in rooms)
        yield tuple(tile.values()), list(panels)


def even_tiles(
    sizes: Shape, cells: Sequence[int], knobs: Sequence[int], most: int
) -> Shape:
    """At most so many tiles, cut along these knobs into sides that are about equal."""
    tile, counts = list(sizes), dict.fromkeys(knobs, 1)
    while growing := [
        n
        for n in knobs
        if tile[n] > cells[n]
        and prod(counts.values()) // counts[n] * (counts[n] + 1) <= most
    ]:
        n = max(growing, key=tile.__getitem__)
        counts[n] += 1
        tile[n] = min(sizes[n], -(-sizes[n] // (counts[n] * cells[n])) * cells[n])
    return tuple(tile)


def _array(unrolling: LoopNestBuilder, item: LoopOp) -> tuple[Term, int]:
    """The knobs of an item's value, slowest first, and the bytes of an element."""
    knob = unrolling.reference.knob
    knobs = tuple(knob[item.labels[axis]] for axis in item.order)
    return knobs, unrolling.stage_ir.dtype(item.slot).itemsize


def _starts(unrolling: LoopNestBuilder) -> list[Lengths]:
    """The whole, and slices that are views of the inputs' blocks."""
    whole = {knob: unrolling.size[knob] for knob in unrolling.knobs}
    viewed = within_blocks(unrolling)
    return [whole] if viewed == whole else [whole, viewed]


def _with_short_sums(whole: Lengths, summed: Sequence[Label]) -> Lengths:
    """Products add in place, so blocks need be gathered only for a part of the sum."""
    lengths, room = dict(whole), _TERMS
    for label in reversed(summed):
        lengths[label] = max(1, min(lengths[label], room))
        room //= lengths[label]
    return lengths


def within_blocks(unrolling: LoopNestBuilder) -> Lengths:
    """The longest lengths that fit in one block of each input."""
    viewed = {knob: unrolling.size[knob] for knob in unrolling.knobs}
    for item in unrolling.reads:
        each = unrolling.stage_ir.inputs[item.slot]
        if each.layout.home in ("blocks", "tasks"):
            knobs = unrolling.knobs_of(item, tuple(range(len(item.places))))
            for knob, axis in zip(knobs, each.axes, strict=True):
                if knob in viewed:
                    viewed[knob] = min(viewed[knob], each.layout.chunks[axis])
    return viewed


def _in_all_large_arrays(unrolling: LoopNestBuilder, term: Term, least: int) -> Term:
    """Tiling a label that one of them lacks would go through that one again."""
    for item in unrolling.reference.items:
        theirs, width = _array(unrolling, item)
        if prod(unrolling.size[x] for x in theirs) * width > least:
            term = tuple(x for x in term if x in theirs)
    return term


def _in_all_heavy_steps(unrolling: LoopNestBuilder) -> list[Label]:
    """Tiling a label that some step lacks would repeat that step."""
    weights = [
        op.points * (1 if op.formula is None else _FORMULA_POINTS)
        for _, op in unrolling.computed
    ]
    free = set(unrolling.outer) - unrolling.whole
    for (item, _), weight in zip(unrolling.computed, weights, strict=True):
        if weight >= _HEAVY_SHARE * max(weights):
            free &= set(item.labels)
    return [label for label in unrolling.outer if label in free]
