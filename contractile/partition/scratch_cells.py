"""Cells for an intermediate in scratch storage that suit its writers and its readers.

On several hosts or an object store, one task must write each cell, and a reader gets
whole cells. The usual squarish cells leave few tiles to a stage that needs some axes
whole. So the planner first tiles the stages as if any box could be written and read,
and then takes as a cell what one writer has in common with one reader.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import ceil, prod

from contractile.contraction import Shape
from contractile.ir import Node
from contractile.partition.pipeline import Pipeline
from contractile.partition.stage import Stage
from contractile.recipe import Read
from contractile.storage.regions import largest_divisor

# A cell is a file or an object. A smaller one takes longer to make than to fill, and a
# task has no room beside its plan for a larger one.
_LEAST_BYTES, _MOST_BYTES = 2**18, 2**22
_GROWTH = 1.2


def cells_in_scratch(plan: Pipeline) -> dict[Node, Shape]:
    """Return the cells of each intermediate that a plan puts in scratch storage."""
    return {x: stage.stage_ir.results[n].sink.cells for x, stage, n in _writes(plan)}


def fitted_cells(plan: Pipeline) -> dict[Node, Shape]:
    """Choose cells for the intermediates in scratch storage that stages read as such,
    and not through a virtual source."""
    reads: dict[Node, list[tuple[Shape, Shape]]] = defaultdict(list)
    for node, tile, panel in _reads(plan):
        reads[node].append((tile, panel))
    found = {}
    for node, stage, n in _writes(plan):
        if node in reads and node.ndim:
            written = [axis[0] for axis in stage.chunks(n)]
            tiles, panels = zip(*reads[node], strict=True)
            common = _grown(node, list(map(min, written, *tiles)))
            for tile in (written, *tiles):
                common = _in_full_waves(node, common, tile, plan.machine.workers)
            found[node] = _shrunk(node, common, list(map(min, common, *panels)))
    return found


def _writes(plan: Pipeline) -> Iterator[tuple[Node, Stage, int]]:
    """Yield each intermediate in scratch storage, its stage and its number there."""
    for stage, bindings in zip(plan.stages, plan.bindings, strict=True):
        for n, node in enumerate(bindings.results):
            if stage.keepings[n] == "scratch":
                yield node, stage, n


def _reads(plan: Pipeline) -> Iterator[tuple[Node, Shape, Shape]]:
    """Yield each input of each stage, with the sides of its tile and of its panel."""
    for stage, bindings in zip(plan.stages, plan.bindings, strict=True):
        for step in stage.recipe.steps:
            if isinstance(step, Read):
                node = bindings.inputs[step.source]
                axes = list(zip(step.term, node.shape, strict=True))
                tile, panel = (
                    tuple(lengths.get(x, n) if x else n for x, n in axes)
                    for lengths in (stage.tile, stage.panel)
                )
                yield node, tile, panel


def _grown(node: Node, cell: list[int]) -> list[int]:
    """Lengthen a cell until it is worth a file, along the axes that have most cells."""
    while prod(cell) * node.dtype.itemsize < min(_LEAST_BYTES, node.nbytes):
        counts = [ceil(n / side) for n, side in zip(node.shape, cell, strict=True)]
        axis = counts.index(max(counts))
        cell[axis] = ceil(node.shape[axis] / max(1, int(counts[axis] / _GROWTH)))
    return cell


def _in_full_waves(
    node: Node, cell: list[int], tile: Sequence[int], workers: int
) -> list[int]:
    """If a cell has outgrown a stage's tiles, lengthen it a little more, until the
    tiles that are left give no worker more than the others."""

    def tiles(cell: Sequence[int]) -> int:
        sides = map(max, cell, tile)
        return prod(ceil(n / side) for n, side in zip(node.shape, sides, strict=True))

    def longer(axis: int) -> list[int]:
        length = node.shape[axis]
        fewer = max(1, ceil(length / max(cell[axis], tile[axis])) - 1)
        return [ceil(length / fewer) if n == axis else x for n, x in enumerate(cell)]

    most = tiles(cell) // workers * workers
    while 0 < most < tiles(cell) < tiles(tile):
        steps = [x for x in map(longer, range(node.ndim)) if tiles(x) < tiles(cell)]
        cell = max(steps, key=lambda x: (tiles(x) <= most, tiles(x)))
    return cell


def _shrunk(node: Node, cell: list[int], panel: list[int]) -> Shape:
    """Divide a cell so that panels do not cut it, and until it is small enough."""
    least, most = (x // node.dtype.itemsize for x in (_LEAST_BYTES, _MOST_BYTES))

    def divided(axis: int, longest: int) -> int:
        is_whole = cell[axis] == node.shape[axis]  # The last cell may then be shorter.
        return longest if is_whole else largest_divisor(cell[axis], longest)

    for axis, length in enumerate(panel):
        if prod(cell) // cell[axis] * divided(axis, length) >= least:
            cell[axis] = divided(axis, length)
    for axis in range(node.ndim):
        if (parts := ceil(prod(cell) / most)) > 1:
            cell[axis] = divided(axis, max(1, cell[axis] // parts))
    return tuple(cell)
