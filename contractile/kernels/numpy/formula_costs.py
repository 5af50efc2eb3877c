"""What a formula and its reducer need of memory and time, for the planner."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from contractile.ir import Reducer, astype
from contractile.ir.formula import Formula
from contractile.kernels.llvm.bodies import supported
from contractile.kernels.llvm.formula_parts import compiles, folds, routine_of, stages
from contractile.kernels.numpy import blocked_loops
from contractile.kernels.numpy.ranking import block_limit
from contractile.kernels.numpy.reducer_states import INDEXED, RANKED
from contractile.kernels.numpy.routines import (
    Routine,
    cast,
    dtypes_of,
    routine,
    simplified,
    slots,
)

# NumPy's own buffers for casts, and the Python objects of a call.
_FIXED_BYTES = 2**17
_CAST_BUFFER_ELEMENTS = 8192
_CAST_BUFFER_BYTES = 4 * 32
_WIDEST = np.dtype(np.clongdouble)

# Seconds for each byte of the widest dtype, in cache.
_ARITHMETIC = 0.05e-9
_DIVISION = 0.07e-9
_SELECTION = 0.12e-9
_TRANSCENDENTAL = 0.18e-9
_OTHER = 1.5e-9
_COMBINING = {"sum": 0.05e-9, "prod": 0.5e-9, "min": 0.04e-9, "max": 0.04e-9}
_COMBINING |= dict.fromkeys(INDEXED + RANKED, 0.12e-9)
# The same in a generated loop, where a pass over the values is counted once.
_LOOP_PASS = 0.02e-9
_LOOP_ARITHMETIC = 0.005e-9
_LOOP_DIVISION = 0.025e-9
_LOOP_EXPONENTIAL = 0.06e-9
# Seconds for each element.
_LOOP_COMBINING = {"var": 0.22e-9, "argmin": 0.08e-9, "argmax": 0.08e-9}
_VARIANCE = 1.4e-9
_VARIANCE_SKIPPING = 3e-9
_EMULATED = 4e-9  # float16 and longdouble have no vector instructions
# Seconds for each run.
_STEP_RUN = 6e-9
_REDUCER_RUN = 35e-9
_LOOP_RUN = 0.5e-9
SHORTEST_RUN = 24

_CHEAP = frozenset(
    """add subtract multiply negative positive absolute fabs square conjugate sign
    maximum minimum fmax fmin clip floor ceil trunc rint real imag isnan isinf isfinite
    signbit copysign equal not_equal less less_equal greater greater_equal logical_and
    logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor invert
    left_shift right_shift""".split()  # noqa: SIM905
)
_DIVIDING = frozenset(["divide", "sqrt", "reciprocal", "round"])
_VECTORISED = frozenset(["exp", "exp2", "log", "log2", "log10", "sin", "cos", "tanh"])


@lru_cache(maxsize=4096)
def workspace_bytes(
    formula: Formula, reducer: Reducer | None, elements: int, compiled: bool
) -> int:
    """All that ``evaluate``, ``fold``, ``merge`` or ``finish`` holds for a slice.

    The workspace keeps one formula's buffers while the next makes its temporaries.
    So both are counted as the larger, and the largest figure serves for a whole task.
    """
    whole = cast(formula, formula.dtype)
    routines = [routine(formula if formula.operations else whole)]
    if compiled:
        routines += [routine_of(formula, True), routine_of(whole, True)]
        routines += filter(None, [stages(formula).accumulator])
    return max(_held(steps, formula, reducer, elements) for steps in routines)


def _held(
    steps: Routine, formula: Formula, reducer: Reducer | None, elements: int
) -> int:
    summed = reducer is not None and reducer.name in ("sum", "prod")
    dtype = _WIDEST if summed else formula.dtype
    cast_width = _WIDEST.itemsize if summed else 0  # to the dtype of the state
    width = blocked_loops.buffer_width(steps) + cast_width
    buffers = min(elements * width, blocked_loops.BUFFER_BYTES)
    width = blocked_loops.temporary_width(steps, dtype, reducer)
    width += blocked_loops.kept_width(dtype, reducer)
    temporaries = min(elements * width, blocked_loops.TEMPORARY_BYTES)
    temporaries += min(elements, _CAST_BUFFER_ELEMENTS) * _CAST_BUFFER_BYTES // 2
    if reducer is not None and reducer.name in RANKED:
        sorted_ = min(elements * abs(reducer.k), block_limit(reducer))
        temporaries += sorted_ * (64 + 6 * formula.dtype.itemsize)
    larger = max(buffers + 256 * len(steps.widths), temporaries)
    return (
        _FIXED_BYTES + larger + min(larger, blocked_loops.BUFFER_BYTES + _FIXED_BYTES)
    )


@lru_cache(maxsize=4096)
def element_seconds(formula: Formula, reducer: Reducer | None, compiled: bool) -> float:
    """For each element of a slice that is in cache, on one core."""
    formula = simplified(formula)
    dtypes, size = dtypes_of(formula), formula.dtype.itemsize
    able = supported(formula) if compiled else [False] * len(formula.operations)
    seconds = looped = 0.0
    for (call, dtype), in_loop in zip(formula.operations, able, strict=True):
        involved = [dtype, *(dtypes[n] for n in slots(call))]
        if in_loop:
            name = call.function.__name__
            rate = _LOOP_DIVISION if name in _DIVIDING else _LOOP_ARITHMETIC
            rate = _LOOP_EXPONENTIAL if name == "exp" else rate
            looped += rate * max(x.itemsize for x in involved)
        else:
            seconds += _operation_seconds(call.function, involved)
    if any(able):
        looped += _LOOP_PASS * max(x.itemsize for x in dtypes)
    if reducer is None:
        return seconds + looped or _ARITHMETIC * size
    if compiled and folds(reducer, formula.dtype):
        looped = (looped or _LOOP_PASS * size) + _LOOP_ARITHMETIC * size
        if reducer.name in _LOOP_COMBINING:  # in two passes
            return seconds + 2 * looped + _LOOP_COMBINING[reducer.name]
        return seconds + looped
    seconds += looped
    if reducer.name == "var":
        return seconds + (_VARIANCE_SKIPPING if reducer.skip_nan else _VARIANCE)
    emulated = _EMULATED if formula.dtype.char in "egG" else 0
    return seconds + emulated + _COMBINING[reducer.name] * size


def _operation_seconds(function: object, dtypes: list[np.dtype]) -> float:
    name = getattr(function, "__name__", "")
    if function is astype or name in _CHEAP:
        rate = _ARITHMETIC
    elif function is np.where:
        rate = _SELECTION
    elif name in _DIVIDING:
        rate = _DIVISION
    else:
        rate = _TRANSCENDENTAL if name in _VECTORISED else _OTHER
    emulated = _EMULATED if any(x.char in "egG" for x in dtypes) else 0
    return emulated + rate * max(x.itemsize for x in dtypes)


@lru_cache(maxsize=4096)
def run_seconds(formula: Formula, reducer: Reducer | None, compiled: bool) -> float:
    """The further cost of each innermost contiguous run.

    NumPy is given very short runs crosswise, so one under ``SHORTEST_RUN`` elements
    costs as much for each element as one of that length.
    """
    steps = len(routine(formula).steps)
    combining = _REDUCER_RUN if reducer else 0
    if not (compiled and compiles(formula, reducer)):
        return _STEP_RUN * max(steps, 1) + combining
    if reducer is not None and folds(reducer, formula.dtype):
        combining = _LOOP_RUN
    return _LOOP_RUN + combining
