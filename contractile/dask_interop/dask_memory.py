"""How much memory Dask may take to compute an array that we cannot see into.

The array's own size says little: ten singular values may rest on a whole file.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import isfinite, prod

from dask.highlevelgraph import HighLevelGraph, Layer

from contractile.dask_interop.layers import LazyLayer
from contractile.dask_interop.operands import Blocks
from contractile.ir import Load, Node, in_order
from contractile.storage import Source


def largest_block_bytes(blocks: Blocks) -> int:
    """Find the largest block of any array on the way to ``blocks``."""
    sizes = [prod(map(max, blocks.chunks)) * blocks.dtype.itemsize]
    for layer in blocks.graph.layers.values():
        if isinstance(layer, LazyLayer):
            sizes.append(prod(map(max, layer.chunks)) * layer.node.dtype.itemsize)
        else:
            sizes.append(_noted_bytes(layer, "chunksize"))
    return max(sizes)


def held_bytes(blocks: Blocks) -> int:
    """Estimate what Dask may hold at once, since it does not count bytes itself.

    That is the largest array on the way to ``blocks``, or all of the inputs together.
    """
    graph = blocks.graph
    ours = [x.node for x in graph.layers.values() if isinstance(x, LazyLayer)]
    # Under Dask, our programs keep products and reductions in memory, not in scratch.
    kept = [*ours, *(x for x in in_order(ours) if x.reduces)]
    return max(
        prod(blocks.shape) * blocks.dtype.itemsize,
        *(node.nbytes for node in kept),
        *(_noted_bytes(layer, "shape") for layer in graph.layers.values()),
        _bytes_read(ours) + _bytes_of_dask_inputs(graph),
    )


def _noted_bytes(layer: Layer, lengths: str) -> int:
    """Read a size from Dask's notes on a layer's array, or give 0 if it is unknown."""
    notes = getattr(layer, "collection_annotations", None) or {}
    nbytes = prod(notes[lengths]) * notes["dtype"].itemsize if lengths in notes else 0
    return int(nbytes) if isfinite(nbytes) else 0


def _bytes_read(roots: Sequence[Node]) -> int:
    """Add up what programs read from sources, of which a view reads only its part."""
    read = {x: x.nbytes for x in roots if _is_source(x)}
    for node in in_order(roots):
        for load in filter(_is_source, node.operands):
            part = node.nbytes if node.is_view else load.nbytes
            read[load] = min(load.nbytes, read.get(load, 0) + part)
    return sum(read.values())


def _is_source(node: Node) -> bool:
    return isinstance(node, Load) and isinstance(node.origin, Source)


def _bytes_of_dask_inputs(graph: HighLevelGraph) -> int:
    """Add up the arrays that Dask makes from no other, as ``da.from_zarr`` does."""

    def is_array(name: str) -> bool:
        layer = graph.layers[name]
        return isinstance(layer, LazyLayer) or _noted_bytes(layer, "shape") > 0

    def is_input(name: str) -> bool:
        below = graph.dependencies[name]
        return not any(is_array(x) or graph.dependencies[x] for x in below)

    inputs = filter(is_input, graph.layers)
    return sum(_noted_bytes(graph.layers[name], "shape") for name in inputs)
