"""What a formula and its combiner need of memory and time, for the planner."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from contractile.ir import Combiner, astype
from contractile.ir.formula import Formula
from contractile.kernels import sweeps
from contractile.kernels.combiners import INDEXED, RANKED
from contractile.kernels.ranking import block_limit
from contractile.kernels.steps import cast, dtypes_of, routine, simplified, slots

# NumPy's own buffers for casts, and the Python objects of a call.
_FIXED_BYTES = 2**16
_CAST_BUFFER_ELEMENTS = 8192
_CAST_BUFFER_BYTES = 4 * 32
_WIDEST = np.dtype(np.clongdouble)

# Seconds for each byte of the widest dtype, in cache.
_ARITHMETIC = 0.05e-9
_DIVISION = 0.07e-9
_SELECTION = 0.12e-9
_TRANSCENDENTAL = 0.18e-9
_OTHER = 1.5e-9
_COMBINING = {"sum": 0.05e-9, "prod": 0.2e-9, "min": 0.04e-9, "max": 0.04e-9}
_COMBINING |= dict.fromkeys(INDEXED + RANKED, 0.1e-9)
# Seconds for each element.
_VARIANCE = 1.4e-9
_VARIANCE_SKIPPING = 3e-9
_EMULATED = 4e-9  # float16 and longdouble have no vector instructions
# Seconds for each run.
_STEP_RUN = 6e-9
_COMBINER_RUN = 35e-9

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
    formula: Formula, combiner: Combiner | None, elements: int, compiled: bool
) -> int:
    """All that ``evaluate``, ``fold``, ``merge`` or ``finish`` holds for a slice.

    The workspace keeps one formula's buffers while the next makes its temporaries.
    So both are counted as the larger, and the largest figure serves for a whole task.
    """
    steps = routine(formula if formula.operations else cast(formula, formula.dtype))
    summed = combiner is not None and combiner.name in ("sum", "prod")
    dtype = _WIDEST if summed else formula.dtype
    buffers = min(elements * sweeps.buffer_width(steps), sweeps.BUFFER_BYTES)
    width = sweeps.temporary_width(steps, dtype, combiner)
    width += sweeps.kept_width(dtype, combiner)
    temporaries = min(elements * width, sweeps.TEMPORARY_BYTES)
    temporaries += min(elements, _CAST_BUFFER_ELEMENTS) * _CAST_BUFFER_BYTES // 2
    if combiner is not None and combiner.name in RANKED:
        sorted_ = min(elements * abs(combiner.k), block_limit(combiner))
        temporaries += sorted_ * (64 + 6 * formula.dtype.itemsize)
    larger = max(buffers + 256 * len(steps.widths), temporaries)
    return _FIXED_BYTES + larger + min(larger, sweeps.BUFFER_BYTES + _FIXED_BYTES)


@lru_cache(maxsize=4096)
def element_seconds(
    formula: Formula, combiner: Combiner | None, compiled: bool
) -> float:
    """For each element of a slice that is in cache, on one core."""
    formula = simplified(formula)
    dtypes = dtypes_of(formula)
    seconds = sum(
        _operation_seconds(call.function, [dtype, *(dtypes[n] for n in slots(call))])
        for call, dtype in formula.operations
    )
    if combiner is None:
        return seconds or _ARITHMETIC * formula.dtype.itemsize
    if combiner.name == "var":
        return seconds + (_VARIANCE_SKIPPING if combiner.skip_nan else _VARIANCE)
    emulated = _EMULATED if formula.dtype.char in "egG" else 0
    return seconds + emulated + _COMBINING[combiner.name] * formula.dtype.itemsize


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
def run_seconds(formula: Formula, combiner: Combiner | None, compiled: bool) -> float:
    """The further cost of each innermost contiguous run."""
    steps = len(routine(formula).steps)
    return _STEP_RUN * max(steps, 1) + (_COMBINER_RUN if combiner else 0)
