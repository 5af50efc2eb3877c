"""Evaluating the maps that lie beneath a virtual node, as that node is read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import isqrt

import numpy as np
from numpy.lib.stride_tricks import as_strided

from contractile.contraction import Region
from contractile.ir import Node
from contractile.ir.formula import Formula, Places
from contractile.kernels import Backend, Workspace
from contractile.partition.request import Layout
from contractile.partition.virtual.base import (
    Virtual,
    VirtualRead,
    piece_bytes,
    pieces,
    values_of,
)
from contractile.storage.regions import volume, within

_MOST_REPEATS = 256


@dataclass(frozen=True)
class MapRead(VirtualRead):
    """Evaluates a formula, which may also just transpose or repeat one operand."""

    formula: Formula
    places: tuple[Places, ...]
    """For each operand, the axes of the result that its own lie along."""
    backend: Backend

    def layout(
        self, node: Node, operands: Sequence[Node], layouts: Sequence[Layout]
    ) -> Layout:
        """The result takes its chunks and its order from the largest operand."""
        formula, width = self.formula, node.dtype.itemsize
        backend = self.backend.for_formula(formula)
        loaded = [
            backend if backend.load_bytes else None,
            *(x.backend for x in layouts),
        ]
        number = max(
            range(len(operands)), key=lambda n: (operands[n].size, layouts[n].spread)
        )
        largest, places, chunks = layouts[number], self.places[number], [1] * node.ndim
        for place, chunk in zip(places, largest.chunks, strict=True):
            if place is not None:
                chunks[place] = chunk
        along = dict(zip(places, largest.pieces, strict=False))
        lying = (places[x] for x in largest.order)
        met = dict.fromkeys(x for x in lying if x is not None)
        # The bytes of each operand that are read for one byte of the result.
        shares = [
            min(1.0, x.size / node.size) * x.dtype.itemsize / width for x in operands
        ]
        pairs = list(zip(shares, layouts, strict=True))
        seconds = backend.element_seconds(formula) / width
        overhead = backend.formula_bytes(formula, node.size)
        overhead += sum(
            piece_bytes(x, largest, self.backend.piece_points) for x in operands
        )
        return replace(
            largest,
            dtype=node.dtype,
            order=(*(n for n in range(node.ndim) if n not in met), *met),
            repeats=tuple(n for n in range(node.ndim) if n not in met),
            streams=0,
            concurrent=any(x.concurrent for x in layouts),
            chunks=tuple(chunks),
            pieces=tuple(along.get(n, 1) for n in range(node.ndim)),
            overhead=overhead + max(x.overhead for x in layouts),
            read_rate=1 / (seconds + sum(share / x.read_rate for share, x in pairs)),
            spread=sum(share * x.spread for share, x in pairs),
            fetched=sum(share * x.fetched for share, x in pairs),
            copies=sum(x.copies for x in layouts),
            backend=next(filter(None, loaded), None),
        )

    def needs(self, region: Region) -> Iterator[tuple[int, Region]]:
        for n, places in enumerate(self.places):
            yield n, tuple((0, 1) if x is None else region[x] for x in places)

    def read(
        self, of: Virtual, region: Region, out: np.ndarray, room: Workspace
    ) -> None:
        long = [[x for x in places if x is not None] for places in self.places]
        # A diagonal is read as the square, or cube, around it.
        diagonal = any(len(set(x)) < len(x) for x in long)
        points = (
            isqrt(isqrt(self.backend.piece_points))
            if diagonal
            else self.backend.piece_points
        )
        for piece in self._pieces(of, region, points):
            arrays = [
                _aligned(values_of(of.sources[n], part, room, n), places, len(region))
                for (n, part), places in zip(
                    self.needs(piece), self.places, strict=True
                )
            ]
            target = out[within(piece, region)]
            self.backend.evaluate(self.formula, arrays, target, room)

    def _pieces(self, of: Virtual, region: Region, points: int) -> Iterator[Region]:
        """Cut a region into pieces. Short axes along which the largest operand repeats
        are left whole, since it would be read again for each part of them."""
        _, places = max(
            zip(self.needs(region), self.places, strict=True),
            key=lambda pair: volume(pair[0][1]),
        )
        once = tuple(x if n in places else (0, 1) for n, x in enumerate(region))
        repeats = volume(region) // volume(once)
        if repeats > _MOST_REPEATS:
            yield from pieces(of, region, points)
            return
        for piece in pieces(of, once, max(1, points // repeats)):
            yield tuple(x if n in places else region[n] for n, x in enumerate(piece))


def _aligned(array: np.ndarray, places: Places, rank: int) -> np.ndarray:
    """View an operand with its axes in their places, ready to broadcast. Two axes in
    one place give their diagonal."""
    shape, strides = [1] * rank, [0] * rank
    for place, length, stride in zip(places, array.shape, array.strides, strict=True):
        if place is not None:
            shape[place] = length
            strides[place] += stride
    return as_strided(array, shape, strides, writeable=False)
