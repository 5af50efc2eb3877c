"""The standard's functions for searching, sorting and sets."""

from __future__ import annotations

from typing import Any

import numpy as np

from contractile.api.array import Array
from contractile.array_api._arrays import lazy, operand, returned

__all__ = [
    "argsort",
    "nonzero",
    "searchsorted",
    "sort",
    "unique_all",
    "unique_counts",
    "unique_inverse",
    "unique_values",
    "where",
]


def nonzero(x: Array, /) -> tuple[Array, ...]:
    return returned(np.nonzero(lazy(x)))


def searchsorted(
    x1: Array, x2: Array, /, *, side: Any = "left", sorter: Any = None
) -> Array:
    return returned(np.searchsorted(lazy(x1), x2, side, sorter))


def where(condition: Any, x1: Any, x2: Any, /) -> Array:
    return returned(np.where(lazy(condition), operand(x1), operand(x2)))


def sort(
    x: Array, /, *, axis: Any = -1, descending: bool = False, stable: bool = True
) -> Array:
    if not descending:
        return returned(np.sort(lazy(x), axis, stable=stable))
    # Reversing both before and after keeps equal values in their order.
    return returned(
        np.flip(np.sort(np.flip(lazy(x), axis), axis, stable=stable), axis).copy()
    )


def argsort(
    x: Array, /, *, axis: Any = -1, descending: bool = False, stable: bool = True
) -> Array:
    if not descending:
        return returned(np.argsort(lazy(x), axis, stable=stable))
    from_the_end = np.argsort(np.flip(lazy(x), axis), axis, stable=stable)
    return returned(x.shape[axis] - 1 - np.flip(from_the_end, axis))


def unique_all(x: Array, /) -> Any:
    return returned(np.unique_all(lazy(x)))


def unique_counts(x: Array, /) -> Any:
    return returned(np.unique_counts(lazy(x)))


def unique_inverse(x: Array, /) -> Any:
    return returned(np.unique_inverse(lazy(x)))


def unique_values(x: Array, /) -> Array:
    return returned(np.unique_values(lazy(x)))
