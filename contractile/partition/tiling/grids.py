"""Tiles that cut several loops at once, so that a cluster's tasks read the least.

A descent changes one or two lengths at a time, and would need many moves together to
get from strips to such a grid without leaving workers idle on the way.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from contractile.contraction import Label, Shape
from contractile.partition.cost.memory import state_bytes
from contractile.partition.cost.tile_model import TileModel
from contractile.partition.tiling.slice_candidates import Lengths, array_of
from contractile.partition.tiling.tile_shapes import Rules

# The totals of a worker's tasks may take these shares of its budget. A tile that
# several tasks share is in memory up to three times.
_TOTALS_SHARES = 0.7, 0.25
# A partial sum is sent and received, while an input is only received.
_PARTIAL_WEIGHTS = 2.0, 1e6


def grid_tiles(model: TileModel, rules: Rules, slices: Shape) -> Iterator[Shape]:
    """Yield tiles for about one, two and more waves of tasks, with and without cuts of
    summed loops. They keep the ``slices`` whole where they can."""
    seen = set()
    for weight in _PARTIAL_WEIGHTS:
        for share in _TOTALS_SHARES:
            for waves in (1, 2):
                grid = _Grid(model, rules, model.named(slices), weight)
                grid.shrink_totals(share * model.machine.memory / model.machine.threads)
                grid.fill(waves * model.machine.slots)
                if (tile := tuple(grid.tile.values())) not in seen:
                    seen.add(tile)
                    yield tile


def repeated_bytes(model: TileModel, rules: Rules) -> float:
    """Return about the least bytes that must cross the links again, beyond one pass
    over the inputs, if each worker is to have a share of the work."""
    grid = _Grid(model, rules, dict.fromkeys(model.nest_builder.knobs, 1), 1.0)
    once = grid.traffic
    grid.fill(model.machine.workers)
    return grid.traffic - once


class _Grid:
    """Counts of tiles along each loop, which grow where they add the least traffic."""

    def __init__(
        self, model: TileModel, rules: Rules, slices: Lengths, partial_weight: float
    ) -> None:
        nest, stage_ir = model.nest_builder, model.stage_ir
        self._model, self._size, self._slices = model, nest.size, slices
        self._cells = model.named(tuple(rules.cells))
        self._counts = dict.fromkeys((nest.knobs[n] for n in rules.tiled), 1)
        self._arrays: list[tuple[set[Label], float]] = []
        """The loops and the bytes of each array that crosses the network."""
        for read in nest.reads:
            each = stage_ir.inputs[read.slot]
            if each.layout.home not in ("memory", "blocks"):
                nbytes = each.nbytes * each.layout.spread
                self._arrays.append((set(array_of(nest, read)[0]), nbytes))
        totals = state_bytes(stage_ir, model.machine, stage_ir.size)
        self._arrays.append((set(stage_ir.parallel), partial_weight * totals))

    @property
    def tile(self) -> Lengths:
        return self._tile(self._counts)

    @property
    def traffic(self) -> float:
        return self._traffic(self._counts)

    def shrink_totals(self, room: float) -> None:
        """Cut the result's loops until one tile's totals fit in ``room`` bytes."""
        stage_ir, machine = self._model.stage_ir, self._model.machine
        kept = [x for x in self._counts if x in stage_ir.parallel]
        while state_bytes(stage_ir, machine, stage_ir.size | self.tile) > room:
            if not (steps := [x for y in kept for x in self._steps(y)]):
                return
            self._counts = min(steps, key=self._price)

    def fill(self, slots: int) -> None:
        """Cut more, until the tasks nearly fill their last wave of so many."""
        most = -(-self._tasks(self._counts) // slots) * slots
        while True:
            steps = (x for label in self._counts for x in self._steps(label))
            if not (fitting := [x for x in steps if self._tasks(x) <= most]):
                return
            self._counts = min(fitting, key=self._price)

    def _steps(self, label: Label) -> Iterator[Lengths]:
        """Yield the counts with a few more tiles along a loop and its mirror image."""
        count, tile = self._counts[label], self.tile
        both = {label, self._model.stage_ir.swap.get(label, label)}
        cells = -(-self._size[label] // self._cells[label])
        shorter = -(-cells // count) - 1
        if shorter and both <= self._counts.keys():
            least = -(-cells // shorter)
            for more in {least, max(least, count + count // 8)}:
                counts = self._counts | dict.fromkeys(both, more)
                if self._tile(counts) != tile:
                    yield counts

    def _price(self, counts: Lengths) -> tuple[bool, float, int]:
        """Rank a step by whether it shortens slices, and then by the traffic that it
        adds for each task that it adds."""
        now, tile = self.tile, self._tile(counts)
        shortens = any(tile[x] < min(now[x], self._slices[x]) for x in counts)
        tasks = self._tasks(counts) - self._tasks(self._counts)
        traffic = self._traffic(counts) - self.traffic
        return shortens, round(traffic / max(1, tasks)), -tasks

    def _traffic(self, counts: Lengths) -> float:
        return sum(
            nbytes * prod([n for x, n in counts.items() if x not in labels])
            for labels, nbytes in self._arrays
        )

    def _tasks(self, counts: Lengths) -> int:
        side = prod([counts.get(x, 1) for x, _ in self._model.stage_ir.mirror])
        return prod(counts.values()) // side * (side + 1) // 2

    def _tile(self, counts: Lengths) -> Lengths:
        tile = {x: self._size[x] for x in self._slices}
        for label, count in counts.items():
            cell = self._cells[label]
            tile[label] = min(tile[label], -(-tile[label] // (count * cell)) * cell)
        return tile
