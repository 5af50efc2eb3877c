"""What one cell of a text file stands for."""

from __future__ import annotations

import math
import re

_MISSING = ("", "na", "n/a", "#n/a", "<na>", "null", "none", "\\n", ".")
_WORDS = dict.fromkeys(_MISSING, math.nan) | {"true": 1.0, "false": 0.0}
_RESPELLED = str.maketrans({",": ".", "\N{MINUS SIGN}": "-", "d": "e", "_": "?"})
_DATE_OR_TIME = re.compile(r"\d{1,4}([-/])\d\d?(\1|$)|\d\d?\.\d\d?\.\d\d|\d\d?:\d\d")
_QUANTITY = re.compile(r"[A-Z]{3} [-\d.,]+|[-+.,\d]+ \w+|[-+]?\d*[.,]\d+\w*")
_INTEGER = re.compile(r"[-+]?\d+")
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
"""A number whose point or comma may be a decimal one, or may separate thousands."""


def value_of(cell: str) -> float | None:
    """Return a cell's number, NaN if it marks a missing one, or else None.

    >>> [value_of(x) for x in ("1,5", " 2D3", "NA", "1,234.5", "5%", "1_2")]
    [1.5, 2000.0, nan, None, None, None]
    """
    cell = cell.strip().lower()
    if cell in _WORDS:
        return _WORDS[cell]
    try:
        return float(cell.translate(_RESPELLED))
    except ValueError:
        return None


def is_number(cell: str) -> bool:
    return (value := value_of(cell)) is not None and not math.isnan(value)


def is_integer(cell: str) -> bool:
    return bool(_INTEGER.fullmatch(cell.strip()))


def is_name(cell: str) -> bool:
    """Tell a name or a date from a number, even one that cannot be read.

    >>> [is_name(x) for x in ("7SK", "2020-01-31", "$5", "1 234", "5 kg", "1.5x", "NA")]
    [True, True, False, False, False, False, False]
    """
    cell = cell.strip()
    if value_of(cell) is not None:
        return False
    if _DATE_OR_TIME.match(cell):
        return True
    is_error = cell.startswith("#") and cell.endswith(("!", "?"))  # as in #DIV/0!
    return any(map(str.isalpha, cell)) and not (is_error or _QUANTITY.fullmatch(cell))
