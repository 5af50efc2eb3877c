"""From a path, or an array that another library has opened, to a source."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable

import numpy as np

from contractile.storage.base import Source
from contractile.storage.checks import BadFileError, explained
from contractile.storage.hdf5_files import open_hdf5, open_netcdf, wrap_dataset
from contractile.storage.numpy_files import open_npy, open_npz, wrap_memmap
from contractile.storage.places import Local, Place, is_url, place
from contractile.storage.safetensors_files import open_safetensors
from contractile.storage.staging import RECORD, SUFFIX
from contractile.storage.zarr_files import open_zarr, wrap_zarr

Opener = Callable[[Place, str | None], Source]

_BY_SUFFIX: dict[str, Opener] = {
    ".npy": open_npy,
    ".npz": open_npz,
    ".safetensors": open_safetensors,
    **dict.fromkeys((".h5", ".hdf5", ".hdf", ".he5"), open_hdf5),
    **dict.fromkeys((".nc", ".nc4"), open_netcdf),
}
_BY_MAGIC: dict[bytes, Opener] = {
    b"\x93NUMPY": open_npy,
    b"PK": open_npz,
    b"\x89HDF": open_hdf5,
    b"CDF": open_netcdf,
}
_STAGED = re.compile(rf"{re.escape(SUFFIX)}/attempt-[0-9a-f]+(/|$)")


def open_source(path: str | os.PathLike[str]) -> Source:
    """Open ``a.npy``, ``a.zarr/group/array``, ``a.h5:/dataset`` and the like."""
    file, name = _split(os.fsdecode(path))
    with explained(f"read {file}"):
        opener = _opener(file)
    return opener(file, name)


def wrap_source(obj: object) -> Source | None:
    """A source for a memory map, a Zarr array or an h5py dataset; else None."""
    if isinstance(obj, np.memmap) or type(obj) is np.ndarray:
        return wrap_memmap(obj)
    # Nobody can hold an object of a library that has not been imported.
    if isinstance(obj, getattr(sys.modules.get("zarr"), "Array", ())):
        return wrap_zarr(obj)
    if isinstance(obj, getattr(sys.modules.get("h5py"), "Dataset", ())):
        return wrap_dataset(obj)
    return None


def _split(text: str) -> tuple[Place, str | None]:
    """Tell the file from the name after it. Either may hold colons of its own."""
    start = 0
    if is_url(text):
        start = (text + "/").index("/", text.index("://") + 3)
    colons = [at for at in range(max(start, 1), len(text)) if text[at] == ":"]
    readings = [(text, ""), *((text[:at], text[at + 1 :]) for at in reversed(colons))]
    for path, name in readings:
        file = place(path)
        with explained(f"read {file}"):
            if file.exists() and (path == text or _is_container(file)):
                return file, name.rstrip("/") or None
    raise _missing(text)


def _is_container(file: Place) -> bool:
    known = _suffix(file) in (*_BY_SUFFIX, ".zarr")
    return known or (isinstance(file, Local) and os.path.isfile(file.path))


def _missing(text: str) -> Exception:
    file = place(text)
    if (file.suffixed(SUFFIX) / RECORD).exists():
        return FileNotFoundError(_unfinished(file))
    parent = place(os.path.dirname(str(file)))
    if ".zarr/" in str(file).lower() and parent.exists():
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
    return os.path.splitext(file.path)[1].lower()


def _opener(file: Place) -> Opener:
    if _STAGED.search(file.path) or (file / RECORD).exists():
        raise BadFileError(_unfinished(file))
    if not isinstance(file, Local):
        staged = (file.suffixed(SUFFIX) / RECORD).exists()
        if staged and not (file / "zarr.json").exists():
            raise BadFileError(_unfinished(file))
        return _BY_SUFFIX.get(_suffix(file), open_zarr)
    if os.path.isdir(file.path):
        return open_zarr
    if not os.path.isfile(file.path):
        raise BadFileError(f"{file} is not a regular file")
    with file.open() as stream:
        head = stream.read(9)
    if _suffix(file) in _BY_SUFFIX:
        return _BY_SUFFIX[_suffix(file)]
    # Behind a symbolic link, as in a model cache, the name may say nothing.
    if head[4:] == b"\0\0\0\0{":  # First, as the length before it can be any magic.
        return open_safetensors
    for magic, opener in _BY_MAGIC.items():
        if head.startswith(magic):
            return opener
    raise BadFileError(
        f"{file} is in no supported format: .npy, .npz, Zarr, HDF5, NetCDF-4 or "
        "safetensors"
    )
