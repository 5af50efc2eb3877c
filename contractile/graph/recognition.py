"""What a Dask array is made of, read from its layers.

Dask has no public call for this. Whatever is not recognised beyond doubt is taken
as blocks for Dask to compute, which is always right.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from math import prod
from numbers import Number
from typing import Any

import dask.array as da
import numpy as np
from dask.array import chunk, core
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.layers import ArraySliceDep
from dask.task_spec import DataNode, Task, TaskRef

from contractile.graph.arrays import ArraySource, delivered
from contractile.graph.expressions import Expression, Operation, Pick, Slot
from contractile.graph.layers import LazyLayer
from contractile.graph.operands import (
    Blocks,
    Job,
    LocalBlocks,
    Narrow,
    Operand,
    Readable,
    Result,
)
from contractile.storage import Source, wrap_source

_MOST_LAYERS = 64
_OPERATORS = (
    "add sub mul truediv floordiv mod pow neg pos abs invert and_ or_ xor lshift "
    "rshift lt le eq ne ge gt"
)
_ELEMENTWISE = (
    *(getattr(operator, name) for name in _OPERATORS.split()),
    *(np.where, np.clip, np.real, np.imag, np.nan_to_num, np.round, chunk.astype),
)

View = tuple[Pick, ...]


def recognise(array: da.Array) -> Operand:
    top = Blocks(array.shape, array.dtype, array.name, array.chunks, array.dask)
    found = _recognised(top)
    layer = top.graph.layers.get(top.name)
    if isinstance(layer, Blockwise) and (axes := _transposition(layer)) is not None:
        below = _described(top.graph, str(layer.indices[0][0]))
        if below is not None and below.dtype == top.dtype:
            found.transposes = (_recognised(below), axes)
    return found


def _recognised(top: Blocks) -> Operand:
    found = _plain(top)
    if found is None and all(top.shape):
        found = _Rewriting(top.graph).narrow(top)
    found = found or top
    found.identity = top.name
    return found


def sources_beneath(graph: HighLevelGraph) -> Iterator[Source]:
    """The files that any layer of a graph is known to read."""
    for name, layer in graph.layers.items():
        if isinstance(layer, LazyLayer) and isinstance(layer.origin, Job):
            leaves = layer.origin.leaves()
            yield from (x.source for x in leaves if isinstance(x, Readable))
        elif isinstance(layer, LazyLayer) and isinstance(layer.origin, Source):
            yield layer.origin
        elif source := _wrapped(_original(graph, name)):
            yield source


def _original(graph: HighLevelGraph, name: str) -> Any:
    """What ``da.from_array`` was given, in a layer of its own or inline."""
    layer, key = graph.layers[name], f"original-{name}"
    if isinstance(own := graph.layers.get(key), MaterializedLayer):
        return own.get(key)
    if isinstance(layer, Blockwise) and layer.io_deps and layer.indices[0][1] is None:
        return layer.indices[0][0]
    return None


def _wrapped(value: object) -> Source | None:
    try:
        return wrap_source(value)
    except (ValueError, TypeError, OSError):  # Dask may still be able to read it.
        return None


def _plain(blocks: Blocks) -> Operand | None:
    """A result, a file, or blocks that exist already."""
    layer, what = blocks.graph.layers.get(blocks.name), (blocks.shape, blocks.dtype)
    if isinstance(layer, LazyLayer):
        origin = layer.origin
        described = origin.contraction if isinstance(origin, Job) else origin
        if (described.shape, described.dtype) != what:
            return None
        if isinstance(origin, Job):
            return Result(*what, origin, blocks)
        return Readable(*what, origin)
    if isinstance(layer, MaterializedLayer):
        return _persisted(blocks, layer)
    if isinstance(layer, Blockwise):
        return _from_array(blocks, layer)
    return None


def _persisted(blocks: Blocks, layer: MaterializedLayer) -> Operand | None:
    indices, values = list(blocks.grid), []
    for index in indices:
        value = layer.get(blocks.key(index))
        if isinstance(value, TaskRef) and hasattr(value, "client"):  # a future
            blocks.held = True
            return blocks
        values.append(value.value if isinstance(value, DataNode) else value)
        if type(values[-1]) is not np.ndarray and not isinstance(
            values[-1], np.generic
        ):
            return None
    source = delivered(blocks.grid, blocks.dtype, indices, *values)
    blocks.held = True
    return LocalBlocks(blocks.shape, blocks.dtype, source, blocks)


def _from_array(blocks: Blocks, layer: Blockwise) -> Operand | None:
    """``da.from_array`` or ``da.from_zarr``, with no lock or getter of its own."""
    task, value = layer.task, _original(blocks.graph, blocks.name)
    if (
        not isinstance(task, Task)
        or task.func not in (core.getter, core.getter_nofancy, chunk.getitem)
        or len(task.args) != 2
        or task.kwargs.get("lock")
        or [type(x) for x in layer.io_deps.values()] != [ArraySliceDep]
    ):
        return None
    source = _wrapped(value)
    if source is None and type(value) in (np.ndarray, np.memmap):
        source = ArraySource(np.asarray(value))
    if source is None or (source.shape, source.dtype) != (blocks.shape, blocks.dtype):
        return None
    return Readable(blocks.shape, blocks.dtype, source)


class _Rewriting:
    """Pushes slices and transposes down to the leaves, and lists the arithmetic."""

    def __init__(self, graph: HighLevelGraph) -> None:
        self._graph = graph
        self._leaves: list[tuple[Operand, View]] = []
        self._operations: list[Operation] = []
        self._known: dict[tuple[str, View], Slot] = {}
        self._layers = 0

    def narrow(self, top: Blocks) -> Narrow | None:
        self._visit(top, tuple(Pick(axis, 0, 1) for axis in range(len(top.shape))))
        parts, views = zip(*self._leaves, strict=True)
        computed = [
            prod(x.shape) for x in parts if isinstance(x, Blocks) and not x.held
        ]
        others = [x for x in parts if not isinstance(x, Blocks)]
        if not others or max(computed, default=0) > max(prod(x.shape) for x in others):
            return None

        def renumbered(value: Any) -> Any:
            if isinstance(value, Slot):
                return Slot(~value if value < 0 else len(parts) + value)
            return value

        operations = tuple(
            each._replace(arguments=tuple(map(renumbered, each.arguments)))
            for each in self._operations
        )
        expression = Expression(top.shape, top.dtype, views, operations)
        return Narrow(top.shape, top.dtype, expression, parts)

    def _visit(self, blocks: Blocks, view: View) -> Slot:
        """Leaves get the slots -1, -2, ... until it is known how many there are."""
        if (blocks.name, view) not in self._known:
            leaf, slot = _plain(blocks), None
            if leaf is None and self._layers < _MOST_LAYERS:
                self._layers += 1
                slot = self._through(blocks, view)
            if slot is None:
                self._leaves.append((leaf or blocks, view))
                slot = Slot(-len(self._leaves))
            self._known[blocks.name, view] = slot
        return self._known[blocks.name, view]

    def _through(self, blocks: Blocks, view: View) -> Slot | None:
        layer = self._graph.layers.get(blocks.name)
        if isinstance(layer, Blockwise):
            return self._blockwise(blocks, layer, view)
        names = self._graph.dependencies.get(blocks.name, ())
        below = _described(self._graph, *names) if len(names) == 1 else None
        if below is None or not isinstance(layer, MaterializedLayer):
            return None
        if blocks.name.startswith("rechunk-merge-") and below.shape == blocks.shape:
            return self._visit(below, view)
        sliced = (
            _slicing(blocks, layer, below)
            if blocks.name.startswith("getitem-")
            else None
        )
        if sliced is None:
            return None
        composed = (
            pick
            if pick.axis is None
            else Pick(
                view[pick.axis].axis,
                pick.start + pick.step * view[pick.axis].start,
                pick.step * view[pick.axis].step,
            )
            for pick in sliced
        )
        return self._visit(below, tuple(composed))

    def _blockwise(self, blocks: Blocks, layer: Blockwise, view: View) -> Slot | None:
        task, output = layer.task, tuple(layer.output_indices)
        places = [f"__dask_blockwise__{n}" for n in range(len(layer.indices))]
        if (
            not isinstance(task, Task)
            or [isinstance(x, TaskRef) and x.key for x in task.args] != places
            or layer.new_axes
            or layer.io_deps
        ):
            return None
        transposes = _transposition(layer) is not None
        if not transposes and not _is_elementwise(task):
            return None
        arguments: list[Any] = []
        for name, labels in layer.indices:
            if labels is None:
                number: Any = name
                number = number[()] if type(number) is np.ndarray else number
                if not isinstance(number, Number | np.generic | None):
                    return None
                arguments.append(number)
                continue
            below = _described(self._graph, str(name))
            fits = transposes or tuple(labels) == output[len(output) - len(labels) :]
            if below is None or not fits:
                return None
            picks = []
            for label, chunks in zip(labels, below.chunks, strict=True):
                axis = output.index(label)
                if chunks not in (blocks.chunks[axis], (1,)):
                    return None
                picks.append(Pick(None, 0, 0) if chunks == (1,) else view[axis])
            arguments.append((below, tuple(picks)))
        given = [self._visit(*x) if isinstance(x, tuple) else x for x in arguments]
        if transposes:
            return given[0]
        self._operations.append(Operation(task.func, tuple(given), dict(task.kwargs)))
        return Slot(len(self._operations) - 1)


def _described(graph: HighLevelGraph, name: str) -> Blocks | None:
    layer = graph.layers.get(name)
    notes = getattr(layer, "collection_annotations", None) or {}
    if notes.get("chunk_type") != "numpy.ndarray" or "chunks" not in notes:
        return None
    if notes["dtype"].kind not in "biufc" or not prod(notes["shape"]) > 0:
        return None
    return Blocks(notes["shape"], notes["dtype"], name, notes["chunks"], graph)


def _transposition(layer: Blockwise) -> tuple[int, ...] | None:
    task = layer.task
    if not isinstance(task, Task) or len(layer.indices) != 1:
        return None
    labels, given = layer.indices[0][1] or (), task.kwargs
    if task.func is np.transpose and set(given) == {"axes"}:
        axes = tuple(given["axes"])
    elif task.func is np.swapaxes and set(given) == {"axis1", "axis2"}:
        swap = {given["axis1"]: given["axis2"], given["axis2"]: given["axis1"]}
        axes = tuple(swap.get(n, n) for n in range(len(labels)))
    else:
        return None
    return axes if tuple(labels[n] for n in axes) == layer.output_indices else None


def _is_elementwise(task: Task) -> bool:
    function = task.kwargs.get("enforce_dtype_function", task.func)
    if task.dependencies - {x.key for x in task.args} or any(
        isinstance(x, np.ndarray) for x in task.kwargs.values()
    ):
        return False
    if isinstance(function, np.ufunc):
        return (
            function.signature is None
            and function.nout == 1
            and len(task.args) == function.nin
        )
    return any(function is x for x in _ELEMENTWISE) and (
        function is not np.where or len(task.args) == 3
    )


def _slicing(blocks: Blocks, layer: MaterializedLayer, below: Blocks) -> View | None:
    """The basic index that a ``getitem`` layer applies, if its tasks agree on one."""
    rank = len(below.shape)
    axes: list[int | None] = [None] * rank
    ranges: list[set[tuple[int, range]]] = [set() for _ in range(rank)]
    for index in blocks.grid:
        task = layer.get(blocks.key(index))
        if isinstance(task, Task) and task.func in (chunk.getitem, operator.getitem):
            key, items = getattr(task.args[0], "key", None), task.args[1]
        else:  # an alias, where a block is taken whole
            key, items = getattr(task, "target", None), (slice(None),) * rank
        if (
            not isinstance(key, tuple)
            or key[0] != below.name
            or type(items) is not tuple
        ):
            return None
        if sum(item is not None for item in items) != rank:
            return None
        spans, ours, axis = below.grid.region(key[1:]), 0, 0
        for item in items:
            if isinstance(item, slice) and ours < len(index):
                at = blocks.grid.marks[ours][index[ours]]
                axes[axis] = ours
                ranges[axis].add((at, range(*spans[axis])[item]))
            elif isinstance(item, int | np.integer) and not isinstance(item, bool):
                place = range(*spans[axis])[item]
                ranges[axis].add((0, range(place, place + 1)))
            elif item is not None:
                return None
            ours += item is None or isinstance(item, slice)
            axis += item is not None
        if ours != len(index):
            return None
    picks = []
    for ours_axis, found in zip(axes, ranges, strict=True):
        points = sorted(
            {(at + n, x) for at, each in found for n, x in enumerate(each[:2])}
        )
        start = points[0][1]
        step = points[1][1] - start if len(points) > 1 else 1
        length = 1 if ours_axis is None else blocks.shape[ours_axis]
        expected = range(start, start + step * length, step or 1)
        if sum(len(each) for _, each in found) != length or any(
            each != expected[at : at + len(each)] for at, each in found
        ):
            return None
        picks.append(Pick(ours_axis, start, 0 if ours_axis is None else step))
    return tuple(picks)
