"""The lengths that the search chooses for a stage, and the rules that they keep."""

from __future__ import annotations

from typing import NamedTuple

from contractile.contraction import Shape
from contractile.partition.lowering.loop_nest import LoopNestBuilder

TILE, PANEL, SLICE = range(3)
# A stage has many loops above the first figure, and a loop is short up to the second.
_MANY, _SHORT = 10, 4


class Tiling(NamedTuple):
    """Lengths at each level, in the order of ``LoopNestBuilder.knobs``.

    A label that a step reduces by itself has no tiles, and its panels are the whole
    or else its slices.
    """

    tile: Shape
    panel: Shape
    slice: Shape


class Rules:
    """Says which lengths of a stage's tiling can change, and to what."""

    def __init__(self, nest_builder: LoopNestBuilder) -> None:
        stage_ir, knobs = nest_builder.stage_ir, nest_builder.knobs
        number = {knob: n for n, knob in enumerate(knobs)}
        self.sizes = tuple(nest_builder.size[knob] for knob in knobs)
        self.free = [
            n for n, knob in enumerate(knobs) if knob not in nest_builder.whole
        ]
        self.tiled = [n for n in self.free if n < len(nest_builder.outer)]
        self._whole = [number[x] for x in nest_builder.whole if x in number]
        self._kept = {number[label] for label in stage_ir.parallel}
        self._inner = range(len(nest_builder.outer), len(knobs))
        self._halved = [number[x] for x in nest_builder.halved]
        self._partners = [number[stage_ir.swap.get(knob, knob)] for knob in knobs]
        self._batches = [
            (
                [number[x] for x in nest_builder.knobs_of(item, op.batch[0])],
                op.batch[1],
            )
            for item, op in nest_builder.computed
            if op.batch is not None
        ]
        self.cells = [stage_ir.cell(x) if x in stage_ir.parallel else 1 for x in knobs]
        self._largest = list(self.sizes)
        for result in stage_ir.results:
            for axis, label in enumerate(result.output):
                if label in stage_ir.parallel and result.sink.largest:
                    self._largest[number[label]] = result.sink.largest[axis]
        self.grains: list[list[int]] = [[] for _ in knobs]
        """The lengths of the inputs' chunks along each knob."""
        for item in nest_builder.reads:
            each = stage_ir.inputs[item.slot]
            along = nest_builder.knobs_of(item, tuple(range(len(item.places))))
            for knob, axis in zip(along, each.axes, strict=True):
                chunk = each.layout.chunks[axis] if each.layout.chunks else 1
                known = self.grains[number[knob]] if knob in number else [chunk]
                if 1 < chunk < each.shape[axis] and chunk not in known:
                    known.append(chunk)

    def open(self, tiling: Tiling, level: int) -> list[int]:
        """Return the loops whose lengths are worth changing at a level.

        Of many short loops, as in a tensor network, only the next to be cut and the
        last that was cut are offered, among the result's loops and the summed ones.
        """
        if len(self.free) <= _MANY:
            return self.free
        lengths = tiling[level]
        chosen = [n for n in self.free if self.sizes[n] > _SHORT][:_MANY]
        short = [n for n in self.free if n not in chosen]
        for kept in (True, False):
            ours = [n for n in short if (n in self._kept) == kept]
            chosen += [n for n in ours if lengths[n] > 1][:1]
            chosen += [n for n in ours if lengths[n] < self.sizes[n]][-1:]
        return list(dict.fromkeys(chosen))

    def valid(self, tiling: Tiling) -> Tiling:
        """Return the nearest tiling that keeps the rules."""
        tile = [
            min(most, -(-tiling.tile[min(n, partner)] // cell) * cell)
            for n, (most, cell, partner) in enumerate(
                zip(self._largest, self.cells, self._partners, strict=True)
            )
        ]
        for n in self._inner:
            tile[n] = self.sizes[n]
        panel = list(map(min, tiling.panel, tile))
        lengths = list(map(min, tiling.slice, panel))
        for n in self._halved:
            lengths[n] = min(lengths[n], -(-self.sizes[n] // 2))
        for batch, room in self._batches:
            for n in reversed(batch):
                lengths[n] = min(lengths[n], room)
                room //= lengths[n]
        for n in self._inner:
            panel[n] = panel[n] if panel[n] == self.sizes[n] else lengths[n]
        for n in self._whole:
            tile[n] = panel[n] = lengths[n] = self.sizes[n]
        return Tiling(tuple(tile), tuple(panel), tuple(lengths))

    def set(self, tiling: Tiling, level: int, n: int, length: int) -> Tiling:
        """Return the nearest valid tiling with one length changed."""
        levels = [list(lengths) for lengths in tiling]
        levels[level][n] = levels[level][self._partners[n]] = length
        if n in self._inner and tiling.panel[n] < self.sizes[n]:
            levels[PANEL][n] = length
        return self.valid(Tiling(*map(tuple, levels)))
