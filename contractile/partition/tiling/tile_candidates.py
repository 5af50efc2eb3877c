"""Heuristic tiles and panels, from which the search starts or to which it may jump."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from math import ceil, lcm, prod

from contractile.contraction import Label, Shape, Term
from contractile.partition.cost.teams import team_parts
from contractile.partition.cost.tile_model import TileModel
from contractile.partition.lowering.loop_nest import LoopNestBuilder, LoopOp
from contractile.partition.tiling.objectives import MOST_PANEL_SECONDS
from contractile.partition.tiling.slice_candidates import (
    Lengths,
    array_of,
    block_lengths,
    in_all_large_arrays,
    shortest_for_slides,
    sliding_slices,
)
from contractile.partition.tiling.tile_shapes import Rules, Tiling

# From so many seconds, a stage is first offered two tasks for each thread.
_TWO_WAVES_SECONDS = 2.0
# A loop suits the threads if its length leaves no more than this share of them idle.
_UNEVEN = 0.1
# Each task that shares a sum holds all of its totals, so they must be few.
_FEW_TOTALS_BYTES, _DWARFING = 2**24, 16
_PANEL_BYTES, _STREAMED_PANEL_BYTES = 2**25, 2**28
# BLAS gains nothing from longer sides.
_LONG_SIDE = 2048
_SMALL_SLICE_BYTES = 2**19, 2**17
_MOST_PARTIALS = 12


def for_threads(
    model: TileModel, start: Tiling, seconds: float
) -> Iterator[tuple[Shape, list[Shape]]]:
    """Yield tiles that give each thread one or two tasks, each with a few panels.

    They cut the result's loops, or else the summed ones. ``start`` has the slices, and
    ``seconds`` is about the stage's time.
    """
    nest, stage_ir, slots = model.nest_builder, model.stage_ir, model.machine.slots
    size, slices = nest.size, model.named(start.slice)
    free = [x for x in nest.outer if x not in nest.whole]

    def unfitness(label: Label) -> tuple[bool, float]:
        """Rank a loop for cutting. A length of 3 would leave one of two threads idle
        half the time. Of the loops that have slices enough, the outermost is best."""
        idle = -size[label] % slots / size[label]
        return idle > _UNEVEN, max(slices[label] / size[label], 0.5 / slots)

    ranked = sorted(free, key=unfitness)
    choices = [tuple(x for x in ranked if x in stage_ir.parallel)]
    totals = sum(prod(stage_ir.shape(x)) * x.dtype.itemsize for x in stage_ir.results)
    if totals <= _FEW_TOTALS_BYTES:
        choices.append(tuple(x for x in ranked if x in stage_ir.summed))
    # Cutting the result may have each task read an input that dwarfs all totals.
    if not in_all_large_arrays(nest, choices[0], _DWARFING * totals * slots):
        choices.reverse()
    # On several hosts a task costs more, and ``refining`` weighs finer ones later.
    one_wave = seconds < _TWO_WAVES_SECONDS or model.machine.several_hosts
    counts = [slots] if one_wave else [2 * slots, slots]
    for wanted, labels in product(counts, filter(None, choices)):
        tile = {x: size[x] for x in slices}
        for label in labels:
            parts = min(wanted, tile[label])
            tile[label], wanted = -(-tile[label] // parts), -(-wanted // parts)
        yield tuple(tile.values()), _panels(model, start, tile, free)


def _panels(
    model: TileModel, start: Tiling, tile: Lengths, free: Sequence[Label]
) -> list[Shape]:
    """Return panels of a tile that hold a few megabytes of each stored input. An input
    that is streamed is not held, and may have far more."""
    nest, stage_ir, machine = model.nest_builder, model.stage_ir, model.machine
    stored = [x for x in nest.reads if stage_ir.inputs[x.slot].layout.home == "stored"]
    if not stored:
        return [tuple(tile.values())]
    sliced = model.sliced(start)
    streamed = {sliced.nest.items[n].slot for n in sliced.streamed}
    arrays = [array_of(nest, x) for x in stored]

    shortest = shortest_for_slides(nest)

    def harm(term: Term, room: int, label: Label) -> tuple[int, ...]:
        """Rank the cut of a loop by reading again, short runs, and more passes over
        the totals, in that order."""
        large = (x for x, size in arrays if prod(tile[y] for y in x) * size > room / 16)
        lacking = sum(label not in other for other in large)
        return lacking, label == term[-1], label not in stage_ir.parallel

    def panel_of(room: int) -> Shape:
        panel = dict(tile)
        for read, (term, itemsize) in zip(stored, arrays, strict=True):
            flows = read.slot in streamed
            limit = _STREAMED_PANEL_BYTES // len(streamed) if flows else room
            labels = sorted(
                (x for x in term if x in free), key=partial(harm, term, room)
            )
            for label in labels:
                parts = -(-_values_held(nest, read, panel) * itemsize // limit)
                most = max(shortest.get(label, 1), panel[label] // parts)
                panel[label] = -(-tile[label] // -(-tile[label] // most))
        return tuple(panel.values())

    largest = max(1, machine.memory // (4 * machine.threads))
    rooms = [-(-min(largest, _PANEL_BYTES) // n) for n in (1, 2, 4)]
    # Each panel computes anew what does not depend on the loops that it cuts.
    if len(stage_ir.ops) > 1:
        rooms.append(largest)
    return list(dict.fromkeys(map(panel_of, rooms)))


def _values_held(nest: LoopNestBuilder, read: LoopOp, panel: Lengths) -> int:
    """Return how many values of an input a panel of these lengths holds."""
    each = nest.stage_ir.inputs[read.slot]
    if each.layout.halo is None:
        return prod(panel[x] for x in array_of(nest, read)[0])
    knobs = nest.knobs_of(read, tuple(range(len(read.places))))
    sides = dict(zip(each.axes, map(panel.__getitem__, knobs), strict=True))
    return each.layout.values_held([sides.get(n, 1) for n in range(len(each.shape))])


def least_panels(model: TileModel, tile: Shape, slices: Shape) -> list[Shape]:
    """Return the least panels that give each thread of a task one slice, and those that
    also span the tile's result, and so read nothing twice.

    Along a loop that one op runs by itself, they are whole or a slice.
    """
    nest, kept = model.nest_builder, model.stage_ir.parallel
    spans, lengths = model.named(tile), model.named(slices)
    parts = team_parts(nest, model.machine.team, spans, lengths)
    least = {x: n * parts.get(x, 1) for x, n in lengths.items()}
    whole = {x: nest.size[x] for x in lengths if x not in nest.outer}
    spanning = {x: spans[x] for x in kept if x in spans}
    panels = (least | x | y for x in ({}, spanning) for y in (whole, {}))
    return list(dict.fromkeys(tuple(x.values()) for x in panels))


def for_halos(model: TileModel, rules: Rules) -> Iterator[Tiling]:
    """Yield the smallest tilings that read sliding windows about once.

    A descent from larger ones would cut across the rows, which shrinks the slices too.
    """
    nest = model.nest_builder
    shortest = shortest_for_slides(nest)
    for slices in sliding_slices(nest, _SMALL_SLICE_BYTES):
        pairs = zip(nest.knobs, slices, rules.sizes, strict=True)
        panel = tuple(n if x in shortest else size for x, n, size in pairs)
        for tile in (panel, rules.sizes):
            yield rules.valid(Tiling(tile, panel, slices))


def within_blocks(model: TileModel, rules: Rules, like: Tiling) -> Tiling:
    """Return the tiling whose tiles each lie in one block of every input.

    A descent would not find it, since fetching ceases only with the last of several
    cuts, and the others gain nothing.
    """
    tile = tuple(block_lengths(model.nest_builder).values())
    return rules.valid(like._replace(tile=tile))


def squares(model: TileModel, rules: Rules, start: Tiling) -> list[Tiling]:
    """Return the largest tiles of equal sides that fit, which read a product least.
    Their panels are a twelfth, a third, and as long along summed loops."""
    return [_square(model, rules, start, ratio) for ratio in (1 / 12, 1 / 3, 1)]


def _square(model: TileModel, rules: Rules, start: Tiling, ratio: float) -> Tiling:
    stage_ir, sizes, slots = model.stage_ir, rules.sizes, model.machine.slots
    knobs = model.nest_builder.knobs
    summed = [n for n, label in enumerate(knobs) if label not in stage_ir.parallel]
    shared = [knobs.index(label) for label in stage_ir.summed]

    def capped(n: int, limit: float) -> int:
        if limit >= sizes[n]:
            return sizes[n]
        grain = lcm(rules.cells[n], *rules.grains[n][:1])
        grain = grain if grain <= limit else rules.cells[n]
        return max(1, int(limit) // grain) * grain

    def with_side(side: float) -> Tiling:
        sides = [side * ratio if n in summed else side for n in range(len(sizes))]
        panel = [capped(n, limit) for n, limit in enumerate(sides)]
        tile = [sizes[n] if n in summed else x for n, x in enumerate(panel)]
        tiles = prod(-(-n // x) for n, x in zip(sizes, tile, strict=True))
        if shared and tiles < slots:
            n = max(shared, key=sizes.__getitem__)
            tile[n] = -(-tile[n] // ceil(slots / tiles))
        lengths = tuple(min(x, _LONG_SIDE) for x in start.slice)
        return rules.valid(Tiling(tuple(tile), tuple(panel), lengths))

    low, high = 1.0, max(sizes, default=1) / ratio
    while high > 1.05 * low:
        middle = (low * high) ** 0.5
        low, high = (middle, high) if model.fits(with_side(middle)) else (low, middle)
    return with_side(low)


def in_full_waves(model: TileModel, rules: Rules, like: Tiling) -> Iterator[Tiling]:
    """For each number of tasks that share a tile, yield the fewest full waves that fit.

    With many workers, a descent would need several moves at once to reach these.
    """
    sizes, slots, labels = rules.sizes, model.machine.slots, model.nest_builder.knobs
    kept = [n for n in rules.tiled if labels[n] in model.stage_ir.parallel]
    summed = [n for n in rules.tiled if n not in kept]
    tiles = prod(-(-sizes[n] // like.tile[n]) for n in kept)
    for partials in range(1, 1 + min(slots, _MOST_PARTIALS if summed else 1)):
        at_once = slots // partials
        fewest = max(1, tiles * 3 // 4 // at_once)
        counts = (waves * at_once for waves in range(fewest, fewest + 3))
        for of_result in (
            x for count in counts for x in _even_tiles(sizes, rules.cells, kept, count)
        ):
            tile = next(_even_tiles(of_result, rules.cells, summed, partials))
            shorter = 1.0
            for _ in range(5):  # Shorten the panels until they fit and are brief.
                panel = tuple(
                    x if n in kept else ceil(like.panel[n] / shorter)
                    for n, x in enumerate(tile)
                )
                yield (tiling := rules.valid(Tiling(tile, panel, like.slice)))
                slow = model.estimate(tiling).panel_seconds / MOST_PANEL_SECONDS
                if slow <= 1 and model.fits(tiling):
                    break
                shorter *= 1.05 * slow if slow > 1 else 2


def _even_tiles(
    sizes: Shape, cells: Sequence[int], knobs: Sequence[int], most: int
) -> Iterator[Shape]:
    """Cut these loops into at most so many tiles, whose sides are about equal. Then
    yield less equal ones, if those come nearer to that number."""
    tile, counts = list(sizes), dict.fromkeys(knobs, 1)

    def length(n: int, count: int) -> int:
        return min(sizes[n], -(-sizes[n] // (count * cells[n])) * cells[n])

    while growing := [
        n
        for n in knobs
        if tile[n] > cells[n]
        and prod(counts.values()) // counts[n] * (counts[n] + 1) <= most
    ]:
        n = max(growing, key=tile.__getitem__)
        counts[n] += 1
        tile[n] = length(n, counts[n])
    yield (even := tuple(tile))
    if len(knobs) > 1:
        first, second, *_ = sorted(knobs, key=counts.__getitem__, reverse=True)
        both = most // (prod(counts.values()) // counts[first] // counts[second])
        choices = range(counts[second], counts[second] * 7 // 8 - 1, -1)
        count = max((x for x in choices if x), key=lambda x: both // x * x)
        tile[first], tile[second] = length(first, both // count), length(second, count)
        if tuple(tile) != even:
            yield tuple(tile)
