"""The kernels that combine rows into the rows of tables that labels name."""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from contractile.ir.grouping import require_below
from contractile.ir.ops.scatter import GroupUpdate
from contractile.ir.reducers import Mean, Variance
from contractile.kernels.base import Estimate, Kernel, SliceOp
from contractile.kernels.calls import Call
from contractile.kernels.llvm.scatter_loops import Update, scatter_call
from contractile.kernels.llvm.vectors import INDEX, LINE
from contractile.kernels.numpy.slice_calls import (
    FunctionCall,
    function_for,
    with_node_axes,
)
from contractile.kernels.processor import Processor, reach
from contractile.recipe import Instruction, slice_shapes

if TYPE_CHECKING:
    from contractile.partition.lowering.stage_ir import Op

_UPDATE_SECONDS, _ROW_SECONDS, _ELEMENT_SECONDS = 8e-5, 2e-9, 2e-10
_SHORT_SUM = 2**10
"""Groups of so few rows, on average, lose no digits worth keeping in a running sum."""


class ScatterLoop(Kernel):
    """Combines a slice straight into the state, in one call that can be replayed."""

    replayable = True
    adds_in_place = True

    def accepts(self, op: Op) -> bool:
        return _compiles(op) and _is_one_call(op)

    def estimates(self, work: SliceOp, processor: Processor) -> Iterator[Estimate]:
        update, shapes = work.op.function, slice_shapes(work.node_axes, work.sides)
        assert isinstance(update, GroupUpdate)
        (values, rows, state), groups = map(prod, shapes), shapes[-1][update.axis]
        # The share of the rows that belong to this slice's groups.
        share, parts = groups / update.size, work.op.parts
        each = _ELEMENT_SECONDS * len(parts) * values / rows
        each += len(parts) * LINE * reach(state * sum(x.itemsize for x, _ in parts))
        seconds = rows * (_ROW_SECONDS + share * each)
        # The bytes are those of NumPy's kernel, which may have to stand in.
        nbytes = update.workspace_bytes(shapes)
        yield Estimate(seconds, self, nbytes, result_share=min(1, rows / update.size))

    def run(self, call: Call) -> None:
        update = _update_of(call)
        (values, labels), state = with_node_axes(call)
        if call.memo is None:
            fault = call.workspace.take(("fault", call.slot), (2,), INDEX)
            fault[...] = 0
            call.memo = fault, labels.dtype
        if not call.add:
            # These buffers are constants, so it does not matter when they are written.
            identity = [
                call.workspace.take(("empty", call.slot, n), (1,) * x.ndim, x.dtype)
                for n, x in enumerate(state)
            ]
            update.how.reset(identity)
            for part, value in zip(state, identity, strict=True):
                call.executor.copy(part, value)
        how, axes = update.how, range(update.axis, update.axis + labels.ndim)
        ufunc = how.ufunc(state[0].dtype)
        function, given = scatter_call(
            Update(ufunc.__name__) if ufunc else Update(how.name, how.skip_nan),
            [np.moveaxis(part, update.axis, 0) for part in state],
            labels,
            np.moveaxis(values, axes, range(labels.ndim)),
            call.memo[0],
            update.first_group,
            update.size,
        )
        call.executor.queue.call(function, given, given[1 : 4 + len(state)], True)

    def check(self, call: Call) -> None:
        if call.memo is not None and call.memo[0][0]:
            fault, dtype = call.memo
            require_below(fault[1:].astype(dtype), _update_of(call).size)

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
    if not isinstance(update, GroupUpdate) or update.sorts:
        return False
    return all(x.char in "?bBhHiIlLqQfd" for x in (update.values_dtype, op.parts[0][0]))


def _is_one_call(op: Op) -> bool:
    """Whether a running update in double precision is as accurate as NumPy's reduction.

    It is not for a variance whose result has as many digits, nor for long sums of one
    column of doubles, which NumPy adds pairwise.
    """
    update = op.function
    assert isinstance(update, GroupUpdate)
    if isinstance(update.how, Variance):
        return update.values_dtype == np.float32
    sums = update.how.adds or isinstance(update.how, Mean)
    is_column = op.rank == (update.size > 1) and update.values_dtype == np.float64
    return not (sums and is_column and op.points > _SHORT_SUM * update.size)


def _update_of(call: Call) -> GroupUpdate:
    update = function_for(call)
    assert isinstance(update, GroupUpdate)
    return update


def scatter_rows(
    ufunc: np.ufunc, table: np.ndarray, labels: np.ndarray, values: np.ndarray
) -> None:
    """Do what ``ir.grouping.scatter_rows`` does, without the GIL."""
    if len(labels):
        update, fault = Update(ufunc.__name__), np.zeros(2, INDEX)
        function, given = scatter_call(
            update, [table], labels, values, fault, 0, len(table)
        )
        function(array("q", given))
