"""What a variable's ``encoding`` asks of an output, as xarray's writers read it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from contractile.dask_interop import as_lazy
from contractile.dask_interop.program import loads_of
from contractile.driver.output_layouts import rechunked
from contractile.storage import Decoding, Source
from contractile.storage.outputs.layouts import OutputLayout
from contractile.xarray import packing
from contractile.xarray.variables import xr

Encoding = dict[str, Any]

_TIMES = frozenset(("units", "calendar"))
_ZARR_OPTIONS = ("filters", "serializer", "fill_value")
_ZARR = frozenset(("chunks", "shards", "compressors", "compressor", *_ZARR_OPTIONS))
_NETCDF = frozenset(
    {"chunksizes", "contiguous", "shuffle", "fletcher32", "original_shape"}
    | {"zlib", "zstd", "compression", "complevel", "compression_opts"}
)
# These only say where a variable came from, and xarray's writers drop them too.
_NOTES = frozenset(("source", "original_shape", "preferred_chunks", "coordinates"))
# xarray reports these for each variable that netCDF4 has read.
_OTHER_FILTERS = frozenset(("szip", "bzip2", "blosc"))


def encodings_of(
    variables: Mapping[Hashable, xr.Variable],
    given: Mapping[Any, Mapping[str, Any]],
    is_zarr: bool,
) -> dict[Hashable, Encoding]:
    """Return each variable's encoding: the ``given`` one, or else its own."""
    for name, encoding in given.items():
        if name not in variables or not isinstance(encoding, Mapping):
            raise ValueError(
                f"store: encoding must map names to encodings, but it has {name!r}, "
                f"and the variables are {', '.join(map(str, variables))}"
            )
        known = packing.KEYS | _NOTES | (_ZARR if is_zarr else _NETCDF)
        known |= _TIMES if variables[name].dtype.kind in "MmO" else set()
        known |= {x for x in _OTHER_FILTERS if not encoding.get(x)}
        if unknown := sorted(encoding.keys() - known):
            raise ValueError(
                f"store: the encoding of {name} has {', '.join(unknown)}, which an "
                f"output in {'Zarr' if is_zarr else 'NetCDF'} does not take"
            )
    return {
        name: dict(given[name]) if name in given else _own(x)
        for name, x in variables.items()
    }


def layout_of(
    variable: xr.Variable, encoding: Encoding, is_zarr: bool, arguments: Encoding
) -> OutputLayout:
    """Return an encoding's layout, before which go the ``arguments`` of ``store``."""
    stated = _for_zarr(encoding) if is_zarr else _for_netcdf(encoding)
    for key, value in arguments.items():
        if isinstance(value, Mapping) and key != "compression":
            value = [value.get(dim) for dim in variable.dims]
        stated[key] = value
    return OutputLayout.of(variable.shape, **stated)


def shared_packing(data: Any, stored: Any) -> Encoding:
    """Return the encoding that packs opened files' values again with no loss, if all
    the files have the same."""
    decoding, *others = _decodings_beneath(data) or [None]
    if others or decoding is None or stored is None:
        return {}
    if not decoding.missing and (decoding.valid_min, decoding.valid_max) != (
        None,
        None,
    ):
        return {}  # No number stands for the values that the range has masked.
    is_scaled = (decoding.scale, decoding.offset) != (None, None)
    if np.dtype(stored).kind == "f" and not is_scaled:
        return {}  # NaN serves as well as the file's fill value.
    found = {
        "dtype": decoding.integer or np.dtype(stored),
        "scale_factor": decoding.scale,
        "add_offset": decoding.offset,
        "_FillValue": decoding.missing[0] if decoding.missing else None,
    }
    return {key: x for key, x in found.items() if x is not None}


def shared_compression(encoding: Encoding) -> Encoding:
    """Return the part of a file's encoding that any of xarray's writers can be left."""
    kept = {key: x for key, x in encoding.items() if key in _NETCDF}
    codecs = encoding.get("compressors")
    if codecs and all(hasattr(x, "to_dict") for x in codecs):
        kept["compressors"] = codecs
    return kept if kept.get("chunksizes") or codecs else {}


def _decodings_beneath(data: Any) -> set[Decoding | None]:
    """Return how each file that an array is computed from is decoded."""
    origins = (x.origin for x in loads_of([as_lazy(data, "an array").node]))
    return {x.decoding for x in origins if isinstance(x, Source)}


def _own(variable: xr.Variable) -> Encoding:
    """Return a variable's encoding, less what no longer fits it."""
    encoding, stale = dict(variable.encoding), {"serializer", "fill_value"}
    is_lazy = variable.chunks is not None and variable.dtype.kind in "biufc"
    if is_lazy and _has_packing_of_one_file(variable):
        stale |= packing.KEYS
    if not packing.KEYS.isdisjoint(variable.attrs):  # The numbers are still packed.
        stale |= packing.KEYS - {"dtype"}
    if str(encoding.get("_FillValue")) == "nan":  # NaN needs no attribute.
        stale.add("_FillValue")
    asked = rechunked(as_lazy(variable.data, "store")) if is_lazy else None
    sides = (
        encoding.get("shards") or encoding.get("chunks") or encoding.get("chunksizes")
    )
    if asked is not None and asked != sides:
        stale |= {"chunks", "shards", "chunksizes", "contiguous"}
    if isinstance(sides, tuple | list) and len(sides) != variable.ndim:
        stale |= {"chunks", "shards", "chunksizes"}
    elif list(encoding.get("preferred_chunks", variable.dims)) != list(variable.dims):
        stale |= {"chunks", "shards", "chunksizes"}  # They are along other dimensions.
    if encoding.get("original_shape", variable.shape) != variable.shape:
        stale |= {"chunksizes", "contiguous"}
    if not all(hasattr(x, "to_dict") for x in encoding.get("filters") or ()):
        stale.add("filters")  # They are Zarr 2's.
    if encoding.get("compressors"):
        try:
            OutputLayout.of((), compression=encoding["compressors"])
        except (TypeError, ValueError):  # Zarr 3 has no such codec.
            stale.add("compressors")
    return {key: x for key, x in encoding.items() if key not in stale}


def _has_packing_of_one_file(variable: xr.Variable) -> bool:
    """Tell whether the encoding is that of one of several files with other scales.

    ``xr.open_mfdataset`` keeps the first file's, which would round the others' values.
    """
    own = variable.encoding.get("scale_factor"), variable.encoding.get("add_offset")
    if own == (None, None):
        return False
    found = {(x.scale, x.offset) for x in _decodings_beneath(variable.data) if x}
    return len(found - {(None, None)}) > 1 and own in found


def _for_zarr(encoding: Encoding) -> Encoding:
    options = {
        x: encoding[x] for x in _ZARR_OPTIONS if encoding.get(x) not in (None, ())
    }
    return {
        "chunks": encoding.get("chunks"),
        "shards": encoding.get("shards"),
        "compression": encoding.get("compressors", encoding.get("compressor", "auto")),
        "options": options,
    }


def _for_netcdf(encoding: Encoding) -> Encoding:
    named = [x for x in ("zlib", "zstd") if encoding.get(x)]
    name = encoding.get("compression") or (named[0] if named else None)
    level = encoding.get("compression_opts", encoding.get("complevel"))
    compression = None
    if name and level != 0:
        compression = name if level is None else f"{name}:{level}"
    options = {x: bool(encoding[x]) for x in ("shuffle", "fletcher32") if x in encoding}
    chunks = encoding.get("chunksizes")
    return {"chunks": chunks, "compression": compression, "options": options}
