"""A generated loop for a reduction over sliding windows, by the method that
``kernels.numpy.sliding`` describes. It needs no copy of the values in blocks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from contractile.ir import Reducer
from contractile.ir.formula import Formula
from contractile.kernels.base import Estimate, Kernel, SliceOp
from contractile.kernels.calls import Call
from contractile.kernels.command_buffers import Queue
from contractile.kernels.llvm import formula_kernel
from contractile.kernels.llvm.access import Access
from contractile.kernels.llvm.frames import Frame
from contractile.kernels.llvm.loading import compiled
from contractile.kernels.llvm.vectors import LINE, Integer
from contractile.kernels.numpy.formula_kernel import formula_name
from contractile.kernels.numpy.pieces import layouts, plan_walk
from contractile.kernels.numpy.sliding import (
    SlidingFold,
    covered_shape,
    passes_of,
    without_counting_cast,
    working_dtype,
)
from contractile.kernels.processor import Processor, reach
from contractile.kernels.workspace import memory_order
from contractile.recipe import Instruction

if TYPE_CHECKING:
    from contractile.partition.lowering.stage_ir import Op

_UFUNCS = ("add", "multiply", "minimum", "maximum", "fmin", "fmax")
# The seconds for each byte of a row, for starting a row, and for a value that is alone.
_BYTE_SECONDS, _ROW_SECONDS, _SERIAL_SECONDS = 6e-11, 1.5e-8, 3e-9
# Narrower rows are taken one column at a time.
_NARROWEST_ROW = 8


class SlidingLoop(SlidingFold):
    replayable = True

    def accepts(self, op: Op) -> bool:
        return super().accepts(op) and _compiles(op)

    def always_replays(self, op: Op) -> bool:
        return formula_kernel.FusedLoop().always_replays(op)

    def workspace_bytes(self, op: Op) -> int:
        return formula_kernel.FusedLoop().workspace_bytes(op)

    def estimates(self, work: SliceOp, processor: Processor) -> Iterator[Estimate]:
        op, passes = work.op, passes_of(work)
        assert op.formula is not None
        formula, size = without_counting_cast(op.formula), op.parts[0][0].itemsize
        covered = [(x.windows + x.width - 1) * x.others for x in passes]
        seconds = 0.0
        if formula.operations:
            seconds = covered[0] * formula_kernel.element_seconds(formula, None)
        for each, values in zip(passes, covered, strict=True):
            if each.across < _NARROWEST_ROW:
                seconds += values * _SERIAL_SECONDS
            else:  # A block of values and one of results should stay in cache.
                far = reach(3 * each.width * each.across * size)
                seconds += values * size * (_BYTE_SECONDS + 3 * far)
                seconds += values / each.across * _ROW_SECONDS
        nbytes = covered[0] * formula.dtype.itemsize if formula.operations else 0
        nbytes += sum(x.others * (8 + x.windows * size) for x in passes)
        (standing_in,) = super().estimates(work, processor)
        yield Estimate(seconds, self, max(nbytes, standing_in.scratch))

    def _reduce(
        self, call: Call, formula: Formula, reducer: Reducer, arrays: Sequence[Any]
    ) -> None:
        (state,), sides, slides = call.state, call.sides, call.step.slides
        terms = prod(call.size[x] for x in call.step.reduced)
        running = working_dtype(formula, reducer, state.dtype, terms)
        formula, shape = without_counting_cast(formula), covered_shape(call)
        order = memory_order(values := max(arrays, key=lambda x: x.size))
        if formula.operations or values.shape != shape:
            values = call.workspace.take(("sliding", 0), shape, formula.dtype, order)
            call.executor.evaluate(formula, arrays, values)
        ufunc: Any = reducer.ufunc(state.dtype)
        for number, (along, within, step) in enumerate(slides, 1):
            lengths, out = list(values.shape), state
            lengths[along] -= sides[within] - 1
            if number < len(slides) or step > 1 or call.add:
                name = ("sliding", number)
                out = call.workspace.take(name, tuple(lengths), state.dtype, order)
            length = (out.size // lengths[along],)
            row = call.workspace.take(("sliding row", number), length, running)
            _slide(ufunc, values, along, out, row, call.executor.queue)
            values = out[(*[slice(None)] * along, slice(None, None, step))]
        if out is not state:
            plain = Formula((state.dtype,))
            call.executor.fold(
                plain, [values], (), reducer, [state], fresh=not call.add
            )

    def describe(self, step: Instruction) -> str:
        return f"sliding {formula_name(step)} (compiled)"

    def stand_in(self) -> Kernel:
        return SlidingFold()


class SlidingByNumPy(SlidingFold):
    """Takes what the generated loop cannot, which would else go window by window."""

    def accepts(self, op: Op) -> bool:
        return super().accepts(op) and not _compiles(op)


def _compiles(op: Op) -> bool:
    assert op.reducer is not None and op.formula is not None
    ufunc = op.reducer.ufunc(dtype := op.parts[0][0])
    is_native = all(x.char in "?bBhHiIlLqQfd" for x in (dtype, op.formula.dtype))
    return is_native and ufunc is not None and ufunc.__name__ in _UFUNCS


class _Subject(NamedTuple):
    ufunc: str
    values: np.dtype
    running: np.dtype
    result: np.dtype
    depth: int
    """The number of loops around the one along the axis."""
    in_rows: bool
    """Whether each position has a row of values, which lie side by side."""


def _slide(
    ufunc: np.ufunc,
    values: np.ndarray,
    axis: int,
    out: np.ndarray,
    row: np.ndarray,
    queue: Queue,
) -> None:
    """Reduce the windows along an axis. ``row`` has room for one position's totals."""
    values, out = values.swapaxes(axis, 0), out.swapaxes(axis, 0)
    walk = plan_walk(layouts(values[0, ...], out[0, ...]), ())
    loops = list(zip(walk.shape, *walk.strides, strict=True))
    length, *steps = loops[-1]
    in_rows = length >= _NARROWEST_ROW and abs(steps[0]) < abs(values.strides[0])
    if in_rows:
        loops.pop()
    packed = steps == [values.itemsize, out.itemsize]
    lanes = _lanes(values.dtype, row.dtype, out.dtype)
    origins = [x.ctypes.data for x in (values, out, row)]
    given = [0, *origins, values.strides[0], out.strides[0]]
    given += [len(out), len(values) - len(out) + 1]
    given += [length // lanes * lanes if packed else 0, length, *steps]
    given += [number for loop in loops for number in loop]
    dtypes = values.dtype, row.dtype, out.dtype
    subject = _Subject(ufunc.__name__, *dtypes, len(loops), in_rows)
    queue.call(compiled(_assembly, subject), given, origins)


def _lanes(*dtypes: np.dtype) -> int:
    return min(16, LINE // max(x.itemsize for x in dtypes))


def _assembly(subject: _Subject, processor: Processor) -> str:
    code, ufunc = Frame(), subject.ufunc
    code.argument()
    *origins, row = code.arguments(3, "ptr")
    row_steps = code.arguments(2)
    windows, width, in_vectors, length = code.arguments(4)
    steps: list[Integer] = [*code.arguments(2), subject.running.itemsize]
    dtypes = subject.values, subject.result, subject.running
    row = row if subject.in_rows else code.local("i64")

    def add(a: Integer, b: Integer) -> str:
        return code.integer("add", a, b)

    def take(at: Sequence[str], lanes: int, is_first: bool, use: str | None) -> None:
        """Take a vector of values into the running totals, and ``use`` those."""
        values, out, running = (
            Access(code, x, lanes, [n * x.itemsize for n in range(lanes)])
            for x in dtypes
        )
        total = code.cast(values.load(at[0])[0], subject.running)
        if not is_first:
            total = code.apply(ufunc, running.load(at[2])[0], total)
        running.store(at[2], [total], None)
        if use is not None:
            if use == "combine":
                total = code.apply(
                    ufunc, code.cast(out.load(at[1])[0], total.dtype), total
                )
            out.store(at[1], [total], None)

    def take_row(at: Sequence[str], source: str, target: str, *how: Any) -> None:
        starts = [*map(code.along, at, row_steps, (source, target)), row]
        if not subject.in_rows:
            return take(starts, 1, *how)

        def columns(column: str) -> list[str]:
            return [code.along(*x, column) for x in zip(starts, steps, strict=True)]

        lanes = _lanes(*dtypes)
        with code.loop(in_vectors, lanes) as column:
            take(columns(column), lanes, *how)
        with code.loop(code.integer("sub", length, in_vectors)) as rest:
            take(columns(add(in_vectors, rest)), 1, *how)
        return None

    def scan(count: str, take_one: Callable[[str, bool], None]) -> None:
        with code.when(code.integer("icmp sgt", count, 0)):
            take_one("0", True)
        with code.loop(add(count, -1)) as number:
            take_one(add(number, 1), False)

    with code.stack(origins, subject.depth) as at, code.loop(windows, width) as start:
        after = add(start, width)

        def take_end(number: str, is_first: bool) -> None:
            position = code.integer("sub", add(after, -1), number)
            for test, use in ("icmp slt", "write"), ("icmp sge", None):
                with code.when(code.integer(test, position, windows)):
                    take_row(at, position, position, is_first, use)

        def take_start(number: str, is_first: bool) -> None:
            target = add(add(start, 1), number)
            take_row(at, add(after, number), target, is_first, "combine")

        scan(width, take_end)
        count = code.least(width, code.integer("sub", windows, start))
        scan(add(count, -1), take_start)
    return code.text(processor)
