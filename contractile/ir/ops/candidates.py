"""The node that collects the few values of each row which lie between two limits."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from contractile.contraction import Shape
from contractile.ir.along_axis.rows import row_pieces
from contractile.ir.labels import Labels, axis_labels
from contractile.ir.ops.base import Describe, Node
from contractile.ir.reducers import Parts, Reducer, State
from contractile.ir.slice_functions import SliceFunction

COUNTS = 2
"""A result begins with two counts: of the values up to the lower limit, and of NaN."""

_PIECE = 2**16
# The bytes for each value of a piece, if all of them lie between their limits.
_PIECE_BYTES = 72
_VALUE_SECONDS, _CALL_SECONDS = 1.5e-9, 1e-4


@dataclass(frozen=True, eq=False, repr=False)
class Candidates(Node):
    """For each row and each pair of limits, the values strictly between those.

    A row is the last ``rank`` axes of the first operand, which has floats. The second
    has each row's pairs. After the `COUNTS` come the values in rising order, and then
    infinities. If there is no room for all the values, some are left out.
    """

    rank: int

    has_labels = True
    reduces = True
    may_hold_data = False

    def facts(self) -> Hashable:
        return self.rank

    def digest_facts(self, describe: Describe) -> Any:
        return "candidates", self.rank

    def evaluate(self, *operands: np.ndarray) -> Any:
        function = self.slice_function()
        parts = function.parts(self.dtype)
        state = [np.empty(self.shape[:-1] + extra, dtype) for dtype, extra in parts]
        function.run(operands, state, False)
        return function.reducer.finish(state)

    def text(self, operands: Sequence[str]) -> str:
        return f"values of {operands[0]} between {operands[1]}"

    def labels(self) -> Labels:
        rows = self.operands[0]
        values, own = axis_labels(rows.ndim), ("pair", "kept", "limit")
        loops, lengths = values[: rows.ndim - self.rank], (*self.shape[-2:], 2)
        size = dict(zip((*values, *own), (*rows.shape, *lengths), strict=True))
        inputs = values, (*loops, "pair", "limit")
        return Labels(inputs, (*loops, "pair", "kept"), size, own)

    @property
    def points(self) -> int:
        return max(self.size, self.operands[0].size)

    def slice_function(self) -> _Collect:
        kept = Kept(self.shape[-1] - COUNTS)
        return _Collect(self.rank, kept, self.operands[0].dtype)


def candidates(rows: Node, rank: int, limits: Node, room: int) -> Node:
    """Collect up to ``room`` values for each pair of limits."""
    shape = (*limits.shape[:-1], COUNTS + room)
    return Candidates(shape, np.dtype(np.float64), (rows, limits), rank)


@dataclass(frozen=True)
class Kept(Reducer):
    """Merges and finishes lists of values. A state has the values in any order, and
    beside them the `COUNTS` and the length of the list."""

    room: int

    name = "kept"

    @property
    def extra(self) -> Shape:
        return (COUNTS + self.room,)

    def parts(self, values: np.dtype, result: np.dtype) -> Parts:
        return (values, (self.room,)), (np.dtype(np.int64), (COUNTS + 1,))

    def identity(self, dtype: np.dtype) -> tuple[Any, ...]:
        return np.inf, 0

    def merge(self, state: State, other: State) -> None:
        (values, counts), (more, theirs) = state, other
        for at in np.ndindex(counts.shape[:-1]):
            space = values[at][counts[at][COUNTS] :][: theirs[at][COUNTS]]
            space[:] = more[at][: len(space)]
        counts += theirs

    def finish(self, state: State) -> np.ndarray:
        values, counts = state
        return np.concatenate([counts[..., :COUNTS], np.sort(values)], -1, dtype=float)


@dataclass(frozen=True)
class _Collect(SliceFunction):
    rank: int
    kept: Kept
    dtype: np.dtype

    @property
    def name(self) -> str:
        return "selection between limits"

    @property
    def reducer(self) -> Reducer:
        return self.kept

    def parts(self, dtype: np.dtype) -> Parts:
        return self.kept.parts(self.dtype, dtype)

    def workspace_bytes(self, shapes: Sequence[Shape]) -> int:
        # A list is finished by a sorted copy, and another in double precision.
        piece, rows = min(prod(shapes[0]), _PIECE), prod(shapes[1])
        return piece * _PIECE_BYTES + 32 * rows + 16 * self.kept.room

    def seconds(self, shapes: Sequence[Shape]) -> float:
        return shapes[1][-2] * (_CALL_SECONDS + prod(shapes[0]) * _VALUE_SECONDS)

    def run(
        self, operands: Sequence[np.ndarray], state: Sequence[np.ndarray], add: bool
    ) -> None:
        if not add:
            self.kept.reset(state)
        values, limits = operands
        loops, core = limits.shape[:-2], (None,) * self.rank
        axes = tuple(range(len(loops), values.ndim))
        for box in row_pieces(values, _PIECE):
            piece, rows = values[box], box[: len(loops)]
            lists, counts, pairs = (x[rows] for x in (*state, limits))
            if (missing := np.isnan(piece)).any():
                counts[..., 1] += _count(missing, axes)[..., None]
            for n in range(pairs.shape[-2]):
                low, high = (pairs[(..., n, end, *core)] for end in (0, 1))
                below = piece <= low
                counts[..., n, 0] += _count(below, axes)
                inside = (piece < high) > below
                _append(lists[..., n, :], counts[..., n, COUNTS], piece, inside)


def _count(flags: np.ndarray, axes: Shape) -> np.ndarray:
    if prod(flags.shape[n] for n in axes) == flags.size:
        return np.array(np.count_nonzero(flags))
    # With several rows in a piece, 16 bits hold each one's count.
    return flags.view(np.uint8).sum(axes, np.uint16)  # type: ignore[no-any-return]


def _append(
    lists: np.ndarray, lengths: np.ndarray, values: np.ndarray, chosen: np.ndarray
) -> None:
    """Add each row's chosen values to its list, as far as there is room."""
    order = np.argsort(chosen.strides)[::-1]
    laid = chosen.transpose(order)
    found = np.unravel_index(np.flatnonzero(laid), laid.shape)
    at = tuple(found[n] for n in np.argsort(order))
    lists, lengths = lists[None], lengths[None]  # A single row gets an axis too.
    rows = np.ravel_multi_index((0 * at[0], *at[: lengths.ndim - 1]), lengths.shape)
    by_row = np.argsort(rows.astype(np.uint16), kind="stable")
    rows, added = rows[by_row], np.bincount(rows, minlength=lengths.size)
    places = (lengths.ravel() + added - added.cumsum())[rows] + np.arange(len(rows))
    fits = places < lists.shape[-1]
    where = np.unravel_index(rows[fits], lengths.shape)
    lists[(*where, places[fits])] = values[at][by_row[fits]]
    lengths += added.reshape(lengths.shape)
