"""The generated kernel for a formula and its reducer.

It is one loop if it can be. Operations that no loop does are left to NumPy's ufuncs,
between loops, and are timed by NumPy's rates.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING

from contractile.ir import Reducer
from contractile.ir.formula import Formula
from contractile.kernels.base import Estimate, Kernel, SliceOp
from contractile.kernels.calls import Call
from contractile.kernels.llvm import rates
from contractile.kernels.llvm.bodies import supported
from contractile.kernels.llvm.formula_parts import (
    compiles,
    folds,
    is_one_loop,
    routine_of,
    stages,
)
from contractile.kernels.numpy import formula_kernel as ufuncs
from contractile.kernels.numpy import rates as numpy_rates
from contractile.kernels.numpy.fold_kernels import fold_kernel
from contractile.kernels.numpy.formula_kernel import passes_of
from contractile.kernels.numpy.routines import cast, dtypes_of, simplified
from contractile.kernels.processor import Processor
from contractile.recipe import Instruction

if TYPE_CHECKING:
    from contractile.partition.lowering.stage_ir import Op


class FusedLoop(Kernel):
    replayable = adds_in_place = True

    def accepts(self, op: Op) -> bool:
        if op.formula is None:
            return False
        copies = not op.formula.operations and op.reducer is None
        return copies or any(compiles(*each) for each in passes_of(op))

    def always_replays(self, op: Op) -> bool:
        return all(is_one_loop(*each) for each in passes_of(op))

    def workspace_bytes(self, op: Op) -> int:
        return max(workspace_bytes(*each, op.points) for each in passes_of(op))

    def row_bytes(self, op: Op) -> int:
        return ufuncs.Ufuncs().row_bytes(op)

    def estimates(self, work: SliceOp, processor: Processor) -> Iterator[Estimate]:
        points, run, lost = ufuncs.slice_loop_of(work)
        seconds = ufuncs.layout_seconds(work, points, lost)
        for each in passes_of(work.op):
            seconds += points * element_seconds(*each)
            seconds += points * _run_seconds(*each) / run
        yield Estimate(seconds, self)

    def run(self, call: Call) -> None:
        ufuncs.run_step(call)

    def describe(self, step: Instruction) -> str:
        return f"{ufuncs.formula_name(step)} (compiled)"


@lru_cache(maxsize=4096)
def workspace_bytes(formula: Formula, reducer: Reducer | None, elements: int) -> int:
    """Return the most that a slice holds, however it is divided with NumPy."""
    whole = cast(formula, formula.dtype)
    routines = routine_of(formula), routine_of(whole), stages(formula).head
    return max(
        ufuncs.workspace_bytes(formula, reducer, elements),
        *(ufuncs.routine_bytes(x, formula, reducer, elements) for x in routines if x),
    )


@lru_cache(maxsize=4096)
def element_seconds(formula: Formula, reducer: Reducer | None) -> float:
    """Return the time for each element of a slice that is in cache."""
    formula = simplified(formula)
    able, size = supported(formula), formula.dtype.itemsize
    in_numpy = in_loop = 0.0
    operations = zip(ufuncs.typed_operations(formula), able, strict=True)
    for (function, dtypes), generated in operations:
        if generated:
            in_loop += _rate(function) * max(x.itemsize for x in dtypes)
        else:
            in_numpy += ufuncs.operation_seconds(function, dtypes)
    if any(able):
        in_loop += rates.PASS * max(x.itemsize for x in dtypes_of(formula))
    if reducer is None:
        return in_numpy + in_loop or numpy_rates.ARITHMETIC * size
    if not folds(reducer, formula.dtype):
        return in_numpy + in_loop + fold_kernel(reducer, formula.dtype).seconds()
    in_loop = (in_loop or rates.PASS * size) + rates.ARITHMETIC * size
    if reducer.name in rates.TWO_PASS_COMBINING:
        return in_numpy + 2 * in_loop + rates.TWO_PASS_COMBINING[reducer.name]
    return in_numpy + in_loop


@lru_cache(maxsize=4096)
def operation_seconds(formula: Formula) -> float:
    """Return the time of one element's arithmetic, without loads and stores."""
    return sum(
        _rate(function) * max(x.itemsize for x in dtypes)
        for function, dtypes in ufuncs.typed_operations(simplified(formula))
    )


def _rate(function: object) -> float:
    name = getattr(function, "__name__", "")
    if name in rates.ELEMENTARY:
        return rates.ELEMENTARY[name]
    return rates.DIVISION if name in ufuncs.DIVIDING else rates.ARITHMETIC


@lru_cache(maxsize=4096)
def _run_seconds(formula: Formula, reducer: Reducer | None) -> float:
    """Return the time to start each innermost contiguous run."""
    if not compiles(formula, reducer):
        return ufuncs.run_seconds(formula, reducer)
    if reducer is None:
        return rates.FORMULA_RUN
    generated = folds(reducer, formula.dtype)
    return rates.FORMULA_RUN + (
        rates.FORMULA_RUN if generated else numpy_rates.REDUCER_RUN
    )
