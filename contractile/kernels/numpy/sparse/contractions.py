"""Any contraction that has one sparse operand, of any rank."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from contractile.ir.entries import Entries
from contractile.ir.formula import Places
from contractile.kernels.base import Estimate, Kernel, SliceOp
from contractile.kernels.calls import Call
from contractile.kernels.copying import copy
from contractile.kernels.numpy import rates
from contractile.kernels.numpy.pieces import aligned
from contractile.kernels.numpy.sparse.matrix_products import (
    as_factor,
    is_matrix_times_dense,
    scipy_sparse,
)
from contractile.kernels.numpy.sparse.slices import Expected, result_points
from contractile.kernels.processor import TRANSPOSE_ELEMENT, Processor, reach
from contractile.kernels.slice_layouts import volume
from contractile.recipe import WIDER, Axes, Instruction, drifts

if TYPE_CHECKING:
    from contractile.partition.lowering.stage_ir import Op

_ENTRY = -1
"""The axis along which the stored entries lie."""
_COORDINATE_SECONDS = 1.5e-8
# An entry's coordinates, its place in two flattened grids, and SciPy's copies of them.
_ENTRY_BYTES = 72

Coordinates = dict[int, np.ndarray]
"""The entries' positions along each of a step's axes that the sparse operand has."""
Dense = Sequence[tuple[np.ndarray, Axes]]


class SparseContraction(Kernel):
    """Sums over the stored entries only, so an absent one gives 0 even against NaN."""

    reads_sparse = True

    def accepts(self, op: Op) -> bool:
        return op.reducer is None

    def estimates(self, work: SliceOp, processor: Processor) -> Iterator[Estimate]:
        if len(work.sparse) != 1 or is_matrix_times_dense(work):
            return
        sides, width, expected = work.sides, work.op.dtype.itemsize, Expected.of(work)
        term, *dense = work.terms
        row, result = prod(sides) // volume(term, sides), result_points(work)
        copied = result + sum(volume(x, sides) for x in dense)
        if len(dense) != 1 or not set(dense[0]) <= {*term, *range(work.rank)}:
            # Each stored entry gets a row of its own: see ``_factors``.
            copied += expected.piece * row * (len(dense) + 1)
        each = _COORDINATE_SECONDS + row * width * rates.SPARSE_BYTE
        seconds = rates.SPARSE_CALL + expected.entries * each
        copying = copied * (TRANSPOSE_ELEMENT + width * reach(copied * width))
        seconds += copying * max(1, expected.entries / expected.piece)
        # It is doubled for SciPy's row pointers, and blocks that the allocator keeps.
        scratch = 2 * (copied + result) * width
        scratch += expected.piece * (_ENTRY_BYTES + 8 * len(term))
        yield Estimate(seconds, self, scratch)

    def run(self, call: Call) -> None:
        step, (sparse, *arrays) = call.step, call.arrays
        dense = list(zip(arrays, step.terms[1:], strict=True))
        places = sparse.places(call, 0)

        def fill(out: np.ndarray) -> None:
            out[...] = 0
            for piece in sparse:
                coordinates, values = _placed(piece, sparse.shape, places)
                if len(values):
                    values = as_factor(values, out.dtype, step)
                    _add_product(coordinates, values, dense, out, call.sides)

        call.write(fill)

    def describe(self, step: Instruction) -> str:
        return "sparse contraction (SciPy)"


def _placed(
    piece: Entries, shape: tuple[int, ...], places: Places
) -> tuple[Coordinates, np.ndarray]:
    """Return a piece's entries, on the diagonal where two axes have one place."""
    found: Coordinates = {}
    on_diagonal = None
    for place, each in zip(places, piece.coordinates(shape), strict=True):
        if place is not None and found.setdefault(place, each) is not each:
            same = found[place] == each
            on_diagonal = same if on_diagonal is None else on_diagonal & same
    if on_diagonal is None:
        return found, piece.values
    return {x: each[on_diagonal] for x, each in found.items()}, piece.values[
        on_diagonal
    ]


def _add_product(
    coordinates: Coordinates,
    values: np.ndarray,
    dense: Dense,
    out: np.ndarray,
    size: Sequence[int],
) -> None:
    def flat(labels: Axes) -> np.ndarray:
        """Return each entry's place in the flattened grid of some labels."""
        found = np.zeros(len(values), np.intp)
        for label in labels:
            found *= size[label]
            found += coordinates[label]
        return found

    result = tuple(range(out.ndim))
    rows = tuple(label for label in result if label in coordinates)
    free = tuple(label for label in result if label not in coordinates)
    # One dense operand is a matrix for SciPy to multiply. Otherwise each stored
    # entry gets a row of its own.
    if len(dense) == 1 and set(dense[0][1]) <= {*coordinates, *free}:
        shared = tuple(label for label in dense[0][1] if label in coordinates)
        factors, columns = aligned(*dense[0], shared + free), flat(shared)
    else:
        factors = _factors(coordinates, len(values), dense, free, out.dtype)
        columns = np.arange(len(values))
    factors = factors.reshape(-1, prod(size[label] for label in free))
    places, dtype = flat(rows), values.dtype
    # SciPy keeps a running sum for each row.
    if drifts(len(values), dtype) and drifts(int(np.bincount(places).max()), dtype):
        values = values.astype(WIDER[dtype])
    shape = prod(size[label] for label in rows), len(factors)
    matrix = scipy_sparse().csr_array((values, (places, columns)), shape=shape)
    moved = aligned(out, result, rows + free)
    copy(moved, (matrix @ factors).reshape(moved.shape), add=True)


def _factors(
    coordinates: Coordinates, count: int, dense: Dense, free: Axes, dtype: np.dtype
) -> np.ndarray:
    """Contract, for each stored entry, what it meets in the dense operands."""
    labels = [_ENTRY, *dict.fromkeys(label for _, term in dense for label in term)]
    arguments: list[object] = [np.ones(count, dtype), [0]]
    for array, term in dense:
        met = tuple(label for label in term if label in coordinates)
        rest = tuple(label for label in term if label not in coordinates)
        if met:
            index = tuple(coordinates[label] for label in met)
            array, term = aligned(array, term, met + rest)[index], (_ENTRY, *rest)
        arguments += [array, [labels.index(label) for label in term]]
    output = [labels.index(label) for label in (_ENTRY, *free)]
    return np.asarray(np.einsum(*arguments, output))  # type: ignore[call-overload]
