"""A sum of exponentials relative to their largest, in one pass over the slices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from contractile.ir import Call, Combiner, Slot
from contractile.ir.formula import Formula, Operation
from contractile.kernels import combiners

MAX, SUM = Combiner("max"), Combiner("sum")

Fold = Callable[[Formula, Sequence[np.ndarray], Combiner, np.ndarray], None]
"""Overwrites an array with a formula's reduction over the slice."""


@lru_cache(256)
def shifted(formula: Formula) -> Formula:
    """``exp(formula - shift)``, with the shift as one more input."""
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


def fold_exponentials(
    formula: Formula,
    arrays: Sequence[np.ndarray],
    axes: Sequence[int],
    combiner: Combiner,
    state: combiners.State,
    fold: Fold,
) -> None:
    largest, total = (np.empty_like(part) for part in state)
    fold(formula, arrays, MAX, largest)
    shift = np.expand_dims(combiners.shift_of(largest), tuple(axes))
    fold(shifted(formula), [*arrays, shift], SUM, total)
    combiners.merge(combiner, state, (largest, total))
