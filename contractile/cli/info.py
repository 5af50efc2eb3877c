"""``contractile info``: what files hold, before any job."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence

from contractile.escaping import printable
from contractile.storage import Source, expand_paths
from contractile.storage.checks import BadDtypeError
from contractile.storage.formats.sparse.compressed import SparseSource
from contractile.storage.opening import open_arrays
from contractile.storage.urls import is_url, redacted_url

_HEADINGS = ("array", "shape", "dtype", "chunks", "size", "decoding")
_REFUSALS = (ValueError, BadDtypeError, OSError, ImportError)

Entry = tuple[str, Source | Exception]


def show(paths: Sequence[str]) -> None:
    """Print a row for each array. Raise at the end if a path gave none that opens."""
    entries: list[Entry] = []
    failed = []
    for given in paths:
        for path, found in _files(given):
            entries += found
            if not any(isinstance(outcome, Source) for _, outcome in found):
                failed.append(redacted_url(path))
    print(_table(entries), flush=True)
    if failed:
        raise ValueError(f"no array can be read from {', '.join(failed)}")


def _files(given: str) -> Iterator[tuple[str, list[Entry]]]:
    try:
        paths = expand_paths(given)
    except _REFUSALS as error:
        yield given, [(redacted_url(given), error)]
    else:
        yield from ((path, list(_arrays(path))) for path in paths)


def _arrays(path: str) -> Iterator[Entry]:
    """Yield a file's arrays, each with its source or the error from opening it.

    Errors name the file by its resolved path, but the rows name it as it was typed.
    """
    shown = redacted_url(path)
    try:
        arrays = list(open_arrays(path))
    except _REFUSALS as error:
        yield shown, error
        return
    is_folder = os.path.isdir(os.path.expanduser(path))
    separator = "/" if is_folder or ":" in os.path.basename(path) else ":"
    for name, outcome in arrays:
        if is_url(path) and isinstance(outcome, Source):
            yield str(outcome), outcome
        else:
            yield f"{shown.rstrip('/')}{separator}{name}" if name else shown, outcome


def _table(entries: list[Entry]) -> str:
    cells = [(name, *_cells(x)) for name, x in entries if isinstance(x, Source)]
    rows = [tuple(map(printable, row)) for row in cells]
    widths = [max(map(len, column)) for column in zip(_HEADINGS, *rows, strict=True)]
    lines = [
        "  ".join(map(str.ljust, row, widths)).rstrip()
        for row in ([_HEADINGS, *rows] if rows else [])
    ]
    for name, outcome in entries:
        if isinstance(outcome, Exception):
            lines.append(f"{name} cannot be an operand: {outcome}")
        elif outcome.note:
            lines.append(outcome.note)
    return "\n".join(map(printable, lines))


def _cells(source: Source) -> tuple[str, ...]:
    decoding, lengths = source.decoding, [str(length) for length in source.shape]
    if source.dimensions:
        lengths = [f"{x}={n}" for x, n in zip(source.dimensions, lengths, strict=True)]
    dtype = decoding.dtype if decoding else source.dtype
    if isinstance(source, SparseSource):
        entries = f"{source.count:,} entries in {source.encoding}"
        return (
            " x ".join(lengths),
            str(dtype),
            "none",
            _size(source.scan_bytes),
            entries,
        )
    is_cut = max(source.chunks, default=1) > 1
    return (
        " x ".join(lengths) or "scalar",
        str(dtype),
        " x ".join(map(str, source.chunks)) if is_cut else "none",
        _size(math.prod(source.shape) * dtype.itemsize),
        f"from {source.dtype}: {decoding}" if decoding else "none",
    )


def _size(count: float) -> str:
    """Format a number of bytes in decimal units, as budgets are written.

    >>> _size(12), _size(999_999), _size(1_234_567_890)
    ('12 B', '1 MB', '1.23 GB')
    """
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.0f} PB"
