"""What a Dask array is made of, read from its layers.

Dask has no public call for this. Whatever is not recognised beyond doubt is taken
as blocks for Dask to compute, which is always right.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from math import prod
from typing import Any

import dask.array as da
import numpy as np
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode, TaskRef

from contractile.dask_interop import internals, xarray_files
from contractile.dask_interop.dask_reductions import reduction_of
from contractile.dask_interop.layers import LazyLayer
from contractile.dask_interop.lazy import least
from contractile.dask_interop.operands import (
    Blocks,
    load_blocks,
    load_source,
    load_wrapped,
)
from contractile.dask_interop.patterns import Pattern, pattern_of
from contractile.ir import Load, Node, Recursion, build, in_order, unwind
from contractile.storage import Source, wrap_source
from contractile.worker.arrays import delivered


def recognise(array: da.Array) -> Node:
    """Return the node for a Dask array of numbers whose shape is known."""
    top = Blocks(array.shape, array.dtype, array.name, array.chunks, array.dask)
    if (node := _leaf(top)) is not None:
        return node
    reading = _Reading(top)
    node = unwind(reading.visit(top))
    if node.only_moves_axes and isinstance(node.operands[0], Load):
        return node  # so that an array and its transpose are one operand
    # Arithmetic on blocks that Dask has to make anyway is best done where they are.
    if not reading.largest_other or reading.largest_computed > reading.largest_other:
        return load_blocks(top)
    return node


def budget_beneath(graph: HighLevelGraph) -> int | None:
    """Return the smallest budget that an operation in the graph was given."""
    return least(x.memory for x in graph.layers.values() if isinstance(x, LazyLayer))


def sources_beneath(graph: HighLevelGraph) -> Iterator[Source]:
    """Find the sources that any layer of a graph is known to read."""
    roots = []
    for name, layer in graph.layers.items():
        if isinstance(layer, LazyLayer):
            roots.append(layer.node)
        elif xarray_files.is_lazy(value := _original(graph, name)):
            roots.append(xarray_files.load_lazy(value))
        elif source := _wrapped(value):
            yield source
    for node in in_order(roots):
        if isinstance(node, Load) and isinstance(node.origin, Source):
            yield node.origin


class _Reading:
    """Goes down through the layers that have a pattern."""

    def __init__(self, top: Blocks) -> None:
        self._top = top
        self._nodes: dict[str, Node] = {}
        self.largest_computed = self.largest_other = 0
        """The sizes of leaves: those that Dask computes, and those that we read."""

    @cached_property
    def _reduces_ours(self) -> bool:
        """Dask's reductions are left to it, unless they may be over our results or
        over files that xarray has opened."""
        graph = self._top.graph
        return any(
            isinstance(layer, LazyLayer) or xarray_files.is_lazy(_original(graph, name))
            for name, layer in graph.layers.items()
        )

    def _pattern(self, blocks: Blocks) -> Pattern | None:
        found = pattern_of(blocks)
        return found or (reduction_of(blocks) if self._reduces_ours else None)

    def visit(self, blocks: Blocks) -> Recursion[Node]:
        if blocks.name in self._nodes:
            return self._nodes[blocks.name]
        node = None if blocks is self._top else _leaf(blocks)
        if node is None and (pattern := self._pattern(blocks)) is not None:
            operands = []
            for below in pattern.inputs:
                operands.append((yield self.visit(below)))
            if (built := _built(pattern, operands, blocks)) is not None:
                return self._nodes.setdefault(blocks.name, built)
        if node is None:
            node = load_blocks(_alone(blocks))
        origin, size = node.origin if isinstance(node, Load) else None, node.size
        if not isinstance(origin, Blocks):
            self.largest_other = max(self.largest_other, size)
        elif not origin.held:
            self.largest_computed = max(self.largest_computed, size)
        return self._nodes.setdefault(blocks.name, node)


def _built(pattern: Pattern, operands: list[Node], blocks: Blocks) -> Node | None:
    """Build a pattern's node, or return None unless that is exactly what Dask says
    of its array."""
    try:
        node = pattern.build(*operands)
    except (ValueError, TypeError, ArithmeticError):  # Dask will raise it too.
        return None
    agrees = (node.shape, node.dtype) == (blocks.shape, build.native(blocks.dtype))
    return node if agrees else None


def _alone(blocks: Blocks) -> Blocks:
    """Return the blocks with a graph that lacks the layers above them."""
    if blocks.name not in blocks.graph.layers:
        return blocks
    return replace(blocks, graph=blocks.graph.cull_layers([blocks.name]))


def _original(graph: HighLevelGraph, name: str) -> Any:
    """Return what ``da.from_array`` was given, in a layer of its own or inline."""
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


def _leaf(blocks: Blocks) -> Node | None:
    """Recognise a result of ours, a file, or blocks that exist already."""
    layer, node = blocks.graph.layers.get(blocks.name), None
    if isinstance(layer, LazyLayer):
        node = layer.node
    elif isinstance(layer, MaterializedLayer):
        node = _persisted(blocks, layer)
    elif isinstance(layer, Blockwise) and internals.slices_plainly(layer):
        value = _original(blocks.graph, blocks.name)
        if (source := _wrapped(value)) is not None:
            # Of these libraries, only netCDF4 decodes what Dask asks it for.
            decodes = type(value).__module__.startswith("netCDF4")
            node = load_wrapped(source, value, decodes)
        elif xarray_files.is_lazy(value):
            node = xarray_files.load_lazy(value)
        elif type(value) in (np.ndarray, np.memmap):
            node = build.load(np.asarray(value))
    claimed = blocks.shape, build.native(blocks.dtype)
    return node if node is not None and (node.shape, node.dtype) == claimed else None


def _persisted(blocks: Blocks, layer: MaterializedLayer) -> Node | None:
    indices, values = [], []
    for index in blocks.grid:
        value = layer.get(blocks.key(index))
        if isinstance(value, TaskRef) and hasattr(value, "client"):  # a future
            return load_blocks(replace(_alone(blocks), held=True))
        value = value.value if isinstance(value, DataNode) else value
        if type(value) is not np.ndarray and not isinstance(value, np.generic):
            return None
        indices.append(index)
        values.append(value)
    source = delivered(blocks.grid, blocks.dtype, indices, *values)
    if not prod(blocks.shape):
        return build.load(np.empty(blocks.shape, blocks.dtype))
    return load_source(source, blocks.identity)
