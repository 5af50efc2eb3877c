"""What a mask picks from a slice, with the place of each in C order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from contractile.contraction import Region
from contractile.kernels.numpy.pieces import boxes

_PIECE = 2**16


def workspace_bytes(points: int) -> int:
    return 64 * min(points, _PIECE)


def picked(
    region: Region, sizes: Sequence[int], mask: np.ndarray, *values: np.ndarray
) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield the flat indices that each piece picks, and any values there."""
    sides: list[int] = []
    # Pieces bound the indices that are found at once, and copies of the mask.
    few = mask.flags.c_contiguous and np.count_nonzero(mask) <= _PIECE
    room = mask.size if few else _PIECE
    for length in reversed(mask.shape):
        sides.insert(0, max(1, min(length, room)))
        room //= sides[0]
    for box in boxes(mask.shape, tuple(sides)):
        piece = mask[box]
        rest = np.flatnonzero(piece)
        if not len(rest):
            continue
        index, step = np.zeros(len(rest), np.int64), 1
        flat = [x[box].flat[rest] for x in values]
        for axis in reversed(range(mask.ndim)):
            rest, place = np.divmod(rest, piece.shape[axis])
            place += region[axis][0] + (box[axis].start or 0)
            index += place * step
            step *= sizes[axis]
        yield index, *flat
