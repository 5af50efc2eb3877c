"""The table of formats. To add one, define a ``Format`` and list it here."""

from __future__ import annotations

from contractile.storage.formats.file_format import Format
from contractile.storage.formats.hdf5.datasets import HDF5
from contractile.storage.formats.matlab.versions import MATLAB
from contractile.storage.formats.netcdf.open_variables import NETCDF
from contractile.storage.formats.numpy.npy import NPY
from contractile.storage.formats.refused import HDF4, PICKLE
from contractile.storage.formats.safetensors.tensors import SAFETENSORS
from contractile.storage.formats.zarr.zarr_source import ZARR
from contractile.storage.formats.zip.contents import ZIP

# Where several formats recognise a file's bytes, the first one opens it.
FORMATS: list[Format] = [
    SAFETENSORS,  # It starts with a length, which may equal any other signature.
    NPY,
    ZIP,
    ZARR,
    NETCDF,
    MATLAB,
    HDF5,  # Its signature may lie within a zip or MATLAB file.
    HDF4,
    PICKLE,
]
