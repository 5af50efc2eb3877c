"""Checks of the arguments that are not operands: integers and axes."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.exceptions import AxisError

Axes = int | Iterable[int]
Memory = int | str | None


def as_integer(value: Any, what: str) -> int:
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{what} must be an integer, not {value!r}")


def as_axis(value: object, rank: int, what: str) -> int:
    """Normalise an axis to ``[0, rank)``. A negative one counts from the end."""
    axis = as_integer(value, what)
    if not -rank <= axis < rank:
        raise AxisError(axis, rank, what)
    return axis % rank


def as_integers(value: Any, what: str) -> tuple[int, ...]:
    """Convert one integer, or an iterable of integers, to a tuple."""
    items = value if np.iterable(value) else [value]
    try:
        return tuple(as_integer(item, what) for item in items)
    except TypeError:
        raise TypeError(
            f"{what} must be an integer or a sequence of integers, not {value!r}"
        ) from None


def as_axes(value: Axes, rank: int, what: str) -> tuple[int, ...]:
    """Normalise axes to ``[0, rank)``, in the order given, and refuse repeats."""
    given = as_integers(value, what)
    axes = tuple(as_axis(axis, rank, what) for axis in given)
    for axis in axes:
        if axes.count(axis) > 1:
            raise ValueError(f"{what}: axis {axis} is repeated in {list(given)}")
    return axes
