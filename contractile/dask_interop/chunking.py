"""The chunks that a lazy array shows to Dask. They never say how work is cut."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks
from dask.highlevelgraph import HighLevelGraph

from contractile.contraction import Chunks, Shape
from contractile.dask_interop.layers import new_name
from contractile.storage import Source


def asked_chunks(chunks: Any, shape: Shape, dtype: np.dtype) -> Chunks:
    """Return the chunks that a user's ``chunks=`` asks for."""
    try:
        found = normalize_chunks(chunks, shape, dtype=dtype)
    except (ValueError, TypeError, ArithmeticError) as error:
        raise ValueError(
            f"chunks={chunks!r} do not suit the result's shape {shape}: {error}"
        ) from None
    if tuple(map(sum, found)) != shape or any(n < 0 for axis in found for n in axis):
        raise ValueError(f"chunks={chunks!r} do not suit the result's shape {shape}")
    return found


def cells_of(chunks: Chunks) -> Shape | None:
    """Return the shape that all chunks but those at the ends have, if there is one."""
    regular = all(set(x[:-1]) <= {x[0]} and x[-1] <= x[0] for x in chunks)
    return tuple(axis[0] for axis in chunks) if regular else None


def was_rechunked(array: da.Array) -> bool:
    """Tell whether a plain Dask array has the chunks that ``rechunk`` gave it, or that
    xarray's ``chunk`` cut it into."""
    prefixes = ("rechunk-merge-", "rechunk-p2p-")
    is_cut = array.npartitions > 1  # A bare ``chunk()`` only makes an array lazy.
    return any(
        (name.startswith(prefixes) or (is_cut and name.startswith("xarray-")))
        and (layer.collection_annotations or {}).get("chunks") == array.chunks
        for name, layer in getattr(array.dask, "layers", {}).items()
    )


def regular_chunks(chunks: Chunks) -> Chunks:
    """Cut each axis evenly at the length of its longest chunk, as Zarr requires.

    >>> regular_chunks(((31, 28, 31), (4, 1)))
    ((31, 31, 28), (4, 1))
    """
    return tuple(map(_regular_axis, chunks))


def _regular_axis(lengths: tuple[int, ...]) -> tuple[int, ...]:
    if not (total := sum(lengths)) > 0:  # It is empty, or its length is unknown.
        return lengths
    count, rest = divmod(total, side := max(lengths))
    return (side,) * count + ((rest,) if rest else ())


def auto_chunks(shape: Shape, dtype: np.dtype, previous: Shape | None = None) -> Chunks:
    if not all(shape):
        return tuple((length,) for length in shape)
    return normalize_chunks("auto", shape, dtype=dtype, previous_chunks=previous)


def stored_chunks(source: Source) -> Chunks:
    """Return chunks that are unions of a source's own chunks."""
    previous = list(source.chunks)
    if all(source.shape) and max(previous, default=1) == 1:
        # Uncut storage is read in runs along its fastest axes.
        room = 2**24 // source.dtype.itemsize
        for axis in reversed(source.order):
            previous[axis] = max(1, min(room, source.shape[axis]))
            room //= previous[axis]
    return auto_chunks(source.shape, source.dtype, tuple(previous))


def joined_chunks(sources: Sequence[Source], axis: int, stack: bool) -> Chunks:
    """Return the first source's chunks, and along ``axis`` those of every source."""
    first = stored_chunks(sources[0])
    if stack:
        return (*first[:axis], (1,) * len(sources), *first[axis:])
    if len(sources) == 1:
        return first
    alike = {(x.shape, x.chunks): x for x in sources}
    own = {key: stored_chunks(x)[axis] for key, x in alike.items()}
    along = tuple(n for x in sources for n in own[x.shape, x.chunks] if n)
    return (*first[:axis], along or (0,), *first[axis + 1 :])


def common_chunks(shape: Shape, *inputs: Chunks) -> Chunks:
    """Return chunks with a cut wherever any input has one, as Dask's maps have."""
    found = []
    for axis in range(-len(shape), 0):
        own = {x[axis] for x in inputs if len(x) >= -axis}
        cut = {x for x in own if len(x) > 1 and sum(x) == shape[axis]}
        if len(cut) > 1:
            marks = sorted({n for x in cut for n in accumulate(x, initial=0)})
            cut = {tuple(b - a for a, b in pairwise(marks)) or (0,)}
        found.append(cut.pop() if cut else (shape[axis],))
    return tuple(found)


def stand_in(chunks: Chunks, dtype: np.dtype) -> da.Array:
    """Return an array with no tasks, on which Dask shows what chunks it would give."""
    name = new_name("stand-in")
    graph = HighLevelGraph({name: {}}, {name: set()})
    return da.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), dtype))
