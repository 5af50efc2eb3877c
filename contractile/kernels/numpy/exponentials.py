"""A sum of exponentials relative to their largest, in one pass over the slices."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

import numpy as np

from contractile.ir import Call, Slot, astype
from contractile.ir.formula import Formula, Operation
from contractile.ir.reducers import Max, Sum

MAX, SUM = Max(), Sum()
_DOUBLE = np.dtype(np.float64)


@lru_cache(256)
def shifted(formula: Formula) -> Formula:
    """Return ``exp(formula - shift)``, with the shift as one more input."""
    count, dtype = len(formula.inputs), formula.dtype

    def moved(argument: object) -> object:
        later = type(argument) is Slot and argument >= count
        return Slot(argument + 1) if later else argument  # type: ignore[operator]

    operations = [
        Operation(replace(call, arguments=tuple(map(moved, call.arguments))), made)
        for call, made in formula.operations
    ]
    value = Slot(count + len(operations) if operations else 0)
    operations.append(Operation(Call(np.subtract, (value, Slot(count))), dtype))
    operations.append(Operation(Call(np.exp, (Slot(count + len(operations)),)), dtype))
    return Formula((*formula.inputs, dtype), tuple(operations))


@lru_cache(16)
def shift(dtype: np.dtype) -> Formula:
    """Return the formula for the shift: the largest exponent, but never -inf."""
    call = Call(np.maximum, (Slot(0), np.finfo(dtype).min))
    return Formula((dtype,), (Operation(call, dtype),))


@lru_cache(16)
def rescaled(dtype: np.dtype) -> Formula:
    """Return the formula that rescales a sum, given it, its maximum and a new shift."""
    operations = (
        Operation(Call(np.subtract, (Slot(1), Slot(2))), dtype),
        Operation(Call(astype, (Slot(3), _DOUBLE)), _DOUBLE),
        Operation(Call(np.exp, (Slot(4),)), _DOUBLE),
        Operation(Call(np.multiply, (Slot(0), Slot(5))), _DOUBLE),
    )
    return Formula((_DOUBLE, dtype, dtype), operations)
