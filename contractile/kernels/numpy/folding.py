"""Folds the pieces of a slice into a reducer's state, with NumPy.

``fold_any`` serves every reducer through its ``update``. The others are faster forms
for particular reducers.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from contractile.contraction import Shape
from contractile.ir import Reducer
from contractile.ir.reducers import ArgExtreme, State
from contractile.kernels.numpy.pieces import Box, Walk

if TYPE_CHECKING:
    from contractile.kernels.numpy.blocked_loops import BlockedLoop, Runner

# Along any axis but the fastest, NumPy's sum is a running one, not pairwise. With at
# most this many terms, its error in single precision stays within a few millionths.
_TERMS = 64


def fold_any(
    blocked_loop: BlockedLoop,
    values_at: Runner,
    reducer: Reducer,
    state: State,
    count: Counter | None,
) -> None:
    """Give each piece to the reducer's ``update``, with its reduced axes as rows."""
    walk = blocked_loop.walk
    order = (*walk.parallel, *(walk.axes if count is None else count.loops))
    for block, pieces in blocked_loop.blocks():
        target = [x[block].squeeze(walk.axes)[None] for x in state]
        kept = target[0].shape[: 1 + len(walk.parallel)]
        for box in pieces:
            rows = values_at(box).transpose(order).reshape(*kept, -1)
            rows.flags.writeable = False  # They may be the user's own array.
            indices = None if count is None else count(box, np.arange(rows.shape[-1]))
            reducer.update(target, rows, indices)
            del rows, indices


def fold_plain(
    blocked_loop: BlockedLoop,
    values_at: Runner,
    reducer: Reducer,
    state: np.ndarray,
    fresh: bool,
) -> None:
    """Fold with the reducer's ufunc. A ``fresh`` state is overwritten."""
    ufunc, axes = reducer.ufunc(state.dtype), blocked_loop.walk.axes
    assert ufunc is not None
    dtype = wide = state.dtype
    if reducer.adds and dtype.kind in "fc":
        dtype = np.promote_types(dtype, np.float32)
        wide = np.promote_types(dtype, np.float64)
    several = any(blocked_loop.sides[n] < blocked_loop.walk.shape[n] for n in axes)
    for block, pieces in blocked_loop.blocks():
        total = _reduce(ufunc, values_at(next(pieces)), axes, dtype, wide)
        if several:
            total = total.astype(wide)
        for box in pieces:
            ufunc(total, _reduce(ufunc, values_at(box), axes, dtype, wide), out=total)
        target = state[block]
        if not fresh:
            ufunc(target, total, out=target, order="C")
        elif reducer.adds and dtype.kind in "fc":
            np.add(total, 0, out=target)  # A sum starts from 0, so it is never -0.
        else:
            np.copyto(target, total, casting="same_kind")


def _reduce(
    ufunc: np.ufunc, values: np.ndarray, axes: Shape, dtype: np.dtype, wide: np.dtype
) -> np.ndarray:
    """Reduce ``axes`` to length 1: a few terms in ``dtype``, the rest in ``wide``."""
    if values.dtype.kind == "c" and dtype.kind not in "cb":
        values = values.real
    axis = max(axes, key=lambda n: (values.shape[n], n), default=None)
    if axis is None or values.shape[axis] == 1:
        return values.astype(dtype, copy=False)
    length, before = values.shape[axis], (slice(None),) * axis
    if axis == values.ndim - 1 or length <= _TERMS:
        values = ufunc.reduce(values, axis, dtype, keepdims=True)
        if all(values.shape[n] == 1 for n in axes):
            return values
        return ufunc.reduce(values, axes, wide, keepdims=True)
    # Blocks of rows are combined as wholes, so runs are long even if rows are short.
    whole = length // _TERMS * _TERMS
    split = (*values.shape[:axis], _TERMS, -1, *values.shape[axis + 1 :])
    blocks = values[(*before, slice(whole))].reshape(split)
    total = _reduce(ufunc, ufunc.reduce(blocks, axis, dtype), axes, wide, wide)
    if whole < length:
        rest = _reduce(ufunc, values[(*before, slice(whole, None))], axes, dtype, wide)
        ufunc(total, rest, out=total)
    return total


def fold_moments(
    blocked_loop: BlockedLoop, values_at: Runner, reducer: Reducer, state: State
) -> None:
    """Fold into a variance's count, mean and squared deviations."""
    room = np.empty(prod(blocked_loop.sides), state[1].dtype)
    for block, pieces in blocked_loop.blocks():
        target = [x[block] for x in state]
        for box in pieces:
            values = values_at(box)
            wide = room[: values.size].reshape(values.shape)
            found = _moments(values, wide, blocked_loop.walk, reducer.skip_nan)
            reducer.merge(target, found)


def _moments(
    values: np.ndarray, wide: np.ndarray, walk: Walk, skip_nan: bool
) -> tuple[Any, np.ndarray, np.ndarray]:
    """Return a piece's count, mean and squared deviations, using ``wide`` as room."""
    axes, present = walk.axes, None
    count: Any = prod(values.shape[n] for n in axes)
    np.copyto(wide, values)
    if skip_nan and values.dtype.kind in "fc":
        present = values == values
        if present.all():
            present = None
        else:
            count = np.add.reduce(present, axes, np.int32, keepdims=True)
            _keep(wide, present)
    divisor = np.maximum(count, 1)
    mean = _sum(walk, wide) / divisor
    wide -= mean
    if present is not None:
        _keep(wide, present)
    if wide.dtype.kind == "c":
        squares = _sum(walk, wide.real, wide.real) + _sum(walk, wide.imag, wide.imag)
    else:
        squares = _sum(walk, wide, wide)
    if values.itemsize * 2 > wide.itemsize:  # The mean's rounding could show.
        error = _sum(walk, wide) / divisor
        excess = abs(error) ** 2 * count
        finite = np.isfinite(excess)
        np.add(mean, error, out=mean, where=finite)
        np.subtract(squares, np.minimum(excess, squares), out=squares, where=finite)
    return count, mean, squares


def _sum(walk: Walk, *factors: np.ndarray) -> np.ndarray:
    """Sum the factors' product. For rows, einsum's loop is faster than a ufunc's."""
    shape = factors[0].shape
    every = list(range(len(shape)))
    arguments = [x for factor in factors for x in (factor, every)]
    total = np.einsum(*arguments, list(walk.parallel))  # type: ignore[call-overload]
    return np.reshape(total, [1 if walk.reduced[n] else shape[n] for n in every])


def _keep(values: np.ndarray, present: np.ndarray) -> None:
    """Zero the values that are not present, without a branch for 64-bit values."""
    for part in (values.real, values.imag) if values.dtype.kind == "c" else (values,):
        if part.itemsize == 8:
            bits = part.view(np.uint64)
            np.multiply(bits, present.view(np.uint8), out=bits)
        else:
            np.copyto(part, 0, where=~present)


class Counter:
    """Turns places in a piece into flat indices over the whole reduced axes."""

    def __init__(
        self, walk: Walk, axes: Shape, starts: Sequence[int], sizes: Sequence[int]
    ) -> None:
        weights = {axis: prod(sizes[n + 1 :]) for n, axis in enumerate(axes)}
        self.loops = sorted(walk.axes, key=lambda n: walk.groups[n])
        """The walk's reduced loops, in the order in which indices count them."""
        self._weights = [weights[walk.groups[n][0]] for n in self.loops]
        self._first = sum(
            x * weights[axis] for x, axis in zip(starts, axes, strict=True)
        )

    def first(self, box: Box) -> int:
        pairs = zip(self.loops, self._weights, strict=True)
        return self._first + sum(box[n].start * weight for n, weight in pairs)

    def __call__(self, box: Box, places: np.ndarray) -> np.ndarray:
        total = self.first(box)
        for n, weight in zip(self.loops[:0:-1], self._weights[:0:-1], strict=True):
            places, here = np.divmod(places, box[n].stop - box[n].start)
            total = total + here * weight
        return total + places * (self._weights[0] if self.loops else 1)


def fold_indexed(
    blocked_loop: BlockedLoop,
    values_at: Runner,
    reducer: Reducer,
    state: State,
    count: Counter,
) -> None:
    """Fold into an argmin or argmax, skipping the rows that cannot improve."""
    assert isinstance(reducer, ArgExtreme)
    walk = blocked_loop.walk
    order = (*walk.parallel, *count.loops)
    for block, pieces in blocked_loop.blocks():
        target = [x[block].squeeze(walk.axes)[None] for x in state]
        for box in pieces:
            values = values_at(box)
            moved = values.transpose(order)[None]
            hopeful = None
            if walk.parallel and not moved.flags.c_contiguous:
                hopeful = _hopeful(reducer, values, walk.axes, target[0])
            part = target if hopeful is None else [x[hopeful] for x in target]
            if not part[0].size:
                continue
            rows = (moved if hopeful is None else moved[hopeful]).reshape(
                part[0].size, -1
            )
            rows = np.ascontiguousarray(rows)
            places = reducer.positions(rows)
            found = rows[np.arange(len(rows)), places], count(box, places)
            shaped = [x.reshape(part[0].shape) for x in found]
            reducer.merge(part, shaped)
            if hopeful is not None:
                target[0][hopeful], target[1][hopeful] = part
            del rows


def _hopeful(
    reducer: ArgExtreme, values: np.ndarray, axes: Shape, best: np.ndarray
) -> tuple[np.ndarray, ...] | None:
    """Return the rows that may improve, if few do. Only those are then transposed."""
    if values.dtype.kind == "c":
        return None
    ufunc, dtype = reducer.extreme.ufunc(values.dtype), values.dtype
    extreme = _reduce(ufunc, values, axes, dtype, dtype).reshape(best.shape)
    loses = reducer.beats(best, extreme)
    return np.nonzero(~loses) if 2 * np.count_nonzero(loses) > loses.size else None
