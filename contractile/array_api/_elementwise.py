"""The standard's elementwise functions, which NumPy has under the same names."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from contractile.api.array import Array
from contractile.array_api._arrays import lazy, operand, returned

_UNARY = """
abs acos acosh asin asinh atan atanh bitwise_invert ceil conj cos cosh exp expm1 floor
imag isfinite isinf isnan log log10 log1p log2 logical_not negative positive real
reciprocal round signbit sin sinh sqrt square tan tanh trunc
"""
_BINARY = """
add atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor
copysign divide equal floor_divide greater greater_equal hypot less less_equal logaddexp
logical_and logical_or logical_xor maximum minimum multiply nextafter not_equal pow
remainder subtract
"""


def _unary(function: Callable[..., Any]) -> Callable[..., Array]:
    def unary(x: Array, /) -> Array:
        return returned(function(lazy(x)))

    return unary


def _binary(function: Callable[..., Any]) -> Callable[..., Array]:
    def binary(x1: Any, x2: Any, /) -> Array:
        return returned(function(operand(x1), operand(x2)))

    return binary


def sign(x: Array, /) -> Array:
    """Unlike NumPy's, this is NaN for a complex number that is not finite."""
    x = lazy(x)
    finite = np.where(np.isfinite(x), x, np.nan) if x.dtype.kind == "c" else x
    return returned(np.sign(finite))


def clip(x: Array, /, min: Any = None, max: Any = None) -> Array:
    """Unlike NumPy's, this keeps the dtype of ``x``."""
    x = lazy(x)
    low, high = (_within(operand(bound), x.dtype) for bound in (min, max))
    return returned(np.clip(x, low, high).astype(x.dtype))


def _within(bound: Any, dtype: np.dtype) -> Any:
    """Convert a bound to an integer dtype, where promotion might go through floats."""
    if not (isinstance(bound, Array) and {bound.dtype.kind, dtype.kind} <= set("iu")):
        return bound
    limits = np.iinfo(dtype)
    return np.clip(bound, limits.min, limits.max).astype(dtype)


for _names, _make in (_UNARY, _unary), (_BINARY, _binary):
    for _name in _names.split():
        globals()[_name] = _function = _make(getattr(np, _name))
        _function.__name__ = _function.__qualname__ = _name
        _function.__doc__ = f"As ``np.{_name}``."

__all__ = ["clip", "sign", *_UNARY.split(), *_BINARY.split()]
