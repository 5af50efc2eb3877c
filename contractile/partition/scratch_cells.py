"""Cells for an intermediate in scratch storage that suit its writers and its readers.

On several hosts or an object store, one task must write each cell, and a reader gets
whole cells. The usual squarish cells leave few tiles to a stage that needs some axes
whole. So the planner first tiles the stages as if any box could be written and read,
and then takes as a cell what one writer has in common with one reader.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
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
_GROWTH = 1.05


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
            written = tuple(axis[0] for axis in stage.chunks(n))
            tiles, panels = zip(*reads[node], strict=True)
            common = _grown(node, [written, *tiles], plan.machine.workers)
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


def _grown(node: Node, tiles: Sequence[Shape], workers: int) -> list[int]:
    """Return what the stages' tiles have in common, or more if that is too small.

    A stage's tiles then grow with the cell. That falls on the stage that has the most,
    and goes on until they give no worker more than the others.
    """

    def count(cell: Sequence[int], tile: Shape) -> int:
        sides = zip(node.shape, cell, tile, strict=True)
        return prod(ceil(n / max(x, y)) for n, x, y in sides)

    def steps(cell: list[int], tile: Shape) -> Iterator[list[int]]:
        """Yield the cells that leave a stage fewer tiles along one axis."""
        for axis, length in enumerate(node.shape):
            if fewer := ceil(length / max(cell[axis], tile[axis])) - 1:
                side = ceil(length / max(1, int(fewer / _GROWTH + 1 / 2)))
                yield [*cell[:axis], side, *cell[axis + 1 :]]

    cell = [min(sides) for sides in zip(*tiles, strict=True)]
    while prod(cell) * node.dtype.itemsize < min(_LEAST_BYTES, node.nbytes):
        tile = max(tiles, key=partial(count, cell))
        cell = max(
            steps(cell, tile), key=partial(count, tile=tile), default=[*node.shape]
        )
    for tile in tiles:
        most = count(cell, tile) // workers * workers
        while 0 < most < count(cell, tile) < count(tile, tile):
            counted = [(count(x, tile), x) for x in steps(cell, tile)]
            cell = max(counted, key=lambda x: (x[0] <= most, x[0]))[1]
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
