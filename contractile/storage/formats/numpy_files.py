"""Moved to ``numpy.memory_maps``."""

from contractile.storage.formats.numpy.memory_maps import (
    WritableMapSource,
    memmap_beneath,
)

__all__ = ["WritableMapSource", "memmap_beneath"]
