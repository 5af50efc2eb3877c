"""Variables in NetCDF-3 files: classic, 64-bit offset and 64-bit data.

The header is read here, by the NetCDF format specification. SciPy lacks the 64-bit data
format, and the NetCDF library serves one thread at a time and gives zeros for what a
cut file lacks. With its offset known, a variable is read like any other uncut array.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from contractile.storage import checks, strided
from contractile.storage.base import Address, Coordinate, Source
from contractile.storage.checks import BadFileError, explained
from contractile.storage.coordinates import coordinate
from contractile.storage.decoding import Decoding, decoding_of
from contractile.storage.places import Place
from contractile.storage.raw import LOCAL_GAP, Found, RawSource, filler, settled_stamp
from contractile.storage.regions import whole
from contractile.storage.strided import Strides

_TYPES = ("i1", "S1", "i2", "i4", "f4", "f8", "u1", "u2", "u4", "i8", "u8")
_DTYPES = {number: np.dtype(f">{code}") for number, code in enumerate(_TYPES, 1)}
_DIMENSIONS, _VARIABLES, _ATTRIBUTES = 10, 11, 12
_BLOCK_BYTES = 2**16


class _Variable(NamedTuple):
    dimensions: tuple[str, ...]
    attributes: dict[str, Any]
    layout: Strides

    def decoding(self, label: str) -> Decoding | None:
        dtype = checks.numeric(self.layout.stored, label)
        return decoding_of(self.attributes, dtype, label, netcdf=True)


def open_netcdf3(address: Address) -> Source:
    place = address.place
    with explained(f"read {place}"), place.open() as file:
        stamp = settled_stamp(place, file)
        variables = _read_variables(place, file)
        variable = _pick(variables, place, address.name)
        decoding = variable.decoding(str(address))
        if (size := file.seek(0, os.SEEK_END)) < variable.layout.end:
            raise checks.truncated(str(address), size, variable.layout.end)
        source = ClassicSource(place, address.name, Found(stamp, variable.layout))
        source.decoding, source.dimensions = decoding, variable.dimensions
        if address.coordinates:
            source.coordinates = {
                axis: _coordinate(variables[name], place, file)
                for axis, name in enumerate(variable.dimensions)
                if name in variables and _is_coordinate(variables[name], name)
            }
    return source


class ClassicSource(RawSource):
    def locate(self, file: BinaryIO) -> Strides:
        variable = _pick(_read_variables(self.place, file), self.place, self.name)
        if variable.decoding(str(self)) != self.decoding:
            raise checks.changed(str(self))
        return variable.layout


def _pick(variables: dict[str, _Variable], place: Place, name: str | None) -> _Variable:
    if (variable := variables.get((name or "").lstrip("/"))) is None:
        raise checks.unnamed(str(place), name, variables)
    return variable


def _is_coordinate(variable: _Variable, name: str) -> bool:
    return variable.dimensions == (name,) and variable.layout.stored.kind != "S"


def _coordinate(variable: _Variable, place: Place, file: BinaryIO) -> Coordinate:
    layout = variable.layout
    (length,), (stride,), fill = layout.shape, layout.strides, filler(place, file)
    if length * stride <= _BLOCK_BYTES:  # One read, with none of the planning.
        data = bytearray(max(0, layout.end - layout.offset))
        if data:
            fill(memoryview(data), layout.offset)
        values = np.ndarray(layout.shape, layout.stored, data, 0, layout.strides)
    else:
        values = np.empty(length, layout.dtype)
        strided.read(fill, layout, whole(layout.shape), values, LOCAL_GAP)
    return coordinate(values, variable.attributes, str(place))


def _read_variables(place: Place, file: BinaryIO) -> dict[str, _Variable]:
    try:
        return _Header(file).variables()
    except (EOFError, LookupError, ValueError) as error:
        raise BadFileError(
            f"{place} is truncated or is not a NetCDF-3 file: {error}"
        ) from None


class _Header:
    """Takes the fields of a header one after the other."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size = file, file.seek(0, os.SEEK_END)
        self._data, self._at = b"", 0
        file.seek(0)
        magic = self._take(4)
        if magic[:3] != b"CDF" or magic[3] not in (1, 2, 5):
            raise ValueError(f"it starts with {magic!r}")
        self._count_bytes = 8 if magic[3] == 5 else 4
        self._offset_bytes = 4 if magic[3] == 1 else 8

    def variables(self) -> dict[str, _Variable]:
        records = self._count()
        dimensions = [(self._name(), self._count()) for _ in self._list(_DIMENSIONS)]
        self._attributes()
        variables = dict(self._variable(dimensions) for _ in self._list(_VARIABLES))
        # The length 0 marks the unlimited dimension, along which variables interleave.
        growing = {k: v for k, v in variables.items() if v.layout.shape[:1] == (0,)}
        sizes = [variable.layout.strides[0] for variable in growing.values()]
        step = sizes[0] if len(sizes) == 1 else sum(size + -size % 4 for size in sizes)
        if step and records == 256**self._count_bytes - 1:  # The writer was streaming.
            first = min(variable.layout.offset for variable in growing.values())
            records = max(0, self._size - first) // step
        for name, variable in growing.items():
            one = variable.layout
            shape, strides = (records, *one.shape[1:]), (step, *one.strides[1:])
            layout = Strides(one.offset, shape, strides, one.stored)
            variables[name] = variable._replace(layout=layout)
        return variables

    def _variable(self, dimensions: list[tuple[str, int]]) -> tuple[str, _Variable]:
        name = self._name()
        own = [dimensions[self._count()] for _ in range(self._count())]
        attributes = self._attributes()
        stored = _DTYPES[self._number(4)]
        self._count()  # Its size, which overflows for a large variable.
        shape = tuple(length for _, length in own)
        layout = Strides.dense(self._number(self._offset_bytes), shape, stored)
        return name, _Variable(tuple(label for label, _ in own), attributes, layout)

    def _attributes(self) -> dict[str, Any]:
        attributes: dict[str, Any] = {}
        for _ in self._list(_ATTRIBUTES):
            name, stored = self._name(), _DTYPES[self._number(4)]
            data = self._take(self._count() * stored.itemsize)
            is_text = stored.kind == "S"
            attributes[name] = (
                data.rstrip(b"\0") if is_text else np.frombuffer(data, stored)
            )
        return attributes

    def _list(self, tag: int) -> Iterator[int]:
        found, count = self._number(4), self._count()
        if found != tag and count:
            raise ValueError("its header is damaged")
        return iter(range(count))

    def _name(self) -> str:
        name = self._take(self._number(self._count_bytes))
        return name.rstrip(b"\0").decode(errors="replace")

    def _count(self) -> int:
        return self._number(self._count_bytes)

    def _number(self, size: int) -> int:
        start = self._at
        if start + size > len(self._data):
            return int.from_bytes(self._take(size))
        self._at = start + size
        return int.from_bytes(self._data[start : start + size])

    def _take(self, size: int) -> bytes:
        start = self._at
        self._at += size + -size % 4
        while self._at > len(self._data):
            wanted = max(self._at - len(self._data), len(self._data), _BLOCK_BYTES)
            if self._at > self._size or not (more := self._file.read(wanted)):
                raise EOFError("it ends within its header")
            self._data += more
        return self._data[start : start + size]
