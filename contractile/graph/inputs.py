"""From what a user passes to an operand, or to an error that names it."""

from __future__ import annotations

import os
import sys
import uuid
from math import isnan
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks
from dask.task_spec import Task

from contractile.contraction import Region
from contractile.graph.arrays import ArraySource, Grid, SparseSource
from contractile.graph.layers import LazyLayer, lazy_array
from contractile.graph.operands import Operand, Readable, Sparse
from contractile.graph.recognition import recognise
from contractile.storage import Source, extent, open_source, wrap_source


def open_array(path: str | os.PathLike[str]) -> da.Array:
    """A lazy array over a file, which tasks read themselves.

    Parameters
    ----------
    path
        ``a.npy``, ``a.npz:name``, ``a.zarr``, ``a.zarr/group/array``,
        ``a.h5:/dataset``, ``a.nc:variable`` or ``a.safetensors:name``; or such a URL
        that fsspec opens. For a container without a name, the error lists its arrays.
    """
    source = open_source(path)
    name = f"open-{uuid.uuid4().hex}"
    chunks = tuple((length,) for length in source.shape)
    if all(source.shape):
        # Uncut storage is read in runs along its fastest axes.
        previous = list(source.chunks)
        if max(previous, default=1) == 1:
            room = 2**24 // source.dtype.itemsize
            for axis in reversed(source.order):
                previous[axis] = max(1, min(room, source.shape[axis]))
                room //= previous[axis]
        chunks = normalize_chunks(
            "auto", source.shape, dtype=source.dtype, previous_chunks=tuple(previous)
        )

    def build() -> dict[Any, Task]:
        grid = Grid(chunks)
        keys = (((name, *index), grid.region(index)) for index in grid)
        return {key: Task(key, read_block, source, region) for key, region in keys}

    return lazy_array(
        name, chunks, source.dtype, LazyLayer(name, chunks, source, build), {}
    )


def read_block(source: Source, region: Region) -> np.ndarray:
    block = np.empty(extent(region), source.dtype)
    if block.size:
        source.read(region, block)
    return block


def as_operand(value: Any, what: str) -> Operand:
    """``what`` names the value in errors."""
    if isinstance(value, Operand):
        return value
    if isinstance(value, str | os.PathLike):
        source = open_source(value)
        return Readable(source.shape, source.dtype, source, identity=os.fspath(value))
    if isinstance(value, da.Array):
        _check_type(value._meta, what, "has {} blocks")
        _check_dtype(value.dtype, what)
        if any(map(isnan, value.shape)):
            raise ValueError(
                f"{what} has axes of unknown length, shape {value.shape}: call its "
                "compute_chunk_sizes() first"
            )
        return recognise(value)
    # Nobody can hold an object of a library that has not been imported.
    if (sparse := sys.modules.get("scipy.sparse")) and sparse.issparse(value):
        matrix = value if value.format in ("coo", "csr", "csc") else value.tocsr()
        return Sparse(value.shape, value.dtype, SparseSource(matrix))
    if (wrapped := wrap_source(value)) is not None:
        return Readable(wrapped.shape, wrapped.dtype, wrapped, identity=id(value))
    _check_type(value, what, "is a {} array")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{what} is not an array: {error}") from None
    _check_dtype(array.dtype, what)
    source = ArraySource(array)
    return Readable(array.shape, source.dtype, source, identity=id(value))


def _check_type(value: Any, what: str, phrase: str) -> None:
    kind = type(value)
    package = kind.__module__.partition(".")[0]
    if isinstance(value, np.ma.MaskedArray):
        problem, remedy = "masked", "fill it first, as with filled(0)"
    elif package == "xarray":
        problem = f"labelled xarray.{kind.__name__}"
        remedy = "use contractile.xarray, which aligns coordinates, or pass its .data"
    elif hasattr(value, "__cuda_array_interface__") or package == "cupy":
        problem, remedy = "GPU", "copy it to the host first"
    elif package in ("sparse", "scipy"):
        problem = f"{package}.{kind.__name__}"
        remedy = "a sparse operand must be one SciPy sparse array"
    elif package in ("pint", "astropy", "unyt"):
        problem, remedy = f"{package}.{kind.__name__}", "its units would be lost"
    else:
        return
    raise TypeError(
        f"{what} {phrase.format(problem)}, which is not supported: {remedy}"
    )


def _check_dtype(dtype: np.dtype, what: str) -> None:
    if dtype.kind not in "biufc":
        raise TypeError(f"{what} has dtype {dtype}, but must hold numbers or booleans")
