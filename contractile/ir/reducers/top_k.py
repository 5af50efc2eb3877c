"""The few largest or smallest values, or their positions."""

from __future__ import annotations

from dataclasses import dataclass
from math import log
from typing import Any

import numpy as np

from contractile.contraction import Shape
from contractile.ir.reducers.base import (
    INDEX,
    NO_INDEX,
    Parts,
    Reducer,
    State,
)
from contractile.ir.reducers.extremes import last_in_order

_ENTRY_SECONDS = 8e-8


@dataclass(frozen=True)
class TopK(Reducer):
    """Finds the ``k`` largest values along one axis, in falling order.

    If ``k`` is negative, it finds the ``-k`` smallest, in rising order. NaN counts as
    the largest value. ``merge`` takes any number of values in a row, in any order.
    """

    k: int

    name = "topk"

    @property
    def extra(self) -> Shape:
        return (abs(self.k),)

    def parts(self, values: np.dtype, result: np.dtype) -> Parts:
        return ((values, self.extra),)

    def identity(self, dtype: np.dtype) -> tuple[Any, ...]:
        return (last_in_order(dtype, high=self.k < 0, nan=self.k < 0),)

    def starting_seconds(self, length: int) -> float:
        # Of values in random order, the n-th enters the list with a chance of k in n.
        k = abs(self.k)
        return k * log(max(1, length / max(1, k))) * _ENTRY_SECONDS

    def update(self, state: State, rows: np.ndarray, indices: Any) -> None:
        self.merge(state, (rows,))

    def merge(self, state: State, other: State) -> None:
        values = np.concatenate([state[0], other[0]], -1)
        values.sort(-1)
        state[0][...] = self._best(values)

    def _best(self, rising: np.ndarray) -> np.ndarray:
        return rising[..., : -self.k] if self.k < 0 else rising[..., : -self.k - 1 : -1]

    def finish(self, state: State) -> np.ndarray:
        return state[-1]

    def needs_finish(self, dtype: np.dtype) -> bool:
        return False

    def evaluate(self, rows: np.ndarray, dtype: np.dtype) -> Any:
        return np.take_along_axis(rows, self.positions(rows), -1)

    def positions(self, rows: np.ndarray) -> np.ndarray:
        """Return the positions of the best values in each row, by a whole sort."""
        if self.k < 0:
            return self._best(np.argsort(rows, -1, stable=True))
        backwards = np.argsort(rows[..., ::-1], -1, stable=True)
        return rows.shape[-1] - 1 - self._best(backwards)


@dataclass(frozen=True)
class ArgTopK(TopK):
    """Finds the positions of those values. Equal values come by rising position."""

    name = "argtopk"
    needs_indices = True

    def parts(self, values: np.dtype, result: np.dtype) -> Parts:
        return (values, self.extra), (INDEX, self.extra)

    def identity(self, dtype: np.dtype) -> tuple[Any, ...]:
        return *super().identity(dtype), NO_INDEX

    def update(self, state: State, rows: np.ndarray, indices: Any) -> None:
        self.merge(state, (rows, np.broadcast_to(indices, rows.shape)))

    def merge(self, state: State, other: State) -> None:
        values = np.concatenate([state[0], other[0]], -1)
        places = np.concatenate([state[1], other[1]], -1)
        order = self._best(np.lexsort((places if self.k < 0 else -places, values), -1))
        state[0][...] = np.take_along_axis(values, order, -1)
        state[1][...] = np.take_along_axis(places, order, -1)

    def evaluate(self, rows: np.ndarray, dtype: np.dtype) -> Any:
        return self.positions(rows)
