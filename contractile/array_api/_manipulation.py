"""The standard's functions that rearrange, join and index arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from contractile.api.array import Array
from contractile.array_api._arrays import lazy, returned

__all__ = [
    "broadcast_arrays",
    "broadcast_to",
    "concat",
    "expand_dims",
    "flip",
    "moveaxis",
    "permute_dims",
    "repeat",
    "reshape",
    "roll",
    "squeeze",
    "stack",
    "take",
    "take_along_axis",
    "tile",
    "unstack",
]


def broadcast_arrays(*arrays: Array) -> list[Array]:
    return list(map(returned, np.broadcast_arrays(*map(lazy, arrays))))


def broadcast_to(x: Array, /, shape: Any) -> Array:
    return returned(np.broadcast_to(lazy(x), shape))


def concat(arrays: Any, /, *, axis: Any = 0) -> Array:
    return returned(np.concatenate(list(map(lazy, arrays)), axis))


def expand_dims(x: Array, /, axis: Any = 0) -> Array:
    return returned(np.expand_dims(lazy(x), axis))


def flip(x: Array, /, *, axis: Any = None) -> Array:
    return returned(np.flip(lazy(x), axis))


def moveaxis(x: Array, source: Any, destination: Any, /) -> Array:
    return returned(np.moveaxis(lazy(x), source, destination))


def permute_dims(x: Array, /, axes: Any) -> Array:
    return returned(np.transpose(lazy(x), axes))


def repeat(x: Array, repeats: Any, /, *, axis: Any = None) -> Array:
    if getattr(repeats, "dtype", None) == np.uint64:  # NumPy refuses this dtype.
        repeats = repeats.astype(np.intp)
    return returned(np.repeat(lazy(x), repeats, axis))


def reshape(x: Array, /, shape: Any, *, copy: bool | None = None) -> Array:
    return returned(np.reshape(lazy(x), shape, copy=copy))


def roll(x: Array, /, shift: Any, *, axis: Any = None) -> Array:
    return returned(np.roll(lazy(x), shift, axis))


def squeeze(x: Array, /, axis: Any) -> Array:
    return returned(np.squeeze(lazy(x), axis))


def stack(arrays: Any, /, *, axis: Any = 0) -> Array:
    return returned(np.stack(list(map(lazy, arrays)), axis))


def take(x: Array, indices: Array, /, *, axis: Any = None) -> Array:
    return returned(np.take(lazy(x), indices, axis))


def take_along_axis(x: Array, indices: Array, /, *, axis: Any = -1) -> Array:
    return returned(np.take_along_axis(lazy(x), lazy(indices), axis))


def tile(x: Array, repetitions: Any, /) -> Array:
    return returned(np.tile(lazy(x), repetitions))


def unstack(x: Array, /, *, axis: Any = 0) -> tuple[Array, ...]:
    return returned(np.unstack(lazy(x), axis=axis))
