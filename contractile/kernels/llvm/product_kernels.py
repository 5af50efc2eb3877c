"""The generated kernels for a product of two dense arrays."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from contractile.ir import Call as FunctionCall
from contractile.ir import Slot
from contractile.ir.formula import Formula, Operation
from contractile.kernels.base import Estimate, Kernel, SliceOp
from contractile.kernels.calls import Call
from contractile.kernels.llvm import gemm_calls, rates
from contractile.kernels.llvm.gemm_calls import ROOM_BYTES, suits_tiles, tile_seconds
from contractile.kernels.matrix_kernel import MatrixKernel, Product
from contractile.kernels.matrix_layouts import stackings
from contractile.kernels.numpy.exponentials import SUM
from contractile.kernels.numpy.formula_kernel import fold_step
from contractile.kernels.numpy.product_kernels import Blas, blas_cost
from contractile.kernels.processor import CACHE_BYTES, Processor, reach
from contractile.kernels.slice_layouts import inner_loop, volume
from contractile.recipe import Instruction, Matrices, needs_blocks

if TYPE_CHECKING:
    from contractile.partition.lowering.stage_ir import Op

_UNROLLED_SIDE = 16
_MOST_UNROLLED = 512
_LOOP_BYTES = 2**18


def _is_float_product(op: Op) -> bool:
    return op.kind == "product" and op.dtype.char in "fdFD"


def _has_twins(work: SliceOp) -> bool:
    """Whether the factors are one array in some slices only.

    Those are left to NumPy's matmul, which sees a matrix times its transpose.
    """
    return work.mirrored and not work.alike


class _GeneratedMatrices(MatrixKernel):
    replayable = adds_like_blas = True
    copy_call, copy_run = rates.COPY_CALL, rates.SHORT_RUN

    def accepts(self, op: Op) -> bool:
        return _is_float_product(op)

    def estimates(self, work: SliceOp, processor: Processor) -> Iterator[Estimate]:
        if not _has_twins(work):
            yield from super().estimates(work, processor)

    def multiply(
        self, a: np.ndarray, b: np.ndarray, out: np.ndarray, add: bool, call: Call
    ) -> None:
        alike = call.step.slots[0] == call.step.slots[1]
        gemm_calls.multiply(a, b, out, add, call.workspace, alike, call.executor.queue)

    def stand_in(self) -> Kernel:
        return Blas()


class RegisterTiles(_GeneratedMatrices):
    """A generated matrix product, which keeps a tile of the result in registers."""

    first_use = 0.5  # It reads a factor as it goes, even one that has not changed.

    def cost(self, product: Product, processor: Processor) -> tuple[float, int] | None:
        count, m, n, k, dtype, sizes, stacks, _ = product
        if needs_blocks(m, n, k, dtype) or not _suits_tiles(product, processor):
            return None
        _, rows, columns, inner = stacks.matrices
        fastest, register = [run[-1:] for run in stacks.runs], processor.register_bytes
        ways = []
        for left, sides, across in ((0, (m, n, k), columns), (1, (n, m, k), rows)):
            dense = (
                fastest[left] == inner[-1:],
                fastest[1 - left] == across[-1:],
                fastest[2] == across[-1:],
            )
            uses = count * k * sides[1] // sizes[1 - left]
            far = sizes[left] * dtype.itemsize > CACHE_BYTES
            ways.append(tile_seconds(sides, dense, uses, dtype, register, far))
        return count * (min(ways) + product.mirroring_seconds), ROOM_BYTES

    def describe(self, step: Instruction) -> str:
        return "matrix products (compiled)"


class CalledBlas(_GeneratedMatrices):
    """BLAS, called from generated code, for vectors and for large matrices."""

    def estimates(self, work: SliceOp, processor: Processor) -> Iterator[Estimate]:
        yield from super().estimates(work, processor)
        # A long sum into few results must go in blocks, which only NumPy's kernel does.
        if any(_needs_blocks(x.matrices, work) for x in stackings(*work.arrays)):
            for estimate in (
                () if _has_twins(work) else Blas().estimates(work, processor)
            ):
                if _needs_blocks(estimate.matrices, work):
                    yield estimate

    def cost(self, product: Product, processor: Processor) -> tuple[float, int] | None:
        if needs_blocks(*product[1:5]) or _suits_tiles(product, processor):
            return None
        return blas_cost(product, processor)

    def describe(self, step: Instruction) -> str:
        return "BLAS"


def _needs_blocks(matrices: Matrices | None, work: SliceOp) -> bool:
    assert matrices is not None
    m, n, k = (volume(side, work.sides) for side in matrices[1:])
    return needs_blocks(m, n, k, work.op.dtype)


def _suits_tiles(product: Product, processor: Processor) -> bool:
    _, m, n, k, dtype, _, _, symmetric = product
    return suits_tiles(m, n, k, symmetric, dtype, processor.register_bytes)


class SmallProducts(Kernel):
    """A generated loop, for a product that uses each element only a few times."""

    replayable = adds_in_place = rereads_operands = True

    def accepts(self, op: Op) -> bool:
        return _is_float_product(op)

    def estimates(self, work: SliceOp, processor: Processor) -> Iterator[Estimate]:
        sides, item = work.sides, work.op.dtype.itemsize
        terms = [x.term for x in work.arrays]
        sizes = [volume(term, sides) for term in terms]
        points, nest = prod(sides), prod(n for n in sides if n <= _UNROLLED_SIDE)
        once = points == max(sizes)
        long = {x for x, n in enumerate(sides) if n > _UNROLLED_SIDE}
        largest = terms[sizes.index(max(sizes))]
        small = nest <= _MOST_UNROLLED and long <= set(largest)
        if _has_twins(work) or not (once or small):
            return
        run, lost = inner_loop(work.arrays, sides, item)
        lanes = min(run, max(1, 16 // item))
        if all(sides[term[-1]] <= _UNROLLED_SIDE for term in terms if term):
            lanes, lost = lanes if run >= 8 else 1, 0.0
        element = rates.PRODUCT * (2 if work.op.dtype.kind == "c" else 1) / lanes + lost
        seconds = points * (element + rates.SHORT_RUN / max(run, nest))
        for term, other, size in zip(terms, terms[1::-1], sizes, strict=False):
            # A factor is gone through again for each value of a label that it lacks.
            if lacked := [n for n, label in enumerate(other) if label not in term]:
                between = size // volume(other[: lacked[0]], sides) * item
                if points <= _UNROLLED_SIDE * size:  # The loop goes a piece at a time.
                    between = min(between, CACHE_BYTES)
                elif not once and size * item > CACHE_BYTES:
                    return
                seconds += (points - size) * item * reach(between)
        yield Estimate(seconds, self, _LOOP_BYTES)

    def run(self, call: Call) -> None:
        fold_step(call, _product(call.step.value.dtype), SUM)

    def describe(self, step: Instruction) -> str:
        return "small products (compiled)"


@cache
def _product(dtype: np.dtype) -> Formula:
    product = Operation(FunctionCall(np.multiply, (Slot(0), Slot(1))), dtype)
    return Formula((dtype, dtype), (product,))
