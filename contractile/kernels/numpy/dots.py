"""Sums of plain products, which einsum does in one pass and with no buffer."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod

import numpy as np

from contractile.ir.formula import Formula
from contractile.kernels import interrupts
from contractile.kernels.numpy.pieces import spans
from contractile.kernels.numpy.routines import slots

# einsum has specialised loops for up to this many factors.
_MOST_FACTORS = 3
# einsum keeps running sums, which beyond this many terms are less accurate than
# ``sum``.
_MOST_TERMS = {np.dtype("f8"): 8192, np.dtype("f4"): 64}
_SHORTEST_RUN = 8
_MOST_AXES = 32
_ALL = slice(None)
# Nothing can interrupt einsum, which takes up to half a second for so many points.
_MOST_POINTS = 2**26
# Short rows load from memory a fifth faster if several regions are read alternately,
# since the processor prefetches in each.
_PLACES, _ROW_BYTES, _BEYOND_CACHE = 4, range(48, 2049), 2**22
_LANES, _MOST_LANES = 96, 2**15


@lru_cache(1024)
def _factors(formula: Formula) -> tuple[int, ...]:
    """Return the inputs that a formula multiplies, if that is all it does.

    einsum multiplies from left to right, so the two that the formula multiplies first
    come first. In another order, three factors might overflow.
    """
    if any(x != formula.dtype for x in formula.inputs):
        return ()
    found: list[tuple[int, ...]] = [(n,) for n in range(len(formula.inputs))]
    for call, dtype in formula.operations:
        read = slots(call) * (2 if call.function is np.square else 1)
        multiplies = call.function in (np.multiply, np.square) and len(read) == 2
        if not multiplies or dtype != formula.dtype:
            return ()
        first, second = sorted((found[n] for n in read), key=len, reverse=True)
        found.append(first + second)
        if len(found[-1]) > _MOST_FACTORS:
            return ()
    return found[-1]


def is_product(formula: Formula) -> bool:
    return bool(_factors(formula))


def can_sum(formula: Formula, terms: int, dtype: np.dtype) -> bool:
    """Tell whether einsum suits a sum of ``terms`` of the formula's values."""
    fits = dtype == formula.dtype and terms <= _MOST_TERMS.get(dtype, 0)
    return fits and is_product(formula)


def write_sum(
    formula: Formula, arrays: Sequence[np.ndarray], axes: Sequence[int], out: np.ndarray
) -> bool:
    """Sum a formula over ``axes`` by einsum, or return False if that does not suit."""
    chosen = [arrays[n] for n in _factors(formula)]
    if not (chosen and axes) or arrays[0].ndim > _MOST_AXES:
        return False
    shape = np.broadcast_shapes(*[x.shape for x in arrays])
    every = list(range(len(shape)))
    kept = [n for n in every if n not in axes]
    suits = (
        can_sum(formula, prod(shape[n] for n in axes), out.dtype)
        and shape == np.broadcast_shapes(*[x.shape for x in chosen])
        and out.shape == tuple([shape[n] for n in kept])
        and any(all(_runs_along(x, n, n in axes) for x in chosen) for n in every)
    )
    if suits:
        einsum(chosen, [every] * len(chosen), out, kept)
    return suits


def einsum(
    factors: Sequence[np.ndarray],
    terms: Sequence[Sequence[int]],
    out: np.ndarray,
    result: Sequence[int],
) -> None:
    """Run ``np.einsum``, reading many short rows from several regions alternately."""
    first = factors[0]
    if (
        _is_in_turns(first, out)
        and first.size // out.size <= _MOST_TERMS.get(out.dtype, 0)
        and all(x == terms[0] and x[: out.ndim] == result for x in terms)
        and all(x.shape == first.shape for x in factors)
        and all(x.flags.c_contiguous for x in (*factors, out))
    ):
        sum_rows([x.reshape(out.size, -1) for x in factors], out.reshape(-1))
    else:
        _einsum_in_parts(factors, terms, out, result)


def _einsum_in_parts(
    factors: Sequence[np.ndarray],
    terms: Sequence[Sequence[int]],
    out: np.ndarray,
    result: Sequence[int],
) -> None:
    """Call einsum on halves of the result, until each call is short.

    A call that only goes once through its largest operand is left whole.
    """
    pairs = list(zip(factors, terms, strict=True))
    sizes = {
        label: length
        for factor, term in pairs
        for label, length in zip(term, factor.shape, strict=True)
        if length > 1
    }
    most = max(_MOST_POINTS, out.size, *(x.size for x in factors))
    if prod(sizes.values()) <= most or out.size == 1:
        interrupts.check()
        arguments = [x for pair in pairs for x in pair]
        np.einsum(*arguments, result, out=out)  # type: ignore[call-overload]
        return
    label = result[out.shape.index(length := max(out.shape))]
    for half in spans(length, (length + 1) // 2):
        *parts, target = (
            _part_along(array, term, label, half)
            for array, term in (*pairs, (out, result))
        )
        _einsum_in_parts(parts, terms, target, result)


def _part_along(
    array: np.ndarray, term: Sequence[int], label: int, span: slice
) -> np.ndarray:
    axes = zip(term, array.shape, strict=True)
    index: tuple = (*[span if x == label and n > 1 else _ALL for x, n in axes], ...)
    return array[index]


def sum_rows(factors: Sequence[np.ndarray], out: np.ndarray) -> None:
    """Sum each row of the elementwise product of dense matrices of one shape."""
    first, terms = factors[0], ",".join(["...i"] * len(factors)) + "->..."
    if first.shape[1] > _MOST_TERMS.get(first.dtype, _SHORTEST_RUN):
        return _sum_in_lanes(factors, out)
    length = len(out) // _PLACES * _is_in_turns(first, out)
    if rest := length * _PLACES:
        turns = (x[:rest].reshape(_PLACES, length, -1).swapaxes(0, 1) for x in factors)
        np.einsum(terms, *turns, out=out[:rest].reshape(_PLACES, length).T, order="C")
    np.einsum(terms, *(x[rest:] for x in factors), out=out[rest:])


def _is_in_turns(factor: np.ndarray, out: np.ndarray) -> bool:
    return factor.nbytes >= _BEYOND_CACHE and factor.nbytes // out.size in _ROW_BYTES


def _sum_in_lanes(factors: Sequence[np.ndarray], out: np.ndarray) -> None:
    """Sum each row in short stretches, so that no running sum is long."""
    length = factors[0].shape[1]
    count = min(-(-length // _LANES), _MOST_TERMS[out.dtype])
    width = length // count
    stretches, ends = (",".join([x] * len(factors)) for x in ("nsi", "ni"))
    for rows in spans(len(out), max(1, _MOST_LANES // width)):
        parts = (x[rows, : count * width].reshape(-1, count, width) for x in factors)
        np.einsum(stretches + "->ni", *parts).sum(1, out=out[rows])
        if count * width < length:
            rest = (x[rows, count * width :] for x in factors)
            out[rows] += np.einsum(ends + "->n", *rest)


def _runs_along(array: np.ndarray, axis: int, summed: bool) -> bool:
    """Tell whether ``axis`` is the array's fastest.

    Unless it is ``summed``, it must also be contiguous and not short.
    """
    length, stride = array.shape[axis], abs(array.strides[axis])
    if not summed:
        return stride == array.itemsize and length >= _SHORTEST_RUN
    others = (abs(x) for x, n in zip(array.strides, array.shape, strict=True) if n > 1)
    return length > 1 and 0 < stride == min(others)
