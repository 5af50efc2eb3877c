"""The standard's dtypes, which are NumPy's, and its functions of them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from contractile.api.array import Array, check_device
from contractile.array_api._arrays import lazy, returned

__all__ = [
    "__array_namespace_info__",
    "astype",
    "can_cast",
    "finfo",
    "iinfo",
    "isdtype",
    "result_type",
]

DTYPES = {
    name: np.dtype(name)
    for name in (
        "bool",
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
        "float32",
        "float64",
        "complex64",
        "complex128",
    )
}

__array_namespace_info__ = np.__array_namespace_info__
"""NumPy's answers are ours: one device, ``"cpu"``, and the same default dtypes."""


@dataclass(frozen=True)
class FloatInfo:
    """The limits of a floating-point dtype, as Python's numbers."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: np.dtype


def _dtype(value: Any) -> Any:
    return value.dtype if isinstance(value, Array | np.ndarray) else value


def astype(x: Array, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Array:
    check_device(device)
    x = lazy(x)
    return x if x.dtype == dtype and not copy else returned(x.astype(dtype))


def can_cast(from_: Any, to: Any, /) -> bool:
    return np.can_cast(_dtype(from_), to)


def finfo(type: Any, /) -> FloatInfo:
    info = np.finfo(_dtype(type))
    limits = info.eps, info.max, info.min, info.smallest_normal
    eps, largest, least, smallest_normal = map(float, limits)
    return FloatInfo(info.bits, eps, largest, least, smallest_normal, info.dtype)


def iinfo(type: Any, /) -> np.iinfo:
    return np.iinfo(_dtype(type))


def isdtype(dtype: Any, kind: Any) -> bool:
    return np.isdtype(dtype, kind)


def result_type(*arrays_and_dtypes: Any) -> np.dtype:
    return np.result_type(*map(_dtype, arrays_and_dtypes))
