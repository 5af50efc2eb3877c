"""NumPy's own files: ``.npy``, ``.npz`` and memory maps."""

from __future__ import annotations

import functools
import io
import mmap
import os
import tokenize
import zipfile
from dataclasses import replace
from typing import IO, BinaryIO, cast

import numpy as np
from numpy.lib import format as npy

from contractile.contraction import Shape
from contractile.storage.base import Address, Source
from contractile.storage.checks import (
    BadFileError,
    changed,
    explained,
    needless_name,
    numeric,
    truncated,
    unnamed,
)
from contractile.storage.formats.archives import EXPANSION_OVERHEAD, Archive, expander
from contractile.storage.places import Local, Place
from contractile.storage.raw import Found, PlainSource, RawSource
from contractile.storage.strided import BUFFER_BYTES, Fill, Strides
from contractile.system.maps import is_map_of

_USUAL_HEADER = 128
_MOST_HEADER = 2**20
"""Far more than NumPy accepts."""


def npy_header(shape: Shape, dtype: np.dtype) -> bytes:
    header = io.BytesIO()
    fields = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(header, fields)
    return header.getvalue()


def _read_header(file: IO[bytes], name: str) -> Strides:
    """From the start of the file."""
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
    """NumPy compiles a header as Python, and the files of a series have few."""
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
        return _read_header(file, str(self))


def open_npy(address: Address) -> Source:
    if address.name:
        raise needless_name(str(address.place), address.name)
    return NpySource(address.place)


def open_npz(address: Address, archive: Archive) -> Source:
    place, name = address.place, address.name
    entry = _entry(archive, name)
    if entry.compress_type == zipfile.ZIP_STORED:
        return StoredSource(place, name, Found(archive.stamp, _stored(archive, name)))
    return CompressedSource(place, name, Found(archive.stamp, _expanded(archive, name)))


def _entry(archive: Archive, name: str | None) -> zipfile.ZipInfo:
    entries = {
        key.removesuffix(".npy"): entry
        for key, entry in archive.entries.items()
        if key.endswith(".npy")
    }
    if name not in entries:
        raise unnamed(str(archive.place), name, entries)
    return entries[name]


def _expanded(archive: Archive, name: str | None) -> Strides:
    """Where the array lies among the bytes of its member."""
    entry, label = _entry(archive, name), f"{archive.place}:{name}"
    with explained(f"read {label}"), archive.open(entry) as member:
        layout = _read_header(member, label)
    if layout.end > entry.file_size:
        raise truncated(label, entry.file_size, layout.end)
    return layout


def _stored(archive: Archive, name: str | None) -> Strides:
    """Where the array lies among the bytes of the archive."""
    layout = _expanded(archive, name)
    return replace(layout, offset=layout.offset + archive.start(_entry(archive, name)))


class StoredSource(RawSource):
    """An array written by ``np.savez``."""

    def locate(self, file: BinaryIO) -> Strides:
        archive = Archive(self.place, file)
        if _entry(archive, self.name).compress_type != zipfile.ZIP_STORED:
            raise changed(str(self))
        return _stored(archive, self.name)

    def verify(self) -> None:
        with explained(f"read {self}, which is damaged"), self.place.open() as file:
            archive = Archive(self.place, file)
            with archive.open(_entry(archive, self.name)) as member:
                while member.read(BUFFER_BYTES):  # The last read checks the sum.
                    pass


class CompressedSource(RawSource):
    """An array written by ``np.savez_compressed``; offsets count expanded bytes."""

    verbatim = False

    def __init__(self, place: Place, name: str | None, found: Found) -> None:
        super().__init__(place, name, found)
        self.overhead += EXPANSION_OVERHEAD
        self.read_rate = min(self.read_rate, 2e8)
        self.note = (
            f"{self} is compressed as one stream. If it is read far out of order, each "
            "process expands it into a temporary file."
        )
        # What lies between the wanted bytes has to be expanded as well.
        chunks, room = list(self.chunks), 2**20 // self.dtype.itemsize
        for axis in reversed(self.order):
            chunks[axis] = max(1, min(self.shape[axis], room))
            room //= chunks[axis]
        self.chunks = tuple(chunks)

    def locate(self, file: BinaryIO) -> Strides:
        return _expanded(Archive(self.place, file), self.name)

    def size(self, file: BinaryIO) -> int:
        return _entry(Archive(self.place, file), self.name).file_size

    def filler(self, file: BinaryIO) -> Fill:
        return expander(self.place, _entry(Archive(self.place, file), self.name))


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
    if not array.size or not is_map_of(cast(mmap.mmap, root.base), path):
        return None
    numeric(array.dtype, path)
    # A view reports its parent's offset; only the addresses tell where it starts.
    offset = root.offset + array.ctypes.data - root.ctypes.data
    layout = Strides.dense(offset, array.shape, array.dtype)
    kind = PlainSource if root.mode == "r" else WritableMapSource
    return kind(Local(path), replace(layout, strides=array.strides))


class WritableMapSource(PlainSource):
    """Writing through a map need not change the file's time, so it has no state."""

    def fingerprint(self) -> str | None:
        return None
