"""Running a formula's steps on one piece of a slice after another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, product
from math import prod

import numpy as np

from contractile.contraction import Shape
from contractile.ir import Reducer
from contractile.ir.formula import Formula
from contractile.kernels import interrupts
from contractile.kernels.numpy.fold_kernels import AnyFold, fold_kernel
from contractile.kernels.numpy.pieces import (
    Box,
    Laid,
    Viewer,
    Walk,
    extents,
    plan_walk,
    spans,
)
from contractile.kernels.numpy.routines import Routine, cast, routine
from contractile.kernels.workspace import Workspace

BUFFER_BYTES = 2**19
"""The bytes of all of a piece's buffers: half of L2, leaving room for the inputs."""
TEMPORARY_BYTES = 2**21
"""The most bytes that NumPy may allocate for a piece."""
# Below these lengths, NumPy spends more on starting a run than on its elements.
_SHORT_RUN = 12
_SHORT_REDUCED_RUN = 48
_UNBUFFERED_RUN = 192
_ALL = slice(None)


@dataclass(frozen=True)
class BlockedLoop:
    """Plans the loop over pieces for given layouts: the inputs', then the targets'."""

    walk: Walk
    viewers: tuple[Viewer, ...]
    routine: Routine
    sides: Shape
    inputs: int

    def views(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [view(x) for view, x in zip(self.viewers, arrays, strict=True)]

    @contextmanager
    def unbuffered(self) -> Iterator[None]:
        """Shrink NumPy's buffer inside the block, unless the runs are short.

        NumPy copies broadcast runs that are shorter than its buffer, to join them. For
        all but short runs, that takes longer than the arithmetic.
        """
        with np.errstate():  # Leaving it also restores this thread's buffer size.
            if len(self.sides) > 1 and self.sides[-1] >= _UNBUFFERED_RUN:
                np.setbufsize(min(self.sides[-1] // 16 * 16, np.getbufsize()))
            yield

    def blocks(self) -> Iterator[tuple[Box, Iterator[Box]]]:
        """Yield each part of the target, with the pieces that go into it."""
        walk = self.walk
        cuts = list(map(spans, walk.shape, self.sides))
        outer = [[_ALL] if r else c for c, r in zip(cuts, walk.reduced, strict=True)]
        for block in product(*outer):
            inner = zip(cuts, block, walk.reduced, strict=True)
            yield block, product(*(c if r else [span] for c, span, r in inner))


def buffer_width(steps: Routine) -> int:
    return sum(steps.widths)


def temporary_width(steps: Routine, dtype: np.dtype, reducer: Reducer | None) -> int:
    """Return the most bytes per element that the steps or the reducer allocate."""
    if reducer is None:
        own = dtype.itemsize  # NumPy copies an input that is the output, retyped
    else:
        own = fold_kernel(reducer, dtype).value_bytes()
    return steps.temporary + own


def kept_width(dtype: np.dtype, reducer: Reducer | None) -> int:
    """Return the bytes allocated for each element of the state under a piece."""
    return 1 if reducer is None else fold_kernel(reducer, dtype).state_bytes()


def piece_limit(steps: Routine, dtype: np.dtype, reducer: Reducer | None) -> int:
    """Return the most elements that a piece may have."""
    held = buffer_width(steps)
    if reducer is not None:
        held += fold_kernel(reducer, dtype).cached_bytes()
    temporaries = TEMPORARY_BYTES // 2 // temporary_width(steps, dtype, reducer)
    return max(1, min(BUFFER_BYTES // max(held, 1), temporaries))


@lru_cache(maxsize=1024)
def plan_blocked_loop(
    steps: Routine,
    laid: tuple[Laid, ...],
    axes: Shape,
    reducer: Reducer | None,
    dtype: np.dtype,
    *,
    generated: bool = False,
) -> BlockedLoop:
    """Choose the order of the loops and the pieces for arrays of given layouts.

    ``dtype`` is the wider of the values' and a sum's. ``generated`` loops take short
    runs as they lie, and their ``steps`` end with one that holds no value if there is a
    reducer.
    """
    inputs = len(steps.inputs)
    kernel = None if reducer is None else fold_kernel(reducer, dtype)
    counted = kernel is not None and kernel.counts
    walk = plan_walk(laid, axes, counted=counted)
    turned = not (counted or generated) and _runs_are_short(walk, inputs, kernel)
    if not steps.steps and _needs_copy(walk, reducer, turned):
        steps = routine(cast(Formula(steps.inputs), steps.inputs[0]))
    if reducer is None or generated:
        steps = steps.unstored()
    kept_limit = TEMPORARY_BYTES // 2 // kept_width(dtype, reducer)
    sides = piece_sides(walk, piece_limit(steps, dtype, reducer), kept_limit, counted)
    if turned:
        longest = max(range(len(sides)), key=lambda n: (sides[n], n))
        order = [*(n for n in range(len(sides)) if n != longest), longest]
        walk, sides = walk.permuted(order), tuple(sides[n] for n in order)
    extra = reducer.extra if reducer else ()
    viewers = tuple(
        Viewer(walk, n, x, extra if n >= inputs else ()) for n, x in enumerate(laid)
    )
    return BlockedLoop(walk, viewers, steps, sides, inputs)


def _needs_copy(walk: Walk, reducer: Reducer | None, turned: bool) -> bool:
    """Whether a bare input must be copied: a reducer needs its last axis fastest."""
    crossed = walk.fastest(0) != len(walk.shape) - 1
    return reducer is None or turned or crossed or not all(walk.strides[0])


def _runs_are_short(walk: Walk, inputs: int, kernel: AnyFold | None) -> bool:
    """Tell whether runs are so short that the longest side should be innermost."""
    if len(walk.shape) < 2:
        return False
    if walk.reduced[-1]:
        return walk.shape[-1] < _SHORT_REDUCED_RUN
    if kernel is not None and kernel.combines_rows and walk.reduced[-2]:
        # Whole blocks of rows are combined at a time, which needs no short run.
        rows = walk.strides[:inputs]
        if all(steps[-2] == steps[-1] * walk.shape[-1] for steps in rows):
            return False
    return walk.shape[-1] < _SHORT_RUN


def piece_sides(walk: Walk, limit: int, kept_limit: int, counted: bool) -> Shape:
    inward = range(len(walk.shape))[::-1]
    crossing = sorted(walk.crossing(inward[0]))
    # An array that is not contiguous along the inner loop touches a cache line for each
    # element of a run, and those lines must stay cached until the next run.
    wishes: list[tuple[Sequence[int], int]] = [(inward, 256 if crossing else 1024)]
    wishes += [([axis], 256) for axis in crossing]
    wishes.append((walk.axes[::-1], limit if counted else 64))
    sides = list(extents(walk.shape, limit, wishes))
    for axis in walk.parallel:
        others = prod(sides[n] for n in walk.parallel if n != axis)
        sides[axis] = min(sides[axis], max(1, kept_limit // others))
    return tuple(sides)


class Runner:
    """Gives a formula's values on pieces. Each is valid until the next is made."""

    def __init__(
        self,
        blocked_loop: BlockedLoop,
        inputs: Sequence[np.ndarray],
        workspace: Workspace,
    ) -> None:
        self._routine, self._inputs = blocked_loop.routine, inputs
        self._varies = [[n > 1 for n in x.shape] for x in inputs]
        size = prod(blocked_loop.sides)
        # Buffers that begin a page apart would compete for the same cache sets.
        sizes = (
            (size * width + 63) // 64 * 64 + 192
            for width in blocked_loop.routine.widths
        )
        self._offsets = list(accumulate(sizes, initial=0))
        self._arena = workspace.take("pieces", (self._offsets[-1],), np.uint8)
        self._buffers: dict[Shape, list[np.ndarray]] = {}

    def __call__(self, box: Box, out: np.ndarray | None = None) -> np.ndarray:
        return self.values(box, out)[-1]

    def values(self, box: Box, out: np.ndarray | None = None) -> list[np.ndarray]:
        """Run the steps on a piece, and return the inputs and every step's buffer."""
        interrupts.check()
        shape = tuple([span.stop - span.start for span in box])
        values = [
            x[tuple([span if v else _ALL for span, v in zip(box, varies, strict=True)])]
            for x, varies in zip(self._inputs, self._varies, strict=True)
        ]
        if shape not in self._buffers:
            self._buffers[shape] = self._carve(shape)
        first = len(values)
        values += self._buffers[shape]
        if out is not None:
            values[-1] = out
            if self._routine.ends_in_place:  # This keeps one buffer out of the cache.
                values[-2] = out
        for n, step in enumerate(self._routine.steps, first):
            step.run(values, values[n])
        return values

    def _carve(self, shape: Shape) -> list[np.ndarray]:
        routine, arrays = self._routine, list[np.ndarray]()
        for step, sources, buffer in zip(
            routine.steps, routine.sources, routine.buffers, strict=True
        ):
            whole = len(arrays) == len(routine.steps) - 1
            own = [
                length if whole or any(self._varies[x][axis] for x in sources) else 1
                for axis, length in enumerate(shape)
            ]
            strides = None if routine.widths[buffer] else (0,) * len(own)
            place = self._arena, self._offsets[buffer], strides
            arrays.append(np.ndarray(own, step.dtype, *place))
        return arrays
