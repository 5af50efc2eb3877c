"""The kernel that calls a node's own slice function."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from contractile.ir.formula import Places
from contractile.ir.slice_functions import SliceFunction
from contractile.kernels.base import Estimate, Kernel, SliceOp
from contractile.kernels.calls import Call
from contractile.kernels.processor import Processor
from contractile.recipe import Axes, Instruction, slice_shapes

if TYPE_CHECKING:
    from contractile.partition.lowering.stage_ir import Op

_CALL_SECONDS = 4e-5


class FunctionCall(Kernel):
    adds_in_place = True

    def accepts(self, op: Op) -> bool:
        return op.function is not None

    def estimates(self, work: SliceOp, processor: Processor) -> Iterator[Estimate]:
        function, shapes = work.op.function, slice_shapes(work.node_axes, work.sides)
        assert function is not None
        seconds = _CALL_SECONDS + function.seconds(shapes)
        yield Estimate(seconds, self, function.workspace_bytes(shapes))

    def run(self, call: Call) -> None:
        function_for(call).run(*with_node_axes(call), call.add)

    def describe(self, step: Instruction) -> str:
        assert step.function is not None
        return f"{step.function.name} (NumPy)"


def function_for(call: Call) -> SliceFunction:
    """Return the step's function, for the place where the call's slice begins."""
    step = call.step
    assert step.function is not None
    at = [call.here[label][0] for label in step.value.labels + step.reduced]
    starts = [tuple(0 if x is None else at[x] for x in axes) for axes in step.node_axes]
    return step.function.starting_at(starts)


def with_node_axes(call: Call) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return views of the operands and of the state that have their nodes' own axes."""
    step = call.step
    shapes = slice_shapes(step.node_axes, call.sides)
    # Broadcasting restores the axes along which values repeat, and forbids writing.
    operands = [
        np.broadcast_to(_with_axes(array, term, axes), shape)
        for array, term, axes, shape in zip(
            call.arrays, step.terms, step.node_axes, shapes, strict=False
        )
    ]
    result = tuple(range(len(step.value.labels)))
    return operands, [_with_axes(x, result, step.node_axes[-1]) for x in call.state]


def _with_axes(array: np.ndarray, term: Axes, axes: Places) -> np.ndarray:
    """View an array that lies along ``term`` as one that lies along ``axes``."""
    order = tuple(term.index(x) for x in axes if x in term)
    index = (*(slice(None) if x in term else None for x in axes), ...)
    return array.transpose(order)[index]
