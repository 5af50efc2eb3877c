"""The chunks of an HDF5 dataset, which tasks compress and the driver puts in the file.

HDF5 allows one writer. But a chunk of Zarr 2 has the very bytes of an HDF5 chunk with
the same filters. So tasks write a Zarr array, and its files are copied in undecoded.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from contractile.contraction import Shape
from contractile.storage.outputs import targets
from contractile.storage.outputs.layouts import OutputLayout
from contractile.storage.places import Place
from contractile.storage.regions import cut, whole

_ZSTD_FILTER = 32015
_LARGEST_CHUNK = 2**32 - 1


@dataclass(frozen=True)
class Chunked:
    """The chunks and the filters of one dataset."""

    shape: Shape
    dtype: np.dtype
    chunks: Shape
    compressor: str | None
    level: int
    shuffle: bool
    fletcher32: bool

    @classmethod
    def of(cls, layout: OutputLayout, shape: Shape, dtype: np.dtype) -> Chunked | None:
        """Return None for a dataset that is one run of bytes."""
        if layout.shards is not None:
            raise ValueError(
                "store: only Zarr has shards: leave them out, or use .zarr"
            )
        codecs = layout.compressors or ()
        names = [codec["name"] for codec in codecs]
        if names not in ([], ["gzip"], ["zstd"]):
            raise ValueError(
                "store: HDF5 and NetCDF outputs are compressed with gzip or zstd, not "
                f"with {' and '.join(names)}"
            )
        shuffle = bool(layout.options.get("shuffle", codecs))
        fletcher32 = bool(layout.options.get("fletcher32"))
        if not (layout.chunks or codecs or shuffle or fletcher32):
            return None
        if not shape or 0 in shape:  # HDF5 has no chunks for these.
            return None
        chunks = layout.chunks or targets.default_cells(shape, dtype)
        chunks = tuple(map(min, chunks, shape))
        if np.prod(chunks, dtype=float) * dtype.itemsize > _LARGEST_CHUNK:
            raise ValueError(f"store: the chunks {chunks} exceed HDF5's limit of 4 GiB")
        level = codecs[0].get("configuration", {}).get("level", 1) if codecs else 0
        compressor = names[0] if names else None
        return cls(shape, dtype, chunks, compressor, level, shuffle, fletcher32)

    def identity(self) -> str:
        filters = self.compressor, self.level, self.shuffle, self.fletcher32
        return f"chunks {self.chunks} filters {filters}"

    def creation(self) -> dict[str, Any]:
        """Return the keywords with which h5py makes the dataset."""
        keywords = {x: getattr(self, x) for x in ("chunks", "shuffle", "fletcher32")}
        if self.compressor == "gzip":
            return keywords | {"compression": "gzip", "compression_opts": self.level}
        if self.compressor == "zstd":
            return keywords | _zstd(max(self.level, 0))
        return keywords

    def metadata(self) -> bytes:
        """Describe the Zarr array that tasks write. The filters are in HDF5's order."""
        codecs: list[dict[str, Any]] = []
        if self.shuffle:
            codecs.append({"id": "shuffle", "elementsize": self.dtype.itemsize})
        if self.compressor is not None:
            name = "zlib" if self.compressor == "gzip" else self.compressor
            codecs.append({"id": name, "level": self.level})
        if self.fletcher32:
            codecs.append({"id": "fletcher32"})
        fields = {
            "zarr_format": 2,
            "shape": self.shape,
            "chunks": self.chunks,
            "dtype": self.dtype.str,
            "fill_value": None,
            "order": "C",
            "filters": codecs[:-1] or None,
            "compressor": codecs[-1] if codecs else None,
            "dimension_separator": "/",
        }
        return json.dumps(fields).encode()

    def copy_in(self, folder: Place, dataset: Any) -> None:
        """Put the chunks that tasks have written to ``folder`` into an open dataset."""
        for cell in cut(whole(self.shape), self.chunks):
            corner = tuple(start for start, _ in cell)
            index = (str(a // n) for a, n in zip(corner, self.chunks, strict=True))
            if not (stored := (file := folder / "/".join(index)).read()):
                raise OSError(f"{file} has been removed. Pass resume=True (--resume)")
            dataset.id.write_direct_chunk(corner, stored)


def creation_of(dataset: Any) -> dict[str, Any]:
    """Return the keywords that give a new dataset the chunks and filters of ours."""
    if dataset.chunks is None:
        return {}
    names = "chunks", "shuffle", "fletcher32", "compression", "compression_opts"
    keywords = {name: getattr(dataset, name) for name in names}
    zstd = dataset.id.get_create_plist().get_filter_by_id(_ZSTD_FILTER)
    return keywords | (_zstd(zstd[1][0]) if zstd else {})


def copy_chunks(source: Any, target: Any) -> None:
    """Copy the stored chunks to a dataset that has the same filters."""
    for cell in cut(whole(source.shape), source.chunks):
        corner = tuple(start for start, _ in cell)
        skipped_filters, stored = source.id.read_direct_chunk(corner)
        target.id.write_direct_chunk(corner, stored, skipped_filters)


def _zstd(level: int) -> dict[str, Any]:
    return {
        "compression": _ZSTD_FILTER,
        "compression_opts": (level,),
        "allow_unknown_filter": True,
    }
