"""Which files hold a region of a Zarr array, whatever its dtype and codecs."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from contractile.contraction import Region, Shape
from contractile.storage.places import Place
from contractile.storage.regions import cut


def metadata_file(folder: Place) -> Place | None:
    """Find the file that describes the array in ``folder``, in either format."""
    files = (folder / name for name in ("zarr.json", ".zarray"))
    return next((file for file in files if file.exists()), None)


@dataclass(frozen=True)
class ChunkNames:
    shape: Shape
    cells: Shape
    """What one file holds: a shard, if there are shards."""
    prefix: tuple[str, ...]
    separator: str

    @classmethod
    def of(cls, metadata: bytes) -> ChunkNames:
        fields: dict[str, Any] = json.loads(metadata)
        shape = tuple(fields["shape"])
        if fields["zarr_format"] == 2:
            separator = fields.get("dimension_separator") or "."
            return cls(shape, tuple(fields["chunks"]), (), separator)
        cells = tuple(fields["chunk_grid"]["configuration"]["chunk_shape"])
        encoding = fields["chunk_key_encoding"]
        if isinstance(encoding, str):
            encoding = {"name": encoding}
        prefix, usual = {"default": (("c",), "/"), "v2": ((), ".")}[encoding["name"]]
        separator = encoding.get("configuration", {}).get("separator", usual)
        return cls(shape, cells, prefix, separator)

    def files(self, regions: Iterable[Region]) -> list[str]:
        """List the regions' files in the array's folder, existing or not."""
        cells = (cell for region in regions for cell in cut(region, self.cells))
        return list(dict.fromkeys(map(self._file, cells)))

    def _file(self, cell: Region) -> str:
        index = (str(a // n) for (a, _), n in zip(cell, self.cells, strict=True))
        return self.separator.join((*self.prefix, *index)) or "0"


def folders_of(files: Iterable[str]) -> list[str]:
    """List the folders on the way to ``files``, deepest first. The top is ''.

    >>> folders_of(["c/0/0", "c/0/1"])
    ['c/0', 'c', '']
    """
    folders = set()
    for path in files:
        while path and (path := path.rpartition("/")[0]) not in folders:
            folders.add(path)
    return sorted(folders, reverse=True)
