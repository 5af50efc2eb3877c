"""The position of the minimum or of the maximum."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from contractile.ir.reducers.base import (
    INDEX,
    NO_INDEX,
    Parts,
    Reducer,
    State,
)
from contractile.ir.reducers.extremes import Max, Min


@dataclass(frozen=True)
class ArgExtreme(Reducer):
    """Finds the first position of the extreme value, or of a NaN if there is one.

    Positions count in C order over the reduced axes. The state is the best value so
    far and its position.
    """

    needs_indices = True

    extreme: ClassVar[Min | Max]
    """The reducer that finds the value itself."""
    beats: ClassVar[np.ufunc]
    """The comparison that is true if its first argument is the better."""

    def positions(self, rows: np.ndarray) -> np.ndarray:
        """Return the position of the best value in each row."""
        raise self._missing("positions")

    def parts(self, values: np.dtype, result: np.dtype) -> Parts:
        return (values, ()), (INDEX, ())

    def identity(self, dtype: np.dtype) -> tuple[Any, ...]:
        return *self.extreme.identity(dtype), NO_INDEX

    def update(self, state: State, rows: np.ndarray, indices: Any) -> None:
        places = self.positions(rows)
        best = np.take_along_axis(rows, places[..., None], -1)[..., 0]
        self.merge(state, (best, indices[places]))

    def merge(self, state: State, other: State) -> None:
        (best, index), (values, places) = state, other
        wins = self.beats(values, best)
        ties = values == best
        if best.dtype.kind in "fc":
            was_nan, is_nan = np.isnan(best), np.isnan(values)
            wins = (wins | is_nan) & ~was_nan
            ties |= was_nan & is_nan
        wins |= ties & (places < index)
        if wins.all():
            best[...], index[...] = values, places
        else:
            np.copyto(best, values, where=wins)
            np.copyto(index, places, where=wins)

    def finish(self, state: State) -> np.ndarray:
        return state[1]

    def needs_finish(self, dtype: np.dtype) -> bool:
        return False

    def evaluate(self, rows: np.ndarray, dtype: np.dtype) -> Any:
        return self.positions(rows)


@dataclass(frozen=True)
class ArgMin(ArgExtreme):
    name = "argmin"
    extreme = Min()
    beats = np.less

    def positions(self, rows: np.ndarray) -> np.ndarray:
        return np.argmin(rows, -1)


@dataclass(frozen=True)
class ArgMax(ArgExtreme):
    name = "argmax"
    extreme = Max()
    beats = np.greater

    def positions(self, rows: np.ndarray) -> np.ndarray:
        return np.argmax(rows, -1)
