"""The loop nest for a layout, reduced to the facts that code is specialised on."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import Literal, NamedTuple

import numpy as np

from contractile.contraction import Shape
from contractile.kernels.llvm.bodies import Body
from contractile.kernels.numpy.pieces import Walk

SHORT = 16
"""The longest axis that is unrolled."""
_SHORT_STRIDE = 512  # In elements. A longer stride comes from some long axis.
_TILE_BYTES = 512


class Loop(NamedTuple):
    """Describes one loop. A length or stride that is None is passed at run time."""

    reduced: bool
    length: int | None
    strides: tuple[int | None, ...]
    """For each array, in bytes. The last array stands for the flat index."""


class Reduction(NamedTuple):
    name: Literal["sum", "min", "max", "var", "argmin", "argmax"]
    skip_nan: bool

    @property
    def passes(self) -> int:
        return 1 if self.name in ("sum", "min", "max") else 2


@dataclass(frozen=True)
class Nest:
    body: Body
    reduction: Reduction | None
    dtypes: tuple[np.dtype, ...]
    """The dtypes of the inputs, and then of the output or the state."""
    inputs: int
    outer: tuple[Loop, ...]
    inner: tuple[Loop, ...]
    """What the lanes of a vector run over: one long loop, or all of some short ones.
    Either all are reduced or none."""
    pieced: bool = False
    """Whether the long loops go a piece at a time, to stay in the cache."""

    @property
    def is_tile(self) -> bool:
        return self.inner[0].length is not None


def arrange(
    walk: Walk, sizes: Shape, two_passes: bool
) -> tuple[list[int | None], list[Loop], int]:
    """Order a walk's loops for generated code.

    Returns each loop's number in the walk, the loops, and how many of them are inner.

    ``sizes`` are the arrays' itemsizes. A loop without a number has length 1.
    """
    short = _short_loops(walk, sizes)
    inner = _tile(walk, short, max(sizes)) or [_vector_loop(walk)]
    # If an array is not contiguous along the inner loop, put its fastest loop next, so
    # that its cache lines are used up while they are loaded.
    across = set() if short else walk.crossing(inner[0])
    rest = (n for n in range(len(walk.shape)) if n not in inner)
    outer: list[int | None] = [*sorted(rest, key=lambda n: n in across)]
    unknown = (None,) * (len(sizes) + 1)
    loops = []
    for n in outer:
        assert n is not None
        if n in short:
            strides = (*(steps[n] for steps in walk.strides[:-1]), None)
            loops.append(Loop(walk.reduced[n], walk.shape[n], strides))
        else:
            loops.append(Loop(walk.reduced[n], None, unknown))
    # Always have a parallel loop, so that a slice of one row needs no code of its own.
    spare = [False] * all(x.reduced for x in loops)
    spare += [True] * (two_passes and not walk.axes)
    for reduced in spare:
        outer.insert(0, None)
        loops.insert(0, Loop(reduced, None, unknown))
    for n in inner:
        steps = [(x[n], size) for x, size in zip(walk.strides, sizes, strict=False)]
        known = [x if n in short or x in (0, size) else None for x, size in steps]
        length = walk.shape[n] if n in short else None
        loops.append(Loop(walk.reduced[n], length, (*known, None)))
    return [*outer, *inner], loops, len(inner)


def _short_loops(walk: Walk, sizes: Shape) -> list[int]:
    """Return the last loops with short lengths and strides, but never the first."""
    short: list[int] = []
    for n in range(len(walk.shape) - 1, 0, -1):
        steps = zip(walk.strides, sizes, strict=False)
        if walk.shape[n] > SHORT or any(
            x[n] % size or abs(x[n]) > _SHORT_STRIDE * size for x, size in steps
        ):
            break
        short.insert(0, n)
    return short


def _tile(walk: Walk, short: list[int], itemsize: int) -> list[int]:
    """Choose the loops to map to lanes. Parallel ones need no adding across lanes."""
    loops = [n for n in short if not walk.reduced[n]] or short
    while len(loops) > 1 and (
        prod(walk.shape[n] for n in loops) * max(itemsize, 8) > _TILE_BYTES
    ):
        loops = loops[1:]
    return loops


def _vector_loop(walk: Walk) -> int:
    last = len(walk.shape) - 1
    if walk.shape[last] >= SHORT // 2:
        return last
    return max(range(last + 1), key=lambda n: (min(walk.shape[n], 4 * SHORT), n))
