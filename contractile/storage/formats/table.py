"""The table of formats. To add one, define a ``Format`` and give it a line here."""

from __future__ import annotations

from pkgutil import resolve_name

from contractile.storage.formats.file_format import Format

# Where several formats recognise a file's bytes, the first one opens it.
FORMATS: list[Format] = [
    resolve_name(f"contractile.storage.formats.{name}")
    for name in (
        "safetensors.tensors:SAFETENSORS",  # Its first bytes may equal any signature.
        "numpy.npy:NPY",
        "zip.contents:ZIP",
        "zarr.opening:ZARR",
        "netcdf.open_variables:NETCDF",
        "matlab.versions:MATLAB",
        "hdf5.opening:HDF5",  # Its signature may lie within a zip or MATLAB file.
        "sparse.matrix_market:MATRIX_MARKET",
        "sparse.anndata:ANNDATA",
        "plink.bed:PLINK",
        "arrow.parquet:PARQUET",
        "arrow.ipc:ARROW",
        "text.matrices:TEXT",
        "refused:HDF4",
        "refused:PICKLE",
    )
]
