"""NumPy's ways to fold values into a reducer's state, each with its memory and time.

``AnyFold`` runs any reducer through its ``update``. The others are faster kernels for
the reducers that they know.
"""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from contractile.ir.reducers import (
    ArgMax,
    ArgMin,
    ArgTopK,
    Reducer,
    State,
    TopK,
    Variance,
)
from contractile.ir.reducers.base import double_of
from contractile.kernels.numpy import folding, ranking, rates

if TYPE_CHECKING:
    from contractile.kernels.numpy.blocked_loops import BlockedLoop, Runner


class Pieces(NamedTuple):
    """A slice's values, which are computed one cache-sized piece at a time."""

    loop: BlockedLoop
    values_at: Runner
    counter: folding.Counter | None
    """Gives the values' indices, if the kernel ``counts``."""


class AnyFold:
    """Folds by the reducer's own methods. ``dtype`` is that of the values."""

    combines_rows = False
    """Whether it combines whole blocks of rows at once, so short rows cost nothing."""

    def __init__(self, reducer: Reducer, dtype: np.dtype) -> None:
        self.reducer, self.dtype = reducer, dtype

    @property
    def counts(self) -> bool:
        """Whether it needs the values' indices, which fixes the order of the loops."""
        return self.reducer.needs_indices

    def run(self, pieces: Pieces, state: State, fresh: bool) -> None:
        """Fold into the state. Only a ufunc's state may be ``fresh``, or unfilled."""
        loop, values_at, count = pieces
        folding.fold_any(loop, values_at, self.reducer, state, count)

    def value_bytes(self) -> int:
        """Return the most that is allocated for each value of a piece."""
        as_rows, indices = self.dtype.itemsize, 40 if self.counts else 0
        return as_rows + indices + self.reducer.update_bytes(self.dtype)

    def state_bytes(self) -> int:
        """Return the most that is allocated for each row of the state in a piece."""
        return self.reducer.merge_bytes(self.dtype) * prod(self.reducer.extra)

    def cached_bytes(self) -> int:
        """Return the bytes for each value that must stay in cache between passes."""
        return 0

    def slice_bytes(self, elements: int) -> int:
        """Return what is allocated besides, for a slice of this many values."""
        # A piece has at least one row of the state, however long that is.
        return self.state_bytes() if self.reducer.extra else 0

    def seconds(self) -> float:
        """Return the time for each value that is in cache."""
        emulated = rates.EMULATED if self.dtype.char in "egG" else 0
        return emulated + self._byte_seconds() * self.dtype.itemsize

    def _byte_seconds(self) -> float:
        return rates.COMBINING.get(self.reducer.name, rates.OTHER_COMBINING)


class UfuncFold(AnyFold):
    """Folds with the reducer's ufunc, and adds long sums in a wider dtype."""

    combines_rows = True

    def run(self, pieces: Pieces, state: State, fresh: bool) -> None:
        folding.fold_plain(pieces.loop, pieces.values_at, self.reducer, state[0], fresh)

    def value_bytes(self) -> int:
        return self.dtype.itemsize

    def state_bytes(self) -> int:
        return 64 if self.dtype.itemsize > 8 else 32


class MomentsFold(AnyFold):
    """Folds a variance by two passes over each piece, in double precision."""

    def run(self, pieces: Pieces, state: State, fresh: bool) -> None:
        folding.fold_moments(pieces.loop, pieces.values_at, self.reducer, state)

    def value_bytes(self) -> int:
        return self.cached_bytes() + 2  # The other two bytes are masks of NaN.

    def cached_bytes(self) -> int:
        return double_of(self.dtype).itemsize

    def seconds(self) -> float:
        return rates.VARIANCE_SKIPPING_NAN if self.reducer.skip_nan else rates.VARIANCE


class IndexedFold(AnyFold):
    """Folds an argmin or argmax, and searches only the rows that may improve."""

    counts = True

    def run(self, pieces: Pieces, state: State, fresh: bool) -> None:
        loop, values_at, count = pieces
        assert count is not None
        folding.fold_indexed(loop, values_at, self.reducer, state, count)

    def value_bytes(self) -> int:
        return self.dtype.itemsize

    def state_bytes(self) -> int:
        return 64 + 4 * self.dtype.itemsize

    def _byte_seconds(self) -> float:
        return rates.SEARCHING


class RankedFold(IndexedFold):
    """Folds a top k, and sorts only the values that beat their row's k-th."""

    def run(self, pieces: Pieces, state: State, fresh: bool) -> None:
        loop, values_at, count = pieces
        assert count is not None
        ranking.fold_ranked(loop, values_at, self.reducer, state, count)

    def value_bytes(self) -> int:
        return 2 + self.dtype.itemsize // 4

    def slice_bytes(self, elements: int) -> int:
        most = ranking.block_limit(self.reducer)
        sorted_at_once = min(elements * prod(self.reducer.extra), most)
        return sorted_at_once * (64 + 6 * self.dtype.itemsize)


# A subclass of one of these reducers may mean something else, so it is not matched.
_TUNED: dict[type[Reducer], type[AnyFold]] = {
    Variance: MomentsFold,
    ArgMin: IndexedFold,
    ArgMax: IndexedFold,
    TopK: RankedFold,
    ArgTopK: RankedFold,
}


def fold_kernel(reducer: Reducer, dtype: np.dtype) -> AnyFold:
    """Return the fastest kernel that folds values of this dtype with this reducer."""
    if reducer.ufunc(dtype) is not None:
        return UfuncFold(reducer, dtype)
    return _TUNED.get(type(reducer), AnyFold)(reducer, dtype)
