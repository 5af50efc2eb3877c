"""NumPy's kernels for a product of two dense arrays."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from contractile.kernels.base import Estimate, Kernel, SliceOp
from contractile.kernels.calls import Call
from contractile.kernels.matrix_kernel import MatrixKernel, Product
from contractile.kernels.matrix_layouts import stackings
from contractile.kernels.numpy import dots, matmul, rates
from contractile.kernels.numpy.exact_integers import multiply_exactly
from contractile.kernels.numpy.pieces import aligned
from contractile.kernels.processor import Processor, multiply_add, reach
from contractile.kernels.slice_layouts import inner_loop, volume
from contractile.recipe import Instruction, drifts

if TYPE_CHECKING:
    from contractile.partition.lowering.stage_ir import Op

BLAS_BUFFERS = 34 * 2**20
"""The most bytes that BLAS itself holds for one thread."""
_BLOCK_SUMS_BYTES = 2**19
_TINY_SIDE = 8
# einsum's buffers for casting and gathering hold this many elements of each array.
_EINSUM_BUFFER = 8192


class PlainLoop(Kernel):
    """``np.multiply`` or ``np.einsum``, which suit about one sum for each element."""

    def accepts(self, op: Op) -> bool:
        return op.kind == "product"

    def estimates(self, work: SliceOp, processor: Processor) -> Iterator[Estimate]:
        points, dtype = prod(work.sides), work.op.dtype
        sizes = [volume(x.term, work.sides) for x in work.arrays]
        if drifts(points // sizes[-1], dtype) and stackings(*work.arrays):
            return  # einsum keeps running sums, which would lose digits.
        run, lost = inner_loop(work.arrays, work.sides, dtype.itemsize)
        element = rates.LOOP_ELEMENT * (6 if dtype.kind == "c" else 1) + lost
        start = rates.EINSUM_RUN if points > sizes[-1] else rates.SHORT_RUN
        if points > max(sizes):  # einsum then goes through its buffers.
            start *= 4
        scratch = 3 * min(points, _EINSUM_BUFFER) * dtype.itemsize
        yield Estimate(points * (element + start / run), self, scratch)

    def run(self, call: Call) -> None:
        terms = call.step.terms

        def fill(out: np.ndarray) -> None:
            result = tuple(range(out.ndim))
            if {*terms[0], *terms[1]} == set(result):
                pairs = zip(call.arrays, terms, strict=True)
                a, b = (aligned(array, term, result) for array, term in pairs)
                np.multiply(a, b, out=out)
            else:
                dots.einsum(call.arrays, terms, out, result)

        call.write(fill)

    def describe(self, step: Instruction) -> str:
        return "NumPy loop"


class _NumPyMatrices(MatrixKernel):
    copy_call, copy_run = rates.PYTHON, rates.SHORT_RUN


class Blas(_NumPyMatrices):
    """``np.matmul`` on floating-point numbers."""

    def accepts(self, op: Op) -> bool:
        return op.kind == "product" and op.dtype.kind not in "biu"

    def cost(self, product: Product, processor: Processor) -> tuple[float, int] | None:
        seconds, scratch = blas_cost(product, processor)
        return seconds, scratch + _BLOCK_SUMS_BYTES * drifts(product.k, product.dtype)

    def multiply(
        self, a: np.ndarray, b: np.ndarray, out: np.ndarray, add: bool, call: Call
    ) -> None:
        matmul.multiply(a, b, out)

    def describe(self, step: Instruction) -> str:
        return "BLAS"


class ExactBlas(_NumPyMatrices):
    """Integers and booleans, multiplied exactly as floating-point numbers."""

    def accepts(self, op: Op) -> bool:
        return op.kind == "product" and op.dtype.kind in "biu"

    def cost(self, product: Product, processor: Processor) -> tuple[float, int] | None:
        if _is_tiny(product):
            return None
        seconds, scratch = blas_cost(product, processor)
        seconds += 3 * rates.PYTHON
        for size in product.sizes:
            seconds += size * (rates.EXACT_ELEMENT + 16 * reach(8 * size))
        # Each array has up to two stand-ins, of 8 bytes an element.
        return seconds, scratch + 16 * sum(product.sizes)

    def multiply(
        self, a: np.ndarray, b: np.ndarray, out: np.ndarray, add: bool, call: Call
    ) -> None:
        multiply_exactly(a, b, out, call.workspace)

    def describe(self, step: Instruction) -> str:
        return "BLAS, exact"


class TinyIntegers(_NumPyMatrices):
    """``np.matmul``'s own loop, for integer matrices too small to repay a cast."""

    def accepts(self, op: Op) -> bool:
        return op.kind == "product" and op.dtype.kind in "iu"

    def cost(self, product: Product, processor: Processor) -> tuple[float, int] | None:
        count, m, n, k = product[:4]
        each = rates.TINY_MATRIX + m * n * k * rates.TINY_PRODUCT
        return (count * each, 0) if _is_tiny(product) else None

    def multiply(
        self, a: np.ndarray, b: np.ndarray, out: np.ndarray, add: bool, call: Call
    ) -> None:
        np.matmul(a, b, out=out)

    def describe(self, step: Instruction) -> str:
        return "tiny matrices (NumPy)"


def _is_tiny(product: Product) -> bool:
    return product.dtype.kind in "iu" and max(product[1:4]) <= _TINY_SIDE


def blas_cost(product: Product, processor: Processor) -> tuple[float, int]:
    """Return the seconds that BLAS takes, and the bytes of its own that it touches."""
    count, m, n, k, dtype, _, stacks, _ = product
    item = dtype.itemsize
    if m == 1 or n == 1:
        # BLAS reads several of a matrix's runs at once, but is slow to start each.
        along = stacks.runs[n > 1][-1:] == stacks.matrices.inner[-1:]
        each = rates.BLAS_CALL / 3 + (m * n if along else k) * rates.SHORT_RUN
        each += m * n * k * item * rates.BLAS_READ / (2 if m * n > 1 else 1)
        return count * each, min(2 * max(m, n, k) * item, BLAS_BUFFERS)
    each = rates.BLAS_CALL if processor.is_wide else rates.LOCKING_BLAS_CALL
    each += (m + 2) * (n + 2) * k * multiply_add(dtype)
    packing = ((m + n) * k * rates.BLAS_PACK + m * n * rates.BLAS_READ) * item
    # BLAS clears the result and then adds to it, in two passes.
    packing += m * n * item * reach(m * n * item)
    panels = (max(m, n) + min(m, n, 1024)) * min(k, 512) * max(item, 8)
    seconds = count * (each + packing + product.mirroring_seconds)
    return seconds, min(panels + 2**17, BLAS_BUFFERS)
