"""Translate the valid range of a NetCDF variable into limits on its stored numbers.

The CF conventions give the range the stored type and packed units. Many files give it
in unpacked units instead, and only the type of the attribute shows that.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

ATTRIBUTES = ("valid_range", "valid_min", "valid_max")

_LEAST_SHARE = 0.01
"""Packing that used less than this share of its integers would be implausible."""


class ValidRange(NamedTuple):
    """The least and the greatest valid stored number. None sets no limit."""

    low: Any = None
    high: Any = None
    is_ambiguous: bool = False
    """Whether the range may be in either packed or unpacked units, and so is unused."""


def valid_range(
    attributes: Mapping[str, Any],
    stored: np.dtype,
    meant: np.dtype,
    scale: Any,
    offset: Any,
) -> ValidRange:
    """Find the limits, in the type ``meant``, which ``_Unsigned`` makes of ``stored``.

    >>> int16 = np.dtype("i2")
    >>> valid_range({"valid_max": np.int16(350)}, int16, int16, 0.5, 100.0).high
    np.int16(350)
    >>> valid_range({"valid_max": 350.0}, int16, int16, 0.5, 100.0).high
    np.int16(500)
    """
    if not (given := _given(attributes)):
        return ValidRange()
    scale, offset = float(scale or 1), float(offset or 0)
    as_packed = _ordered(*(as_meant(given.get(n), stored, meant) for n in (0, 1)))
    if "valid_range" in attributes and None in as_packed[:2]:
        as_packed = ValidRange()  # As netCDF4 does, use both ends or neither.
    types = {limit.dtype for limit in given.values()}
    if types <= {stored, meant}:
        return as_packed
    is_packed = any(limit * scale + offset != limit for limit in given.values())
    if stored.kind == "f":
        # Short integers are left over when a packed variable is saved as floats.
        is_left_over = all(x.kind in "iu" and x.itemsize <= 2 for x in types)
        is_ambiguous = is_packed or (is_left_over and any(given.values()))
        return ValidRange(is_ambiguous=True) if is_ambiguous else as_packed
    if not is_packed and scale > 0:
        return as_packed

    as_unpacked = _packed(given, meant, scale, offset)
    bounds = np.iinfo(meant)
    low, high = float(given.get(0, bounds.min)), float(given.get(1, bounds.max))
    fits = all(exactly(limit, meant) is not None for limit in given.values())
    if as_unpacked is None or (fits and 1 in given and high >= bounds.max - 2):
        return as_packed
    if not fits or any(x.kind == "f" for x in types):
        return as_unpacked
    # Integers of another width, which is how Python writes a list of whole numbers.
    could_be_unpacked = sum(x is not None for x in as_unpacked[:2]) == len(given)
    is_narrow = high - low < _LEAST_SHARE * (bounds.max - bounds.min)
    is_ambiguous = could_be_unpacked or is_narrow
    return ValidRange(is_ambiguous=True) if is_ambiguous else as_packed


def as_meant(value: Any, stored: np.dtype, meant: np.dtype) -> Any:
    """Convert a number of the type ``stored`` to the ``meant`` one of the same bits."""
    number = exactly(value, stored)
    return number if number is None or meant == stored else number.view(meant)


def exactly(value: Any, dtype: np.dtype) -> Any:
    """Convert to a scalar of ``dtype``, or to None if no such scalar is equal."""
    if value is None or type(value) is dtype.type:
        return value
    given = np.asarray(value)
    if given.dtype.kind not in ("iufc" if dtype.kind == "c" else "iuf"):
        return None
    with np.errstate(all="ignore"):
        number = given.astype(dtype)[()]
    return number if number.item() == given.item() else None


def _given(attributes: Mapping[str, Any]) -> dict[int, Any]:
    """Collect the limits: the lower under the key 0, and the upper under 1."""
    if attributes.keys().isdisjoint(ATTRIBUTES):
        return {}
    pair, low, high = (np.ravel(attributes.get(key, ())) for key in ATTRIBUTES)
    is_pair = len(pair) == 2 and pair.dtype.kind in "iuf"
    return {
        n: end[0]
        for n, end in enumerate((pair[:1], pair[1:]) if is_pair else (low, high))
        if len(end) == 1 and end.dtype.kind in "iuf" and not np.isnan(end[0])
    }


def _ordered(low: Any, high: Any) -> ValidRange:
    """Drop an empty range, such as ``[0, -1]`` on bytes that lack ``_Unsigned``."""
    is_empty = low is not None and high is not None and low > high
    return ValidRange() if is_empty else ValidRange(low, high)


def _packed(
    given: Mapping[int, Any], meant: np.dtype, scale: float, offset: float
) -> ValidRange | None:
    """Pack limits that are in unpacked units. Return None if no number would be valid.

    They are rounded as the data were, so that a value at a limit stays valid.
    """
    ends = (float(given.get(0, -np.inf)), float(given.get(1, np.inf)))
    low, high = (
        np.rint((end - offset) / scale) for end in ends[:: -1 if scale < 0 else 1]
    )
    bounds = np.iinfo(meant)
    if low > high or low > bounds.max or high < bounds.min:
        return None
    return ValidRange(exactly(low, meant), exactly(high, meant))
