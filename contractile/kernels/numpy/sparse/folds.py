"""Reductions of a sparse matrix, along its axes or into groups."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from contractile.ir.entries import Entries
from contractile.ir.grouping import require_below
from contractile.ir.ops.scatter import GroupUpdate
from contractile.ir.reducers import Mean, Reducer, Variance
from contractile.ir.reducers.base import INDEX, double_of
from contractile.kernels.base import Estimate, Kernel, SliceOp
from contractile.kernels.calls import Call
from contractile.kernels.numpy import rates
from contractile.kernels.numpy.pieces import aligned
from contractile.kernels.numpy.slice_calls import function_for
from contractile.kernels.numpy.sparse.slices import Expected, result_points
from contractile.kernels.processor import Processor
from contractile.recipe import Instruction

if TYPE_CHECKING:
    from contractile.partition.lowering.stage_ir import Op

_POSITION_SECONDS, _DEVIATION_SECONDS = 3e-9, 4e-9
_NOWHERE = -1

Offsets = tuple[np.ndarray | None, ...]
"""For each axis of a slice, its positions' offsets in a table, or None if reduced."""
Combine = Callable[[np.ufunc, np.ndarray, Entries], None]


class _Target(NamedTuple):
    """Where the positions along one axis of a slice go in the result."""

    axis: int
    """The result's axis, if it has one for them."""
    length: int
    places: np.ndarray | None
    """None if all go to one place. A place of ``length`` leaves a position out."""
    counts: np.ndarray
    """How many positions go to each place."""


class SparseFold(Kernel):
    """Combines the stored entries into a table, and then the zeros all at once."""

    reads_sparse = True
    adds_in_place = True

    def accepts(self, op: Op) -> bool:
        return op.reducer is not None

    def estimates(self, work: SliceOp, processor: Processor) -> Iterator[Estimate]:
        reducer, expected, cells = (
            work.op.reducer,
            Expected.of(work),
            result_points(work),
        )
        assert reducer is not None
        others = [x for x in work.terms[0] if x != expected.axis]
        by_line = work.op.function is None and all(x >= work.rank for x in others)
        passes = 3 if isinstance(reducer, Variance) else 1 if reducer.adds else 2
        each = passes * self.entry_seconds(by_line)
        each += _DEVIATION_SECONDS * isinstance(reducer, Variance)
        positions = sum(work.sides[x] for x in work.terms[0])
        seconds = passes * rates.SPARSE_CALL + expected.entries * each
        seconds += passes * (
            positions * _POSITION_SECONDS + cells * rates.STATE_ELEMENT
        )
        wide = double_of(work.sparse[0].layout.dtype).itemsize
        # A table of groups has a row more, for the positions that are left out.
        cells += positions * (work.op.function is not None)
        scratch = cells * wide * (2 if reducer.adds else 12) + positions * 40
        scratch += expected.piece * (24 + passes * wide)
        yield Estimate(seconds, self, scratch)

    def entry_seconds(self, by_line: bool) -> float:
        return rates.SPARSE_ENTRY * (1 if by_line else 5)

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
        offsets = (
            None if down.places is None else down.places * len(across.counts),
            across.places,
        )
        sizes = np.multiply.outer(down.counts, across.counts)
        with np.errstate(all="ignore"):
            combine = partial(self.combine, offsets)
            own = _state(reducer, matrix, state, sizes.reshape(-1), offsets, combine)
            own = [x.reshape(sizes.shape)[: down.length, : across.length] for x in own]
            reducer.merge(state, own)

    def combine(
        self, offsets: Offsets, ufunc: np.ufunc, table: np.ndarray, piece: Entries
    ) -> None:
        """Combine each entry of a piece into its place in a flat table."""
        for batch in piece.batches():
            if offsets[1 - batch.axis] is None:
                filled = np.flatnonzero(batch.lengths)
                starts, cells = (
                    batch.starts[filled],
                    line_offsets(offsets, batch)[filled],
                )
                values = ufunc.reduceat(batch.values, starts, dtype=table.dtype)
            else:
                cells, values = _cells(offsets, batch), batch.values.astype(table.dtype)
            ufunc.at(table, cells, values)

    def describe(self, step: Instruction) -> str:
        return f"{fold_name(step)} (NumPy)"


def fold_name(step: Instruction) -> str:
    assert step.reducer is not None
    return f"sparse {step.function.name if step.function else step.reducer.full_name}"


def line_offsets(offsets: Offsets, piece: Entries) -> np.ndarray:
    along = offsets[piece.axis]
    return np.zeros(len(piece.lines), INDEX) if along is None else along[piece.lines]


def _cells(offsets: Offsets, piece: Entries) -> np.ndarray:
    cells = line_offsets(offsets, piece).repeat(piece.lengths)
    if (across := offsets[1 - piece.axis]) is not None:
        cells += across.take(piece.indices, mode="wrap")
    return cells


def _target(call: Call, place: int | None, length: int) -> _Target:
    step, rank = call.step, len(call.step.value.labels)
    if place is not None and place < rank:
        return _Target(place, length, np.arange(length), np.ones(length, INDEX))
    if place is None or step.function is None:
        return _Target(_NOWHERE, 1, None, np.array([length]))
    update = function_for(call)
    assert isinstance(update, GroupUpdate)
    labels = np.broadcast_to(call.arrays[1], (length,))
    require_below(labels, update.size)
    axis = next((x for x in range(rank) if x not in step.terms[0]), _NOWHERE)
    groups = 1 if axis == _NOWHERE else call.sides[axis]
    places = labels.astype(INDEX) - update.first_group
    places[(places < 0) | (places >= groups)] = groups
    return _Target(axis, groups, places, np.bincount(places, minlength=groups + 1))


def _state(
    reducer: Reducer,
    matrix: Iterable[Entries],
    like: list[np.ndarray],
    sizes: np.ndarray,
    offsets: Offsets,
    combine: Combine,
) -> list[np.ndarray]:
    """Return the state for a slice, whose cells stand for ``sizes`` values each."""

    def count(table: np.ndarray, piece: Entries, step: int) -> None:
        steps = np.full(len(piece.values), step, np.int8)
        combine(np.add, table, piece._replace(values=steps))

    absent = sizes.copy()
    if not isinstance(reducer, Mean | Variance):
        dtype = like[0].dtype
        ufunc = reducer.ufunc(dtype)
        assert ufunc is not None
        dtype = double_of(dtype) if reducer.adds and dtype.kind in "fc" else dtype
        reducer.reset([total := np.empty(len(sizes), dtype)])
        for piece in matrix:
            combine(ufunc, total, piece)
            if not reducer.adds:
                count(absent, piece, -1)
        if not reducer.adds:
            ufunc(total, dtype.type(0), out=total, where=absent > 0)
        return [total]

    def numbers(piece: Entries) -> Entries:
        skips = reducer.skip_nan and np.isnan(piece.values).any()
        return piece.only(np.flatnonzero(~np.isnan(piece.values))) if skips else piece

    total = np.zeros(len(sizes), like[1].dtype)
    for piece in matrix:
        if (some := numbers(piece)) is not piece:
            count(sizes, piece.only(np.flatnonzero(np.isnan(piece.values))), -1)
        combine(np.add, total, some)
        if isinstance(reducer, Variance):
            count(absent, piece, -1)
    if isinstance(reducer, Mean):
        return [sizes, total]
    mean = total / np.maximum(sizes, 1)
    squares = absent * abs(mean) ** 2
    for piece in (x for each in matrix for x in numbers(each).batches()):
        deviations = abs(piece.values - mean[_cells(offsets, piece)])
        combine(np.add, squares, piece._replace(values=np.square(deviations)))
    return [sizes, mean, squares]
