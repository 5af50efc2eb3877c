"""The arrays in ``.npz`` archives, each of which is a ``.npy`` file in a zip."""

from __future__ import annotations

import zipfile
from dataclasses import replace
from typing import BinaryIO

from contractile.storage.base import Address, Source
from contractile.storage.checks import (
    changed,
    explained,
    truncated,
    unnamed,
)
from contractile.storage.formats.numpy.npy import read_npy_header
from contractile.storage.formats.zip.archives import (
    EXPANSION_OVERHEAD,
    Archive,
    expander,
)
from contractile.storage.places import Place
from contractile.storage.raw import Found, RawSource
from contractile.storage.strided import BUFFER_BYTES, Fill, Strides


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
    """Find where the array lies among the expanded bytes of its member."""
    entry, label = _entry(archive, name), f"{archive.place}:{name}"
    with explained(f"read {label}"), archive.open(entry) as member:
        layout = read_npy_header(member, label)
    if layout.end > entry.file_size:
        raise truncated(label, entry.file_size, layout.end)
    return layout


def _stored(archive: Archive, name: str | None) -> Strides:
    """Find where an uncompressed array lies among the bytes of the archive."""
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
