"""Parse every row of a text matrix into a spool, and judge what only all rows show."""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from contractile.storage.formats.text.cells import (
    THOUSANDS,
    is_integer,
    is_number,
    value_of,
)
from contractile.storage.formats.text.heading import (
    Heading,
    is_empty,
    not_a_number,
    read_heading,
    refusal,
)
from contractile.storage.formats.text.records import Record, open_records
from contractile.storage.places import Place
from contractile.storage.spools import Spool
from contractile.storage.strided import Strides

BATCH = 2**13
"""About how many numbers are held before they go to the spool."""
_FLOAT = np.dtype(np.float64)
_SHARE_OF_NUMERIC_NAMES = 0.1
_SUMMARY = re.compile(r"\W*((grand )?totals?|sum|mean|average)\W*", re.IGNORECASE)


@dataclass(frozen=True)
class Parsed:
    spool: Spool
    layout: Strides
    """Where the matrix lies in the spool."""
    names: tuple[str, ...] | None
    """Of the matrix's columns, if it has a header."""
    skipped: tuple[str, ...]
    """A phrase for each part of the file that is not in the matrix."""


def parse(place: Place) -> Parsed:
    with open_records(place) as (separator, records):
        heading, rows = read_heading(str(place), separator, records)
        return _Parser(str(place), separator, heading).parse(rows)


class _Marks:
    """The evidence on whether a file's points and commas are decimal ones."""

    def __init__(self, file: str, separator: str, width: int) -> None:
        self._file, self._is_one_column = file, width == 1
        self._first: dict[str, tuple[int, str]] = {}
        """For each mark, the line and the cell that first had it."""
        # Semicolons come from countries where a point may separate thousands.
        self._in_doubt = {",", "."} if separator == ";" else {","}

    def see(self, line: int, cells: list[str], joined: str) -> None:
        for mark in ".,":
            if mark in joined and (mark in self._in_doubt or mark not in self._first):
                for cell in (x.strip() for x in cells if mark in x and is_number(x)):
                    self._first.setdefault(mark, (line, cell))
                    if not THOUSANDS.fullmatch(cell):
                        self._in_doubt.discard(mark)

    def require_one_meaning(self) -> None:
        if len(self._first) == 2:
            (line, comma), (other, point) = self._first[","], self._first["."]
            cause = f"{comma!r} has a comma, but {point!r} on line {other} has a point"
        elif self._is_one_column and "," in self._first:
            line, cell = self._first[","]
            cause = f"{cell!r} may be one number, or two"
        elif doubted := self._in_doubt.intersection(self._first):
            line, cell = self._first[doubted.pop()]
            cause = f"{cell!r} may have decimals, or a separator of thousands"
        else:
            return
        advice = "Save it with decimal points, commas or tabs between the cells"
        raise refusal(
            self._file, line, f"{cause}. {advice}, and no separators of thousands"
        )


class _Parser:
    def __init__(self, file: str, separator: str, heading: Heading) -> None:
        self._file, self._heading = file, heading
        self._marks = _Marks(file, separator, heading.width)
        self._spool, self._rows, self._empty_rows = Spool(_FLOAT), 0, heading.empty_rows
        self._first = int(heading.has_row_names)
        """The first column that is spooled."""
        self._width = heading.width - self._first
        header = heading.header.cells if heading.header else [""] * heading.width
        self._blank = [n for n, name in enumerate(header) if not name.strip()]
        """The columns that have neither a name nor, so far, a value."""
        self._numeric_names = 0
        self._numeric_name: Record | None = None
        self._origin: float | None = None
        self._counts_rows = True
        """Whether the first column has counted the rows so far, from 0 or 1."""

    def parse(self, records: Iterator[Record]) -> Parsed:
        values, written = array("d"), 0
        for record in records:
            # A lone pair of quotes is how one column's missing value is written.
            if is_empty(record) and (record.cells != [""] or self._heading.width > 1):
                self._empty_rows += 1
                continue
            values.extend(self._row(record))
            self._rows, last = self._rows + 1, record
            if len(values) >= BATCH:
                self._spool.write(written, np.frombuffer(values))
                values, written = array("d"), written + len(values)
        self._spool.write(written, np.array(values))
        self._marks.require_one_meaning()
        if self._first and _SUMMARY.fullmatch(last.cells[0]):
            cause = f"the last row, {last.cells[0]!r}, may be a summary of the others"
            raise refusal(self._file, last.line, f"{cause}. Delete it, or rename it")
        return self._result()

    def _row(self, record: Record) -> list[float]:
        line, cells = record
        if len(cells) != self._heading.width:
            raise refusal(
                self._file,
                line,
                f"the rows are ragged: it has {len(cells)} cells, beginning with "
                f"{cells[0][:40]!r}, but the first row has {self._heading.width}",
            )
        self._blank = (
            [n for n in self._blank if not cells[n].strip()] if self._blank else []
        )
        if self._first:
            if is_number(cells[0]):
                self._numeric_names += 1
                self._numeric_name = self._numeric_name or record
            cells = cells[1:]
        joined = "".join(cells)
        try:
            row = list(map(float, cells))
        except ValueError:
            row = []
        if not row or "_" in joined:  # Python reads 1_2 as 12.
            row = self._respelled(record)
        self._marks.see(line, cells, joined)
        if not (max(row) < 2**53 and min(row) > -(2**53)):
            self._require_exact(line, cells, row)
        if self._counts_rows:
            self._origin = row[0] if self._origin is None else self._origin
            self._counts_rows = (
                self._origin in (0, 1) and row[0] == self._origin + self._rows
            )
        return row

    def _respelled(self, record: Record) -> list[float]:
        row = []
        for column in range(self._first, len(record.cells)):
            if (value := value_of(record.cells[column])) is None:
                raise not_a_number(self._file, record, column)
            row.append(value)
        return row

    def _require_exact(self, line: int, cells: list[str], row: list[float]) -> None:
        for cell, value in zip(cells, row, strict=True):
            if 2**53 <= abs(value) <= 2**64 and is_integer(cell) and int(cell) != value:
                cause = f"float64 cannot hold the integer {cell.strip()} exactly"
                raise refusal(self._file, line, f"{cause}. Save the matrix as .npy")

    def _result(self) -> Parsed:
        heading = self._heading
        start, stop, skipped = self._first, heading.width, self._skipped_lines()
        if what := self._labels_in_first_column():
            start = 1
            skipped.append(f"a first column of {what}")
        margins = stop - start
        while stop - start > 1 and stop - 1 in self._blank:
            stop -= 1
        while stop - start > 1 and start in self._blank and not self._first:
            start += 1
        if margins := margins - (stop - start):
            skipped.append(f"{_counted(margins, 'empty column')} at the side")
        size = _FLOAT.itemsize
        layout = Strides(
            (start - self._first) * size,
            (self._rows, stop - start),
            (self._width * size, size),
            _FLOAT,
        )
        header = heading.header
        names = header and tuple(x.strip() for x in header.cells[start:stop])
        return Parsed(self._spool, layout, names, tuple(skipped))

    def _labels_in_first_column(self) -> str | None:
        heading = self._heading
        if heading.has_row_names:
            many = self._numeric_names > _SHARE_OF_NUMERIC_NAMES * self._rows
            if self._numeric_name and many and not heading.first_is_unnamed:
                line, cells = self._numeric_name
                cause = (
                    f"the first column has names, but also numbers such as {cells[0]!r}"
                )
                advice = "If it names the rows, leave its cell in the header empty"
                raise refusal(self._file, line, f"{cause}. {advice}")
            return "row names"
        if not (heading.header and heading.first_is_unnamed) or 0 in self._blank:
            return None
        if self._counts_rows and heading.width > 1 and not heading.may_be_a_title:
            return "row numbers"
        raise refusal(
            self._file,
            heading.header.line,
            "the first column has numbers but no name, so it may be data or may label "
            "the rows. Name it in the header, and slice it off if it is not data",
        )

    def _skipped_lines(self) -> list[str]:
        heading, skipped = self._heading, []
        if titles := sorted(heading.titles):
            many = f"{len(titles)} lines of titles, up to line {titles[-1]}"
            skipped.append(many if titles[1:] else f"a title on line {titles[0]}")
        if heading.header:
            skipped.append(f"a header on line {heading.header.line}")
        if self._empty_rows:
            skipped.append(_counted(self._empty_rows, "empty row"))
        return skipped


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' if count > 1 else ''}"
