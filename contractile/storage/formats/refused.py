"""Formats that are recognised only to tell the user how to convert them."""

from __future__ import annotations

from contractile.storage.base import Address, Source
from contractile.storage.checks import BadFileError, pickled
from contractile.storage.formats.file_format import Format, starts_with


def _refuse_hdf4(address: Address) -> Source:
    raise BadFileError(
        f"{address.place} is an HDF4 file, which is not supported: convert it with "
        "h4toh5"
    )


def _refuse_pickle(address: Address) -> Source:
    raise pickled(str(address.place))


HDF4 = Format(None, _refuse_hdf4, recognises=starts_with(b"\x0e\x03\x13\x01"))
PICKLE = Format(
    None,
    _refuse_pickle,
    recognises=starts_with(b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"),
)
