"""From the metadata documents of a Zarr array to the array and its conventions."""

from __future__ import annotations

import base64
import json
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from contractile.storage import checks
from contractile.storage.decoding import Decoding, decoding_of
from contractile.storage.formats.zarr.codecs import require_codecs

Read = Callable[[str], bytes | None]
"""Gives the file of this name beside an array's chunks, if there is one."""
Documents = tuple[bytes, ...]
"""``zarr.json``, or ``.zarray`` and ``.zattrs``."""

MARKS = ("zarr.json", ".zarray", ".zgroup")
"""A folder with one of these is an array or a group."""

_AMBIGUOUS_ZERO = (
    "has the fill value 0, which xarray takes to mean missing data, but which is also "
    "Zarr's default. Open it with decode=True if its zeros are missing values, or "
    "with decode=False for the stored numbers"
)


@dataclass(frozen=True)
class Opened:
    array: Any
    bfloat16: bool
    """Zarr lacks that dtype, so ``array`` gives the bits as 16-bit integers."""
    dtype: np.dtype
    fields: dict[str, Any]
    """The metadata as it is stored."""
    attributes: dict[str, Any]
    """With the ``_FillValue`` that the metadata implies, unless that is in doubt."""
    decoding: Decoding | None
    """What those attributes ask for."""
    path_decoding: Decoding | None
    """The same, but a fill value of 0 that xarray would mask puts it in doubt."""
    dimensions: tuple[str, ...] | None
    documents: Documents


def documents(read: Read, zarr_format: int | None = None) -> Documents | None:
    """Read an array's metadata. Return None if there is a group, or nothing."""
    refusal = None
    try:
        if zarr_format != 2 and (data := read("zarr.json")) is not None:
            return (data,) if json.loads(data).get("node_type") == "array" else None
    except PermissionError as error:
        refusal = error  # A store that may not be listed says so of any absent file.
    try:
        data = None if zarr_format == 3 else read(".zarray")
    except PermissionError:
        if optional(read)(".zgroup") is None:
            raise
        return None
    if data is not None:
        return data, _attributes_file(read) or b"{}"
    if refusal is not None and read(".zgroup") is None:
        raise refusal
    return None


def _attributes_file(read: Read) -> bytes | None:
    """Read ``.zattrs``, taking a refusal for absence only where absence is refused."""
    try:
        return read(".zattrs")
    except PermissionError as error:
        try:
            read("zarr.json")
        except PermissionError:
            return None
        raise error


def optional(read: Read) -> Read:
    """Take a refusal for absence, as a store that may not be listed requires."""

    def read_if_allowed(name: str) -> bytes | None:
        try:
            return read(name)
        except PermissionError:
            return None

    return read_if_allowed


def opened(found: Documents, store_path: Any, label: str) -> Opened:
    import zarr

    metadata = json.loads(found[0])
    if is_format_2 := len(found) == 2:
        metadata["attributes"] = json.loads(found[1])
    require_codecs(metadata, label)
    key, bits = ("dtype", "<u2") if is_format_2 else ("data_type", "uint16")
    if bfloat16 := metadata.get(key) == "bfloat16":
        metadata |= {key: bits, "fill_value": _bits(metadata.get("fill_value"))}
    array = zarr.Array(zarr.AsyncArray(metadata, store_path))
    if array.dtype.kind not in "biufc":  # It can serve only as a coordinate.
        return Opened(array, False, array.dtype, metadata, {}, None, None, None, found)
    dtype = np.dtype("f4") if bfloat16 else checks.numeric(array.dtype, label)
    attributes = dict(array.attrs)
    names: Any = attributes.get("_ARRAY_DIMENSIONS")
    fill = None
    # In format 2, xarray keeps _FillValue where Zarr keeps its own fill value.
    if is_format_2 and names is not None and (fill := array.fill_value) is not None:
        fill = (np.uint32(fill) << 16).view("f4") if bfloat16 else fill
    attributes = _with_fill_value(attributes, fill)
    decoding = path_decoding = decoding_of(attributes, dtype, label)
    if fill == 0 and "_FillValue" not in attributes:
        masking = decoding_of(attributes | {"_FillValue": fill}, dtype, label)
        if masking is not None and masking != decoding:
            path_decoding = replace(masking, doubt=_AMBIGUOUS_ZERO)
    names = metadata.get("dimension_names") or names
    is_named = isinstance(names, list) and len(names) == array.ndim > 0 and all(names)
    dimensions = tuple(map(str, names)) if is_named else None
    return Opened(
        array,
        bfloat16,
        dtype,
        metadata,
        attributes,
        decoding,
        path_decoding,
        dimensions,
        found,
    )


def _with_fill_value(attributes: dict[str, Any], fill: Any) -> dict[str, Any]:
    """Parse ``_FillValue``, and add the array's own ``fill`` unless it is 0 or None."""
    if "_FillValue" not in attributes:
        return attributes | {"_FillValue": fill} if fill else attributes
    declared = _number(attributes["_FillValue"])
    if fill and not np.isnan(fill) and fill.item() not in np.ravel(declared).tolist():
        declared = np.append(declared, fill)
    return attributes | {"_FillValue": declared}


def _bits(fill: Any) -> int | None:
    """Convert a bfloat16 fill value: a number, a word such as NaN, or hexadecimal."""
    if fill is None:
        return None
    if isinstance(fill, str) and fill.startswith("0x"):
        return int(fill, 16)
    single = int(np.float32(float(fill)).view("u4"))
    return (single + 0x7FFF + (single >> 16 & 1)) >> 16  # to the nearest, or the even


def _number(value: Any) -> Any:
    """Parse a fill value. In Zarr 3, xarray writes a float's bytes as base64."""
    if isinstance(value, list) and [type(part) for part in value] == [str, str]:
        return complex(*map(_number, value))
    if isinstance(value, str) and len(value) == 12 and value.endswith("="):
        return struct.unpack("<d", base64.b64decode(value).ljust(8)[:8])[0]
    if value in ("NaN", "Infinity", "-Infinity"):
        return float(value)
    return np.nan if value is None else value
