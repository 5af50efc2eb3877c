"""What one task does: read panels, run the kernels, keep its sum safe, write a tile."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import product
from math import inf, prod
from typing import Any

import numpy as np

from contractile.buffers import allocate
from contractile.contraction import Region, Term
from contractile.graph.arrays import ArrayTarget, BlockSource, index_of
from contractile.graph.inputs import read_block
from contractile.graph.panels import Panels, bare_view, region_of
from contractile.kernels import SliceLoop, Workspace, copy
from contractile.kernels.special import aligned
from contractile.partition import Stage
from contractile.recipe import Box, padded_row
from contractile.scheduler_config import single_threaded_blas
from contractile.storage import (
    Journal,
    Partial,
    Source,
    Target,
    extent,
    intersect,
    subtract,
)
from contractile.storage.regions import batches, volume, within


class StoppingError(Exception):
    """A task has saved its work and given up, because the job was asked to stop."""


class Watch:
    """A task's line to the driver. In a result's own graph it leads nowhere."""

    interval: float = inf
    """Seconds between saves of a running sum."""

    def running(self) -> AbstractContextManager[object]:
        return nullcontext()

    def await_room(self) -> None:
        """Wait until the driver has fetched enough of this worker's earlier tiles."""
        return

    def advance(self, flops: float) -> None:
        return

    def stopping(self) -> bool:
        return False


@dataclass(frozen=True)
class Tile:
    """One tile of a stage's result, and what earlier runs have left of it."""

    stage: Stage
    box: Box
    """Its extent along the labels that are kept."""
    watch: Watch
    journal: Journal | None = None
    finished: tuple[Region, ...] = ()
    partials: tuple[Partial, ...] = ()

    @property
    def region(self) -> Region:
        return region_of(self.stage.work.output, self.box)

    @property
    def kept(self) -> Region:
        return region_of(self.stage.work.kept, self.box)

    @property
    def parts(self) -> list[Region]:
        """The regions that are left to write, without their mirror images."""
        return subtract(self.region, self.finished)

    @property
    def marks(self) -> list[Region]:
        """What it enters in the journal."""
        if mirrored(self.stage, self.region) == self.region:
            return self.parts
        return [x for part in self.parts for x in (part, mirrored(self.stage, part))]

    def is_written(self) -> bool:
        """Dask runs again every task that a lost worker ran, even one that wrote."""
        return self.journal is not None and self.journal.has_mark(self.marks)


def sum_key(stage: Stage) -> str:
    """Partial sums fit any stage with the same inputs and labels, however it is cut."""
    return f"{stage.key} by {stage.equation}"


def mirrored(stage: Stage, region: Region) -> Region:
    spans = dict(zip(stage.work.output, region, strict=True))
    return tuple(spans[stage.work.mirror.get(x, x)] for x in stage.work.output)


def mirror_block(stage: Stage, block: np.ndarray) -> np.ndarray:
    output, mirror = stage.work.output, stage.work.mirror
    return block.transpose([output.index(mirror.get(x, x)) for x in output])


def write_image(
    stage: Stage, target: Target, tile: Region, part: Region, values: np.ndarray
) -> None:
    """Write the mirror image of part of a tile, unless the tile is its own image."""
    if mirrored(stage, tile) != tile:
        target.write(mirrored(stage, part), mirror_block(stage, values))


def write_blocks(source: BlockSource, target: Target, region: Region) -> None:
    values = source.view(region)
    target.write(region, read_block(source, region) if values is None else values)


def whole_tile(
    tile: Tile, target: Target | None, sources: Sequence[Any], *after: object
) -> np.ndarray | None:
    """Compute a tile and write it or, with no target, return it."""
    work = tile.stage.work
    box = {**tile.box, **{label: (0, work.size[label]) for label in work.summed}}
    if tile.is_written():
        return None
    with _running(tile, last=True):
        in_place = isinstance(target, ArrayTarget) and target.dtype == work.dtype
        if isinstance(target, ArrayTarget) and in_place:
            values = target.array[index_of(tile.region)]
            total = bare_view(values, work.output, work.size)
        elif target is not None and tile.stage.recipe.writes_rows:
            *others, width = extent(tile.kept)
            total = allocate((*others, padded_row(width, work.dtype)), work.dtype)
            total = total[..., :width]
        else:
            total = allocate(extent(tile.kept), work.dtype)
        _accumulate(tile, box, sources, total, alone=True)
        return _finish(
            tile, target, sources[len(work.inputs) :], total, [box], in_place
        )


def share(
    tile: Tile, box: Box, sources: Sequence[Any], *after: object
) -> np.ndarray | None:
    """One task's part of a tile's sum, or None if the tile has been written."""
    if tile.is_written():
        return None
    with _running(tile, last=False):
        total = allocate(extent(tile.kept), tile.stage.work.dtype)
        _accumulate(tile, box, sources, total, alone=False)
        return total


def add(first: np.ndarray | None, second: np.ndarray | None) -> np.ndarray | None:
    """Into a new array, since Dask may hand the parts to a retried task again."""
    if first is None or second is None:
        return None
    return np.add(first, second, out=allocate(first.shape, first.dtype))


def last_sum(
    tile: Tile,
    target: Target | None,
    bias: Sequence[Source],
    boxes: Sequence[Box],
    *parts: np.ndarray | None,
) -> np.ndarray | None:
    with _running(tile, last=True):
        if (total := add(*parts)) is None:
            return None
        return _finish(tile, target, bias, total, boxes, False)


@contextmanager
def _running(tile: Tile, last: bool) -> Iterator[None]:
    if last and tile.stage.work.sink.kind == "driver":
        tile.watch.await_room()
    with tile.watch.running(), single_threaded_blas(), np.errstate(all="ignore"):
        if tile.watch.stopping():
            raise StoppingError
        yield


def _accumulate(
    tile: Tile, box: Box, sources: Sequence[Any], total: np.ndarray, alone: bool
) -> None:
    """Put into ``total`` the work in ``box`` that no earlier run has done."""
    stage, work, watch = tile.stage, tile.stage.work, tile.watch
    if not work.links:
        total[...] = 0
        return
    labels = tuple(sorted(work.labels))
    holes = [hole for partial in tile.partials for hole in partial.boxes]
    for region in tile.finished:
        holes.append(
            region_of(labels, box | dict(zip(work.output, region, strict=True)))
        )
    pieces = subtract(region_of(labels, box), holes)
    workspace = Workspace()
    loop, panels = SliceLoop(stage.recipe, workspace), Panels(stage, sources, workspace)
    weight = work.flops / prod(work.size[label] for label in labels)
    weight *= 1 if mirrored(stage, tile.region) == tile.region else 2
    done: list[Region] = []
    began = saved = time.monotonic()

    def save() -> None:
        if tile.journal is not None and done:
            done[:] = [
                x for piece in pieces for x in subtract(piece, subtract(piece, done))
            ]
            tile.journal.save_partial(
                sum_key(stage), _name(box), tile.kept, done, total
            )

    for number, piece in enumerate(pieces):
        spans = dict(zip(labels, piece, strict=True))
        for panel in _panels(stage, spans):
            stopping = bool(done) and watch.stopping()
            if stopping or time.monotonic() - saved > watch.interval:
                save()
                saved = time.monotonic()
            if stopping:
                raise StoppingError
            later = any(number or panel[x][0] > spans[x][0] for x in work.summed)
            out = total[within(region_of(work.kept, panel), tile.kept)]
            loop.run(panels.fetches(panel), panel, out, add=later)
            done.append(region_of(labels, panel))
            watch.advance(weight * volume(done[-1]))
    # Only memory holds a finished share until the others are ready.
    if not alone and time.monotonic() - began > watch.interval / 30:
        save()


def _panels(stage: Stage, box: Box) -> Iterator[Box]:
    labels = stage.work.labels
    spans = (
        [
            (at, min(at + stage.panel[x], box[x][1]))
            for at in range(*box[x], stage.panel[x])
        ]
        for x in labels
    )
    return (dict(zip(labels, each, strict=True)) for each in product(*spans))


def _finish(
    tile: Tile,
    target: Target | None,
    bias: Sequence[Source],
    total: np.ndarray,
    boxes: Sequence[Box],
    in_place: bool,
) -> np.ndarray | None:
    stage, work, region = tile.stage, tile.stage.work, tile.region
    for partial in tile.partials:
        _add_saved(partial, total, tile.kept)
    if work.bias is not None:
        _add_bias(tile, work.bias.term, bias[0], total)
    values = total[
        (*(slice(None) if x in work.kept else None for x in work.output), ...)
    ]
    if values.dtype != work.result_dtype:
        rounded = allocate(values.shape, work.result_dtype)
        copy(rounded, values)
        values = rounded
    if target is None:
        return values
    for part in tile.parts:
        if not in_place:
            target.write(part, values[within(part, region)])
        write_image(stage, target, region, part, values[within(part, region)])
    if tile.journal is not None:
        tile.journal.mark(tile.marks)
        tile.journal.drop_partials(sum_key(stage), [_name(box) for box in boxes])
    return None


def _add_saved(partial: Partial, total: np.ndarray, region: Region) -> None:
    common = intersect(partial.region, region)
    for piece in () if common is None else batches(common, (1,) * len(region), 2**16):
        saved = np.empty(extent(piece), total.dtype)
        origins = (start for start, _ in partial.region)
        local = tuple((a - x, b - x) for (a, b), x in zip(piece, origins, strict=True))
        partial.source.read(local, saved)
        copy(total[within(piece, region)], saved, add=True)


def _add_bias(tile: Tile, term: Term, source: Source, total: np.ndarray) -> None:
    work, region = tile.stage.work, region_of(term, tile.box)
    bias = allocate(extent(region), source.dtype)
    source.read(region, bias)
    bias = bare_view(bias.astype(work.result_dtype, copy=False), term, work.size)
    labels = tuple(label for label in term if label in work.kept)
    np.add(total, aligned(bias, labels, work.kept), out=total)


def _name(box: Box) -> str:
    return str(sorted(box.items()))
