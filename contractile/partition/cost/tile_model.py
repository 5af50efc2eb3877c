"""A stage cut into tiles, panels and slices, put to the models of time and memory.

A tile is one task's share of the work. A panel is what a task reads from storage
at once, and the unit after which it reports progress and may stop. A slice is
what one round of kernel calls sees.
"""

from __future__ import annotations

from dataclasses import replace
from math import ceil, prod
from typing import NamedTuple

from contractile.contraction import Label, Shape
from contractile.partition.cost import memory, rates, time
from contractile.partition.cost.io import Traffic, add_traffic
from contractile.partition.cost.slice_model import Named, Sliced, SliceModel
from contractile.partition.lowering.recipe_builder import recipe_of
from contractile.partition.lowering.stage_ir import Result
from contractile.partition.request import Machine
from contractile.partition.tiling.tile_shapes import Tiling
from contractile.recipe import Recipe, with_padding

_LONG_TASK = 2.0
_EPILOGUE_SLICE = 2**17
_BANDS = 8, 16, 32, 64, 128
_SELECTION_PARTS = 12
_MOST_SELECTED_BYTES = 2**26


class Estimate(NamedTuple):
    seconds: float
    memory: int
    """Bytes in one worker, all its threads together."""
    tasks: int
    bytes_read: int
    bytes_moved: int
    panel_seconds: float
    """For how long a task may be unable to stop."""
    idle_seconds: float
    """The part of ``seconds`` that is due to a short last tile or last wave."""
    sliced: Sliced
    band: dict[Label, int]
    """If a tile's shares are added a band at a time, its length along one label."""


class TileModel:
    def __init__(self, slices: SliceModel, machine: Machine) -> None:
        self.slices, self.machine = slices, machine
        self.stage_ir = stage_ir = slices.stage_ir
        self.unrolling = self.slices.unrolling
        self._epilogues = [
            SliceModel(x.epilogue, replace(machine, team=1)) if x.epilogue else None
            for x in stage_ir.results
        ]
        self._sliced: dict[object, Sliced] = {}
        self.estimates: dict[Tiling, Estimate] = {}

    def named(self, lengths: Shape) -> dict[Label, int]:
        return dict(zip(self.unrolling.knobs, lengths, strict=True))

    def sliced(self, tiling: Tiling) -> Sliced:
        if tiling not in (known := self.slices.known):
            known[tiling] = self.slices.estimate(*map(self.named, tiling))
        return known[tiling]

    def estimate(self, tiling: Tiling) -> Estimate:
        if tiling not in self.estimates:
            self.estimates[tiling] = self._estimate(tiling)
        return self.estimates[tiling]

    def fits(self, tiling: Tiling) -> bool:
        return self.estimate(tiling).memory <= self.machine.memory

    def tile_count(self, tiling: Tiling) -> int:
        """Return the number of tiles, along summed loops too."""
        size = self.unrolling.size
        return prod(-(-size[x] // n) for x, n in self.named(tiling.tile).items())

    def describe(self, tiling: Tiling) -> str:
        """Put a tiling and its estimate into one line, for the debug log."""
        parts, above = [], self.unrolling.size
        for name, lengths in zip(tiling._fields, map(self.named, tiling), strict=True):
            cut = (f"{x}={n}" for x, n in lengths.items() if n < above[x])
            parts.append(f"{name} {' '.join(cut) or 'whole'}".replace("\0", "sum of "))
            above = lengths
        estimate = self.estimate(tiling)
        figures = f"{estimate.seconds:.3g} s, {estimate.memory / 1e6:.3g} MB"
        return f"{', '.join(parts)} ({figures})"

    def recipes(self, tiling: Tiling) -> tuple[Recipe, tuple[Recipe | None, ...]]:
        """For the stage's own loops, and for each result's epilogue."""
        tile, panel = map(self.named, tiling[:2])
        after: list[Recipe | None] = []
        for model in self._epilogues:
            if model is None:
                after.append(None)
                continue
            sides, sliced = self._sides(model, tile | self.estimate(tiling).band)
            after.append(recipe_of(model, sliced, sides))
        return recipe_of(self.slices, self.sliced(tiling), panel), tuple(after)

    def _estimate(self, tiling: Tiling) -> Estimate:
        stage_ir, machine, size = self.stage_ir, self.machine, self.stage_ir.size
        tile, panel, sliced = *map(self.named, tiling[:2]), self.sliced(tiling)
        parts = {x: -(-size[x] // tile[x]) for x in self.unrolling.outer}
        shares, tiles = (
            prod(parts[x] for x in y) for y in (stage_ir.summed, stage_ir.kept)
        )
        computing = sliced.seconds
        if stage_ir.mirror:
            side = prod(parts[label] for label, _ in stage_ir.mirror)
            tiles = tiles // side * (side + 1) // 2
            if sliced.halved and all(panel[x] == tile[x] for x in stage_ir.swap):
                computing *= time.symmetric_share(side)
        tasks = tiles * shares
        traffic, after = Traffic(), Traffic()
        add_traffic(traffic, self.slices, machine, (tile, panel, sliced), tasks)
        spans = {**size, **{x: tile[x] for x in stage_ir.kept}}
        totals = self._totals(spans)
        direct = stage_ir.is_direct and shares == 1
        finishing, writing, written, unfetched = self._finishing(spans, after, tiles)
        task = memory.Footprint(
            sliced.memory * machine.team,
            traffic.held + after.held,
            0 if direct else with_padding(totals),
            finishing + totals * (stage_ir.is_packed + stage_ir.selects),
            unfetched * (tiles > 1),
            max(
                traffic.overhead * machine.team,
                after.overhead,
                *(x.sink.overhead for x in stage_ir.results),
            ),
        )
        computing += time.meeting_seconds(computing, machine.team)
        seconds = time.task_seconds(computing, [tile[x] / panel[x] for x in parts])
        touched = sum(task[: 2 if stage_ir.selects else 4]) / machine.team
        seconds += traffic.seconds + touched * rates.FRESH_BYTE

        slots = machine.workers * machine.threads
        # Or a tight budget would be met by one task that does everything.
        busy = machine.threads if seconds > _LONG_TASK else min(machine.threads, tasks)
        received = traffic.received + after.received
        nbytes = memory.worker_bytes(task, received, machine, busy, tasks, shares)
        # Blocks beneath a reader may all come to one worker.
        copies = sum(
            x.layout.copies for x in stage_ir.inputs if x.layout.home == "stored"
        )
        writing += after.seconds
        times = seconds, writing, tiles, shares, 0 if stage_ir.selects else totals
        sums, band = tiles * (shares - 1), dict[Label, int]()
        if machine.options.ring_reduction and machine.seated and shares > 1:
            nbytes += 2**50
        if nbytes > machine.memory and machine.seated and 1 < shares <= slots:
            band, nbytes = self._band(tile, task, shares, nbytes)
        if band:
            (bands,) = (-(-tile[x] // length) for x, length in band.items())
            total = time.banded_seconds(slots, *times, bands)
            slots, adding = slots - slots % shares, bands * tasks
        else:
            total, adding = time.stage_seconds(machine, *times), sums
        full = prod(size[x] / (parts[x] * tile[x]) for x in parts)
        idle = (ceil(tasks / slots) - max(1, full * tasks / slots)) * seconds
        read = traffic.read * tasks + after.read * tiles
        working = time.with_storage(total - idle, read)
        total = time.with_storage(total, read)
        idle = total - working
        moved = read + (traffic.sent * tasks + (after.sent + written) * tiles) * full
        moved += sums * totals * (machine.workers > 1)
        longest = computing + traffic.streamed * rates.SLOW_STORAGE_BYTE
        counts = nbytes + copies, tasks + adding, int(read), int(moved)
        return Estimate(total, *counts, longest, idle, sliced, band)

    def _band(
        self, tile: Named, task: memory.Footprint, shares: int, whole: int
    ) -> tuple[dict[Label, int], int]:
        """The widest that fits or else the narrowest, and a worker's bytes with it.
        There is none if it would need more than the ``whole`` tile does."""
        stage_ir, found = self.stage_ir, (dict[Label, int](), whole)
        free = (x for x in stage_ir.kept if x not in self.unrolling.whole)
        cells = {x: stage_ir.cell(x) for x in free}
        label = max(cells, key=lambda x: tile[x] // cells[x], default=None)
        if label is None:
            return found
        for count in _BANDS:
            length = -(-tile[label] // (count * cells[label])) * cells[label]
            nbytes = memory.banded_bytes(
                task, self.machine, shares, length / tile[label]
            )
            if found[1] > max(nbytes, self.machine.memory) and length < tile[label]:
                found = {label: length}, nbytes
        return found

    def _totals(self, spans: Named) -> int:
        """The bytes of one task's states."""
        nbytes = 0
        for accumulator in self.stage_ir.accumulators:
            rows = prod(spans[label] for label in accumulator.labels)
            nbytes += rows * sum(
                x.itemsize * prod(extra) for x, extra in accumulator.parts
            )
        return nbytes + self.room * self.stage_ir.selects

    @property
    def room(self) -> int:
        """The bytes of a selection that a task may hold."""
        points = self.stage_ir.op(self.stage_ir.accumulators[0].slot).points
        share = self.machine.memory // (_SELECTION_PARTS * self.machine.threads)
        return min(32 * points + 2**12, share, _MOST_SELECTED_BYTES)

    def _finishing(
        self, spans: Named, traffic: Traffic, tiles: int
    ) -> tuple[int, float, int, int]:
        """For one tile: the bytes made from its totals, the seconds that this and
        writing take, the bytes written, and those that wait for the driver."""
        stage_ir = self.stage_ir
        made, seconds, written, unfetched = 0, 0.0, 0, 0
        for result, model in zip(stage_ir.results, self._epilogues, strict=True):
            points = prod(spans[label] for label in result.output)
            nbytes = points * result.dtype.itemsize
            for accumulator in map(
                stage_ir.accumulators.__getitem__, result.accumulators
            ):
                made += (
                    0
                    if stage_ir.is_plain(accumulator)
                    else points * stage_ir.dtype(accumulator.slot).itemsize
                )
            if model is not None:
                sides, sliced = self._sides(model, spans)
                add_traffic(traffic, model, self.machine, (sides, sides, sliced), tiles)
                seconds += sliced.seconds
                made += sliced.memory + nbytes * (not stage_ir.in_one_array)
            if result.sink.kind == "driver":
                unfetched += nbytes
            elif stage_ir.mirror and any(
                spans[x] < stage_ir.size[x] for x in stage_ir.swap
            ):
                nbytes *= 2
            seconds += time.writing_seconds(
                result.sink, nbytes, self._runs(result, spans)
            )
            written += nbytes * (result.sink.kind in ("stored", "driver"))
        return made, seconds, written, unfetched

    def _sides(self, model: SliceModel, tile: Named) -> tuple[Named, Sliced]:
        """An epilogue's panel, which is the tile, and its slices."""
        size, kept = self.stage_ir.size, self.stage_ir.kept
        knobs = model.unrolling.knobs
        sides = {x: tile[x] if x in kept else size[x] for x in knobs}
        key = model, *sides.values()
        if key not in self._sliced:
            lengths, room = dict(sides), _EPILOGUE_SLICE
            for label in reversed(knobs):
                lengths[label] = max(1, min(sides[label], room))
                room //= lengths[label]
            self._sliced[key] = model.estimate(sides, sides, lengths)
        return sides, self._sliced[key]

    def _runs(self, result: Result, spans: Named) -> int:
        """The contiguous runs in a tile of a dense array."""
        output, size = result.output, self.stage_ir.size
        cut = [n for n, label in enumerate(output) if spans[label] < size[label]]
        return prod(spans[x] for x in output[: cut[-1]]) if cut else 1
