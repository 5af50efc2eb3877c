"""The time and workspace of one step on one slice, for each kind of op."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from contractile.contraction import Shape
from contractile.kernels import formulas
from contractile.kernels.numpy import dots, selecting
from contractile.kernels.numpy.exponentials import SUM
from contractile.kernels.numpy.formula_costs import SHORTEST_RUN
from contractile.partition.cost import rates
from contractile.partition.lowering.compiled_ops import is_whole, to_compile
from contractile.partition.lowering.gemm import (
    Lowered,
    Lying,
    Means,
    inner_loop,
    lower,
    volume,
)
from contractile.partition.lowering.loop_nest import LoopOp
from contractile.partition.lowering.stage_ir import Input, Op, StageIR, passes_of
from contractile.partition.request import Machine
from contractile.recipe import WIDER, slice_shapes

# A single-precision sum over more slices than this is kept in double precision.
_MOST_NARROW_TURNS = 32
_NO_BUFFERS = (0, 0, 0, 0)


class StepModel:
    def __init__(self, stage_ir: StageIR, machine: Machine) -> None:
        self._work, self._strips = stage_ir, machine.strips
        self._lowered: dict[object, Lowered] = {}
        kinds: dict[object, int] = {}
        self._kinds = [
            kinds.setdefault(
                x._replace(slots=x.slots[: x.kind == "sparse"]), len(kinds)
            )
            for x in stage_ir.ops
        ]
        self.compiled = to_compile(stage_ir, machine)
        self.taped = all(self.compiled) and all(map(is_whole, stage_ir.ops))
        """Whether compiled calls can do all, so that Python takes few of the turns."""
        self.workspace_bytes = max(map(_workspace_bytes, stage_ir.ops, self.compiled))
        """What the kernels of formulas hold, which does not grow with the slice."""

    def lowered(
        self, item: LoopOp, operands: Sequence[Lying], result: Lying, sides: Shape
    ) -> Lowered:
        number = item.slot - len(self._work.inputs)
        alike = len(set(item.operands)) == 1
        key = (self._kinds[number], item.terms, *operands, result, sides, alike)
        if key not in self._lowered:
            arrays = [
                Lying(tuple(tuple(term[x] for x in run) for run in x.runs), x.unit)
                for x, term in zip(operands, item.terms, strict=True)
            ]
            self._lowered[key] = self._step(number, item, [*arrays, result], sides)
        return self._lowered[key]

    def parts(self, item: LoopOp, turns: float) -> tuple[tuple[np.dtype, Shape], ...]:
        """Of the state of a step that is no accumulator, unless that is simply its value."""
        op = self._work.op(item.slot)
        plain: tuple[tuple[np.dtype, Shape], ...] = ((op.dtype, ()),)
        parts = op.parts
        if op.sums and turns > _MOST_NARROW_TURNS:
            parts = ((WIDER.get(parts[0][0], parts[0][0]), ()),)
        same = parts == plain and not (op.reducer and op.reducer.extra)
        return () if same or item.accumulator is not None else parts

    def state_bytes(self, item: LoopOp, sides: Shape, turns: float) -> int:
        """What a step holds beside its value, or beside the task's total."""
        op = self._work.op(item.slot)
        if op.reducer is None and not item.loops:
            return 0
        row = sum(x.itemsize * prod(extra) for x, extra in self.parts(item, turns))
        if op.reducer is not None and op.reducer.name == "sumexp":
            row += 32  # the slice's own maximum and sum, and their temporaries
        return row * prod(sides[: item.rank - len(op.extra)])

    def _step(
        self, number: int, item: LoopOp, arrays: list[Lying], sides: Shape
    ) -> Lowered:
        op, compiled = self._work.ops[number], self.compiled[number]
        if op.kind == "product":
            # Factors that are twins in some slices only are left to NumPy's matmul,
            # which sees a matrix times its transpose.
            alike = len(set(item.operands)) == 1
            compiled &= alike or not self._work.mirror
            symmetric = alike and bool(self._work.mirror)
            return lower(
                arrays, sides, op.dtype, Means(compiled, self._strips, symmetric)
            )
        if op.function is not None:
            shapes = slice_shapes(item.node_axes(op), sides)
            seconds = op.function.seconds(shapes) + 3 * rates.PYTHON
            buffers = 0, 0, 0, op.function.workspace_bytes(shapes)
            return Lowered(seconds, "function", None, buffers, ())
        if op.kind == "sparse":
            return self._sparse(op, item, sides)
        if op.kind == "cross":
            return _cross(op, arrays, sides, compiled)
        return self._formula(op, item, arrays, sides, compiled)

    def _formula(
        self, op: Op, item: LoopOp, arrays: list[Lying], sides: Shape, compiled: bool
    ) -> Lowered:
        extra = [item.places[axis] for axis in op.whole]
        points = prod(n for axis, n in enumerate(sides) if axis not in extra)
        if op.formula is None:
            seconds = 10 * rates.PYTHON + points * rates.LOOP_ELEMENT
            return Lowered(seconds, "select", None, _NO_BUFFERS, ())
        reduces = op.reducer is not None
        run, lost = inner_loop(
            arrays[: len(arrays) - reduces], sides, op.dtype.itemsize
        )
        if not compiled and _is_for_einsum(op, item, sides):
            seconds = points * (
                rates.LOOP_ELEMENT
                + rates.EINSUM_RUN / run
                + min(lost, rates.LOOP_ELEMENT)
            )
            return Lowered(seconds + rates.PYTHON, "formula", None, _NO_BUFFERS, ())
        # Formulas are evaluated in pieces, so that crossing an array stays in cache.
        seconds = points * min(lost, 2 * rates.TRANSPOSE_ELEMENT)
        run = run if compiled else max(run, SHORTEST_RUN)
        for each in passes_of(op):
            seconds += points * formulas.element_seconds(*each, compiled)
            seconds += points * formulas.run_seconds(*each, compiled) / run
        if reduces:  # Each slice goes over all of the state.
            seconds += prod(sides[: item.rank]) * rates.STATE_ELEMENT
        if not compiled:
            seconds += (len(op.formula.operations) + 3 * reduces) * rates.PYTHON / 3
        return Lowered(seconds, "formula", None, _NO_BUFFERS, (), compiled)

    def _sparse(self, op: Op, item: LoopOp, sides: Shape) -> Lowered:
        sparse, width = self._work.inputs[op.slots[0]], op.dtype.itemsize
        term, *dense = item.terms
        points, cells = prod(sides), volume(term, sides)
        density = sparse.layout.entries / prod(op.sizes[x] for x in set(op.terms[0]))
        result = prod(sides[: item.rank])
        spare = result + sum(volume(x, sides) for x in dense)
        if len(dense) != 1 or not set(dense[0]) <= {*term, *range(item.rank)}:
            spans = [sides[item.places[axis]] for axis in op.terms[0]]
            spare += most_entries(sparse, spans) * points // cells * (len(dense) + 1)
        seconds = 1e-4 + density * (cells * 3e-9 + points * 5e-10)
        seconds += spare * (
            rates.TRANSPOSE_ELEMENT + width * rates.reach(spare * width)
        )
        # SciPy's row pointers, and blocks that the allocator holds on to.
        return Lowered(
            seconds, "sparse", None, (0, 0, 0, 2 * (spare + result) * width), ()
        )


def _is_for_einsum(op: Op, item: LoopOp, sides: Shape) -> bool:
    """It cannot add to a total, so a slice must hold whole sums."""
    terms = prod(sides[item.rank :])
    return (
        op.formula is not None
        and op.reducer == SUM
        and terms == prod(op.sizes[op.rank :])
        and dots.can_sum(op.formula, terms, op.dtype)
    )


def _cross(op: Op, arrays: list[Lying], sides: Shape, compiled: bool) -> Lowered:
    points, width = prod(sides), op.dtype.itemsize
    largest = max(arrays, key=lambda x: volume(sum(x.runs, ()), sides))
    run = volume(largest.runs[-1], sides) if largest.runs else 1
    passes = 1 if compiled else 6
    seconds = passes * points * rates.SHORT_RUN / run + (passes - 1) * rates.PYTHON
    seconds += points * (passes - 1) * width * rates.reach(4 * points * width)
    seconds += points * passes * rates.LOOP_ELEMENT / 2
    seconds += points * width * rates.reach(points * width) / 50
    return Lowered(seconds, "cross", None, (0, 0, 0, points * width), (), compiled)


def _workspace_bytes(op: Op, compiled: bool) -> int:
    if op.formula is None:
        return selecting.workspace_bytes(op.points) if op.kind == "select" else 0
    return max(formulas.workspace_bytes(*x, op.points, compiled) for x in passes_of(op))


def most_entries(sparse: Input, spans: Sequence[int]) -> int:
    """In a slice that has these lengths along the input's long axes."""
    crowding = [sparse.layout.crowding[axis] for axis in sparse.axes]
    pairs = zip(spans, crowding, strict=True)
    bounds = [n for length, known in pairs for span, n in known if span >= length]
    return min([sparse.layout.entries, *bounds])


def scatter(array: Lying, sides: Shape, width: int) -> float:
    """How much slower than a contiguous one such a slice is to bring into cache."""
    run = volume(array.runs[-1], sides) if array.runs and array.unit else 1
    return 1 + rates.SCATTER / (run * width)
