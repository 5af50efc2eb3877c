"""Reductions over sliding windows, in a time that does not depend on their width.

This is the method of van Herk, and of Gil and Werman. The axis is cut into blocks as
long as a window, so each window is the end of one block and the start of the next. A
scan of each block from either side gives all of those parts. Nothing is subtracted, so
a NaN, an infinity or a huge value affects only the windows that hold it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from contractile.contraction import Shape
from contractile.ir import Reducer
from contractile.ir.formula import Formula
from contractile.ir.ops.scan import accumulate, accumulate_seconds
from contractile.ir.reducers import State, Variance
from contractile.ir.reducers.base import double_of
from contractile.kernels.base import Estimate, Kernel, SliceOp
from contractile.kernels.calls import Call
from contractile.kernels.numpy import formula_kernel, rates
from contractile.kernels.numpy.routines import cast
from contractile.kernels.processor import Processor, reach
from contractile.kernels.workspace import memory_order
from contractile.recipe import Instruction, Slide

if TYPE_CHECKING:
    from contractile.partition.lowering.stage_ir import Op

# A single-precision sum of more terms than this is kept in double precision.
_MOST_NARROW_TERMS = 256
# Each row of a slice lies apart in its panel, and misses the caches and page tables.
# Shorter rows mostly come from a narrow panel, and cost no more for each value.
_ROW_SECONDS, _LONG_ROW = 5e-7, 256
# The passes of a variance over doubles, and the most arrays of them that it holds.
_MOMENTS_PASSES, _MOMENTS_ARRAYS = 30, 16


class Pass(NamedTuple):
    """The size of the work along one slide."""

    windows: int
    """How many windows are reduced, among them any that a step skips."""
    width: int
    others: int
    """The values at each position along the axis."""
    across: int
    """Those of them that lie side by side in memory."""

    @property
    def values(self) -> int:
        """The values that are scanned, which fill whole blocks."""
        return (-(-self.windows // self.width) + 1) * self.width * self.others


class SlidingFold(Kernel):
    adds_in_place = True

    def accepts(self, op: Op) -> bool:
        return bool(op.slides)

    def workspace_bytes(self, op: Op) -> int:
        return formula_kernel.Ufuncs().workspace_bytes(op)

    def estimates(self, work: SliceOp, processor: Processor) -> Iterator[Estimate]:
        op, passes = work.op, passes_of(work)
        assert op.formula is not None and op.reducer is not None
        terms = prod(op.sizes[op.rank :])
        size = working_dtype(op.formula, op.reducer, op.parts[0][0], terms).itemsize
        scans, sweeps, arrays = 2, 2, 1 + len(passes)
        if isinstance(op.reducer, Variance):
            size = double_of(op.formula.dtype).itemsize
            scans, sweeps, arrays = 6, _MOMENTS_PASSES, _MOMENTS_ARRAYS
        nbytes = passes[0].values * size
        seconds = passes[0].values * formula_kernel.element_seconds(op.formula, None)
        if passes[0].across >= _LONG_ROW:
            seconds += passes[0].values / passes[0].across * _ROW_SECONDS
        elif passes[0].across > 1:
            seconds += passes[0].values / _LONG_ROW * _ROW_SECONDS
        for each in passes:
            scan = accumulate_seconds(each.values, each.width, each.across, size)
            sweep = each.values * size * (rates.ARITHMETIC + reach(2 * nbytes))
            seconds += scans * scan + sweeps * (sweep + 2 * rates.PYTHON)
        yield Estimate(seconds, self, arrays * max(x.values for x in passes) * size)

    def run(self, call: Call) -> None:
        step, lined = call.step, call.lined_up()
        formula, reducer, slides = step.formula, step.reducer, step.slides
        assert formula is not None and reducer is not None
        covered = [_covered(x, slides) for x in lined]
        if any(x is None for x in covered):  # They were copied, and no longer overlap.
            return formula_kernel.run_step(call)
        self._reduce(call, formula, reducer, covered)

    def _reduce(
        self, call: Call, formula: Formula, reducer: Reducer, arrays: Sequence[Any]
    ) -> None:
        """Reduce the windows of a formula of the values that the operands cover."""
        sides, state = call.sides, call.state
        terms = prod(call.size[x] for x in call.step.reduced)
        dtype = working_dtype(formula, reducer, state[0].dtype, terms)
        formula, shape = without_counting_cast(formula), covered_shape(call)
        order = memory_order(max(arrays, key=lambda x: x.size))
        found: State = ()
        for along, within, step in call.step.slides:
            width = sides[within]
            blocks = _Blocks(shape, order, along, width, dtype)
            if found:
                blocks.values[...] = found[0]
            else:
                widened = formula if formula.dtype == dtype else cast(formula, dtype)
                call.executor.evaluate(widened, arrays, blocks.values)
            if isinstance(reducer, Variance):
                found = blocks.moments(reducer)
            else:
                found = [blocks.reduced(reducer.ufunc(state[0].dtype))]
            found = [
                x[(*[slice(None)] * along, slice(None, None, step))] for x in found
            ]
            shape = found[0].shape
        if call.add:
            reducer.merge(state, found)
        else:
            for part, values in zip(state, found, strict=True):
                call.executor.copy(part, values)

    def describe(self, step: Instruction) -> str:
        return f"sliding {formula_kernel.formula_name(step)} (NumPy)"


def passes_of(work: SliceOp) -> list[Pass]:
    """Describe the work on a slice, in the order of the op's slides."""
    slides = [x.moved(work.places) for x in work.op.slides]
    shape = _covered_shape(work.sides, work.rank, slides)
    laid = max(work.arrays[:-1], key=lambda x: len(x.term))
    order = [axis for axis in laid.term if axis < work.rank]
    found = []
    for along, within, _ in slides:
        width, others = work.sides[within], prod(shape) // shape[along]
        faster = order[order.index(along) + 1 :] if along in order else order
        across = prod(shape[axis] for axis in faster)
        found.append(Pass(shape[along] - width + 1, width, others, across))
        shape[along] = work.sides[along]
    return found


def covered_shape(call: Call) -> Shape:
    """Return the shape of the values that a slice's windows cover."""
    rank = len(call.step.value.labels)
    return tuple(_covered_shape(call.sides, rank, call.step.slides))


def _covered_shape(
    sides: Sequence[int], rank: int, slides: Sequence[Slide]
) -> list[int]:
    shape = list(sides[:rank])
    for along, within, step in slides:
        shape[along] = (sides[along] - 1) * step + sides[within]
    return shape


def _covered(windows: np.ndarray, slides: Sequence[Slide]) -> np.ndarray | None:
    """View each value of some windows once, or return None if they do not overlap."""
    rank, shape, strides = windows.ndim - len(slides), windows.shape, windows.strides
    lengths, steps = list(shape[:rank]), list(strides[:rank])
    for along, within, step in slides:
        if shape[within] > 1:
            steps[along] = strides[within]
            if shape[along] > 1 and strides[along] != step * strides[within]:
                return None
        elif shape[along] > 1 and step > 1:
            return None
        lengths[along] = (shape[along] - 1) * step + shape[within]
    return as_strided(windows, lengths, steps, writeable=False)


def without_counting_cast(formula: Formula) -> Formula:
    """Leave out a last cast of booleans to integers, with which a count ends."""
    if not formula.operations or formula.dtype.kind not in "iu":
        return formula
    *earlier, last = formula.operations
    before = replace(formula, operations=tuple(earlier))
    slot = len(formula.inputs) + len(earlier) - 1 if earlier else 0
    is_count = (
        last.call.is_cast and last.call.arguments[0] == slot and before.dtype == bool
    )
    return before if is_count else formula


def working_dtype(
    formula: Formula, reducer: Reducer, state: np.dtype, terms: int
) -> np.dtype:
    """Return the dtype in which windows of so many terms are scanned."""
    if not reducer.adds:
        return formula.dtype
    if without_counting_cast(formula) is not formula:
        return np.min_scalar_type(terms)
    return (
        double_of(state) if state.kind in "fc" and terms > _MOST_NARROW_TERMS else state
    )


class _Blocks:
    """An array that is padded along one axis to whole blocks, and one block more."""

    def __init__(
        self, shape: Shape, order: list[int], axis: int, width: int, dtype: np.dtype
    ) -> None:
        self._order, self._axis = order, order.index(axis)
        self._count = shape[axis] - width + 1
        laid = [shape[n] for n in order]
        laid[self._axis : self._axis + 1] = -(-self._count // width) + 1, width
        self._blocks = np.empty(laid, dtype)
        self.values = self._joined(self._blocks, shape[axis])
        """The part to fill, which has the given shape."""
        self._rows(self._blocks)[self._at(slice(shape[axis], None))] = 0

    def reduced(self, ufunc: Any) -> np.ndarray:
        """Reduce each window by a ufunc."""
        ends, starts = self._ends_and_starts(self._blocks)
        found, scanned = np.empty_like(ends, order="C"), self._axis + 1
        accumulate(ufunc, ends, scanned, np.flip(found, scanned))
        if starts.size:
            accumulate(ufunc, starts, scanned, starts)
            later = found[self._at(slice(None), slice(1, None))]
            ufunc(later, starts, out=later)
        return self._joined(found, self._count)

    def moments(self, reducer: Variance) -> State:
        """Return the state of each window's variance."""
        ends, starts = self._ends_and_starts(self._blocks)
        scanned = self._axis + 1
        found = [np.flip(x, scanned) for x in _running_moments(ends, scanned, reducer)]
        if starts.size:
            later = [x[self._at(slice(None), slice(1, None))] for x in found]
            reducer.merge(later, _running_moments(starts, scanned, reducer))
        return [self._joined(np.ascontiguousarray(x), self._count) for x in found]

    def _ends_and_starts(self, blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """View each block backwards, and all but the last value of the next one."""
        return (
            blocks[self._at(slice(-1), slice(None, None, -1))],
            blocks[self._at(slice(1, None), slice(-1))],
        )

    def _at(self, *spans: slice) -> tuple[slice, ...]:
        return (*[slice(None)] * self._axis, *spans)

    def _rows(self, blocks: np.ndarray) -> np.ndarray:
        axis, shape = self._axis, blocks.shape
        return blocks.reshape(*shape[:axis], -1, *shape[axis + 2 :])

    def _joined(self, blocks: np.ndarray, length: int) -> np.ndarray:
        """View the first positions of some blocks, with the axes in their own order."""
        return self._rows(blocks)[self._at(slice(length))].transpose(
            np.argsort(self._order)
        )


def _running_moments(values: np.ndarray, axis: int, reducer: Variance) -> State:
    """Return the count, the mean and the squared deviations of each start of an axis.

    The sums are of deviations from the first value. Since that is one of their terms,
    they are never much larger than the squared deviations, and few digits cancel.
    """
    missing = np.isnan(values) if reducer.skip_nan else np.zeros(values.shape, bool)
    first = missing.argmin(axis, keepdims=True) if missing.any() else None
    pivot = (
        values.take([0], axis)
        if first is None
        else np.take_along_axis(values, first, axis)
    )
    dtype = double_of(values.dtype)
    sums = np.subtract(values, pivot, dtype=dtype, order="C")
    np.copyto(sums, 0, where=missing)
    count, squares = (~missing).astype(np.float64, order="C"), np.square(sums)
    for part in (count, sums, squares):
        accumulate(np.add, part, axis, part)
    mean = sums / np.maximum(count, 1)
    sums *= mean
    squares -= sums
    np.add(mean, pivot, out=mean, where=count > 0)
    return count, mean, np.maximum(squares, 0, out=squares)
