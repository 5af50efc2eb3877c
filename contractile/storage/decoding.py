"""From stored numbers to the values that they stand for, by the CF conventions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from contractile.storage import valid_ranges
from contractile.storage.checks import BadFileError
from contractile.storage.valid_ranges import ValidRange, as_meant, exactly, valid_range

PACKING = frozenset(("scale_factor", "add_offset", "_Unsigned"))
_MASKING = ("_FillValue", "missing_value", *valid_ranges.ATTRIBUTES)
ATTRIBUTES = PACKING.union(_MASKING)
"""All that ``decoding_of`` looks at."""

_AMBIGUOUS_RANGE = (
    "has a valid range whose type does not show whether it is in packed or unpacked "
    "units. Open it with decode=True to decode it without that range, as xarray does, "
    "or with decode=False for the stored numbers"
)
DEFAULT_FILLS = {
    "i1": -127,
    "u1": 255,
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}


@dataclass(frozen=True, eq=False)
class Decoding:
    """The steps from stored numbers to values.

    The numbers are NumPy scalars, whose own precision is part of the result. Stopped
    jobs hold a digest of the operations in ``apply``, so those must not change.
    """

    dtype: np.dtype
    """Of the decoded values."""
    integer: np.dtype | None = None
    """What the stored integers are meant as, if that is of the other signedness."""
    missing: tuple[Any, ...] = ()
    """Stored numbers that stand for NaN, as do those outside the valid range."""
    valid_min: Any = None
    valid_max: Any = None
    scale: Any = None
    offset: Any = None
    doubt: str | None = None
    """Why the user must choose whether to decode, worded to follow a file's name."""

    def apply(self, x: Any) -> Any:
        """Decode a NumPy array or a lazy one, rounding where xarray rounds."""
        if self.integer is not None:
            x = x.astype(self.integer)
        tests = [x == number for number in self.missing]
        if self.valid_min is not None:
            tests.append(x < self.valid_min)
        if self.valid_max is not None:
            tests.append(x > self.valid_max)
        x = self._cast(x)
        if tests:
            nan = complex(np.nan, np.nan) if self.dtype.kind == "c" else np.nan
            x = np.where(functools.reduce(operator.or_, tests), self.dtype.type(nan), x)
        if self.scale is not None:
            x = self._cast(x * self.scale)
        if self.offset is not None:
            x = self._cast(x + self.offset)
        return x

    def is_like(self, other: Decoding | None) -> bool:
        """Whether they differ only in the values of their scales and offsets."""
        return other is not None and self._form == other._form

    @property
    def _form(self) -> Hashable:
        numbers = (*self.missing, self.valid_min, self.valid_max)
        kinds = tuple(map(type, (*numbers, self.scale, self.offset)))
        return self.dtype, str(self.integer), numbers, kinds

    def _cast(self, x: Any) -> Any:
        return x if x.dtype == self.dtype else x.astype(self.dtype)

    def __eq__(self, other: object) -> bool:
        """Compare the texts, which tell the numbers' precision and equate NaNs."""
        return self is other or (
            isinstance(other, Decoding) and repr(self) == repr(other)
        )

    def __hash__(self) -> int:
        return hash(repr(self))

    def __str__(self) -> str:
        """List the steps in their order.

        >>> print(Decoding(np.dtype("f4"), missing=(-1,), scale=0.5, offset=3.0))
        missing -1, times 0.5, plus 3.0
        """
        steps = {
            "as": self.integer,
            "missing": " or ".join(map(str, self.missing)) or None,
            "valid from": self.valid_min,
            "valid to": self.valid_max,
            "times": self.scale,
            "plus": self.offset,
        }
        words = [f"{word} {x!s}" for word, x in steps.items() if x is not None]
        summary = ", ".join(words) or f"as {self.dtype}"
        return f"{summary} (if decode=True)" if self.doubt else summary


def chosen_decoding(
    decoding: Decoding | None, decode: bool | None, name: object
) -> Decoding | None:
    """Apply the user's ``decode=``. With None, refuse a decoding that is in doubt."""
    if decode is None and decoding is not None and decoding.doubt:
        raise BadFileError(f"{name} {decoding.doubt}")
    return decoding if decode or decode is None else None


def decoding_of(
    attributes: Mapping[str, Any], stored: np.dtype, name: str, netcdf: bool = False
) -> Decoding | None:
    """Find the decoding that attributes ask for, or None if they change nothing.

    The dtype and the arithmetic are xarray's. In a ``netcdf`` file, values that come
    out as floats are also missing wherever netCDF4 masks them: outside the valid range,
    and at the default fill, unless they are bytes, which have no number to spare.
    """
    if stored.kind == "b" or (not netcdf and ATTRIBUTES.isdisjoint(attributes)):
        return None
    given = [(key, attributes[key]) for key in ATTRIBUTES.intersection(attributes)]
    if not all(type(x) is np.ndarray and not x.dtype.hasobject for _, x in given):
        return _decoding_of(attributes, stored, name, netcdf)
    # The files of an archive mostly say the same.
    said = frozenset([(key, x.dtype, x.tobytes()) for key, x in given])
    cell = _remembered(said, stored, netcdf)
    if not cell:
        cell.append(_decoding_of(attributes, stored, name, netcdf))
    return cell[0]


@functools.lru_cache(64)
def _remembered(*key: Hashable) -> list[Decoding | None]:
    return []


def _decoding_of(
    attributes: Mapping[str, Any], stored: np.dtype, name: str, netcdf: bool
) -> Decoding | None:
    integer = _meant_as(attributes.get("_Unsigned"), stored)
    scale, offset = (
        _factor(attributes, key, name) for key in ("scale_factor", "add_offset")
    )
    declared = [
        value
        for key in ("_FillValue", "missing_value")
        if key in attributes
        for value in np.ravel(attributes[key])
    ]
    fills = [value for value in declared if value == value]
    dtype = meant = stored if integer is None else integer
    if scale is not None or offset is not None:
        # After a fill of NaN, xarray takes floats for decoded, and keeps their dtype.
        if fills or not declared or stored.kind != "f":
            dtype = _unpacked(dtype, scale, offset)
    elif fills and dtype.kind in "iu":
        dtype = np.dtype("f4" if dtype.itemsize <= 2 else "f8")
    if not fills and integer is None and scale in (None, 1) and offset in (None, 0):
        if offset is None and np.dtype(type(scale)) == stored:
            dtype = stored
        scale = offset = None  # They change the dtype at most.

    valid = ValidRange()
    if netcdf and dtype.kind == "f":
        valid = valid_range(attributes, stored, meant, scale, offset)
        if "_FillValue" not in attributes and stored.itemsize > 1:
            fills.append(default_fill(stored))
    missing = [as_meant(value, stored, meant) for value in fills]
    if integer is not None:
        missing += [exactly(value, integer) for value in fills]
    if stored.kind in "fc":
        missing += [_rounded(value, stored) for value in fills]
    decoding = Decoding(
        dtype,
        integer,
        tuple(dict.fromkeys(x for x in missing if x is not None)),
        valid.low,
        valid.high,
        dtype.type(scale) if type(scale) in (int, float) else scale,
        dtype.type(offset) if type(offset) in (int, float) else offset,
        _AMBIGUOUS_RANGE if valid.is_ambiguous else None,
    )
    steps = (integer, *decoding.missing, *valid[:2], scale, offset, decoding.doubt)
    is_idle = dtype == stored and all(step is None for step in steps)
    return None if is_idle else decoding


def default_fill(stored: np.dtype) -> Any:
    """Return what NetCDF puts where nothing was written, if it has this dtype."""
    return DEFAULT_FILLS.get(stored.str[1:])


def text(value: Any) -> str | None:
    """Return an attribute as a string, whichever way its library gives one."""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return str(value) if isinstance(value, str) else None


def _meant_as(unsigned: Any, stored: np.dtype) -> np.dtype | None:
    kinds = {("i", "true"): "u", ("u", "false"): "i"}
    kind = kinds.get((stored.kind, (text(unsigned) or "").lower()))
    return np.dtype(f"{kind}{stored.itemsize}") if kind else None


def _factor(attributes: Mapping[str, Any], key: str, name: str) -> Any:
    """Read a scale or offset. It is a Python number if the file gave no precision."""
    value = attributes.get(key)
    if value is None or type(value) in (int, float):
        return value
    if (written := text(value)) is not None:
        try:
            return float(written)
        except ValueError:
            return None  # netCDF4 too takes this for a remark, and unpacks nothing.
    numbers = np.ravel(value)
    if numbers.dtype.kind not in "iuf" or len(set(numbers.tolist())) != 1:
        raise BadFileError(f"{name} has the {key} {value}, which is not one number")
    return numbers[0]


def _unpacked(dtype: np.dtype, scale: Any, offset: Any) -> np.dtype:
    result = np.dtype(type(offset if scale is None else scale))
    if offset is not None:
        alike = scale is not None and np.dtype(type(offset)) == result
        if not alike or (dtype.kind in "iu" and dtype.itemsize == 4):
            result = np.dtype("f8")
    if result.kind != "f":  # xarray gives integers, which overflow and hold no NaN.
        result = np.dtype("f8")
    return np.promote_types(result, "c8") if dtype.kind == "c" else result


def _rounded(fill: Any, stored: np.dtype) -> Any:
    """Find the stored float for a fill value that was written in another precision.

    >>> _rounded(np.float64(1e20), np.dtype("f4"))
    np.float32(1e+20)
    >>> _rounded(np.float32(-999.9), np.dtype("f8"))
    np.float64(-999.9)
    """
    if not isinstance(fill, np.number) or (
        np.iscomplexobj(fill) and stored.kind == "f"
    ):
        return None
    if isinstance(fill, np.floating) and fill.itemsize < stored.itemsize:
        fill = np.float64(np.format_float_scientific(fill))
    with np.errstate(all="ignore"):
        number = fill.astype(stored)
    # A fill beyond the range of the type must not hide its zeros or infinities.
    return number if number and np.isfinite(number) else None
