"""The order in which to walk a slice, and its division into cache-sized pieces."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product
from math import prod

import numpy as np

from contractile.contraction import Shape

Box = tuple[slice, ...]
Laid = tuple[Shape, Shape]
"""An array's shape and strides."""


def layouts(*arrays: np.ndarray) -> tuple[Laid, ...]:
    return tuple([(x.shape, x.strides) for x in arrays])


@dataclass(frozen=True)
class Walk:
    """Describes nested loops over arrays, slowest first, merging axes that allow it."""

    groups: tuple[Shape, ...]
    """The slice's axes in each loop."""
    shape: Shape
    reduced: tuple[bool, ...]
    strides: tuple[Shape, ...]
    """Each array's stride in bytes along each loop, or 0 where it is broadcast."""

    def fastest(self, array: int) -> int | None:
        steps = [(abs(step), n) for n, step in enumerate(self.strides[array]) if step]
        return min(steps)[1] if steps else None

    def crossing(self, run: int) -> set[int]:
        """Return the fastest loops of the arrays that are strided along ``run``."""
        found = {self.fastest(n) for n, steps in enumerate(self.strides) if steps[run]}
        return {n for n in found if n is not None and n != run}

    def permuted(self, order: Sequence[int]) -> Walk:
        return Walk(
            tuple(self.groups[n] for n in order),
            tuple(self.shape[n] for n in order),
            tuple(self.reduced[n] for n in order),
            tuple(tuple(steps[n] for n in order) for steps in self.strides),
        )

    @cached_property
    def axes(self) -> Shape:
        """The loops that are reduced."""
        return tuple(n for n, reduced in enumerate(self.reduced) if reduced)

    @cached_property
    def parallel(self) -> Shape:
        return tuple(n for n, reduced in enumerate(self.reduced) if not reduced)


class Viewer:
    """Gives an array one axis for each loop of a walk, of length 1 if it repeats."""

    def __init__(self, walk: Walk, number: int, laid: Laid, extra: Shape = ()) -> None:
        steps = walk.strides[number]
        pairs = zip(walk.shape, steps, strict=True)
        self._shape = (*(n if step else 1 for n, step in pairs), *extra)
        order = [axis for group in walk.groups for axis in group]
        rank = len(laid[0])
        order += [axis for axis in range(rank + len(extra)) if axis not in order]
        self._order = tuple(order)
        self._first = None
        if prod(laid[0]) * prod(extra) != prod(self._shape):
            self._first = tuple(slice(None if s else 1) for s in laid[1])

    def __call__(self, array: np.ndarray) -> np.ndarray:
        if self._first is not None:
            array = array[self._first]
        return array.transpose(self._order).reshape(self._shape, copy=False)


@lru_cache(maxsize=1024)
def plan_walk(arrays: tuple[Laid, ...], axes: Shape, *, counted: bool = False) -> Walk:
    """Order and join axes into loops. Reduced ones stay apart if ``counted``."""
    shape = [max(lengths) for lengths in zip(*(x for x, _ in arrays), strict=True)]
    strides = [
        [step if n > 1 else 0 for n, step in zip(*laid, strict=True)] for laid in arrays
    ]
    groups: list[Shape] = []
    for axis in _slowest_first(shape, strides):
        last = groups[-1][-1] if groups else None
        if (
            last is not None
            and (last in axes) == (axis in axes)
            and not (counted and axis in axes)
            and all(steps[last] == steps[axis] * shape[axis] for steps in strides)
        ):
            groups[-1] += (axis,)
        else:
            groups.append((axis,))
    if not groups:
        return Walk(((),), (1,), (False,), ((0,),) * len(arrays))
    return Walk(
        tuple(groups),
        tuple(prod(shape[axis] for axis in group) for group in groups),
        tuple(group[0] in axes for group in groups),
        tuple(tuple(steps[group[-1]] for group in groups) for steps in strides),
    )


def _slowest_first(shape: list[int], strides: list[list[int]]) -> list[int]:
    """Order the long axes. Arrays vote by size, and C order breaks ties."""
    sizes = [prod(n for n, s in zip(shape, x, strict=True) if s) for x in strides]
    order: list[int] = []
    for axis in (axis for axis, length in enumerate(shape) if length > 1):
        place = len(order)
        for earlier in reversed(range(len(order))):
            votes = [
                size if abs(x[axis]) > abs(x[order[earlier]]) else -size
                for size, x in zip(sizes, strides, strict=True)
                if x[axis] and x[order[earlier]]
            ]
            if sum(votes) > 0:
                place = earlier
            elif votes:
                break
        order.insert(place, axis)
    return order


def extents(
    shape: Shape, limit: int, wishes: Iterable[tuple[Sequence[int], int]] = ()
) -> Shape:
    """Return the sides of a piece of at most ``limit`` elements.

    Each wish is some axes, fastest first, and how many elements they should span. What
    is left goes to the last axes.
    """
    sides = [1] * len(shape)
    for axes, span in (*wishes, (range(len(shape))[::-1], limit)):
        for axis in axes:
            room = min(limit // prod(sides), span // prod(sides[n] for n in axes))
            wanted = min(shape[axis], sides[axis] * max(room, 1))
            if sides[axis] < wanted < shape[axis] and wanted > 64:
                wanted = max(sides[axis], wanted // 64 * 64)  # whole cache lines
            sides[axis] = wanted
    return tuple(sides)


def spans(length: int, side: int) -> list[slice]:
    return [slice(i, min(i + side, length)) for i in range(0, length, side)]


def boxes(shape: Shape, sides: Shape) -> Iterable[Box]:
    return product(*map(spans, shape, sides))


def aligned(array: np.ndarray, term: Shape, labels: Shape) -> np.ndarray:
    """View ``array`` with its axes in the order of ``labels``, ready to broadcast."""
    moved = array.transpose([term.index(label) for label in labels if label in term])
    return moved[(*(slice(None) if label in term else None for label in labels), ...)]
