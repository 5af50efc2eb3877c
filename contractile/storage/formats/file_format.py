"""The description of a file format, which is all that opening knows about one."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

from contractile.storage.base import Address, Source
from contractile.storage.places import Place

HEAD_BYTES = 128

Opener = Callable[[Address], Source]


class Probe(NamedTuple):
    """An open file whose format is being looked for."""

    head: bytes
    """Its first ``HEAD_BYTES`` bytes, or all of a shorter file."""
    stream: BinaryIO
    """The file, at any position, for a format whose signature may come later."""


def starts_with(*signatures: bytes) -> Callable[[Probe], bool]:
    """Make the test for a format whose files begin with one of these signatures."""
    return lambda probe: probe.head.startswith(signatures)


class Wrapper(NamedTuple):
    """Makes sources from one class of another library's open arrays."""

    module: str
    class_name: str
    wrap: Callable[[Any], Source | None]
    """Returns None for an object that is to be read like any array in memory."""

    def accepts(self, obj: object) -> bool:
        # Nobody can hold an object of a library that has not been imported.
        library = sys.modules.get(self.module)
        return isinstance(obj, getattr(library, self.class_name, ()))


@dataclass(frozen=True)
class Format:
    """How the files of one format are recognised, listed and opened.

    Only ``name``, ``open`` and one way to recognise a file are needed.
    """

    name: str | None
    """Its name in the list of supported formats, or None to leave it out of that."""
    open: Opener
    """Opens the array at an address, reading only headers.

    It also lists: if the address names none of the file's arrays, it raises
    ``checks.unnamed`` with their names. ``contractile info`` opens each of those, and
    ``ct.open`` does if there is only one.
    """
    suffixes: tuple[str, ...] = ()
    """Lower-case suffixes that mean this format, whatever the file's bytes are."""
    likely_suffixes: tuple[str, ...] = ()
    """Suffixes that files of other formats have too, so that their bytes decide."""
    recognises: Callable[[Probe], bool] | None = None
    """Tells by a file's first bytes whether it has this format."""
    recognises_folder: Callable[[Place], bool] | None = None
    """The same test for a format whose arrays are folders, not files."""
    has_names: bool = False
    """Whether a file may hold several arrays, which are named as in ``a.h5:/x``."""
    comes_in_parts: bool = False
    """Whether a folder of files with its ``suffixes`` stands for those files."""
    wrappers: tuple[Wrapper, ...] = ()
    """The open objects of the format's libraries that can be operands."""

    def has_suffix(self, suffix: str) -> bool:
        return suffix in self.suffixes or suffix in self.likely_suffixes
