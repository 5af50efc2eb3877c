"""From a path, or an array that another library has opened, to a source."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from contractile.storage.base import Address, Source
from contractile.storage.checks import BadFileError, explained, pickled
from contractile.storage.formats.archives import Archive
from contractile.storage.formats.hdf5_files import open_hdf5, wrap_dataset
from contractile.storage.formats.matlab73_files import Matlab73Source
from contractile.storage.formats.matlab_files import MatlabSource, matlab_version
from contractile.storage.formats.netcdf3_files import open_netcdf3
from contractile.storage.formats.netcdf_variables import wrap_h5netcdf, wrap_netcdf4
from contractile.storage.formats.numpy_files import open_npy, open_npz, wrap_memmap
from contractile.storage.formats.safetensors_files import open_safetensors
from contractile.storage.formats.zarr_archives import open_zipped_zarr, zarr_root
from contractile.storage.formats.zarr_files import is_zarr, open_zarr, wrap_zarr
from contractile.storage.places import Local, Place, Remote, Web, is_url, place
from contractile.storage.staging import RECORD, SUFFIX

Opener = Callable[[Address], Source]

_HDF5 = (".h5", ".hdf5", ".hdf", ".he5", ".nc", ".nc4")
_CONTAINERS = (*_HDF5, ".npz", ".safetensors", ".mat", ".zip")
_SUFFIXES = (*_CONTAINERS, ".npy", ".zarr")
_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_PICKLES = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_STAGED = re.compile(rf"{re.escape(SUFFIX)}/attempt-[0-9a-f]+(/|$)")
_WRAPPERS: tuple[tuple[str, str, Callable[[Any], Source]], ...] = (
    ("zarr", "Array", wrap_zarr),
    ("h5py", "Dataset", wrap_dataset),
    ("netCDF4", "Variable", wrap_netcdf4),
    ("h5netcdf.core", "BaseVariable", wrap_h5netcdf),
)


def open_source(path: str | os.PathLike[str], coordinates: bool = False) -> Source:
    """Open ``a.npy``, ``a.zarr/group/array``, ``a.h5:/dataset`` and the like."""
    return source_opener(path, coordinates)()


def source_opener(
    path: str | os.PathLike[str], coordinates: bool
) -> Callable[[], Source]:
    """Finds the file and its format, and leaves its header for later."""
    text = os.fsdecode(path)
    if (found := split(text)) is None:
        raise _missing(text)
    typed, file, name = found
    # Behind a symbolic link, as in a model cache, the name may say nothing.
    if (suffix := _suffix(file)) not in _SUFFIXES:
        suffix = _suffix(Local(typed))
    link = _absolute(typed) if isinstance(file, Local) else None
    address = Address(file, name, link, suffix, coordinates)
    with explained(f"read {file}"):
        return partial(_opener(address), address)


def wrap_source(obj: object) -> Source | None:
    """A source for a memory map, or an array of Zarr, h5py, netCDF4 or h5netcdf."""
    if isinstance(obj, np.memmap) or type(obj) is np.ndarray:
        return wrap_memmap(obj)
    for module, kind, wrap in _WRAPPERS:
        # Nobody can hold an object of a library that has not been imported.
        if isinstance(obj, getattr(sys.modules.get(module), kind, ())):
            return wrap(obj)
    return None


def split(text: str) -> tuple[str, Place, str | None] | None:
    """The path of the file that exists, its place, and the name after it."""
    for path, name in readings(text):
        if path and not is_url(path) and not os.path.lexists(_absolute(path)):
            continue  # Far cheaper than resolving it.
        file = place(path)
        with explained(f"read {file}"):
            # A web server need not answer for a folder.
            exists = file.exists() or (isinstance(file, Web) and is_zarr(file))
            if exists and (path == text or _is_container(file)):
                return path, file, name.rstrip("/") or None
    return None


def readings(text: str) -> Iterator[tuple[str, str]]:
    """The ways to tell the file from the name after it. Either may hold colons."""
    if text.startswith(("http://", "https://")) and "?" in text:
        yield from _readings_with_query(text)
        return
    start = 0
    if is_url(text):
        start = (text + "/").index("/", text.index("://") + 3)
    yield text, ""
    for at in reversed(range(max(start, 1), len(text))):
        if text[at] == ":" or (text[at] == "/" and text[:at].lower().endswith(".zip")):
            yield text[:at], text[at + 1 :]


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
    path = os.path.expanduser(path.removeprefix("file://")).rstrip("/") or "/"
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def _is_container(file: Place) -> bool:
    return _suffix(file) in _SUFFIXES or _is_file(file)


def _is_file(file: Place) -> bool:
    if isinstance(file, Remote):
        return file.fs.isfile(file.path)
    return os.path.isfile(file.path)


def _missing(text: str) -> Exception:
    file = place(text)
    if (file.suffixed(SUFFIX) / RECORD).exists():
        return FileNotFoundError(_unfinished(file))
    parent = place(os.path.dirname(str(file)))
    if ".zarr/" in str(file).lower() and is_zarr(parent):
        try:
            open_zarr(parent)
        except BadFileError as listing:
            return FileNotFoundError(f"{text} does not exist. {listing}")
    return FileNotFoundError(f"{text}: no such file or folder")


def _unfinished(file: Place) -> str:
    return (
        f"{file} is the unfinished output of a job: run that job again with "
        "resume=True (--resume) to finish it"
    )


def _suffix(file: Place) -> str:
    path = file.path.partition("?")[0] if isinstance(file, Web) else file.path
    return os.path.splitext(path.rstrip("/"))[1].lower()


def _opener(address: Address) -> Opener:
    file, suffix = address.place, address.suffix
    is_file = isinstance(file, Local) and os.path.isfile(file.path)
    if _STAGED.search(file.path) or (not is_file and _is_staged(file)):
        raise BadFileError(_unfinished(file))
    if isinstance(file, Local):
        if not is_file and os.path.isdir(file.path):
            return _open_folder
        if not is_file:
            raise BadFileError(f"{file} is not a regular file")
    elif suffix not in (*_CONTAINERS, ".npy") and (
        suffix == ".zarr" or is_zarr(file) or not _is_file(file)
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
    if isinstance(file, Web):
        return False  # No job writes there.
    if (file / RECORD).exists():
        return True
    # On an object store, the chunks are written in place and the metadata last.
    return (
        not isinstance(file, Local)
        and (file.suffixed(SUFFIX) / RECORD).exists()
        and not (file / "zarr.json").exists()
    )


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
    return open_zarr(address.place, address.name, address.coordinates)


def _open_archive(address: Address) -> Source:
    with explained(f"read {address.place}"), address.place.open() as file:
        archive = Archive(address.place, file)
        if not any(key.endswith(".npy") for key in archive.entries):
            if (root := zarr_root(archive)) is not None:
                return open_zipped_zarr(address, archive, root)
            if any(key.endswith(".pkl") for key in archive.entries):
                raise pickled(str(address.place))
        return open_npz(address, archive)
