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
from contractile.partition.cost import link, memory, rates, read_ahead, time
from contractile.partition.cost.io import traffic_of
from contractile.partition.cost.memory import LoopUse
from contractile.partition.cost.slice_model import Named, Sliced, SliceModel
from contractile.partition.cost.sums import OneTask, Sums, choose_sums
from contractile.partition.cost.task_inputs import inputs_of
from contractile.partition.lowering.recipe_builder import recipe_of
from contractile.partition.lowering.stage_ir import Result
from contractile.partition.request import Machine
from contractile.partition.tiling.tile_shapes import Tiling
from contractile.recipe import Recipe

_LONG_TASK = 2.0
# Files are read ahead if that saves this share of a stage's time.
_WORTH_READING_AHEAD = 0.05
_EPILOGUE_SLICE = 2**17


class Estimate(NamedTuple):
    seconds: float
    memory: int
    """Bytes in one worker, all its threads together."""
    tasks: int
    bytes_read: int
    bytes_moved: int
    bytes_sent: int
    """The bytes that go from one worker to another."""
    times: time.Times
    reads_ahead: bool
    hidden_reading: float
    """The seconds of reading that go on beside the kernels, and so add no time."""
    panel_bytes: int
    """What a task holds of its inputs, for each of its threads."""
    panel_seconds: float
    """For how long a task may be unable to stop."""
    idle_seconds: float
    """The part of ``seconds`` that is due to a short last tile or last wave."""
    sliced: Sliced
    sums: Sums
    """How a tile's partials are added."""
    pieces: int
    """How many pieces are cut from Dask's blocks before they move."""


class _Grid(NamedTuple):
    """How tiles divide a stage."""

    parts: dict[Label, int]
    tiles: int
    """Those of the result."""
    partials: int
    """The tasks that each compute a partial sum of one of those."""
    tasks: int
    diagonal: int
    """The tiles on the diagonal of a symmetric result, or else 1."""
    filled: float
    """The mean tile's share of a full one, since the last along each loop is short."""


class TileModel:
    """Estimates one stage on one machine under any tiling, and remembers each."""

    def __init__(self, slices: SliceModel, machine: Machine) -> None:
        self.slices, self.machine = slices, machine
        self.stage_ir = stage_ir = slices.stage_ir
        self.nest_builder = self.slices.nest_builder
        self._epilogues = [
            SliceModel(x.epilogue, replace(machine, team=1)) if x.epilogue else None
            for x in stage_ir.results
        ]
        self._reads_ahead = read_ahead.reads_ahead(stage_ir, machine)
        self._may_read_ahead = read_ahead.may_read_ahead(stage_ir, machine)
        self._fetching = link.fetching_seconds(stage_ir, machine)
        self._sliced: dict[object, Sliced] = {}
        self.estimates: dict[Tiling, Estimate] = {}

    def named(self, lengths: Shape) -> dict[Label, int]:
        return dict(zip(self.nest_builder.knobs, lengths, strict=True))

    def sliced(self, tiling: Tiling) -> Sliced:
        if tiling not in (known := self.slices.known):
            known[tiling] = self.slices.estimate(*map(self.named, tiling))
        return known[tiling]

    def estimate(self, tiling: Tiling) -> Estimate:
        if tiling not in self.estimates:
            found = self._estimate(tiling, self._reads_ahead)
            if self._may_read_ahead and self._may_gain_by_reading_ahead(found):
                ahead = self._estimate(tiling, ahead=True)
                gains = ahead.seconds < (1 - _WORTH_READING_AHEAD) * found.seconds
                found = (
                    ahead if gains and ahead.memory <= self.machine.memory else found
                )
            self.estimates[tiling] = found
        return self.estimates[tiling]

    def fits(self, tiling: Tiling) -> bool:
        return self.estimate(tiling).memory <= self.machine.memory

    def tile_count(self, tiling: Tiling) -> int:
        """Return the number of tiles, along summed loops too."""
        size = self.nest_builder.size
        return prod(-(-size[x] // n) for x, n in self.named(tiling.tile).items())

    def describe(self, tiling: Tiling) -> str:
        """Put a tiling and its estimate into one line, for the debug log."""
        parts, above = [], self.nest_builder.size
        for name, lengths in zip(tiling._fields, map(self.named, tiling), strict=True):
            cut = (f"{x}={n}" for x, n in lengths.items() if n < above[x])
            parts.append(f"{name} {' '.join(cut) or 'whole'}".replace("\0", "sum of "))
            above = lengths
        estimate = self.estimate(tiling)
        figures = f"{estimate.seconds:.3g} s, {estimate.memory / 1e6:.3g} MB"
        return f"{', '.join(parts)} ({figures})"

    def recipes(self, tiling: Tiling) -> tuple[Recipe, tuple[Recipe | None, ...]]:
        """Return the instructions for the stage's own loops and for each epilogue."""
        tile, panel = map(self.named, tiling[:2])
        after: list[Recipe | None] = []
        for model in self._epilogues:
            if model is None:
                after.append(None)
                continue
            sides, sliced = self._sides(model, tile | self.estimate(tiling).sums.band)
            after.append(recipe_of(model, sliced, sides))
        return recipe_of(self.slices, self.sliced(tiling), panel), tuple(after)

    def _may_gain_by_reading_ahead(self, estimate: Estimate) -> bool:
        overlap = min(estimate.times.reading, estimate.times.computing)
        fits = estimate.memory < self.machine.memory
        return fits and overlap > _WORTH_READING_AHEAD * estimate.seconds

    def _estimate(self, tiling: Tiling, ahead: bool) -> Estimate:
        stage_ir, machine, size = self.stage_ir, self.machine, self.stage_ir.size
        tile, panel, sliced = *map(self.named, tiling[:2]), self.sliced(tiling)
        grid = self._grid(tile)
        spans = {**size, **{x: tile[x] for x in stage_ir.parallel}}
        loops = LoopUse(sliced.memory, inputs_of(self.slices, tile, panel, sliced))
        epilogues, epilogue_seconds = [], 0.0
        for model in filter(None, self._epilogues):
            sides, last = self._sides(model, spans)
            epilogues.append(LoopUse(last.memory, inputs_of(model, sides, sides, last)))
            epilogue_seconds += last.seconds
        task = memory.footprint(
            stage_ir, machine, spans, loops, epilogues, grid.tiles, grid.partials
        )
        if ahead:
            buffers = read_ahead.ahead_bytes(loops.inputs.stored, machine.team)
            task = task._replace(overhead=max(task.overhead, buffers))

        traffic = traffic_of(loops.inputs, machine, machine.team, grid.tasks, ahead)
        after = [traffic_of(x.inputs, machine, 1, grid.tiles) for x in epilogues]
        panel_seconds = self._panel_seconds(sliced, tile, panel, grid)
        panels = [tile[x] / panel[x] for x in grid.parts]
        computing = time.task_seconds(panel_seconds, panels)
        hidden = read_ahead.hidden_seconds(computing, prod(panels), traffic.waits)
        reading = traffic.reading - hidden
        touched = task.slices + task.panels if stage_ir.selects else task.working
        computing += touched / machine.team * rates.FRESH_BYTE
        seconds = reading + computing + traffic.receiving
        writing, written = self._writing(spans, grid.tiles)
        writing += epilogue_seconds + sum(x.reading + x.receiving for x in after)

        # A long task counts as if all threads ran one. Otherwise the search would meet
        # a tight budget with one task that does everything.
        busy = (
            machine.threads
            if seconds > _LONG_TASK
            else min(machine.threads, grid.tasks)
        )
        received = [x for use in (loops, *epilogues) for x in use.inputs.received]
        nbytes = memory.worker_bytes(
            task, received, machine, busy, grid.tasks, grid.partials
        )
        each = time.Times(reading, computing, traffic.receiving, writing)
        states = memory.state_bytes(stage_ir, machine, spans)
        one = OneTask(task, each, seconds, states, nbytes)
        counts = grid.tiles, grid.partials
        sums = choose_sums(self.nest_builder, machine, tile, *counts, one)
        times, slots = sums.times, sums.slots
        waves = ceil(grid.tasks / slots)
        idle = (waves - max(1, grid.filled * grid.tasks / slots)) * seconds
        read = traffic.read * grid.tasks + sum(x.read for x in after) * grid.tiles
        sent = traffic.sent * grid.tasks + sum(x.sent for x in after) * grid.tiles
        sent = sent * grid.filled + sums.crossing * states
        moved = read + sent + written * grid.tiles * grid.filled
        total = sum(times) + self._fetching
        stage_seconds = time.with_storage(total, read)
        times = times._replace(
            reading=times.reading + max(0.0, stage_seconds - total),
            writing=times.writing + self._fetching,
        )
        return Estimate(
            seconds=stage_seconds,
            memory=sums.memory + memory.virtual_source_bytes(stage_ir),
            tasks=grid.tasks + sums.tasks,
            bytes_read=int(read),
            bytes_moved=int(moved),
            bytes_sent=int(sent),
            times=times,
            reads_ahead=ahead,
            hidden_reading=waves * hidden,
            panel_bytes=task.panels // machine.team,
            panel_seconds=panel_seconds + traffic.streamed * rates.SLOW_STORAGE_BYTE,
            idle_seconds=stage_seconds - time.with_storage(total - idle, read),
            sliced=sliced,
            sums=sums,
            pieces=sum(x.pieces for x in received),
        )

    def _grid(self, tile: Named) -> _Grid:
        stage_ir, size = self.stage_ir, self.stage_ir.size
        parts = {x: -(-size[x] // tile[x]) for x in self.nest_builder.outer}
        partials = prod([parts[x] for x in stage_ir.summed])
        # Of a symmetric result, only the tiles on and above the diagonal are computed.
        side = prod([parts[label] for label, _ in stage_ir.mirror])
        tiles = prod([parts[x] for x in stage_ir.parallel]) // side * (side + 1) // 2
        filled = prod([size[x] / (parts[x] * tile[x]) for x in parts])
        return _Grid(parts, tiles, partials, tiles * partials, side, filled)

    def _panel_seconds(
        self, sliced: Sliced, tile: Named, panel: Named, grid: _Grid
    ) -> float:
        """Return the time that a task's kernels take over one panel."""
        seconds = sliced.seconds
        if sliced.halved and all(panel[x] == tile[x] for x in self.stage_ir.swap):
            seconds *= time.symmetric_share(grid.diagonal)
        return seconds + time.meeting_seconds(seconds, self.machine.team)

    def _writing(self, spans: Named, tiles: int) -> tuple[float, int]:
        """Return the seconds to write one tile's results, and the bytes that leave."""
        stage_ir, seconds, written = self.stage_ir, 0.0, 0
        mirrored = any(spans[x] < stage_ir.size[x] for x in stage_ir.swap)
        for result in stage_ir.results:
            nbytes = prod([spans[x] for x in result.output]) * result.dtype.itemsize
            if mirrored and result.sink.kind != "driver":
                nbytes *= 2
            runs, sink = self._runs(result, spans), result.sink
            seconds += time.writing_seconds(sink, nbytes, runs, self.machine, tiles)
            if result.sink.kind in ("stored", "driver"):
                written += nbytes
        return seconds, written

    def _sides(self, model: SliceModel, tile: Named) -> tuple[Named, Sliced]:
        """Return an epilogue's panel, which is the tile, and its slices."""
        size, kept = self.stage_ir.size, self.stage_ir.parallel
        knobs = model.nest_builder.knobs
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
        """Return the number of contiguous runs in a tile of a dense array."""
        output, size = result.output, self.stage_ir.size
        cut = [n for n, label in enumerate(output) if spans[label] < size[label]]
        return prod(spans[x] for x in output[: cut[-1]]) if cut else 1
