"""Variables that xarray has opened and not yet read.

xarray keeps one as a chain of private wrappers around an array of its backend. Where
each op is known, tasks read the file itself, and each step that xarray has chosen
becomes a ``Decoding``. That spares the libraries' caches, which grow with each open
file. Otherwise xarray is asked for a part at a time, which is always right.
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
    """Whether it is what xarray gives Dask for a variable of numbers in a file."""
    indexing = sys.modules.get("xarray.core.indexing")
    adapter = getattr(indexing, "ImplicitToExplicitIndexingAdapter", ())
    return isinstance(value, adapter) and value.dtype.kind in "biufc"


def load_lazy(value: Any) -> Node:
    """The values that xarray would give, bit for bit."""
    try:
        node = _unwrapped(value)
    except (AttributeError, LookupError, OSError, TypeError, ValueError, ImportError):
        node = None  # An op that is not known, or a file that only xarray reads.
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
        step = _STEPS[_name(value.func.func)]
        return step(Symbol(_unwrapped(value.array)), **value.func.keywords).node
    source = _BACKENDS[kind](value.get_array())
    if source is None or not (source.portable or kind == "ZarrArrayWrapper"):
        raise ValueError("it needs a handle, which xarray may close at any time")
    return load_wrapped(source, value, decode=False)


def _name(thing: Any) -> str:
    """Empty for another package's, which may do anything under the same name."""
    ours = thing is np.asarray or thing.__module__.startswith("xarray.")
    return thing.__name__ if ours else ""


def _indexed(node: Node, key: tuple[Any, ...], shape: tuple[int, ...]) -> Node:
    """Each item is an integer, a slice or an array, and indexes its axis alone."""
    picks, axes = [], iter(range(len(shape)))
    for item, length in zip(key, node.shape, strict=True):
        if isinstance(item, slice):
            picks.append(Pick(next(axes), range(length)[item]))
        else:
            index = build.as_index(np.arange(length)[np.ravel(item)])
            picks.append(Pick(next(axes) if np.ndim(item) else None, index))
    return build.view(node, picks, shape)


def _masked(
    x: Any, encoded_fill_values: Any, decoded_fill_value: Any, dtype: Any
) -> Any:
    """Translate xarray's masking, which compares the numbers after it has cast them."""
    x = x.astype(dtype)
    if x.dtype.kind not in "fc" or not np.isnan(decoded_fill_value):
        raise ValueError("missing values do not become NaN")
    for value in sorted(encoded_fill_values, key=repr):
        x = Decoding(x.dtype, missing=(value,)).apply(x)
    return x


def _scaled(x: Any, scale_factor: Any, add_offset: Any, dtype: Any) -> Any:
    if np.ndim(scale_factor) or np.ndim(add_offset):
        raise ValueError("the packing is not one number")
    return Decoding(np.dtype(dtype), scale=scale_factor, offset=add_offset).apply(x)


_STEPS: dict[str, Callable[..., Any]] = {
    "_apply_mask": _masked,
    "_scale_offset_decoding": _scaled,
    "asarray": lambda x, dtype: x.astype(dtype),
}
