"""What the back end says of each step of a stage, kept for the tiling search."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from contractile.contraction import Shape
from contractile.ir.slice_functions import Parts
from contractile.kernels import Estimate, SliceOp
from contractile.kernels.slice_layouts import Lying
from contractile.partition.lowering.loop_nest import LoopOp
from contractile.partition.lowering.stage_ir import StageIR
from contractile.partition.request import Machine
from contractile.recipe import WIDER

# A single-precision sum over more slices than this is kept in double precision.
_MOST_NARROW_ITERATIONS = 32


class StepModel:
    def __init__(self, stage_ir: StageIR, machine: Machine) -> None:
        self._stage_ir = stage_ir
        self._estimates: dict[object, Estimate] = {}
        # Ops that differ only in what they read share their estimates.
        kinds: dict[object, int] = {}
        self._kinds = [
            kinds.setdefault(
                (x._replace(slots=()), stage_ir.sparse_inputs(x)), len(kinds)
            )
            for x in stage_ir.ops
        ]
        threads, seconds = (
            machine.threads * machine.team,
            machine.options.compile_seconds,
        )
        self.backend = machine.backend.for_stage(stage_ir, threads, seconds)
        offers = [(x, op) for op in stage_ir.ops for x in self.backend.kernels_for(op)]
        self.replayable = all(kernel.always_replays(op) for kernel, op in offers)
        """Whether native calls can do all, so that Python runs few iterations."""
        self.workspace_bytes = max(kernel.workspace_bytes(op) for kernel, op in offers)
        """What the kernels hold that does not grow with the slice."""

    def estimate(
        self, item: LoopOp, operands: Sequence[Lying], result: Lying, sides: Shape
    ) -> Estimate:
        """Return the fastest way to run a step on a slice that lies so in memory."""
        stage_ir, alike = self._stage_ir, len(set(item.operands)) == 1
        kind = self._kinds[item.slot - len(stage_ir.inputs)]
        key = (kind, item.terms, *operands, result, sides, alike)
        if key not in self._estimates:
            op = stage_ir.op(item.slot)
            arrays = [
                Lying(tuple(tuple(term[x] for x in run) for run in x.runs), x.unit)
                for x, term in zip(operands, item.terms, strict=True)
            ]
            work = SliceOp(
                op,
                sides,
                item.rank,
                [*arrays, result],
                item.terms,
                item.places,
                item.node_axes(op),
                stage_ir.sparse_inputs(op),
                alike,
                bool(stage_ir.mirror),
            )
            self._estimates[key] = self.backend.estimate(work)
        return self._estimates[key]

    def parts(self, item: LoopOp, iterations: float) -> Parts:
        """Return the arrays of a step's own state.

        There are none for an accumulator, or if the state is simply the step's value.
        """
        op = self._stage_ir.op(item.slot)
        parts = op.parts
        if op.sums and iterations > _MOST_NARROW_ITERATIONS:
            parts = ((WIDER.get(parts[0][0], parts[0][0]), ()),)
        same = parts == ((op.dtype, ()),) and not (op.reducer and op.reducer.extra)
        return () if same or item.accumulator is not None else parts

    def state_bytes(self, item: LoopOp, sides: Shape, iterations: float) -> int:
        """Return what a step holds beside its value, or beside the task's state."""
        op = self._stage_ir.op(item.slot)
        if op.reducer is None and not item.loops:
            return 0
        row = sum(x.itemsize * prod(extra) for x, extra in self.parts(item, iterations))
        row += max(x.row_bytes(op) for x in self.backend.kernels_for(op))
        return row * prod(sides[: item.rank - len(op.extra)])
