"""Variables in NetCDF-3 files: classic, 64-bit offset and 64-bit data.

The header is read here, by the NetCDF format specification. SciPy lacks the 64-bit data
format, and the NetCDF library serves one thread at a time and gives zeros for what a
cut file lacks. With its offset known, a variable is read like any other uncut array.
"""

from __future__ import annotations

import math
import os
from struct import Struct
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from contractile.storage import checks, strided
from contractile.storage.base import Address, Coordinate, Source
from contractile.storage.checks import BadFileError, explained
from contractile.storage.coordinates import coordinate, repeats, text_coordinate
from contractile.storage.decoding import (
    ATTRIBUTES,
    PACKING,
    Decoding,
    decoding_of,
    text,
)
from contractile.storage.places import Place
from contractile.storage.raw import LOCAL_GAP, Found, RawSource, filler, settled_stamp
from contractile.storage.regions import whole
from contractile.storage.strided import Strides

_TYPES = ("i1", "S1", "i2", "i4", "f4", "f8", "u1", "u2", "u4", "i8", "u8")
_DTYPES = {number: np.dtype(f">{code}") for number, code in enumerate(_TYPES, 1)}
_DIMENSIONS, _VARIABLES, _ATTRIBUTES = 10, 11, 12
_BLOCK_BYTES = 2**16
_WANTED = {name.encode(): name for name in (*ATTRIBUTES, "units", "calendar")}
_FIELDS = {
    version: (Struct(f">{count}"), Struct(f">I{count}"), Struct(f">I{count}{offset}"))
    for version, count, offset in ((1, "I", "I"), (2, "I", "Q"), (5, "Q", "Q"))
}
"""A count; a tag or type with a count; and a variable's type, size and offset."""


class _Variable(NamedTuple):
    dimensions: tuple[str, ...]
    lengths: tuple[int, ...]
    """The length 0 marks the unlimited dimension, along which variables interleave."""
    attributes: dict[str, Any]
    """Only those that say what the numbers mean."""
    stored: np.dtype
    offset: int

    def decoding(self, label: str) -> Decoding | None:
        dtype = checks.numeric(self.stored, label)
        return decoding_of(self.attributes, dtype, label, netcdf=True)


def open_netcdf3(address: Address) -> Source:
    place, label = address.place, str(address)
    with explained(f"read {place}"), place.open() as file:
        stamp = settled_stamp(place, file)
        header = _Header(place, file)
        variable = header.pick(address.name)
        decoding, layout = variable.decoding(label), header.layout(variable)
        if header.size < layout.end:
            raise checks.truncated(label, header.size, layout.end)
        source = ClassicSource(place, address.name, Found(stamp, layout))
        source.decoding, source.dimensions = decoding, variable.dimensions
        if (expected := address.coordinates) is not None:
            source.units = text(variable.attributes.get("units"))
            source.coordinates = {
                axis: found
                for axis, name in enumerate(variable.dimensions)
                if (found := _coordinate(header, name, expected.get(axis)))
            }
    return source


def classic_data_names(place: Place) -> set[str]:
    """List a NetCDF-3 file's variables, without the coordinates of its dimensions."""
    with place.open() as file:
        variables = _Header(place, file).variables
    return {name for name, x in variables.items() if x.dimensions != (name,)}


class ClassicSource(RawSource):
    def locate(self, file: BinaryIO) -> Strides:
        header = _Header(self.place, file)
        variable = header.pick(self.name)
        if variable.decoding(str(self)) != self.decoding:
            raise checks.changed(str(self))
        return header.layout(variable)


def _coordinate(
    header: _Header, name: str, expected: Coordinate | None
) -> Coordinate | None:
    variable = header.variables.get(name)
    if not variable or variable.dimensions[:1] != (name,):
        return None
    if variable.stored.kind == "S":
        is_text = len(variable.lengths) == 2  # The second axis has the characters.
        return text_coordinate(header.texts(variable)) if is_text else None
    if len(variable.dimensions) > 1:
        return None
    values, attributes = header.values(variable), variable.attributes
    if expected and PACKING.isdisjoint(attributes) and repeats(expected, values):
        return expected
    return coordinate(values, attributes, str(header.place))


class _Header:
    """Takes the fields of a header one after the other."""

    def __init__(self, place: Place, file: BinaryIO) -> None:
        self.place, self._file, self.size = place, file, file.seek(0, os.SEEK_END)
        self._data, self._at = b"", 4
        file.seek(0)
        try:
            self._parse()
        except (EOFError, LookupError, ValueError) as error:
            raise BadFileError(
                f"{place} is truncated or is not a NetCDF-3 file: {error}"
            ) from None

    def pick(self, name: str | None) -> _Variable:
        if (variable := self.variables.get((name or "").lstrip("/"))) is None:
            raise checks.unnamed(str(self.place), name, self.variables)
        return variable

    def layout(self, variable: _Variable) -> Strides:
        one = Strides.dense(variable.offset, variable.lengths, variable.stored)
        if variable.lengths[:1] != (0,):
            return one
        shape, strides = (self._records, *one.shape[1:]), (self._step, *one.strides[1:])
        return Strides(one.offset, shape, strides, one.stored)

    def values(self, variable: _Variable) -> np.ndarray:
        """Read the values of a variable of one dimension."""
        (length,), stored = variable.lengths, variable.stored
        step = stored.itemsize if length else self._step
        length = length or self._records
        end = variable.offset + (length - 1) * step + stored.itemsize
        if length and end <= len(self._data):  # They came with the header.
            view = np.ndarray(length, stored, self._data, variable.offset, (step,))
            return view.astype(stored.newbyteorder("="))
        layout, fill = self.layout(variable), filler(self.place, self._file)
        values = np.empty(length, layout.dtype)
        strided.read(fill, layout, whole(layout.shape), values, LOCAL_GAP)
        return values

    def texts(self, variable: _Variable) -> np.ndarray:
        """Read the rows of a matrix of characters as strings of bytes."""
        layout = self.layout(variable._replace(stored=np.dtype("u1")))
        characters, fill = np.empty(layout.shape, "u1"), filler(self.place, self._file)
        strided.read(fill, layout, whole(layout.shape), characters, LOCAL_GAP)
        return characters.view(f"S{layout.shape[1]}")[:, 0]

    def _parse(self) -> None:
        magic = self._reach(4)[:4]
        if magic[:3] != b"CDF" or magic[3] not in _FIELDS:
            raise ValueError(f"it starts with {magic!r}")
        self._count, self._pair, self._ending = _FIELDS[magic[3]]
        (self._records,) = self._take(self._count)
        dimensions = [
            (self._name(), *self._take(self._count)) for _ in self._list(_DIMENSIONS)
        ]
        self._attributes()
        self.variables = dict(
            [self._variable(dimensions) for _ in self._list(_VARIABLES)]
        )
        growing = [x for x in self.variables.values() if x.lengths[:1] == (0,)]
        sizes = [math.prod(x.lengths[1:]) * x.stored.itemsize for x in growing]
        self._step = sizes[0] if len(sizes) == 1 else sum([n + -n % 4 for n in sizes])
        if self._step and self._records == 256**self._count.size - 1:
            first = min(x.offset for x in growing)  # The writer was streaming.
            self._records = max(0, self.size - first) // self._step

    def _variable(self, dimensions: list[tuple[Any, ...]]) -> tuple[str, _Variable]:
        name, take, count = self._name(), self._take, self._count
        own = [dimensions[take(count)[0]] for _ in range(take(count)[0])]
        labels, lengths = zip(*own, strict=True) if own else ((), ())
        attributes = self._attributes()
        kind, _, offset = take(self._ending)  # The size overflows if it is large.
        return name, _Variable(labels, lengths, attributes, _DTYPES[kind], offset)

    def _attributes(self) -> dict[str, Any]:
        """Parse a list of attributes. Most of a header is these, so it avoids calls."""
        found: dict[str, Any] = {}
        entries, count, pair = self._list(_ATTRIBUTES), self._count, self._pair
        data, at, wide = self._data, self._at, count.size
        for _ in entries:
            if (start := at + wide) > len(data):
                data = self._reach(start)
            (size,) = count.unpack_from(data, at)
            if (at := start + size + -size % 4 + wide + 4) > len(data):
                data = self._reach(at)
            kind, length = pair.unpack_from(data, at - wide - 4)
            stored = _DTYPES[kind]
            end = at + length * stored.itemsize
            if name := _WANTED.get(data[start : start + size].rstrip(b"\0")):
                value = self._reach(end)[at:end]
                is_text = stored.kind == "S"
                found[name] = (
                    value.rstrip(b"\0") if is_text else np.frombuffer(value, stored)
                )
            at = end + -end % 4
        self._at = at
        return found

    def _list(self, tag: int) -> range:
        found, count = self._take(self._pair)
        if found != tag and count:
            raise ValueError("its header is damaged")
        return range(count)

    def _name(self) -> str:
        (size,) = self._take(self._count)
        start, self._at = self._at, self._at + size + -size % 4
        name = self._reach(self._at)[start : start + size]
        return name.rstrip(b"\0").decode(errors="replace")

    def _take(self, fields: Struct) -> tuple[int, ...]:
        start, self._at = self._at, self._at + fields.size
        if self._at > len(self._data):
            self._reach(self._at)
        return fields.unpack_from(self._data, start)

    def _reach(self, end: int) -> bytes:
        """Return the file's first bytes, reading on until there are ``end`` of them."""
        while end > len(self._data):
            wanted = max(end - len(self._data), len(self._data), _BLOCK_BYTES)
            if end > self.size or not (more := self._file.read(wanted)):
                raise EOFError("it ends within its header")
            self._data += more
        return self._data
