"""The operations on values that kernels are made of: evaluate, copy, fold and finish.

An executor either does them at once, with NumPy wherever it likes, or encodes them as
native calls, and then has no code that touches a value. This class reduces the compound
operations to a few, and itself touches no value either.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from contractile.ir import Call, Reducer, Slot
from contractile.ir.formula import Formula, Operation
from contractile.ir.reducers import State, SumExp
from contractile.kernels.command_buffers import AT_ONCE, Queue
from contractile.kernels.numpy import exponentials, reducer_states
from contractile.kernels.numpy.exponentials import MAX, SUM
from contractile.kernels.numpy.routines import cast
from contractile.kernels.workspace import Workspace


class Fold(NamedTuple):
    """A slice's values to reduce into a state that has the arrays' rank."""

    formula: Formula
    arrays: Sequence[np.ndarray]
    axes: tuple[int, ...]
    reducer: Reducer
    state: State
    starts: Sequence[int]
    sizes: Sequence[int]
    overwrite: bool
    """Whether the state holds nothing yet. It is then a single array."""


class Executor(ABC):
    queue: Queue = AT_ONCE
    """Where native calls go."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace

    @abstractmethod
    def _evaluate(
        self, formula: Formula, arrays: Sequence[np.ndarray], out: np.ndarray
    ) -> None:
        """Write a formula that has some operation into an array that is not empty."""

    @abstractmethod
    def _fold(self, fold: Fold) -> None:
        """Reduce a slice that is not empty, in one pass of the reducer."""

    @abstractmethod
    def _reset(self, reducer: Reducer, state: State) -> None:
        """Give a state the reducer's identity."""

    @abstractmethod
    def _finish(self, reducer: Reducer, state: State, out: np.ndarray) -> None:
        """Write final values for which no formula is known."""

    def evaluate(
        self, formula: Formula, arrays: Sequence[np.ndarray], out: np.ndarray
    ) -> None:
        """Write the formula's values into ``out``.

        The arrays have its rank, and broadcast to it. One of them may be the same
        memory with the same strides and itemsize.
        """
        if out.size:
            whole = formula if formula.operations else cast(formula, formula.dtype)
            self._evaluate(whole, arrays, out)

    def copy(self, out: np.ndarray, values: np.ndarray, add: bool = False) -> None:
        """Write or add the values, casting them as needed."""
        arrays = [values, out] if add else [values]
        self.evaluate(copy_formula(values.dtype, out.dtype, add), arrays, out)

    def finish(self, reducer: Reducer, state: State, out: np.ndarray) -> None:
        """Write a state's final values."""
        if not reducer.needs_finish(state[0].dtype):
            self.copy(out, state[-1])
        elif formula := reducer_states.finishing(
            reducer, tuple(x.dtype for x in state)
        ):
            self.evaluate(cast(formula, out.dtype), state, out)
        else:
            self._finish(reducer, state, out)

    def fold(
        self,
        formula: Formula,
        arrays: Sequence[np.ndarray],
        axes: Sequence[int],
        reducer: Reducer,
        state: State,
        starts: Sequence[int] = (),
        sizes: Sequence[int] = (),
        fresh: bool = False,
    ) -> None:
        """Reduce the formula's values over ``axes``, and combine them into ``state``.

        The slice begins at ``starts`` along those axes, whose whole lengths are
        ``sizes``. A ``fresh`` state holds nothing yet, and is overwritten. A sum or
        product is taken in the dtype of its state.
        """
        axes, rank = tuple(axes), arrays[0].ndim
        plain = reducer.ufunc(state[0].dtype) is not None
        empty = not all(x.size for x in (*arrays, state[0]))
        if fresh and (empty or not plain):
            self._reset(reducer, state)
        if empty:
            return
        if reducer == SumExp():
            self._fold_exponentials(formula, arrays, axes, state)
            return
        index = (*[None if n in axes else slice(None) for n in range(rank)], ...)
        state, overwrite = [x[index] for x in state], fresh and plain
        if overwrite and not axes:
            if formula.dtype != state[0].dtype:
                formula = cast(formula, state[0].dtype)
            self.evaluate(formula, arrays, state[0])
        else:
            self._fold(
                Fold(formula, arrays, axes, reducer, state, starts, sizes, overwrite)
            )

    def _fold_exponentials(
        self,
        formula: Formula,
        arrays: Sequence[np.ndarray],
        axes: tuple[int, ...],
        state: State,
    ) -> None:
        """Raise the running maximum, rescale the sum to it, and add the new terms."""
        (largest, total), dtype = state, formula.dtype
        before, shift = (
            self.workspace.like(("sumexp", n), largest, dtype) for n in range(2)
        )
        self.copy(before, largest)
        self.fold(formula, arrays, axes, MAX, (largest,))
        self.evaluate(exponentials.shift(dtype), [largest], shift)
        self.evaluate(exponentials.rescaled(dtype), [total, before, shift], total)
        given = [*arrays, np.expand_dims(shift, axes)]
        self.fold(exponentials.shifted(formula), given, axes, SUM, (total,))


@lru_cache(256)
def copy_formula(source: np.dtype, target: np.dtype, add: bool) -> Formula:
    """Return the formula that casts values, or adds them to a second input."""
    if not add:
        return cast(Formula((source,)), target)
    total = Operation(Call(np.add, (Slot(0), Slot(1))), np.result_type(source, target))
    return cast(Formula((source, target), (total,)), target)
