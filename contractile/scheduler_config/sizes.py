"""Memory sizes and counts as users write them."""

from __future__ import annotations

import math
import numbers
import re

from dask.utils import parse_bytes

# Dask's parser alone is too forgiving: it reads "" as 1 byte and "2 5GB" as 25 GB.
_SIZE = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?\s*[a-z]*\s*", re.IGNORECASE)


def parse_memory(value: int | float | str) -> int:
    """Convert a size to bytes. A number without a unit counts bytes.

    >>> parse_memory("2GB"), parse_memory("1.5 KiB"), parse_memory(4e6)
    (2000000000, 1536, 4000000)
    """
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise TypeError(
            f"memory must be a number of bytes or a size such as '2GB', not {value!r}"
        )
    size = _parse_text(value) if isinstance(value, str) else value
    if not 1 <= size < math.inf:
        raise ValueError(
            f"memory must be a positive, finite size such as '2GB', not {value!r}"
        )
    return int(size)


def _parse_text(text: str) -> int:
    try:
        if _SIZE.fullmatch(text):
            return parse_bytes(text.strip())
    except (ValueError, OverflowError):
        pass
    raise ValueError(
        f"memory {text!r} is not a size: write a number and a unit, "
        "such as '500MB', '2.5GB' or '4GiB'"
    )


def parse_count(name: str, value: object) -> int | None:
    """Check a number of workers or threads; ``None`` leaves the choice open."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if int(value) < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return int(value)
