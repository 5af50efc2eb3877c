"""Splits a formula into generated loops, with NumPy calls between them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from contractile.ir import Call, Reducer, Slot
from contractile.ir.formula import Formula, Operation
from contractile.ir.reducers import (
    ArgMax,
    ArgMin,
    ArgTopK,
    Max,
    Min,
    Sum,
    SumExp,
    TopK,
    Variance,
)
from contractile.kernels.command_buffers import AT_ONCE
from contractile.kernels.llvm import launches
from contractile.kernels.llvm.bodies import is_native, supported
from contractile.kernels.llvm.ranks import MOST
from contractile.kernels.numpy.routines import (
    Routine,
    Step,
    arranged,
    dtypes_of,
    numpy_step,
    routine,
    simplified,
    slots,
)

_GENERATED = (Sum, Min, Max, Variance, ArgMin, ArgMax, TopK, ArgTopK, SumExp)
"""The reducers for which there are generated loops."""


class Stages(NamedTuple):
    head: Routine | None
    """What has to be computed into buffers first, if anything."""
    tail: Formula
    """The rest, which one loop can do."""
    reads: tuple[int, ...]
    """The tail's inputs, among the formula's inputs and the head's steps."""


@lru_cache(maxsize=4096)
def compiles(formula: Formula, reducer: Reducer | None) -> bool:
    """Whether a generated loop can do some of the work."""
    if reducer is not None and folds(reducer, formula.dtype):
        return True
    return any(supported(simplified(formula)))


@lru_cache(maxsize=4096)
def is_one_loop(formula: Formula, reducer: Reducer | None) -> bool:
    ends = folds(reducer, formula.dtype) if reducer else is_native(formula.dtype)
    return ends and all(supported(simplified(formula)))


@lru_cache(maxsize=1024)
def routine_of(formula: Formula) -> Routine:
    """Return the whole formula as steps, each a generated loop or a NumPy call."""
    if not compiles(formula, None):
        return routine(formula)
    cut = _Cut(simplified(formula))
    cut.store(cut.last)
    return arranged(cut.steps, formula.inputs)


def folds(reducer: Reducer, dtype: np.dtype) -> bool:
    """Whether a loop can combine values of this dtype."""
    if type(reducer) not in _GENERATED or prod(reducer.extra) > MOST:
        return False
    return is_native(dtype) and (dtype.kind != "c" or reducer.adds)


@lru_cache(maxsize=1024)
def stages(formula: Formula) -> Stages:
    """Cut a formula before its last loop, which may also reduce the values."""
    cut = _Cut(simplified(formula))
    tail, reads = cut.part(cut.last)
    if not cut.steps:
        return Stages(None, tail, reads)
    hold = Step(lambda values, out: None, reads, np.dtype("V1"))  # It makes no value.
    return Stages(arranged([*cut.steps, hold], formula.inputs), tail, reads)


class _Cut:
    """Splits a formula into steps, storing the values that NumPy reads or writes.

    Any other value that several loops need is recomputed in each.
    """

    def __init__(self, formula: Formula) -> None:
        self._formula, self._dtypes = formula, dtypes_of(formula)
        self._first, self.last = len(formula.inputs), len(self._dtypes) - 1
        self.steps: list[Step] = []
        self._stored = {n: n for n in range(self._first)}
        able = dict(enumerate(supported(formula), self._first))
        wanted = {x for n in able if not able[n] for x in slots(self._call(n))}
        for n in able:
            if not able[n]:
                call = _renumbered(self._call(n), self._stored)
                read = [self._dtypes[x] for x in slots(self._call(n))]
                self._add(n, numpy_step(call, self._dtypes[n], read))
            elif n in wanted:
                self.store(n)

    def _call(self, n: int) -> Call:
        return self._formula.operations[n - self._first].call

    def _add(self, n: int, step: Step) -> None:
        self._stored[n] = self._first + len(self.steps)
        self.steps.append(step)

    def store(self, n: int) -> None:
        if n in self._stored:
            return
        part, reads = self.part(n)

        def run(values: Sequence[np.ndarray], out: np.ndarray) -> None:
            launches.evaluate(part, [values[x] for x in reads], out, AT_ONCE)

        self._add(n, Step(run, reads, self._dtypes[n]))

    def part(self, last: int) -> tuple[Formula, tuple[int, ...]]:
        """Return a value as a formula of stored values, and the numbers of those."""
        used = {last}
        for n in range(last, self._first - 1, -1):
            if n in used and n not in self._stored:
                used.update(slots(self._call(n)))
        leaves, made = (
            sorted(used & set(self._stored)),
            sorted(used - set(self._stored)),
        )
        new = {n: place for place, n in enumerate(leaves + made)}
        operations = tuple(
            Operation(_renumbered(self._call(n), new), self._dtypes[n]) for n in made
        )
        inputs = tuple(self._dtypes[n] for n in leaves)
        return Formula(inputs, operations), tuple(self._stored[n] for n in leaves)


def _renumbered(call: Call, new: dict[int, int]) -> Call:
    given = tuple(Slot(new[x]) if type(x) is Slot else x for x in call.arguments)
    return Call(call.function, given, call.keywords)
