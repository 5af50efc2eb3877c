"""The kernel that updates a triangular factor with generated matrix products."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from contractile.ir.linalg.running_qr import Rows, joined, piece_rows, runs
from contractile.ir.ops.row_factor import FactorUpdate
from contractile.kernels.base import Estimate, Kernel, SliceOp
from contractile.kernels.calls import Call
from contractile.kernels.llvm.gemm_calls import ROOM_BYTES, multiply
from contractile.kernels.numpy.slice_calls import FunctionCall, with_node_axes
from contractile.kernels.processor import Processor
from contractile.kernels.workspace import Workspace
from contractile.recipe import Instruction

if TYPE_CHECKING:
    from contractile.partition.lowering.stage_ir import Op

# Its time as a share of NumPy's, and the most columns for which it gains so.
_SHARE, _MOST_COLUMNS = 0.7, 512


class FactorByTiles(FunctionCall):
    """Runs the factor's own update, whose Gram matrices come from register tiles."""

    def accepts(self, op: Op) -> bool:
        update = op.function
        return (
            isinstance(update, FactorUpdate)
            and update.dtype == np.float64
            and update.how.columns <= _MOST_COLUMNS
        )

    def estimates(self, work: SliceOp, processor: Processor) -> Iterator[Estimate]:
        (usual,) = super().estimates(work, processor)
        assert isinstance(work.op.function, FactorUpdate)
        room = ROOM_BYTES + 8 * prod(_room_shape(work.op.function.how.columns))
        yield Estimate(_SHARE * usual.seconds, self, usual.scratch + room)

    def run(self, call: Call) -> None:
        update = call.step.function
        assert isinstance(update, FactorUpdate)
        update.run(*with_node_axes(call), call.add, partial(_gram, call.workspace))

    def describe(self, step: Instruction) -> str:
        return "triangular factor (compiled)"

    def stand_in(self) -> Kernel:
        return FunctionCall()


def _room_shape(columns: int) -> tuple[int, int]:
    """Return the shape of a buffer for turned rows, each of whole cache lines."""
    return 2 * piece_rows(columns), -(-columns // 8) * 8


def _gram(workspace: Workspace, rows: Rows, turn: np.ndarray | None) -> np.ndarray:
    """Do what ``running_qr.gram_of`` does, without joining the columns to turn them."""
    columns, dtype = sum(x.shape[1] for x in rows), np.dtype(float)
    total, gram = np.zeros((2, columns, columns))
    room = workspace.take("turned rows", _room_shape(columns), dtype)
    for piece in runs(rows, len(room)):
        if turn is None:
            values = np.ascontiguousarray(joined(piece))
        else:
            values, start = room[: len(piece[0]), :columns], 0
            for part in piece:
                factor = turn[start : start + part.shape[1]]
                left = np.ascontiguousarray(part, dtype)
                multiply(left, factor, values, start > 0, workspace)
                start += len(factor)
        multiply(values.T, values, gram, False, workspace, alike=True)
        total += gram
    return total
