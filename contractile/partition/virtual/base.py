"""The interface by which a kind of node is read as a virtual source."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import singledispatch
from math import prod
from typing import NamedTuple, Protocol

import numpy as np

from contractile.contraction import Region, Shape
from contractile.ir import Node
from contractile.ir.entries import Entries, Wanted
from contractile.kernels import Workspace
from contractile.partition.request import Layout
from contractile.recipe import PIECE_POINTS
from contractile.storage.base import Source, Stream, extent
from contractile.storage.regions import batches

_PAGE = 4096
IN_MEMORY_RATE = 5e9
"""The bytes per second at which an array in memory is copied."""


class Virtual(Protocol):
    """A virtual source as a task holds it."""

    dtype: np.dtype
    chunks: Shape
    order: tuple[int, ...]
    sources: Mapping[int, Source]
    """Those of its operands that the task needs, by their numbers."""


class Compact(NamedTuple):
    """A box of another source, of which a region's values are a strided view."""

    source: Source
    region: Region
    expand: Callable[[np.ndarray], np.ndarray]
    """Makes that view from the values of the box."""


class VirtualRead(ABC):
    """Says how a node is made from its operands as it is read.

    A subclass is a frozen dataclass that holds no node, since tasks carry it.
    """

    @abstractmethod
    def layout(
        self, node: Node, operands: Sequence[Node], layouts: Sequence[Layout]
    ) -> Layout:
        """Describe the node to the planner, given its operands as stored arrays.

        The layout's ``overhead`` must cover all that ``read`` allocates.
        """

    @abstractmethod
    def needs(self, region: Region) -> Iterator[tuple[int, Region]]:
        """Yield the number of each operand that a region is made from, with a box of
        that operand which holds all that may be read of it."""

    @abstractmethod
    def read(
        self, of: Virtual, region: Region, out: np.ndarray, room: Workspace
    ) -> None:
        """Fill ``out`` with a region, taking any buffers from ``room``."""

    def entries(self, of: Virtual, region: Region, wanted: Wanted) -> Iterator[Entries]:
        """Yield a region of a sparse node, as ``Source.entries`` does."""
        raise NotImplementedError(f"{type(self).__name__} gives no sparse array")

    def compact(self, of: Virtual, region: Region) -> Compact | None:
        """Return what a panel holds for a region, if not that region's own values.

        The layout's ``halo`` must then say which values those are.
        """
        return None

    def stream(self, of: Virtual) -> Stream | None:
        """Open the file in which the values lie as they would in memory, if any."""
        return None


@singledispatch
def virtual_read(node: Node) -> VirtualRead:
    """Return how a node is read. Each kind of virtual node registers itself here."""
    raise TypeError(f"{type(node).__name__} does not say how it is read")


@singledispatch
def lowered(node: Node, room: int) -> Node:
    """Return a virtual node in the form to plan: by default, as it is.

    A kind that can also be an op of a stage registers itself here. It may become one
    if the operands that it would need whole fit in ``room`` bytes.
    """
    return node


def pieces(
    of: Virtual | Source, region: Region, points: int = PIECE_POINTS
) -> Iterator[Region]:
    """Cut a region between chunks into pieces of about ``points`` values, which come
    in the order of storage. A piece may be as large as one chunk."""
    order, back = of.order, np.argsort(of.order)
    cells = tuple(of.chunks[axis] for axis in order)
    laid = tuple(region[axis] for axis in order)
    for piece in batches(laid, cells, max(1, points // prod(cells))):
        yield tuple(piece[axis] for axis in back)


def piece_bytes(node: Node, layout: Layout, points: int = PIECE_POINTS) -> int:
    """Return the size of the largest piece of a node that lies in such chunks."""
    points = max(points, prod(layout.chunks))
    return min(points, node.size) * node.dtype.itemsize


def read_unit(
    node: Node, layout: Layout, least: Mapping[int, int], uncut: int
) -> Shape:
    """Return the smallest box that storage delivers without waste, and that has the
    ``least`` lengths along some axes: whole chunks, or else runs of about a page.

    Rows of up to ``uncut`` bytes stay whole, since a read would cross their gaps.
    """
    is_chunked = prod(layout.chunks) > 1
    sides = list(layout.chunks) if is_chunked else [1] * node.ndim
    run = node.dtype.itemsize
    for axis in reversed(layout.order):
        if axis in least:
            sides[axis] = least[axis]
        elif not is_chunked:
            is_short = run * node.shape[axis] <= max(uncut, _PAGE)
            sides[axis] = node.shape[axis] if is_short else -(-_PAGE // run)
        run *= node.shape[axis]
    return tuple(sides)


def values_of(
    source: Source, region: Region, room: Workspace, name: Hashable
) -> np.ndarray:
    """View a region of a source in memory, or else read it into the named buffer."""
    values = view_of(source, region)
    if values is None:
        values = room.take(name, extent(region), source.dtype, source.order)
        source.read(region, values)
    return values


def view_of(source: Source, region: Region) -> np.ndarray | None:
    """View a region, if the source holds it in one array of its own dtype."""
    values = source.view(region) if hasattr(source, "view") else None
    return None if values is None or values.dtype != source.dtype else values
