"""Variables that xarray has opened and not yet read.

xarray keeps such a variable as a chain of private wrappers around an array of its
backend. If every wrapper is known, tasks read the file itself, which spares the
libraries' caches, as those grow with each open file. Otherwise xarray is asked for a
part at a time, which is always right.

Nothing is decoded here, and no attribute is read. Each step that xarray has chosen is
restated as a ``Decoding``. The steps stay separate, in xarray's order, because the
records of stopped jobs hold a digest of the operations that they expand to.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from contractile.dask_interop.functions import FunctionSource
from contractile.dask_interop.operands import Same, load_source, load_wrapped
from contractile.ir import Node, Pick, build
from contractile.ir.operators import Symbol
from contractile.storage import Decoding, wrap_source
from contractile.storage.formats.netcdf.open_variables import by_its_path

_PLAIN = ("ImplicitToExplicitIndexingAdapter", "CopyOnWriteArray", "MemoryCachedArray")
_CASTS = ("NativeEndiannessArray", "BooleanTypeArray")
_BACKENDS: dict[str, Callable[[Any], Any]] = {
    "ZarrArrayWrapper": wrap_source,
    "H5NetCDFArrayWrapper": wrap_source,
    "NetCDF4ArrayWrapper": by_its_path,
}


def is_lazy(value: Any) -> bool:
    """Tell whether it is what xarray gives Dask for numbers that are in a file."""
    indexing = sys.modules.get("xarray.core.indexing")
    adapter = getattr(indexing, "ImplicitToExplicitIndexingAdapter", ())
    return isinstance(value, adapter) and value.dtype.kind in "biufc"


def load_lazy(value: Any) -> Node:
    """Make a node with the values that xarray would give, bit for bit."""
    try:
        node = _unwrapped(value)
    except (AttributeError, LookupError, OSError, TypeError, ValueError, ImportError):
        node = None  # A wrapper that is not known, or a file that only xarray reads.
    if node and (node.shape, node.dtype) == (value.shape, build.native(value.dtype)):
        return node
    source = FunctionSource(
        partial(_read, value), value.shape, value.dtype, what="xarray"
    )
    return load_source(source, Same(value))


def _read(value: Any, region: tuple[slice, ...]) -> np.ndarray:
    return np.asarray(value[region])


def _unwrapped(value: Any) -> Node:
    kind = _name(type(value))
    if kind in _PLAIN:
        return _unwrapped(value.array)
    if kind in _CASTS:
        return build.cast(_unwrapped(value.array), value.dtype)
    if kind == "LazilyIndexedArray":
        return _indexed(_unwrapped(value.array), value.key.tuple, value.shape)
    if kind == "_ElementwiseFunctionArray" and not value.func.args:
        values = Symbol(_unwrapped(value.array))
        for decoding in _STEPS[_name(value.func.func)](**value.func.keywords):
            values = decoding.apply(values)
        return values.node
    source = _BACKENDS[kind](value.get_array())
    if source is None or not (source.portable or kind == "ZarrArrayWrapper"):
        raise ValueError("it needs a handle, which xarray may close at any time")
    return load_wrapped(source, value, decode=False)


def _name(thing: Any) -> str:
    """Name a class or function of xarray's. Others, which may do anything, get none."""
    ours = thing is np.asarray or thing.__module__.startswith("xarray.")
    return thing.__name__ if ours else ""


def _indexed(node: Node, key: tuple[Any, ...], shape: tuple[int, ...]) -> Node:
    """Index each axis separately, by an integer, a slice or an array of integers."""
    picks, axes = [], iter(range(len(shape)))
    for item, length in zip(key, node.shape, strict=True):
        if isinstance(item, slice):
            picks.append(Pick(next(axes), range(length)[item]))
        else:
            index = build.as_index(np.arange(length)[np.ravel(item)])
            picks.append(Pick(next(axes) if np.ndim(item) else None, index))
    return build.view(node, picks, shape)


def _masking(
    encoded_fill_values: Any, decoded_fill_value: Any, dtype: Any
) -> list[Decoding]:
    """Restate xarray's masking, which compares the numbers after it has cast them."""
    dtype = np.dtype(dtype)
    if dtype.kind not in "fc" or not np.isnan(decoded_fill_value):
        raise ValueError("missing values do not become NaN")
    fills = sorted(encoded_fill_values, key=repr)
    return [Decoding(dtype), *(Decoding(dtype, missing=(x,)) for x in fills)]


def _unpacking(scale_factor: Any, add_offset: Any, dtype: Any) -> list[Decoding]:
    if np.ndim(scale_factor) or np.ndim(add_offset):
        raise ValueError("the packing is not one number")
    return [Decoding(np.dtype(dtype), scale=scale_factor, offset=add_offset)]


# By the name of the function that xarray would call, with that function's keywords.
_STEPS: dict[str, Callable[..., list[Decoding]]] = {
    "_apply_mask": _masking,
    "_scale_offset_decoding": _unpacking,
    "asarray": lambda dtype: [Decoding(np.dtype(dtype))],
}
