"""Cross products in one loop."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from contractile.kernels.base import Estimate, Kernel, SliceOp
from contractile.kernels.calls import Call
from contractile.kernels.command_buffers import Queue
from contractile.kernels.llvm import rates
from contractile.kernels.llvm.access import Access
from contractile.kernels.llvm.frames import Frame, stacked
from contractile.kernels.llvm.loading import compiled
from contractile.kernels.llvm.vectors import Vector
from contractile.kernels.numpy.crosses import Cross, components_last, longest_run
from contractile.kernels.numpy.pieces import layouts, plan_walk
from contractile.kernels.processor import Processor, reach
from contractile.recipe import Instruction

if TYPE_CHECKING:
    from contractile.partition.lowering.stage_ir import Op


class CrossLoop(Kernel):
    replayable = True

    def accepts(self, op: Op) -> bool:
        return op.kind == "cross" and op.dtype.char in "fdFD"

    def estimates(self, work: SliceOp, processor: Processor) -> Iterator[Estimate]:
        points = prod(work.sides)
        nbytes = points * work.op.dtype.itemsize
        seconds = points * (rates.CROSS_RUN / longest_run(work) + rates.CROSS_ELEMENT)
        # The bytes are those of NumPy's kernel, which may have to stand in.
        yield Estimate(seconds + nbytes * reach(nbytes) / 50, self, nbytes)

    def run(self, call: Call) -> None:
        def fill(result: np.ndarray) -> None:
            a, b, out = components_last(call, result)
            cross(a, b, out, call.executor.queue)

        call.write(fill)

    def describe(self, step: Instruction) -> str:
        return "cross (compiled)"

    def stand_in(self) -> Kernel:
        return Cross()


def cross(a: np.ndarray, b: np.ndarray, out: np.ndarray, queue: Queue) -> None:
    """Take cross products along the last axis of arrays of one dtype that broadcast."""
    arrays = a, b, out
    walk = plan_walk(layouts(*(x[..., 0] for x in arrays)), ())
    origins = [x.ctypes.data for x in arrays]
    given = [0, *origins, *(x.strides[-1] for x in arrays)]
    function = compiled(_assembly, (out.dtype, len(walk.shape)))
    queue.call(function, given + stacked(walk.shape, *walk.strides), origins)


def _assembly(subject: tuple[np.dtype, int], processor: Processor) -> str:
    (dtype, depth), code = subject, Frame()
    code.argument()
    origins, steps = code.arguments(3, "ptr"), code.arguments(3)
    one, apply = Access(code, dtype, 1, [0]), code.apply

    def times(x: list[Vector], y: list[Vector]) -> list[Vector]:
        if len(x) == 1:
            return [apply("multiply", *x, *y)]
        real, imaginary = (
            [apply("multiply", p, q) for p, q in zip(x, z, strict=True)]
            for z in (y, y[::-1])
        )
        return [apply("subtract", *real), apply("add", *imaginary)]

    with code.stack(origins, depth) as at:
        *places, out = (
            [code.along(address, step, n) for n in range(3)]
            for address, step in zip(at, steps, strict=True)
        )
        a, b = (list(map(one.load, each)) for each in places)
        for i, j, k in ((0, 1, 2), (1, 2, 0), (2, 0, 1)):
            pairs = zip(times(a[j], b[k]), times(a[k], b[j]), strict=True)
            one.store(out[i], [apply("subtract", *pair) for pair in pairs], None)
    return code.text(processor)
