"""The format MATLAB, whose versions up to 7 and from 7.3 share only a header."""

from __future__ import annotations

from contractile.storage.base import Address, Source
from contractile.storage.checks import explained
from contractile.storage.formats.file_format import HEAD_BYTES, Format
from contractile.storage.formats.matlab.before_v73 import MatlabSource, matlab_version
from contractile.storage.formats.matlab.v73 import Matlab73Source


def _open(address: Address) -> Source:
    with explained(f"read {address.place}"), address.place.open() as file:
        is_hdf5 = matlab_version(file.read(HEAD_BYTES)) == 2
    return Matlab73Source(address) if is_hdf5 else MatlabSource(address)


MATLAB = Format(
    "MATLAB",
    _open,
    likely_suffixes=(".mat",),  # Version 4 has no signature, so only this tells it.
    recognises=lambda probe: matlab_version(probe.head) is not None,
    has_names=True,
)
