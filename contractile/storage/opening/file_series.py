"""Many files as the parts of one array."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from numpy.lib.array_utils import normalize_axis_index

from contractile.storage import coordinates
from contractile.storage.base import Source
from contractile.storage.checks import BadFileError
from contractile.storage.opening.path_patterns import Path, expand_paths
from contractile.storage.opening.round_trips import opening
from contractile.storage.opening.sources import source_openers


def open_sources(
    paths: Path | Iterable[Path], axis: int | None = None, stack: bool = False
) -> list[Source]:
    """Open sources that can be joined along ``axis``, or stacked on a new one there.

    Their dtypes, packings and chunks may differ. No file is left open.
    """
    expanded = expand_paths(paths)
    with opening(expanded):
        return _open_each(expanded, axis, stack)


def _open_each(expanded: Sequence[str], axis: int | None, stack: bool) -> list[Source]:
    # All are found first, so that each loop's code stays in the processor's cache.
    openers = source_openers(expanded)
    first = openers[0]({} if len(expanded) > 1 else None)
    if len(expanded) == 1 and not (axis or stack):  # It may have no axis at all.
        return [first]
    axis = joined_axis(first, axis, stack)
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
    _require_same_units(sources)
    if joined is not None:
        coordinates.require_disjoint(sources, axis, _label(sources, axis))
    for source in sources:
        source.coordinates = None  # Each task would carry them.
    return sources


def joined_axis(first: Source, axis: int | None, stack: bool) -> int:
    """Return the axis that the user chose, or else the usual one for the format."""
    if axis is None:
        return 0 if stack else first.join_axis
    return axis


def _require_same_units(sources: Sequence[Source]) -> None:
    """Raise if two files state different units. One that states none fits any."""
    stated = [(x, units) for x in sources if (units := (x.units or "").strip())]
    for source, units in stated:
        if units != stated[0][1]:
            raise BadFileError(
                f"{source} does not fit {stated[0][0]}: its units are {units}, not "
                f"{stated[0][1]}. Open them separately, convert one if need be, and "
                "join them with np.concatenate"
            )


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
        if labels := other.labels_differ(first, axis):
            return labels
        if axis not in ours or theirs.get(axis, ours[axis]) is ours[axis]:
            continue
        if joined is None and coordinates.is_time(ours[axis]):
            continue  # Stacked files, such as one for each year, have their own times.
        if len(ours[axis].values) != len(theirs[axis].values):
            continue  # One of them was not written to its end.
        if where := coordinates.differ(ours[axis], theirs[axis]):
            return f"its {_label([first], axis)} is {where}"
    return None
