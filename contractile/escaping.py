"""Making names from files and command lines safe to show."""

from __future__ import annotations

import re

# Control characters, line separators, the marks that reorder text, and surrogates.
_UNSAFE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]",
)
# Python reads a byte of a file name that is not UTF-8 as this plus the byte.
_UNDECODED = 0xDC00


def printable(text: str) -> str:
    r"""Escape what a terminal would obey, and what UTF-8 cannot encode.

    The result is one line. Letters of every script stay as they are.

    >>> print(printable("é\x1b[2J\n" + b"\xff.npy".decode(errors="surrogateescape")))
    é\x1b[2J\x0a\xff.npy
    """
    return _UNSAFE.sub(_escaped, text)


def _escaped(found: re.Match[str]) -> str:
    code = ord(found[0])
    if 0x80 <= code - _UNDECODED <= 0xFF:
        return f"\\x{code - _UNDECODED:02x}"
    return f"\\x{code:02x}" if code < 0x80 else f"\\u{code:04x}"
