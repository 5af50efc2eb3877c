"""From a plan to Dask tasks."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, cast

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias, DataNode, List, Task, TaskRef

from contractile.buffers import allocate
from contractile.contraction import Chunks, Region, Shape
from contractile.dask_interop.handles import (
    BlocksHandle,
    Handle,
    direct_handle,
    held_handle,
    reader_handle,
)
from contractile.dask_interop.inlining import GraphSource
from contractile.dask_interop.internals import queued
from contractile.dask_interop.operands import Blocks
from contractile.dask_interop.partial_sums import Adder, Seats, bands_of
from contractile.dask_interop.pieces import Cutter
from contractile.dask_interop.program import source_of
from contractile.ir import Contract, Load, Node, in_order
from contractile.partition import Layout, Pipeline, Stage
from contractile.partition.lowering.virtual_inputs import layout_of, read_of
from contractile.partition.request import in_memory
from contractile.recipe import Box, Read, Recipe
from contractile.resume.remaining_work import Earlier
from contractile.storage import Journal, Partial, Source, Target
from contractile.storage.regions import whole
from contractile.worker import tasks
from contractile.worker.accumulators import spans_of
from contractile.worker.arrays import ArraySource, ArrayTarget, Grid, read_block
from contractile.worker.tiles import Checkpoints, Tile, Watch, mirror_block, mirrored

Place = tuple[int, int]
"""A stage's number, and that of one of its results."""

# A stage whose kernels take less time has brief tasks; see ``Builder._name``.
_BRIEF_SECONDS = 2.0


@dataclass(frozen=True)
class Outlet:
    """Where a result is written, and how later stages read that."""

    target: Any
    journal: Journal | None = None
    source: Source | None = None
    complete: bool = False


def writing_graph(blocks: Blocks, target: Target) -> tuple[dict[Any, Any], list[Any]]:
    """Return tasks that write persisted blocks to a target, and their keys."""
    chunks = blocks.chunks
    if max(target.cells, default=1) > 1:  # Blocks of uneven lengths are regrouped.
        chunks = normalize_chunks(target.cells, blocks.shape)
    grid, name = Grid(chunks), f"stage-{uuid.uuid4().hex}"
    handle, writes = BlocksHandle(blocks.grid, blocks.dtype, blocks.key), {}
    for index in grid:
        key, region = (name, *index), grid.region(index)
        writes[key] = Task(key, tasks.write_blocks, handle([region]), target, region)
    return {**blocks.graph.layers[blocks.name], **writes}, list(writes)


class Builder:
    """Builds a plan's tasks.

    ``outlets`` has an entry for each result that goes to scratch storage or to an
    output; an output without one is left as blocks. ``moved`` has the loads that the
    driver has pinned, or put elsewhere.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        layouts: Mapping[Node, Layout],
        outlets: Mapping[Place, Outlet],
        checkpoints: Mapping[int, Checkpoints],
        moved: Mapping[Node, Handle],
        watch: Watch,
        inherited: Mapping[int, Sequence[Partial]] | None = None,
    ) -> None:
        self._pipeline, self._watch, self._outlets = pipeline, watch, outlets
        self._checkpoints, self._inherited = checkpoints, inherited or {}
        self._handles, self._layouts = dict(moved), dict(layouts)
        self._token = uuid.uuid4().hex
        loaded = filter(None, (x.stage_ir.input_backend for x in pipeline.stages))
        self._input_backend = next(loaded, pipeline.machine.backend.fallback)
        self._upstream: list[Blocks] = []
        self._made: dict[Place, Handle] = {}
        self.tasks: dict[Any, Any] = {}
        self._cutter = Cutter(pipeline.machine, self.tasks)
        self.blocks: dict[Place, dict[Any, Region]] = {}
        """For each result left as blocks, their keys."""
        self.ends: list[str] = []
        """For each stage that writes an output, a task that follows all of its own."""
        self.buffers: dict[Place, tuple[Any, TaskRef]] = {}
        """For each result in memory, its target and the task that follows its tiles."""
        self.seats: dict[Any, int | None] = {}
        """For the tasks that are given a worker, its number, and None for those that
        must go to their blocks."""
        earlier = list(map(self._earlier, range(len(pipeline.stages))))
        needed = self._needed(earlier)
        self.done_before = [
            float(x.has_work or n not in needed) for n, x in enumerate(earlier)
        ]
        """For each stage, the share of its arithmetic that earlier runs have done."""
        previous: list[TaskRef] = []
        # Stages that run one after another hold only what the plan has counted.
        in_sequence = not pipeline.machine.distributed or any(
            x.band for x in pipeline.stages
        )
        for number in range(len(pipeline.stages)):
            if number in needed:
                done = self._stage(number, earlier[number], previous)
                if done is not None and in_sequence:
                    previous = [done]

    def graph(self) -> dict[Any, Any]:
        """Return our tasks, with those of the Dask operands that they use."""
        if not self._upstream:
            return self.tasks
        merged = HighLevelGraph.merge(*(x.graph for x in self._upstream))
        used = {key for task in self.tasks.values() for key in task.dependencies}
        names = {blocks.name for blocks in self._upstream}
        keys = [key for key in used if isinstance(key, tuple) and key[0] in names]
        return {**da.Array.__dask_optimize__(merged, keys), **self.tasks}

    def rechunk(self, name: str, chunks: Chunks) -> None:
        """Give the blocks of the only output these keys and chunks."""
        place, grid = self._pipeline.places[0], Grid(chunks)
        same = {region: key for key, region in self.blocks[place].items()}
        handle = self._cutter.cutting(self._made[place])
        for index in grid:
            key, region = (name, *index), grid.region(index)
            if region in same:
                self.tasks[key] = Alias(cast(Any, key), same[region])
            else:
                self._add(key, read_block, handle([region]), region)

    def _earlier(self, number: int) -> Earlier:
        stage, finished = self._pipeline.stages[number], []
        for n, result in enumerate(stage.stage_ir.results):
            outlet = self._outlets.get((number, n), Outlet(None))
            regions = [whole(stage.stage_ir.shape(result))] if outlet.complete else []
            finished.append(
                regions or (outlet.journal.finished() if outlet.journal else [])
            )
        inherited = self._inherited.get(number, ())
        return Earlier(stage, finished, self._checkpoints.get(number), inherited)

    def _needed(self, earlier: Sequence[Earlier]) -> set[int]:
        """Return the stages that an unfinished output depends on."""
        all_bindings = self._pipeline.bindings
        needed = {number for number, _ in self._pipeline.places.values()}
        makers = {
            node: number
            for number, bindings in enumerate(all_bindings)
            for node, output in zip(bindings.results, bindings.outputs, strict=True)
            if output is None
        }
        for number in reversed(range(len(all_bindings)) if makers else ()):
            if number in needed and earlier[number].share < 1:
                reads = all_bindings[number].reads
                others = [x for x in reads if makers.get(x, number) == number]
                needed.update(
                    makers.get(x, number) for x in reads + in_order(others, makers)
                )
        return needed

    def _add(self, key: Any, function: Callable[..., Any], *arguments: Any) -> TaskRef:
        self.tasks[key] = Task(key, function, *arguments)
        return TaskRef(key)

    def _name(self, number: int, role: str, result: int = 0) -> str:
        """Name a group of tasks, such as ``stage2-matmul-tile-...``.

        Dask's dashboard shows a key up to the first word after its first that has
        anything but letters. The scheduler expects a task to take as long as earlier
        ones with that prefix, from any job, and moves blocks to share out long tasks.
        So brief tasks that should stay with their blocks get a prefix of their own.
        """
        stage, bindings = self._pipeline.stages[number], self._pipeline.bindings[number]
        if stage.follows_blocks and stage.times.computing < _BRIEF_SECONDS:
            role = f"brief-{role}"
        named = (x.operation for x in bindings.accumulators if isinstance(x, Contract))
        operation = next(named, "program").replace("_", "-").replace(".", "-")
        return f"stage{number + 1}-{operation}-{role}-{self._token}{result:02x}"

    def _stage(
        self, number: int, earlier: Earlier, previous: list[TaskRef]
    ) -> TaskRef | None:
        """Add a stage's tasks and, if they write, give one that follows them all."""
        stage, bindings = self._pipeline.stages[number], self._pipeline.bindings[number]
        stage_ir, count = stage.stage_ir, len(stage.keepings)
        outlets = [self._outlets.get((number, n)) for n in range(count)]
        targets = [outlet and outlet.target for outlet in outlets]
        for n, result in enumerate(stage_ir.results):
            if stage.keepings[n] == "memory":
                name = self._name(number, "buffer", n)
                targets[n] = self._add(
                    name, _room, stage_ir.shape(result), result.dtype
                )
        journals = tuple(outlet.journal if outlet else None for outlet in outlets)
        tiles: dict[Any, Box] = {}
        watch = self._watch.of_stage(number)
        self._cutter.begin_stage()
        unfinished = [
            (index, box, left)
            for index, box in _boxes(stage, stage_ir.parallel)
            if not stage_ir.mirror or _comes_first(stage, box)
            if (left := earlier.left_of(box)) is not None
        ]
        seats = Seats(stage, self._pipeline.machine.workers, len(unfinished))
        for index, box, left in unfinished:
            key = (self._name(number, "tile"), *index)
            tiles[key] = box
            tile = Tile(
                stage, box, watch, journals, self._checkpoints.get(number), left
            )
            if earlier.has_work:
                self.done_before[number] -= tile.share_left()
            self._tile(number, key, tile, earlier, List(*targets), seats, previous)
        done = None
        if any(x is not None for x in targets) and not stage_ir.selects:
            name = self._name(number, "done")
            done = self._add(name, _first, None, *previous, *map(TaskRef, tiles))
            pairs = zip(stage.keepings, targets, strict=True)
            self.ends += [name] * any(x == "output" and y is not None for x, y in pairs)
        for n, (node, output) in enumerate(
            zip(bindings.results, bindings.outputs, strict=True)
        ):
            outlet = outlets[n]
            if targets[n] is None or stage_ir.selects:
                handle = self._as_blocks((number, n), tiles)
            elif outlet is None:
                assert done is not None
                self.buffers[number, n] = targets[n], done
                ready = self._add(
                    self._name(number, "ready", n), _filled, targets[n], done
                )
                handle = held_handle(ready.key)
            else:
                handle = _after(outlet.source, done)
            self._made[number, n] = handle
            if output is None:
                self._handles[node] = handle
                self._layouts[node] = in_memory(node.ndim, node.dtype)
        return done

    def _as_blocks(self, place: Place, tiles: Mapping[Any, Box]) -> Handle:
        number, n = place
        stage = self._pipeline.stages[number]
        stage_ir, grid = stage.stage_ir, Grid(stage.chunks(n))
        result, keys = stage_ir.results[n], {}
        for key, box in tiles.items():
            if len(stage_ir.results) > 1:
                name = (self._name(number, "block", n), *key[1:])
                watch = self._watch if result.sink.kind == "driver" else None
                key = self._add(name, tasks.one_of, TaskRef(key), n, watch).key
            keys[key] = region = spans_of(stage_ir, result.output, box)
            image = mirrored(stage, region)
            if image != region and result.sink.kind != "driver":
                name = (self._name(number, "image"), *key[1:])
                keys[self._add(name, mirror_block, stage, TaskRef(key)).key] = image
        self.blocks[place] = keys
        at = {region: key for key, region in keys.items()}
        return BlocksHandle(grid, result.dtype, lambda index: at[grid.region(index)])

    def _tile(
        self,
        number: int,
        key: Any,
        tile: Tile,
        earlier: Earlier,
        targets: List,
        seats: Seats,
        previous: list[TaskRef],
    ) -> None:
        stage, bindings = tile.stage, self._pipeline.bindings[number]
        seat, before = seats.take(key)
        previous = [*previous, *before]
        results = list(
            zip(stage.epilogues, bindings.after, stage.stage_ir.results, strict=True)
        )

        def after(box: Box) -> List:
            return List(
                *(self._sources(x, y, box, len(z.accumulators)) for x, y, z in results)
            )

        boxes = [tile.box | box for _, box in _boxes(stage, stage.stage_ir.summed)]
        sources = [self._sources(stage.recipe, bindings.inputs, box) for box in boxes]
        if len(boxes) == 1:
            given = tile, targets, after(tile.box), *sources, *previous
            parts = [self._add(key, tasks.whole_tile, *given)]
        else:
            bands, parts = bands_of(tile, earlier), []
            final = tuple(bands if stage.adding == "scatter" else bands[-1:])
            overflow = targets if stage.stage_ir.selects else ()
            for n, box in enumerate(boxes):
                name = (self._name(number, "partial"), *key[1:], n)
                given = tile, final, box, overflow, sources[n], *previous
                parts.append(self._add(name, tasks.partial_totals, *given))
            sums = (self._name(number, "sum"), *key[1:])
            saved = tuple(boxes) if tile.checkpoints else ()
            adder = Adder(self._add, tile, key, sums, targets, after, saved)
            if stage.band:
                add = adder.in_a_ring if stage.adding == "ring" else adder.scattered
                for name, n in add(parts, bands):
                    self.seats[name] = seat + n
            else:
                adder.in_a_tree(parts, seats.of(seat, parts))
        if stage.queued:
            self.tasks |= {x.key: queued(self.tasks[x.key]) for x in parts}
        elif self._pipeline.machine.distributed and stage.follows_blocks:
            self.seats |= dict.fromkeys(x.key for x in parts)
        self.seats |= seats.of(seat, parts)

    def _sources(
        self, recipe: Recipe | None, nodes: Sequence[Node], box: Box, first: int = 0
    ) -> List:
        """Return a task's sources for ``nodes``, the recipe's inputs from ``first``
        on."""
        regions: list[set[Region]] = [set() for _ in nodes]
        for step in recipe.steps if recipe and nodes else ():
            if isinstance(step, Read) and step.source >= first:
                pairs = zip(step.term, nodes[step.source - first].shape, strict=True)
                region = tuple(box.get(x, (0, n)) if x else (0, 1) for x, n in pairs)
                regions[step.source - first].add(region)
        given = zip(nodes, regions, strict=True)
        return List(*(self._handle(node)(sorted(needed)) for node, needed in given))

    def _handle(self, node: Node) -> Handle:
        if node not in self._handles:
            if isinstance(node, Load):
                self._handles[node] = self._load(node)
            else:
                known, backend = self._layouts, self._input_backend
                reader, operands = read_of(node, known.get, backend)
                layout = layout_of(node, known.get, backend)
                handles = list(map(self._handle, operands))
                self._handles[node] = reader_handle(node, layout, reader, handles)
        return self._cutter.cutting(self._handles[node])

    def _load(self, load: Load) -> Handle:
        source = source_of(load)
        if isinstance(source, Blocks):
            self._upstream.append(source)
            return BlocksHandle(source.grid, source.dtype, source.key)
        if isinstance(source, GraphSource):
            return source.part
        if isinstance(source, Source) and source.portable and source.locations():
            return direct_handle(source)
        # Data stands in the graph once.
        key = f"operand-{self._token}{len(self.tasks):06x}"
        self.tasks[key] = DataNode(key, source)
        return held_handle(key)


def _boxes(
    stage: Stage, labels: Sequence[str]
) -> Iterator[tuple[tuple[int, ...], Box]]:
    """Yield the index and the extent of each tile along these labels."""
    size, tile = stage.stage_ir.size, stage.tile
    for index in product(*(range(stage.parts(label)) for label in labels)):
        pairs = zip(labels, index, strict=True)
        yield (
            index,
            {x: (n * tile[x], min((n + 1) * tile[x], size[x])) for x, n in pairs},
        )


def _comes_first(stage: Stage, box: Box) -> bool:
    """Return whether a tile is computed, and not copied from its mirror image."""
    region = spans_of(stage.stage_ir, stage.stage_ir.results[0].output, box)
    return region <= mirrored(stage, region)


def _after(source: Source | None, done: TaskRef | None) -> Handle:
    return lambda _: Task(None, _first, source, done)


def _room(shape: Shape, dtype: np.dtype) -> ArrayTarget:
    return ArrayTarget(allocate(shape, dtype))


def _filled(target: ArrayTarget, _: None) -> ArraySource:
    return ArraySource(target.array)


def _first(value: Any, *_: object) -> Any:
    return value
