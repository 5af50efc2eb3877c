"""Arrow's own files, also called Feather, and its streams saved as files.

A local file is mapped, so a batch that is not compressed costs only the rows that are
read. A compressed batch is expanded a few columns at a time.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from contractile.storage.checks import BadFileError
from contractile.storage.formats.arrow import columns
from contractile.storage.formats.arrow.messages import MAGIC, messages_of
from contractile.storage.formats.arrow.tables import Span, TableSource
from contractile.storage.formats.file_format import Format, starts_with
from contractile.storage.places import Local, Place
from contractile.storage.places.remote_file import RemoteFile

_FEATHER_1 = b"FEA1"
_HELD_BYTES = 2**22
"""What is expanded at once, or is read through one map, whose pages stay resident."""
_FAULT_BYTES = 2**16
"""What the system maps around any page that is touched."""


@dataclass
class _Table:
    """A file's description, and the batch that was read from it last."""

    schema: Any
    size: int
    is_stream: bool
    remote: Any
    """The open file, unless it is local."""
    group: int = -1
    batch: Any = None
    touched: int = 0
    """The bytes that have been read through the batch's map."""


class ArrowSource(TableSource):
    @contextlib.contextmanager
    def opened(
        self, groups: Sequence[int] = (), names: Sequence[str] = ()
    ) -> Iterator[_Table]:
        if isinstance(self.place, Local):
            yield self._described(None)
            return
        with self.place.open() as file:
            table = self._described(columns.pyarrow().PythonFile(file, "r"))
            # Of a batch whose other columns are most of it, pyarrow reads only parts.
            is_most = groups and 2 * len(names) >= len(table.schema)
            if isinstance(file, RemoteFile) and is_most and self.is_as_surveyed(table):
                file.stream(self._batches[n][:2] for n in groups)
            yield table

    def _described(self, remote: Any) -> _Table:
        ipc = columns.pyarrow("ipc")
        with _at_its_start(self.place, remote) as file:
            head = file.read(len(MAGIC))
            if head.startswith(_FEATHER_1):
                raise BadFileError(
                    f"{self} is in Feather 1: save it again as Feather 2"
                )
            file.seek(0)
            reader = ipc.open_file(file) if head == MAGIC else ipc.open_stream(file)
            return _Table(reader.schema, file.size(), head != MAGIC, remote)

    def schema(self, table: _Table) -> Any:
        return table.schema

    def survey(self, table: _Table) -> list[int]:
        with self.place.open() as file:
            messages = list(messages_of(file))
        self._size, self._batches = table.size, [x for x in messages if x.is_batch]
        dictionaries = [x.offset for x in messages if x.is_dictionary]
        self._has_dictionaries = bool(dictionaries)
        is_coded = any(map(columns.pyarrow().types.is_dictionary, self.types))
        if (
            is_coded
            and self._batches
            and max(dictionaries, default=0) > self._batches[0].offset
        ):
            raise BadFileError(
                f"{self} has dictionaries that change between batches: save it as "
                "Parquet"
            )
        self._is_mapped = isinstance(self.place, Local) and not any(
            x.is_compressed for x in self._batches
        )
        return [x.rows for x in self._batches]

    def is_as_surveyed(self, table: _Table) -> bool:
        return table.size == self._size

    def has_nulls(self, table: _Table, name: str) -> bool:
        return any(
            columns.has_nulls(self._column(table, group, name, _FAULT_BYTES))
            for group in range(len(self._batches))
        )

    def is_random_access(self) -> bool:
        return self._is_mapped

    def reader_bytes(self) -> int:
        if self._is_mapped or not self._batches:
            return 2 * _HELD_BYTES
        row_bytes = (
            8 + (self.width if self.selection.has_lists else 1) * self._itemsize()
        )
        column = max(x.rows for x in self._batches) * row_bytes
        stored = max(x.end - x.offset for x in self._batches)
        # Stored bytes are both mapped and copied. A remote batch may be fetched whole.
        if isinstance(self.place, Local):
            stored = min(stored, max(column, _HELD_BYTES))
        # The values before are still in use when the next are expanded.
        return 2 * max(column, _HELD_BYTES) + 2 * stored

    def arrays(
        self, table: _Table, group: int, name: str, rows: Span, step: int
    ) -> Iterator[tuple[int, Any]]:
        used = 0
        for row in range(*rows, step):
            column = self._column(table, group, name, used + _FAULT_BYTES)
            values = column[row : min(row + step, rows[1])]
            yield row, values
            used = values.nbytes
        table.touched += used

    def _itemsize(self) -> int:
        return max(columns.stored_dtype(x).itemsize for x in self.types)

    def _column(self, table: _Table, group: int, name: str, used: int) -> Any:
        """Return a column of the last batch, unless that must be read anew."""
        table.touched += used if self._is_mapped else 0
        is_held = table.group == group and table.batch.schema.get_field_index(name) >= 0
        if not is_held or table.touched > _HELD_BYTES:
            table.group, table.batch, table.touched = -1, None, 0
            table.group, table.batch = group, self._read_batch(table, group, name)
            table.batch.validate()  # Its buffers are as long as its lengths say.
        return table.batch.column(name)

    def _read_batch(self, table: _Table, group: int, name: str) -> Any:
        """Read a batch with this column, and with as many of the next as suit."""
        ipc, message = columns.pyarrow("ipc"), self._batches[group]
        fields = []  # This means all, and only then does pyarrow copy nothing.
        if not self._is_mapped:
            names = self.selection.names[self.selection.names.index(name) :]
            count = max(1, _HELD_BYTES // (8 * max(1, message.rows)))
            fields = sorted(map(table.schema.get_field_index, names[:count]))
        options = {
            "options": ipc.IpcReadOptions(use_threads=False, included_fields=fields),
            # pyarrow reserves room for all columns. The system's allocator leaves that
            # untouched, and unlike pyarrow's own gives it back at once.
            "memory_pool": columns.pyarrow().system_memory_pool(),
        }
        with _at_its_start(self.place, table.remote) as file:
            if not table.is_stream:
                return ipc.open_file(file, **options).get_batch(group)
            reader = ipc.open_stream(file, **options)
            if self._has_dictionaries:
                reader.read_next_batch()  # They come before the first batch.
            file.seek(message.offset)
            return reader.read_next_batch()


def _at_its_start(place: Place, remote: Any) -> contextlib.AbstractContextManager[Any]:
    """Give a file to pyarrow. Once closed, a local map lasts as long as its arrays."""
    if remote is None:
        return columns.pyarrow().memory_map(place.path)
    remote.seek(0)
    return contextlib.nullcontext(remote)


ARROW = Format(
    "Arrow",
    ArrowSource,
    suffixes=(".arrow", ".arrows", ".feather", ".ipc"),
    recognises=starts_with(MAGIC, _FEATHER_1),
    has_names=True,
    comes_in_parts=True,
)
