"""What a stage's tasks read from storage, and receive from other workers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import ceil, gcd, prod
from typing import NamedTuple

from contractile.contraction import Label
from contractile.partition.cost import rates
from contractile.partition.cost.slice_model import Named, Sliced, SliceModel, repeats
from contractile.partition.lowering.loop_nest import LoopOp
from contractile.partition.lowering.recipe_builder import panel_of
from contractile.partition.lowering.stage_ir import Input
from contractile.partition.request import Machine

_MOST_DEPENDENCIES = 512


class Received(NamedTuple):
    """The blocks of one input that a task depends on."""

    nbytes: int
    block: int
    copies: int


@dataclass
class Traffic:
    """Of one task; the bytes are a mean over all."""

    seconds: float = 0.0
    read: float = 0.0
    sent: float = 0.0
    held: int = 0
    """Its panels, and the blocks that it has fetched."""
    overhead: int = 0
    """The most that one read needs beside its panel."""
    streamed: float = 0.0
    """The bytes that it reads in the course of one panel, and does not hold."""
    received: list[Received] = field(default_factory=list)


def add_traffic(
    traffic: Traffic,
    model: SliceModel,
    machine: Machine,
    tiling: tuple[Named, Named, Sliced],
    tasks: int,
) -> None:
    tile, panel, sliced = tiling
    stage_ir, unrolling = model.stage_ir, model.unrolling
    size, outer = unrolling.size, unrolling.outer
    panels = {label: tile[label] / panel[label] for label in outer}
    seen: set[object] = set()
    for index, item in enumerate(sliced.unrolled.items):
        if item.slot >= len(stage_ir.inputs):
            continue
        each = stage_ir.inputs[item.slot]
        knobs: list[Label | None] = [None] * len(each.shape)
        for axis, place in zip(each.axes, item.places, strict=True):
            knobs[axis] = sliced.unrolled.knob[item.labels[place]]
        spans = [tile.get(x, size[x]) if x else 1 for x in knobs]
        if each.layout.home == "tasks":
            axes = zip(knobs, spans, each.shape, each.layout.edges, strict=True)
            key = item.slot, *(x if n < m and e[1:] else None for x, n, m, e in axes)
            if key not in seen:
                seen.add(key)
                _receive(traffic, each, spans, machine.workers, tasks)
        if each.layout.home != "stored":
            continue
        if index in sliced.buffering.buffers:
            sides = [sliced.lengths[x] if x else 1 for x in knobs]
            loads = (
                model.team
                * sliced.times[index]
                * prod(n if x in item.depends else ceil(n) for x, n in panels.items())
            )
        elif (held := panel_of(model, item, panel)) in seen:
            continue
        else:
            seen.add(held)
            sides = [
                panel[x] if x else n for x, n in zip(held.term, each.shape, strict=True)
            ]
            labels = {x for x in held.term if x}
            # A short last panel reads less only of the inputs that have its label.
            counts = {x: n if x in labels else ceil(n) for x, n in panels.items()}
            loads = repeats(outer, counts, labels) * _unborrowed(
                item, model, tile, panel
            )
            traffic.held += each.layout.values_held(sides) * each.layout.dtype.itemsize
        streamed = index in sliced.streamed
        seconds, nbytes = _reading(each, sides, spans, machine, streamed)
        traffic.streamed += streamed * sliced.times[index] * nbytes
        mean = prod(
            m / (-(-m // n) * n) for n, m in zip(spans, each.shape, strict=True)
        )
        traffic.seconds += loads * seconds / model.team
        traffic.read += loads * nbytes * mean * each.layout.spread
        traffic.overhead = max(traffic.overhead, each.layout.overhead)
        traffic.held += int(
            each.layout.fetched
            * each.layout.values_held(spans)
            * each.layout.dtype.itemsize
        )


def _unborrowed(item: LoopOp, model: SliceModel, tile: Named, panel: Named) -> float:
    """On the diagonal of a symmetric result, one panel serves as both factors."""
    stage_ir = model.stage_ir
    if item.twin is None or any(panel[x] < tile[x] for x in stage_ir.swap):
        return 1.0
    side = prod(-(-stage_ir.size[x] // tile[x]) for x, _ in stage_ir.mirror)
    return 1 - 2 / (side + 1)


def _reading(
    each: Input,
    sides: Sequence[int],
    spans: Sequence[int],
    machine: Machine,
    streamed: bool,
) -> tuple[float, float]:
    """The seconds and bytes for one part of an input, out of a tile's ``spans``."""
    layout = each.layout
    nbytes, requests = float(layout.dtype.itemsize), 1.0
    if prod(layout.chunks) > 1:
        for side, span, chunk, size in zip(
            sides, spans, layout.chunks, each.shape, strict=True
        ):
            step = gcd(side, span) if side < span < size else side
            touched = _touched(side, step, chunk, size)
            nbytes, requests = nbytes * touched, requests * max(1, touched / chunk)
    else:
        nbytes, requests = _runs_of(each, sides)
    factor = layout.read_factor(sides)
    nbytes, requests = nbytes * factor, requests * factor
    seconds = nbytes / layout.read_rate + requests * layout.request_seconds
    if machine.distributed and machine.workers > 1:
        # A worker's threads share its op to the storage.
        seconds += nbytes * rates.NETWORK_BYTE * (machine.threads * machine.team - 1)
    if streamed:
        return seconds, nbytes
    along = zip(layout.pieces, sides, each.shape, strict=False)
    met = prod([max(1, count * side / size) for count, side, size in along])
    return seconds + rates.READ_CALL * (1 + 3 * (met - 1)), nbytes


def _runs_of(each: Input, sides: Sequence[int]) -> tuple[float, float]:
    """The bytes and the runs that a box of an uncut array is read in."""
    run = stride = each.layout.dtype.itemsize
    runs = 1
    for axis in reversed(each.layout.order):
        if sides[axis] > 1 and (runs > 1 or stride - run > each.layout.gap):
            runs *= sides[axis]
        else:
            run += (sides[axis] - 1) * stride
        stride *= each.shape[axis]
    return run * runs, runs


def _receive(
    traffic: Traffic, each: Input, spans: Sequence[int], workers: int, tasks: int
) -> None:
    layout = each.layout
    nbytes = block = layout.dtype.itemsize
    count = 1.0
    for span, chunk, size in zip(spans, layout.chunks, each.shape, strict=True):
        touched = _touched(span, span, chunk, size)
        nbytes, block = nbytes * touched, block * chunk
        count *= max(1, touched / chunk)
    # A task goes to one of its blocks, and a worker keeps what it has fetched.
    whole = each.nbytes
    sent = max(0, nbytes - block) * (workers - 1) / workers
    sent = min(sent, whole * (workers - 1) / tasks)
    traffic.seconds += count * rates.PYTHON * max(1, count / _MOST_DEPENDENCIES) ** 4
    traffic.seconds += sent * rates.NETWORK_BYTE + min(1, sent / block) * rates.FETCH
    traffic.sent += sent
    traffic.held += max(0, nbytes - block)
    traffic.received.append(Received(max(nbytes, block), block, layout.copies))


def _touched(length: int, step: int, chunk: int, size: int) -> int:
    """The mean length of the chunks met by a span that starts at multiples of step."""
    if length >= size:
        return size
    return min(size, max(chunk, length + chunk - gcd(step, chunk)))
