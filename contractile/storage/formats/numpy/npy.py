"""NumPy's ``.npy`` files."""

from __future__ import annotations

import functools
import io
import tokenize
from typing import IO, BinaryIO

import numpy as np
from numpy.lib import format as npy

from contractile.contraction import Shape
from contractile.storage.base import Address, Source
from contractile.storage.checks import (
    BadFileError,
    needless_name,
    numeric,
)
from contractile.storage.formats.file_format import (
    Format,
    Wrapper,
    starts_with,
)
from contractile.storage.formats.numpy.memory_maps import wrap_memmap
from contractile.storage.raw import RawSource
from contractile.storage.strided import Strides

_USUAL_HEADER = 128
_MOST_HEADER = 2**20
"""Far more than NumPy accepts."""


def npy_header(shape: Shape, dtype: np.dtype) -> bytes:
    header = io.BytesIO()
    fields = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(header, fields)
    return header.getvalue()


def read_npy_header(file: IO[bytes], name: str) -> Strides:
    """Read the header of a ``.npy`` file that is positioned at its start."""
    head = file.read(_USUAL_HEADER)
    width = 2 if head[6:8] == b"\1\0" else 4
    end = min(8 + width + int.from_bytes(head[8 : 8 + width], "little"), _MOST_HEADER)
    while len(head) < end and (more := file.read(end - len(head))):
        head += more
    try:
        layout = _parsed(head[:end])
    except (ValueError, SyntaxError, tokenize.TokenError) as error:
        raise BadFileError(
            f"{name} is truncated or is not a .npy file: {error}"
        ) from None
    numeric(layout.stored, name)
    return layout


@functools.lru_cache(64)
def _parsed(header: bytes) -> Strides:
    """Parse a header. NumPy is slow at that, and a series of files repeats a few."""
    file = io.BytesIO(header)
    if npy.read_magic(file) == (1, 0):
        shape, fortran, dtype = npy.read_array_header_1_0(file)
    else:
        shape, fortran, dtype = npy.read_array_header_2_0(file)
    if any(length < 0 for length in shape):
        raise ValueError(f"its shape is {shape}")
    return Strides.dense(file.tell(), shape, dtype, fortran)


class NpySource(RawSource):
    def locate(self, file: BinaryIO) -> Strides:
        file.seek(0)
        return read_npy_header(file, str(self))


def open_npy(address: Address) -> Source:
    if address.name:
        raise needless_name(str(address.place), address.name)
    return NpySource(address.place)


NPY = Format(
    ".npy",
    open_npy,
    suffixes=(".npy",),
    recognises=starts_with(b"\x93NUMPY"),
    wrappers=(Wrapper("numpy", "ndarray", wrap_memmap),),
)
