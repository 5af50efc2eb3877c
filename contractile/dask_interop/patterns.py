"""The layers of Dask's own operations, each read as an operation on nodes."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task

from contractile.dask_interop import internals
from contractile.dask_interop.layers import LazyLayer
from contractile.dask_interop.operands import Blocks
from contractile.ir import Node, Pick, Slot, build
from contractile.ir.operators import UFUNCS, operate

_OPERATORS = {getattr(operator, f"__{name}__"): name for name in UFUNCS}
_FUNCTIONS = (np.clip, np.real, np.imag, np.nan_to_num, np.round)
_SCALARS = (bool, int, float, complex, np.number, np.bool, type(None))
_TOKENED = re.compile(r"([a-z_2-]+)-[0-9a-f]{32}")


class Pattern(NamedTuple):
    inputs: list[Blocks]
    build: Callable[..., Node]
    """Takes the node of each input."""


def pattern_of(blocks: Blocks) -> Pattern | None:
    layer = blocks.graph.layers.get(blocks.name)
    if not prod(blocks.shape):
        return None
    if isinstance(layer, Blockwise):
        return _blockwise(blocks, layer)
    named = _TOKENED.fullmatch(blocks.name)
    if named is None or not isinstance(layer, MaterializedLayer):
        return None
    if named[1] in ("concatenate", "stack"):
        return _join(blocks, layer, named[1] == "stack")
    names = blocks.graph.dependencies.get(blocks.name, ())
    below = described(blocks.graph, *names) if len(names) == 1 else None
    if below is None:
        return None
    if named[1] == "rechunk-merge":
        return Pattern([below], lambda x: x)
    if named[1] == "getitem" and (picks := _slicing(blocks, layer, below)) is not None:
        return Pattern([below], lambda x: build.view(x, picks, blocks.shape))
    if named[1] == "broadcast_to" and _broadcasts(blocks, layer, below):
        return Pattern([below], lambda x: build.broadcast_to(x, blocks.shape))
    if named[1] == "reshape" and _reshapes(blocks, layer, below):
        return Pattern([below], lambda x: build.reshape(x, blocks.shape))
    return None


def described(graph: HighLevelGraph, name: str) -> Blocks | None:
    layer = graph.layers.get(name)
    if isinstance(layer, LazyLayer):
        shape, dtype, chunks = layer.node.shape, layer.node.dtype, layer.chunks
    else:
        notes = getattr(layer, "collection_annotations", None) or {}
        if notes.get("chunk_type") != "numpy.ndarray" or "chunks" not in notes:
            return None
        shape, dtype, chunks = notes["shape"], notes["dtype"], notes["chunks"]
    if dtype.kind not in "biufc" or not prod(shape) > 0:
        return None
    return Blocks(shape, dtype, name, chunks, graph)


def _blockwise(blocks: Blocks, layer: Blockwise) -> Pattern | None:
    if not internals.takes_blocks_in_order(layer):
        return None
    output, axes = tuple(layer.output_indices), _transposition(layer)
    function = _elementwise(layer.task) if axes is None else None
    if (axes is None and function is None) or len(output) != len(blocks.shape):
        return None
    inputs: list[Blocks] = []
    arguments: list[Any] = []
    for value, labels in layer.indices:
        if labels is None:
            number: Any = value
            if type(number) is np.ndarray and not number.ndim:
                number = number[()]
            if not isinstance(number, _SCALARS):
                return None
            arguments.append(number)
            continue
        below = described(blocks.graph, str(value))
        fits = axes is not None or tuple(labels) == output[len(output) - len(labels) :]
        if below is None or not fits or len(labels) != len(below.shape):
            return None
        for label, chunks in zip(labels, below.chunks, strict=True):
            if chunks not in (blocks.chunks[output.index(label)], (1,)):
                return None
        arguments.append(Slot(len(inputs)))
        inputs.append(below)

    def node(*operands: Node) -> Node:
        if function is None:
            return build.transpose(operands[0], axes or ())
        return function(*(operands[x] if type(x) is Slot else x for x in arguments))

    return Pattern(inputs, node) if inputs else None


def _transposition(layer: Blockwise) -> tuple[int, ...] | None:
    task: Any = layer.task
    if len(layer.indices) != 1:
        return None
    labels, given = layer.indices[0][1] or (), task.kwargs
    if task.func is np.transpose and set(given) == {"axes"}:
        axes = tuple(given["axes"])
    elif task.func is np.swapaxes and set(given) == {"axis1", "axis2"}:
        swap = {given["axis1"]: given["axis2"], given["axis2"]: given["axis1"]}
        axes = tuple(swap.get(n, n) for n in range(len(labels)))
    else:
        return None
    if sorted(axes) != list(range(len(labels))):
        return None
    return axes if tuple(labels[n] for n in axes) == layer.output_indices else None


def _elementwise(task: Any) -> Callable[..., Node] | None:
    """Return what an elementwise task does, as a function of nodes and scalars."""
    function, keywords, enforced = internals.elementwise_call(task)
    count = len(task.args)
    if function is internals.ASTYPE and count == 1:
        return lambda x: build.cast(x, keywords["astype_dtype"])
    function = np.sqrt if function is internals.SQRT else function
    name = next((y for x, y in _OPERATORS.items() if x is function), None)
    if isinstance(function, np.ufunc):
        simple = function.signature is None and function.nout == 1
        known = simple and count == function.nin and not keywords
    elif function is np.where:
        known = count == 3
    else:
        known = name is not None or any(function is x for x in _FUNCTIONS)
    in_place = function is np.nan_to_num and (count > 1 or "copy" in keywords)
    plain = all(isinstance(x, _SCALARS) for x in keywords.values())
    if not known or not plain or in_place or (function is np.clip and count > 3):
        return None

    def node(*arguments: Any) -> Node:
        if name is None:
            made = build.elementwise(function, *arguments, **keywords)
        else:
            made = operate(name, *arguments)
        if enforced is not None and np.can_cast(made.dtype, enforced, "same_kind"):
            return build.cast(made, enforced)
        return made

    return node


def _call(task: Any) -> tuple[Any, ...]:
    """Return the function and the arguments of a task in either of Dask's forms."""
    if isinstance(task, Task) and not task.kwargs:
        return (task.func, *(getattr(x, "key", x) for x in task.args))
    return task if type(task) is tuple and task and callable(task[0]) else (None,)


def _join(blocks: Blocks, layer: MaterializedLayer, stacks: bool) -> Pattern | None:
    """Recognise a join: each block is one of an input's, in order along one axis."""
    keys = {index: layer.get(blocks.key(index)) for index in blocks.grid}
    axes = range(len(blocks.shape))
    if stacks:
        calls = {index: _call(task) for index, task in keys.items()}
        if any(len(x) != 3 or x[0] not in internals.GETITEMS for x in calls.values()):
            return None
        keys = {index: call[1] for index, call in calls.items()}
        items = [call[2] for call in calls.values()]
        spelled = [tuple(None if n == a else slice(None) for n in axes) for a in axes]
        axes = [a for a in axes if all(x == spelled[a] for x in items)]  # type: ignore[assignment]
    if not all(type(key) is tuple and key for key in keys.values()):
        return None
    for axis in axes:
        if (inputs := _joined_along(blocks, keys, axis, stacks)) is not None:
            break
    else:
        return None

    def node(*parts: Node) -> Node:
        if stacks:
            shape = (*blocks.shape[:axis], 1, *blocks.shape[axis + 1 :])
            parts = tuple(build.reshape(x, shape) for x in parts)
        return build.concat(parts, axis)

    return Pattern(inputs, node)


def _joined_along(
    blocks: Blocks, keys: dict[Any, Any], axis: int, stacks: bool
) -> list[Blocks] | None:
    others = blocks.chunks[:axis] + blocks.chunks[axis + 1 :]
    inputs: list[Blocks] = []
    places: list[tuple[str, tuple[int, ...]]] = []
    while len(places) < len(blocks.chunks[axis]):
        first = tuple(len(places) * (n == axis) for n in range(len(blocks.shape)))
        below = described(blocks.graph, keys[first][0])
        if below is None:
            return None
        own = below.chunks
        if (own if stacks else own[:axis] + own[axis + 1 :]) != others:
            return None
        inputs.append(below)
        along = [()] if stacks else [(n,) for n in range(len(own[axis]))]
        places += [(below.name, n) for n in along]
    for index, key in keys.items():
        name, place = places[index[axis]]
        if key != (name, *index[:axis], *place, *index[axis + 1 :]):
            return None
    return inputs if len(places) == len(blocks.chunks[axis]) else None


def _broadcasts(blocks: Blocks, layer: MaterializedLayer, below: Blocks) -> bool:
    added = len(blocks.shape) - len(below.shape)
    if added < 0 or any(
        own not in (ours, (1,))
        for own, ours in zip(below.chunks, blocks.chunks[added:], strict=True)
    ):
        return False
    for index in blocks.grid:
        pairs = zip(index[added:], below.chunks, strict=True)
        key = below.key(tuple(n * (own != (1,)) for n, own in pairs))
        if _call(layer.get(blocks.key(index)))[:2] != (np.broadcast_to, key):
            return False
    return True


def _reshapes(blocks: Blocks, layer: MaterializedLayer, below: Blocks) -> bool:
    """Return whether each block is reshaped, and keeps the same elements.

    ``da.reshape_blockwise`` makes the same tasks for another order of the elements.
    """
    if prod(blocks.shape) != prod(below.shape):
        return False
    for index in blocks.grid:
        function, *arguments = _call(layer.get(blocks.key(index)))
        if getattr(function, "method", None) != "reshape" or len(arguments) != 2:
            return False
        key = arguments[0]
        if type(key) is not tuple or key[0] != below.name:
            return False
        if _elements(blocks, index) != _elements(below, key[1:]):
            return False
    return True


def _elements(blocks: Blocks, index: tuple[int, ...]) -> tuple[int, list[list[int]]]:
    """Return a block's places in the flattened array: the first, and then counts and
    strides."""
    first, stride = 0, 1
    runs: list[list[int]] = []
    spans = zip(blocks.grid.region(index), blocks.shape, strict=True)
    for (start, stop), length in reversed(list(spans)):
        first += start * stride
        if runs and prod(runs[-1]) == stride:
            runs[-1][0] *= stop - start
        elif stop - start != 1:
            runs.append([stop - start, stride])
        stride *= length
    return first, runs


def _slicing(
    blocks: Blocks, layer: MaterializedLayer, below: Blocks
) -> list[Pick] | None:
    """Return the basic index of a ``getitem`` layer, if its tasks agree on one."""
    rank = len(below.shape)
    axes: list[int | None] = [None] * rank
    ranges: list[set[tuple[int, range]]] = [set() for _ in range(rank)]
    for index in blocks.grid:
        task = layer.get(blocks.key(index))
        if isinstance(task, Task) and task.func in internals.GETITEMS:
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
        if (
            not step
            or sum(len(each) for _, each in found) != length
            or any(each != expected[at : at + len(each)] for at, each in found)
        ):
            return None
        picks.append(Pick(ours_axis, expected))
    return picks
