"""A pairwise step as a stack of matrix products, on views where strides allow."""

from __future__ import annotations

from collections.abc import Hashable
from math import prod

import numpy as np

from contractile.contraction import Shape
from contractile.kernels.numpy import long_products
from contractile.kernels.numpy.long_products import COLUMNS, ROWS, TERMS
from contractile.kernels.numpy.pieces import spans
from contractile.kernels.workspace import Workspace
from contractile.recipe import (
    LONGEST_RUNNING_SUM,
    WIDER,
    Axes,
    drifts,
    even_length,
    needs_blocks,
    padded_row,
    strip_height,
    worth_copying,
)

_BLOCK = 512
_MOST_BLOCK_SUMS = 2**15
# matmul holds the GIL for an output of up to so many elements, however long the sum.
_UNDER_THE_GIL = 500
# A long product with a result of up to this size is cut along its sum, for which it
# needs a temporary result.
_SMALL_RESULT_BYTES = 2**20
_SHORT_ROW_BYTES, _MOST_STREAMS = 2048, 48


class Stacking:
    """Reads arrays labelled ``term`` as stacks of ``first`` by ``second`` matrices."""

    def __init__(self, term: Axes, loops: Axes, first: Axes, second: Axes) -> None:
        grouped = [label for label in (*loops, *first, *second) if label in term]
        # What the planner left out of the groups has length 1 in every slice.
        spare = [label for label in term if label not in grouped]
        self._axes = [term.index(label) for label in (*spare, *grouped)]
        self._back = [self._axes.index(axis) for axis in range(len(term))]
        self._loops = [term.index(x) if x in term else None for x in loops]
        self._first = [term.index(label) for label in first]
        self._second = [term.index(label) for label in second]
        self._last: tuple[np.ndarray | None, np.ndarray | None] = (None, None)
        self._views: dict[object, list[int] | None] = {}

    def view(self, array: np.ndarray) -> np.ndarray | None:
        """The stack as a view that BLAS can use, or None if there is none."""
        if array is not self._last[0]:  # A reused buffer comes again and again.
            moved = array.transpose(self._axes)
            layout = array.shape, array.strides, array.flags.aligned
            if layout not in self._views:
                shape = self._shape(array)
                self._views[layout] = shape if _is_stack(moved, shape) else None
            known = self._views[layout]
            self._last = array, None if known is None else moved.reshape(known)
        return self._last[1]

    def buffer(
        self,
        array: np.ndarray,
        dtype: np.dtype,
        workspace: Workspace,
        name: Hashable,
        padded: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Room for a stand-in for ``array``: as such an array, and as the stack."""
        *loops, height, width = self._shape(array)
        # Keeping the fastest axis fastest turns a transposition into block copies.
        turned = _least_stride(array, self._first) < _least_stride(array, self._second)
        if turned:
            height, width = width, height
        row = padded_row(width, dtype) if padded else width
        stack = workspace.take(name, (*loops, height, row), dtype)[..., :width]
        stack = stack.mT if turned else stack
        room = stack.reshape([array.shape[axis] for axis in self._axes], copy=False)
        return room.transpose(self._back), stack

    def _shape(self, array: np.ndarray) -> list[int]:
        shape = array.shape
        return [
            *[1 if axis is None else shape[axis] for axis in self._loops],
            prod([shape[axis] for axis in self._first]),
            prod([shape[axis] for axis in self._second]),
        ]


def _least_stride(array: np.ndarray, axes: list[int]) -> float:
    strides = (abs(array.strides[axis]) for axis in axes if array.shape[axis] > 1)
    return min(strides, default=float("inf"))


def _is_stack(array: np.ndarray, shape: list[int]) -> bool:
    """Whether it has a view of that shape which suits BLAS."""
    try:
        stack = array.reshape(shape, copy=False)
    except ValueError:
        return False
    *_, rows, columns = stack.shape
    *_, down, across = stack.strides
    item = stack.itemsize
    if not stack.flags.aligned or down % item or across % item:
        return False
    if rows == 1 or columns == 1:
        return (rows == 1 or down > 0) and (columns == 1 or across > 0)
    return (across == item and down >= columns * item) or (
        down == item and across >= rows * item
    )


def multiply(a: np.ndarray, b: np.ndarray, out: np.ndarray, strips: bool) -> None:
    """``np.matmul(a, b, out=out)``, letting other threads run or interrupt it."""
    if not long_products.is_long(a, out):
        _multiply_at_once(a, b, out, strips)
        return
    symmetric = a.__array_interface__ == b.mT.__array_interface__
    small = prod(out.shape[-2:]) * out.itemsize <= _SMALL_RESULT_BYTES
    cut = (TERMS,) if small else (ROWS, COLUMNS)
    for part in long_products.parts(a, b, out, cut, symmetric):
        if part.terms.start:
            addend = np.empty_like(part.out)
            _multiply_at_once(part.a, part.b, addend, strips)
            np.add(part.out, addend, out=part.out)
        elif symmetric and part.columns.start < part.rows.start:
            part.out[...] = out[*part.stack, part.columns, part.rows].mT
        else:
            _multiply_at_once(part.a, part.b, part.out, strips)


def _multiply_at_once(
    a: np.ndarray, b: np.ndarray, out: np.ndarray, strips: bool
) -> None:
    rows, columns = out.shape[-2:]
    if needs_blocks(rows, columns, a.shape[-1], out.dtype):
        return _multiply_in_blocks(a, b, out)
    # dot lets go of the GIL, but takes one matrix at a time and copies strided ones.
    if out.size <= _UNDER_THE_GIL and rows * columns * a.shape[-1] >= 2**14:
        first = (0,) * (out.ndim - 2)
        if a[first].flags.forc and b[first].flags.forc:
            a = np.broadcast_to(a, out.shape[:-2] + a.shape[-2:])
            b = np.broadcast_to(b, out.shape[:-2] + b.shape[-2:])
            for index in np.ndindex(out.shape[:-2]):
                out[index] = np.dot(a[index], b[index])
            return
    if columns > rows:
        a, b, out = b.mT, a.mT, out.mT
    height = strip_height(b.shape[-2], b.shape[-1], out.dtype) if strips else 0
    by_columns = a.strides[-1] != a.itemsize and out.strides[-1] != out.itemsize
    dense = b.strides[-2:] == (b.shape[-1] * b.itemsize, b.itemsize)
    # A square result may be a matrix times its transpose, which BLAS does in half.
    cheap = rows != columns and (dense or worth_copying(b.size, a.size))
    if 0 < height < a.shape[-2] and cheap and not by_columns:
        _multiply_in_strips(a, b if dense else np.ascontiguousarray(b), out, height)
    else:
        np.matmul(a, b, out=out)


def multiply_and_sum(
    a: np.ndarray, b: np.ndarray, out: np.ndarray, looped: int, workspace: Workspace
) -> None:
    """Summed over the stack's last ``looped`` axes, where ``out`` has length 1."""
    if out.shape[-2] == 1:
        a, b, out = b.mT, a.mT, out.mT
    axes = tuple(range(out.ndim - 2 - looped, out.ndim - 2))
    shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + out.shape[-2:]
    if (far := _far_rows(a, b, shape)) is None:
        products = workspace.take("products", shape, out.dtype)
        multiply(a, b, products, False)
    else:
        loops = sorted({*range(a.ndim - 1)} - {far}, key=lambda n: -a.strides[n])
        order = (*loops, far, a.ndim - 1)
        products = workspace.take("products", shape, out.dtype, order)
        left, made = a.transpose(order), products.transpose(order)
        right = b.mT.transpose(order).mT
        for rows in spans(shape[far], even_length(shape[far], _MOST_STREAMS)):
            np.matmul(left[..., rows, :], right, out=made[..., rows, :])
    wide = WIDER[out.dtype] if drifts(products.size // out.size, out.dtype) else None
    np.add.reduce(products, axes, wide, out, keepdims=True)


def _far_rows(a: np.ndarray, b: np.ndarray, shape: Shape) -> int | None:
    """An axis of the stack to take as the rows of products with a vector.

    Short rows that follow each other are one stream for the processor to fetch. Rows
    that lie far apart are many, each of which the next product continues.
    """
    row = a.shape[-1] * a.itemsize
    short = a.strides[-1] == a.itemsize and row <= a.strides[-2] <= _SHORT_ROW_BYTES
    shared = (n for n in range(a.ndim - 2) if b.shape[n] == 1)
    far = max(shared, key=shape.__getitem__, default=None)
    if not short or shape[-1] > 1 or far is None or shape[far] < _MOST_STREAMS // 3:
        return None
    return far if a.strides[far] > a.strides[-2] else None


def _multiply_in_blocks(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    """For few results BLAS keeps running sums, so each is given a short stretch."""
    along = a.strides[-1] == a.itemsize and b.strides[-2] == b.itemsize
    lanes = along and 1 in out.shape[-2:]  # Each lane of a vector has its own sum.
    length, block = a.shape[-1], LONGEST_RUNNING_SUM * 4 if lanes else _BLOCK
    block = min(block, max(_BLOCK, length // (_UNDER_THE_GIL // out.size + 1)))
    a, b = (np.broadcast_to(x, out.shape[:-2] + x.shape[-2:]) for x in (a, b))
    if out.size > _MOST_BLOCK_SUMS // 2:
        for x, y, z in zip(a, b, out, strict=True):
            _multiply_in_blocks(x, y, z)
        return
    whole, step = length // block * block, _MOST_BLOCK_SUMS // out.size * block
    total = np.matmul(a[..., whole:], b[..., whole:, :]).astype(WIDER[out.dtype])
    for start in range(0, whole, step):
        part = slice(start, min(start + step, whole))
        left = a[..., part].reshape(*a.shape[:-1], -1, block, copy=False)
        right = b[..., part, :].reshape(
            *b.shape[:-2], -1, block, b.shape[-1], copy=False
        )
        total += np.matmul(left.swapaxes(-2, -3), right).sum(-3, total.dtype)
    np.copyto(out, total, casting="same_kind")


def _multiply_in_strips(
    a: np.ndarray, b: np.ndarray, out: np.ndarray, height: int
) -> None:
    count, rest = divmod(a.shape[-2], height)
    top, out_top = (
        x[..., : count * height, :].reshape(
            *x.shape[:-2], count, height, -1, copy=False
        )
        for x in (a, out)
    )
    np.matmul(top, b[..., None, :, :], out=out_top)
    if rest:
        np.matmul(a[..., -rest:, :], b, out=out[..., -rest:, :])
