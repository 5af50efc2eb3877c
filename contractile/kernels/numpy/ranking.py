"""The top k of each row, at the cost of about one comparison for each value."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING

import numpy as np

from contractile.ir import Reducer
from contractile.ir.reducers import State, TopK
from contractile.kernels.numpy.folding import Counter
from contractile.kernels.numpy.pieces import Box, boxes, extents
from contractile.kernels.numpy.reducer_states import BLOCK
from contractile.kernels.workspace import memory_order

if TYPE_CHECKING:
    from contractile.kernels.numpy.blocked_loops import BlockedLoop, Runner

_GROUPS = 128


def block_limit(reducer: Reducer) -> int:
    """Return the most values that are sorted at a time, beside as many of the state."""
    return max(2 * BLOCK, prod(reducer.extra))


def fold_ranked(
    blocked_loop: BlockedLoop,
    values_at: Runner,
    reducer: Reducer,
    state: State,
    count: Counter,
) -> None:
    """Fold into the state of ``topk`` or ``argtopk``."""
    assert isinstance(reducer, TopK)
    walk = blocked_loop.walk
    order = (*walk.parallel, *walk.axes)
    ranker = _Ranker(reducer, [x.squeeze(walk.axes)[None] for x in state])
    for _, pieces in blocked_loop.blocks():
        for box in pieces:
            rows = values_at(box).transpose(order)[None]
            kept = (slice(0, 1), *(box[n] for n in walk.parallel))
            ranker.take(rows if walk.axes else rows[..., None], kept, count.first(box))
    ranker.flush()


class _Ranker:
    """Collects the few values that beat their row's k-th, and ranks them in batches."""

    def __init__(self, reducer: TopK, state: State) -> None:
        self._reducer, self._state = reducer, state
        self._waiting: list[tuple[np.ndarray, ...]] = []
        self._count = 0

    def take(self, rows: np.ndarray, kept: Box, first: int) -> None:
        """Rank values for the state's rows ``kept``. They begin at index ``first``."""
        if self._sift(rows, kept, first):
            return
        reducer, limit = self._reducer, block_limit(self._reducer)
        width = min(rows.shape[-1], limit)
        sides = extents(rows.shape[:-1], max(1, limit // max(width, abs(reducer.k))))
        for box in boxes(rows.shape, (*sides, width)):
            part, (inner, start) = rows[box], _within(kept, first, box)
            # The part of a long row already ranked has raised the threshold for the
            # rest.
            if start == first or not self._sift(part, inner, start):
                state = [x[inner] for x in self._state]
                reducer.merge(state, _best(reducer, part, start))

    def _sift(self, rows: np.ndarray, kept: Box, first: int) -> bool:
        """Collect the values that may enter the state, or return False if many may."""
        if rows.dtype.kind == "c":  # No comparison gives their order among NaNs.
            return False
        k, state = self._reducer.k, [x[kept] for x in self._state]
        ties_lose = len(state) == 1 or state[1][..., -1].max() < first
        failed = _fails(k, rows, state[0][..., -1:], ties_lose)
        count = rows.size - int(np.count_nonzero(failed))
        groups = max(_GROUPS, 4 * abs(k))
        if count > 2 * abs(k) * prod(rows.shape[:-1]) and rows.shape[-1] >= 4 * groups:
            failed |= _fails(k, rows, _bar(k, rows, groups), False)
            count = rows.size - int(np.count_nonzero(failed))
        if count > rows.size // 16:
            return False
        if count:
            self._collect(rows, failed, kept, first, count)
        return True

    def _collect(
        self, rows: np.ndarray, failed: np.ndarray, kept: Box, first: int, count: int
    ) -> None:
        if count > BLOCK:
            for box in boxes(rows.shape, extents(rows.shape, BLOCK)):
                self._collect_few(rows[box], failed[box], *_within(kept, first, box))
        else:
            self._collect_few(rows, failed, kept, first)

    def _collect_few(
        self, rows: np.ndarray, failed: np.ndarray, kept: Box, first: int
    ) -> None:
        order = memory_order(failed)
        laid = failed.transpose(order)
        found = np.unravel_index(_zeros(laid.ravel()), laid.shape)
        where = tuple(found[order.index(n)] for n in range(len(order)))
        places = [x + span.start for x, span in zip(where, kept, strict=False)]
        numbers = np.ravel_multi_index(places, self._state[0].shape[:-1])
        self._waiting.append((numbers, rows[where], where[-1] + first))
        self._count += len(numbers) + 16  # The 16 is the arrays' own overhead.
        if self._count > BLOCK // 2:
            self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        numbers, *found = map(np.concatenate, zip(*self._waiting, strict=True))
        self._waiting, self._count = [], 0
        if not len(numbers):
            return
        order = np.argsort(numbers, kind="stable")
        found = [x[order] for x in found[: len(self._state)]]
        numbers = numbers[order]
        starts = np.flatnonzero(np.diff(numbers, prepend=-1, append=-1))
        width = max(np.diff(starts).max(), abs(self._reducer.k))
        step = max(1, block_limit(self._reducer) // width)
        for n in range(0, len(starts) - 1, step):
            edges = starts[n : n + step + 1]
            part = [x[edges[0] : edges[-1]] for x in found]
            self._enter(numbers[edges[:-1]], edges - edges[0], part)

    def _enter(self, numbers: np.ndarray, edges: np.ndarray, found: State) -> None:
        """Merge candidates into the rows ``numbers``. ``edges`` delimit each row's."""
        counts = np.diff(edges)
        padded = [np.empty((len(counts), counts.max()), x.dtype) for x in self._state]
        self._reducer.reset(padded)
        filled = np.arange(counts.max()) < counts[:, None]
        for part, values in zip(padded, found, strict=True):
            part[filled] = values
        where = np.unravel_index(numbers, self._state[0].shape[:-1])
        state = [x[where] for x in self._state]
        self._reducer.merge(state, padded)
        for whole, part in zip(self._state, state, strict=True):
            whole[where] = part


def _within(kept: Box, first: int, box: Box) -> tuple[Box, int]:
    """Return the state's rows and the first index for a part of a piece."""
    pairs = zip(kept, box, strict=False)
    inner = tuple(slice(x.start + y.start, x.start + y.stop) for x, y in pairs)
    return inner, first + box[-1].start


def _fails(k: int, rows: np.ndarray, bar: np.ndarray, ties_lose: bool) -> np.ndarray:
    """Flag values that do not beat the threshold ``bar``. NaN on either side passes."""
    if k > 0:
        return rows <= bar if ties_lose else rows < bar
    return rows >= bar if ties_lose else rows > bar


def _zeros(flags: np.ndarray) -> np.ndarray:
    """Return the positions of the few false flags, testing eight at a time."""
    whole = len(flags) // 8 * 8
    words = flags[:whole].view(np.uint64)
    some = np.flatnonzero(words != 0x0101010101010101)
    found = np.flatnonzero(~words[some].view(bool))
    rest = whole + np.flatnonzero(~flags[whole:])
    return np.concatenate([some[found >> 3] * 8 + (found & 7), rest])


def _bar(k: int, rows: np.ndarray, groups: int) -> np.ndarray:
    """Return a threshold that k values per row reach: the k-th of the groups' best."""
    whole = rows[..., : rows.shape[-1] // groups * groups]
    split = whole.reshape(*rows.shape[:-1], -1, groups)
    best = (np.maximum if k > 0 else np.fmin).reduce(split, -2)
    edge = groups - k if k > 0 else -k - 1
    best.partition(edge, -1)
    return best[..., edge, None]


def _best(reducer: TopK, rows: np.ndarray, first: int) -> State:
    """Return at least the top k of each row, in any order, and their indices."""
    k, length = reducer.k, rows.shape[-1]
    if length <= 2 * abs(k):
        return rows, np.broadcast_to(np.arange(first, first + length), rows.shape)
    edge = length - k if k > 0 else -k - 1
    parted = np.partition(rows, edge, -1)
    if not reducer.needs_indices:
        return (parted[..., edge:] if k > 0 else parted[..., :-k],)
    bar = parted[..., edge, None]
    chosen = ~(rows < bar if k > 0 else rows > bar)
    shape = (*rows.shape[:-1], abs(k))
    if rows.dtype.kind != "c" and np.count_nonzero(chosen) == prod(shape):
        order = (np.flatnonzero(chosen) % length).reshape(shape)
    elif k < 0:  # There are ties at the threshold.
        order = np.argsort(rows, -1, stable=True)[..., :-k]
    else:
        order = length - 1 - np.argsort(rows[..., ::-1], -1, stable=True)[..., -k:]
    return np.take_along_axis(rows, order, -1), order + first
