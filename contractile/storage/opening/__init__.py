"""From paths, patterns and other libraries' open arrays to sources.

Nothing in this package knows a particular format: see ``storage.formats.table``.
"""

from contractile.storage.opening.file_series import joined_axis, open_sources
from contractile.storage.opening.locating import split
from contractile.storage.opening.path_patterns import Path, expand_paths, listed_paths
from contractile.storage.opening.sources import open_arrays, open_source, wrap_source

__all__ = [
    "Path",
    "expand_paths",
    "joined_axis",
    "listed_paths",
    "open_arrays",
    "open_source",
    "open_sources",
    "split",
    "wrap_source",
]
