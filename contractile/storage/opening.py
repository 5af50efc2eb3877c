"""From a path, or an array that another library has opened, to a source."""

from __future__ import annotations

import contextlib
import functools
import os
import posixpath
import re
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from contractile.storage.base import Address, Expected, Source
from contractile.storage.checks import (
    BadDtypeError,
    BadFileError,
    ContainerError,
    explained,
    pickled,
)
from contractile.storage.formats.archives import Archive
from contractile.storage.formats.hdf5.datasets import open_hdf5, wrap_dataset
from contractile.storage.formats.matlab.before_v73 import MatlabSource, matlab_version
from contractile.storage.formats.matlab.v73 import Matlab73Source
from contractile.storage.formats.netcdf.classic import open_netcdf3
from contractile.storage.formats.netcdf.open_variables import (
    wrap_h5netcdf,
    wrap_netcdf4,
)
from contractile.storage.formats.numpy_files import open_npy, open_npz, wrap_memmap
from contractile.storage.formats.safetensors_files import open_safetensors
from contractile.storage.formats.zarr.zarr_source import is_zarr, open_zarr, wrap_zarr
from contractile.storage.formats.zarr.zipped import open_zipped_zarr, zarr_root
from contractile.storage.places import Local, Place, Remote, local_path, place
from contractile.storage.staging import RECORD, SUFFIX
from contractile.storage.urls import is_url, redacted_url

Opener = Callable[[Address], Source]

_HDF5 = (".h5", ".hdf5", ".hdf", ".he5", ".nc", ".nc4")
_CONTAINERS = (*_HDF5, ".npz", ".safetensors", ".mat", ".zip")
_FILES = (*_CONTAINERS, ".npy")
_SUFFIXES = (*_FILES, ".zarr")
_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_PICKLES = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_BEFORE_NAME = re.compile(r":|(?<=\.zip)/", re.IGNORECASE)
_WEB_LINK = re.compile(r"(^|::)https?://", re.IGNORECASE)
_NAMED_MEMBER = re.compile(r"(\w+://[^:]+):([^:]+)(::.+)")
_STAGED = re.compile(rf"{re.escape(SUFFIX)}/attempt-[0-9a-f]+(/|$)")
_WRAPPERS: tuple[tuple[str, str, Callable[[Any], Source]], ...] = (
    ("zarr", "Array", wrap_zarr),
    ("h5py", "Dataset", wrap_dataset),
    ("netCDF4", "Variable", wrap_netcdf4),
    ("h5netcdf.core", "BaseVariable", wrap_h5netcdf),
)


class Located(NamedTuple):
    typed: str
    """The path of the file, as it was given."""
    file: Place
    name: str | None
    """What came after that path."""
    is_regular: bool = False
    """Whether it is known to be a local file, and no link."""


def open_source(path: str | os.PathLike[str]) -> Source:
    """Open just what ``a.npy``, ``a.zarr/group/array`` or ``a.h5:/dataset`` names."""
    opener, address = _reader(os.fsdecode(path), os.path.realpath)
    return opener(address)


def open_arrays(path: str) -> Iterator[tuple[str, Source | Exception]]:
    """Open each array that a path stands for, or give the error that refuses it.

    Each comes with its name beneath the path, which is empty if the path names it.
    """
    opener, address = _reader(path, os.path.realpath)
    waiting = [""]
    while waiting:
        name = waiting.pop()
        try:
            yield name, opener(_beneath(address, name))
        except ContainerError as container:
            waiting += [posixpath.join(name, x) for x in reversed(container.names)]
        except (ValueError, BadDtypeError, OSError, ImportError) as error:
            yield name, error


def _beneath(address: Address, name: str) -> Address:
    if not name:
        return address
    return replace(address, name=posixpath.join(address.name or "", name))


def source_openers(paths: Iterable[str]) -> list[Callable[[Expected | None], Source]]:
    """Finds each file and its format, and leaves its header for later."""
    real_folder = functools.cache(os.path.realpath)
    readers = [_reader(path, real_folder) for path in paths]
    implied: list[str] = []
    return [functools.partial(_open_array, *reader, implied) for reader in readers]


def _open_array(
    opener: Opener, address: Address, implied: list[str], expected: Expected | None
) -> Source:
    """Open the array that the address names, or else the only one in its file.

    ``implied`` gets the first name that was left out, which other files must share.
    """
    address, name = replace(address, coordinates=expected), ""
    while True:
        try:
            source = opener(_beneath(address, name))
            break
        except ContainerError as container:
            if len(container.names) != 1:
                raise
            name = posixpath.join(name, container.names[0])
    if name and not implied:
        implied.append(name)
    elif name and name != implied[0]:
        raise BadFileError(
            f"the only array of {address} is {name!r}, but that of an earlier file is "
            f"{implied[0]!r}: to join them, name the array of each file"
        )
    return source


def _reader(text: str, real_folder: Callable[[str], str]) -> tuple[Opener, Address]:
    if (found := split(text, real_folder)) is None:
        raise _missing(text)
    typed, file, name, is_regular = found
    # Behind a symbolic link, as in a model cache, the name may say nothing.
    if (suffix := _suffix(file)) not in _SUFFIXES and isinstance(file, Local):
        suffix = _suffix(Local(typed))
    link = _absolute(typed) if isinstance(file, Local) else None
    with explained(f"read {file}"):
        opener = _opener(file, suffix, is_regular)
    return opener, Address(file, name, link, suffix)


def wrap_source(obj: object) -> Source | None:
    """A source for a memory map, or an array of Zarr, h5py, netCDF4 or h5netcdf."""
    if isinstance(obj, np.memmap) or type(obj) is np.ndarray:
        return wrap_memmap(obj)
    for module, kind, wrap in _WRAPPERS:
        # Nobody can hold an object of a library that has not been imported.
        if isinstance(obj, getattr(sys.modules.get(module), kind, ())):
            return wrap(obj)
    return None


def split(
    text: str, real_folder: Callable[[str], str] = os.path.realpath
) -> Located | None:
    """The reading of ``text`` whose file exists.

    Many servers answer 403 for what they lack, so an error counts only if no reading
    has a file.
    """
    failure = None
    for path, after in readings(text):
        name = after.rstrip("/") or None
        if path and not is_url(path):
            try:
                mode = os.lstat(absolute := _absolute(path)).st_mode
            except (OSError, ValueError):
                continue
            if stat.S_ISREG(mode):  # The files of a folder share the way to it.
                folder, _, last = absolute.rpartition("/")
                real = f"{real_folder(folder or '/').rstrip('/')}/{last}"
                return Located(path, Local(real), name, True)
        try:
            file = place(path)
            with explained(f"read {file}"):
                if _exists(file) and (path == text or _is_container(file)):
                    return Located(path, file, name)
        except FileNotFoundError:
            continue  # The archive at the end of a chain is missing.
        except OSError as error:
            failure = failure or error
    if failure is not None:
        raise failure
    return None


def _exists(file: Place) -> bool:
    """A web server need not answer for a folder, so Zarr's files are asked for too."""
    if not file.is_on_the_web:
        return file.exists()
    try:
        if file.exists():
            return True
    except OSError:
        if not _may_be_zarr(file):
            raise
        return True
    return _may_be_zarr(file)


def _may_be_zarr(file: Place) -> bool:
    try:
        return _suffix(file) not in _FILES and is_zarr(file)
    except PermissionError:
        if _suffix(file) == ".zarr":
            raise
        return False


def readings(text: str) -> Iterator[tuple[str, str]]:
    """The ways to tell the file from the name after it. Either may hold colons."""
    if "?" in text and _WEB_LINK.search(text):
        yield from _readings_with_query(text)
        return
    start = 0
    if is_url(text):
        # The colons of a chain, a password and a port start no name.
        last = text.rindex("://") + 3
        ends = (text.find("::", last) + 2, text.find("/", last))
        start = ends[0] if "::" in text[last:] else ends[1] % (len(text) + 1)
    elif text.startswith("file:"):
        start = len("file:")
    yield text, ""
    for mark in reversed([*_BEFORE_NAME.finditer(text, max(start, 1))]):
        yield text[: mark.start()], text[mark.end() :]
    # The name may also follow the member of an archive: zip://a.h5:x::b.zip
    if is_url(text) and (named := _NAMED_MEMBER.fullmatch(text)):
        yield named[1] + named[3], named[2]


def _readings_with_query(text: str) -> Iterator[tuple[str, str]]:
    """A server ignores a query that it does not know, so it finds every reading."""
    url, _, query = text.partition("?")
    # The colons of a time, as in a signature's expiry, start no name.
    named = re.fullmatch(r"(.*):([^\d&=:][^&=:]*)", query)
    if named and url.lower().endswith((*_CONTAINERS, ".zarr")):
        yield f"{url}?{named[1]}", named[2]
    for path, name in readings(url):
        yield f"{path}?{query}", name


def _absolute(path: str) -> str:
    """Not normalised, since ``link/..`` is not where it seems."""
    path = local_path(path).rstrip("/") or "/"
    return path if path.startswith("/") else os.path.join(os.getcwd(), path)


def _is_container(file: Place) -> bool:
    return _suffix(file) in _SUFFIXES or _is_file(file)


def _is_file(file: Place) -> bool:
    if isinstance(file, Remote):
        return file.is_file()
    return os.path.isfile(file.path)


def _missing(text: str) -> Exception:
    shown = redacted_url(text)
    # Where nothing more can be found out, the plain message still holds.
    with contextlib.suppress(OSError):
        file = place(text)
        with explained(f"read {file}"):
            if (file.suffixed(SUFFIX) / RECORD).exists():
                return FileNotFoundError(_unfinished(file))
            if ".zarr/" in file.path.lower() and is_zarr(file.parent):
                try:
                    open_zarr(file.parent)
                except BadFileError as listing:
                    return FileNotFoundError(f"{shown} does not exist. {listing}")
    return FileNotFoundError(f"{shown}: no such file or folder")


def _unfinished(file: Place) -> str:
    return (
        f"{file} is the unfinished output of a job: run that job again with "
        "resume=True (--resume) to finish it"
    )


def _suffix(file: Place) -> str:
    return os.path.splitext(file.name)[1].lower()


def _opener(file: Place, suffix: str, is_regular: bool) -> Opener:
    is_file = is_regular or (isinstance(file, Local) and os.path.isfile(file.path))
    is_file |= isinstance(file, Remote) and suffix in _FILES
    if _STAGED.search(file.path) or (not is_file and _is_staged(file)):
        raise BadFileError(_unfinished(file))
    if isinstance(file, Local):
        if not is_file and os.path.isdir(file.path):
            return _open_folder
        if not is_file:
            raise BadFileError(f"{file} is not a regular file")
    elif not is_file and (
        suffix == ".zarr" or _may_be_zarr(file) or not _is_file(file)
    ):
        return _open_folder
    if suffix == ".npy":
        return open_npy
    if suffix == ".safetensors":
        return open_safetensors
    if suffix == ".npz":
        return _open_archive
    with file.open() as stream:
        return _by_contents(file, suffix, stream)


def _is_staged(file: Place) -> bool:
    if file.is_on_the_web:
        return False  # No job writes there.
    try:
        if (file / RECORD).exists():
            return True
        # On an object store, the chunks are written in place and the metadata last.
        return (
            not isinstance(file, Local)
            and (file.suffixed(SUFFIX) / RECORD).exists()
            and not (file / "zarr.json").exists()
        )
    except PermissionError:  # S3's answer for a missing key, to one who may not list.
        return False


def _by_contents(file: Place, suffix: str, stream: BinaryIO) -> Opener:
    head = stream.read(128)
    if head.startswith(_HDF5_MAGIC):
        return open_hdf5
    if head[4:9] == b"\0\0\0\0{":  # Early, as the length before it can be any magic.
        return open_safetensors
    if head.startswith((b"CDF\1", b"CDF\2", b"CDF\5")):
        return open_netcdf3
    if head.startswith(b"\x0e\x03\x13\x01"):
        raise BadFileError(
            f"{file} is an HDF4 file, which is not supported: convert it with h4toh5"
        )
    if suffix in _HDF5:
        return open_hdf5
    if version := matlab_version(head):
        return MatlabSource if version == 1 else Matlab73Source
    if head.startswith(b"\x93NUMPY"):
        return open_npy
    if head.startswith(b"PK"):
        return _open_archive
    if _follows_a_user_block(stream):
        return open_hdf5
    if head.startswith(_PICKLES):
        raise pickled(str(file))
    if suffix == ".mat":  # Version 4 has no mark.
        return MatlabSource
    raise BadFileError(
        f"{file} is truncated or is in no supported format: .npy, .npz, Zarr, HDF5, "
        "NetCDF, MATLAB or safetensors"
    )


def _follows_a_user_block(stream: BinaryIO) -> bool:
    """HDF5 may start at 512 bytes, or at any power of two beyond."""
    size, offset = stream.seek(0, os.SEEK_END), 512
    while offset < size:
        stream.seek(offset)
        if stream.read(len(_HDF5_MAGIC)) == _HDF5_MAGIC:
            return True
        offset *= 2
    return False


def _open_folder(address: Address) -> Source:
    return open_zarr(address.place, address.name, address.coordinates is not None)


def _open_archive(address: Address) -> Source:
    with explained(f"read {address.place}"), address.place.open() as file:
        archive = Archive(address.place, file)
        if not any(key.endswith(".npy") for key in archive.entries):
            if (root := zarr_root(archive)) is not None:
                return open_zipped_zarr(address, archive, root)
            if any(key.endswith(".pkl") for key in archive.entries):
                raise pickled(str(address.place))
        return open_npz(address, archive)
