"""The QR decomposition of a tall matrix, as a tree of decompositions of blocks.

Each level replaces blocks of rows by their triangles, until few rows are left. The
first rows pass through every level as they are, and LAPACK decomposes the last rows,
which gives Q and R the signs that it would give them. Q is never stored: a product with
it goes back down the tree.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from contractile.ir import build
from contractile.ir.linalg import lapack
from contractile.ir.linalg.block_qr import block_factors, block_r
from contractile.ir.linalg.lapack import double_dtype, lapack_costs
from contractile.ir.ops.apply import Output, apply
from contractile.ir.ops.base import Node
from contractile.ir.ops.row_factor import row_factor

# A block has at least so many values. It has a good number of rows for each column, so
# that a level shrinks the matrix well, unless that outgrows the cache.
_BLOCK_VALUES, _GOOD_ASPECT, _LEAST_ASPECT = 2**15, 8, 3


def is_tall(a: Node) -> bool:
    """Tell whether a stack of matrices has too many rows to decompose each whole."""
    rows, columns = a.shape[-2:]
    return rows >= columns + _block_rows(columns)


def condensed(a: Node) -> Node:
    """Make a matrix of few rows whose Gram matrix is that of ``a``, in one pass.

    So it has the same singular values and right vectors, and poses the same problems
    of least squares.
    """
    if not is_tall(a):
        return a
    return row_factor(a) if a.shape[-1] > 1 else Tree(a).r


def triangle(a: Node) -> Node:
    """Make R alone, in double precision and in one pass."""
    if is_tall(a):
        rows, columns = a.shape[-2:]
        a = _stacked(_rows(a, 0, columns), condensed(_rows(a, columns, rows)))
    return lapack.triangle(a)


class _Level(NamedTuple):
    head: Node
    """The rows that pass through, which include those that fill no block."""
    blocks: Node
    triangles: Node


class Tree:
    """The QR decomposition of a stack of matrices that are not wide."""

    def __init__(self, a: Node) -> None:
        self._levels: list[_Level] = []
        while is_tall(a):
            *stack, rows, columns = a.shape
            height = _block_rows(columns)
            count = (rows - columns) // height
            head = _rows(a, 0, start := rows - count * height)
            blocks = build.reshape(
                _rows(a, start, rows), (*stack, count, height, columns)
            )
            self._levels.append(_Level(head, blocks, _triangles(blocks)))
            a = _stacked(head, _unblocked(self._levels[-1].triangles))
        self._top = a
        self.r = lapack.triangle(a)
        """R, in double precision."""

    def q_times(self, factor: Node, dtype: np.dtype) -> Node:
        """Make the product of Q and a small matrix."""
        levels, wide = self._levels, double_dtype(self.r, factor)
        product = _q_times(self._top, self.r, factor, wide if levels else dtype, True)
        for level in reversed(levels):
            own = dtype if level is levels[0] else wide
            *stack, rows, width = product.shape
            start, blocked = level.head.shape[-2], level.triangles.shape[-3:-1]
            factors = build.reshape(
                _rows(product, start, rows), (*stack, *blocked, width)
            )
            below = _q_times(level.blocks, level.triangles, factors, own, False)
            head = build.cast(_rows(product, 0, start), own)
            product = _stacked(head, _unblocked(below))
        return product


def _triangles(blocks: Node) -> Node:
    output = Output((blocks.shape[-1],) * 2, double_dtype(blocks))
    return apply(block_triangles, [blocks], [2], [output])[0]


@lapack_costs(copies=0.5, buffers=5, flops=2)
def block_triangles(blocks: np.ndarray) -> np.ndarray:
    *stack, _, columns = blocks.shape
    triangles = np.empty((*stack, columns, columns), double_dtype(blocks))
    for index in np.ndindex(*stack):
        triangles[index] = block_r(np.ascontiguousarray(blocks[index], triangles.dtype))
    return triangles


def _q_times(a: Node, r: Node, factor: Node, dtype: np.dtype, is_top: bool) -> Node:
    factor = build.broadcast_to(factor, (*r.shape[:-1], factor.shape[-1]))
    output = Output((a.shape[-2], factor.shape[-1]), dtype)
    return apply(q_product, [a, r, factor, is_top], [2, 2, 2], [output])[0]


@lapack_costs(copies=1, buffers=6, flops=3)
def q_product(
    blocks: np.ndarray, r: np.ndarray, factor: np.ndarray, by_lapack: bool
) -> np.ndarray:
    """Return ``q @ factor``, where ``q @ r`` is a block and ``q`` is orthonormal."""
    product = np.empty((*blocks.shape[:-1], factor.shape[-1]), r.dtype)
    for index in np.ndindex(blocks.shape[:-2]):
        own = block_factors(np.ascontiguousarray(blocks[index], r.dtype), by_lapack)
        small = factor[index]
        if not np.array_equal(own.r, r[index]):
            small = _rotation(r[index], own.r) @ small
        np.matmul(own.basis, np.linalg.solve(own.correction, small), out=product[index])
    return product


def _rotation(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the unitary matrix that takes one triangle of a block to another.

    A block that is computed twice may be rounded in two ways. Its triangles then differ
    by a rotation, which is far from the identity if its columns are nearly dependent.
    """
    if not (np.isfinite(source).all() and np.isfinite(target).all()):
        return np.eye(len(source))
    left, _, right = np.linalg.svd(source)
    turned, diagonal = np.linalg.qr(target @ right.conj().T)
    phases = np.sign(diagonal.diagonal())
    return turned * np.where(phases, phases, 1) @ left.conj().T


def _block_rows(columns: int) -> int:
    good = min(_GOOD_ASPECT * columns, 4 * _BLOCK_VALUES // columns)
    return max(_BLOCK_VALUES // columns, good, _LEAST_ASPECT * columns)


def _rows(a: Node, start: int, stop: int) -> Node:
    whole = a.whole_part
    return build.take(a, [*whole[:-2], range(start, stop), whole[-1]])


def _stacked(upper: Node, lower: Node) -> Node:
    """Join rows, in the lower ones' dtype and along their stack."""
    upper = build.broadcast_to(upper, (*lower.shape[:-2], *upper.shape[-2:]))
    return build.concat([build.cast(upper, lower.dtype), lower], lower.ndim - 2)


def _unblocked(blocks: Node) -> Node:
    *stack, count, rows, columns = blocks.shape
    return build.reshape(blocks, (*stack, count * rows, columns))
