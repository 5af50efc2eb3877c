"""Variables in MATLAB files before version 7.3, which SciPy reads whole."""

from __future__ import annotations

import io
import math
import os
import struct
import warnings
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from contractile.contraction import Region, Shape
from contractile.extras import require
from contractile.storage import checks
from contractile.storage.base import Address, Source, slices
from contractile.storage.checks import BadFileError, explained
from contractile.storage.formats.matlab73_files import dtype_of_class
from contractile.storage.places import Local
from contractile.storage.raw import REMOTE_OVERHEAD, REMOTE_RATE

_HEADER_BYTES = 128
_PEEK_BYTES = 2**12
_COMPRESSED = 15
_CLASSES = (
    *(None, "cell", "struct", "object", "char", "sparse", "double", "single"),
    *("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("function", "object"),
)
_OPAQUE, _LOGICAL, _COMPLEX = 17, 1 << 9, 1 << 11


@dataclass(frozen=True)
class _Variable:
    kind: str | None
    """MATLAB's class."""
    shape: Shape
    is_complex: bool
    span: tuple[int, int] | None
    """Its bytes in the file, where those of the others can be left out."""
    entries: int | None = None
    """How many it has room for, if it is sparse."""


def matlab_version(head: bytes) -> int | None:
    """1 for the files of MATLAB 5 to 7, and 2 for 7.3, from the first 128 bytes."""
    marks = {b"\0\1IM": 1, b"\1\0MI": 1, b"\0\2IM": 2, b"\2\0MI": 2}
    return marks.get(head[124:_HEADER_BYTES])


class MatlabSource(Source):
    """A variable, or the field ``name/field`` of a struct, as MATLAB shows it."""

    def __init__(self, address: Address) -> None:
        require("scipy.io", "matlab")
        self._address, self.portable = address, address.place.portable
        with explained(f"read {self}"), address.place.open() as file:
            self.shape, self.dtype, size = self._describe(file)
        self.chunks = tuple(max(1, length) for length in self.shape)
        self.order = tuple(reversed(range(len(self.shape))))
        # Its bytes as they are in the file, as SciPy has read them, and as converted.
        self.overhead, self.read_rate = 3 * size + 2**22, 2e8
        if not isinstance(address.place, Local):
            self.overhead += REMOTE_OVERHEAD
            self.read_rate = REMOTE_RATE
        self.note = (
            f"{self} is read whole for each part of it, as MATLAB files before version "
            "7.3 must be: save it with -v7.3 if it is large."
        )

    def __str__(self) -> str:
        return str(self._address)

    def read(self, region: Region, out: np.ndarray) -> None:
        with explained(f"read {self}"), self._address.place.open() as file:
            variable = self._variable(file)
            values = self._field(self._load(file, variable))
        as_opened = self._is_field() or self._facts(variable)[1] == self.dtype
        if values.shape != self.shape or not as_opened:
            raise checks.changed(str(self))
        if not isinstance(values, np.ndarray):
            values = values.tocsc()[slices(region)].toarray()
        else:
            values = values[slices(region)]
        out[...] = values

    def locations(self) -> tuple[str, ...]:
        return (str(self._address.place),)

    def check(self) -> None:
        with explained(f"read {self}"), self._address.place.open() as file:
            if self._describe(file)[:2] != (self.shape, self.dtype):
                raise checks.changed(str(self))

    def fingerprint(self) -> str | None:
        with explained(f"read {self}"):
            return f"{self} {self._address.place.state()}"

    @property
    def _path(self) -> list[str]:
        return (self._address.name or "").strip("/").split("/")

    def _is_field(self) -> bool:
        return len(self._path) > 1

    def _describe(self, file: BinaryIO) -> tuple[Shape, np.dtype, int]:
        """The shape, the dtype, and the bytes that are loaded for any part."""
        variable = self._variable(file)
        if variable.kind != "struct" and not self._is_field():
            shape, dtype, size = self._facts(variable)
            if variable.span is None:  # Finding it loads the others too.
                size += file.seek(0, os.SEEK_END)
            return shape, dtype, size
        loaded = self._load(file, variable)
        values = self._field(loaded)
        if values.dtype.kind in "iu":  # MATLAB stores small whole numbers as integers.
            with np.errstate(all="ignore"), _dropping_imaginary_parts():
                values = self._field(self._load(file, variable, mat_dtype=True))
        return values.shape, checks.numeric(values.dtype, str(self)), _bytes_of(loaded)

    def _facts(self, variable: _Variable) -> tuple[Shape, np.dtype, int]:
        dtype = dtype_of_class(variable.kind, variable.is_complex, str(self))
        size = math.prod(variable.shape) * dtype.itemsize
        if variable.entries is not None:
            size = variable.entries * (dtype.itemsize + 8) + 8 * variable.shape[1]
        return variable.shape, dtype, size

    def _variable(self, file: BinaryIO) -> _Variable:
        place = self._address.place
        try:
            variables = dict(_variables(file))
        except (ValueError, TypeError, IndexError, struct.error, zlib.error) as error:
            raise BadFileError(
                f"{place} is truncated or is not a MATLAB file: {error}"
            ) from None
        if self._path[0] not in variables:
            raise checks.unnamed(str(place), self._address.name, variables)
        return variables[self._path[0]]

    def _load(self, file: BinaryIO, variable: _Variable, **options: bool) -> Any:
        file.seek(0)
        if (
            variable.span is not None
        ):  # One read, and no neighbour for SciPy to trip on.
            parts = [_take(file, 0, _HEADER_BYTES), _take(file, *variable.span)]
            file = io.BytesIO(b"".join(parts))
            del parts
        name, load = self._path[0], require("scipy.io", "matlab").loadmat
        return load(file, variable_names=[name], spmatrix=False, **options)[name]

    def _field(self, values: Any) -> Any:
        for name in [*self._path[1:], None]:
            fields = (values.dtype.names or ()) if values.size == 1 else ()
            if name is None and not fields:
                break
            if name not in fields:
                raise checks.unnamed(str(self), name, fields, separator="/")
            values = values[name].item()
        return values


def _dropping_imaginary_parts() -> Any:
    """With ``mat_dtype``, SciPy warns of it for other fields, which are not used."""
    return warnings.catch_warnings(
        action="ignore", category=np.exceptions.ComplexWarning
    )


def _bytes_of(value: Any) -> int:
    if not isinstance(value, np.ndarray):
        return 24 * getattr(value, "nnz", 0)
    if not value.dtype.hasobject:
        return value.nbytes
    fields = [value[name] for name in value.dtype.names or ()] or [value]
    return sum(128 + _bytes_of(item) for field in fields for item in field.flat)


def _take(file: BinaryIO, start: int, size: int) -> bytes:
    file.seek(start)
    parts = []
    while size and (data := file.read(size)):
        parts.append(data)
        size -= len(data)
    return b"".join(parts)


def _variables(file: BinaryIO) -> Iterator[tuple[str, _Variable]]:
    """SciPy's ``whosmat`` does not tell what is complex, so the tags are read here."""
    size, head = file.seek(0, os.SEEK_END), _take(file, 0, _HEADER_BYTES)
    if 0 in head[:4]:
        yield from _version_4(file)
        return
    if matlab_version(head) != 1:
        raise ValueError("it lacks the header")
    order, start = "<" if head.endswith(b"IM") else ">", _HEADER_BYTES
    while start < size:
        data = _take(file, start, _PEEK_BYTES)
        kind, length = struct.unpack_from(f"{order}II", data)
        if not length or start + 8 + length > size:
            raise ValueError("it ends within a variable")
        if kind == _COMPRESSED:
            data = zlib.decompressobj().decompress(data[8 : 8 + length], _PEEK_BYTES)
        name, variable = _matrix(data, order, (start, 8 + length))
        if name:  # The workspace of function handles has none.
            yield name, variable
        start += 8 + length


def _matrix(data: bytes, order: str, span: tuple[int, int]) -> tuple[str, _Variable]:
    flags, entries = struct.unpack_from(f"{order}16xII", data)
    lengths, at = (b"", 24) if flags & 255 == _OPAQUE else _element(data, 24, order)
    shape = struct.unpack(f"{order}{len(lengths) // 4}i", lengths)
    if min(shape, default=0) < 0:
        raise ValueError(f"a variable has the shape {shape}")
    kind = _CLASSES[flags & 255]
    is_sparse = kind == "sparse"
    kind = "logical" if flags & _LOGICAL else "double" if is_sparse else kind
    variable = _Variable(
        kind, shape, bool(flags & _COMPLEX), span, entries if is_sparse else None
    )
    return _element(data, at, order)[0].decode("latin1"), variable


def _element(data: bytes, at: int, order: str) -> tuple[bytes, int]:
    """The bytes of the data element at ``at``, and where the next one starts."""
    kind, length = struct.unpack_from(f"{order}II", data, at)
    if kind >> 16:  # Up to four bytes share eight with their tag.
        return data[at + 4 : at + 4 + (kind >> 16)], at + 8
    return data[at + 8 : at + 8 + length], at + 8 + length + -length % 8


def _version_4(file: BinaryIO) -> Iterator[tuple[str, _Variable]]:
    """These files are small, and all their numbers are doubles to MATLAB."""
    file.seek(0)
    loaded = require("scipy.io", "matlab").loadmat(file, spmatrix=False)
    for name, x in loaded.items():
        kind = "char" if x.dtype.kind == "U" else "double"
        yield name, _Variable(kind, x.shape, x.dtype.kind == "c", None)
