"""An intermediate for an output whose chunks lie across those of its source.

A tile must hold whole chunks of the output, and storage delivers whole chunks of the
source. If a map at each time is to become a time series at each place, no tile that
fits has both, and each reads nearly all of the source. Two stages avoid that. The first
has tiles of whole source chunks, and writes them to scratch storage in cells that are
small both ways. The second gathers those cells into whole chunks of the output.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from contractile.contraction import Shape
from contractile.ir import Call, Map, Node, Slot, astype
from contractile.partition.request import Layout, Sink
from contractile.partition.stage import Stage
from contractile.partition.virtual.base import read_unit
from contractile.storage.regions import largest_divisor

_MOST_PASSES = 2
# A stage of this many seconds is worth another plan, whatever that may gain.
_LONG_SECONDS = 60
# Smaller tiles would make very many cells, and save little memory.
_LEAST_ROOM = 2**21
# A task holds its tile as it is read, after any maps, and as it is written.
_TILE_COPIES = 4


def is_bound_by_cells(stage: Stage) -> bool:
    """Tell whether a long stage reads its inputs again, with tiles that cannot be any
    narrower, for the cells of its results."""
    stage_ir = stage.stage_ir
    cells = {x: min(stage_ir.cell(x), stage_ir.size[x]) for x in stage_ir.parallel}
    is_narrowest = any(1 < n == stage.tile.get(x) for x, n in cells.items())
    return is_narrowest and stage.seconds > _LONG_SECONDS and rereads(stage)


def rereads(stage: Stage) -> bool:
    """Tell whether a stage reads more than it would with an intermediate."""
    layouts = ((x.shape, x.layout) for x in stage.stage_ir.inputs)
    once = sum(
        prod(shape) * x.dtype.itemsize * x.spread
        for shape, x in layouts
        if x.home == "stored"
    )
    return stage.bytes_read > _MOST_PASSES * once


def copy_of(node: Node) -> Node:
    """Return another node with the same values, which a stage of its own can store."""
    return Map(node.shape, node.dtype, (node,), Call(astype, (Slot(0), node.dtype)))


def intermediate_cells(node: Node, source: Layout, sink: Sink, room: int) -> Shape:
    """Choose cells that divide both stages' tiles, if a task has ``room`` bytes."""
    itemsize = max(node.dtype.itemsize, source.dtype.itemsize)

    def points(overhead: int) -> int:
        return max(room - overhead, _LEAST_ROOM) // (_TILE_COPIES * itemsize)

    reads = tuple(map(min, read_unit(node, source, {}, source.gap), node.shape))
    writes = tuple(map(min, sink.cells, node.shape))
    first = _grown(reads, writes, points(source.overhead))
    second = _grown(writes, reads, points(sink.overhead))
    cells = []
    for length, read, write, a, b in zip(
        node.shape, reads, writes, first, second, strict=True
    ):
        # The first stage's tiles are whole cells, and must not cut a source chunk.
        if read > write and read < length:
            divisor = largest_divisor(read, b)
            b = divisor if 4 * divisor >= b else b
        cells.append(min(a, b))
    return tuple(cells)


def _grown(unit: Shape, goal: Sequence[int], points: int) -> list[int]:
    """Repeat a box until it covers the goal or has so many points, last axes first."""
    sides = list(unit)
    for axis in reversed(range(len(sides))):
        wanted = -(-goal[axis] // unit[axis])
        steps = -(-wanted // max(1, points // prod(sides)))
        sides[axis] *= -(-wanted // steps)
    return sides
