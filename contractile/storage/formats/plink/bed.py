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
from contractile.storage.regions import cut, within
from contractile.storage.strided import Strides

MISSING = np.int8(-127)
_COUNTS = np.array([2, MISSING, 1, 0], np.int8)
"""For each code of two bits, how many of the first allele it stands for."""
_PIECE_BYTES = 2**17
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

    def __str__(self) -> str:
        return str(self.place)

    def read(self, region: Region, out: np.ndarray) -> None:
        (first, last), variants = region
        stored = variants, (first // 4, (last + 3) // 4)
        if not out.size:
            return
        width = min(extent(stored)[1], _PIECE_BYTES)
        with self._packed.reading() as read:
            for piece in cut(stored, (_PIECE_BYTES // width, width)):
                read(piece, packed := np.empty(extent(piece), np.uint8))
                start, stop = (4 * n for n in piece[1])
                samples = max(first, start), min(last, stop)
                target = out[within((samples, piece[0]), region)].T
                _unpack(packed, samples[0] - start, target)

    def check(self) -> None:
        self._packed.check()

    def labels_differ(self, first: Source, axis: int) -> str | None:
        if not isinstance(first, BedSource):
            return None
        return self._tables[axis].difference(first._tables[axis])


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
