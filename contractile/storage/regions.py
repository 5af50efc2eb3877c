"""Arithmetic on regions, each of which is a start and a stop for every axis."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from contractile.contraction import Region, Shape
from contractile.storage.base import extent


def whole(shape: Shape) -> Region:
    return tuple((0, length) for length in shape)


def volume(region: Region) -> int:
    return math.prod(extent(region))


def intersect(a: Region, b: Region) -> Region | None:
    """Return the region that both cover, or None if it is empty."""
    common = tuple(
        (max(p[0], q[0]), min(p[1], q[1])) for p, q in zip(a, b, strict=True)
    )
    return common if all(start < stop for start, stop in common) else None


def subtract(region: Region, holes: Sequence[Region]) -> list[Region]:
    """Cover what the holes leave of a region by disjoint ones. Holes may overlap."""
    if not volume(region):
        return []
    clipped = {intersect(region, hole) for hole in holes}
    return _sweep(region, [hole for hole in clipped if hole is not None])


def _sweep(region: Region, holes: list[Region]) -> list[Region]:
    """Walk along the first axis, extending each free cross-section while it lasts."""
    if not holes:
        return [region]
    if region in holes:
        return []
    first, last = region[0]
    waiting = sorted(holes, reverse=True)
    edges = sorted({first, last, *(edge for hole in holes for edge in hole[0])})
    active: list[Region] = []
    began: dict[Region, int] = {}
    left: list[Region] = []
    for edge in edges:
        active = [hole for hole in active if hole[0][1] > edge]
        while waiting and waiting[-1][0][0] == edge:
            active.append(waiting.pop())
        free = _sweep(region[1:], [hole[1:] for hole in active]) if edge < last else []
        continued = {section: began.pop(section, edge) for section in free}
        left += [((start, edge), *section) for section, start in began.items()]
        began = continued
    return sorted(left)


def within(part: Region, region: Region) -> tuple:
    """Return the index that views ``part`` in an array of ``region``, at any rank."""
    pairs = zip(part, region, strict=True)
    return (*(slice(a - origin, b - origin) for (a, b), (origin, _) in pairs), ...)


def cut(region: Region, steps: Shape) -> Iterator[Region]:
    """Yield the pieces of ``region`` on the grid of ``steps`` that starts at zero."""
    if not volume(region):
        return iter(())
    axes = [
        [
            (max(a, start), min(a + step, stop))
            for a in range(start // step * step, stop, step)
        ]
        for (start, stop), step in zip(region, steps, strict=True)
    ]
    return itertools.product(*axes)


def batches(region: Region, cells: Shape, limit: int) -> Iterator[Region]:
    """Cut ``region`` between cells into pieces of at most ``limit`` cells each."""
    if not volume(region):
        return
    spans = [
        (start // cell, -(-stop // cell))
        for (start, stop), cell in zip(region, cells, strict=True)
    ]
    steps: list[int] = []
    for start, stop in reversed(spans):
        steps.insert(0, max(1, min(stop - start, limit)))
        limit //= steps[0]
    starts = (range(a, b, step) for (a, b), step in zip(spans, steps, strict=True))
    for corner in itertools.product(*starts):
        yield tuple(
            (max(start, index * cell), min(stop, (index + step) * cell))
            for index, step, cell, (start, stop) in zip(
                corner, steps, cells, region, strict=True
            )
        )


def largest_divisor(length: int, most: int) -> int:
    """Return the longest side, up to ``most``, that cuts a length into equal parts.

    >>> largest_divisor(360, 100), largest_divisor(360, 1000)
    (90, 360)
    """
    return next(side for side in range(min(length, most), 0, -1) if not length % side)
