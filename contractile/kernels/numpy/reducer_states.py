"""Merges and finishes the states of any reducer, a block at a time to bound memory."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from contractile.ir import Call, Reducer, Slot, astype
from contractile.ir.formula import Formula, Operation
from contractile.ir.reducers import Mean, State, SumExp, Variance
from contractile.kernels.numpy.pieces import boxes, extents

BLOCK = 2**13
"""How many elements of a state are merged or finished at a time."""
_BOOL = np.dtype(bool)


def merge(reducer: Reducer, state: State, other: State) -> None:
    """Merge ``other`` into ``state``."""
    if (ufunc := reducer.ufunc(state[0].dtype)) is not None:
        ufunc(state[0], other[0], out=state[0])  # This needs no temporary array.
        return
    for block in _blocks(reducer, state):
        reducer.merge([x[block] for x in state], [x[block] for x in other])


def finish(reducer: Reducer, state: State, out: np.ndarray) -> None:
    """Write a state's final values into ``out``."""
    for block in _blocks(reducer, state):
        out[block] = reducer.finish([x[block] for x in state])


def _blocks(reducer: Reducer, state: State) -> Iterator[tuple[Any, ...]]:
    shape = state[0].shape[: state[0].ndim - len(reducer.extra)]
    if not shape:
        yield (None,)
    elif state[0].size:
        yield from boxes(shape, extents(shape, max(1, BLOCK // prod(reducer.extra))))


@lru_cache(256)
def finishing(reducer: Reducer, dtypes: tuple[np.dtype, ...]) -> Formula | None:
    """Return ``reducer.finish`` as a formula that can be compiled, if one is known."""
    operations: list[Operation] = []

    def add(function: Any, *given: Any, dtype: np.dtype = dtypes[-1]) -> Slot:
        operations.append(Operation(Call(function, given), dtype))
        return Slot(len(dtypes) + len(operations) - 1)

    first, last = Slot(0), Slot(len(dtypes) - 1)
    if type(reducer) is Variance:
        freedom = add(np.subtract, add(astype, first, dtypes[-1]), float(reducer.ddof))
        freedom = add(np.maximum, freedom, 0.0)
        if reducer.gives_nan_without_freedom(dtypes[0]):
            some = add(np.greater, freedom, 0.0, dtype=_BOOL)
            freedom = add(np.where, some, freedom, np.nan)
        add(np.divide, last, freedom)
    elif type(reducer) is Mean:
        add(np.divide, last, first)
    elif type(reducer) is SumExp:
        add(np.where, add(np.isinf, first, dtype=_BOOL), np.nan, last)
    else:
        return None
    return Formula(dtypes, tuple(operations))
