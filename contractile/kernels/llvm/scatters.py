"""A generated loop that combines rows into the rows of a table that labels name."""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from math import prod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from contractile.ir.grouping import require_below
from contractile.ir.ops.scatter import GroupUpdate
from contractile.kernels.base import Estimate, Kernel, SliceOp
from contractile.kernels.calls import Call
from contractile.kernels.command_buffers import Native
from contractile.kernels.llvm.access import Access
from contractile.kernels.llvm.frames import Frame
from contractile.kernels.llvm.loading import compiled
from contractile.kernels.llvm.vectors import INDEX
from contractile.kernels.numpy.pieces import layouts, plan_walk
from contractile.kernels.numpy.slice_calls import FunctionCall, with_node_axes
from contractile.kernels.processor import Processor
from contractile.recipe import Instruction, slice_shapes

if TYPE_CHECKING:
    from contractile.partition.lowering.stage_ir import Op

_LANES = 8
_UPDATE_SECONDS, _ROW_SECONDS, _ELEMENT_SECONDS = 8e-5, 2e-9, 2e-10


class ScatterLoop(Kernel):
    """Combines a slice straight into the state, in one call that can be replayed."""

    replayable = True
    adds_in_place = True

    def accepts(self, op: Op) -> bool:
        return _compiles(op) and _is_one_call(op)

    def estimates(self, work: SliceOp, processor: Processor) -> Iterator[Estimate]:
        function, shapes = work.op.function, slice_shapes(work.node_axes, work.sides)
        assert function is not None
        seconds = prod(shapes[0]) * _ELEMENT_SECONDS + prod(shapes[1]) * _ROW_SECONDS
        # The bytes are those of NumPy's kernel, which may have to stand in.
        yield Estimate(seconds, self, function.workspace_bytes(shapes))

    def run(self, call: Call) -> None:
        update = _update_of(call)
        (values, labels), (state,) = with_node_axes(call)
        if call.memo is None:
            fault = call.workspace.take(("fault", call.slot), (2,), INDEX)
            fault[...] = 0
            call.memo = fault, labels.dtype, state.shape[update.axis]
        if not call.add:
            # The buffer is a constant, so it does not matter when it is written.
            name, ones = ("empty group", call.slot), (1,) * state.ndim
            update.how.reset([identity := call.workspace.take(name, ones, state.dtype)])
            call.executor.copy(state, identity)
        table, values = (x.swapaxes(update.axis, 0) for x in (state, values))
        assert update.ufunc is not None
        function, given = _loop(update.ufunc, table, labels, values, call.memo[0])
        call.executor.queue.call(function, given, given[1:5])

    def check(self, call: Call) -> None:
        if call.memo is not None and call.memo[0][0]:
            fault, dtype, size = call.memo
            require_below(fault[1:].astype(dtype), size)

    def describe(self, step: Instruction) -> str:
        assert step.function is not None
        return f"{step.function.name} (compiled)"

    def stand_in(self) -> Kernel:
        return FunctionCall()


class ScatterInBlocks(ScatterLoop):
    """Runs the scatter's own update, with the generated loop as its inner part."""

    replayable = False

    def accepts(self, op: Op) -> bool:
        return _compiles(op) and not _is_one_call(op)

    def estimates(self, work: SliceOp, processor: Processor) -> Iterator[Estimate]:
        function, shapes = work.op.function, slice_shapes(work.node_axes, work.sides)
        assert isinstance(function, GroupUpdate)
        seconds = _UPDATE_SECONDS + function.seconds(shapes, _ELEMENT_SECONDS)
        yield Estimate(seconds, self, function.workspace_bytes(shapes))

    def run(self, call: Call) -> None:
        _update_of(call).run(*with_node_axes(call), call.add, scatter_rows)


def _compiles(op: Op) -> bool:
    update = op.function
    return isinstance(update, GroupUpdate) and update.values_dtype.char in "?bBhHiIlLfd"


def _is_one_call(op: Op) -> bool:
    """Whether a running update by a ufunc is as accurate as NumPy's reduction.

    It is not for the sum of one column of doubles, which NumPy adds pairwise.
    """
    update = op.function
    assert isinstance(update, GroupUpdate)
    is_column = len(op.terms[0]) == 1 and update.values_dtype == np.float64
    return update.ufunc is not None and not (update.how.adds and is_column)


def _update_of(call: Call) -> GroupUpdate:
    assert isinstance(call.step.function, GroupUpdate)
    return call.step.function


def scatter_rows(
    ufunc: np.ufunc, table: np.ndarray, labels: np.ndarray, values: np.ndarray
) -> None:
    """Do what ``ir.grouping.scatter_rows`` does, without the GIL."""
    if len(labels):
        fault = np.zeros(2, INDEX)
        function, given = _loop(ufunc, table, labels, values, fault)
        function(array("q", given))


class _Subject(NamedTuple):
    ufunc: str
    values: np.dtype
    table: np.dtype
    labels: np.dtype
    depth: int
    """The number of loops around the loop over rows."""
    repeats: bool
    """Whether the values are the same along the innermost loop."""


def _loop(
    ufunc: np.ufunc,
    table: np.ndarray,
    labels: np.ndarray,
    values: np.ndarray,
    fault: np.ndarray,
) -> tuple[Native, list[int]]:
    """Return the loop for these arrays, and its arguments.

    It skips a row whose label is out of range. If that label is not negative, it
    writes 1 and the label into ``fault``.
    """
    walk = plan_walk(layouts(values[0, ...], table[0, ...]), ())
    loops = list(zip(walk.shape, *walk.strides, strict=True))
    # The fastest columns go inside the loop over rows, unless the rows are faster.
    inside = abs(loops[-1][1]) <= abs(values.strides[0])
    length, *steps = loops.pop() if inside else (1, 0, 0)
    packed = steps[0] in (0, values.itemsize) and steps[1] == table.itemsize
    arrays = values, table, labels
    given = [0, *(x.ctypes.data for x in (*arrays, fault))]
    given += [*(x.strides[0] for x in arrays), len(labels), len(table)]
    given += [length // _LANES * _LANES if packed else 0, length, *steps]
    given += [number for loop in loops for number in loop]
    dtypes = values.dtype, table.dtype, labels.dtype
    subject = _Subject(ufunc.__name__, *dtypes, len(loops), not steps[0])
    return compiled(_assembly, subject), given


def _assembly(subject: _Subject, processor: Processor) -> str:
    code = Frame()
    code.argument()
    *origins, labels, fault = code.arguments(4, "ptr")
    *row_steps, label_step = code.arguments(3)
    rows, groups, in_vectors, length = code.arguments(4)
    steps = code.arguments(2)

    def access(dtype: np.dtype, lanes: int, repeats: bool = False) -> Access:
        step = 0 if repeats else dtype.itemsize
        return Access(code, dtype, lanes, [n * step for n in range(lanes)])

    def combine(row: list[str], column: str, lanes: int) -> None:
        source, target = (code.along(*x, column) for x in zip(row, steps, strict=True))
        (term,) = access(subject.values, lanes, subject.repeats).load(source)
        table = access(subject.table, lanes)
        given = *table.load(target), code.cast(term, subject.table)
        table.store(target, [code.apply(subject.ufunc, *given)], None)

    with code.stack(origins, subject.depth) as at, code.loop(rows) as number:
        (loaded,) = access(subject.labels, 1).load(
            code.along(labels, label_step, number)
        )
        label = code.value(f"extractelement {code.cast(loaded, INDEX)}, i32 0")
        beyond = "icmp sge" if subject.labels.kind == "i" else "icmp uge"
        with code.when(code.integer(beyond, label, groups)):
            code.store("i64", 1, fault)
            code.store("i64", label, code.at(fault, INDEX.itemsize))
        with code.when(code.integer("icmp ult", label, groups)):
            row = list(map(code.along, at, row_steps, (number, label)))
            with code.loop(in_vectors, _LANES) as column:
                combine(row, column, _LANES)
            with code.loop(code.integer("sub", length, in_vectors)) as rest:
                combine(row, code.integer("add", in_vectors, rest), 1)
    return code.text(processor)
