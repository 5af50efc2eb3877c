"""A slice of a sparse input, as the kernels get it and as they estimate it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from contractile.contraction import Region
from contractile.ir.entries import PIECE_ENTRIES, Entries, Wanted
from contractile.ir.formula import Places
from contractile.kernels import interrupts
from contractile.kernels.base import SliceOp
from contractile.kernels.calls import Call
from contractile.kernels.workspace import Workspace
from contractile.recipe import Read

if TYPE_CHECKING:
    from contractile.storage import Source


class SparseSlice:
    """Gives a slice's entries in pieces, so that no crowd of them breaks the budget.

    If they are no more than the plan expects, they are read once and kept. Otherwise
    each kernel that goes through them reads them again.
    """

    def __init__(
        self, source: Source, region: Region, read: Read, room: Workspace
    ) -> None:
        most = min(read.entries, PIECE_ENTRIES)
        wanted = Wanted(most, read.distinct, room.recycler.empty)
        self._pieces, self._read = partial(source.entries, region, wanted), read
        self.shape = tuple(stop - start for start, stop in region)
        self.order = source.order
        self.identity = read.source, region
        """Equal for two slices of one step that have the same entries."""
        self._kept: list[Entries] | None = None

    def __iter__(self) -> Iterator[Entries]:
        if self._kept is not None:
            yield from self._kept
            return
        room, kept = self._read.entries, list[Entries]()
        for piece in self._pieces():
            interrupts.check()
            room -= len(piece.values) + 2 * len(piece.lines)
            kept = [*kept, piece] if room >= 0 else []
            yield piece
        self._kept = kept if room >= 0 else None

    def places(self, call: Call, operand: int) -> Places:
        """Return where each of the input's axes lies among a step's labels."""
        labels, term = self._read.value.labels, call.step.terms[operand]
        return tuple(
            None if x is None else term[labels.index(x)] for x in self._read.term
        )


class Expected(NamedTuple):
    """What the planner expects of one sparse operand's slice."""

    entries: float
    piece: int
    """The most entries of one piece."""
    lines: int
    axis: int | None
    """The position among the sides of the axis along which the lines lie."""

    @classmethod
    def of(cls, work: SliceOp, operand: int = 0) -> Expected:
        source, term = work.sparse[operand], work.op.terms[operand]
        places = dict(zip(source.axes, (work.places[x] for x in term), strict=True))
        spans = [work.sides[x] for x in places.values()]
        axis = places.get(source.layout.order[0])
        return cls(
            source.mean_entries(spans),
            min(PIECE_ENTRIES, source.room_for_entries(spans)),
            1 if axis is None else work.sides[axis],
            axis,
        )


def result_points(work: SliceOp) -> int:
    return prod(work.sides[: work.rank])
