"""The standard's creation functions. What they make from a shape takes no memory."""

from __future__ import annotations

from typing import Any

import dask.array as da
import numpy as np

from contractile.api import creation
from contractile.api.array import Array, check_device
from contractile.api.numpy import constructors
from contractile.array_api._arrays import lazy, returned

__all__ = [
    "arange",
    "asarray",
    "empty",
    "empty_like",
    "eye",
    "from_dlpack",
    "full",
    "full_like",
    "linspace",
    "meshgrid",
    "ones",
    "ones_like",
    "tril",
    "triu",
    "zeros",
    "zeros_like",
]

_PYTHON_VALUES = (bool, int, float, complex, list, tuple, range)


def asarray(
    obj: Any, /, *, dtype: Any = None, device: Any = None, copy: bool | None = None
) -> Array:
    """Convert anything that `contractile.asarray` takes.

    A NumPy array gives the values that it has now, unless ``copy`` is False: then it is
    read when a job runs. A write to the result never reaches it.
    """
    check_device(device)
    is_python = isinstance(obj, _PYTHON_VALUES) and not isinstance(obj, np.generic)
    if is_python and copy is False:
        raise ValueError(f"an array of a {type(obj).__name__} must be a copy")
    array: Any
    if isinstance(obj, list | tuple) and any(isinstance(x, da.Array) for x in obj):
        array = np.stack(list(map(lazy, obj)))
    elif is_python or (copy and type(obj) is np.ndarray):
        array = creation.asarray(np.array(obj, dtype))
    else:
        array = creation.asarray(obj) if copy is False else lazy(obj)
    if dtype is None or array.dtype == dtype:
        return returned(array.copy() if copy else array)
    if copy is False:
        raise ValueError(f"converting {array.dtype} to {np.dtype(dtype)} needs a copy")
    return returned(array.astype(dtype))


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Array:
    check_device(device)
    if not isinstance(x, da.Array):
        x = np.from_dlpack(x, device=device, copy=None if copy else copy)
    return asarray(x, copy=copy)


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: Any = None,
    device: Any = None,
) -> Array:
    check_device(device)
    return constructors.arange(_number(start), _number(stop), _number(step), dtype)


def linspace(
    start: complex,
    stop: complex,
    /,
    num: int,
    *,
    dtype: Any = None,
    device: Any = None,
    endpoint: bool = True,
) -> Array:
    check_device(device)
    return constructors.linspace(_number(start), _number(stop), num, endpoint, dtype)


def _number(value: Any) -> Any:
    """Compute a bound that a library gives as an array without axes."""
    return value.item() if isinstance(value, Array | np.ndarray) else value


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    *,
    k: int = 0,
    dtype: Any = None,
    device: Any = None,
) -> Array:
    check_device(device)
    return constructors.eye(n_rows, n_cols, k, dtype)


def full(
    shape: Any, fill_value: Any, *, dtype: Any = None, device: Any = None
) -> Array:
    check_device(device)
    return returned(constructors.full(shape, fill_value, dtype))


def zeros(shape: Any, *, dtype: Any = None, device: Any = None) -> Array:
    return full(shape, 0, dtype=np.dtype(dtype), device=device)


def ones(shape: Any, *, dtype: Any = None, device: Any = None) -> Array:
    return full(shape, 1, dtype=np.dtype(dtype), device=device)


def empty(shape: Any, *, dtype: Any = None, device: Any = None) -> Array:
    return zeros(shape, dtype=dtype, device=device)


def full_like(
    x: Array, /, fill_value: Any, *, dtype: Any = None, device: Any = None
) -> Array:
    dtype = x.dtype if dtype is None else dtype
    return full(x.shape, fill_value, dtype=dtype, device=device)


def zeros_like(x: Array, /, *, dtype: Any = None, device: Any = None) -> Array:
    return full_like(x, 0, dtype=dtype, device=device)


def ones_like(x: Array, /, *, dtype: Any = None, device: Any = None) -> Array:
    return full_like(x, 1, dtype=dtype, device=device)


def empty_like(x: Array, /, *, dtype: Any = None, device: Any = None) -> Array:
    return zeros_like(x, dtype=dtype, device=device)


def meshgrid(*arrays: Array, indexing: Any = "xy") -> list[Array]:
    return list(np.meshgrid(*map(lazy, arrays), indexing=indexing))


def tril(x: Array, /, *, k: int = 0) -> Array:
    return returned(np.tril(lazy(x), k))


def triu(x: Array, /, *, k: int = 0) -> Array:
    return returned(np.triu(lazy(x), k))
