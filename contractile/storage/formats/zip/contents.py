"""Open a zip archive by what it holds: NumPy's arrays, or Zarr's."""

from __future__ import annotations

from contractile.storage.base import Address, Source
from contractile.storage.checks import explained, pickled
from contractile.storage.formats.file_format import Format, starts_with
from contractile.storage.formats.numpy.npz import open_npz
from contractile.storage.formats.sparse import scipy_npz
from contractile.storage.formats.zarr.zipped import open_zipped_zarr, zarr_root
from contractile.storage.formats.zip.archives import Archive


def _open_archive(address: Address) -> Source:
    with explained(f"read {address.place}"), address.place.open() as file:
        archive = Archive(address.place, file)
        if not any(key.endswith(".npy") for key in archive.entries):
            if (root := zarr_root(archive)) is not None:
                return open_zipped_zarr(address, archive, root)
            if any(key.endswith(".pkl") for key in archive.entries):
                raise pickled(str(address.place))
        if address.name is None and scipy_npz.holds_a_matrix(archive):
            return scipy_npz.open_matrix(archive)
        return open_npz(address, archive)


ZIP = Format(
    ".npz",
    _open_archive,
    suffixes=(".npz",),
    likely_suffixes=(".zip",),
    recognises=starts_with(b"PK"),
    has_names=True,
)
