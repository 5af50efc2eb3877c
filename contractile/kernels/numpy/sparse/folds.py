"""Reductions of a sparse matrix, along its axes or into groups."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import product
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from contractile.ir.entries import BATCH_ENTRIES, Entries
from contractile.ir.grouping import require_below
from contractile.ir.ops.scatter import GroupUpdate
from contractile.ir.reducers import ArgExtreme, Mean, Variance
from contractile.ir.reducers.base import INDEX, double_of
from contractile.kernels.base import Estimate, Kernel, SliceOp
from contractile.kernels.calls import Call
from contractile.kernels.numpy import rates
from contractile.kernels.numpy.pieces import aligned
from contractile.kernels.numpy.slice_calls import function_for
from contractile.kernels.numpy.sparse.fold_tables import (
    Offsets,
    Table,
    Target,
    best,
    cells_of,
    combined,
    is_by_line,
    line_offsets,
    moments,
)
from contractile.kernels.numpy.sparse.slices import Expected, result_points
from contractile.kernels.processor import Processor
from contractile.recipe import Instruction

if TYPE_CHECKING:
    from contractile.partition.lowering.stage_ir import Op

_POSITION_SECONDS, _LOOKUP_SECONDS = 3e-9, 4e-9
# How often a reducer goes through the entries, and how many tables it holds at once.
_PASSES_AND_TABLES = {
    "sum": (1, 1),
    "mean": (1, 2),
    "var": (3, 5),
    "argmin": (4, 9),
    "argmax": (4, 9),
}
_NOWHERE = -1


class SparseFold(Kernel):
    """Combines the stored entries into a table, and then the zeros all at once."""

    reads_sparse = True
    adds_in_place = True

    def accepts(self, op: Op) -> bool:
        return op.reducer is not None

    def estimates(self, work: SliceOp, processor: Processor) -> Iterator[Estimate]:
        reducer, expected, op = work.op.reducer, Expected.of(work), work.op
        assert reducer is not None
        # The axes whose positions each have a place in the result, or a group.
        placed = [x for x in work.terms[0] if x < work.rank or op.function is not None]
        positions, cells = sum(work.sides[x] for x in placed), result_points(work)
        labels = 0 if op.function is None else work.sides[-1]
        passes, tables = _PASSES_AND_TABLES.get(reducer.name, (2, 3))
        each = passes * self.entry_seconds(set(placed) <= {expected.axis})
        each += _LOOKUP_SECONDS * (passes > 2)
        seconds = passes * rates.SPARSE_CALL + expected.entries * each
        seconds += (
            labels + expected.lines
        ) * _POSITION_SECONDS + tables * cells * rates.STATE_ELEMENT
        # A table of groups has a row more, for the positions that are left out.
        cells += positions - labels if labels else 0
        wide = double_of(work.sparse[0].layout.dtype).itemsize
        scratch = cells * wide * tables + labels * 24 + expected.piece * 24
        scratch += min(BATCH_ENTRIES, cells + expected.piece) * 16 * wide
        yield Estimate(seconds, self, scratch)

    def entry_seconds(self, by_line: bool) -> float:
        return rates.SPARSE_ENTRY * (0.5 if by_line else 4)

    def run(self, call: Call) -> None:
        reducer, matrix = call.step.reducer, call.arrays[0]
        assert reducer is not None
        pairs = zip(matrix.places(call, 0), matrix.shape, strict=True)
        targets = [_target(call, *pair) for pair in pairs]
        result, axes = tuple(range(call.state[0].ndim)), tuple(x.axis for x in targets)
        state = [aligned(part, result, axes) for part in call.state]
        if not call.add:
            reducer.reset(state)
        down, across = targets
        offsets = down.places * len(across.counts), across.places
        table = Table(matrix, targets, offsets, partial(self.combine, offsets))
        with np.errstate(all="ignore"):
            if isinstance(reducer, ArgExtreme):
                values, found = best(reducer, table, state[0].dtype, _steps(call))
                own = [values, _in_the_whole(found, call)]
            elif isinstance(reducer, Mean | Variance):
                own = moments(reducer, table, state[1].dtype)
            else:
                own = [combined(reducer, table, state[0].dtype)]
            own = [x.reshape(len(down.counts), -1) for x in own]
            # Merging makes temporary arrays, so it is done a part at a time.
            spans = _spans(down.length, max(1, BATCH_ENTRIES // across.length))
            for part in product(spans, _spans(across.length, BATCH_ENTRIES)):
                reducer.merge([x[part] for x in state], [x[part] for x in own])

    def combine(
        self, offsets: Offsets, ufunc: np.ufunc, table: np.ndarray, piece: Entries
    ) -> None:
        """Combine each entry of a piece into its place in a flat table."""
        # NumPy adds a run of floats pairwise, so they need no wider dtype for that.
        stored = piece.values.dtype
        dtype = stored if stored.char in "fdFD" else table.dtype
        by_line = is_by_line(offsets, piece)
        for batch in [piece] if by_line and dtype == stored else piece.batches():
            if by_line:
                filled = np.flatnonzero(batch.lengths)
                cells = line_offsets(offsets, batch)[filled]
                values = ufunc.reduceat(batch.values, batch.starts[filled], dtype=dtype)
            else:
                cells, values = cells_of(offsets, batch), batch.values
            ufunc.at(table, cells, values.astype(table.dtype, copy=False))

    def describe(self, step: Instruction) -> str:
        return f"{fold_name(step)} (NumPy)"


def fold_name(step: Instruction) -> str:
    assert step.reducer is not None
    return f"sparse {step.function.name if step.function else step.reducer.full_name}"


def _target(call: Call, place: int | None, length: int) -> Target:
    step, rank = call.step, len(call.step.value.labels)
    if place is not None and place < rank:
        return Target(place, length, 1, np.broadcast_to(INDEX.type(1), length))
    if place is None or step.function is None:
        return Target(_NOWHERE, 1, 0, np.array([length]))
    update = function_for(call)
    assert isinstance(update, GroupUpdate)
    labels = np.broadcast_to(call.arrays[1], (length,))
    require_below(labels, update.size)
    axis = next((x for x in range(rank) if x not in step.terms[0]), _NOWHERE)
    groups = 1 if axis == _NOWHERE else call.sides[axis]
    places = labels.astype(INDEX) - update.first_group
    places[(places < 0) | (places >= groups)] = groups
    return Target(axis, groups, places, np.bincount(places, minlength=groups + 1))


def _spans(length: int, most: int) -> list[slice]:
    return [slice(n, min(length, n + most)) for n in range(0, length, most)]


def _steps(call: Call) -> list[int]:
    """Return how far each of the matrix's axes moves the slice's flat reduced index."""
    rank, sides = len(call.step.value.labels), call.sides
    places = call.arrays[0].places(call, 0)
    return [0 if x is None or x < rank else prod(sides[x + 1 :]) for x in places]


def _in_the_whole(indices: np.ndarray, call: Call) -> np.ndarray:
    """Turn flat indices within the slice into those over the whole reduced axes."""
    found, step = np.zeros_like(indices), 1
    for label in reversed(call.step.reduced):
        start, stop = call.here[label]
        indices, along = np.divmod(indices, stop - start)
        found += (start + along) * step
        step *= call.size[label]
    return found
