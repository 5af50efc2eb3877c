"""Results that go into the caller's own arrays."""

from __future__ import annotations

import os
from collections.abc import Iterable
from itertools import combinations
from math import isnan
from typing import Any

import numpy as np

from contractile.storage import Source
from contractile.storage.formats.numpy.memory_maps import memmap_beneath
from contractile.worker.arrays import BlockSource
from contractile.worker.ranges import PiecewiseSource, RangeSource


def outs_for(out: Any, count: int) -> list[Any]:
    """Return the user's array for each result, or None where there is none."""
    if out is None:
        return [None] * count
    outs = list(out) if isinstance(out, tuple) else [out]
    if len(outs) != count:
        raise ValueError(
            f"compute: out must be a tuple with an array or None for each of the "
            f"{count} results, but gives {len(outs)}"
        )
    given = [(n, x) for n, x in enumerate(outs) if isinstance(x, np.ndarray)]
    for (first, a), (second, b) in combinations(given, 2):
        if np.shares_memory(a, b):
            raise ValueError(f"compute: out {first} and out {second} overlap")
    return outs


def check_out(out: Any, shape: tuple[Any, ...], dtype: np.dtype, what: str) -> None:
    """Raise unless ``out`` can take a result. A length of NaN is not known yet."""
    if not isinstance(out, np.ndarray) or isinstance(out, np.ma.MaskedArray):
        raise TypeError(f"{what} must be a plain NumPy array, not {type(out).__name__}")
    if out.shape != shape and (
        out.ndim != len(shape)
        or any(n != m and not isnan(m) for n, m in zip(out.shape, shape, strict=True))
    ):
        raise ValueError(f"{what} has shape {out.shape}, but the result has {shape}")
    if out.dtype != dtype and not np.can_cast(out.dtype, dtype, "equiv"):
        raise TypeError(f"{what} has dtype {out.dtype}, but the result has {dtype}")
    if not out.flags.writeable:
        raise ValueError(f"{what} is read-only")
    if not out.flags.forc and any(
        n > 1 and not step for n, step in zip(out.shape, out.strides, strict=True)
    ):
        raise ValueError(f"{what} is broadcast, so its elements share memory")


def is_dense(out: np.ndarray) -> bool:
    """Return whether kernels can work in an array as in one of our own."""
    return out.flags.c_contiguous and out.flags.aligned and out.dtype.isnative


def is_apart(out: np.ndarray, origins: Iterable[Any]) -> bool:
    """Return whether writing ``out`` is sure to change no input.

    Functions and Dask's tasks could read anything.
    """
    for origin in origins:
        if isinstance(origin, RangeSource | PiecewiseSource):
            continue
        if isinstance(origin, np.ndarray | BlockSource):
            arrays = [origin] if isinstance(origin, np.ndarray) else origin.arrays
            if any(np.may_share_memory(out, x) for x in arrays):
                return False
            files = [x for array in arrays for x in _mapped_files(array)]
        elif not (
            files := list(origin.locations()) if isinstance(origin, Source) else []
        ):
            return False
        if any(_may_hold(x, y) for x in files for y in _mapped_files(out)):
            return False
    return True


def _mapped_files(array: np.ndarray) -> list[Any]:
    mapped = memmap_beneath(array)
    return [] if mapped is None else [mapped.filename]


def _may_hold(place: Any, file: Any) -> bool:
    try:
        return os.path.isdir(place) or os.path.samefile(place, file)
    except (OSError, TypeError):  # One has no name, or has lost it.
        return True
