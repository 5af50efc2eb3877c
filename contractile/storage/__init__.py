"""Sources and targets: read a region, write a tile, resume."""

from contractile.storage.base import Source, Stream, Target, extent, slices
from contractile.storage.decoding import Decoding
from contractile.storage.journal import Journal, Partial
from contractile.storage.opening import (
    expand_paths,
    joined_axis,
    open_source,
    open_sources,
    wrap_source,
)
from contractile.storage.outputs.output import Output
from contractile.storage.outputs.output_labels import Labels, StoredCoordinate
from contractile.storage.regions import intersect, subtract
from contractile.storage.scratch import Scratch

__all__ = [
    "Decoding",
    "Journal",
    "Labels",
    "Output",
    "Partial",
    "Scratch",
    "Source",
    "StoredCoordinate",
    "Stream",
    "Target",
    "expand_paths",
    "extent",
    "intersect",
    "joined_axis",
    "open_source",
    "open_sources",
    "slices",
    "subtract",
    "wrap_source",
]
