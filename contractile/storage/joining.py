"""Many files as the parts of one array."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Sequence

from numpy.lib.array_utils import normalize_axis_index

from contractile.storage import coordinates
from contractile.storage.base import Source
from contractile.storage.checks import BadFileError, explained
from contractile.storage.opening import readings, source_openers, split
from contractile.storage.places import Remote, is_url, place
from contractile.storage.staging import SUFFIX

Path = str | os.PathLike[str]


def expand_paths(paths: Path | Iterable[Path]) -> list[str]:
    """Each pattern gives its matches in natural order; a list keeps its own order."""
    given = [paths] if isinstance(paths, str | bytes | os.PathLike) else list(paths)
    if not given:
        raise ValueError("the list of paths is empty")
    return [path for each in given for path in _matches(os.fsdecode(each))]


def _matches(text: str) -> list[str]:
    if not _is_pattern(text) or split(text) is not None:
        return [text]
    for pattern, name in readings(text):
        if _is_pattern(pattern) and (found := _glob(pattern)):
            after = f":{name}" if name else ""
            return [path + after for path in sorted(found, key=_natural)]
    raise FileNotFoundError(f"no file matches {text}")


def _is_pattern(text: str) -> bool:
    """A web server lists nothing to match against, and ``?`` starts a query."""
    return glob.has_magic(text) and not text.startswith(("http://", "https://"))


def _glob(pattern: str) -> list[str]:
    if is_url(pattern):
        where = place(pattern)
        assert isinstance(where, Remote)
        with explained(f"list {pattern}"):
            where.fs.invalidate_cache()
            found = [where.fs.unstrip_protocol(x) for x in where.fs.glob(where.path)]
    else:
        pattern = os.path.expanduser(pattern.removeprefix("file://"))
        found = glob.glob(pattern, recursive=True)
    return [path for path in found if not path.rstrip("/").endswith(SUFFIX)]


def _natural(path: str) -> tuple[list[int | str], str]:
    """Orders by the numbers in a name, not by their digits.

    >>> sorted(["a10.nc", "a2.nc", "a1.nc"], key=_natural)
    ['a1.nc', 'a2.nc', 'a10.nc']
    """
    parts = re.split(r"([0-9]+)", path)
    return [int(x) if index % 2 else x for index, x in enumerate(parts)], path


def open_sources(
    paths: Path | Iterable[Path], axis: int = 0, stack: bool = False
) -> list[Source]:
    """Sources that can be joined along ``axis``, or stacked on a new one there.

    Their dtypes, packings and chunks may differ. No file is left open.
    """
    expanded = expand_paths(paths)
    # All are found first, so that each loop's code stays in the processor's cache.
    openers = source_openers(expanded)
    first = openers[0]({} if len(expanded) > 1 else None)
    if len(expanded) == 1 and not (axis or stack):  # It may have no axis at all.
        return [first]
    axis = normalize_axis_index(axis, len(first.shape) + stack, str(first))
    joined = None if stack else axis
    sources = [first]
    expected = {n: x for n, x in (first.coordinates or {}).items() if n != joined}
    for opener in openers[1:]:
        sources.append(source := opener(expected))
        if difference := _difference(first, source, joined):
            raise BadFileError(f"{source} does not fit {first}: {difference}")
        if source.coordinates:  # The others, kept for every file, could fill memory.
            source.coordinates = {
                n: x for n, x in source.coordinates.items() if n == joined
            }
    if joined is not None:
        coordinates.require_disjoint(sources, axis, _label(sources, axis))
    for source in sources:
        source.coordinates = None  # Each task would carry them.
    return sources


def _label(sources: Sequence[Source], axis: int) -> str:
    names = (source.dimensions[axis] for source in sources if source.dimensions)
    return next(names, f"coordinate of axis {axis}")


def _difference(first: Source, other: Source, joined: int | None) -> str | None:
    if first.dimensions and other.dimensions and first.dimensions != other.dimensions:
        return f"its dimensions are {other.dimensions}, not {first.dimensions}"
    shared = [axis for axis in range(len(first.shape)) if axis != joined]
    if len(first.shape) != len(other.shape) or any(
        first.shape[axis] != other.shape[axis] for axis in shared
    ):
        rule = "" if joined is None else f", and only axis {joined} may differ"
        return f"its shape is {other.shape}, not {first.shape}{rule}"
    ours, theirs = first.coordinates or {}, other.coordinates or {}
    for axis in shared:
        if axis not in ours or theirs.get(axis, ours[axis]) is ours[axis]:
            continue
        if joined is None and coordinates.is_time(ours[axis]):
            continue  # Stacked files, such as one for each year, have their own times.
        if len(ours[axis].values) != len(theirs[axis].values):
            continue  # One of them was not written to its end.
        if where := coordinates.differ(ours[axis], theirs[axis]):
            return f"its {_label([first], axis)} is {where}"
    return None
