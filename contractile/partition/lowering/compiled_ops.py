"""Which of a stage's ops are given to generated code."""

from __future__ import annotations

from contractile.kernels import formulas
from contractile.kernels.llvm.formula_parts import is_one_loop
from contractile.partition.cost.numpy_time import numpy_seconds
from contractile.partition.lowering.stage_ir import Op, StageIR, passes_of
from contractile.partition.request import Machine

# What NumPy does in less time is not worth loading the compiler for.
_WORTH_COMPILING_SECONDS = 0.05


def to_compile(stage_ir: StageIR, machine: Machine) -> list[bool]:
    # Where the inputs' readers have loaded the compiler, far less work repays it.
    least = _WORTH_COMPILING_SECONDS / (5 if stage_ir.compiles_inputs else 1)
    threads = machine.threads * machine.team
    wanted = machine.compiled and numpy_seconds(stage_ir, threads) > least
    return [wanted and _can_compile(op) for op in stage_ir.ops]


def _can_compile(op: Op) -> bool:
    if op.formula is not None:
        plain = not op.formula.operations and op.reducer is None
        return plain or any(formulas.compiles(*x) for x in passes_of(op))
    return op.kind in ("cross", "product") and op.dtype.char in "fdFD"


def is_whole(op: Op) -> bool:
    """Whether it leaves nothing to NumPy."""
    return op.formula is None or all(is_one_loop(*x) for x in passes_of(op))
