"""The first value and the last."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from contractile.ir.reducers.base import INDEX, NO_INDEX, Parts, Reducer, State


@dataclass(frozen=True)
class End(Reducer):
    """Finds the value at one end. The state is a value and its position.

    The value of nothing is NaN, or 0 in a dtype that has no NaN.
    """

    skip_nan: bool = False

    needs_indices = True

    step: ClassVar[int]
    """1 to search from the start, and -1 from the end."""

    def parts(self, values: np.dtype, result: np.dtype) -> Parts:
        return (values, ()), (INDEX, ())

    def identity(self, dtype: np.dtype) -> tuple[Any, ...]:
        return np.nan if dtype.kind in "fc" else 0, NO_INDEX

    def update(self, state: State, rows: np.ndarray, indices: Any) -> None:
        rows, indices = rows[..., :: self.step], indices[:: self.step]
        if not self.skip_nan:
            self.merge(state, (rows[..., 0], indices[0]))
            return
        places = (rows == rows).argmax(-1)
        found = np.take_along_axis(rows, places[..., None], -1)[..., 0]
        self.merge(state, (found, np.where(found == found, indices[places], NO_INDEX)))

    def merge(self, state: State, other: State) -> None:
        (value, index), (values, places) = state, other
        nearer = places * self.step < index * self.step
        wins = (places != NO_INDEX) & (nearer | (index == NO_INDEX))
        np.copyto(value, values, where=wins)
        np.copyto(index, places, where=wins)

    def finish(self, state: State) -> np.ndarray:
        return state[0]


@dataclass(frozen=True)
class First(End):
    name = "first"
    step = 1


@dataclass(frozen=True)
class Last(End):
    name = "last"
    step = -1
