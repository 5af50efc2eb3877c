"""From the metadata documents of a Zarr array to the array and its conventions."""

from __future__ import annotations

import base64
import json
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from contractile.storage import checks
from contractile.storage.decoding import Decoding, decoding_of

Read = Callable[[str], bytes | None]
"""Gives the file of this name beside an array's chunks, if there is one."""
Documents = tuple[bytes, ...]
"""``zarr.json``, or ``.zarray`` and ``.zattrs``."""

MARKS = ("zarr.json", ".zarray", ".zgroup")
"""A folder with one of these is an array or a group."""


@dataclass(frozen=True)
class Opened:
    array: Any
    bfloat16: bool
    """Zarr lacks that dtype, so ``array`` gives the bits as 16-bit integers."""
    dtype: np.dtype
    attributes: dict[str, Any]
    decoding: Decoding | None
    dimensions: tuple[str, ...] | None


def documents(read: Read, zarr_format: int | None = None) -> Documents | None:
    """None if there is a group, or nothing."""
    if zarr_format != 2 and (data := read("zarr.json")) is not None:
        return (data,) if json.loads(data).get("node_type") == "array" else None
    if zarr_format != 3 and (data := read(".zarray")) is not None:
        return data, read(".zattrs") or b"{}"
    return None


def opened(found: Documents, store_path: Any, label: str) -> Opened:
    import zarr

    metadata = json.loads(found[0])
    if len(found) == 2:
        metadata["attributes"] = json.loads(found[1])
    if any(name.endswith("pickle") for name in _codec_names(metadata)):
        raise checks.pickled(f"each chunk of {label}")
    key, bits = ("dtype", "<u2") if len(found) == 2 else ("data_type", "uint16")
    if bfloat16 := metadata.get(key) == "bfloat16":
        metadata |= {key: bits, "fill_value": _bits(metadata.get("fill_value"))}
    array = zarr.Array(zarr.AsyncArray(metadata, store_path))
    dtype = np.dtype("f4") if bfloat16 else checks.numeric(array.dtype, label)
    attributes = dict(array.attrs)
    names: Any = attributes.get("_ARRAY_DIMENSIONS")
    if "_FillValue" in attributes:
        attributes["_FillValue"] = _number(attributes["_FillValue"])
    elif len(found) == 2 and names is not None and array.fill_value is not None:
        # In format 2, xarray keeps _FillValue where Zarr keeps its own fill value.
        fill = array.fill_value
        attributes["_FillValue"] = (
            (np.uint32(fill) << 16).view("f4") if bfloat16 else fill
        )
    names = metadata.get("dimension_names") or names
    is_named = isinstance(names, list) and len(names) == array.ndim > 0 and all(names)
    dimensions = tuple(map(str, names)) if is_named else None
    decoding = decoding_of(attributes, dtype, label)
    return Opened(array, bfloat16, dtype, attributes, decoding, dimensions)


def _codec_names(part: Any) -> Iterator[str]:
    if isinstance(part, list):
        for item in part:
            yield from _codec_names(item)
    elif isinstance(part, dict):
        yield str(part.get("id") or part.get("name"))
        for key in ("filters", "compressor", "codecs", "index_codecs", "configuration"):
            yield from _codec_names(part.get(key))


def _bits(fill: Any) -> int | None:
    """A bfloat16 fill value, which is a number, a word such as NaN, or hexadecimal."""
    if fill is None:
        return None
    if isinstance(fill, str) and fill.startswith("0x"):
        return int(fill, 16)
    single = int(np.float32(float(fill)).view("u4"))
    return (single + 0x7FFF + (single >> 16 & 1)) >> 16  # to the nearest, or the even


def _number(value: Any) -> Any:
    """In Zarr 3, xarray writes a float as the base64 text of its eight bytes."""
    if isinstance(value, list) and [type(part) for part in value] == [str, str]:
        return complex(*map(_number, value))
    if isinstance(value, str) and len(value) == 12 and value.endswith("="):
        return struct.unpack("<d", base64.b64decode(value).ljust(8)[:8])[0]
    return np.nan if value in (None, "NaN") else value
