"""From a text file to the cells of its lines.

CleverCSV finds the separator. Nothing rests on its being right: with a wrong one, the
cells are no numbers, and the file is refused.
"""

from __future__ import annotations

import contextlib
import csv
import io
import json
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from contractile.extras import require
from contractile.storage.checks import BadFileError
from contractile.storage.formats.gzipped import open_expanded
from contractile.storage.places import Place

SEPARATORS = ",;\t| "
_LONGEST_LINE = 2**25
_SAMPLE_LINES, _SAMPLE_CHARACTERS = 200, 2**16
_PADDING = " \r\n\x1a"  # The last is the mark with which DOS ends a file.


class Record(NamedTuple):
    line: int
    """Its number in the file, from 1."""
    cells: list[str]


@contextlib.contextmanager
def open_records(place: Place) -> Iterator[tuple[str, Iterator[Record]]]:
    """Give a file's separator, and its records. A space stands for any run of them."""
    detector = require("clevercsv", "text").Detector()
    with open_expanded(place) as stream:
        # This tells UTF-8 from UTF-16 and UTF-32. Other encodings have the same digits.
        encoding = json.detect_encoding(stream.read(4))
        stream.seek(0)
        with io.TextIOWrapper(stream, encoding, "backslashreplace") as text:
            lines = _lines(place, text)
            head = _head(lines)
            if any("\0" in line for line in head):
                raise BadFileError(
                    f"{place} is not text, and is in no other supported format"
                )
            # Titles and comments come first, so the later lines say most.
            sample = [x.strip(_PADDING) for x in head if not x.isspace()]
            sample = [x for x in sample if not x.startswith("# ")]
            later = "\n".join(sample[len(sample) // 2 - (len(sample) > 3) :])
            dialect = later and detector.detect(later, delimiters=list(SEPARATORS))
            separator = getattr(dialect, "delimiter", "") or " "
            yield separator, _records(place, chain(head, lines), separator)


def _lines(place: Place, text: io.TextIOWrapper) -> Iterator[str]:
    while line := text.readline(_LONGEST_LINE):
        if len(line) == _LONGEST_LINE:
            raise BadFileError(f"{place} has a line of over {len(line):,} characters")
        yield line


def _head(lines: Iterator[str]) -> list[str]:
    head, count, size = [], 0, 0
    for line in lines:
        head.append(line)
        count, size = count + (not line.isspace()), size + len(line)
        if count >= _SAMPLE_LINES or (size >= _SAMPLE_CHARACTERS and count > 1):
            break
    return head


def _records(place: Place, lines: Iterable[str], separator: str) -> Iterator[Record]:
    stripped = (x.strip(_PADDING) + "\n" for x in lines)
    reader = csv.reader(stripped, delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            # A stray quote would hide the rows up to the next one in a name.
            if reader.line_num > line and any(
                separator in x.partition("\n")[2] and any(map(str.isdigit, x))
                for x in cells
            ):
                raise csv.Error(f"a quote stays open until line {reader.line_num}")
            yield Record(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise BadFileError(f"{place}, line {line}: {error}") from None
