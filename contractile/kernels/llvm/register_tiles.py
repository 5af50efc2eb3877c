"""A stack of matrix products in LLVM's assembly, a tile of registers at a time.

Vectors run along the result's rows. The left factor is read an element at a time, as a
rule where it lies. A block of the right one is first packed into panels as wide as a
tile, unless it is used too seldom to repay that. A complex matrix is read as a real one
twice as wide, with separate sums for the left factor's real and imaginary parts.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Literal, NamedTuple

import numpy as np

from contractile.kernels.llvm.bodies import part_dtype
from contractile.kernels.llvm.frames import Frame
from contractile.kernels.llvm.transposes import mirror, transposed
from contractile.kernels.llvm.vectors import (
    LINE,
    Integer,
    Vector,
    element_type,
    filled,
    literal,
)
from contractile.kernels.processor import Processor

BLOCK_TERMS = 256
_ROWS_AT_ONCE = 8


class RegisterTile(NamedTuple):
    """Holds the parameters that a generated product is specialised on."""

    dtype: np.dtype
    height: int
    width: int
    """The columns of a tile, or 0 if there is no whole tile and ``rest`` has all."""
    rest: int
    """The columns after the last whole tile."""
    packing: Literal["none", "rows", "columns", "elements"]
    """How the right factor is packed, named by what is contiguous in it."""
    dense: tuple[bool, bool]
    """Whether the rows of the left factor, and of the result, are contiguous."""
    depth: int
    """The number of loops over the stack of matrices."""
    half: bool
    """Whether the result is symmetric, so that its lower triangle is mirrored."""
    gathers: bool
    """Whether each tile's part of the left factor, which lies by columns, is copied.
    Columns that lie pages apart would not stay in the cache from panel to panel."""


def assembly(tiling: RegisterTile, processor: Processor) -> str:
    """Write a function that multiplies each pair of matrices of two stacks.

    Its arguments are whether to add; the factors, the result and room for a block; m, n
    and k; a block's n and k; each matrix's two strides; and the stack.
    """
    code = Frame()
    _Writer(code, tiling, processor.register_bytes // tiling.dtype.itemsize).write()
    return code.text(processor)


def padded(columns: int) -> int:
    return 1 << (columns - 1).bit_length()


class _Piece(NamedTuple):
    """The columns of a tile that one register holds."""

    start: int
    columns: int


class _Writer:
    def __init__(self, code: Frame, tiling: RegisterTile, lanes: int) -> None:
        self.code, self.tiling, self.lanes = code, tiling, lanes
        self.real, self.item = part_dtype(tiling.dtype), tiling.dtype.itemsize
        self.parts = self.item // self.real.itemsize
        self.adds = code.integer("icmp ne", code.argument(), 0)
        *self.origins, self.room = code.arguments(4, "ptr")
        self.m, self.n, self.k, self.block_n, self.block_k = code.arguments(5)
        strides: list[list[Integer]] = [[*code.arguments(2)] for _ in range(3)]
        self.a, self.b, self.c = strides
        dense = tiling.dense[0], tiling.packing in ("none", "rows"), tiling.dense[1]
        for each, is_dense in zip(strides, dense, strict=True):
            each[1] = self.item if is_dense else each[1]

    def write(self) -> None:
        code = self.code
        packed = code.local("ptr")
        code.store("ptr", "null", packed)
        with code.stack(self.origins, self.tiling.depth) as (a, b, c):
            self._product(a, b, c, packed)
            if self.tiling.half:
                mirror(code, c, self.m, self.c, self.item)

    def _product(self, a: str, b: str, c: str, packed: str) -> None:
        code, tiling = self.code, self.tiling
        with (
            code.loop(self.n, self.block_n) as column,
            code.loop(self.k, self.block_k) as term,
        ):
            columns = code.least(code.integer("sub", self.n, column), self.block_n)
            terms = code.least(code.integer("sub", self.k, term), self.block_k)
            b = code.along(code.along(b, self.b[0], term), self.b[1], column)
            a, c = code.along(a, self.a[1], term), code.along(c, self.c[1], column)
            if tiling.packing != "none":
                self._pack_block(b, columns, terms, packed)
            adds = code.value(f"or i1 {self.adds}, {code.integer('icmp ne', term, 0)}")
            last = code.integer("sub", self.m, 1)
            bottom = code.integer("add", column, columns) if tiling.half else self.m
            with code.loop(bottom, tiling.height) as top:
                # Rows past the end repeat the last row.
                rows = [
                    code.least(code.integer("add", top, n), last)
                    for n in range(tiling.height)
                ]
                left = [code.along(a, self.a[0], row) for row in rows]
                if tiling.gathers:
                    left = self._gathered(left, top, terms)
                for start, pieces in self._panels(columns):
                    corner = code.along(c, self.c[1], start)
                    places = [code.along(corner, self.c[0], row) for row in rows]
                    with self._if_needed(top, code.integer("add", column, start)):
                        sums = self._sums(left, b, start, pieces, terms, places)
                        self._put(sums, places, pieces, adds)

    def _gathered(self, left: list[str], top: str, terms: str) -> list[str]:
        code, height = self.code, len(left)
        room = code.local(element_type(self.real), BLOCK_TERMS * height * self.parts)
        inside = code.integer("icmp sle", code.integer("add", top, height), self.m)
        outside = code.value(f"xor i1 {inside}, true")
        for case, rows, count in ((inside, left[:1], height), (outside, left, 1)):
            with code.when(case), code.loop(terms) as term:
                place = code.along(room, height * self.item, term)
                code.prefetch(code.at(code.along(left[-1], self.a[1], term), LINE))
                for n, row in enumerate(rows):
                    x = self._load(code.along(row, self.a[1], term), count)
                    code.store(x.type, x.name, code.at(place, n * self.item))
        return [code.at(room, n * self.item) for n in range(height)]

    def _if_needed(self, top: str, column: str) -> AbstractContextManager[object]:
        """Skip the tiles of a symmetric result that lie wholly below the diagonal."""
        if not (self.tiling.half and self.tiling.width):
            return nullcontext()
        end = self.code.integer("add", column, self.tiling.width)
        return self.code.when(self.code.integer("icmp slt", top, end))

    def _panels(self, columns: str) -> Iterator[tuple[Integer, list[_Piece]]]:
        """Emit the loop over whole panels, yielding in it and again for the rest."""
        code, width, rest = self.code, self.tiling.width, self.tiling.rest

        def pieces(count: int) -> list[_Piece]:
            starts = range(0, count, self.lanes)
            return [_Piece(n, min(self.lanes, count - n)) for n in starts]

        if not width:
            yield 0, pieces(rest)
            return
        whole = code.integer("sub", columns, code.integer("urem", columns, width))
        with code.loop(whole, width) as start:
            yield start, pieces(width)
        if rest:
            with code.when(code.integer("icmp slt", whole, columns)):
                yield whole, pieces(rest)

    def _panel(
        self, start: Integer, pieces: list[_Piece], terms: str
    ) -> tuple[str, int]:
        """Return where a panel is packed, and the bytes of its rows."""
        row = (pieces[-1].start + padded(pieces[-1].columns)) * self.item
        before = self.code.integer("mul", start, terms)
        return self.code.along(self.room, self.item, before), row

    def _pack_block(self, b: str, columns: str, terms: str, packed: str) -> None:
        """Pack a block of the right factor, unless it was the last to be packed."""
        code = self.code
        size = code.integer("add", code.integer("shl", columns, 32), terms)
        known = code.local("i64")
        code.entry.append(f"store i64 0, ptr {known}")
        moved = code.value(f"icmp ne ptr {b}, {code.load('ptr', packed)}")
        resized = code.integer("icmp ne", size, code.load("i64", known))
        with code.when(code.value(f"or i1 {moved}, {resized}")):
            code.store("ptr", b, packed)
            code.store("i64", size, known)
            for first, count in self._few_at_once(terms):
                for start, pieces in self._panels(columns):
                    source = code.along(b, self.b[0], first)
                    source = code.along(source, self.b[1], start)
                    panel, row = self._panel(start, pieces, terms)
                    panel = code.along(panel, row, first)
                    self._pack(source, panel, row, pieces, count)

    def _few_at_once(self, terms: str) -> Iterator[tuple[Integer, str]]:
        """Loop over a few rows at once, since the processor prefetches only a few."""
        code = self.code
        if self.tiling.packing != "rows":
            yield 0, terms
            return
        with code.loop(terms, _ROWS_AT_ONCE) as first:
            yield first, code.least(code.integer("sub", terms, first), _ROWS_AT_ONCE)

    def _pack(
        self, source: str, panel: str, row: int, pieces: list[_Piece], terms: str
    ) -> None:
        code, lanes = self.code, self.lanes

        def put(x: Vector, term: Integer, start: Integer, count: int) -> None:
            place = code.along(code.along(panel, row, term), self.item, start)
            wide, real = padded(count) * self.parts, count * self.parts
            order = [n if n < real else x.lanes for n in range(wide)]
            x = code.shuffle(x, order, filled(0, x))
            code.store(x.type, x.name, place)

        def turn_over(start: Integer, count: int) -> None:
            with code.loop(done, lanes) as first:
                at = code.along(code.along(source, self.item, first), self.b[1], start)
                columns = (code.along(at, self.b[1], n) for n in range(count))
                read = [self._load(column, lanes) for column in columns]
                read += [filled(0, read[0])] * (lanes - count)
                for n, x in enumerate(transposed(code, read)):
                    put(x, code.integer("add", first, n), start, count)

        done: Integer = 0
        if self.tiling.packing == "columns":
            done = code.integer("and", terms, -lanes)
            full, rest = divmod(pieces[-1].start + pieces[-1].columns, lanes)
            if full:
                with code.loop(str(full * lanes), lanes) as start:
                    turn_over(start, lanes)
            if rest:
                turn_over(full * lanes, rest)
        with code.loop(code.integer("sub", terms, done)) as iteration:
            term = code.integer("add", done, iteration)
            for piece in pieces:
                at = code.along(source, self.b[0], term)
                at = code.along(at, self.b[1], piece.start)
                put(self._load(at, piece.columns, self.b[1]), term, *piece)

    def _load(self, address: str, count: int, step: Integer | None = None) -> Vector:
        """Load ``count`` elements as a vector of real numbers."""
        x = Vector("", self.real, count * self.parts)
        if step in (None, self.item):
            return x._replace(name=self.code.load(x.type, address))
        kind, offsets = element_type(self.real), range(0, self.item, self.real.itemsize)
        places = [self.code.along(address, step or 0, n) for n in range(count)]
        each = [
            self.code.load(kind, self.code.at(at, n)) for at in places for n in offsets
        ]
        return self.code.packed(each, self.real)

    def _sums(
        self,
        left: list[str],
        b: str,
        start: Integer,
        pieces: list[_Piece],
        terms: str,
        places: list[str],
    ) -> list[list[Vector]]:
        """Emit a tile's loop, and return its sum for each row and each piece."""
        code, packs = self.code, self.tiling.packing != "none"
        counts = [padded(x.columns) if packs else x.columns for x in pieces]
        right: tuple[str, Integer] = code.along(b, self.item, start), self.b[0]
        right = self._panel(start, pieces, terms) if packs else right
        likes = [Vector("", self.real, n * self.parts) for n in counts]
        cells = [
            [[code.local(x.type) for x in likes] for _ in range(self.parts)]
            for _ in left
        ]
        for each in (x for row in cells for x in row):
            for cell, like in zip(each, likes, strict=True):
                code.store(like.type, "zeroinitializer", cell)
        if self.tiling.dense[1]:
            for place in places:
                for offset in range(0, sum(counts) * self.item, LINE):
                    code.prefetch(code.at(place, offset))
        with code.loop(terms) as term:
            at = code.along(*right, term)
            ys = [
                self._load(code.at(at, piece.start * self.item), count)
                for piece, count in zip(pieces, counts, strict=True)
            ]
            step = len(left) * self.item if self.tiling.gathers else self.a[1]
            if not self.tiling.gathers:
                code.prefetch(self._ahead(left[0], term))
            for address, row in zip(left, cells, strict=True):
                address = code.along(address, step, term)
                for part, each in enumerate(row):
                    self._add(code.at(address, part * self.real.itemsize), ys, each)
        return [
            [
                self._joined(
                    [x._replace(name=code.load(x.type, y[n])) for y in row], piece
                )
                for n, (x, piece) in enumerate(zip(likes, pieces, strict=True))
            ]
            for row in cells
        ]

    def _ahead(self, corner: str, term: str) -> str:
        """Return the address in the left factor to prefetch for a later tile."""
        code, height = self.code, self.tiling.height
        if not self.tiling.dense[0]:
            return code.at(code.along(corner, self.a[1], term), LINE)
        row = code.integer("add", code.integer("and", term, 7), 2 * height)
        at = code.along(corner, self.a[0], row)
        return code.along(at, self.item, code.integer("and", term, -8))

    def _add(self, address: str, ys: Sequence[Vector], cells: Sequence[str]) -> None:
        code = self.code
        scalar = code.load(element_type(self.real), address)
        for y, cell in zip(ys, cells, strict=True):
            x = code.splat(scalar, self.real, y.lanes)
            old = y._replace(name=code.load(y.type, cell))
            new = code.intrinsic(f"fmuladd.{y.suffix}", y.type, x, y, old)
            code.store(y.type, new, cell)

    def _joined(self, sums: list[Vector], piece: _Piece) -> Vector:
        code, x = self.code, sums[0]
        if self.parts == 2:
            swapped = code.shuffle(sums[1], [n ^ 1 for n in range(x.lanes)])
            signs = literal([-1, 1] * (x.lanes // 2), self.real)
            x = code.apply("add", x, code.apply("multiply", swapped, signs))
        return code.shuffle(x, range(piece.columns * self.parts))

    def _put(
        self,
        sums: list[list[Vector]],
        places: list[str],
        pieces: list[_Piece],
        adds: str,
    ) -> None:
        code, step = self.code, self.c[1]
        spots = [
            (code.along(place, step, piece.start), piece.columns, x)
            for place, row in zip(places, sums, strict=True)
            for piece, x in zip(pieces, row, strict=True)
        ]

        def put(values: list[Vector]) -> None:
            for (at, count, _), x in zip(spots, values, strict=True):
                if step == self.item:
                    code.store(x.type, x.name, at)
                    continue
                for n in range(count):
                    lanes = range(n * self.parts, (n + 1) * self.parts)
                    code.store_lanes(x, lanes, code.along(at, step, n))

        # Load all before storing any, since the last row may be repeated.
        with code.when(adds):
            put([code.apply("add", self._load(*x[:2], step), x[2]) for x in spots])
        with code.when(code.value(f"xor i1 {adds}, true")):
            put([x for *_, x in spots])
