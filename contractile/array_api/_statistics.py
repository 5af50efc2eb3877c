"""The standard's reductions, scans and differences."""

from __future__ import annotations

from typing import Any

import numpy as np

from contractile.api.array import Array
from contractile.array_api._arrays import lazy, returned

__all__ = [
    "all",
    "any",
    "argmax",
    "argmin",
    "count_nonzero",
    "cumulative_prod",
    "cumulative_sum",
    "diff",
    "max",
    "mean",
    "min",
    "prod",
    "std",
    "sum",
    "var",
]


def all(x: Array, /, *, axis: Any = None, keepdims: bool = False) -> Array:
    return returned(np.all(lazy(x), axis, keepdims=keepdims))


def any(x: Array, /, *, axis: Any = None, keepdims: bool = False) -> Array:
    return returned(np.any(lazy(x), axis, keepdims=keepdims))


def argmax(x: Array, /, *, axis: Any = None, keepdims: bool = False) -> Array:
    return returned(np.argmax(lazy(x), axis, keepdims=keepdims))


def argmin(x: Array, /, *, axis: Any = None, keepdims: bool = False) -> Array:
    return returned(np.argmin(lazy(x), axis, keepdims=keepdims))


def count_nonzero(x: Array, /, *, axis: Any = None, keepdims: bool = False) -> Array:
    return returned(np.count_nonzero(lazy(x), axis, keepdims=keepdims))


def max(x: Array, /, *, axis: Any = None, keepdims: bool = False) -> Array:
    return returned(np.max(lazy(x), axis, keepdims=keepdims))


def mean(x: Array, /, *, axis: Any = None, keepdims: bool = False) -> Array:
    return returned(np.mean(lazy(x), axis, keepdims=keepdims))


def min(x: Array, /, *, axis: Any = None, keepdims: bool = False) -> Array:
    return returned(np.min(lazy(x), axis, keepdims=keepdims))


def prod(
    x: Array, /, *, axis: Any = None, dtype: Any = None, keepdims: bool = False
) -> Array:
    return returned(np.prod(lazy(x), axis, dtype, keepdims=keepdims))


def sum(
    x: Array, /, *, axis: Any = None, dtype: Any = None, keepdims: bool = False
) -> Array:
    return returned(np.sum(lazy(x), axis, dtype, keepdims=keepdims))


def std(
    x: Array, /, *, axis: Any = None, correction: float = 0.0, keepdims: bool = False
) -> Array:
    return returned(np.std(lazy(x), axis, ddof=correction, keepdims=keepdims))


def var(
    x: Array, /, *, axis: Any = None, correction: float = 0.0, keepdims: bool = False
) -> Array:
    return returned(np.var(lazy(x), axis, ddof=correction, keepdims=keepdims))


def cumulative_prod(
    x: Array, /, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    return returned(
        np.cumulative_prod(
            lazy(x), axis=axis, dtype=dtype, include_initial=include_initial
        )
    )


def cumulative_sum(
    x: Array, /, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    return returned(
        np.cumulative_sum(
            lazy(x), axis=axis, dtype=dtype, include_initial=include_initial
        )
    )


def diff(
    x: Array, /, *, axis: Any = -1, n: Any = 1, prepend: Any = None, append: Any = None
) -> Array:
    given = {"prepend": prepend, "append": append}
    ends = {name: end for name, end in given.items() if end is not None}
    return returned(np.diff(lazy(x), n, axis, **ends))
