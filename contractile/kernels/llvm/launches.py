"""Calling a generated loop on arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod

import numpy as np

from contractile.contraction import Shape
from contractile.ir.formula import Formula
from contractile.kernels import interrupts
from contractile.kernels.command_buffers import Native, Queue
from contractile.kernels.llvm import arg_loops, emitting
from contractile.kernels.llvm.bodies import body_of
from contractile.kernels.llvm.loading import compiled
from contractile.kernels.llvm.nests import Nest, Reduction, arrange
from contractile.kernels.numpy.pieces import Laid, Walk, extents, layouts, plan_walk

_PIECE_BYTES = 2**19
_CROSSED_RUN = 256
_LONG_RUN = 256
_REPEATED_RUN, _REPEATS = 1024, 64


class Launch:
    """Calls a generated loop on arrays of given layouts.

    The last layout describes the flat index.
    """

    def __init__(
        self,
        formula: Formula,
        reduction: Reduction | None,
        targets: tuple[np.dtype, ...],
        laid: tuple[Laid, ...],
        axes: Shape,
    ) -> None:
        dtypes = (*formula.inputs, *targets)
        sizes = tuple(x.itemsize for x in dtypes)
        walk = plan_walk(laid, axes)
        twice = reduction is not None and reduction.passes == 2
        order, loops, inner = arrange(walk, sizes, twice)
        body, constants = body_of(formula)
        nested = tuple(loops[:-inner]), tuple(loops[-inner:])
        nest = Nest(body, reduction, dtypes, len(formula.inputs), *nested)
        fixed = [n for n, x in zip(order, loops, strict=True) if x.length]
        sides = _sides(walk, nest, order[-1], fixed)
        self._nest = replace(nest, pieced=sides != walk.shape)
        self._function: Native | None = None
        self._given = [
            *(1 if n is None else walk.shape[n] for n in order),
            *(0 if n is None else x[n] for n in order for x in walk.strides),
            *constants,
            *(1 if n is None else sides[n] for n in order),
        ]
        self.visits = prod(-(-walk.shape[n] // sides[n]) for n in walk.axes)
        """How often each element of the state is updated."""

    def __call__(
        self,
        arrays: Sequence[np.ndarray],
        queue: Queue,
        first: int = 0,
        fresh: bool = False,
    ) -> None:
        if self._function is None:
            writer = arg_loops if arg_loops.suits(self._nest) else emitting
            self._function = compiled(writer.assembly, self._nest)
        origins = [x.ctypes.data for x in arrays]
        given = [fresh, *origins, first, interrupts.current().address, *self._given]
        queue.call(self._function, given, origins, counts=True)


plan_launch = lru_cache(maxsize=1024)(Launch)


def evaluate(
    formula: Formula, arrays: Sequence[np.ndarray], out: np.ndarray, queue: Queue
) -> None:
    """Queue the call that evaluates a formula, which one loop must be able to do."""
    laid = (*layouts(*arrays, out), (out.shape, (0,) * out.ndim))
    plan_launch(formula, None, (out.dtype,), laid, ())((*arrays, out), queue)


def _sides(walk: Walk, nest: Nest, run: int | None, fixed: list[int | None]) -> Shape:
    """Return a piece's sides: the whole slice, unless that would thrash the cache."""
    free = [n for n in reversed(range(len(walk.shape))) if n not in fixed]
    wishes: list[tuple[Sequence[int], int]] = []
    if not nest.is_tile and run is not None and (crossing := walk.crossing(run)):
        wishes = [
            ([run], _CROSSED_RUN),
            *(([n], _CROSSED_RUN) for n in free if n in crossing),
        ]
    elif not nest.is_tile and run is not None and (again := _repeats(walk, nest, run)):
        wishes = [([run], _REPEATED_RUN), ([n for n in free if n in again], _REPEATS)]
    turned = any(
        n < m for n in walk.axes for m in walk.parallel if m in free and m != run
    )
    turned &= nest.is_tile or walk.shape[-1] < _LONG_RUN
    if not (wishes or turned or (nest.reduction and nest.reduction.passes == 2)):
        return walk.shape
    if not (wishes or turned) and walk.axes and walk.axes[0] == len(walk.parallel):
        row = prod(walk.shape[n] for n in walk.axes)
        if row * sum(x.itemsize for x in nest.dtypes[: nest.inputs]) <= _PIECE_BYTES:
            return walk.shape  # Both passes over a row come before the next row.
    wishes = wishes or [(free, 1024)]
    wishes.append(([n for n in free if walk.reduced[n]], 128))
    size = max(x.itemsize for x in nest.dtypes[: nest.inputs])
    tile = prod(n for axis, n in enumerate(walk.shape) if axis in fixed)
    shape = tuple(1 if axis in fixed else n for axis, n in enumerate(walk.shape))
    sides = extents(shape, max(1, _PIECE_BYTES // size // tile), wishes)
    return tuple(walk.shape[n] if n in fixed else x for n, x in enumerate(sides))


def _repeats(walk: Walk, nest: Nest, run: int) -> set[int]:
    """Return the loops that reread more of some input than a piece holds."""
    order = [*(n for n in (*walk.parallel, *walk.axes) if n != run), run]
    found = set()
    for steps, dtype in zip(walk.strides, nest.dtypes[: nest.inputs], strict=False):
        nbytes = dtype.itemsize
        for n in reversed(order):
            if steps[n]:
                nbytes *= walk.shape[n]
            elif nbytes > _PIECE_BYTES:
                found.add(n)
    return found
