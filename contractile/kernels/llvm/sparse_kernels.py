"""The kernels for sparse matrices, with generated loops as their inner parts."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from contractile.ir.entries import Entries
from contractile.kernels.base import Kernel
from contractile.kernels.llvm import sparse_loops
from contractile.kernels.numpy.sparse.fold_tables import Offsets, line_offsets
from contractile.kernels.numpy.sparse.folds import SparseFold, fold_name
from contractile.kernels.numpy.sparse.matrix_products import (
    SparseTimesDense,
    summing_dtype,
)
from contractile.recipe import Instruction

if TYPE_CHECKING:
    from contractile.partition.lowering.stage_ir import Op

_LINE = 64
# One call does at most so many bytes of each row, whose sums must stay in registers.
_MOST_ROW_BYTES = 256
# The seconds for an entry, and for each cache line of the row that it reads or updates.
_ENTRY_SECONDS, _GATHERED_LINE, _SCATTERED_LINE = 2.5e-10, 7e-10, 1e-9
_FOLDED_ENTRY, _FOLDED_IN_LINE = 7e-10, 2e-10
_NUMBERS = "bBhHiIlLfd"


class SparseTimesDenseLoop(SparseTimesDense):
    result_passes = 3

    def accepts(self, op: Op) -> bool:
        return super().accepts(op) and op.dtype.char in "fd"

    def width(self, columns: int, dtype: np.dtype) -> int:
        """Pad rows to whole cache lines, or to a power of two if they are shorter."""
        grain = min(_LINE // dtype.itemsize, 1 << (columns - 1).bit_length())
        return -(-columns // grain) * grain

    def entry_seconds(self, width: int, dtype: np.dtype, scatters: bool) -> float:
        nbytes = width * dtype.itemsize
        line = _SCATTERED_LINE if scatters else _GATHERED_LINE
        return (
            -(-nbytes // _MOST_ROW_BYTES) * _ENTRY_SECONDS + -(-nbytes // _LINE) * line
        )

    def multiply(
        self, piece: Entries, factor: np.ndarray, table: np.ndarray, scatters: bool
    ) -> None:
        sums = table.dtype if scatters else summing_dtype(piece)
        dtypes = piece.indices.dtype, factor.dtype, sums, table.dtype
        most = _MOST_ROW_BYTES // sums.itemsize
        for at in range(0, table.shape[1], most):
            width = min(most, table.shape[1] - at)
            subject = sparse_loops.Product(*dtypes, width, scatters)
            sparse_loops.multiply(subject, piece, factor[:, at:], table[:, at:])

    def describe(self, step: Instruction) -> str:
        return "sparse matrix product (compiled)"

    def stand_in(self) -> Kernel:
        return SparseTimesDense()


class SparseFoldLoop(SparseFold):
    def entry_seconds(self, by_line: bool) -> float:
        return _FOLDED_IN_LINE if by_line else _FOLDED_ENTRY

    def combine(
        self, offsets: Offsets, ufunc: np.ufunc, table: np.ndarray, piece: Entries
    ) -> None:
        if piece.values.dtype == bool:
            piece = piece._replace(values=piece.values.view(np.uint8))
            table = table.view(np.uint8) if table.dtype == bool else table
        if piece.values.dtype.char not in _NUMBERS or table.dtype.char not in _NUMBERS:
            return super().combine(offsets, ufunc, table, piece)
        across = offsets[1 - piece.axis]
        places = (
            "listed" if not isinstance(across, int) else "strided" if across else "one"
        )
        dtypes = piece.indices.dtype, piece.values.dtype, table.dtype
        subject = sparse_loops.Fold(*dtypes, ufunc.__name__, places)
        sparse_loops.fold(subject, piece, line_offsets(offsets, piece), across, table)

    def describe(self, step: Instruction) -> str:
        return f"{fold_name(step)} (compiled)"

    def stand_in(self) -> Kernel:
        return SparseFold()
