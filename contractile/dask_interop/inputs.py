"""From what a user passes to a node, or to an error that names it."""

from __future__ import annotations

import os
import sys
from functools import partial
from math import isnan, prod
from typing import Any

import dask.array as da
import numpy as np

from contractile.contraction import Chunks
from contractile.dask_interop import internals
from contractile.dask_interop.chunking import (
    asked_chunks,
    auto_chunks,
    joined_chunks,
    stored_chunks,
)
from contractile.dask_interop.functions import FunctionSource, read_item
from contractile.dask_interop.lazy import Chunking, Lazy, adopted, derived
from contractile.dask_interop.operands import load_joined, load_source, load_wrapped
from contractile.dask_interop.recognition import budget_beneath, recognise
from contractile.dask_interop.snapshots import (
    Check,
    snapshot_of_array,
    snapshot_of_map,
    snapshot_of_sparse,
)
from contractile.extras import require
from contractile.ir import Node, build
from contractile.storage import Source, joined_axis, open_sources, wrap_source
from contractile.storage.formats.numpy.memory_maps import memmap_beneath
from contractile.worker.sparse_arrays import scipy_source

# An object that can give all its values is asked for them, up to this many bytes.
_SMALL_BYTES = 2**22
_IN_MEMORY = ("__array_interface__", "__array_struct__", "__dlpack__")


def as_lazy(
    value: Any, what: str, *, selections: bool = False, check: Check | None = None
) -> Lazy:
    """Convert any operand or result to a ``Lazy``.

    ``what`` names it in errors.

    A selection of unknown length is settled now, unless ``selections`` is set.
    With a ``check``, an array in memory keeps the values that it has now. Without
    one, it is read as it is when the job runs.
    """
    if isinstance(value, da.Array):
        value = internals.record_of(value) or _from_dask(value, what)
    if isinstance(value, Lazy):
        return value.settled(run=not selections)
    if type(value) is np.ndarray and memmap_beneath(value) is None:
        return from_node(_load_array(value, what, check))
    if is_paths(value):
        return from_paths(value)
    if (source := wrap_source(value)) is not None:
        if check and isinstance(value, np.ndarray):
            node = snapshot_of_map(value, source, check, what)
        else:
            node = load_wrapped(source, value)
        return derived("array", node, Chunking(partial(stored_chunks, source)))
    if (source := _by_region(value, what)) is not None:
        return from_source("array", source)
    return from_node(_in_memory(value, what, check))


def is_paths(value: object) -> bool:
    """Return whether a value is a path, a pattern, or a list of those."""
    given = value if isinstance(value, list | tuple) and value else [value]
    return all(isinstance(x, str | os.PathLike) for x in given)


def from_paths(
    paths: Any, axis: int | None = None, stack: bool = False, decode: bool | None = None
) -> Lazy:
    sources = open_sources(paths, axis, stack)
    axis = joined_axis(sources[0], axis, stack) % max(1, len(sources[0].shape) + stack)
    node = load_joined(sources, axis, stack, decode)
    rule = partial(joined_chunks, sources, axis, stack)
    return derived("open", node, Chunking(rule, regular=True))


def from_source(operation: str, source: Source, chunks: Chunks | None = None) -> Lazy:
    chunking = Chunking(lambda: stored_chunks(source) if chunks is None else chunks)
    return derived(operation, load_source(source), chunking)


def from_node(node: Node) -> Lazy:
    chunking = Chunking(partial(auto_chunks, node.shape, node.dtype))
    return derived("array", node, chunking)


def is_scipy_sparse(value: object) -> bool:
    # Nobody can hold an object of a library that has not been imported.
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(value)


def package_of(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def check_dtype(dtype: np.dtype, what: str) -> None:
    if dtype.kind not in "biufc":
        raise TypeError(f"{what} has dtype {dtype}, but must hold numbers or booleans")


def _from_dask(value: da.Array, what: str) -> Lazy:
    _check_type(internals.meta_of(value), what, "has {} blocks")
    check_dtype(value.dtype, what)
    if any(map(isnan, value.shape)):
        raise _unknown_length(what, value.shape)
    array = internals.plain(value)  # The caller may yet change theirs in place.
    lazy = adopted(recognise(array), budget_beneath(array.dask), lambda: array)
    internals.remember(value, lazy)
    return lazy


def _unknown_length(what: str, shape: tuple[Any, ...]) -> ValueError:
    return ValueError(
        f"{what} has axes of unknown length, shape {shape}: call its "
        "compute_chunk_sizes() first"
    )


def _by_region(value: Any, what: str) -> Source | None:
    """Return a source for an object that has a shape and a dtype and is read by
    indexing."""
    if (
        isinstance(value, np.ndarray | np.generic | list | tuple)
        or not all(hasattr(value, x) for x in ("shape", "dtype", "__getitem__"))
        or package_of(value) in ("pandas", "sparse")
        or is_scipy_sparse(value)
    ):
        return None
    _check_type(value, what, "is a {} array")
    if any(hasattr(type(value), x) or x in _own(value) for x in _IN_MEMORY):
        return None
    try:
        dtype, shape = np.dtype(value.dtype), tuple(map(int, value.shape))
    except (TypeError, ValueError):
        return None
    if hasattr(value, "__array__") and prod(shape) * dtype.itemsize <= _SMALL_BYTES:
        return None
    check_dtype(dtype, what)
    chunks = None
    if isinstance(own := getattr(value, "chunks", None), tuple):
        try:
            chunks = asked_chunks(own, shape, dtype)
        except ValueError:  # The word means something else to this object.
            chunks = None
    return FunctionSource(partial(read_item, value), shape, dtype, chunks, what)


def _own(value: object) -> dict[str, Any]:
    return getattr(value, "__dict__", {})


def _load_array(array: np.ndarray, what: str, check: Check | None) -> Node:
    check_dtype(array.dtype, what)
    return snapshot_of_array(array, check, what) if check else build.load(array)


def _in_memory(value: Any, what: str, check: Check | None) -> Node:
    if package_of(value) == "sparse" and hasattr(value, "asformat"):
        value = _to_scipy(value, what)
    if is_scipy_sparse(value):
        matrix = value if value.format in ("coo", "csr", "csc") else value.tocsr()
        if check and matrix is value:
            return snapshot_of_sparse(matrix, check, what)
        return build.load(scipy_source(matrix))
    _check_type(value, what, "is a {} array")
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        value = value.detach().resolve_conj().resolve_neg()
        if value.dtype == torch.bfloat16:
            bits = _load_array(value.view(torch.uint16).numpy(), what, check)
            return build.elementwise(widen_bfloat16, bits)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{what} is not an array: {error}") from None
    # The array of a list is a copy already.
    return _load_array(array, what, None if isinstance(value, list | tuple) else check)


def widen_bfloat16(bits: np.ndarray) -> np.ndarray:
    """Convert bfloat16 values to float32, of which they are the upper half."""
    return np.asarray(np.left_shift(bits, 16, dtype=np.uint32)).view(np.float32)


def _to_scipy(value: Any, what: str) -> Any:
    """Convert an array of the package ``sparse`` to one of SciPy's."""
    if value.fill_value != 0:
        raise ValueError(
            f"{what} is sparse with the fill value {value.fill_value}, but absent "
            "entries must be zero"
        )
    if not value.ndim:
        return value.todense()
    coo = value.asformat("coo")
    entries = coo.data, tuple(coo.coords)
    return require("scipy.sparse", "sparse").coo_array(entries, shape=coo.shape)


def _check_type(value: Any, what: str, phrase: str) -> None:
    kind, package = type(value), package_of(value)
    if isinstance(value, np.ma.MaskedArray):
        problem, remedy = "masked", "fill it first, as with filled(0)"
    elif package == "xarray":
        problem = f"labelled xarray.{kind.__name__}"
        remedy = "use contractile.xarray, which aligns coordinates, or pass its .data"
    elif package == "cupy" or _on_gpu(value):
        problem, remedy = "GPU", "copy it to the host first"
    elif package in ("sparse", "scipy"):
        problem = f"{package}.{kind.__name__}"
        remedy = "a sparse operand must be one sparse array, outside Dask"
    elif package in ("pint", "astropy", "unyt"):
        problem, remedy = f"{package}.{kind.__name__}", "its units would be lost"
    elif package == "dask_array":
        problem, remedy = "dask-array", "make it with dask.array instead"
    else:
        return
    raise TypeError(
        f"{what} {phrase.format(problem)}, which is not supported: {remedy}"
    )


def _on_gpu(value: object) -> bool:
    try:
        return hasattr(value, "__cuda_array_interface__")
    except RuntimeError:  # PyTorch's, for a parameter on a GPU
        return True
