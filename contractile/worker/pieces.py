"""Pieces of Dask's blocks: cutting one, and reading an array from those that arrive."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from contractile.buffers import allocate
from contractile.contraction import Region, Shape
from contractile.kernels import copy
from contractile.storage import extent, intersect
from contractile.storage.regions import within
from contractile.worker.arrays import BlockSource, Grid, Index, checked_block


def cut_piece(
    block: Any, index: Index, shape: Shape, dtype: np.dtype, part: tuple[Any, ...]
) -> np.ndarray:
    """Copy a part of a block. A view would keep the whole block in memory."""
    values = checked_block(block, index, shape, dtype)[part]
    piece = allocate(values.shape, values.dtype)
    copy(piece, values)
    return piece


class PieceSource(BlockSource):
    """An array of which a task holds some parts of some blocks."""

    def __init__(
        self,
        grid: Grid,
        dtype: np.dtype,
        pieces: Mapping[Index, Sequence[tuple[Region, np.ndarray]]],
    ) -> None:
        super().__init__(grid, dtype, {n: x[0][1] for n, x in pieces.items()})
        self._pieces = pieces

    def _part_of(self, index: Index, part: Region) -> np.ndarray:
        for held, values in self._pieces[index]:
            if intersect(part, held) == part:
                return values[within(part, held)]
        raise KeyError(f"the task was not given {part} of block {index}")


def from_pieces(
    grid: Grid, dtype: np.dtype, places: Sequence[tuple[Index, Region]], *values: Any
) -> PieceSource:
    """Make a source of blocks and pieces from Dask, each with its block and region."""
    pieces = defaultdict(list)
    for (index, region), each in zip(places, values, strict=True):
        array = checked_block(each, index, extent(region), dtype)
        pieces[index].append((region, array))
    return PieceSource(grid, dtype, dict(pieces))
