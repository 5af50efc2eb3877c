"""Conversions that the namespace's functions share."""

from __future__ import annotations

from typing import Any

import numpy as np

from contractile.api.array import Array, as_array
from contractile.api.numpy import aliases
from contractile.dask_interop import as_lazy


def lazy(x: Any) -> Any:
    """Convert an argument to an `Array`, with the values that it has now."""
    if isinstance(x, Array):
        return x
    return as_array(as_lazy(x, "an argument", check="all"))


def operand(x: Any) -> Any:
    """As `lazy`, but keep None, and Python's scalars, whose dtype is weak."""
    return x if x is None or type(x) in (bool, int, float, complex) else lazy(x)


def returned(result: Any) -> Any:
    """Convert what a NumPy function gave to the standard's arrays.

    The standard has no scalars, so a result without axes may be written to.
    """
    if isinstance(result, tuple):
        arrays = map(returned, result)
        return result._make(arrays) if hasattr(result, "_make") else tuple(arrays)
    array = lazy(np.asarray(result) if isinstance(result, np.generic) else result)
    aliases.allow_writes(array)
    return array
