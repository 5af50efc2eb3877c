"""Unsigned integers that have the order of the real values which they stand for."""

from __future__ import annotations

import numpy as np


def has_keys(dtype: np.dtype) -> bool:
    """Return whether values of this dtype can be turned into keys."""
    return dtype.kind in "biu" or dtype.char in "efd"


def key_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"u{dtype.itemsize}")


def keys_of(values: np.ndarray) -> np.ndarray:
    """Return a new array of keys. Both zeros have one key, and NaN the largest."""
    unsigned, top = key_dtype(values.dtype), 8 * values.itemsize - 1
    if values.dtype.kind != "f":
        return values.view(unsigned) ^ (1 << top if values.dtype.kind == "i" else 0)
    with np.errstate(invalid="ignore"):
        keys = (values + 0).view(unsigned)  # The sum turns -0.0 into 0.0.
    # A negative value has all its bits flipped, and any other only its sign.
    flips = (keys.view(f"i{values.itemsize}") >> top).view(unsigned)
    flips |= 1 << top
    keys ^= flips
    if (missing := np.isnan(values)).any():
        keys[missing] = np.iinfo(unsigned).max
    return keys


def values_of(keys: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return the values of this dtype that some keys stand for."""
    keys = keys.astype(key_dtype(dtype))
    sign = keys.dtype.type(1 << (8 * dtype.itemsize - 1))
    if dtype.kind == "f":
        return np.where(keys & sign, keys ^ sign, ~keys).view(dtype)
    return (keys ^ sign if dtype.kind == "i" else keys).view(dtype)
