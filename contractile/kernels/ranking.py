"""The top k of each row, at the cost of about one comparison for each value."""

from __future__ import annotations

from math import prod

import numpy as np

from contractile.ir import Combiner
from contractile.kernels import combiners
from contractile.kernels.combiners import BLOCK, State
from contractile.kernels.folding import Counter
from contractile.kernels.pieces import Box, boxes, extents
from contractile.kernels.sweeps import Runner, Sweep


def block_limit(combiner: Combiner) -> int:
    """How many values are sorted at a time, at most, beside as many of the state."""
    return max(2 * BLOCK, abs(combiner.k))


def fold_ranked(
    sweep: Sweep, values_at: Runner, combiner: Combiner, state: State, count: Counter
) -> None:
    walk = sweep.walk
    order = (*walk.kept, *walk.axes)
    ranker = _Ranker(combiner, [x.squeeze(walk.axes)[None] for x in state])
    for _, pieces in sweep.blocks():
        for box in pieces:
            rows = values_at(box).transpose(order)[None]
            kept = (slice(0, 1), *(box[n] for n in walk.kept))
            ranker.take(rows if walk.axes else rows[..., None], kept, count.first(box))
    ranker.flush()


class _Ranker:
    """Collects the few values that beat their row's k-th, and ranks them in batches."""

    def __init__(self, combiner: Combiner, state: State) -> None:
        self._combiner, self._state = combiner, state
        self._waiting: list[tuple[np.ndarray, ...]] = []
        self._count = 0

    def take(self, rows: np.ndarray, kept: Box, first: int, whole: bool = True) -> None:
        """``rows`` are a part of the state's, and begin at index ``first``."""
        combiner, state = self._combiner, [x[kept] for x in self._state]
        passed = self._passed(rows, state, first)
        count = int(np.count_nonzero(passed))
        if count <= min(BLOCK, rows.size // 16):
            if count:
                self._collect(rows, passed, kept, first, count)
            return
        del passed
        k, length, limit = abs(combiner.k), rows.shape[-1], block_limit(combiner)
        if not whole:
            combiners.merge_ranked(combiner, state, _best(combiner, rows, first))
            return
        # The head of a long row raises the bar for the rest of it.
        head = min(length, limit)
        sides = extents(rows.shape[:-1], max(1, limit // max(head, k)))
        for *box, span in boxes(rows.shape, (*sides, head)):
            inner = tuple(
                slice(x.start + y.start, x.start + y.stop)
                for x, y in zip(kept, box, strict=True)
            )
            self.take(rows[(*box, span)], inner, first + span.start, whole=False)

    def _passed(self, rows: np.ndarray, state: State, first: int) -> np.ndarray:
        """All values that may enter the state. A NaN on either side passes."""
        if rows.dtype.kind == "c":  # whose order among NaNs no comparison gives
            return np.ones(rows.shape, bool)
        ties_lose = len(state) == 1 or state[1][..., -1].max() < first
        loses: np.ufunc
        if self._combiner.k > 0:
            loses = np.less_equal if ties_lose else np.less
        else:
            loses = np.greater_equal if ties_lose else np.greater
        failed = loses(rows, state[0][..., -1:])
        return np.logical_not(failed, out=failed)

    def _collect(
        self, rows: np.ndarray, passed: np.ndarray, kept: Box, first: int, count: int
    ) -> None:
        order = np.argsort([-x for x in passed.strides], kind="stable")
        laid = passed.transpose(order)
        found = np.unravel_index(np.flatnonzero(laid), laid.shape)
        where = tuple(found[n] for n in np.argsort(order))
        places = [x + span.start for x, span in zip(where, kept, strict=False)]
        numbers = np.ravel_multi_index(places, self._state[0].shape[:-1])
        self._waiting.append((numbers, rows[where], where[-1] + first))
        self._count += count + 16  # for the arrays themselves
        if self._count > BLOCK // 2:
            self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        numbers, *found = map(np.concatenate, zip(*self._waiting, strict=True))
        self._waiting, self._count = [], 0
        order = np.argsort(numbers, kind="stable")
        found = [x[order] for x in found[: len(self._state)]]
        numbers = numbers[order]
        starts = np.flatnonzero(np.diff(numbers, prepend=-1, append=-1))
        width = max(np.diff(starts).max(), abs(self._combiner.k))
        step = max(1, block_limit(self._combiner) // width)
        for n in range(0, len(starts) - 1, step):
            edges = starts[n : n + step + 1]
            part = [x[edges[0] : edges[-1]] for x in found]
            self._enter(numbers[edges[:-1]], edges - edges[0], part)

    def _enter(self, numbers: np.ndarray, edges: np.ndarray, found: State) -> None:
        """The values between two edges belong to the row of one of the numbers."""
        counts = np.diff(edges)
        padded = [np.empty((len(counts), counts.max()), x.dtype) for x in self._state]
        combiners.reset(self._combiner, padded)
        filled = np.arange(counts.max()) < counts[:, None]
        for part, values in zip(padded, found, strict=True):
            part[filled] = values
        where = np.unravel_index(numbers, self._state[0].shape[:-1])
        state = [x[where] for x in self._state]
        combiners.merge_ranked(self._combiner, state, padded)
        for whole, part in zip(self._state, state, strict=True):
            whole[where] = part


def _best(combiner: Combiner, rows: np.ndarray, first: int) -> State:
    """At least the top k of each row, in any order, and their indices."""
    k, length = combiner.k, rows.shape[-1]
    if length <= 2 * abs(k):
        return rows, np.broadcast_to(np.arange(first, first + length), rows.shape)
    edge = length - k if k > 0 else -k - 1
    parted = np.partition(rows, edge, -1)
    if combiner.name == "topk":
        return (parted[..., edge:] if k > 0 else parted[..., :-k],)
    bar = parted[..., edge, None]
    chosen = ~(rows < bar if k > 0 else rows > bar)
    shape = (*rows.shape[:-1], abs(k))
    if rows.dtype.kind != "c" and np.count_nonzero(chosen) == prod(shape):
        order = (np.flatnonzero(chosen) % length).reshape(shape)
    elif k < 0:  # There are ties at the bar.
        order = np.argsort(rows, -1, stable=True)[..., :-k]
    else:
        order = length - 1 - np.argsort(rows[..., ::-1], -1, stable=True)[..., -k:]
    return np.take_along_axis(rows, order, -1), order + first
