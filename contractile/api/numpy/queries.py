"""NumPy's functions that ask about shapes, dtypes and memory, and need no values."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from contractile.api.array import Array
from contractile.api.numpy import aliases
from contractile.api.numpy.table import composed, entry, replaced, require
from contractile.dask_interop.internals import record_of
from contractile.ir import Load, View

_function: Callable[..., Any]


@composed(np.shape)
def _shape(a: Array) -> tuple[Any, ...]:
    require(not np.isnan(a.size))
    return a.shape


@composed(np.ndim)
def _ndim(a: Array) -> int:
    return a.ndim


def _by_dtype(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    return function(*replaced(arguments, partial(_hollow, False)), **keywords)


def _by_shape(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    return function(*replaced(arguments, partial(_hollow, True)), **keywords)


def _hollow(shaped: bool, value: Any) -> Any:
    """Replace a lazy array with a NumPy array that takes no memory."""
    if not isinstance(value, da.Array):
        return value
    require(not (shaped and np.isnan(value.size)))
    return np.broadcast_to(np.zeros((), value.dtype), value.shape if shaped else 1)


for _function in (
    np.result_type,
    np.can_cast,
    np.common_type,
    np.iscomplexobj,
    np.isrealobj,
):
    entry(_function).planned = partial(_by_dtype, _function)
for _function in (
    np.size,
    np.einsum_path,
    np.diag_indices_from,
    np.tril_indices_from,
    np.triu_indices_from,
):
    entry(_function).planned = partial(_by_shape, _function)


@composed(np.may_share_memory, np.shares_memory)
def _shares_memory(a: Any, b: Any, /, max_work: Any = None) -> bool:
    if a is b:
        return a.size > 0
    lazy, other = (a, b) if isinstance(a, Array) else (b, a)
    if isinstance(other, Array) and aliases.may_share_memory(lazy, other):
        related = True
    else:
        related = np.may_share_memory(_viewed_memory(lazy), _viewed_memory(other))
    if related:
        raise TypeError(
            "these arrays are views of one array, but a lazy array has no addresses "
            "that would tell whether they overlap"
        )
    return False


def _viewed_memory(value: Any) -> Any:
    """Find the NumPy array that a lazy array is a live view of, if there is one."""
    if not isinstance(value, da.Array):
        return value
    node = getattr(record_of(value), "node", None)
    node = node.operands[0] if isinstance(node, View) else node
    live = (
        isinstance(node, Load)
        and isinstance(node.origin, np.ndarray)
        and node.key is None
    )
    return node.origin if live else ()  # type: ignore[union-attr]
