"""The product of a sparse matrix and a dense array, along one axis."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from contractile.extras import require
from contractile.ir.entries import Entries
from contractile.kernels.base import Estimate, Kernel, SliceOp
from contractile.kernels.calls import Call
from contractile.kernels.copying import copy
from contractile.kernels.numpy import rates
from contractile.kernels.numpy.pieces import aligned
from contractile.kernels.numpy.sparse.slices import Expected
from contractile.kernels.processor import (
    CACHE_BYTES,
    COPY_BYTE,
    TRANSPOSE_ELEMENT,
    Processor,
    reach,
)
from contractile.recipe import LONGEST_RUNNING_SUM, WIDER, Axes, Instruction, drifts

if TYPE_CHECKING:
    from contractile.partition.lowering.stage_ir import Op

_LINE = 64


class SparseTimesDense(Kernel):
    """Multiplies through SciPy. A subclass may bring its own ``multiply``.

    The dense factor and the result are tables with a row for each position along the
    summed and the kept axis. Where the matrix's lines are kept, each *gathers* rows of
    the factor. Where they are summed, each *scatters* its row over the result.
    """

    reads_sparse = True
    adds_in_place = True

    def accepts(self, op: Op) -> bool:
        return op.reducer is None and len(op.terms) == 2

    def estimates(self, work: SliceOp, processor: Processor) -> Iterator[Estimate]:
        if not is_matrix_times_dense(work):
            return
        kept, summed = sorted(work.terms[0])
        sides, dtype, expected = work.sides, work.op.dtype, Expected.of(work)
        free = tuple(x for x in range(work.rank) if x != kept)
        columns = prod(sides[x] for x in free)
        width = self.width(columns, dtype)
        scatters = expected.axis == summed
        wide = WIDER[dtype] if scatters and drifts(sides[summed], dtype) else dtype
        factor = sides[summed] * width * dtype.itemsize
        table = sides[kept] * width * wide.itemsize
        # Each entry jumps to a row of one of the tables.
        far = table if scatters else factor
        jump = max(_LINE, width * wide.itemsize) * reach(far) * (far > CACHE_BYTES)
        each = self.entry_seconds(width, wide, scatters) + jump
        seconds = rates.SPARSE_CALL + expected.entries * each
        seconds += expected.lines * rates.SPARSE_LINE
        seconds += table * (self.result_passes * (COPY_BYTE + reach(table)))
        if not _ends_with(work, -1, free):
            seconds += sides[kept] * columns * TRANSPOSE_ELEMENT
        copying = factor * (COPY_BYTE + reach(factor))
        if not _ends_with(work, 1, free):
            copying += sides[summed] * columns * TRANSPOSE_ELEMENT
        # SciPy's own results, and its copies of the entries and the factor.
        scratch = table * (3 if dtype in WIDER and not scatters else 2)
        scratch += expected.piece * (4 + dtype.itemsize)
        scratch += 2 * (factor + expected.piece * dtype.itemsize) * (wide != dtype)
        yield Estimate(seconds, self, scratch, None, (0.0, copying), (0, factor))

    result_passes = 5
    """How often a call goes through an array of its result's size."""

    def width(self, columns: int, dtype: np.dtype) -> int:
        """Return the length to which the tables' rows are padded."""
        return columns

    def entry_seconds(self, width: int, dtype: np.dtype, scatters: bool) -> float:
        extra = rates.SPARSE_ROW + width * dtype.itemsize * rates.SPARSE_BYTE
        return rates.SPARSE_ENTRY + (extra if width > 1 else 0)

    def run(self, call: Call) -> None:
        step, (matrix, dense), (out,) = call.step, call.arrays, call.state
        dtype, sides, places = step.value.dtype, call.sides, matrix.places(call, 0)
        kept, summed = sorted(places)
        free = tuple(x for x in range(out.ndim) if x != kept)
        width = self.width(prod(sides[x] for x in free), dtype)
        name = ("sparse factor", call.slot if step.kept_copies[1] else None)
        rows = aligned(dense, step.terms[1], (summed, *free))
        pack = partial(_as_table, rows, width, call, name)
        factor = call.derived(1, pack) if step.kept_copies[1] else pack()
        table = None
        for piece in matrix:
            scatters = places[piece.axis] == summed
            if table is None:
                wide = WIDER[dtype] if scatters and drifts(len(rows), dtype) else dtype
                table = call.workspace.take("sparse result", (sides[kept], width), wide)
                table[...] = 0
            piece = piece._replace(values=as_factor(piece.values, dtype, step))
            self.multiply(piece, factor, table, scatters)
        if table is not None:
            result = aligned(out, tuple(range(out.ndim)), (kept, *free))
            copy(result, _unpadded(table, result.shape), add=call.add)
        elif not call.add:
            out[...] = 0

    def multiply(
        self, piece: Entries, factor: np.ndarray, table: np.ndarray, scatters: bool
    ) -> None:
        """Add a piece's product with ``factor`` to ``table``."""
        lines = _as_slice(piece.lines)
        if scatters:
            table += (
                _as_scipy(piece, len(table), table.dtype, turned=True) @ factor[lines]
            )
        elif summing_dtype(piece) == table.dtype:
            table[lines] += _as_scipy(piece, len(factor), table.dtype) @ factor
        else:  # SciPy keeps a running sum for each row, so long ones are cut.
            cuts = np.arange(0, len(piece.values), LONGEST_RUNNING_SUM)[1:]
            runs = piece._replace(starts=np.sort(np.append(piece.starts, cuts)))
            firsts = np.searchsorted(cuts, piece.starts[:-1], "right")
            firsts += np.arange(len(firsts))
            sums = _as_scipy(runs, len(factor), table.dtype) @ factor
            table[lines] += np.add.reduceat(sums, firsts)

    def describe(self, step: Instruction) -> str:
        return "sparse matrix product (SciPy)"


def is_matrix_times_dense(work: SliceOp) -> bool:
    """Tell whether one axis of the matrix is summed against the dense factor, and the
    other is kept."""
    if len(work.sparse) != 1 or len(work.terms) != 2 or len(work.sparse[0].shape) != 2:
        return False
    matrix, dense = map(set, work.terms)
    summed = set(range(work.rank, len(work.sides)))
    return len(matrix) == 2 and len(summed) == 1 and matrix & dense == summed


def as_factor(values: np.ndarray, dtype: np.dtype, step: Instruction) -> np.ndarray:
    values = values.astype(dtype, copy=False)
    return values.conj() if step.conjugate else values


def summing_dtype(piece: Entries) -> np.dtype:
    """Return a dtype in which a running sum along each line keeps its digits."""
    dtype = piece.values.dtype
    long = drifts(len(piece.values), dtype) and drifts(int(piece.lengths.max()), dtype)
    return WIDER[dtype] if long else dtype


def scipy_sparse() -> Any:
    return require("scipy.sparse", "sparse")


def _as_scipy(
    piece: Entries, length: int, dtype: np.dtype, turned: bool = False
) -> Any:
    """Return a piece as SciPy's array, whose rows are the lines unless it is turned."""
    shape, sparse = (len(piece.starts) - 1, length), scipy_sparse()
    matrix = sparse.csc_array(shape[::-1]) if turned else sparse.csr_array(shape)
    # Given the arrays, the constructor would copy those that are parts of larger ones.
    matrix.data, matrix.indices = piece.values.astype(dtype, copy=False), piece.indices
    matrix.indptr = piece.starts.astype(piece.indices.dtype, copy=False)
    return matrix


def _as_slice(lines: np.ndarray) -> slice | np.ndarray:
    """Return an index for these lines, which is a slice if they follow one another."""
    is_run = (lines[1:] - lines[:-1] == 1).all()
    return slice(int(lines[0]), int(lines[-1]) + 1) if is_run else lines


def _ends_with(work: SliceOp, array: int, free: Axes) -> bool:
    """Tell whether the rows of a table would be copied in an array's own order."""
    runs = work.arrays[array].runs
    return not free or (bool(runs) and runs[-1][-1] == free[-1])


def _as_table(rows: np.ndarray, width: int, call: Call, name: object) -> np.ndarray:
    columns = rows.size // len(rows)
    is_aligned = width == 1 or rows.ctypes.data % _LINE == 0
    if rows.flags.c_contiguous and width == columns and is_aligned:
        return rows.reshape(len(rows), width)
    table = call.workspace.take(name, (len(rows), width), rows.dtype)
    table[:, columns:] = 0
    copy(_unpadded(table, rows.shape), rows)
    return table


def _unpadded(table: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return table[:, : prod(shape[1:])].reshape(shape, copy=False)
