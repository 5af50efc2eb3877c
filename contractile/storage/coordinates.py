"""Whether the coordinates of several files let them be joined."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from contractile.extras import require
from contractile.storage.base import Coordinate, Source
from contractile.storage.checks import BadFileError
from contractile.storage.decoding import decoding_of, text


def coordinate(
    stored: np.ndarray, attributes: Mapping[str, Any], name: str
) -> Coordinate:
    decoding = decoding_of(attributes, stored.dtype.newbyteorder("="), name)
    return Coordinate(
        stored if decoding is None else decoding.apply(stored),
        text(attributes.get("units")),
        text(attributes.get("calendar")),
    )


def text_coordinate(labels: np.ndarray) -> Coordinate:
    """Make a coordinate of names, which may be stored as bytes with padding."""
    return Coordinate(np.array([(text(x) or "").rstrip("\0 ") for x in labels], str))


def repeats(expected: Coordinate, stored: np.ndarray) -> bool:
    """Whether numbers that are not packed say the same, whatever their attributes."""
    known = expected.values
    return (
        stored.shape == known.shape
        and known.dtype.kind != "U"
        and not is_time(expected)
        and (
            stored.tobytes() == known.tobytes()
            if stored.dtype == known.dtype
            else bool((stored == known).all())
        )
    )


def is_time(coordinate: Coordinate) -> bool:
    return " since " in (coordinate.units or "")


def differ(one: Coordinate, other: Coordinate) -> str | None:
    """Describe the first place where two coordinates differ beyond rounding."""
    ours, theirs = one.values, _in_units_of(one, other)
    if theirs is None or (ours == theirs).all():
        return None
    alike = _alike(ours, theirs, is_time(one))
    if alike.all():
        return None
    index = alike.argmin()
    return f"{theirs[index]} at index {index}, not {ours[index]}"


def _alike(ours: np.ndarray, theirs: np.ndarray, are_times: bool) -> np.ndarray:
    if "f" not in (kinds := {ours.dtype.kind, theirs.dtype.kind}) or "U" in kinds:
        return ours == theirs
    # Even doubles may have been through single precision. But times and the numbers
    # of stations are large, and are told apart by their last digits.
    are_exact = are_times or all((x == np.rint(x)).all() for x in (ours, theirs))
    is_single = np.float32 in (ours.dtype, theirs.dtype)
    tolerance = 1e-14 if are_exact and not is_single else 2e-7
    return np.isclose(ours, theirs, rtol=tolerance, atol=0, equal_nan=True)


def require_disjoint(sources: Sequence[Source], axis: int, label: str) -> None:
    """Raise if two files cover the same stretch of the axis that they are joined on."""
    given = [
        (source, source.coordinates[axis])
        for source in sources
        if source.coordinates and axis in source.coordinates
        if source.coordinates[axis].values.dtype.kind != "U"  # Names have no order.
    ]
    known = [(source, _in_units_of(given[0][1], each)) for source, each in given]
    files = [(source, x) for source, x in known if x is not None and x.size]
    if len(files) < 2:
        return
    values = np.concatenate([x for _, x in files])
    owners = np.repeat(np.arange(len(files)), [len(x) for _, x in files])
    order = np.argsort(values, kind="stable")
    values, owners = values[order], owners[order]
    borders = owners[:-1] != owners[1:]
    for at in np.flatnonzero(borders & (values[:-1] == values[1:]))[:1]:
        raise BadFileError(
            f"{files[owners[at + 1]][0]} repeats the {label} {values[at]} of "
            f"{files[owners[at]][0]}"
        )
    # Unordered labels, such as the numbers of stations, cover no stretch.
    if np.count_nonzero(borders) < len(files) or not all(
        _is_sorted(x) for _, x in files
    ):
        return
    spans = sorted(((x.min(), x.max(), str(source)) for source, x in files))
    for (start, stop, first), (low, high, second) in itertools.pairwise(spans):
        if low <= stop:
            raise BadFileError(
                f"{second} overlaps {first}: its {label} runs from {low} to {high}, "
                f"and the other's from {start} to {stop}"
            )


def _is_sorted(values: np.ndarray) -> bool:
    return bool((values[:-1] <= values[1:]).all() or (values[:-1] >= values[1:]).all())


def _in_units_of(first: Coordinate, other: Coordinate) -> np.ndarray | None:
    """Convert times that count from another start, or return None if none can."""
    if first.units == other.units or not (is_time(first) and is_time(other)):
        return other.values
    cftime = require("cftime", "netcdf")
    calendar = other.calendar or "standard"
    try:
        dates = cftime.num2date(other.values, other.units, calendar)
        return np.asarray(cftime.date2num(dates, first.units, calendar))
    except (ValueError, OverflowError):  # as for "months since", of no fixed length
        return None
