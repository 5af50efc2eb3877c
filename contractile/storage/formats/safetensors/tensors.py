"""Tensors in safetensors files."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np

from contractile.extras import require
from contractile.storage.base import Address, Source
from contractile.storage.checks import BadDtypeError, BadFileError, explained, unnamed
from contractile.storage.formats.file_format import (
    Format,
    Probe,
)
from contractile.storage.places import Local
from contractile.storage.raw import RawSource
from contractile.storage.strided import Strides

_LONGEST_HEADER = 100_000_000
_DTYPES = {"BOOL": "?", "BF16": "<u2", "C64": "<c8"} | {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}"
    for kind, sizes in (("I", (1, 2, 4, 8)), ("U", (1, 2, 4, 8)), ("F", (2, 4, 8)))
    for size in sizes
}


def open_safetensors(address: Address) -> Source:
    place, name = address.place, address.name
    # The library validates the file. It reads through a map, whose pages would count
    # against the budget, and has no bfloat16 for NumPy, so the values are read here.
    safetensors = require("safetensors", "safetensors")
    source = SafetensorsSource(place, name)
    if isinstance(place, Local):
        with explained(f"read {place}, which is truncated or damaged"):
            safetensors.safe_open(place.path, framework="numpy")
    return source


class SafetensorsSource(RawSource):
    def locate(self, file: BinaryIO) -> Strides:
        tensors, start = self._read_header(file)
        if self.name not in tensors:
            raise unnamed(str(self.place), self.name, tensors)
        tensor = tensors[self.name]
        if tensor["dtype"] not in _DTYPES:
            raise BadDtypeError(
                f"{self} has dtype {tensor['dtype']}, which NumPy lacks: convert it to "
                "bfloat16, float16 or float32"
            )
        offset = start + tensor["data_offsets"][0]
        stored = np.dtype(_DTYPES[tensor["dtype"]])
        layout = Strides.dense(offset, tuple(tensor["shape"]), stored)
        return replace(layout, bfloat16=tensor["dtype"] == "BF16")

    def _read_header(self, file: BinaryIO) -> tuple[dict[Any, Any], int]:
        file.seek(0)
        length = int.from_bytes(file.read(8), "little")
        try:
            tensors = json.loads(file.read(length) if length < _LONGEST_HEADER else b"")
        except ValueError:
            tensors = None
        if not isinstance(tensors, dict):
            raise BadFileError(
                f"{self.place} is truncated or is not a safetensors file"
            )
        tensors.pop("__metadata__", None)
        return tensors, 8 + length


def _recognises(probe: Probe) -> bool:
    """Look for the length of a header under 4 GiB, and the start of its JSON."""
    return probe.head[4:9] == b"\0\0\0\0{"


SAFETENSORS = Format(
    "safetensors",
    open_safetensors,
    suffixes=(".safetensors",),
    recognises=_recognises,
    has_names=True,
)
