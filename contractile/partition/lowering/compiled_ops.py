"""Which of a stage's links are given to generated code."""

from __future__ import annotations

from contractile.kernels import formulas
from contractile.kernels.llvm.formula_parts import is_one_loop
from contractile.partition.cost.numpy_time import numpy_seconds
from contractile.partition.lowering.stage_ir import Link, Work, passes_of
from contractile.partition.request import Machine

# What NumPy does in less time is not worth loading the compiler for.
_WORTH_COMPILING_SECONDS = 0.05


def to_compile(work: Work, machine: Machine) -> list[bool]:
    # Where the inputs' readers have loaded the compiler, far less work repays it.
    least = _WORTH_COMPILING_SECONDS / (5 if work.compiles_inputs else 1)
    threads = machine.threads * machine.team
    wanted = machine.compiled and numpy_seconds(work, threads) > least
    return [wanted and _can_compile(link) for link in work.links]


def _can_compile(link: Link) -> bool:
    if link.formula is not None:
        plain = not link.formula.operations and link.combiner is None
        return plain or any(formulas.compiles(*x) for x in passes_of(link))
    return link.kind in ("cross", "product") and link.dtype.char in "fdFD"


def is_whole(link: Link) -> bool:
    """Whether it leaves nothing to NumPy."""
    return link.formula is None or all(is_one_loop(*x) for x in passes_of(link))
