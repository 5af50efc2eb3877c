"""The partial states of reductions: their form, identity, merging and final value."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from contractile.contraction import Shape
from contractile.ir import Call, Reducer, Slot, astype
from contractile.ir.formula import Formula, Operation
from contractile.kernels.numpy import scaled_products
from contractile.kernels.numpy.pieces import boxes, extents

State = Sequence[np.ndarray]
INDEXED = ("argmin", "argmax")
RANKED = ("topk", "argtopk")
NO_INDEX = np.iinfo(np.int64).max
BLOCK = 2**13
"""How many elements of a state are merged at a time."""
_BOOL, _INDEX = np.dtype(bool), np.dtype(np.int64)


def moments_dtype(values_dtype: np.dtype) -> np.dtype:
    return np.promote_types(values_dtype, np.float64)


def is_scaled(reducer: Reducer, dtype: np.dtype) -> bool:
    """Whether the state is a floating-point product's mantissas and exponents."""
    return reducer.name == "prod" and dtype.kind in "fc"


def is_plain(reducer: Reducer, dtype: np.dtype) -> bool:
    """Whether the state is one array, into which a ufunc combines the values."""
    by_ufunc = reducer.name in ("sum", "prod", "min", "max")
    return by_ufunc and not is_scaled(reducer, dtype)


def parts(
    reducer: Reducer, values_dtype: np.dtype, result_dtype: np.dtype
) -> tuple[tuple[np.dtype, Shape], ...]:
    """The dtype and the extra shape of each array of a state."""
    values, result, extra = (
        np.dtype(values_dtype),
        np.dtype(result_dtype),
        reducer.extra,
    )
    if is_scaled(reducer, result):
        return (np.promote_types(result, np.float64), ()), (_INDEX, ())
    if reducer.name in ("sum", "prod"):
        return ((np.dtype(np.float32) if result == np.float16 else result, ()),)
    if reducer.name == "var":
        mean = moments_dtype(values)
        # NumPy's nanvar of integers is its var, and ``finish`` tells by the count.
        count = np.dtype(np.float64) if values.kind in "fc" else _INDEX
        return (count, ()), (mean, ()), (np.finfo(mean).dtype, ())
    if reducer.name == "sumexp":
        return (values, ()), (np.dtype(np.float64), ())
    if reducer.name.startswith("arg"):
        return (values, extra), (_INDEX, extra)
    return ((values, extra),)


def ufunc_of(reducer: Reducer) -> np.ufunc:
    if reducer.name in ("sum", "prod"):
        return np.add if reducer.name == "sum" else np.multiply
    if reducer.name.endswith("min"):
        return np.fmin if reducer.skip_nan else np.minimum
    return np.fmax if reducer.skip_nan else np.maximum


def identity(reducer: Reducer, dtype: np.dtype) -> Any:
    """Of the first array of a state."""
    if reducer.name in ("sum", "prod", "var"):
        return reducer.name == "prod"
    high = reducer.name.endswith("min") or reducer.k < 0
    if dtype.kind == "b":
        return high
    if dtype.kind in "iu":
        return np.iinfo(dtype).max if high else np.iinfo(dtype).min
    if reducer.skip_nan or reducer.k < 0:
        value = np.nan
    else:
        value = np.inf if high else -np.inf
    return complex(value, value) if dtype.kind == "c" else value


def reset(reducer: Reducer, state: State) -> None:
    state[0][...] = identity(reducer, state[0].dtype)
    for part in state[1:]:
        part[...] = NO_INDEX if reducer.name.startswith("arg") else 0


def merge(reducer: Reducer, state: State, other: State) -> None:
    """Combine ``other`` into ``state``."""
    if is_plain(reducer, state[0].dtype):
        ufunc_of(reducer)(state[0], other[0], out=state[0])
        return
    for block in _blocks(reducer, state):
        mine, theirs = [x[block] for x in state], [x[block] for x in other]
        if reducer.name == "var":
            merge_moments(mine, theirs)
        elif reducer.name == "sumexp":
            merge_shifted(mine, theirs)
        elif reducer.name == "prod":
            scaled_products.merge(mine, theirs)
        elif reducer.name in INDEXED:
            merge_indexed(reducer, mine, theirs)
        else:
            merge_ranked(reducer, mine, theirs)


@lru_cache(256)
def finishing(reducer: Reducer, dtypes: tuple[np.dtype, ...]) -> Formula:
    """Return the formula that gives a variance, a scaled product or a sum of
    exponentials from its state's arrays."""
    operations: list[Operation] = []

    def add(function: Any, *given: Any, dtype: np.dtype = dtypes[-1]) -> Slot:
        operations.append(Operation(Call(function, given), dtype))
        return Slot(len(dtypes) + len(operations) - 1)

    first, last = Slot(0), Slot(len(dtypes) - 1)
    if reducer.name == "var":
        freedom = add(np.subtract, add(astype, first, dtypes[-1]), float(reducer.ddof))
        freedom = add(np.maximum, freedom, 0.0)
        if reducer.skip_nan and dtypes[0].kind == "f":
            some = add(np.greater, freedom, 0.0, dtype=_BOOL)
            freedom = add(np.where, some, freedom, np.nan)
        add(np.divide, last, freedom)
    elif reducer.name == "prod":
        add(scaled_products.scaled, first, last, dtype=dtypes[0])
    else:  # An infinite maximum is taken from itself.
        add(np.where, add(np.isinf, first, dtype=_BOOL), np.nan, last)
    return Formula(dtypes, tuple(operations))


def _blocks(reducer: Reducer, state: State) -> Iterator[tuple[Any, ...]]:
    shape = state[0].shape[: state[0].ndim - len(reducer.extra)]
    if not shape:
        yield (None,)
    elif state[0].size:
        yield from boxes(shape, extents(shape, max(1, BLOCK // prod(reducer.extra))))


def merge_moments(state: State, other: Sequence[Any]) -> None:
    """Chan's update of the count, the mean and the sum of squared deviations."""
    count, mean, squares = state
    delta = other[1] - mean
    shift = delta * (other[0] / np.maximum(count + other[0], 1))
    # In this order an empty side gives 0 even where the square would overflow.
    squares += (shift * count * delta.conj()).real + other[2]
    mean += shift
    count += other[0]


def shift_of(largest: np.ndarray) -> np.ndarray:
    """What a sum of exponentials is taken relative to, given its largest exponent."""
    return np.where(np.isneginf(largest), np.finfo(largest.dtype).min, largest)


def merge_shifted(state: State, other: State) -> None:
    largest = np.maximum(state[0], other[0])
    shift = shift_of(largest)
    state[1][...] = sum(
        x[1] * np.exp(x[0] - shift, dtype=np.float64) for x in (state, other)
    )
    state[0][...] = largest


def merge_indexed(reducer: Reducer, state: State, other: State) -> None:
    (best, index), (values, places) = state, other
    wins = values < best if reducer.name == "argmin" else values > best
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


def merge_ranked(reducer: Reducer, state: State, other: State) -> None:
    """``other`` may have any number of values in a row, in any order."""
    k = reducer.k
    best = np.s_[..., :-k] if k < 0 else np.s_[..., : -k - 1 : -1]
    values = np.concatenate([state[0], other[0]], -1)
    if reducer.name == "topk":
        values.sort(-1)
        state[0][...] = values[best]
        return
    places = np.concatenate([state[1], other[1]], -1)
    order = np.lexsort((places if k < 0 else -places, values), -1)[best]
    state[0][...] = np.take_along_axis(values, order, -1)
    state[1][...] = np.take_along_axis(places, order, -1)
