"""A contraction along a stack that NumPy does in one call, with no copies.

BLAS's own threads take a stack's matrices in turn. Ours take a part of the stack each.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, takewhile
from math import prod
from typing import Any, NamedTuple

import numpy as np

from contractile.contraction import Shape, Term
from contractile.driver.out_arrays import is_apart, is_dense
from contractile.ir import Contract, Node
from contractile.kernels.numpy import dots
from contractile.kernels.numpy.matmul import multiply
from contractile.partition.cost.numpy_time import product_seconds
from contractile.partition.lowering.gemm import BLAS_BUFFERS
from contractile.partition.lowering.stage_ir import Op
from contractile.partition.order.pairwise_steps import is_plain
from contractile.partition.order.paths import bare
from contractile.scheduler_config import Resources, single_threaded_blas
from contractile.scheduler_config.pools import borrowed_pool, side_by_side

# Each thread gets so many matrices, unless all get the same number.
_LEAST_SHARE = 8
# For smaller matrices, the planner finds loops that beat a call for each.
_LEAST_POINTS = 24


class _Factor(NamedTuple):
    argument: int
    own: int
    """How many rows or columns of the result it gives."""
    sums_first: bool


@dataclass(frozen=True)
class Stack:
    """It keeps nothing from one call to the next, so threads can share it."""

    factors: tuple[_Factor, ...]
    count: int
    inner: int
    shape: Shape
    dtype: np.dtype
    threads: int
    strips: bool

    @property
    def seconds(self) -> float:
        """The least that NumPy alone would take."""
        m, n = (x.own for x in self.factors[:2])
        sizes = self.count, m, n, self.inner
        slots, terms = tuple(x.argument for x in self.factors), ((0, 1, 3), (0, 3, 2))
        op = Op("product", slots, terms, (), sizes, 3, self.dtype)
        return product_seconds(op, self._read, self._made, self.threads)

    @property
    def memory(self) -> int:
        """The least budget. Strips may copy a factor that is an eighth of the other."""
        return BLAS_BUFFERS * self.threads + self._read // 8 + self._made

    @property
    def _made(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def _read(self) -> int:
        sides = sum(x.own for x in set(self.factors))
        return self.count * sides * self.inner * self.dtype.itemsize

    def __call__(self, arrays: Sequence[np.ndarray], out: Any) -> np.ndarray:
        """Of dense arrays. The result is ``out`` if that can be written directly."""
        direct = type(out) is np.ndarray and is_dense(out) and is_apart(out, arrays)
        result = out if direct else np.empty(self.shape, self.dtype)
        threads = self.threads
        stacks = [self._with_sums_last(arrays[x.argument], x) for x in self.factors]
        stacks.append(result.reshape(self.count, *(x.own for x in self.factors[:2])))
        edges = [self.count * n // threads for n in range(threads + 1)]
        parts = ([x[a:b] for x in stacks] for a, b in pairwise(edges))
        with single_threaded_blas(), borrowed_pool(threads) as pool:
            side_by_side(pool, [partial(self._contract, *part) for part in parts])
        return result

    def _contract(self, *stacks: np.ndarray) -> None:
        *factors, out = stacks
        with single_threaded_blas(), np.errstate(all="ignore"):
            if out[0].size == 1 and dots.suits_rows(
                len(factors), self.inner, self.dtype
            ):
                dots.sum_rows([x[:, 0] for x in factors], out[:, 0, 0])
            else:
                multiply(factors[0], factors[1].mT, out, self.strips)

    def _with_sums_last(self, array: np.ndarray, factor: _Factor) -> np.ndarray:
        if factor.sums_first:
            return array.reshape(self.count, self.inner, factor.own).mT
        return array.reshape(self.count, factor.own, self.inner)


def stack_of(
    node: Node, arguments: Sequence[Node], resources: Resources
) -> Stack | None:
    """None unless the node is such a contraction of the arguments themselves."""
    if not isinstance(node, Contract) or not _suits_blas(node, arguments):
        return None
    size, threads = node.contraction.size, resources.threads
    terms = [bare(x, size) for x in node.contraction.inputs]
    output = bare(node.contraction.output, size)

    def volume(term: Term) -> int:
        return prod(size[x] for x in term)

    stack = tuple(takewhile(lambda x: all(x in term for term in terms), output))
    summed = tuple(x for x in terms[0] if x not in output)
    count, inner = volume(stack), volume(summed)
    if not (stack and summed) or (count % threads and count < _LEAST_SHARE * threads):
        return None
    found = []
    for operand, term in zip(node.operands, terms, strict=True):
        own = tuple(x for x in term if x in output and x not in stack)
        ways = (stack + own + summed, stack + summed + own)
        if term not in ways or volume(term) < operand.size:  # The last is a diagonal.
            return None
        factor = _Factor(arguments.index(operand), volume(own), term != ways[0])
        found.append((own, factor))
    if output != stack + found[0][0] + found[1][0]:
        found.reverse()
    owns, factors = zip(*found, strict=True)
    rows = output == stack and dots.suits_rows(len(factors), inner, node.dtype)
    matrices = len(factors) == 2 and node.size // count * inner >= _LEAST_POINTS
    if output != stack + owns[0] + owns[1] or not (rows or matrices):
        return None
    strips = resources.direct_kernel
    return Stack(factors, count, inner, node.shape, node.dtype, threads, strips)


def _suits_blas(node: Contract, arguments: Sequence[Node]) -> bool:
    return (
        len(node.operands) > 1
        and node.dtype.char in "fdFD"
        and all(x in arguments and x.dtype == node.dtype for x in node.operands)
        and all(x.size for x in node.operands)
        and not (node.contraction.conjugate and node.dtype.kind == "c")
        and is_plain(node)
    )
