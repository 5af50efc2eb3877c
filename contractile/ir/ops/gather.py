"""The node for a table's values at indices that are themselves a node."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from contractile.contraction import Shape
from contractile.ir.calls import Call, Slot
from contractile.ir.formula import Places, through_moves
from contractile.ir.indices import require_inside
from contractile.ir.labels import UNIT, Labels, axis_labels
from contractile.ir.ops.base import Describe, Node
from contractile.ir.ops.map import Map
from contractile.ir.ops.view import view
from contractile.ir.slice_functions import SliceFunction

_GATHERED = "at"
# The seconds for each index, and for each byte of the result.
_INDEX_SECONDS, _BYTE_SECONDS = 3e-9, 1.5e-10


@dataclass(frozen=True)
class Lookup(SliceFunction):
    """Says how the axes of a table and of its indices lie in the result, and looks the
    values up.

    An axis of the result that both have is *shared*: there the index at each position
    applies only to the table at that position, as in ``np.take_along_axis``.
    """

    axis: int
    """The table's axis that the indices count along."""
    table: Places
    """The result's axis for each of the table's. It is None for ``axis``, and for an
    axis of length 1 that broadcasts."""
    indices: Places
    itemsize: int
    named_axis: int
    """The number by which the user knows ``axis``, for errors."""

    # The rest only steer the planner, and how a virtual source reads its table.
    rising: bool = False
    """Whether the indices are expected to ascend."""
    bucket: int = 0
    """If not 0, they ascend only from one span of so many positions to the next."""
    runs: int = 0
    """If not 0, a batch of them fills about so many runs of consecutive positions."""
    batch: int = 2**17
    """How many indices are sorted at a time."""
    cell: int = 2**18
    """How many values of the table are held at a time, if its chunks allow."""

    @property
    def name(self) -> str:
        return "gather"

    @property
    def in_shuffle(self) -> bool:
        """Whether the planner has made it. A resumed job brings such nodes back to the
        planner, which must then leave them as they are."""
        return bool(self.bucket or self.runs)

    @property
    def shared(self) -> list[int]:
        """The axes of the indices that the table has too."""
        places = enumerate(self.indices)
        return [n for n, place in places if place is not None and place in self.table]

    def check(self, indices: np.ndarray, length: int) -> None:
        """Raise NumPy's error unless all the indices lie within an axis."""
        require_inside(indices, self.named_axis, length)

    def table_view(self, table: np.ndarray) -> np.ndarray:
        """View a table with ``axis`` first, the shared axes next, and then its own."""
        shared = [self.table.index(self.indices[n]) for n in self.shared]
        return _only(table, [self.axis, *shared, *self.own_axes])

    def result_view(self, result: np.ndarray) -> np.ndarray:
        """View a result with the axes of the indices first, then the table's own."""
        return _only(result, [*self.indices, *(self.table[n] for n in self.own_axes)])

    @property
    def own_axes(self) -> list[int]:
        """The axes of the table that the result has, and the indices lack."""
        places = enumerate(self.table)
        return [n for n, x in places if x is not None and x not in self.indices]

    def run(
        self, operands: Sequence[np.ndarray], state: Sequence[np.ndarray], add: bool
    ) -> None:
        table, indices = operands
        self.check(indices, table.shape[self.axis])
        self.look_up(table, indices, state[0])

    def look_up(self, table: np.ndarray, indices: np.ndarray, out: np.ndarray) -> None:
        """Fill ``out``, given indices that have been checked."""
        indices, axis = indices.astype(np.intp, copy=False), self.axis
        places = [*self.table[:axis], *self.indices, *self.table[axis + 1 :]]
        # np.take is faster, but would first copy a table that is not contiguous.
        dense = table.flags.c_contiguous and table.flags.aligned
        if dense and places == list(range(out.ndim)):
            np.take(table, indices, axis, out, mode="wrap")
            return
        grid = np.indices(indices.shape, sparse=True) if self.shared else ()
        if self.shared and dense and not self.own_axes and indices.min() >= 0:
            # One flat index is several times faster than an index for each axis.
            steps = [x // table.itemsize for x in self.table_view(table).strides]
            flat = indices * steps[0]
            for n, step in zip(self.shared, steps[1:], strict=True):
                flat += grid[n] * step
            np.take(table, flat, None, self.result_view(out), mode="wrap")
            return
        index = (indices, *(grid[n] for n in self.shared))
        self.result_view(out)[...] = self.table_view(table)[index]

    def workspace_bytes(self, shapes: Sequence[Shape]) -> int:
        # A copy of the result, and of the indices as they are cast and counted.
        return prod(shapes[-1]) * self.itemsize + prod(shapes[1]) * 24

    def seconds(self, shapes: Sequence[Shape]) -> float:
        nbytes = prod(shapes[-1]) * self.itemsize
        runs = prod(shapes[-1]) // prod(shapes[0][self.axis + 1 :])
        return 1e-5 + runs * _INDEX_SECONDS + nbytes * _BYTE_SECONDS


def _only(array: np.ndarray, axes: Sequence[int | None]) -> np.ndarray:
    """View an array along these axes alone. None adds an axis of length 1, and all the
    axes that are left out have that length."""
    named = [x for x in axes if x is not None]
    others = [x for x in range(array.ndim) if x not in named]
    kept = (None if x is None else slice(None) for x in axes)
    index: Any = (*[0] * len(others), *kept, ...)
    return array.transpose([*others, *named])[index]


@dataclass(frozen=True, eq=False, repr=False)
class Gather(Node):
    """The first operand, a table, at the integer indices that the second holds.

    A negative index counts from the end, and one out of range raises IndexError when
    it is used.
    """

    lookup: Lookup
    fused: bool = False
    """Whether a stage holds all of the indexed axis, and looks values up in an op of
    its own. Otherwise the node is a virtual source. The planner chooses."""

    has_labels = True
    may_hold_data = False

    def facts(self) -> Hashable:
        return self.lookup, self.fused

    def digest_facts(self, describe: Describe) -> Any:
        return "gather", self.lookup.axis, self.lookup.table, self.lookup.indices

    def evaluate(self, *operands: np.ndarray) -> Any:
        table, indices = operands
        lookup = self.lookup
        grid = np.indices(self.shape, sparse=True)

        def at(places: Places) -> list[Any]:
            return [0 if place is None else grid[place] for place in places]

        index = at(lookup.table)
        index[lookup.axis] = indices[tuple(at(lookup.indices))]
        return np.broadcast_to(table[tuple(index)], self.shape)

    def text(self, operands: Sequence[str]) -> str:
        return f"gather {operands[0]} at {operands[1]} along axis {self.lookup.axis}"

    def labels(self) -> Labels:
        lookup, output = self.lookup, axis_labels(self.ndim)
        table, indices = (
            [UNIT if place is None else output[place] for place in places]
            for places in (lookup.table, lookup.indices)
        )
        table[lookup.axis] = _GATHERED
        size = dict(zip(output, self.shape, strict=True))
        size |= {_GATHERED: self.operands[0].shape[lookup.axis], UNIT: 1}
        return Labels((tuple(table), tuple(indices)), output, size, (_GATHERED,))

    @property
    def reduces(self) -> bool:
        return self.fused

    @property
    def is_virtual_source(self) -> bool:
        return not self.fused

    @property
    def points(self) -> int:
        return self.size

    def slice_function(self) -> SliceFunction | None:
        return self.lookup if self.fused else None

    def without_transpose(self) -> Gather:
        """Return the same gather, with any transpose of its table folded in."""
        lookup, (table, indices) = self.lookup, self.operands
        marked = list(lookup.table)
        marked[lookup.axis] = -1
        beneath, places = through_moves(table, tuple(marked))
        named = [place for place in places if place is not None]
        repeats = beneath.size != table.size or len(set(named)) < len(named)
        if beneath is table or repeats or -1 not in named:
            return self
        moved = tuple(None if place == -1 else place for place in places)
        lookup = replace(lookup, axis=places.index(-1), table=moved)
        return replace(self, operands=(beneath, indices), lookup=lookup)


def gather(
    table: Node,
    indices: Node,
    axis: int,
    named_axis: int | None = None,
    rising: bool = False,
) -> Node:
    """Make ``np.take(table, indices, axis)``. Errors call the axis ``named_axis``."""
    after = axis + indices.ndim
    shape = (*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :])
    places = (*range(axis), None, *range(after, len(shape)))
    named = axis if named_axis is None else named_axis
    lookup = Lookup(
        axis, places, tuple(range(axis, after)), table.dtype.itemsize, named, rising
    )
    return _gather(table, indices, lookup, shape)


def gather_along(
    table: Node, indices: Node, axis: int, named_axis: int | None = None
) -> Node:
    """Make ``np.take_along_axis(table, indices, axis)``, whose other axes broadcast."""
    others = (*table.shape[:axis], 1, *table.shape[axis + 1 :])
    shape = np.broadcast_shapes(others, indices.shape)
    ours, theirs = (
        [n if length == shape[n] else None for n, length in enumerate(x.shape)]
        for x in (table, indices)
    )
    ours[axis] = None
    named = axis if named_axis is None else named_axis
    lookup = Lookup(axis, tuple(ours), tuple(theirs), table.dtype.itemsize, named)
    return _gather(table, indices, lookup, shape)


def checked_positions(indices: Node, length: int, named_axis: int) -> Node:
    """Make indices into an axis non-negative ``intp``, or the job raise IndexError."""
    call = Call(positions_inside, (Slot(0), length, named_axis))
    return Map(indices.shape, np.dtype(np.intp), (indices,), call)


def positions_inside(indices: np.ndarray, length: int, axis: int) -> np.ndarray:
    """Do the work of `checked_positions`. Stored digests hold this function's name."""
    require_inside(indices := np.asarray(indices), axis, length)
    positions = indices.astype(np.intp)
    return np.add(positions, length, out=positions, where=positions < 0)


def _gather(table: Node, indices: Node, lookup: Lookup, shape: Shape) -> Node:
    if not prod(shape):
        return view(table, (), shape)
    if not table.size:
        raise IndexError("cannot do a non-empty take from an empty axes.")
    return Gather(shape, table.dtype, (table, indices), lookup)
