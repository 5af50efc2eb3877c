"""The table of NumPy's functions: for each, the ways in which it may be answered.

A call takes the first route that accepts it:

1. *planned*: it becomes nodes of the program;
2. *Dask's*: ``by_dask`` lists the calls for which Dask's answer is NumPy's;
3. *NumPy's own*, on computed operands, if they fit the budget: ``by_numpy``.

Any function or argument that the first two do not name takes the third route. So
nothing that a newer NumPy adds can reach Dask unchecked.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import dask.array as da
import numpy as np

from contractile.api.array import Array, as_array
from contractile.dask_interop.internals import meta_of, plain

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)


class Unsupported(Exception):
    """This route cannot give NumPy's answer, so the call takes the next."""


@dataclass
class Entry:
    """Holds a function's routes, which take its arguments or raise `Unsupported`."""

    planned: Function | None = None
    by_dask: Function | None = None


TABLE: dict[Function, Entry] = {}


def entry(target: Function) -> Entry:
    return TABLE.setdefault(target, Entry())


def composed(*targets: Function) -> Callable[[F], F]:
    """Register a planned route that is composed of other operations on lazy arrays."""

    def register(function: F) -> F:
        for target in targets:
            entry(target).planned = function
        return function

    return register


def require(condition: object) -> None:
    """Leave the call to the next route unless this holds."""
    if not condition:
        raise Unsupported


def call_if_it_fits(function: Function, arguments: Any, keywords: Any) -> Any:
    """Call a route, and raise `Unsupported` if its signature rejects the arguments."""
    try:
        return function(*arguments, **keywords)
    except TypeError:
        try:
            inspect.signature(function).bind(*arguments, **keywords)
        except TypeError:
            raise Unsupported from None
        raise


def replaced(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply ``change`` to each item in nested tuples, lists and dictionaries."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([replaced(x, change) for x in value])
    if kind is dict:
        return {key: replaced(x, change) for key, x in value.items()}
    return change(value)


def leaves(value: Any) -> list[Any]:
    """List the items in nested tuples, lists and dictionaries."""
    found: list[Any] = []
    replaced(value, found.append)
    return found


def for_dask(value: Any) -> Any:
    """Replace our arrays among some arguments with plain Dask arrays."""
    return replaced(value, lambda x: plain(x) if isinstance(x, Array) else x)


def from_dask(result: Any) -> Any:
    """Wrap numeric Dask results as `Array`, so that they keep NumPy's semantics."""
    return replaced(result, lambda x: as_array(plain(x)) if _holds_numbers(x) else x)


def _holds_numbers(value: Any) -> bool:
    return (
        isinstance(value, da.Array)
        and value.dtype.kind in "biufc"
        and type(meta_of(value)) in (np.ndarray, value.dtype.type)
    )
