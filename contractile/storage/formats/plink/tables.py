"""The ``.fam`` and ``.bim`` tables, which list a ``.bed``'s samples and variants."""

from __future__ import annotations

import io
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import filterfalse

from contractile.storage.base import Address
from contractile.storage.checks import BadFileError, explained
from contractile.storage.places import Local, Place


@dataclass(frozen=True)
class Table:
    """A text file with a line for each sample, or for each variant."""

    place: Place
    noun: str
    key_fields: tuple[int, ...]
    """The fields of a line that tell one entry from another."""

    def count(self) -> int:
        return sum(1 for _ in self._lines())

    def difference(self, first: Table) -> str | None:
        """Describe the first entry that is not that of a table of the same length."""
        pairs = zip(self._lines(), first._lines(), strict=False)
        for number, (ours, theirs) in enumerate(pairs, 1):
            if ours != theirs and self._key(ours) != self._key(theirs):
                return (
                    f"{self.noun} {number} of {self.place} is {self._key(ours)!r}, but "
                    f"that of {first.place} is {self._key(theirs)!r}"
                )
        return None

    def _key(self, line: bytes) -> str:
        fields = line.decode(errors="backslashreplace").split()
        return " ".join(fields[n] for n in self.key_fields if n < len(fields))

    def _lines(self) -> Iterator[bytes]:
        with explained(f"read {self.place}"), self.place.open() as file:
            lines = io.BufferedReader(file) if isinstance(file, io.RawIOBase) else file
            yield from filterfalse(bytes.isspace, lines)


def tables_of(address: Address) -> tuple[Table, Table]:
    """Find the tables of samples and of variants, which lie beside a ``.bed``."""
    return (
        Table(_beside(address, ".fam"), "sample", (0, 1)),
        Table(_beside(address, ".bim"), "variant", (0, 1, 3, 4, 5)),
    )


def _beside(address: Address, suffix: str) -> Place:
    """Look beside the path as it was typed, and then beside what that links to."""
    beds = [Local(address.link), address.place] if address.link else [address.place]
    tables = [x.parent / (posixpath.splitext(x.name)[0] + suffix) for x in beds]
    with explained(f"read {tables[0]}"):
        if found := next((x for x in tables if x.exists()), None):
            return found
    raise BadFileError(
        f"{address.place} needs the table {tables[0]}, which does not exist. If that "
        "is compressed, expand it"
    )
