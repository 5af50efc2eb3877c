"""NumPy's own files: ``.npy``, ``.npz`` and memory maps."""

from __future__ import annotations

import io
import mmap
import os
import struct
import tokenize
import zipfile
from dataclasses import replace
from typing import IO, BinaryIO

import numpy as np
from numpy.lib import format as npy

from contractile.contraction import Shape
from contractile.storage.base import Source
from contractile.storage.checks import (
    BadFileError,
    changed,
    explained,
    needless_name,
    numeric,
    unnamed,
)
from contractile.storage.inflate import INFLATE_OVERHEAD, Inflater, Member
from contractile.storage.places import Local, Place
from contractile.storage.raw import PlainSource, RawSource
from contractile.storage.strided import Fill, Strides

_ZIP_HEADER = struct.Struct("<26xHH")


def npy_header(shape: Shape, dtype: np.dtype) -> bytes:
    header = io.BytesIO()
    fields = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(header, fields)
    return header.getvalue()


def _read_header(file: IO[bytes], name: str) -> Strides:
    try:
        if npy.read_magic(file) == (1, 0):
            shape, fortran, dtype = npy.read_array_header_1_0(file)
        else:
            shape, fortran, dtype = npy.read_array_header_2_0(file)
        if any(length < 0 for length in shape):
            raise ValueError(f"its shape is {shape}")
    except (ValueError, SyntaxError, tokenize.TokenError) as error:
        raise BadFileError(
            f"{name} is truncated or is not a .npy file: {error}"
        ) from None
    numeric(dtype, name)
    return Strides.dense(file.tell(), shape, dtype, fortran)


class NpySource(RawSource):
    def locate(self, file: BinaryIO) -> Strides:
        file.seek(0)
        return _read_header(file, str(self))


def open_npy(place: Place, name: str | None) -> Source:
    if name:
        raise needless_name(str(place), name)
    return NpySource(place)


def open_npz(place: Place, name: str | None) -> Source:
    with explained(f"read {place}"), place.open() as file:
        entry, _ = _find_entry(file, place, name)
    stored = entry.compress_type == zipfile.ZIP_STORED
    return (StoredSource if stored else DeflatedSource)(place, name)


def _find_entry(
    file: BinaryIO, place: Place, name: str | None
) -> tuple[zipfile.ZipInfo, int]:
    """The archive's entry for an array, and the offset of its bytes."""
    try:
        with zipfile.ZipFile(file) as archive:
            entries = {
                entry.filename.removesuffix(".npy"): entry
                for entry in archive.infolist()
                if entry.filename.endswith(".npy")
            }
    except zipfile.BadZipFile:
        raise BadFileError(f"{place} is truncated or is not a .npz file") from None
    if name not in entries:
        raise unnamed(str(place), name, entries)
    entry = entries[name]
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise BadFileError(f"{place} is not compressed as np.savez_compressed does it")
    file.seek(entry.header_offset)
    lengths = _ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))
    return entry, entry.header_offset + _ZIP_HEADER.size + sum(lengths)


class StoredSource(RawSource):
    """An array written by ``np.savez``."""

    def locate(self, file: BinaryIO) -> Strides:
        entry, start = _find_entry(file, self.place, self.name)
        if entry.compress_type != zipfile.ZIP_STORED:
            raise changed(str(self))
        file.seek(start)
        layout = _read_header(file, str(self))
        if layout.end > start + entry.file_size:
            raise BadFileError(f"{self} is truncated")
        return layout


class DeflatedSource(RawSource):
    """An array written by ``np.savez_compressed``; offsets count expanded bytes."""

    def __init__(self, place: Place, name: str | None) -> None:
        super().__init__(place, name)
        self.overhead += INFLATE_OVERHEAD
        self.read_rate = min(self.read_rate, 2e8)
        # What lies between the wanted bytes has to be expanded as well.
        chunks, room = list(self.chunks), 2**20 // self.dtype.itemsize
        for axis in reversed(self.order):
            chunks[axis] = max(1, min(self.shape[axis], room))
            room //= chunks[axis]
        self.chunks = tuple(chunks)

    def locate(self, file: BinaryIO) -> Strides:
        member = self._member(file)
        head = bytearray(min(member.size, 2**14))
        Inflater(file, member)(memoryview(head), 0)
        return _read_header(io.BytesIO(head), str(self))

    def size(self, file: BinaryIO) -> int:
        return self._member(file).size

    def filler(self, file: BinaryIO) -> Fill:
        return Inflater(file, self._member(file))

    def _member(self, file: BinaryIO) -> Member:
        entry, start = _find_entry(file, self.place, self.name)
        if entry.compress_type != zipfile.ZIP_DEFLATED:
            raise changed(str(self))
        return Member(str(self.place), start, entry.file_size, entry.CRC)


def memmap_beneath(array: np.ndarray) -> np.memmap | None:
    """The map of a file that an array is a view of, as after ``np.asarray``."""
    root: object = array
    while isinstance(root, np.ndarray) and not isinstance(root.base, mmap.mmap):
        root = root.base
    return root if isinstance(root, np.memmap) else None


def wrap_memmap(array: np.ndarray) -> Source | None:
    """Read the file behind a map, whose pages would count as resident memory."""
    root = memmap_beneath(array)
    if root is None or root.filename is None or root.mode == "c":
        return None
    path = os.path.realpath(root.filename)
    if not array.size or _mapped_path(root.ctypes.data) != path:
        return None
    numeric(array.dtype, path)
    # A view reports its parent's offset; only the addresses tell where it starts.
    offset = root.offset + array.ctypes.data - root.ctypes.data
    layout = Strides.dense(offset, array.shape, array.dtype)
    return PlainSource(Local(path), replace(layout, strides=array.strides))


def _mapped_path(address: int) -> str | None:
    """The present name of the file mapped at ``address``, where the system tells."""
    for line in (Local("/proc/self/maps").read() or b"").splitlines():
        fields = line.split(maxsplit=5)
        start, stop = (int(edge, 16) for edge in fields[0].split(b"-"))
        if start <= address < stop:
            return os.fsdecode(fields[-1])
    return None
