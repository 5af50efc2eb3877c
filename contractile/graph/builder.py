"""From a plan to Dask tasks."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any, cast

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias, DataNode, List, Task, TaskRef

from contractile.buffers import allocate
from contractile.contraction import Region, Shape, Term
from contractile.graph import tasks
from contractile.graph.arrays import ArraySource, ArrayTarget, Chunks, Grid, delivered
from contractile.graph.earlier import Earlier
from contractile.graph.expressions import ExpressionSource
from contractile.graph.inputs import read_block
from contractile.graph.operands import Blocks, Narrow, Operand, Readable, Result, Sparse
from contractile.graph.panels import region_of
from contractile.graph.program import Program
from contractile.graph.tasks import Tile, Watch
from contractile.partition import Origin, Plan, Stage
from contractile.recipe import Box
from contractile.storage import Journal, Source, Target

Handle = Callable[[Region], Any]
"""Gives the task argument that becomes a source holding at least this region."""


@dataclass(frozen=True)
class Destination:
    """Where a stage writes, and how later stages read that."""

    target: Target
    journal: Journal | None = None
    source: Source | None = None
    complete: bool = False


def blocks_handle(grid: Grid, dtype: np.dtype, key: Callable[[Any], Any]) -> Handle:
    def handle(region: Region) -> Task:
        indices = tuple(grid.touching(region))
        blocks = (TaskRef(key(index)) for index in indices)
        return Task(None, delivered, grid, dtype, indices, *blocks)

    return handle


def held_handle(key: Any) -> Handle:
    """For a source that is the value of a key."""
    return lambda _: TaskRef(key)


def direct_handle(source: Source) -> Handle:
    """For a source that is only a path, and goes in each task."""
    return lambda _: source


def writing_graph(blocks: Blocks, target: Target) -> tuple[dict[Any, Any], list[Any]]:
    """Tasks that write persisted blocks where they lie, and their keys."""
    chunks = blocks.chunks
    if max(target.cells, default=1) > 1:  # Blocks of uneven lengths are regrouped.
        chunks = normalize_chunks(target.cells, blocks.shape)
    grid, name = Grid(chunks), f"stage-{uuid.uuid4().hex}"
    handle = blocks_handle(blocks.grid, blocks.dtype, blocks.key)
    writes = {
        (name, *x): Task(
            (name, *x),
            tasks.write_blocks,
            handle(grid.region(x)),
            target,
            grid.region(x),
        )
        for x in grid
    }
    return {**blocks.graph.layers[blocks.name], **writes}, list(writes)


class Builder:
    """Builds a plan's tasks.

    ``destinations`` has an entry for each stage that writes to scratch storage or
    to an output, by its number; an output without one is left as blocks. ``moved``
    has the operands that the driver has pinned, or put elsewhere.
    """

    def __init__(
        self,
        program: Program,
        plan: Plan,
        destinations: Mapping[int, Destination],
        moved: Mapping[Operand, Handle],
        watch: Watch,
    ) -> None:
        self._program, self._stages, self._watch = program, plan._stages, watch
        self._destinations = destinations
        self._handles = dict(moved)
        self._token = uuid.uuid4().hex
        self._results = {x.request: n for n, x in enumerate(self._stages) if x.final}
        self._made: dict[int, Handle] = {}
        self._upstream: list[Blocks] = []
        self.tasks: dict[Any, Any] = {}
        self.blocks: dict[int, dict[Any, Region]] = {}
        """For each stage left as blocks, their keys."""
        self.ends: list[str] = []
        """For each output that tasks write, the key of a task that follows them all."""
        self.done_flops = 0.0
        """The work that earlier runs have done."""
        earlier = {
            number: Earlier(self._stages[number], each.journal, each.complete)
            for number, each in destinations.items()
        }
        needed = self._needed(earlier)
        previous: list[TaskRef] = []
        for number, stage in enumerate(self._stages):
            found = earlier.get(number) or Earlier(stage, None)
            self.done_flops += stage.work.flops * (
                found.share if number in needed else 1
            )
            if number in needed:
                done = self._stage(number, found, previous)
                # Local stages run in turn, so that the plan knows what is alive.
                if done is not None and not plan._machine.distributed:
                    previous = [done]

    def graph(self) -> dict[Any, Any]:
        """Our tasks, with those of the Dask operands that they use."""
        if not self._upstream:
            return self.tasks
        merged = HighLevelGraph.merge(*(x.graph for x in self._upstream))
        used = {key for task in self.tasks.values() for key in task.dependencies}
        names = {blocks.name for blocks in self._upstream}
        keys = [key for key in used if isinstance(key, tuple) and key[0] in names]
        return {**da.Array.__dask_optimize__(merged, keys), **self.tasks}

    def rechunk(self, name: str, chunks: Chunks) -> None:
        """Give the last stage's blocks these keys and chunks."""
        number, grid = len(self._stages) - 1, Grid(chunks)
        same = {region: key for key, region in self.blocks[number].items()}
        for index in grid:
            key, region = (name, *index), grid.region(index)
            if region in same:
                self.tasks[key] = Alias(cast(Any, key), same[region])
            else:
                self._add(key, read_block, self._made[number](region), region)

    def _needed(self, earlier: Mapping[int, Earlier]) -> set[int]:
        """The stages that an unfinished output depends on."""
        needed = {n for n, x in enumerate(self._stages) if x.keeping == "output"}
        for number in reversed(range(len(self._stages))):
            stage = self._stages[number]
            if number in needed and not (
                number in earlier and earlier[number].share == 1
            ):
                for origin in stage.origins:
                    if origin.stage is not None:
                        needed.add(origin.stage)
                    else:
                        operand = self._program.jobs[stage.request].operands[
                            origin.operand
                        ]
                        beneath = map(self._program.number, operand.leaves())
                        needed.update(
                            self._results[n] for n in beneath if n is not None
                        )
        return needed

    def _add(self, key: Any, function: Callable[..., Any], *arguments: Any) -> TaskRef:
        self.tasks[key] = Task(key, function, *arguments)
        return TaskRef(key)

    def _stage(
        self, number: int, earlier: Earlier, previous: list[TaskRef]
    ) -> TaskRef | None:
        """Add a stage's tasks and, if they write, give one that follows them all."""
        stage = self._stages[number]
        operation = self._program.jobs[stage.request].operation
        dtype, grid = stage.work.result_dtype, Grid(stage.chunks)

        def named(role: str) -> str:
            return f"{operation}-{role}-{self._token}{number:04x}"

        destination = self._destinations.get(number)
        target: Any = destination and destination.target
        if stage.keeping == "memory":
            target = self._add(named("buffer"), _room, stage.shape, dtype)
        keys: dict[Any, Region] = {}
        for index in grid:
            key, region = (named("tile"), *index), grid.region(index)
            image = tasks.mirrored(stage, region)
            if not prod(stage.shape) or region > image:
                if target is None and stage.work.sink.kind != "driver":
                    keys[key] = region
                    self._derived(stage, key, image, grid)
            elif (left := earlier.left_of(region)) is not None:
                keys[key] = region
                spans = dict(zip(stage.work.output, region, strict=True))
                box = {label: spans[label] for label in stage.work.kept}
                journal = destination.journal if destination else None
                tile = Tile(stage, box, self._watch, journal, *left)
                self._tile(key, tile, target, named, previous)
        if target is None:
            self.blocks[number] = keys
            self._made[number] = blocks_handle(
                grid, dtype, lambda x: (named("tile"), *x)
            )
            return None
        if stage.keeping == "output":
            self.ends.append(named("done"))
        done = self._add(named("done"), _first, None, *previous, *map(TaskRef, keys))
        if stage.keeping == "memory":
            ready = self._add(named("ready"), _filled, target, done)
            self._made[number] = lambda _: ready
        elif destination is not None:
            self._made[number] = lambda _: Task(None, _first, destination.source, done)
        return done

    def _derived(self, stage: Stage, key: Any, image: Region, grid: Grid) -> None:
        """A block that takes no work: an empty one, or the mirror image of another."""
        if prod(stage.shape):
            (index,) = grid.touching(image)
            self._add(key, tasks.mirror_block, stage, TaskRef((key[0], *index)))
        else:
            shape = tuple(b - a for a, b in grid.region(key[1:]))
            self._add(key, np.zeros, shape, stage.work.result_dtype)

    def _tile(
        self,
        key: Any,
        tile: Tile,
        target: Any,
        named: Callable[[str], str],
        previous: list[TaskRef],
    ) -> None:
        stage, work = tile.stage, tile.stage.work
        boxes = [tile.box | share for share in _shares(stage)]
        terms = [each.term for each in work.inputs]
        bias = []
        if work.bias is not None:
            bias = self._sources(stage, stage.origins[-1:], [work.bias.term], tile.box)
        if len(boxes) == 1:
            sources = self._sources(stage, stage.origins, terms, boxes[0])
            self._add(
                key, tasks.whole_tile, tile, target, List(*sources, *bias), *previous
            )
            return
        parts = []
        for n, box in enumerate(boxes):
            given = List(*self._sources(stage, stage.origins, terms, box))
            name = (named("share"), *key[1:], n)
            parts.append(self._add(name, tasks.share, tile, box, given, *previous))
        level = 0
        while len(parts) > 2:
            pairs = enumerate(zip(parts[::2], parts[1::2], strict=False))
            parts = [
                *(
                    self._add((named("sum"), *key[1:], level, n), tasks.add, *x)
                    for n, x in pairs
                ),
                *parts[len(parts) // 2 * 2 :],
            ]
            level += 1
        saved = tuple(boxes) if tile.journal else ()
        self._add(key, tasks.last_sum, tile, target, List(*bias), saved, *parts)

    def _sources(
        self, stage: Stage, origins: Sequence[Origin], terms: Sequence[Term], box: Box
    ) -> list[Any]:
        operands = self._program.jobs[stage.request].operands
        return [
            (
                self._handle(operands[x.operand])
                if x.stage is None
                else self._made[x.stage]
            )(region_of(term, box))
            for x, term in zip(origins, terms, strict=False)
        ]

    def _handle(self, operand: Operand) -> Handle:
        if operand not in self._handles:
            self._handles[operand] = self._new_handle(operand)
        return self._handles[operand]

    def _new_handle(self, operand: Operand) -> Handle:
        if (number := self._program.number(operand)) is not None:
            return self._made[self._results[number]]
        if isinstance(operand, Narrow):
            expression, pieces = operand.expression, self._program.pieces[operand]
            leaves = [self._handle(part) for part in operand.parts]

            def handle(region: Region) -> Task:
                spans = zip(leaves, expression.regions(region), strict=True)
                given = (leaf(span) for leaf, span in spans)
                return Task(None, ExpressionSource, expression, pieces, *given)

            return handle
        if isinstance(operand, Result | Blocks):
            blocks = operand.blocks if isinstance(operand, Result) else operand
            self._upstream.append(blocks)
            return blocks_handle(blocks.grid, blocks.dtype, blocks.key)
        assert isinstance(operand, Readable | Sparse)
        if isinstance(operand, Readable) and operand.source.portable:
            return direct_handle(operand.source)
        # Data stands in the graph once.
        key = f"operand-{self._token}{len(self._handles):04x}"
        self.tasks[key] = DataNode(key, operand.source)
        return held_handle(key)


def _shares(stage: Stage) -> Iterator[Box]:
    work = stage.work
    spans = (
        [
            (at, min(at + stage.tile[x], work.size[x]))
            for at in range(0, work.size[x], stage.tile[x])
        ]
        for x in work.summed
    )
    return (dict(zip(work.summed, each, strict=True)) for each in product(*spans))


def _room(shape: Shape, dtype: np.dtype) -> ArrayTarget:
    return ArrayTarget(allocate(shape, dtype))


def _filled(target: ArrayTarget, _: None) -> ArraySource:
    return ArraySource(target.array)


def _first(value: Any, *_: object) -> Any:
    return value
