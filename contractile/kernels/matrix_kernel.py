"""The base class of kernels that run a product as a stack of matrix products."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np

from contractile.kernels.base import Estimate, Kernel, SliceOp
from contractile.kernels.calls import Call
from contractile.kernels.matrix_layouts import Stacks, stackings
from contractile.kernels.matrix_views import Stacking
from contractile.kernels.processor import (
    COPY_BYTE,
    SCATTER,
    TRANSPOSE_ELEMENT,
    Processor,
    reach,
)
from contractile.kernels.slice_layouts import volume
from contractile.recipe import with_padding


class Product(NamedTuple):
    """``count`` products of an ``m`` by ``k`` and a ``k`` by ``n`` matrix."""

    count: int  # type: ignore[assignment]
    m: int
    n: int
    k: int
    dtype: np.dtype
    sizes: list[int]
    """The elements of each factor, and of the result."""
    stacks: Stacks
    symmetric: bool
    """Whether it is a matrix times its transpose, of which one half is copied."""

    @property
    def mirroring_seconds(self) -> float:
        """The time to copy one half of each symmetric result to the other."""
        if not self.symmetric or min(self.m, self.n) == 1:
            return 0.0
        return self.m * self.n * 2 * TRANSPOSE_ELEMENT


class MatrixKernel(Kernel):
    """Multiplies stacks of matrices, copying any array whose layout is not one."""

    copy_call: ClassVar[float]
    copy_run: ClassVar[float]
    """The seconds to start a copy, and to start each of its inner loops."""
    first_use: ClassVar[float] = 1.0
    """The share of the first use of an array that finds it in the cache."""

    @abstractmethod
    def cost(self, product: Product, processor: Processor) -> tuple[float, int] | None:
        """Return the seconds and scratch bytes of ``multiply``, or None to decline."""

    @abstractmethod
    def multiply(
        self, a: np.ndarray, b: np.ndarray, out: np.ndarray, add: bool, call: Call
    ) -> None:
        """Write ``a @ b``. Only a kernel that ``adds_like_blas`` is asked to add."""

    def estimates(self, work: SliceOp, processor: Processor) -> Iterator[Estimate]:
        sizes = [volume(x.term, work.sides) for x in work.arrays]
        for stacks in stackings(*work.arrays):
            count, m, n, k = (volume(x, work.sides) for x in stacks.matrices)
            symmetric = work.alike and work.mirrored
            product = Product(count, m, n, k, work.op.dtype, sizes, stacks, symmetric)
            if (cost := self.cost(product, processor)) is not None:
                yield self._with_copies(product, work, *cost)

    def _with_copies(
        self, product: Product, work: SliceOp, seconds: float, scratch: int
    ) -> Estimate:
        """Add the cost of bringing the three arrays into cache, and of any copies."""
        count, m, n, k, dtype, sizes, stacks, _ = product
        item, copies, buffers = dtype.itemsize, [], []
        for size, used, copied, run, transposed in zip(
            sizes, (m * k, k * n, m * n), *stacks[1:], strict=True
        ):
            far, length = reach(size * item), volume(run, work.sides)
            seconds += (count * used - size * self.first_use) * item * far
            buffers.append(size * item if copied else 0)
            if copied:
                element = item * (COPY_BYTE + 2 * far) + self.copy_run / length
                element += transposed * (TRANSPOSE_ELEMENT + item * far)
                copies.append(self.copy_call + size * element)
            else:
                seconds += size * far * SCATTER / length
                copies.append(0.0)
        seconds += copies.pop()  # The result is copied in every call.
        result = with_padding(buffers.pop())
        return Estimate(
            seconds, self, scratch, stacks.matrices, (*copies,), (*buffers,), result
        )

    def run(self, call: Call) -> None:
        step, out, add = call.step, call.state[0], call.add
        if call.memo is None:
            assert step.matrices is not None
            loops, rows, columns, inner = step.matrices
            call.memo = (
                Stacking(step.terms[0], loops, rows, inner),
                Stacking(step.terms[1], loops, inner, columns),
                Stacking(tuple(range(out.ndim)), loops, rows, columns),
            )
        dtype, room, stacking = step.value.dtype, out, call.memo[2]
        can_add = self.adds_like_blas and step.slots[0] != step.slots[1]
        direct = out.dtype == dtype and (can_add or not add)
        stack = stacking.view(out) if direct else None
        if stack is None:
            room, stack = stacking.buffer(out, dtype, call.workspace, "result", True)
        a, b = (
            call.derived(n, partial(self._stack, call, n))
            if step.kept_copies[n]
            else self._stack(call, n)
            for n in (0, 1)
        )
        self.multiply(a, b, stack, add and room is out, call)
        if room is not out:
            call.executor.copy(out, room, add)

    def _stack(self, call: Call, n: int) -> np.ndarray:
        """Return an operand as a stack of matrices, copied only if it must be."""
        stacking, array = call.memo[n], call.arrays[n]
        if (stack := stacking.view(array)) is None:
            name = "operand", n, call.slot if call.step.kept_copies[n] else None
            room, stack = stacking.buffer(
                array, array.dtype, call.workspace, name, False
            )
            call.executor.copy(room, array)
        return stack
