"""Lazy arrays from files, other arrays and functions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from contractile.api.array import Array, as_array
from contractile.api.contractions.arguments import Axes, as_integer, as_integers
from contractile.dask_interop import as_lazy
from contractile.dask_interop.chunking import asked_chunks
from contractile.dask_interop.functions import FunctionSource
from contractile.dask_interop.inputs import check_dtype, from_paths, from_source
from contractile.storage.opening import listed_paths
from contractile.storage.places import using_options

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from contractile.storage.opening import Path


def open_array(
    path: Path | Iterable[Path],
    *,
    axis: int | None = None,
    stack: bool = False,
    decode: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Array:
    """A lazy array over one file or many, which tasks read themselves.

    Parameters
    ----------
    path
        ``a.npy``, ``a.npz:name``, ``a.zarr``, ``a.zarr/group/array``,
        ``a.h5:/dataset``, ``a.nc:variable``, ``a.mat:name``, ``a.safetensors:name``,
        ``a.parquet:column``, ``a.arrow:column``, ``a.bed`` or ``a.csv``; a sparse
        matrix, as in ``a.h5ad:X``, ``a.npz`` or ``a.mtx``;
        or such a URL that fsspec opens. For a container without a name, the error
        lists its arrays. It may also be a list of paths, or a pattern such as
        ``months/*.nc:t``, whose matches come in natural order: 2 before 10.
    axis, stack
        Several files are joined along ``axis`` or, with ``stack``, on a new axis there.
        By default it is the first axis, but PLINK's files join along their variants.
    decode
        Whether packed and missing values are decoded, as xarray decodes them.
        With False, the array has the stored numbers. By default they are decoded,
        but a file whose attributes can mean two things is refused until you choose.
    storage_options
        For URLs, the arguments of fsspec's file system, such as ``{"anon": True}``.
    """
    paths = listed_paths(path)
    axis = None if axis is None else as_integer(axis, "open: axis")
    with using_options(storage_options, paths, "open"):
        return as_array(from_paths(paths, axis, bool(stack), decode))


def asarray(x: Any) -> Array:
    """Any operand as an `Array`, without reading or copying it.

    Examples
    --------
    >>> import contractile as ct
    >>> (ct.asarray([1, 2, 3]) ** 2).sum().compute()
    np.int64(14)
    """
    return x if isinstance(x, Array) else as_array(as_lazy(x, "asarray: x"))


def from_function(
    f: Callable[[tuple[slice, ...]], Any],
    shape: Axes,
    dtype: DTypeLike,
    *,
    chunks: Any = None,
) -> Array:
    """A lazy array whose values are made on demand.

    Parameters
    ----------
    f
        Takes a tuple of slices, one for each axis, and returns that part. It may be
        called from several threads at once, and more than once for a value. It is
        inside the memory promise if it needs no more than twice its result.
    shape, dtype
        Those of the whole array.
    chunks
        If given, each region is a union of these chunks.

    Examples
    --------
    >>> import numpy as np
    >>> import contractile as ct
    >>> def squares(region):
    ...     return np.arange(region[0].start, region[0].stop) ** 2
    >>> ct.from_function(squares, (10**9,), "int64")[2:5].compute()
    array([ 4,  9, 16])
    """
    if not callable(f):
        raise TypeError(f"from_function: f must be callable, not {type(f).__name__}")
    lengths, kind = as_integers(shape, "from_function: shape"), np.dtype(dtype)
    if any(n < 0 for n in lengths):
        raise ValueError(f"from_function: shape {lengths} has a negative length")
    check_dtype(kind, "from_function: the array")
    try:
        cut = None if chunks is None else asked_chunks(chunks, lengths, kind)
    except ValueError as error:
        raise ValueError(f"from_function: {error}") from None
    source = FunctionSource(f, lengths, kind, cut)
    return as_array(from_source("from_function", source, cut))
