"""Sources and targets over arrays that a task's process holds."""

from __future__ import annotations

import hashlib
from abc import abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import accumulate, product
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from contractile.contraction import Region, Shape
from contractile.kernels import copy
from contractile.kernels.workspace import memory_order
from contractile.storage import Source, Target, extent, intersect, slices
from contractile.storage.regions import batches, whole, within

Index = tuple[int, ...]

# A larger array takes long enough to hash that its job needs a job_id to resume.
_MOST_HASHED_BYTES = 2**28


def index_of(region: Region) -> tuple[Any, ...]:
    """Return the index that views a region, even at rank 0."""
    return (*slices(region), ...)


def bare_view(array: np.ndarray, term: Sequence[Hashable | None]) -> np.ndarray:
    """View the diagonal of each repeated label, without the axes that have none."""
    if None in term:
        array = array[(*[0 if x is None else slice(None) for x in term], ...)]
        term = [x for x in term if x is not None]
    if len(set(term)) == len(term):
        return array
    strides = dict.fromkeys(term, 0)
    for label, stride in zip(term, array.strides, strict=True):
        strides[label] += stride
    shape = [array.shape[term.index(label)] for label in strides]
    return as_strided(array, shape, list(strides.values()), writeable=False)


def read_block(source: Source, region: Region) -> np.ndarray:
    block = np.empty(extent(region), source.dtype)
    if block.size:
        source.read(region, block)
    return block


class Grid:
    """The blocks of an array with Dask's ``chunks``."""

    def __init__(self, chunks: Sequence[Sequence[int]]) -> None:
        self.chunks = chunks
        self.marks = [list(accumulate(axis, initial=0)) for axis in chunks]
        self.shape = tuple(marks[-1] for marks in self.marks)

    def __iter__(self) -> Iterator[Index]:
        return product(*(range(len(marks) - 1) for marks in self.marks))

    def region(self, index: Index) -> Region:
        return tuple((m[n], m[n + 1]) for m, n in zip(self.marks, index, strict=True))

    def touching(self, region: Region) -> Iterator[Index]:
        """Yield the blocks that hold some of ``region``."""
        return product(
            *(
                [
                    n
                    for n in range(
                        bisect_right(marks, start) - 1, bisect_left(marks, stop)
                    )
                    if marks[n] < marks[n + 1]
                ]
                for marks, (start, stop) in zip(self.marks, region, strict=True)
            )
        )


class Viewable(Source):
    """A source that can give a region without copying it."""

    portable = False
    read_rate = 5e9
    request_seconds = 1e-8

    @abstractmethod
    def view(self, region: Region) -> np.ndarray | None:
        """View a region, or return None if it is not all in one array."""

    def fingerprint(self) -> str | None:
        if prod(self.shape) * self.dtype.itemsize > _MOST_HASHED_BYTES:
            return None
        digest = hashlib.sha256()
        for region in batches(whole(self.shape), (1,) * len(self.shape), 2**16):
            piece = np.empty(extent(region), self.dtype)
            self.read(region, piece)
            digest.update(piece.data)
        return f"values {digest.hexdigest()}"


class ArraySource(Viewable):
    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.shape, self.dtype = array.shape, array.dtype.newbyteorder("=")
        self.chunks = (1,) * array.ndim
        self.order = tuple(memory_order(array))

    def view(self, region: Region) -> np.ndarray:
        return self.array[index_of(region)]

    def read(self, region: Region, out: np.ndarray) -> None:
        copy(out, self.view(region))


class BlockSource(Viewable):
    """Some or all of an array's blocks."""

    def __init__(
        self, grid: Grid, dtype: np.dtype, blocks: Mapping[Index, np.ndarray]
    ) -> None:
        self.grid, self._blocks = grid, blocks
        self.shape, self.dtype = grid.shape, dtype.newbyteorder("=")
        self.chunks = (1,) * len(self.shape)
        first = next(iter(blocks.values()), None)
        rank = len(self.shape)
        self.order = tuple(range(rank) if first is None else memory_order(first))

    @property
    def arrays(self) -> list[np.ndarray]:
        return list(self._blocks.values())

    def view(self, region: Region) -> np.ndarray | None:
        index: list[int] = []
        for marks, (start, stop) in zip(self.grid.marks, region, strict=True):
            n = bisect_right(marks, start) - 1
            if stop > marks[n + 1]:
                return None
            index.append(n)
        return self._part_of(tuple(index), region)

    def read(self, region: Region, out: np.ndarray) -> None:
        for index in self.grid.touching(region):
            if (part := intersect(self.grid.region(index), region)) is not None:
                copy(out[within(part, region)], self._part_of(index, part))

    def _part_of(self, index: Index, part: Region) -> np.ndarray:
        """View a region that lies in this block."""
        axes = zip(self.grid.marks, index, part, strict=True)
        local: list[Any] = [slice(a - x[n], b - x[n]) for x, n, (a, b) in axes]
        return self._blocks[index][(*local, ...)]


def delivered(
    grid: Grid, dtype: np.dtype, indices: Sequence[Index], *blocks: Any
) -> BlockSource:
    """Make a source of blocks from Dask, checking that they are as their array says."""
    checked = {
        index: checked_block(block, index, extent(grid.region(index)), dtype)
        for index, block in zip(indices, blocks, strict=True)
    }
    return BlockSource(grid, dtype, checked)


def checked_block(
    block: Any, index: Index, shape: Shape, dtype: np.dtype
) -> np.ndarray:
    """Return a block from Dask as an array, or raise unless it is such an array."""
    plain = isinstance(block, np.ndarray | np.generic | int | float | complex)
    if not plain or isinstance(block, np.ma.MaskedArray):
        kind = "masked" if plain else f"{type(block).__module__}.{type(block).__name__}"
        raise TypeError(f"an operand has {kind} blocks, which are not supported")
    require_dtype(np.result_type(np.asarray(block)), dtype)
    array = np.asarray(block, dtype.newbyteorder("="))
    if array.shape != shape:
        raise ValueError(
            f"block {index} of a Dask operand has shape {array.shape}, "
            f"but its chunks say {shape}"
        )
    return array


def require_dtype(found: np.dtype, claimed: np.dtype) -> None:
    if found != claimed and not np.can_cast(found, claimed, "same_kind"):
        raise TypeError(
            f"a Dask operand has blocks of {found}, but its dtype says {claimed}"
        )


class ArrayTarget(Target):
    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.shape, self.dtype, self.cells = array.shape, array.dtype, (1,) * array.ndim

    def write(self, region: Region, values: np.ndarray) -> None:
        copy(self.array[index_of(region)], values)
