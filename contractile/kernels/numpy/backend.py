"""The back end that needs only NumPy and SciPy. Python makes each of its calls."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING

from contractile.ir.formula import Formula
from contractile.kernels.base import Backend, Estimate, SliceOp
from contractile.kernels.numpy import dots, formula_kernel, rates
from contractile.kernels.numpy.crosses import Cross
from contractile.kernels.numpy.fold_kernels import fold_kernel
from contractile.kernels.numpy.formula_kernel import Ufuncs
from contractile.kernels.numpy.interpreter import Interpreter
from contractile.kernels.numpy.product_kernels import (
    Blas,
    ExactBlas,
    PlainLoop,
    TinyIntegers,
)
from contractile.kernels.numpy.select_kernel import Select
from contractile.kernels.numpy.slice_calls import FunctionCall
from contractile.kernels.numpy.sliding import SlidingFold
from contractile.kernels.numpy.sparse.contractions import SparseContraction
from contractile.kernels.numpy.sparse.folds import SparseFold
from contractile.kernels.numpy.sparse.matrix_products import SparseTimesDense
from contractile.kernels.numpy.sparse.pair_products import (
    FilledSlices,
    SparseTimesSparse,
)
from contractile.kernels.processor import multiply_add
from contractile.kernels.slice_layouts import lying, volume
from contractile.kernels.workspace import Workspace
from contractile.recipe import PIECE_POINTS

if TYPE_CHECKING:
    from contractile.partition.lowering.stage_ir import Op, StageIR


class NumPyBackend(Backend):
    name = "NumPy"
    kernels = (
        PlainLoop(),
        Blas(),
        ExactBlas(),
        TinyIntegers(),
        Cross(),
        SparseTimesDense(),
        SparseTimesSparse(),
        FilledSlices(),
        SparseContraction(),
        SparseFold(),
        Ufuncs(),
        SlidingFold(),
        Select(),
        FunctionCall(),
    )
    piece_points = PIECE_POINTS

    def stage_seconds(self, stage_ir: StageIR, threads: int) -> float:
        """Estimate a stage's time before it is tiled, with each op as one slice.

        It is the least time that whole arrays would take, so that a job is not
        compiled in vain. Only the arithmetic of products gains from every thread.
        """
        seconds = 0.0
        for op in stage_ir.ops:
            work = _as_one_slice(stage_ir, op)
            estimate = self.estimate(work)
            rest = estimate.seconds + sum(estimate.copies)
            if op.kind == "product":
                arithmetic = min(rest, op.points * multiply_add(op.dtype))
                rest -= arithmetic
                halves = 2 if stage_ir.mirror else 1
                seconds += arithmetic * rates.BEST_BLAS / threads / halves
            has_short_calls = op.formula is not None or op.kind == "sparse"
            best = rates.BEST_UFUNCS if has_short_calls else rates.BEST_LOOPS
            seconds += rest * best + _memory_seconds(stage_ir, work, estimate)
        return seconds

    def element_seconds(self, formula: Formula) -> float:
        return formula_kernel.element_seconds(formula, None)

    def formula_bytes(self, formula: Formula, elements: int) -> int:
        return formula_kernel.workspace_bytes(formula, None, elements)

    def executor(self, workspace: Workspace) -> Interpreter:
        return Interpreter(workspace)


def _as_one_slice(stage_ir: StageIR, op: Op) -> SliceOp:
    """Describe the whole of an op, on arrays that are dense and in C order."""
    order, output = list(range(op.rank)), stage_ir.results[0].output
    if op is stage_ir.ops[-1] and set(op.labels[: op.rank]) <= set(output):
        order.sort(key=lambda axis: output.index(op.labels[axis]))
    terms = (*op.terms, order)
    arrays = [lying(tuple(dict.fromkeys(x)), op.sizes, op.sizes) for x in terms]
    sparse = stage_ir.sparse_inputs(op)
    places = tuple(range(len(op.sizes)))
    return SliceOp(
        op, op.sizes, op.rank, arrays, op.terms, places, op.node_axes, sparse
    )


def _memory_seconds(stage_ir: StageIR, work: SliceOp, estimate: Estimate) -> float:
    """Return the time to read an op's operands, and to write its result and copies."""
    op, item = work.op, work.op.dtype.itemsize
    operands = {} if work.sparse else dict(zip(op.slots, op.terms, strict=True))
    read = [
        volume(x, op.sizes) * stage_ir.dtype(n).itemsize for n, x in operands.items()
    ]
    result = prod(op.sizes[: op.rank]) * item
    made = result + sum(estimate.copy_bytes) + estimate.result_bytes
    made += op.least_points * _reduced_bytes(op)
    seconds = sum(read) * rates.READ_ARRAY + made * rates.NEW_ARRAY
    loops = estimate.matrices.loops if estimate.matrices else ()
    if any(x not in term for x in loops for term in op.terms):
        seconds += max(result, *read) * rates.SCATTERED_ARRAY
    return seconds


def _reduced_bytes(op: Op) -> int:
    """Return the bytes that are written for each value before it is reduced."""
    if op.formula is None or op.reducer is None or op.kind == "sparse":
        return 0
    # A cast is done on the way, and einsum stores nothing for a plain product.
    widths = [x.dtype.itemsize for x in op.formula.operations if not x.call.is_cast]
    stored = 0 if dots.is_product(op.formula) else min(widths, default=0)
    return stored + fold_kernel(op.reducer, op.formula.dtype).cached_bytes()
