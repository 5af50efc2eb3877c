"""Sums of plain products, which einsum does in one pass and with no buffer."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod

import numpy as np

from contractile.ir.formula import Formula
from contractile.kernels.steps import slots

_DOUBLE = np.dtype(np.float64)
# einsum has loops of their own for so many factors.
_MOST_FACTORS = 3
# Its sums are running ones, which NumPy's ``sum`` would beat in accuracy beyond this.
_MOST_TERMS = 8192
_SHORTEST_RUN = 8
_MOST_AXES = 32


@lru_cache(1024)
def factors(formula: Formula) -> tuple[int, ...]:
    """The inputs that a formula multiplies, if that is all it does and einsum suits."""
    if not formula.operations or any(x != _DOUBLE for x in formula.inputs):
        return ()
    found: list[tuple[int, ...]] = [(n,) for n in range(len(formula.inputs))]
    for call, dtype in formula.operations:
        read = slots(call) * (2 if call.function is np.square else 1)
        multiplies = call.function in (np.multiply, np.square) and len(read) == 2
        if not multiplies or dtype != _DOUBLE:
            return ()
        found.append(found[read[0]] + found[read[1]])
        if len(found[-1]) > _MOST_FACTORS:
            return ()
    return found[-1]


def write_sum(
    formula: Formula, arrays: Sequence[np.ndarray], axes: Sequence[int], out: np.ndarray
) -> bool:
    """Whether it could. ``out`` lacks the ``axes``."""
    chosen = [arrays[n] for n in factors(formula)]
    if not chosen or out.dtype != _DOUBLE or not 0 < arrays[0].ndim <= _MOST_AXES:
        return False
    shape = np.broadcast_shapes(*[x.shape for x in arrays])
    every = list(range(len(shape)))
    kept = [n for n in every if n not in axes]
    suits = (
        shape == np.broadcast_shapes(*[x.shape for x in chosen])
        and out.shape == tuple([shape[n] for n in kept])
        and prod(shape[n] for n in axes) <= _MOST_TERMS
        and any(all(_runs_along(x, n) for x in chosen) for n in every)
    )
    if suits:
        arguments = [x for factor in chosen for x in (factor, every)]
        np.einsum(*arguments, kept, out=out)  # type: ignore[call-overload]
    return suits


def _runs_along(array: np.ndarray, axis: int) -> bool:
    return array.strides[axis] == array.itemsize and array.shape[axis] >= _SHORTEST_RUN
