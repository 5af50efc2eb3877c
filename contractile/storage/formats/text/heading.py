"""Tell the titles and the header of a text matrix from its first rows of numbers.

A line is skipped only if it cannot be a row of numbers, or if its form shows that it
is a header. A line that may be either is refused.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice, pairwise

from contractile.storage.checks import BadFileError
from contractile.storage.formats.text.cells import (
    is_integer,
    is_name,
    is_number,
    value_of,
)
from contractile.storage.formats.text.records import Record

_MOST_TITLES = 1000
_ROWS_SEEN = 3
_UNNAMED = ("", "Unnamed: 0")
_NUMBER_IN_NAME = re.compile(r"[;\t|]\s*[-+]?\d+$")
_ADD_NAMES = "Put a line of column names in its place, or above it if it is data"


@dataclass
class Heading:
    """What comes before a matrix's first row, and what its first column is."""

    width: int = 0
    """The cells in each row."""
    titles: list[int] = field(default_factory=list)
    """The numbers of the lines that are titles or comments."""
    header: Record | None = None
    """It has a cell for each of a row's, the first of which may be empty."""
    may_be_a_title: bool = False
    """Whether the header may be a title, with one word less than a row has cells."""
    has_row_names: bool = False
    empty_rows: int = 0

    @property
    def first_is_unnamed(self) -> bool:
        return self.header is not None and self.header.cells[0].strip() in _UNNAMED


def is_empty(record: Record) -> bool:
    return not any(map(str.strip, record.cells))


def refusal(file: str, line: int, cause: str) -> BadFileError:
    return BadFileError(f"{file}, line {line}: {cause}")


def read_heading(
    file: str, separator: str, records: Iterator[Record]
) -> tuple[Heading, Iterator[Record]]:
    """Return the heading, and the records that follow it."""
    heading, above = Heading(), list[Record]()
    for first in records:
        if is_empty(first):
            heading.empty_rows += 1
        elif _is_comment(first):
            heading.titles.append(first.line)
        elif _is_wording(first, separator) and len(above) < _MOST_TITLES:
            above.append(first)
        else:
            break
    else:
        example = f": line {above[-1].line} has {above[-1].cells[:4]}" if above else ""
        raise BadFileError(f"{file} holds no rows of numbers{example}")
    seen = [first, *islice(records, _ROWS_SEEN)]
    rows = [x for x in seen if not is_empty(x)]
    reader = _HeadingReader(file, separator, heading, rows)
    if reader.first_row_is_header(above):
        above.append(seen.pop(0))
        rows.pop(0)
    return heading, chain(reader.place(above), seen, records)


def _is_comment(record: Record) -> bool:
    start = record.cells[0]
    return start == "#" or start.startswith(("# ", "##"))


def _is_wording(record: Record, separator: str) -> bool:
    """Tell whether a line has names and no numbers, or is a sentence with a few."""
    names, numbers = (sum(map(x, record.cells)) for x in (is_name, is_number))
    if not numbers:
        return names > 0
    return separator == " " and names > numbers and is_name(record.cells[0])


@dataclass
class _HeadingReader:
    file: str
    separator: str
    heading: Heading
    rows: list[Record]
    """The first few lines that have numbers."""

    def first_row_is_header(self, above: list[Record]) -> bool:
        """Recognise a header of numbers, and refuse a row that may be one."""
        line, (corner, *rest) = self.rows[0]
        if len(self.rows) == 1 or any(self._spans_a_row(x) for x in above):
            return False
        below = self.rows[1].cells
        if not corner.strip() and len(below) == len(rest) + 1:
            is_of_pandas = _counts_from_zero(rest) and (rest[1:] or below[0] == "0")
            if is_of_pandas or is_name(below[0]) or any(map(is_name, rest)):
                return True
        cells = (
            rest if value_of(corner) is None or not corner.strip() else [corner, *rest]
        )
        if self._may_be_labels(cells, not corner.strip()):
            cause = f"{', '.join(cells[:4])} may be data or a header of numbers"
            raise refusal(self.file, line, f"{cause}. {_ADD_NAMES}")
        return False

    def _may_be_labels(self, cells: list[str], has_empty_corner: bool) -> bool:
        """Tell whether ascending numbers stand above rows that are unlike them."""
        cells = [x for x in cells if x.strip()]
        if not cells or not _ascends(cells):
            return False
        if has_empty_corner and len(cells) > 1 and all(map(is_integer, cells)):
            return True
        below = [row.cells[-len(cells) :] for row in self.rows[1:]]
        if _counts_from_zero(cells) and len(cells) > 1:  # As pandas writes them.
            if not all(map(_ascends, below)):
                return True
            if len(cells) > 2:
                return False
        if not all(map(is_integer, cells)) or not (
            _counts_from_zero(cells) or len(cells) > 2
        ):
            return False
        # Labels are whole numbers even above a column of fractions.
        return all(
            any(is_number(x) and not is_integer(x) for x in column)
            for column in zip(*below, strict=False)
        )

    def _spans_a_row(self, record: Record) -> bool:
        """Tell whether a line has a name for each column of numbers, or nearly."""
        width, names = len(self.rows[0].cells), _filled(record)
        fits = width - 1 <= len(record.cells) <= width
        return fits and (names > 1 or width == 1 or not record.cells[0].strip())

    def place(self, above: list[Record]) -> list[Record]:
        """Sort the lines above the numbers into titles, a header and rows of missing
        values. Return those rows."""
        heading, first = self.heading, self.rows[0]
        heading.width = len(first.cells)
        heading.has_row_names = value_of(first.cells[0]) is None
        if heading.has_row_names:
            self._require_a_name(first)
        at = next((n for n, x in enumerate(above) if self._is_header(x)), len(above))
        if not heading.has_row_names:  # No line with a name can then be a row.
            at = len(above) - bool(above and self._is_header(above[-1]))
        for title in above[:at]:
            self._require_a_title(
                title, is_last=at == len(above) and title is above[-1]
            )
            heading.titles.append(title.line)
        if at < len(above):
            self._require_one_header(above[: at + 1])
            line, cells = above[at]
            heading.header = Record(line, [""] * (heading.width - len(cells)) + cells)
            heading.may_be_a_title = len(cells) < heading.width and (
                self.separator == " " or len(cells) == 1
            )
        return above[at + 1 :]

    def _is_header(self, record: Record) -> bool:
        cells, width = record.cells, self.heading.width
        if len(cells) == width:
            return width == 1 or any(map(str.strip, cells[1:]))
        # R leaves out the name of the first column.
        is_short = len(cells) == width - 1 and all(map(str.strip, cells))
        if self.heading.has_row_names:
            return is_short and (len(cells) > 1 or record.line == self.rows[0].line - 1)
        first = [row.cells[0] for row in self.rows]
        are_counted = _counts_from_zero(first) or _counts_from_zero(["0", *first])
        return is_short and (len(cells) > 1 or are_counted) and self.separator != ","

    def _require_one_header(self, lines: list[Record]) -> None:
        """Refuse a header that may be a row whose values are marks, such as n.d."""
        (line, cells), width = lines[-1], self.heading.width
        has_cells = self.separator != " " or width == 1  # Any sentence has words.
        before = [x for x in lines[-2:-1] if has_cells and x.line == line - 1]
        is_second = any(_filled(x) == width for x in before)
        if is_second or (len(cells) > 1 and len(set(cells)) == 1):
            cause = f"{', '.join(cells[:4])} may be a header, or a row without numbers"
            advice = "Keep one line of distinct names, and write missing values as NA"
            raise refusal(self.file, line, f"{cause}. {advice}")

    def _require_a_title(self, record: Record, is_last: bool) -> None:
        (line, cells), width = record, self.heading.width
        may_be_a_row = len(cells) == width or (is_last and self.heading.has_row_names)
        if may_be_a_row and any(map(is_number, cells)):
            raise refusal(
                self.file, line, "it may be a title, or a row with text in it"
            )
        if not is_last:
            return
        if self.heading.has_row_names and len(cells) == width:
            cause = f"{cells[0]!r} may be a title, or the name of a row without values"
            raise refusal(self.file, line, f"{cause}. {_ADD_NAMES}")
        is_split = self.separator == "," and width == 2
        is_split &= all(is_integer(x) for row in self.rows for x in row.cells)
        if (is_split and len(cells) == 1) or (
            _filled(record) > 1 and self.separator != " "
        ):
            raise refusal(
                self.file,
                line,
                f"the header has {len(cells)} cells, but line {self.rows[0].line} has "
                f"{width}. Name every column, and put no commas inside numbers",
            )

    def _require_a_name(self, record: Record) -> None:
        name = record.cells[0].strip()
        if self.heading.width == 1 or not is_name(name) or _NUMBER_IN_NAME.search(name):
            raise not_a_number(self.file, record, 0)


def not_a_number(file: str, record: Record, column: int) -> BadFileError:
    return refusal(
        file,
        record.line,
        f"column {column + 1} has {record.cells[column][:60]!r}, which is not a "
        "number. Write numbers without units or separators of thousands, and missing "
        "ones as NA. Only a header and a first column may have names",
    )


def _filled(record: Record) -> int:
    return sum(1 for x in record.cells if x.strip())


def _counts_from_zero(cells: list[str]) -> bool:
    return all(x.strip() == str(n) for n, x in enumerate(cells))


def _ascends(cells: list[str]) -> bool:
    values = [x for x in map(value_of, cells) if x is not None]
    return len(values) == len(cells) and all(a < b for a, b in pairwise(values))
