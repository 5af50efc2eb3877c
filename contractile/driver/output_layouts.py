"""The chunks that an output gets from the array's own ``rechunk``."""

from __future__ import annotations

import os
import warnings
from dataclasses import replace
from typing import Any

from contractile.callers import callers_level
from contractile.contraction import Shape
from contractile.dask_interop import Lazy
from contractile.dask_interop.chunking import cells_of
from contractile.storage.outputs import choosing
from contractile.storage.outputs.layouts import OutputLayout


def rechunked(lazy: Lazy) -> Shape | None:
    """Return the longest sides of the chunks that the user gave an array, if any."""
    if not (lazy.node.has_known_shape and lazy.node.ndim and lazy.chunking.asked):
        return None
    return tuple(max(1, *axis) for axis in lazy.chunks)


def with_own_chunks(layout: OutputLayout, lazy: Lazy, target: Any) -> OutputLayout:
    """Give a layout without chunks those of the array, or warn that it cannot."""
    if layout.chunks is not None or (chunks := rechunked(lazy)) is None:
        return layout
    if not isinstance(target, str | os.PathLike):
        own = (getattr(target, x, None) for x in ("chunks", "shards"))
        if hasattr(target, "shards") and chunks not in own:
            warn_unused("an open Zarr array keeps its own")
        return layout
    if choosing.split(os.fsdecode(target))[1] == ".npy":
        warn_unused("a .npy file has none")
        return layout
    if cells_of(lazy.chunks) is None:
        warn_unused(f"they are uneven, so the output has the chunks {chunks}")
    shape, shards = lazy.node.shape, layout.shards
    OutputLayout.of(shape, chunks, shards)  # It raises unless they divide the shards.
    return replace(layout, chunks=chunks, is_rechunked=True)


def warn_unused(why: str) -> None:
    warnings.warn(
        f"store: the output does not get the chunks from rechunk() or chunk(): {why}",
        RuntimeWarning,
        stacklevel=callers_level(),
    )
