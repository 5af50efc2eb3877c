"""NumPy's kernel for cross products, which goes over a slice six times."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from contractile.kernels.base import Estimate, Kernel, SliceOp
from contractile.kernels.calls import Call
from contractile.kernels.numpy import rates
from contractile.kernels.numpy.pieces import aligned
from contractile.kernels.processor import Processor, reach
from contractile.kernels.slice_layouts import volume
from contractile.recipe import Instruction

if TYPE_CHECKING:
    from contractile.partition.lowering.stage_ir import Op


class Cross(Kernel):
    def accepts(self, op: Op) -> bool:
        return op.kind == "cross"

    def estimates(self, work: SliceOp, processor: Processor) -> Iterator[Estimate]:
        points = prod(work.sides)
        nbytes = points * work.op.dtype.itemsize
        each = rates.SHORT_RUN / longest_run(work) + rates.LOOP_ELEMENT / 2
        seconds = 6 * points * each + 5 * (rates.PYTHON + nbytes * reach(4 * nbytes))
        # ``plus`` and ``minus`` each take a third of the result's bytes.
        yield Estimate(seconds + nbytes * reach(nbytes) / 50, self, nbytes)

    def run(self, call: Call) -> None:
        def fill(result: np.ndarray) -> None:
            a, b, out = components_last(call, result)
            plus = call.workspace.like("cross plus", out[..., 0], out.dtype)
            minus = call.workspace.like("cross minus", plus, out.dtype)
            for i, j, k in ((0, 1, 2), (1, 2, 0), (2, 0, 1)):
                np.multiply(a[..., j], b[..., k], out=plus)
                np.multiply(a[..., k], b[..., j], out=minus)
                np.subtract(plus, minus, out=out[..., i])

        call.write(fill)

    def describe(self, step: Instruction) -> str:
        return "cross (NumPy)"


def longest_run(work: SliceOp) -> int:
    """Return the length of the innermost run of the largest array."""
    largest = max(work.arrays, key=lambda x: volume(x.term, work.sides))
    return volume(largest.runs[-1], work.sides) if largest.runs else 1


def components_last(call: Call, out: np.ndarray) -> list[np.ndarray]:
    """View both operands and the result so that they broadcast, components last."""
    component, result = call.step.component, tuple(range(out.ndim))
    assert component is not None
    labels = (*(label for label in result if label != component), component)
    pairs = zip((*call.arrays, out), (*call.step.terms, result), strict=True)
    return [aligned(array, term, labels) for array, term in pairs]
