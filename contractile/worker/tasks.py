"""What one task does: read panels, run the kernels, keep its totals safe, write."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain, pairwise, product
from typing import Any

import numpy as np

from contractile.buffers import allocate
from contractile.contraction import Region
from contractile.kernels import SliceLoop, TileState, Workspace, interrupts
from contractile.kernels.interrupts import StoppingError
from contractile.partition import Stage
from contractile.recipe import Box
from contractile.scheduler_config import single_threaded_blas
from contractile.storage import Source, Target, extent, subtract
from contractile.storage.regions import volume, within
from contractile.worker import accumulators, meters
from contractile.worker.arrays import (
    ArrayTarget,
    BlockSource,
    Grid,
    bare_view,
    index_of,
    read_block,
)
from contractile.worker.checkpoints import Checkpointer, checkpoint_name
from contractile.worker.panels import Panels, region_of
from contractile.worker.selections import Found
from contractile.worker.teams import team_for
from contractile.worker.tiles import Tile, Watch, write_image

States = list[Any]


def write_blocks(source: BlockSource, target: Target, region: Region) -> None:
    values = source.view(region)
    target.write(region, read_block(source, region) if values is None else values)


def whole_tile(
    tile: Tile,
    targets: Sequence[Any],
    after: Sequence[Any],
    sources: Sequence[Any],
    *_: object,
) -> Any:
    """Compute a tile. Write the results that have a target, and return the others."""
    if tile.is_written():
        return None
    # Its buffers must be gone before the next task gets its threads.
    with _running(tile, last=True, reads=True):
        return _whole_tile(tile, targets, after, sources)


def _whole_tile(
    tile: Tile, targets: Sequence[Any], after: Sequence[Any], sources: Sequence[Any]
) -> Any:
    stage_ir = tile.stage.stage_ir
    box = tile.whole_box
    direct = stage_ir.is_direct and isinstance(targets[0], ArrayTarget)
    if direct:
        values, labels = _bare(tile, 0, targets[0].array[index_of(tile.region(0))])
        states: States = [
            (accumulators.turned(values, labels, stage_ir.accumulators[0].labels),)
        ]
    else:
        padded = stage_ir.in_one_array and tile.stage.recipe.writes_rows
        states = _new_states(tile, targets, padded and targets[0] is not None)
    _accumulate(tile, box, sources, states, direct, alone=True)
    return _finish(tile, targets, after, states, [box], direct)


def partial_totals(
    tile: Tile,
    final_bands: Sequence[Tile],
    box: Box,
    targets: Sequence[Any],
    sources: Sequence[Any],
    *_: object,
) -> States | None:
    """Compute one task's part of a tile's totals.

    Return None if the tile has been written already, which its ``final_bands`` show:
    the last one if they are written in order, and otherwise all of them.
    """
    if all(band.is_written() for band in final_bands):
        return None
    with _running(tile, last=False, reads=True):
        states = _new_states(tile, targets, False)
        _accumulate(tile, box, sources, states, False, alone=False)
        return states


def band_of(tile: Tile, band: Box, states: States | None, *_: object) -> States | None:
    """Return views of one band of a partial."""
    return states and accumulators.part_of(tile.stage.stage_ir, states, tile.box, band)


def add(tile: Tile, first: States | None, second: States | None) -> States | None:
    with tile.watch.running(tile.stage.threads), np.errstate(all="ignore"):
        return _added(tile, first, second)


def _added(tile: Tile, first: States | None, second: States | None) -> States | None:
    if first is None or second is None:
        return None
    return accumulators.added(tile.stage.stage_ir, tile.box, first, second)


def last_sum(
    tile: Tile,
    targets: Sequence[Any],
    after: Sequence[Any],
    boxes: Sequence[Box],
    *parts: States | None,
) -> Any:
    """Add the last two partials of a tile, and finish it as ``whole_tile`` does."""
    with _running(tile, last=True):
        states = _added(tile, *parts)
        found = states and _finish(tile, targets, after, states, boxes, False)
        del states  # before the next task gets its threads
        return found


def one_of(values: Sequence[Any], number: int, watch: Watch | None) -> Any:
    """Pick one result of a tile. With a ``watch``, the driver will fetch it."""
    if watch is not None:
        watch.hold()
    return values[number]


@contextmanager
def _running(tile: Tile, last: bool, reads: bool = False) -> Iterator[None]:
    """Hold the threads for a task that ``reads`` inputs or finishes a tile ``last``."""
    results = tile.stage.stage_ir.results
    if last and any(x.sink.kind == "driver" for x in results):
        tile.watch.await_room(hold=len(results) == 1)
    running = tile.watch.running(tile.stage.threads, reads and tile.stage.queued)
    with running, single_threaded_blas(), np.errstate(all="ignore"):
        _stop_if_asked(tile)
        yield
        if last and (meter := meters.CURRENT.get()).is_on:
            points = volume(tile.parallel) - sum(map(volume, tile.left.finished))
            meter.written(points * tile.point_share(tile.stage.stage_ir.parallel))


def _stop_if_asked(tile: Tile) -> None:
    if tile.watch.stopping():
        raise StoppingError


def _new_states(tile: Tile, targets: Sequence[Any], padded: bool) -> States:
    stage_ir = tile.stage.stage_ir
    if stage_ir.selects:
        sizes = stage_ir.op(stage_ir.accumulators[0].slot).sizes
        return [Found(sizes, tile.stage.room, targets[0])]
    return list(accumulators.new_states(stage_ir, tile.box, padded))


def _accumulate(
    tile: Tile,
    box: Box,
    sources: Sequence[Any],
    states: States,
    direct: bool,
    alone: bool,
) -> None:
    """Put into ``states`` the work in ``box`` that no earlier run has done."""
    stage, stage_ir, watch = tile.stage, tile.stage.stage_ir, tile.watch
    labels = tuple(sorted(box))
    holes = tile.done_before(box)
    pieces = subtract(region_of(labels, box), holes)
    # Where it can, the first slice overwrites what it finds, which saves a pass.
    overwriting = len(stage_ir.accumulators) == 1 and not holes
    if not (overwriting or direct):
        accumulators.touch(stage_ir, states)
    if not overwriting or tile.checkpoints is not None:
        accumulators.reset(stage_ir, states)
    out = [
        TileState(
            state,
            tuple(
                at
                for at, _ in accumulators.spans_of(
                    stage_ir, accumulator.labels, tile.box
                )
            ),
        )
        for accumulator, state in zip(stage_ir.accumulators, states, strict=True)
    ]
    progress = Checkpointer(tile, box, pieces, states)
    meter = meters.CURRENT.get()
    share = tile.point_share(labels) if meter.is_on else 0.0
    returned = stage_ir.results[0].dtype.itemsize * (
        direct and stage.keepings[0] == "output"
    )
    boxes = [dict(zip(labels, piece, strict=True)) for piece in pieces]
    with team_for(stage, sources, watch.idle_bytes) as team:
        if meter.is_on and meters.reads_remotely(stage):
            nbytes = team.panels.measure_with(meter, _panels(stage, boxes))
            meter.expect(share * sum(map(volume, pieces)), nbytes)
        for panel, following in pairwise(chain(_panels(stage, boxes), [None])):
            assert panel is not None
            progress.between_panels()
            later = any(panel[x][0] > box[x][0] for x in stage_ir.summed)
            if returned and not later:  # before another thread can count its pages
                watch.returned(volume(region_of(stage_ir.parallel, panel)) * returned)
            meter.turn_to("reading")
            team.panels.move_to(panel, following)
            first = not (later or holes)
            for part in progress.parts_of(panel, first):
                progress.between_panels()
                meter.begin(share and share * volume(region_of(labels, part)))
                with progress.adding(part, first):
                    team.run(part, out, later or not overwriting)
                meter.computed()
    progress.end(alone)


def _panels(stage: Stage, boxes: Sequence[Box]) -> Iterator[Box]:
    for box in boxes:
        spans = (
            [(at, min(at + side, box[x][1])) for at in range(*box[x], side)]
            for x, side in stage.panel.items()
        )
        for each in product(*spans):
            yield dict(zip(stage.panel, each, strict=True))


def _finish(
    tile: Tile,
    targets: Sequence[Any],
    after: Sequence[Sequence[Source]],
    states: States,
    boxes: Sequence[Box],
    direct: bool,
) -> Any:
    stage, stage_ir = tile.stage, tile.stage.stage_ir
    if stage_ir.selects:
        return states[0]
    for saved in tile.left.partials:
        accumulators.add_saved(stage_ir, saved, states, tile.parallel)
    meters.CURRENT.get().turn_to("writing")
    returned = []
    for number, (result, target) in enumerate(
        zip(stage_ir.results, targets, strict=True)
    ):
        finals = [
            accumulators.final(stage_ir, stage_ir.accumulators[n], states[n])
            for n in result.accumulators
        ]
        values = accumulators.turned(finals[0], result.terms[0], result.output)
        if result.epilogue is not None:
            if not stage_ir.in_one_array:
                values = allocate(values.shape, result.dtype)
            # Interrupting an epilogue would lose all the work on its tile.
            resumable = tile.checkpoints is not None
            with interrupts.current().deferred() if resumable else nullcontext():
                _epilogue(tile, number, finals, after[number], values)
        region = tile.region(number)
        values = values[
            (
                *(slice(None) if stage_ir.size[x] > 1 else None for x in result.output),
                ...,
            )
        ]
        returned.append(values if target is None else None)
        if result.sink.remote and number == len(targets) - 1 and len(boxes) == 1:
            _upload_aside(tile, states, [*finals, values, *returned])
        for part in () if target is None else tile.parts(number):
            if not direct:
                target.write(part, values[within(part, region)])
            write_image(stage, target, region, part, values[within(part, region)])
        if stage.keepings[number] == "output" and isinstance(target, ArrayTarget):
            tile.watch.returned(values.nbytes * (tile.has_image + (not direct)))
        if (journal := tile.journals[number]) is not None:
            journal.mark(tile.marks(number))
    drop_checkpoints(tile, boxes)
    return returned if len(returned) > 1 else returned[0]


def drop_checkpoints(tile: Tile, boxes: Sequence[Box], *_: object) -> None:
    """Remove the saved totals of a written tile, whose partials had these boxes."""
    if tile.checkpoints is not None and None not in tile.journals:
        journal, key = tile.checkpoints
        journal.drop_partials(key, [checkpoint_name(box) for box in boxes])


def _upload_aside(tile: Tile, states: States, others: Sequence[Any]) -> None:
    """Offer a task's threads to the next, while its last result goes to a store."""
    stage_ir = tile.stage.stage_ir
    if all(x.layout.home != "tasks" for x in stage_ir.inputs):  # Dask would hold those.
        totals = [x for state in states for x in state]
        made = (x for x in others if x is not None)
        held = totals + [x for x in made if not _lies_in(x, totals)]
        overhead = stage_ir.results[-1].sink.overhead
        tile.watch.uploading(sum(x.nbytes for x in held) + overhead)


def _lies_in(array: np.ndarray, others: Sequence[np.ndarray]) -> bool:
    return any(np.may_share_memory(array, x) for x in others)


def _epilogue(
    tile: Tile,
    number: int,
    finals: Sequence[np.ndarray],
    sources: Sequence[Source],
    out: np.ndarray,
) -> None:
    stage_ir, recipe = tile.stage.stage_ir, tile.stage.epilogues[number]
    result = stage_ir.results[number]
    assert recipe is not None and result.epilogue is not None
    labels = [label for label in result.output if stage_ir.size[label] > 1]
    box = dict(
        zip(
            labels,
            accumulators.spans_of(stage_ir, tuple(labels), tile.box),
            strict=True,
        )
    )
    given: list[Any] = []
    for values, term, each in zip(
        finals, result.terms, result.epilogue.inputs, strict=False
    ):
        spans = iter(region_of(term, box))
        region = [next(spans) if length > 1 else (0, 1) for length in each.shape]
        grid = Grid([(start, stop - start) for start, stop in region])
        block = values.reshape(extent(tuple(region)), copy=False)
        given.append(BlockSource(grid, values.dtype, {(1,) * len(region): block}))
    workspace, accumulator = Workspace(), result.epilogue.accumulators[0]
    panels = Panels(recipe, [*given, *sources])
    panels.move_to(box)
    state = (accumulators.turned(out, labels, accumulator.labels),)
    total = TileState(state, tuple(box[label][0] for label in accumulator.labels))
    with panels.streaming():
        loop = SliceLoop(recipe, workspace)
        loop.run_epilogue(partial(panels.fetch, workspace), box, total)
    panels.check()


def _bare(tile: Tile, number: int, values: np.ndarray) -> tuple[np.ndarray, list[str]]:
    stage_ir = tile.stage.stage_ir
    term = [
        x if stage_ir.size[x] > 1 else None for x in stage_ir.results[number].output
    ]
    return bare_view(values, term), [label for label in term if label is not None]
