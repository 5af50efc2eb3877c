"""Where a piece of an array lies in its grid of chunks."""

from __future__ import annotations

from contractile.contraction import Region, Shape


def cell_of(piece: Region, sides: Shape) -> tuple[tuple[int, ...], Region]:
    """Return the index of the chunk that holds a piece, and the piece's region in it.

    >>> cell_of(((12, 15),), (10,))
    ((1,), ((2, 5),))
    """
    spans = list(zip(piece, sides, strict=True))
    index = tuple([a // n for (a, _), n in spans])
    return index, tuple([(a % n, a % n + b - a) for (a, b), n in spans])
