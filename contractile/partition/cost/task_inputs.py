"""What one task reads from storage or receives from Dask, as facts without a cost.

``memory`` adds up the bytes that it holds for them, and ``io`` the traffic and time.
"""

from __future__ import annotations

from math import ceil, gcd, lcm, prod
from typing import NamedTuple

from contractile.contraction import Label
from contractile.partition.cost.pieces import is_worth_cutting
from contractile.partition.cost.slice_model import Named, Sliced, SliceModel, repeats
from contractile.partition.lowering.loop_nest import LoopOp
from contractile.partition.lowering.recipe_builder import panel_of
from contractile.partition.lowering.stage_ir import Input
from contractile.partition.request import Machine


class StoredRead(NamedTuple):
    """A task's reads of one stored input."""

    source: Input
    sides: list[int]
    """The box of one read."""
    spans: list[int]
    """The box of all of them, which is the tile's."""
    times: float
    is_panel: bool
    """Whether a read fills a panel. If not, it goes to the buffer of one slice."""
    streamed: float
    """How many of them a kernel makes by itself in the course of one panel."""


class Received(NamedTuple):
    """The Dask blocks of one input that a task depends on, or its pieces of them."""

    source: Input
    nbytes: int
    block_bytes: int
    blocks: float
    pieces: int
    """How many pieces are cut for all of the stage's tasks; 0 if blocks move whole."""


class TaskInputs(NamedTuple):
    stored: list[StoredRead]
    received: list[Received]


def inputs_of(
    model: SliceModel, tile: Named, panel: Named, sliced: Sliced
) -> TaskInputs:
    """List what a task reads and receives. Ops that read the same part share it."""
    size, found = model.nest_builder.size, TaskInputs([], [])
    seen: set[object] = set()
    for index, item in enumerate(sliced.nest.items):
        if item.slot >= len(model.stage_ir.inputs):
            continue
        each = model.stage_ir.inputs[item.slot]
        if each.layout.home not in ("tasks", "stored", "sparse"):
            continue
        knobs: list[Label | None] = [None] * len(each.shape)
        for axis, place in zip(each.axes, item.places, strict=True):
            knobs[axis] = sliced.nest.knob[item.labels[place]]
        spans = [tile.get(x, size[x]) if x else 1 for x in knobs]
        panels = {x: tile[x] / panel[x] for x in model.nest_builder.outer}
        if each.layout.home == "tasks":
            axes = zip(knobs, spans, each.shape, each.layout.edges, strict=True)
            key = item.slot, *(x if n < m and e[1:] else None for x, n, m, e in axes)
            if key not in seen:
                seen.add(key)
                found.received.append(_received(each, spans, model.machine))
        elif index in sliced.buffering.buffers or each.layout.home == "sparse":
            sides = [sliced.lengths[x] if x else 1 for x in knobs]
            times = sliced.times[index]
            count = prod(n if x in item.depends else ceil(n) for x, n in panels.items())
            streamed = times if index in sliced.streamed else 0
            count *= times * model.team
            found.stored.append(StoredRead(each, sides, spans, count, False, streamed))
        elif ((held := panel_of(model, item, panel)).shared, held.term) not in seen:
            seen.add((held.shared, held.term))
            cuts = zip(held.term, each.shape, strict=True)
            sides = [panel[x] if x else n for x, n in cuts]
            spans = list(map(max, spans, sides)) if each.share else spans
            labels = {x for x in held.term if x}
            # A short last panel reads less only of the inputs that have its label.
            saving = {held.term[axis] for axis in _not_read_across(each)}
            counts = {x: n if x in saving else ceil(n) for x, n in panels.items()}
            count = repeats(model.nest_builder.outer, counts, labels)
            count *= _unborrowed(item, model, tile, panel)
            found.stored.append(StoredRead(each, sides, spans, count, True, 0))
    return found


def _not_read_across(each: Input) -> list[int]:
    """List the axes of which a part is read without the rest, as short rows are not."""
    layout, axes = each.layout, list(each.layout.order)
    nbytes = layout.dtype.itemsize
    while len(axes) > 1 and prod(layout.chunks) == 1:
        if (nbytes := nbytes * each.shape[axes[-1]]) > layout.gap:
            break
        axes.pop()
    return axes


def touched(length: int, step: int, chunk: int, size: int) -> int:
    """Return the mean length of the chunks that a span meets, if it starts at multiples
    of ``step`` along an axis of length ``size``."""
    if length >= size:
        return size
    grain = gcd(step, chunk)
    return min(size, max(chunk, ceil(length / grain) * grain + chunk - grain))


def _received(each: Input, spans: list[int], machine: Machine) -> Received:
    nbytes = block_bytes = wanted = each.layout.dtype.itemsize
    blocks, pieces = 1.0, 1
    for span, chunk, size in zip(spans, each.layout.chunks, each.shape, strict=True):
        length = touched(span, span, chunk, size)
        nbytes, block_bytes = nbytes * length, block_bytes * chunk
        blocks *= max(1, length / chunk)
        wanted *= min(span, size)
        # A piece begins wherever a tile or a block does.
        tiles, chunks, both = (-(-size // n) for n in (span, chunk, lcm(span, chunk)))
        pieces *= tiles + chunks - both
    if is_worth_cutting(machine, blocks, block_bytes, wanted / blocks):
        return Received(each, wanted, ceil(wanted / blocks), blocks, pieces)
    return Received(each, max(nbytes, block_bytes), block_bytes, blocks, 0)


def _unborrowed(item: LoopOp, model: SliceModel, tile: Named, panel: Named) -> float:
    """Return the share of an input's panels that are really read. On the diagonal of a
    symmetric result, one panel serves as both factors."""
    stage_ir = model.stage_ir
    if item.twin is None or any(panel[x] < tile[x] for x in stage_ir.swap):
        return 1.0
    side = prod(-(-stage_ir.size[x] // tile[x]) for x, _ in stage_ir.mirror)
    return 1 - 2 / (side + 1)
