"""The product of two sparse matrices, such as a Gram matrix. Its result is dense."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from contractile.ir.entries import Entries, fill
from contractile.kernels.base import Estimate, Kernel, SliceOp
from contractile.kernels.calls import Call
from contractile.kernels.numpy import rates
from contractile.kernels.numpy.sparse.matrix_products import scipy_sparse
from contractile.kernels.numpy.sparse.slices import Expected, result_points
from contractile.kernels.processor import (
    COPY_BYTE,
    TRANSPOSE_ELEMENT,
    Processor,
    multiply_add,
    reach,
)
from contractile.recipe import WIDER, Instruction, drifts

if TYPE_CHECKING:
    from contractile.partition.lowering.stage_ir import Op

# The seconds to rearrange an entry, to multiply two, and to store one of the result.
_ENTRY_SECONDS, _PAIR_SECONDS, _RESULT_SECONDS = 1e-8, 2.5e-9, 1.5e-8
_ENTRY_BYTES = 40
# One of SciPy's products has at most so many entries, or else one row.
_MOST_RESULTS = 2**18


class SparseTimesSparse(Kernel):
    """Multiplies each piece of one matrix by each piece of the other, through SciPy."""

    reads_sparse = True

    def accepts(self, op: Op) -> bool:
        return op.reducer is None and len(op.terms) == 2

    def estimates(self, work: SliceOp, processor: Processor) -> Iterator[Estimate]:
        if len(work.sparse) == 2:
            left, right = Expected.of(work, 0), Expected.of(work, 1)
            pairs = left.entries * right.entries / work.sides[-1]
            turns = (
                max(1, left.entries / left.piece),
                max(1, right.entries / right.piece),
            )
            turned = left.entries + right.entries * turns[0]
            seconds = prod(turns) * (5 * rates.SPARSE_CALL + sum(work.sides) * 2e-9)
            seconds += turned * _ENTRY_SECONDS + pairs * _PAIR_SECONDS
            seconds += min(pairs, result_points(work) * max(turns)) * _RESULT_SECONDS
            yield Estimate(seconds, self, _scratch_bytes(work))

    def run(self, call: Call) -> None:
        call.write(lambda out: self.multiply(call, out))

    def multiply(self, call: Call, out: np.ndarray) -> None:
        """Overwrite ``out`` with the product of the call's slices."""
        out[...] = 0
        dtype, (first, second) = out.dtype, call.arrays
        # SciPy keeps a running sum for each entry of the result.
        dtype = WIDER[dtype] if drifts(call.sides[-1], dtype) else dtype
        places, others = first.places(call, 0), second.places(call, 1)
        if out.ndim == 1:  # A later step takes the diagonal.
            return _add_diagonal(call, out, dtype)
        out = out.T if 1 in places else out
        step = max(1, _MOST_RESULTS // out.shape[1])
        for piece in first:
            left = _matrix(piece, first.shape, places[1] < places[0], dtype)
            for other in second:
                right = _matrix(other, second.shape, others[0] < others[1], dtype)
                for at in range(0, len(out), step):
                    part = (left[at : at + step] @ right).tocoo()
                    out[at : at + step][part.coords] += part.data

    def describe(self, step: Instruction) -> str:
        return "product of sparse matrices (SciPy)"


class FilledSlices(SparseTimesSparse):
    """Makes both slices dense for BLAS, which is faster unless they are very sparse.

    Slices that hold a NaN or an infinity, which zeros must not meet, stay sparse.
    """

    def accepts(self, op: Op) -> bool:
        return super().accepts(op) and op.dtype.char in "fdFD"

    def estimates(self, work: SliceOp, processor: Processor) -> Iterator[Estimate]:
        if len(work.sparse) == 2 and work.rank == 2:
            dtype, result = work.op.dtype, result_points(work)
            entries = Expected.of(work, 0).entries + Expected.of(work, 1).entries
            nbytes = sum(work.sides[:2]) * work.sides[2] * dtype.itemsize
            seconds = 2 * rates.SPARSE_CALL + entries * 4 * rates.SPARSE_ENTRY
            seconds += nbytes * (COPY_BYTE + 2 * reach(nbytes))
            seconds += (
                prod(work.sides) * multiply_add(dtype) + result * TRANSPOSE_ELEMENT
            )
            yield Estimate(seconds, self, nbytes + _scratch_bytes(work))

    def multiply(self, call: Call, out: np.ndarray) -> None:
        factors: dict[int, np.ndarray] = {}
        filled: dict[
            object, np.ndarray
        ] = {}  # Of a matrix times itself, BLAS does half.
        for n, sparse in enumerate(call.arrays):
            if (dense := filled.get(sparse.identity)) is None:
                name, order = ("filled", n), sparse.order
                dense = call.workspace.take(name, sparse.shape, out.dtype, order)
                fill(dense, sparse)
                if not np.isfinite(dense.sum()):
                    return super().multiply(call, out)
                filled[sparse.identity] = dense
            places = sparse.places(call, n)
            factors[min(places)] = dense if places[0] == 2 else dense.T
        np.matmul(factors[0].T, factors[1], out=out)

    def describe(self, step: Instruction) -> str:
        return "product of sparse matrices (BLAS, on dense slices)"


def _scratch_bytes(work: SliceOp) -> int:
    width, result = 2 * work.op.dtype.itemsize, result_points(work)
    pieces = Expected.of(work, 0).piece + Expected.of(work, 1).piece
    results = min(result, max(_MOST_RESULTS, *work.sides[: work.rank]))
    nbytes = pieces * (_ENTRY_BYTES + 3 * width) + results * (32 + 3 * width)
    return nbytes + sum(work.sides) * (24 + width)


def _matrix(piece: Entries, shape: tuple[int, ...], turn: bool, dtype: np.dtype) -> Any:
    """Return a piece as SciPy's array in compressed rows, transposed if asked."""
    entries = piece.values.astype(dtype, copy=False), piece.coordinates(shape)
    matrix = scipy_sparse().coo_array(entries, shape=shape)
    return (matrix.T if turn else matrix).tocsr()


def _add_diagonal(call: Call, out: np.ndarray, dtype: np.dtype) -> None:
    first, second = call.arrays
    turns = [x.places(call, n)[0] != 0 for n, x in enumerate(call.arrays)]
    for piece in first:
        left = _matrix(piece, first.shape, turns[0], dtype)
        for other in second:
            both = left * _matrix(other, second.shape, turns[1], dtype)
            out += both.sum(1, out.dtype)
