"""The matrices that ``scipy.sparse.save_npz`` writes."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from contractile.storage.base import Address, Source
from contractile.storage.checks import BadFileError, explained
from contractile.storage.formats.numpy.npz import open_npz
from contractile.storage.formats.sparse.compressed import Reader, matrix_shape
from contractile.storage.formats.sparse.coordinates import (
    BATCH,
    Batch,
    CoordinateSource,
    likely_axis,
)
from contractile.storage.formats.sparse.in_parts import (
    PARTS,
    MatrixInParts,
    Vector,
    require_vectors,
)
from contractile.storage.formats.zip.archives import Archive
from contractile.storage.places import Place
from contractile.storage.spools import WHOLE_FILES, Once

_COORDINATES = ("row", "col", "data")
_MOST_HEADER_BYTES = 2**12


def holds_a_matrix(archive: Archive) -> bool:
    return {"format.npy", "shape.npy", "data.npy"} <= archive.entries.keys()


def open_matrix(archive: Archive) -> Source:
    place, label = archive.place, str(archive.place)
    form = _small(archive, "format").astype(str).item()
    names = _COORDINATES if form == "coo" else PARTS
    if form not in ("csr", "csc", "coo") or "coords.npy" in archive.entries:
        raise BadFileError(
            f"{label} is a sparse array in the format {form!r}, but only matrices in "
            "the formats 'csr', 'csc' and 'coo' are supported: convert it with tocsr()"
        )
    shape = matrix_shape(_small(archive, "shape"), label)
    parts = [open_npz(Address(place, name), archive) for name in names]
    if form == "coo":
        return _Coordinates(place, shape, parts)
    return MatrixInParts(label, place, shape, int(form == "csc"), parts)


def _small(archive: Archive, name: str) -> np.ndarray:
    entry = archive.entries[f"{name}.npy"]
    if entry.file_size > _MOST_HEADER_BYTES:
        raise BadFileError(
            f"{archive.place} is not a valid sparse matrix: its {name!r} is too long"
        )
    with explained(f"read {archive.place}:{name}"), archive.open(entry) as member:
        return np.lib.format.read_array(member, allow_pickle=False)


class _Coordinates(CoordinateSource):
    place: Place

    def __init__(self, place: Place, shape: tuple[int, int], parts: list[Source]):
        require_vectors(str(place), dict(zip(_COORDINATES, parts, strict=True)))
        (count,), self._parts = parts[0].shape, parts
        if parts[2].shape != (count,):
            raise BadFileError(
                f"{place} is not a valid sparse matrix: it has {count} rows' indices "
                f"for {parts[2].shape[0]} values"
            )
        first = (Vector(x)(0, min(count, BATCH)) for x in parts[:2])
        super().__init__(str(place), shape, parts[2].dtype, likely_axis(*first), count)
        self.place, self.portable = place, place.portable
        self.scan_bytes = count * (8 + self.dtype.itemsize)
        self.overhead += max(x.overhead for x in parts) + 3 * 2**21
        self.note = f"each process sorts the entries of {self} into a temporary file"

    def batches(self) -> Iterator[Batch]:
        vectors = list(map(Vector, self._parts))
        for at in range(0, self.count, BATCH):
            yield tuple(x(at, min(self.count, at + BATCH)) for x in vectors)

    def sorting(self) -> Once[Reader]:
        return WHOLE_FILES.of(self.place, (self.shape, self.dtype, self.axis))

    def check(self) -> None:
        for part in self._parts:
            part.check()

    def verify(self) -> None:
        for part in self._parts:
            part.verify()
