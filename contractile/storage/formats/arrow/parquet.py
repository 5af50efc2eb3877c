"""Parquet files. A column is decoded page by page, so no row group is held whole."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from contractile.storage.formats.arrow import columns
from contractile.storage.formats.arrow.tables import Span, TableSource
from contractile.storage.formats.file_format import Format, starts_with
from contractile.storage.places import Local, Remote
from contractile.storage.places.remote_file import RemoteFile
from contractile.storage.spools import Shared

_BUFFER_BYTES = 2**18
_PAGES_BYTES = 2**23
"""A dictionary and a page of the usual size, both compressed and expanded. A file's
metadata does not give the sizes of its pages."""
_SCANNED_ROWS = 1024
# A footer grows with its file, so it must not be parsed for each read.
_FOOTERS = Shared(4)


class ParquetSource(TableSource):
    @contextlib.contextmanager
    def opened(
        self, groups: Sequence[int] = (), names: Sequence[str] = ()
    ) -> Iterator[Any]:
        parquet, place = columns.pyarrow("parquet"), self.place
        is_local = isinstance(place, Local)
        with columns.pyarrow().OSFile(place.path) if is_local else place.open() as file:
            footer = _FOOTERS.of(place, None)
            table = parquet.ParquetFile(
                file,
                metadata=footer.get(lambda: parquet.read_metadata(file)),
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            if isinstance(file, RemoteFile) and groups and self.is_as_surveyed(table):
                file.stream(_column_chunks(table, groups, names))
            yield table

    def schema(self, table: Any) -> Any:
        return table.schema_arrow

    def survey(self, table: Any) -> list[int]:
        groups = _groups(table)
        if sum(x.num_rows for x in groups) != table.metadata.num_rows:
            raise ValueError("its row groups do not add up to its number of rows")
        self._largest = max((x.total_byte_size for x in groups), default=0)
        self.is_concurrent = isinstance(self.place, Remote) and self.place.is_concurrent
        self._footer_bytes = table.metadata.serialized_size
        return [x.num_rows for x in groups]

    def is_as_surveyed(self, table: Any) -> bool:
        return [x.num_rows for x in _groups(table)] == self.lengths()

    def has_nulls(self, table: Any, name: str) -> bool:
        leaves = table.reader.column_paths
        leaf = next(n for n, path in enumerate(leaves) if path[0] == name)
        for number, group in enumerate(_groups(table)):
            statistics = group.column(leaf).statistics
            if statistics is not None and statistics.has_null_count:
                if statistics.null_count:
                    return True
                continue
            arrays = self.arrays(
                table, number, name, (0, group.num_rows), _SCANNED_ROWS
            )
            if any(columns.has_nulls(x) for _, x in arrays):
                return True
        return False

    def arrays(
        self, table: Any, group: int, name: str, rows: Span, step: int
    ) -> Iterator[tuple[int, Any]]:
        row = 0
        for batch in table.iter_batches(step, [group], [name], use_threads=False):
            yield row, batch.column(name)
            if (row := row + len(batch)) >= rows[1]:
                return

    def reader_bytes(self) -> int:
        pages = min(_PAGES_BYTES, 4 * self._largest)
        return _BUFFER_BYTES + pages + 8 * self._footer_bytes


def _column_chunks(
    table: Any, groups: Sequence[int], names: Sequence[str]
) -> Iterator[Span]:
    """Yield the range of bytes that each of these columns has in each group."""
    leaves = {path[0]: n for n, path in enumerate(table.reader.column_paths)}
    for group in map(table.metadata.row_group, groups):
        for chunk in (group.column(leaves[x]) for x in names if x in leaves):
            start = chunk.dictionary_page_offset or chunk.data_page_offset
            yield start, start + chunk.total_compressed_size


def _groups(table: Any) -> list[Any]:
    metadata = table.metadata
    return [metadata.row_group(n) for n in range(metadata.num_row_groups)]


PARQUET = Format(
    "Parquet",
    ParquetSource,
    suffixes=(".parquet", ".parq", ".pq"),
    recognises=starts_with(b"PAR1"),
    has_names=True,
    comes_in_parts=True,
)
