"""The two ways to add a tile's partial sums a band at a time, and not in a tree.

In a *ring*, each band passes from partial to partial, and the last worker writes them
all. That takes the least memory. In a *reduce-scatter*, each worker adds one band of
all the partials and writes it, so that all their links are busy at once.
"""

from __future__ import annotations

from collections.abc import Mapping
from math import inf
from typing import NamedTuple

from contractile.contraction import Label
from contractile.partition.cost import memory
from contractile.partition.lowering.loop_nest import LoopNestBuilder
from contractile.partition.request import Machine

_RING_PARTS = 8, 16, 32, 64, 128


class Bands(NamedTuple):
    """How a tile is cut into bands."""

    label: Label
    length: int
    number: int
    share: float
    """That of the tile in one band."""


def for_ring(
    nest: LoopNestBuilder,
    machine: Machine,
    tile: Mapping[Label, int],
    task: memory.Footprint,
    partials: int,
    tree_bytes: int,
) -> Bands | None:
    """Return the bands of a ring if a tree, which takes ``tree_bytes``, does not fit.

    They are the longest that fit, or else the shortest.
    """
    if not (machine.seated and 1 < partials <= machine.slots):
        return None
    found, to_beat = None, inf if machine.options.ring_reduction else tree_bytes
    for count in _RING_PARTS:
        if bands := _cut(nest, tile, count):
            nbytes = memory.ring_bytes(task, machine, partials, bands.share)
            if to_beat > max(nbytes, machine.memory):
                found, to_beat = bands, nbytes
    return found


def for_scatter(
    nest: LoopNestBuilder,
    machine: Machine,
    tile: Mapping[Label, int],
    tiles: int,
    partials: int,
) -> Bands | None:
    """Return the bands of a reduce-scatter, if each task can be given a worker of its
    own, and can write a part of the results."""
    stage_ir = nest.stage_ir
    if (
        partials == 1
        or tiles * partials > machine.workers
        or not machine.all_running
        or stage_ir.selects
        or stage_ir.fetches
        or any(x.sink.kind != "stored" for x in stage_ir.results)
    ):
        return None
    return _cut(nest, tile, partials)


def _cut(nest: LoopNestBuilder, tile: Mapping[Label, int], most: int) -> Bands | None:
    """Cut a tile into at least two bands of whole cells, if that can be done."""
    stage_ir = nest.stage_ir
    cells = {x: stage_ir.cell(x) for x in stage_ir.parallel if x not in nest.whole}
    if stage_ir.mirror or not cells:
        return None
    label = max(cells, key=lambda x: tile[x] // cells[x])
    side, cell = tile[label], cells[label]
    length = -(-side // (most * cell)) * cell
    if length >= side:
        return None
    return Bands(label, length, -(-side // length), length / side)
