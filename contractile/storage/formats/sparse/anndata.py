"""AnnData's open objects. Its files are HDF5 or Zarr, and are opened as those."""

from __future__ import annotations

from typing import Any

from contractile.storage.base import Source
from contractile.storage.formats.file_format import Format, Wrapper
from contractile.storage.formats.hdf5.opening import open_hdf5, wrap_dataset, wrap_group
from contractile.storage.formats.zarr.opening import wrap_zarr_group


def _wrap_backed(matrix: Any) -> Source | None:
    is_hdf5 = matrix.backend == "hdf5"
    return (wrap_group if is_hdf5 else wrap_zarr_group)(matrix.group)


def _wrap_annotated(data: Any) -> Source | None:
    """Return the source of ``X``, if that is still in its file."""
    if not data.isbacked or data.is_view:
        raise TypeError(
            "an AnnData that is in memory, or is a view, is no array: pass its X or "
            "a layer, or index the lazy array of the whole"
        )
    return _wrap_backed(data.X) if hasattr(data.X, "group") else wrap_dataset(data.X)


ANNDATA = Format(
    "AnnData",
    open_hdf5,
    likely_suffixes=(".h5ad",),
    has_names=True,
    wrappers=(
        Wrapper("anndata.abc", "CSRDataset", _wrap_backed),
        Wrapper("anndata.abc", "CSCDataset", _wrap_backed),
        Wrapper("anndata", "AnnData", _wrap_annotated),
    ),
)
