"""Calls of functions on operands and scalars, compared and named exactly."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np


class Slot(int):
    """A placeholder, among a call's arguments, for the operand with this number."""

    def __repr__(self) -> str:
        return f"${self:d}"


@dataclass(frozen=True, eq=False)
class Call:
    """An elementwise function with its scalars, which keep their Python types."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...] = ()

    def __call__(self, values: Any, **more: Any) -> Any:
        given = [values[x] if type(x) is Slot else x for x in self.arguments]
        return self.function(*given, **dict(self.keywords), **more)

    @property
    def is_cast(self) -> bool:
        return self.function is astype

    @property
    def known_name(self) -> str | None:
        """The function's full name if it is NumPy's, SciPy's or ours, or else None.

        Anyone can give a function any name, so other names do not identify it.
        """
        function = self.function
        name = getattr(function, "__name__", "")
        for library in ("numpy", "scipy.special"):
            if getattr(sys.modules.get(library), name, None) is function:
                return f"{library}.{name}"
        ours = str(getattr(function, "__module__", "")).startswith("contractile.")
        return f"contractile.{name}" if ours else None

    @property
    def is_stateless(self) -> bool:
        """Whether the function is known to hold no data, as a closure might."""
        function = self.function
        package = (getattr(function, "__module__", None) or "").partition(".")[0]
        return isinstance(function, np.ufunc) or (
            package in ("numpy", "contractile")
            and hasattr(function, "__name__")
            and getattr(function, "__closure__", None) is None
            and not hasattr(function, "__self__")
        )

    def text(self, operands: Sequence[str]) -> str:
        """Write the call as in Python, with these names for its operands."""
        given = [operands[x] if type(x) is Slot else str(x) for x in self.arguments]
        given += [f"{key}={value}" for key, value in self.keywords]
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return f"{name}({', '.join(given)})"

    @cached_property
    def _key(self) -> Hashable:
        arguments = [x if type(x) is Slot else _exact_key(x) for x in self.arguments]
        return self.function, self.keywords and _exact_key(self.keywords), *arguments

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Call) or self.function != other.function:
            return False
        return self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def _exact_key(value: Any) -> Hashable:
    """Return a key that only values of the same type and the same bits share.

    Python's ``==`` confuses 1, 1.0 and True, and the two zeros. NumPy's ``repr``
    follows the print options, which may hide a scalar's type or its last digits.
    """
    kind: Any = type(value)
    if kind in (Slot, int, bool, str) or value is None:
        return kind, value
    if kind is float and value:  # Only the two zeros need their bits, and NaN.
        return kind, value if value == value else np.float64(value).tobytes()
    if isinstance(value, tuple | list):
        return kind, *map(_exact_key, value)
    if not isinstance(value, float | complex | np.generic | np.ndarray):
        return kind, repr(value)
    array = np.asarray(value)
    if array.dtype.char in "gG":  # A long double's bytes include arbitrary padding.
        parts = (*array.real.flat, *array.imag.flat)
        return kind, array.dtype, array.shape, *map(np.format_float_scientific, parts)
    return kind, array.dtype, array.shape, array.tobytes()


def astype(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Cast the values. Stored digests hold this function's name."""
    return np.asarray(values).astype(dtype, copy=False)


def scalar_digest(value: Any) -> str:
    """Write a scalar for a digest. NumPy's ``repr`` would follow print options."""
    if isinstance(value, np.generic | np.ndarray):
        if value.dtype.char == "G":  # Its ``item`` is a NumPy scalar again.
            with np.printoptions(legacy=False):
                return f"{value.dtype.name} {value.item()!r}"
        exact: Any = np.format_float_scientific if value.dtype.char == "g" else None
        return f"{value.dtype.name} {exact(value) if exact else repr(value.item())}"
    return value.name if isinstance(value, np.dtype) else repr(value)
