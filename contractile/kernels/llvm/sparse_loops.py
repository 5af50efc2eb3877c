"""Generated loops over the entries of a piece of a sparse matrix.

The source has checked the offsets and the indices, so the loops use them as they are.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

import numpy as np

from contractile.ir.entries import Entries
from contractile.kernels.llvm.frames import Frame
from contractile.kernels.llvm.loading import compiled
from contractile.kernels.llvm.vectors import (
    INDEX,
    Integer,
    Vector,
    element_type,
    filled,
)
from contractile.kernels.processor import Processor

# So many sums are under way at once, since each addition takes several cycles.
_CHAINS = 4
_LANES = 8


class Product(NamedTuple):
    """What a loop that multiplies by a table is compiled for."""

    indices: np.dtype
    values: np.dtype
    """That of the entries, and of the table that they multiply."""
    sums: np.dtype
    result: np.dtype
    width: int
    """The number of columns that one call does."""
    scatters: bool


class Fold(NamedTuple):
    """What a loop that combines entries into a flat table is compiled for."""

    indices: np.dtype
    values: np.dtype
    result: np.dtype
    ufunc: str
    places: str
    """Whether a line's entries go to "one" place, or to "strided" or "listed" ones."""


def multiply(
    subject: Product, piece: Entries, factor: np.ndarray, table: np.ndarray
) -> None:
    """Add the product to the table's first ``width`` columns."""
    tables = (n for x in (factor, table) for n in (x.ctypes.data, x.strides[0]))
    compiled(_product, subject)(array("q", [*_arguments(piece, piece.lines), *tables]))


def fold(
    subject: Fold,
    piece: Entries,
    lines: np.ndarray,
    across: np.ndarray | int,
    table: np.ndarray,
) -> None:
    """Combine each entry into the table at ``lines[line] + across[index]``.

    ``across`` may be a stride instead.
    """
    addresses = (
        across if isinstance(across, int) else across.ctypes.data,
        table.ctypes.data,
    )
    compiled(_fold, subject)(array("q", [*_arguments(piece, lines), *addresses]))


def _arguments(piece: Entries, lines: np.ndarray) -> list[int]:
    arrays = lines, piece.starts, piece.indices, piece.values
    assert all(x.flags.c_contiguous for x in arrays)
    assert lines.dtype == piece.starts.dtype == INDEX
    return [len(lines), *(x.ctypes.data for x in arrays)]


class _Code(Frame):
    """A function whose first arguments are a piece."""

    def __init__(self, indices: np.dtype, values: np.dtype) -> None:
        super().__init__()
        self._dtypes = indices, values
        self._lines = self.argument()
        self._arrays = self.arguments(4, "ptr")

    @contextmanager
    def each_line(self) -> Iterator[tuple[str, str, str]]:
        """Yield a line's position, the number of its first entry, and its length."""
        positions, starts = self._arrays[:2]
        with self.loop(self._lines) as line:
            start = self.number(starts, line)
            stop = self.number(starts, self.integer("add", line, 1))
            yield self.number(positions, line), start, self.integer("sub", stop, start)

    @contextmanager
    def each_entry(self, start: str, count: str, step: int = 1) -> Iterator[str]:
        with self.loop(count, step) as n:
            yield self.integer("add", start, n)

    def split(self, start: str, count: str, step: int) -> tuple[str, str, str]:
        """Count the entries in whole steps. Then return the rest's start and count."""
        whole = self.integer("and", count, -step)
        return (
            whole,
            self.integer("add", start, whole),
            self.integer("sub", count, whole),
        )

    def number(self, address: str, n: Integer) -> str:
        return self.load("i64", self.along(address, INDEX.itemsize, n))

    def index(self, entry: str) -> str:
        dtype = self._dtypes[0]
        at = self.along(self._arrays[2], dtype.itemsize, entry)
        index = self.load(element_type(dtype), at)
        return index if dtype == INDEX else self.value(f"zext i32 {index} to i64")

    def stored(self, entry: str, dtype: np.dtype, lanes: int = 1) -> Vector:
        """Load the values of some entries, and cast them."""
        stored = self._dtypes[1]
        at = self.along(self._arrays[3], stored.itemsize, entry)
        return self.cast(self.vector(at, stored, lanes), dtype)

    def vector(self, address: str, dtype: np.dtype, lanes: int) -> Vector:
        like = Vector("", dtype, lanes)
        return like._replace(name=self.load(like.type, address))

    def put(self, x: Vector, address: str) -> None:
        self.store(x.type, x.name, address)

    def cell(self, first: Vector) -> str:
        """Return the address of a variable, which LLVM keeps in registers."""
        self.put(first, address := self.local(first.type))
        return address


def _product(subject: Product, processor: Processor) -> str:
    code, sums, width = (
        _Code(subject.indices, subject.values),
        subject.sums,
        subject.width,
    )
    factor, factor_step = code.argument("ptr"), code.argument()
    table, table_step = code.argument("ptr"), code.argument()

    def row(position: str) -> Vector:
        at = code.along(factor, factor_step, position)
        return code.cast(code.vector(at, subject.values, width), sums)

    def add_product(entry: str, x: Vector, address: str) -> None:
        value = code.shuffle(code.stored(entry, sums), [0] * width)
        given = value, x, code.vector(address, sums, width)
        total = code.intrinsic(f"fmuladd.{x.suffix}", x.type, *given)
        code.put(x._replace(name=total), address)

    with code.each_line() as (line, start, count):
        if subject.scatters:
            x, targets = row(line), [""] * _CHAINS

            def step(entry: str, target: str) -> None:
                add_product(entry, x, code.along(table, table_step, code.index(entry)))

        else:
            zeros = filled(0, Vector("", sums, width))
            registers = -(-width * sums.itemsize // processor.register_bytes)
            chains = _CHAINS if registers <= 2 else 2 if registers <= 4 else 1
            targets = [code.cell(zeros) for _ in range(chains)]

            def step(entry: str, target: str) -> None:
                add_product(entry, row(code.index(entry)), target)

        whole, after, rest = code.split(start, count, len(targets))
        with code.each_entry(start, whole, len(targets)) as entry:
            for n, target in enumerate(targets):
                step(code.integer("add", entry, n), target)
        with code.each_entry(after, rest) as entry:
            step(entry, targets[0])
        if not subject.scatters:
            at = code.along(table, table_step, line)
            terms = [code.vector(x, sums, width) for x in targets]
            terms.append(code.cast(code.vector(at, subject.result, width), sums))
            total = reduce(lambda a, b: code.apply("add", a, b), terms)
            code.put(code.cast(total, subject.result), at)
    return code.text(processor)


def _fold(subject: Fold, processor: Processor) -> str:
    code, dtype = _Code(subject.indices, subject.values), subject.result
    across = code.argument("ptr" if subject.places == "listed" else "i64")
    table = code.argument("ptr")

    def combine(address: str, x: Vector) -> None:
        old = code.vector(address, dtype, x.lanes)
        code.put(code.apply(subject.ufunc, old, x), address)

    with code.each_line() as (offset, start, count):
        row = code.along(table, dtype.itemsize, offset)
        if subject.places != "one":
            with code.each_entry(start, count) as entry:
                index = code.index(entry)
                if subject.places == "listed":
                    place = code.number(across, index)
                else:
                    place = code.integer("mul", across, index)
                combine(
                    code.along(row, dtype.itemsize, place), code.stored(entry, dtype)
                )
        else:
            total = code.cell(code.vector(row, dtype, 1))
            whole, after, rest = code.split(start, count, _LANES)
            with code.when(code.integer("icmp sgt", whole, 0)):
                lanes = code.cell(code.stored(start, dtype, _LANES))
                second = code.integer("add", start, _LANES)
                others = code.integer("sub", whole, _LANES)
                with code.each_entry(second, others, _LANES) as entry:
                    combine(lanes, code.stored(entry, dtype, _LANES))
                x = code.vector(lanes, dtype, _LANES)
                while half := x.lanes // 2:
                    halves = (code.shuffle(x, range(n, n + half)) for n in (0, half))
                    x = code.apply(subject.ufunc, *halves)
                combine(total, x)
            with code.each_entry(after, rest) as entry:
                combine(total, code.stored(entry, dtype))
            code.put(code.vector(total, dtype, 1), row)
    return code.text(processor)
