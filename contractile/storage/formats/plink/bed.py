"""PLINK's ``.bed``: after three bytes, each variant's genotypes, four to a byte."""

from __future__ import annotations

import os
from functools import cache
from typing import BinaryIO

import numpy as np

from contractile.contraction import Region
from contractile.storage.base import Address, Source, extent
from contractile.storage.checks import BadFileError, needless_name
from contractile.storage.decoding import Decoding
from contractile.storage.formats.file_format import Format, Probe
from contractile.storage.formats.gzipped import expanded_head
from contractile.storage.formats.plink.refusals import MAGIC, require_bed
from contractile.storage.formats.plink.tables import Table, tables_of
from contractile.storage.places import Place
from contractile.storage.raw import RawSource
from contractile.storage.regions import batches, within
from contractile.storage.strided import Strides

MISSING = np.int8(-127)
_COUNTS = np.array([2, MISSING, 1, 0], np.int8)
"""For each code of two bits, how many of the first allele it stands for."""
_PIECE_BYTES = 2**17
_FETCHED_BYTES = 2**23
"""What is read at once from a store, so that many requests are in flight."""
_PADDING_CHECKED = 64


class _PackedBytes(RawSource):
    """The bytes of a ``.bed``, with a row for each variant."""

    def __init__(self, place: Place, tables: tuple[Table, Table]) -> None:
        self._tables = tables
        self.samples, self.variants = (x.count() for x in tables)
        super().__init__(place)
        self._require_unused_padding()

    def locate(self, file: BinaryIO) -> Strides:
        shape = self.variants, (self.samples + 3) // 4
        layout = Strides.dense(3, shape, np.dtype(np.uint8))
        size, needed = file.seek(0, os.SEEK_END), 3 + shape[0] * shape[1]
        if size != needed:
            fam, bim = (x.place for x in self._tables)
            raise BadFileError(
                f"{self} has {size} bytes, but the {self.samples} samples of {fam} and "
                f"the {self.variants} variants of {bim} need {needed}: it is "
                "truncated, or the tables belong to another file"
            )
        return layout

    def _require_unused_padding(self) -> None:
        """Notice a table that lacks a few samples, which the size does not show."""
        if not (self.variants and (used := self.samples % 4)):
            return
        last = np.empty((min(self.variants, _PADDING_CHECKED), 1), np.uint8)
        self.read(((0, len(last)), (self.shape[1] - 1, self.shape[1])), last)
        if np.ptp(last >> 2 * used):
            raise BadFileError(
                f"{self} has genotypes for more than the {self.samples} samples of "
                f"{self._tables[0].place}: that table belongs to another file"
            )


class BedSource(Source):
    """Samples by variants: the counts of each variant's first allele."""

    place: Place
    dtype = _COUNTS.dtype
    decoding = Decoding(np.dtype(np.float32), missing=(MISSING,))
    dimensions = ("sample", "variant")
    chunks, order, join_axis = (1, 1), (1, 0), 1
    read_rate = 4e9

    def __init__(self, address: Address) -> None:
        self.place, self.portable = address.place, address.place.portable
        self._tables = tables_of(address)
        self._packed = packed = _PackedBytes(self.place, self._tables)
        self.shape = packed.samples, packed.variants
        self.overhead = packed.overhead + 12 * _PIECE_BYTES + _unpacked_pairs().nbytes
        self.read_rate = min(self.read_rate, 4 * packed.read_rate)
        self.request_seconds, self.gap = packed.request_seconds, 4 * packed.gap
        self.is_concurrent = packed.is_concurrent
        self._read_bytes = _FETCHED_BYTES if self.is_concurrent else _PIECE_BYTES
        self.overhead += self._read_bytes - _PIECE_BYTES

    def __str__(self) -> str:
        return str(self.place)

    def read(self, region: Region, out: np.ndarray) -> None:
        if not out.size:
            return
        with self._packed.reading() as read:
            for part in batches(_stored(region), (1, 1), self._read_bytes):
                read(part, packed := np.empty(extent(part), np.uint8))
                _fill(out, region, packed, part)
                del packed

    def expect(self, region: Region) -> None:
        self._packed.expect(_stored(region))

    def check(self) -> None:
        self._packed.check()

    def labels_differ(self, first: Source, axis: int) -> str | None:
        if not isinstance(first, BedSource):
            return None
        return self._tables[axis].difference(first._tables[axis])


def _stored(region: Region) -> Region:
    """Return the region of the packed bytes that hold these samples and variants."""
    (first, last), variants = region
    return variants, (first // 4, (last + 3) // 4)


def _fill(out: np.ndarray, region: Region, packed: np.ndarray, part: Region) -> None:
    """Unpack a part of the bytes into the region's array, a small piece at a time."""
    first, last = region[0]
    for piece in batches(part, (1, 1), _PIECE_BYTES):
        start, stop = (4 * n for n in piece[1])
        samples = max(first, start), min(last, stop)
        target = out[within((samples, piece[0]), region)].T
        _unpack(packed[within(piece, part)], samples[0] - start, target)


def _unpack(packed: np.ndarray, skipped: int, out: np.ndarray) -> None:
    """Fill each row of ``out`` from a row of bytes, less its first genotypes."""
    pairs = np.resize(packed, packed.size + 1) if packed.size % 2 else packed.ravel()
    counts = _unpacked_pairs().take(pairs.view("<u2"), mode="wrap").view(np.int8)
    rows = counts[: 4 * packed.size].reshape(len(packed), -1)
    out[...] = rows[:, skipped : skipped + out.shape[1]]


@cache
def _unpacked_pairs() -> np.ndarray:
    """Return the eight counts of any two bytes, as one word."""
    pairs = np.arange(2**16, dtype=np.uint16)
    counts = [_COUNTS[(pairs >> shift) & 3] for shift in range(0, 16, 2)]
    return np.stack(counts, 1).view(np.uint64).ravel()


def _open(address: Address) -> Source:
    require_bed(address.place)
    if address.name:
        raise needless_name(str(address.place), address.name)
    return BedSource(address)


def _recognises(probe: Probe) -> bool:
    return expanded_head(probe).startswith((MAGIC, b"##fileformat=VCF", b"BCF\x02"))


PLINK = Format(
    "PLINK", _open, suffixes=(".bed", ".pgen", ".bgen"), recognises=_recognises
)
