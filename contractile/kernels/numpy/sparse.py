"""A contraction with one sparse operand, which is never made dense."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from contractile.kernels.base import Estimate, Kernel, SliceOp
from contractile.kernels.calls import Call
from contractile.kernels.copying import copy
from contractile.kernels.numpy import rates
from contractile.kernels.numpy.pieces import aligned
from contractile.kernels.processor import TRANSPOSE_ELEMENT, Processor, reach
from contractile.kernels.slice_layouts import volume
from contractile.recipe import WIDER, Axes, Instruction, drifts

if TYPE_CHECKING:
    from contractile.partition.lowering.stage_ir import Op

_ENTRY = -1
"""The axis along which the stored entries lie."""


@dataclass
class Entries:
    """The stored entries of a slice of a sparse array."""

    coords: dict[int, np.ndarray]
    values: np.ndarray
    matrix: Any = field(default=None, init=False)
    """The entries in the form that the step multiplies, kept while the slice is."""

    def along(self, term: Axes, dtype: np.dtype, conjugate: bool) -> Entries:
        """Return the entries as a factor of a step, whose axes ``term`` gives."""
        values = self.values.astype(dtype, copy=False)
        coords = {term[axis]: places for axis, places in self.coords.items()}
        return Entries(coords, values.conj() if conjugate else values)

    def position(self, labels: Axes, size: Sequence[int]) -> np.ndarray:
        """Return each entry's place in the flattened grid of ``labels``."""
        flat = np.zeros(len(self.values), np.intp)
        for label in labels:
            flat *= size[label]
            flat += self.coords[label]
        return flat


class SparseProduct(Kernel):
    def accepts(self, op: Op) -> bool:
        return op.kind == "sparse"

    def estimates(self, work: SliceOp, processor: Processor) -> Iterator[Estimate]:
        op, sides, sparse = work.op, work.sides, work.sparse
        assert sparse is not None
        term, *dense = work.terms
        points, cells, width = prod(sides), volume(term, sides), op.dtype.itemsize
        density = sparse.layout.entries / prod(op.sizes[x] for x in set(op.terms[0]))
        result = prod(sides[: work.rank])
        copied = result + sum(volume(x, sides) for x in dense)
        if len(dense) != 1 or not set(dense[0]) <= {*term, *range(work.rank)}:
            # Each stored entry gets a row of its own: see ``_factors``.
            spans = [sides[work.places[axis]] for axis in op.terms[0]]
            copied += sparse.most_entries(spans) * points // cells * (len(dense) + 1)
        products = cells * rates.SPARSE_ENTRY + points * rates.SPARSE_PRODUCT
        seconds = rates.SPARSE_CALL + density * products
        seconds += copied * (TRANSPOSE_ELEMENT + width * reach(copied * width))
        # It is doubled for SciPy's row pointers, and blocks that the allocator keeps.
        yield Estimate(seconds, self, 2 * (copied + result) * width)

    def run(self, call: Call) -> None:
        step, (stored, *dense) = call.step, call.arrays

        def fill(out: np.ndarray) -> None:
            entries = call.derived(
                0, lambda: stored.along(step.terms[0], out.dtype, step.conjugate)
            )
            result = tuple(range(out.ndim))
            contract([entries, *dense], step.terms, out, result, call.sides)

        call.write(fill)

    def describe(self, step: Instruction) -> str:
        return "sparse (SciPy)"


def contract(
    operands: Sequence[Any],
    terms: Sequence[Axes],
    out: np.ndarray,
    result: Axes,
    size: Sequence[int],
) -> None:
    """Sum over the stored entries only, so an absent one gives 0 even against NaN."""
    from scipy.sparse import csr_array

    (entries,) = (x for x in operands if isinstance(x, Entries))
    dense = [(x, t) for x, t in zip(operands, terms, strict=True) if x is not entries]
    rows = tuple(label for label in result if label in entries.coords)
    free = tuple(label for label in result if label not in entries.coords)
    # One dense operand is a matrix for SciPy to multiply. Otherwise each stored
    # entry gets a row of its own.
    plain = len(dense) == 1 and set(dense[0][1]) <= {*entries.coords, *free}
    if plain:
        shared = tuple(label for label in dense[0][1] if label in entries.coords)
        factors = aligned(*dense[0], shared + free)
    else:
        factors = _factors(entries, dense, free, out.dtype)
    factors = factors.reshape(-1, prod(size[label] for label in free))
    if entries.matrix is None:
        columns = entries.position(shared, size) if plain else np.arange(len(factors))
        values, places = entries.values, entries.position(rows, size)
        # SciPy keeps a running sum for each row.
        if drifts(len(values), values.dtype) and drifts(_longest(places), values.dtype):
            values = values.astype(WIDER[values.dtype])
        entries.matrix = csr_array(
            (values, (places, columns)),
            shape=(prod(size[label] for label in rows), len(factors)),
        )
    moved = aligned(out, result, rows + free)
    copy(moved, (entries.matrix @ factors).reshape(moved.shape))


def _longest(places: np.ndarray) -> int:
    return int(np.bincount(places).max())


def _factors(
    entries: Entries,
    dense: Sequence[tuple[np.ndarray, Axes]],
    free: Axes,
    dtype: np.dtype,
) -> np.ndarray:
    """Contract, for each stored entry, what it meets in the dense operands."""
    labels = [_ENTRY, *dict.fromkeys(label for _, term in dense for label in term)]
    arguments: list[object] = [np.ones(len(entries.values), dtype), [0]]
    for array, term in dense:
        met = tuple(label for label in term if label in entries.coords)
        rest = tuple(label for label in term if label not in entries.coords)
        if met:
            index = tuple(entries.coords[label] for label in met)
            array, term = aligned(array, term, met + rest)[index], (_ENTRY, *rest)
        arguments += [array, [labels.index(label) for label in term]]
    output = [labels.index(label) for label in (_ENTRY, *free)]
    return np.asarray(np.einsum(*arguments, output))  # type: ignore[call-overload]
