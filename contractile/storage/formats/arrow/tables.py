"""What Parquet and Arrow files share: columns, stored in groups of rows."""

from __future__ import annotations

import contextlib
import os
from abc import abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from contractile.contraction import Region
from contractile.storage.base import Address, Source
from contractile.storage.checks import changed, explained, listed, other_names
from contractile.storage.formats.arrow import columns
from contractile.storage.places import Place
from contractile.storage.raw import LOCAL_GAP, RAW_OVERHEAD
from contractile.storage.regions import intersect, whole, within
from contractile.storage.spools import Shared, Spool
from contractile.storage.strided import Strides

PIECE_BYTES = 2**19
"""The values of one column that are converted at a time."""
LARGE_GROUP_BYTES = 2**23
"""A larger group is spooled, so that reading it in parts decodes it only once."""
_LARGE_GROUPS = Shared(2 * (os.cpu_count() or 1))

Span = tuple[int, int]
Piece = tuple[int, int, np.ndarray]
"""A first row in a group, a first column of the array, and the values from there."""


class TableSource(Source):
    """Some columns of a table. A format supplies its schema, groups and pieces.

    Within this class, even a vector has one column.
    """

    place: Place
    read_rate, request_seconds = 5e8, 2e-4

    def __init__(self, address: Address) -> None:
        self.place, self.portable = address.place, address.place.portable
        self._label = str(address)
        columns.load_conversions()
        with explained(f"read {self}"), self.opened() as table:
            schema = self.schema(table)
            self.selection = selection = columns.select(schema, address)
            self.types = self._types_in(schema)
            lengths = self.survey(table)
            self._edges = [0, *accumulate(lengths)]
            dtypes = [columns.stored_dtype(x) for x in self.types]
            with_nulls = [
                dtype.kind != "f" and self.has_nulls(table, name)
                for dtype, name in zip(dtypes, selection.names, strict=True)
            ]
            self.dtype = columns.common_dtype(dtypes, with_nulls)
            self.width = self._list_width(table) if selection.has_lists else len(dtypes)
            self._describe_reading(max(lengths, default=0))

    def __str__(self) -> str:
        return self._label

    @abstractmethod
    def opened(
        self, groups: Sequence[int] = (), names: Sequence[str] = ()
    ) -> contextlib.AbstractContextManager[Any]:
        """Open the file with pyarrow. The other methods get the result as ``table``.

        Those ``groups`` will be read in turn, and in each the columns of those
        ``names``, so a store can be asked for them ahead.
        """

    @abstractmethod
    def schema(self, table: Any) -> Any: ...

    @abstractmethod
    def survey(self, table: Any) -> list[int]:
        """Count the rows of each group, and note what else reading needs to know."""

    @abstractmethod
    def is_as_surveyed(self, table: Any) -> bool:
        """Tell whether the file still has the groups that ``survey`` found."""

    @abstractmethod
    def has_nulls(self, table: Any, name: str) -> bool: ...

    @abstractmethod
    def arrays(
        self, table: Any, group: int, name: str, rows: Span, step: int
    ) -> Iterator[tuple[int, Any]]:
        """Yield one column's arrays of up to ``step`` rows, each after its first row.

        They cover ``rows`` of a group, and may begin before them.
        """

    @abstractmethod
    def reader_bytes(self) -> int:
        """Return the memory that pyarrow needs to give those arrays."""

    def is_random_access(self) -> bool:
        """Tell whether any rows can be read without those before them in the group."""
        return False

    def _types_in(self, schema: Any) -> list[Any]:
        at = map(schema.get_field_index, self.selection.names)
        return [schema.field(n).type if n >= 0 else None for n in at]

    def _list_width(self, table: Any) -> int:
        if (width := columns.fixed_width(self.types[0])) is not None:
            return width
        for group in range(len(self._edges) - 1):
            rows = 0, self._length(group)
            for _, lists in self.arrays(
                table, group, self.selection.names[0], rows, 16
            ):
                if (width := columns.first_width(lists)) is not None:
                    return width
        return 0

    def _describe_reading(self, group_rows: int) -> None:
        selection = self.selection
        rank = 1 if selection.is_vector else 2
        row_values = self.width if selection.has_lists else 1
        self._step = max(1, PIECE_BYTES // (8 * max(1, row_values)))
        self.shape = (self._edges[-1], self.width)[:rank]
        self.order = (1, 0) if rank == 2 and not selection.has_lists else (0, 1)[:rank]
        group_bytes = group_rows * self.width * self.dtype.itemsize
        self._spools = group_bytes > LARGE_GROUP_BYTES and not self.is_random_access()
        self.chunks = (max(1, group_rows), max(1, row_values))[:rank]
        self.overhead = self.reader_bytes() + 4 * max(PIECE_BYTES, 8 * row_values)
        notes = []
        if self._spools or self.is_random_access():
            self.chunks, self.gap = (1,) * rank, LOCAL_GAP
            self.request_seconds = Source.request_seconds
        if self._spools:
            self.overhead += RAW_OVERHEAD
            notes.append(
                "has large groups of rows, which may pass through temporary files"
            )
        if selection.skipped:
            notes.append(f"is read without the columns {listed(selection.skipped, 20)}")
        self.note = f"{self} {', and '.join(notes)}" if notes else None
        self.add_network_costs()

    def read(self, region: Region, out: np.ndarray) -> None:
        if self.selection.is_vector:
            region, out = (*region, (0, 1)), out[:, None]
        (start, stop), wanted = region
        if not out.size:
            return
        edges, direct = self._edges, {}
        with explained(f"read {self}"):
            for group in range(
                bisect_right(edges, start) - 1, bisect_left(edges, stop)
            ):
                first, last = edges[group : group + 2]
                rows = max(start, first) - first, min(stop, last) - first
                target = out[first + rows[0] - start : first + rows[1] - start]
                if self._spools and not self._is_whole(group, rows, wanted):
                    self._read_spooled(group, (rows, wanted), target)
                else:
                    direct[group] = rows, target
            if not direct:
                return
            with self._unchanged(list(direct), wanted) as table:
                for group, (rows, target) in direct.items():
                    for piece in self._pieces(table, group, rows, wanted):
                        _copy(piece, (rows, wanted), target)

    def check(self) -> None:
        columns.load_conversions()
        with explained(f"read {self}"), self._unchanged():
            pass

    def labels_differ(self, first: Source, axis: int) -> str | None:
        if axis != 1 or not isinstance(first, TableSource):
            return None
        if self.selection.has_lists or first.selection.has_lists:
            return None
        return other_names(self.selection.names, first.selection.names)

    @contextlib.contextmanager
    def _unchanged(
        self, groups: Sequence[int] = (), wanted: Span = (0, 0)
    ) -> Iterator[Any]:
        names = self.selection.names
        names = names if self.selection.has_lists else names[slice(*wanted)]
        with self.opened(groups, names) as table:
            if self._types_in(
                self.schema(table)
            ) != self.types or not self.is_as_surveyed(table):
                raise changed(str(self))
            yield table

    def lengths(self) -> list[int]:
        return np.diff(self._edges).tolist()

    def _length(self, group: int) -> int:
        return self._edges[group + 1] - self._edges[group]

    def _is_whole(self, group: int, rows: Span, wanted: Span) -> bool:
        """Tell whether a read uses all that must be decoded for it."""
        has_width = not self.selection.has_lists or wanted == (0, self.width)
        return has_width and rows == (0, self._length(group))

    def _pieces(
        self, table: Any, group: int, rows: Span, wanted: Span
    ) -> Iterator[Piece]:
        names, first = self.selection.names, self._edges[group]
        for column in [0] if self.selection.has_lists else range(*wanted):
            reached = rows[0]
            for row, values in self.arrays(
                table, group, names[column], rows, self._step
            ):
                reached = row + len(values)
                if reached <= rows[0]:
                    continue
                values.validate(full=True)
                if self.selection.has_lists:
                    given = self.width, self.dtype, str(self), first + row
                    yield row, 0, columns.matrix(values, *given)
                else:
                    yield row, column, columns.numbers(values, self.dtype)[:, None]
            if reached < rows[1]:
                raise ValueError(
                    f"its column {names[column]} ends at row {first + reached}"
                )

    def _read_spooled(self, group: int, region: Region, out: np.ndarray) -> None:
        shape = self._length(group), self.width
        layout = Strides.dense(0, shape, self.dtype, not self.selection.has_lists)

        def spooled() -> Spool:
            spool = Spool(self.dtype)
            with self._unchanged([group], (0, self.width)) as table:
                for row, column, values in self._pieces(table, group, *whole(shape)):
                    at = row * layout.strides[0] + column * layout.strides[1]
                    spool.write(at // self.dtype.itemsize, values)
            return spool

        held = _LARGE_GROUPS.of(self.place, (self.selection, group, layout))
        held.get(spooled).read_region(layout, region, out)


def _copy(piece: Piece, region: Region, out: np.ndarray) -> None:
    """Copy what lies inside a region to that region's array."""
    *corner, values = piece
    covered = tuple((at, at + n) for at, n in zip(corner, values.shape, strict=True))
    if common := intersect(covered, region):
        out[within(common, region)] = values[within(common, covered)]
