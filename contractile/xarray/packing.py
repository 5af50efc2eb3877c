"""Values as CF stores them: scaled, rounded, and with a number in place of NaN."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from contractile.ir import Call, Map, Node, Slot

KEYS = frozenset(
    ("dtype", "scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")
)
"""The part of an encoding that says how values are packed."""


@dataclass(frozen=True)
class Packing:
    """How one variable's values become the stored numbers."""

    name: str
    dtype: np.dtype
    scale: Any
    offset: Any
    missing: tuple[Any, ...]
    """The numbers that readers take for NaN. NaN is stored as the first."""
    attributes: dict[str, Any]
    """Those that tell a reader all this."""
    reserved: tuple[Any, ...] = ()
    """Numbers that the format's readers take for NaN, though no attribute says so."""

    @classmethod
    def of(cls, name: str, dtype: np.dtype, encoding: Mapping[str, Any]) -> Packing:
        """Check the encoding of a variable whose values have this dtype."""
        given = {key: x for key in KEYS if (x := encoding.get(key)) is not None}
        stored = meant = np.dtype(given.pop("dtype", dtype)).newbyteorder("=")
        if stored.kind not in "biufc" or (dtype.kind == "c") > (stored.kind == "c"):
            raise TypeError(f"store: {name}, of {dtype}, cannot be stored as {stored}")
        if (sign := given.pop("_Unsigned", None)) and stored.kind in "iu":
            kind = "u" if str(sign).lower() == "true" else "i"
            meant = np.dtype(f"{kind}{stored.itemsize}")
        for key in given.keys() & {"scale_factor", "add_offset"}:
            given[key] = _factor(name, key, given[key])
        missing: list[Any] = []
        for key in (x for x in ("_FillValue", "missing_value") if x in given):
            numbers = [_fill(name, key, x, stored, meant) for x in np.ravel(given[key])]
            given[key] = numbers[0] if len(numbers) == 1 else np.array(numbers)
            missing += [x for x in numbers if x == x and x not in missing]
        scale, offset = given.get("scale_factor"), given.get("add_offset")
        attributes = dict(sorted(given.items()))
        return cls(name, meant, scale, offset, tuple(missing), attributes)

    @property
    def is_scaled(self) -> bool:
        return self.scale is not None or self.offset is not None

    def call(self, dtype: np.dtype) -> Call | None:
        """Return the call that packs values, or None if they are stored as they are."""
        # Integers have no NaN, so a fill value among them is meant as one.
        missing = self.missing if self.is_scaled or dtype.kind in "fc" else ()
        if dtype == self.dtype and not (self.is_scaled or missing):
            return None
        keywords = {
            "name": self.name,
            "dtype": self.dtype,
            "scale": self.scale,
            "offset": self.offset,
            "missing": tuple(x.item() for x in missing),
            "reserved": self.reserved,
        }
        return Call(packed, (Slot(0),), tuple(sorted(keywords.items())))

    def of_node(self, node: Node) -> Node:
        call = self.call(node.dtype)
        return node if call is None else Map(node.shape, self.dtype, (node,), call)

    def of_values(self, values: np.ndarray) -> np.ndarray:
        call = self.call(values.dtype)
        return values if call is None else np.asarray(call([values]))


def packed(
    values: np.ndarray,
    *,
    name: str,
    dtype: np.dtype,
    scale: Any,
    offset: Any,
    missing: tuple[Any, ...],
    reserved: tuple[Any, ...],
) -> np.ndarray:
    """Return the stored numbers, or raise for a value that would read back as another.

    It rounds where xarray does. Stopped jobs store its name and its keywords.
    """
    values = np.asarray(values)

    def refuse(where: Any, why: str) -> None:
        if where.any():
            value = values[where][0]
            raise ValueError(f"store: cannot pack the value {value!s} of {name}: {why}")

    gaps = np.isnan(values) if values.dtype.kind in "fc" else np.False_
    with np.errstate(all="ignore"):
        numbers = _scaled(values, scale, offset, bool(missing))
        if dtype.kind in "fc":
            stored = numbers.astype(dtype)
            refuse(np.isinf(stored) & ~np.isinf(values), f"it overflows {dtype}")
        else:
            if not missing:
                refuse(gaps, f"{dtype} has no NaN, so the encoding needs a _FillValue")
            numbers = np.rint(numbers) if numbers.dtype.kind == "f" else numbers
            low, high = (0, 1) if dtype.kind == "b" else _limits(dtype)
            # Unlike ``high``, the next number is exact in floating point.
            refuse(
                (numbers < low) | (numbers >= high + 1),
                f"it is out of the range of {dtype}, which with this encoding is "
                + " to ".join(
                    f"{x * (scale or 1) + (offset or 0)}" for x in (low, high)
                ),
            )
            stored = numbers.astype(dtype)
    for number in (*missing, *reserved):
        refuse(
            (stored == number) & ~gaps,
            f"it would be stored as the fill value {number}, and read as missing. Give "
            "the encoding another _FillValue",
        )
    return np.where(gaps, dtype.type(missing[0]), stored) if missing else stored


def _limits(dtype: np.dtype) -> tuple[int, int]:
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def _scaled(values: np.ndarray, scale: Any, offset: Any, masked: bool) -> np.ndarray:
    if values.dtype == np.float16:
        values = values.astype(np.float32)
    elif values.dtype == bool:
        values = values.astype(np.int64)
    if scale is None and offset is None:
        return values
    factors = [] if masked else [type(x) for x in (scale, offset) if x is not None]
    is_float = values.dtype.kind in "fc"
    numbers = values.astype(
        np.result_type(values.dtype, *factors) if is_float else float
    )
    if offset is not None:
        numbers -= offset
    if scale is not None:
        numbers /= scale
    return numbers


def _factor(name: str, key: str, given: Any) -> Any:
    number = np.asarray(given)
    is_real = number.size == 1 and number.dtype.kind in "iuf"
    if not (is_real and np.isfinite(number)) or (key == "scale_factor" and not number):
        raise ValueError(f"store: the {key} of {name} cannot be {given!r}")
    return number.ravel()[0] if isinstance(given, np.ndarray | list) else given


def _fill(name: str, key: str, given: Any, stored: np.dtype, meant: np.dtype) -> Any:
    """Return a fill value as a stored number. It may be written with either sign."""
    for dtype in (meant, stored) if given.dtype.kind in "biufc" else ():
        with np.errstate(all="ignore"):
            number = given.astype(dtype)
        is_near = dtype.kind in "fc" and np.isinf(number) == np.isinf(given)
        if is_near or number == given:
            return number.view(meant)
    raise ValueError(
        f"store: the {key} of {name} is {given}, which {meant} cannot hold"
    )
