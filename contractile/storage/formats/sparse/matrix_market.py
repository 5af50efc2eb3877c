"""Matrix Market's text files, plain or gzipped.

SciPy reads the header. NumPy reads the entries, since it takes them a batch at a time,
and refuses a number that it cannot read to its end, such as ``1,5``.
"""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from contractile.extras import require
from contractile.storage.base import Address, Source
from contractile.storage.checks import BadFileError, changed, needless_name
from contractile.storage.formats.file_format import Format, Probe
from contractile.storage.formats.gzipped import expanded_head, open_expanded
from contractile.storage.formats.sparse.compressed import Reader, matrix_shape
from contractile.storage.formats.sparse.coordinates import (
    BATCH,
    Batch,
    CoordinateSource,
    likely_axis,
)
from contractile.storage.places import Place
from contractile.storage.spools import WHOLE_FILES, Once

_BANNER = b"%%matrixmarket"
_LONGEST_LINE = 2**16
_LINE_BYTES = 200
"""The memory for one line of a batch, as text and as numbers."""
_DTYPES = {"integer": "i8", "unsigned-integer": "u8", "complex": "c16"}
_MIRRORS = {
    "symmetric": np.positive,
    "skew-symmetric": np.negative,
    "hermitian": np.conjugate,
}

Lines = Iterator[tuple[int, str]]
"""The lines that are not blank, each after its number."""


class _Header(NamedTuple):
    shape: tuple[int, int]
    listed: int
    """How many lines of entries follow."""
    has_coordinates: bool
    field: str
    symmetry: str

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(_DTYPES.get(self.field, "f8"))

    @property
    def columns(self) -> list[tuple[str, Any]]:
        """The name and the dtype of each number on a line."""
        places = [("row", "i8"), ("column", "i8")] if self.has_coordinates else []
        if self.field == "complex":
            return [*places, ("real part", "f8"), ("imaginary part", "f8")]
        return places if self.field == "pattern" else [*places, ("value", self.dtype)]


class MatrixMarketSource(CoordinateSource):
    place: Place

    def __init__(self, place: Place) -> None:
        self.place, self.label, self.portable = place, str(place), place.portable
        with _lines(place) as lines:
            self._header = header = self._read_header(lines)
            first = next(self._entries(islice(lines, 2**12)), None)
        axis = 0 if first is None else likely_axis(*first[:2])
        count = header.listed * (2 if header.symmetry in _MIRRORS else 1)
        super().__init__(self.label, header.shape, header.dtype, axis, count)
        self.scan_bytes = count * (8 + self.dtype.itemsize)
        self.overhead += min(count, BATCH) * _LINE_BYTES
        self.add_network_costs()
        self.note = f"each process parses {self} once, into a temporary file"

    def sorting(self) -> Once[Reader]:
        return WHOLE_FILES.of(self.place, (self._header, self.axis))

    def check(self) -> None:
        with _lines(self.place) as lines:
            self._require_same_header(lines)

    def batches(self) -> Iterator[Batch]:
        header, count = self._header, 0
        with _lines(self.place) as lines:
            self._require_same_header(lines)
            for rows, columns, values in self._entries(lines):
                count += len(values)
                yield rows, columns, values
                if mirror := _MIRRORS.get(header.symmetry):
                    off = rows != columns
                    yield columns[off], rows[off], mirror(values[off])
        if count < header.listed:
            raise self.damaged(
                f"it is truncated, with {count} of its {header.listed} entries"
            )

    def _require_same_header(self, lines: Lines) -> None:
        if self._read_header(lines) != self._header:
            raise changed(str(self))

    def _read_header(self, lines: Lines) -> _Header:
        banner = next(lines, (0, ""))[1].strip()
        sizes = next(
            (x for _, x in lines if not x.lstrip().startswith("%")), ""
        ).strip()
        text = io.BytesIO(f"{banner}\n{sizes}\n".encode())
        try:
            *shape, listed, form, field, symmetry = require(
                "scipy.io", "sparse"
            ).mminfo(text)
        except (ValueError, OverflowError) as error:
            raise BadFileError(
                f"{self} has no valid Matrix Market header, but begins with "
                f"{banner[:80]!r} and {sizes[:80]!r}: {error}"
            ) from None
        rows, columns = matrix_shape(shape, str(self))
        if len(sizes.split()) != (3 if form == "coordinate" else 2) or not all(
            map(str.isdigit, sizes.split())
        ):
            raise self.damaged(f"its sizes are given as {sizes[:80]!r}")
        if symmetry in _MIRRORS and rows != columns:
            raise self.damaged(f"it is {symmetry}, but has the shape {(rows, columns)}")
        if form == "array" and symmetry in _MIRRORS:
            listed = rows * (rows + (-1 if symmetry == "skew-symmetric" else 1)) // 2
        return _Header((rows, columns), listed, form != "array", field, symmetry)

    def _entries(self, lines: Lines) -> Iterator[Batch]:
        header, count = self._header, 0
        lines = (x for x in lines if not x[1].startswith("%"))
        while batch := list(islice(lines, BATCH)):
            if count + len(batch) > header.listed:
                raise self.damaged(
                    f"line {batch[header.listed - count][0]} follows the last of its "
                    f"{header.listed} entries"
                )
            table = self._parsed(batch)
            if header.has_coordinates:
                places = self._coordinates(table, batch)
            else:
                places = _in_columns(header, np.arange(count, count + len(table)))
            values = np.ones(len(table), header.dtype)
            if header.field == "complex":
                values.real, values.imag = table["real part"], table["imaginary part"]
            elif header.field != "pattern":
                values[...] = table["value"]
            count += len(table)
            yield *places, values

    def _parsed(self, batch: list[tuple[int, str]]) -> np.ndarray:
        columns = self._header.columns
        try:
            return np.loadtxt([x for _, x in batch], columns, None, ndmin=1)
        except ValueError:
            if len(batch) > 1:  # Find the line.
                self._parsed(batch[: len(batch) // 2])
                self._parsed(batch[len(batch) // 2 :])
            (number, line), names = batch[0], ", ".join(name for name, _ in columns)
            raise self.damaged(
                f"line {number} is {line.strip()[:80]!r}, but should have the {names} "
                f"of an entry ({self._header.field}), with spaces between them"
            ) from None

    def _coordinates(self, table: np.ndarray, batch: list[tuple[int, str]]) -> Batch:
        for name, length in zip(("row", "column"), self._header.shape, strict=True):
            if (outside := (table[name] < 1) | (table[name] > length)).any():
                at = int(outside.argmax())
                raise self.damaged(
                    f"line {batch[at][0]} has the {name} index {table[name][at]}, "
                    f"outside its {name}s 1 to {length}"
                )
        return table["row"] - 1, table["column"] - 1


def _in_columns(header: _Header, numbers: np.ndarray) -> Batch:
    """Place the values of a dense matrix, or of its lower triangle, by number."""
    rows = header.shape[0]
    if header.symmetry not in _MIRRORS:
        return numbers % rows, numbers // rows
    ends = np.arange(rows - (header.symmetry == "skew-symmetric"), 0, -1).cumsum()
    columns = np.searchsorted(ends, numbers, "right")
    return rows - (ends[columns] - numbers), columns


@contextlib.contextmanager
def _lines(place: Place) -> Iterator[Lines]:
    with (
        open_expanded(place) as stream,
        io.TextIOWrapper(stream, "utf-8-sig", "replace") as text,
    ):
        numbered = enumerate(iter(lambda: text.readline(_LONGEST_LINE), ""), 1)
        yield (x for x in numbered if not x[1].isspace())


def _open(address: Address) -> Source:
    if address.name:
        raise needless_name(str(address.place), address.name)
    return MatrixMarketSource(address.place)


def _recognises(probe: Probe) -> bool:
    return _BANNER in expanded_head(probe)[:32].lower()


MATRIX_MARKET = Format(
    "Matrix Market", _open, suffixes=(".mtx",), recognises=_recognises
)
