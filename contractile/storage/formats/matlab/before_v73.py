"""Variables in MATLAB files before version 7.3, each of which is read whole."""

from __future__ import annotations

import math
import os
import struct
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from contractile.contraction import Region, Shape
from contractile.extras import require
from contractile.storage import checks
from contractile.storage.base import Address, Source, slices
from contractile.storage.checks import BadFileError, explained
from contractile.storage.formats.matlab import v5_elements as elements
from contractile.storage.formats.matlab.v5_elements import HEAD_BYTES, TAG_BYTES, Matrix
from contractile.storage.formats.matlab.v73 import dtype_of_class

_HEADER_BYTES = 128


class _Variable(NamedTuple):
    header: Matrix
    span: tuple[int, int] | None
    """Its start and length in the file. None in version 4, which SciPy reads."""


def matlab_version(head: bytes) -> int | None:
    """Return 1 for a header of MATLAB 5 to 7, 2 for one of 7.3, and otherwise None."""
    marks = {b"\0\1IM": 1, b"\1\0MI": 1, b"\0\2IM": 2, b"\2\0MI": 2}
    return marks.get(head[124:_HEADER_BYTES])


class MatlabSource(Source):
    """A variable, or the field ``name/field`` of a struct, as MATLAB shows it."""

    def __init__(self, address: Address) -> None:
        self._address, self.place = address, address.place
        self.portable = address.place.portable
        with explained(f"read {self}"), address.place.open() as file:
            matrix, size = self._describe(file)
            self.shape, self.dtype = self._facts(matrix)
            if matrix.entries is not None:
                self.encoding = "compressed columns"
            # Jobs that read it rounded, through SciPy, must not be continued.
            is_exact = self.dtype == "c16" and matrix.has_four_byte_real_part()
            self._precision = " in double precision" if is_exact else ""
        self.chunks = tuple(max(1, length) for length in self.shape)
        self.order = tuple(reversed(range(len(self.shape))))
        # Its bytes as they are in the file, as expanded, and as converted.
        self.overhead, self.read_rate = 3 * size + 2**22, 2e8
        self.add_network_costs()
        self.note = (
            f"{self} is read whole for each part of it, as MATLAB files before version "
            "7.3 must be: save it with -v7.3 if it is large."
        )

    def __str__(self) -> str:
        return str(self._address)

    def read(self, region: Region, out: np.ndarray) -> None:
        with explained(f"read {self}"), self._address.place.open() as file:
            matrix, span = self._variable(file)
            if span is not None:
                matrix = self._field(_load(file, matrix, span))
            if self._facts(matrix) != (self.shape, self.dtype):
                raise checks.changed(str(self))
            if span is not None:
                return matrix.read(region, out)
            values = _version_4(file, variable_names=[matrix.name])[matrix.name]
        if isinstance(values, np.ndarray):
            out[...] = values[slices(region)]
        else:
            out[...] = values.tocsc()[slices(region)].toarray()

    def check(self) -> None:
        with explained(f"read {self}"), self._address.place.open() as file:
            if self._facts(self._describe(file)[0]) != (self.shape, self.dtype):
                raise checks.changed(str(self))

    def fingerprint(self) -> str | None:
        return f"{super().fingerprint()}{self._precision}"

    @property
    def _path(self) -> list[str]:
        return (self._address.name or "").strip("/").split("/")

    def _describe(self, file: BinaryIO) -> tuple[Matrix, int]:
        """Find the array, and count the bytes that are loaded for any part of it."""
        matrix, span = self._variable(file)
        if span is not None and matrix.kind == "struct":
            matrix = _load(file, matrix, span)
            return self._field(matrix), len(matrix.body)
        shape, dtype = self._facts(self._field(matrix))
        size = math.prod(shape) * dtype.itemsize
        if matrix.entries is not None:
            size = matrix.entries * (dtype.itemsize + 8) + 8 * shape[1]
        if span is None:  # Finding it loads the others too.
            size += file.seek(0, os.SEEK_END)
        return matrix, size

    def _facts(self, matrix: Matrix) -> tuple[Shape, np.dtype]:
        return matrix.shape, dtype_of_class(matrix.kind, matrix.is_complex, str(self))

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

    def _field(self, matrix: Matrix) -> Matrix:
        """Follow the rest of the name through structs, to something that is not one."""
        for depth, name in enumerate([*self._path[1:], None], 1):
            label = f"{self.place}:{'/'.join(self._path[:depth])}"
            if matrix.kind != "struct":
                if name is None:
                    break
                dtype_of_class(matrix.kind, False, label)  # It raises for an object.
                raise BadFileError(
                    f"{label} is not a struct, and has no field {name!r}"
                )
            if math.prod(matrix.shape) != 1:
                raise checks.not_numbers(label, "a MATLAB array of structs")
            fields = matrix.fields()
            if name is None or name not in fields:
                raise checks.unnamed(label, name, fields, separator="/")
            matrix = fields[name]
        return matrix


def _load(file: BinaryIO, header: Matrix, span: tuple[int, int]) -> Matrix:
    return elements.variable(_take(file, *span), header.order)


def _take(file: BinaryIO, start: int, size: int) -> bytes:
    file.seek(start)
    parts = []
    while size and (data := file.read(size)):
        parts.append(data)
        size -= len(data)
    return b"".join(parts)


def _variables(file: BinaryIO) -> Iterator[tuple[str, _Variable]]:
    """List the variables of a file, reading only the header of each if possible."""
    size, head = file.seek(0, os.SEEK_END), _take(file, 0, _HEADER_BYTES)
    if 0 in head[:4]:
        for name, x in _version_4(file).items():
            kind = "char" if x.dtype.kind == "U" else "double"
            yield (
                name,
                _Variable(Matrix(name, kind, x.shape, x.dtype.kind == "c"), None),
            )
        return
    if matlab_version(head) != 1:
        raise ValueError("it lacks the header")
    order, start = "<" if head.endswith(b"IM") else ">", _HEADER_BYTES
    while start < size:
        data = _take(file, start, HEAD_BYTES)
        length = TAG_BYTES + struct.unpack_from(f"{order}4xI", data)[0]
        if length == TAG_BYTES or start + length > size:
            raise ValueError("it ends within a variable")
        header = elements.variable(data[:length], order, header_only=True)
        if header.name:  # The workspace of objects and function handles has none.
            yield header.name, _Variable(header, (start, length))
        start += length


def _version_4(file: BinaryIO, **options: Any) -> dict[str, Any]:
    """Load a file of version 4. These are small, and all their numbers are doubles."""
    file.seek(0)
    return require("scipy.io", "matlab").loadmat(file, spmatrix=False, **options)
