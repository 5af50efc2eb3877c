"""NumPy's kernel for a formula and its reducer: ufuncs on cache-sized pieces."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from contractile.ir import Reducer, astype
from contractile.ir.formula import Formula
from contractile.ir.reducers import SumExp
from contractile.kernels.base import Estimate, Kernel, SliceOp
from contractile.kernels.calls import Call
from contractile.kernels.numpy import blocked_loops, dots, exponentials, rates
from contractile.kernels.numpy.fold_kernels import fold_kernel
from contractile.kernels.numpy.routines import (
    Routine,
    cast,
    dtypes_of,
    routine,
    simplified,
    slots,
)
from contractile.kernels.processor import TRANSPOSE_ELEMENT, Processor
from contractile.kernels.slice_layouts import inner_loop
from contractile.recipe import Instruction

if TYPE_CHECKING:
    from contractile.partition.lowering.stage_ir import Op

# NumPy's own buffers for casts, and the Python objects of a call.
_FIXED_BYTES = 2**17
_CAST_BUFFER_ELEMENTS = 8192
_CAST_BUFFER_BYTES = 4 * 32
_WIDEST = np.dtype(np.clongdouble)
# NumPy is given shorter runs crosswise, so they cost no more for each element.
_SHORTEST_RUN = 24

_CHEAP = frozenset(
    """add subtract multiply negative positive absolute fabs square conjugate sign
    maximum minimum fmax fmin clip floor ceil trunc rint real imag isnan isinf isfinite
    signbit copysign equal not_equal less less_equal greater greater_equal logical_and
    logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor invert
    left_shift right_shift""".split()  # noqa: SIM905
)
DIVIDING = frozenset(["divide", "sqrt", "reciprocal", "round"])
_VECTORISED = frozenset(["exp", "exp2", "log", "log2", "log10", "sin", "cos", "tanh"])


class Ufuncs(Kernel):
    adds_in_place = True

    def accepts(self, op: Op) -> bool:
        return op.formula is not None

    def workspace_bytes(self, op: Op) -> int:
        return max(workspace_bytes(*each, op.points) for each in passes_of(op))

    def row_bytes(self, op: Op) -> int:
        # A second pass needs the slice's own maximum and sum, and their temporaries.
        return 32 * (len(passes_of(op)) - 1)

    def estimates(self, work: SliceOp, processor: Processor) -> Iterator[Estimate]:
        op = work.op
        assert op.formula is not None
        points, run, lost = slice_loop_of(work)
        if _suits_einsum(work):
            each = rates.LOOP_ELEMENT + rates.EINSUM_RUN / run
            each += min(lost, rates.LOOP_ELEMENT)
            yield Estimate(points * each + rates.PYTHON, self)
            return
        seconds = layout_seconds(work, points, lost)
        for formula, reducer in passes_of(op):
            seconds += points * element_seconds(formula, reducer)
            seconds += points * run_seconds(formula, reducer) / max(run, _SHORTEST_RUN)
        calls = len(op.formula.operations) + 3 * (op.reducer is not None)
        yield Estimate(seconds + calls * rates.PYTHON / 3, self)

    def run(self, call: Call) -> None:
        run_step(call)

    def describe(self, step: Instruction) -> str:
        return f"{formula_name(step)} (NumPy)"


def formula_name(step: Instruction) -> str:
    """Name what a step with a formula does."""
    assert step.formula is not None
    if step.reducer is not None:
        return step.reducer.full_name
    return "elementwise" if step.formula.operations else "copy"


def run_step(call: Call) -> None:
    """Evaluate the step's formula on the slice, and reduce it if it has a reducer."""
    formula, reducer = call.step.formula, call.step.reducer
    assert formula is not None
    if reducer is None:
        call.executor.evaluate(formula, call.lined_up(), call.state[0])
    else:
        fold_step(call, formula, reducer)


def fold_step(call: Call, formula: Formula, reducer: Reducer) -> None:
    """Reduce a formula of the step's operands into its state."""
    step, here, lined = call.step, call.here, call.lined_up()
    rank = lined[0].ndim
    kept = rank - len(step.reduced)
    if len({x for term in step.terms for x in term}) < rank:
        spans = (here[x] for x in (*step.value.labels[:kept], *step.reduced))
        lined[0] = np.broadcast_to(lined[0], [stop - at for at, stop in spans])
    call.executor.fold(
        formula,
        lined,
        tuple(range(kept, rank)),
        reducer,
        call.state,
        tuple([here[label][0] for label in step.reduced]),
        tuple([call.size[label] for label in step.reduced]),
        fresh=not call.add,
    )


def passes_of(op: Op) -> list[tuple[Formula, Reducer | None]]:
    """Return the formula and the reducer of each pass that an op makes over a slice."""
    assert op.formula is not None
    if op.reducer != SumExp():
        return [(op.formula, op.reducer)]
    shifted = exponentials.shifted(op.formula)
    return [(op.formula, exponentials.MAX), (shifted, exponentials.SUM)]


@lru_cache(maxsize=4096)
def workspace_bytes(formula: Formula, reducer: Reducer | None, elements: int) -> int:
    """Return the most that evaluating, folding, merging or finishing a slice holds."""
    steps = routine(formula if formula.operations else cast(formula, formula.dtype))
    return routine_bytes(steps, formula, reducer, elements)


def routine_bytes(
    steps: Routine, formula: Formula, reducer: Reducer | None, elements: int
) -> int:
    """Return the bytes of a routine's buffers and of NumPy's temporaries.

    The workspace keeps one formula's buffers while the next makes its temporaries.
    So both are counted as the larger, and the largest figure serves for a whole task.
    """
    summed = reducer is not None and reducer.casts_values
    dtype = _WIDEST if summed else formula.dtype
    cast_width = _WIDEST.itemsize if summed else 0  # to the dtype of the state
    width = blocked_loops.buffer_width(steps) + cast_width
    buffers = min(elements * width, blocked_loops.BUFFER_BYTES)
    width = blocked_loops.temporary_width(steps, dtype, reducer)
    width += blocked_loops.kept_width(dtype, reducer)
    temporaries = min(elements * width, blocked_loops.TEMPORARY_BYTES)
    temporaries += min(elements, _CAST_BUFFER_ELEMENTS) * _CAST_BUFFER_BYTES // 2
    if reducer is not None:
        temporaries += fold_kernel(reducer, dtype).slice_bytes(elements)
    larger = max(buffers + 256 * len(steps.widths), temporaries)
    return (
        _FIXED_BYTES + larger + min(larger, blocked_loops.BUFFER_BYTES + _FIXED_BYTES)
    )


def slice_loop_of(work: SliceOp) -> tuple[int, int, float]:
    """Return a slice's points, and the two figures of ``inner_loop`` for it."""
    op, sides = work.op, work.sides
    extra = [work.places[axis] for axis in op.whole]
    points = prod(n for axis, n in enumerate(sides) if axis not in extra)
    arrays = work.arrays if op.reducer is None else work.arrays[:-1]
    return points, *inner_loop(arrays, sides, op.dtype.itemsize)


def layout_seconds(work: SliceOp, points: int, lost: float) -> float:
    """Return the time lost by reading arrays out of order, and by updating a state."""
    # Formulas are evaluated in pieces, so that crossing an array stays in cache.
    seconds = points * min(lost, 2 * TRANSPOSE_ELEMENT)
    if work.op.reducer is not None:  # Each slice goes over all of the state.
        seconds += prod(work.sides[: work.rank]) * rates.STATE_ELEMENT
    return seconds


def _suits_einsum(work: SliceOp) -> bool:
    """Whether einsum does the step. It cannot add, so a slice must hold whole sums."""
    op, terms = work.op, prod(work.sides[work.rank :])
    return (
        op.formula is not None
        and op.reducer == exponentials.SUM
        and terms == prod(op.sizes[op.rank :])
        and dots.can_sum(op.formula, terms, op.dtype)
    )


@lru_cache(maxsize=4096)
def element_seconds(formula: Formula, reducer: Reducer | None) -> float:
    """Return the time for each element of a slice that is in cache."""
    formula = simplified(formula)
    seconds = sum(operation_seconds(*x) for x in typed_operations(formula))
    if reducer is None:
        return seconds or rates.ARITHMETIC * formula.dtype.itemsize
    return seconds + fold_kernel(reducer, formula.dtype).seconds()


def typed_operations(formula: Formula) -> list[tuple[object, list[np.dtype]]]:
    """Return each operation's function, with the dtypes that it makes and reads."""
    dtypes = dtypes_of(formula)
    return [
        (call.function, [dtype, *(dtypes[n] for n in slots(call))])
        for call, dtype in formula.operations
    ]


def operation_seconds(function: object, dtypes: list[np.dtype]) -> float:
    name = getattr(function, "__name__", "")
    if function is astype or name in _CHEAP:
        rate = rates.ARITHMETIC
    elif function is np.where:
        rate = rates.SELECTION
    elif name in DIVIDING:
        rate = rates.DIVISION
    else:
        rate = rates.TRANSCENDENTAL if name in _VECTORISED else rates.OTHER_FUNCTION
    emulated = rates.EMULATED if any(x.char in "egG" for x in dtypes) else 0
    return emulated + rate * max(x.itemsize for x in dtypes)


@lru_cache(maxsize=4096)
def run_seconds(formula: Formula, reducer: Reducer | None) -> float:
    """Return the time to start each innermost contiguous run."""
    steps = max(len(routine(formula).steps), 1)
    return rates.FORMULA_RUN * steps + (rates.REDUCER_RUN if reducer else 0)
