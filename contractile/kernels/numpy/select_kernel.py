"""The kernel that collects the values, or the places, that a mask selects."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from contractile.kernels.base import Estimate, Kernel, SliceOp
from contractile.kernels.calls import Call
from contractile.kernels.numpy import rates, selecting
from contractile.kernels.processor import Processor
from contractile.recipe import Instruction

if TYPE_CHECKING:
    from contractile.partition.lowering.stage_ir import Op


class Select(Kernel):
    adds_in_place = gathers = True

    def accepts(self, op: Op) -> bool:
        return op.kind == "select"

    def workspace_bytes(self, op: Op) -> int:
        return selecting.workspace_bytes(op.points)

    def estimates(self, work: SliceOp, processor: Processor) -> Iterator[Estimate]:
        yield Estimate(10 * rates.PYTHON + prod(work.sides) * rates.LOOP_ELEMENT, self)

    def run(self, call: Call) -> None:
        spans = [call.here[label] for label in call.step.reduced]
        shape = [stop - start for start, stop in spans]
        call.state.gather(spans, *(np.broadcast_to(x, shape) for x in call.lined_up()))

    def describe(self, step: Instruction) -> str:
        return "selection"
