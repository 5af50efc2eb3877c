"""A generated loop that copies a table's values at indices."""

from __future__ import annotations

from collections.abc import Iterator
from math import gcd, prod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from contractile.ir.formula import Places
from contractile.ir.ops.gather import Lookup
from contractile.kernels.base import Estimate, Kernel, SliceOp
from contractile.kernels.calls import Call
from contractile.kernels.llvm.access import Access
from contractile.kernels.llvm.frames import Frame
from contractile.kernels.llvm.loading import compiled
from contractile.kernels.llvm.vectors import INDEX
from contractile.kernels.numpy.slice_calls import FunctionCall, with_node_axes
from contractile.kernels.processor import Processor, reach
from contractile.recipe import Instruction, slice_shapes

if TYPE_CHECKING:
    from contractile.partition.lowering.stage_ir import Op

_INDEX_SECONDS, _BYTE_SECONDS = 1e-9, 5e-11
_WIDEST_MOVE = 64


class GatherLoop(Kernel):
    """Looks up a slice in one call that can be replayed."""

    replayable = True

    def accepts(self, op: Op) -> bool:
        return isinstance(op.function, Lookup)

    def estimates(self, work: SliceOp, processor: Processor) -> Iterator[Estimate]:
        lookup, shapes = work.op.function, slice_shapes(work.node_axes, work.sides)
        assert isinstance(lookup, Lookup)
        table, indices, values = map(prod, shapes)
        each = _INDEX_SECONDS + _WIDEST_MOVE * reach(table * lookup.itemsize) / 50
        seconds = indices * each + values * lookup.itemsize * _BYTE_SECONDS
        # The bytes are those of NumPy's kernel, which may have to stand in.
        yield Estimate(seconds, self, lookup.workspace_bytes(shapes))

    def run(self, call: Call) -> None:
        lookup = call.step.function
        assert isinstance(lookup, Lookup)
        (table, indices), (out,) = with_node_axes(call)
        if call.memo is None:
            fault = call.workspace.take(("fault", call.slot), (2,), INDEX)
            fault[...] = 0
            call.memo = fault, indices.dtype, table.shape[lookup.axis]
        strides = _along(table, lookup.table, out), _along(indices, lookup.indices, out)
        loops = [
            _Loop(*each)
            for each in zip(out.shape, *strides, out.strides, strict=True)
            if each[0] > 1
        ]
        loops.sort(key=lambda x: -abs(x.out))
        inner: list[_Loop] = []  # The fastest loops, as far as one index serves them.
        while loops and not loops[-1].indices:
            inner.insert(0, loops.pop())
        width = out.itemsize
        if inner and inner[-1].table == inner[-1].out == width:
            row = inner.pop().length * width
            width = gcd(row, _WIDEST_MOVE)
            inner.append(_Loop(row // width, width, 0, width))
        origins = [x.ctypes.data for x in (table, indices, out)]
        given = [0, *origins, call.memo[0].ctypes.data]
        given += [table.shape[lookup.axis], table.strides[lookup.axis]]
        given += [number for loop in (*loops, *inner) for number in loop]
        subject = _Subject(indices.dtype, width, len(loops), len(inner))
        call.executor.queue.call(compiled(_assembly, subject), given, origins)

    def check(self, call: Call) -> None:
        if call.memo is not None and call.memo[0][0]:
            (fault, dtype, length), lookup = call.memo, call.step.function
            assert isinstance(lookup, Lookup)
            lookup.check(fault[1:].astype(dtype), length)

    def describe(self, step: Instruction) -> str:
        return "gather (compiled)"

    def stand_in(self) -> Kernel:
        return FunctionCall()


class _Loop(NamedTuple):
    """A loop's length, and its stride in each array."""

    length: int
    table: int
    indices: int
    out: int


class _Subject(NamedTuple):
    indices: np.dtype
    width: int
    """The bytes that one move copies."""
    outer: int
    """The number of loops around the reading of an index."""
    inner: int


def _along(array: np.ndarray, places: Places, out: np.ndarray) -> list[int]:
    """Return an operand's stride along each axis of the result."""
    strides = dict(zip(places, array.strides, strict=True))
    return [strides.get(axis, 0) for axis in range(out.ndim)]


def _assembly(subject: _Subject, processor: Processor) -> str:
    """Write the loop. An index that is out of range takes position 0 instead, and the
    first of them is written to the fault's words, after a 1."""
    code, moved = Frame(), f"<{subject.width} x i8>"
    code.argument()
    *origins, fault = code.arguments(4, "ptr")
    length, stride = code.arguments(2)
    with code.stack(origins, subject.outer) as (table, indices, out):
        (loaded,) = Access(code, subject.indices, 1, [0]).load(indices)
        index = code.value(f"extractelement {code.cast(loaded, INDEX)}, i32 0")
        position = index
        if subject.indices.kind == "i":
            wraps = code.integer("and", code.integer("ashr", index, 63), length)
            position = code.integer("add", index, wraps)
        outside = code.integer("icmp uge", position, length)
        with (
            code.when(outside),
            code.when(code.integer("icmp eq", code.load("i64", fault), 0)),
        ):
            code.store("i64", 1, fault)
            code.store("i64", index, code.at(fault, INDEX.itemsize))
        position = code.value(f"select i1 {outside}, i64 0, i64 {position}")
        row = code.along(table, stride, position)
        with code.stack([row, indices, out], subject.inner) as (source, _, target):
            code.store(moved, code.load(moved, source), target)
    return code.text(processor)
