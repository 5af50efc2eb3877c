"""A text matrix as a source. Each process parses the file once."""

from __future__ import annotations

import numpy as np

from contractile.contraction import Region
from contractile.storage.base import Address, Source
from contractile.storage.checks import changed, explained, needless_name, other_names
from contractile.storage.formats.file_format import Format
from contractile.storage.formats.text.parsing import Parsed, parse
from contractile.storage.places import Place
from contractile.storage.raw import LOCAL_GAP, RAW_OVERHEAD
from contractile.storage.spools import WHOLE_FILES

_CELL_BYTES = 600
"""The memory for each column, in the few lines that are held as text and as cells."""
_PARSER_BYTES = 2**20


class TextSource(Source):
    place: Place
    dtype = np.dtype(np.float64)
    chunks, order, gap = (1, 1), (0, 1), LOCAL_GAP

    def __init__(self, place: Place) -> None:
        self.place, self.portable = place, place.portable
        parsed = self._parsed()
        self.shape, self._names = parsed.layout.shape, parsed.names
        self.overhead = RAW_OVERHEAD + _PARSER_BYTES + _CELL_BYTES * self.shape[1]
        self.note = f"each process parses {self} once, into a temporary file"
        if parsed.skipped:
            self.note += f", and skips {', '.join(parsed.skipped)}"

    def __str__(self) -> str:
        return str(self.place)

    def read(self, region: Region, out: np.ndarray) -> None:
        parsed = self._parsed()
        if (parsed.layout.shape, parsed.names) != (self.shape, self._names):
            raise changed(str(self))
        with explained(f"read {self}"):
            parsed.spool.read_region(parsed.layout, region, out)

    def check(self) -> None:
        with explained(f"read {self}"):
            self.place.open().close()

    def labels_differ(self, first: Source, axis: int) -> str | None:
        if axis == 1 and isinstance(first, TextSource) and self._names and first._names:
            return other_names(self._names, first._names)
        return None

    def _parsed(self) -> Parsed:
        return WHOLE_FILES.of(self.place, TextSource).get(lambda: parse(self.place))


def _open(address: Address) -> Source:
    if address.name:
        raise needless_name(str(address.place), address.name)
    return TextSource(address.place)


TEXT = Format(
    "text (.csv, .tsv, .txt)",
    _open,
    suffixes=(".csv", ".tsv"),
    likely_suffixes=(".txt", ".tab", ".dat", ".gz"),
)
