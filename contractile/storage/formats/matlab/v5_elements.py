"""Parse the data elements of MATLAB files of versions 5 to 7, by MathWorks' format.

This parser exists for correct results, not for speed. SciPy rounds a complex double to
single precision if its real part is stored in four bytes, does not tell a struct
field's class, and cannot describe objects such as tables.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from contractile.contraction import Region, Shape
from contractile.storage.base import slices

TAG_BYTES = 8
_COMPRESSED = 15
_TYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8"}
_TYPES |= {12: "i8", 13: "u8"}
_CLASSES = (
    *(None, "cell", "struct", "object", "char", "sparse", "double", "single"),
    *("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("function", "object"),
)
_OPAQUE, _LOGICAL, _COMPLEX = 17, 1 << 9, 1 << 11
_FLAGS_BYTES = 16
HEAD_BYTES = 2**12
"""A variable's header lies within this many bytes, whether compressed or not."""
_NOTHING = memoryview(b"")


@dataclass(frozen=True)
class Matrix:
    """A variable or a field. The header alone describes it, but gives no values."""

    name: str
    kind: str | None
    """MATLAB's class."""
    shape: Shape
    is_complex: bool = False
    entries: int | None = None
    """How many it has room for, if it is sparse."""
    body: memoryview = _NOTHING
    """The elements after the header."""
    order: str = "<"

    def fields(self) -> dict[str, Matrix]:
        """Parse the fields of a single struct."""
        elements = _elements(self.body, self.order)
        (width,), names = self._numbers(next(elements)), bytes(next(elements)[1])
        fields: dict[str, Matrix] = {}
        for at in range(0, len(names), int(width) or 1):
            name = given = _text(names[at : at + int(width)])
            repeats = 0
            while name in fields:  # These are the names that SciPy gives to duplicates.
                repeats += 1
                name = f"_{repeats}_{given}"
            fields[name] = _matrix(next(elements)[1], self.order)
        return fields

    def has_four_byte_real_part(self) -> bool:
        """Tell whether it is dense and complex, with real parts of four bytes each."""
        if not self.is_complex or self.entries is not None or not self.body:
            return False
        return _TYPES.get(_element(self.body, 0, self.order)[0]) in ("i4", "u4", "f4")

    def read(self, region: Region, out: np.ndarray) -> None:
        """Fill ``out``. Real and imaginary parts may each have any narrower type."""
        if not out.size:
            return
        elements = _elements(self.body, self.order)
        parts = (out.real, out.imag) if self.is_complex else (out,)
        if self.entries is None:
            for part in parts:
                values = self._numbers(next(elements)).reshape(self.shape, order="F")
                part[...] = values[slices(region)]
            return
        (top, bottom), (left, right) = region
        rows, starts = self._numbers(next(elements)), self._numbers(next(elements))
        count, entries = starts[self.shape[1]], slice(starts[left], starts[right])
        rows = rows[entries]
        columns = np.arange(right - left, dtype="i4")
        columns = columns.repeat(np.diff(starts[left : right + 1]))
        wanted = (top <= rows) & (rows < bottom)
        places = rows[wanted] - top, columns[wanted]
        out[...] = 0
        for part in parts:
            kind, data = next(elements)
            # MATLAB tags the bytes of a logical matrix as doubles.
            if self.kind == "logical" and len(data) in (count, self.entries):
                kind = 2
            part[places] = self._numbers((kind, data))[entries][wanted]

    def _numbers(self, element: tuple[int, memoryview]) -> np.ndarray:
        return np.frombuffer(element[1], self.order + _TYPES[element[0]])


def variable(stored: bytes, order: str, header_only: bool = False) -> Matrix:
    """Parse a variable from its tag on. For the header, ``HEAD_BYTES`` are enough."""
    data = memoryview(stored)[TAG_BYTES:]
    if struct.unpack_from(f"{order}I", stored)[0] == _COMPRESSED:
        expanded = zlib.decompressobj().decompress(data[:HEAD_BYTES], HEAD_BYTES)
        if not header_only:  # Told the size, zlib needs no growing buffer.
            size = TAG_BYTES + struct.unpack_from(f"{order}4xI", expanded)[0]
            expanded = zlib.decompress(data, bufsize=size + 1)
        data = memoryview(expanded)[TAG_BYTES:]
    return _matrix(data, order)


def _matrix(data: memoryview, order: str) -> Matrix:
    if not data:  # An empty field may lack even the header.
        return Matrix("", "double", (0, 0))
    flags, entries = struct.unpack_from(f"{order}8xII", data)
    at = _FLAGS_BYTES
    if (
        flags & 255 == _OPAQUE
    ):  # It has a name, a type system and a class, but no shape.
        texts = _elements(data[at:], order)
        name, _, kind = (_text(next(texts)[1]) for _ in range(3))
        return Matrix(name, f"object of class {kind}", ())
    _, lengths, at = _element(data, at, order)
    _, given_name, at = _element(data, at, order)
    shape = struct.unpack(f"{order}{len(lengths) // 4}i", lengths)
    if min(shape, default=0) < 0:
        raise ValueError(f"a variable has the shape {shape}")
    known = _CLASSES[flags & 255]
    is_sparse = known == "sparse"
    return Matrix(
        _text(given_name),
        "logical" if flags & _LOGICAL else "double" if is_sparse else known,
        shape,
        bool(flags & _COMPLEX),
        entries if is_sparse else None,
        data[at:],
        order,
    )


def _elements(data: memoryview, order: str) -> Iterator[tuple[int, memoryview]]:
    """Yield the type and the bytes of each element. Asking for too many raises."""
    at = 0
    while True:
        kind, content, at = _element(data, at, order)
        yield kind, content


def _element(data: memoryview, at: int, order: str) -> tuple[int, memoryview, int]:
    """Return the type and bytes of the element at ``at``, and where the next starts."""
    kind, length = struct.unpack_from(f"{order}II", data, at)
    if kind >> 16:  # Up to four bytes share eight with their tag.
        return kind & 0xFFFF, data[at + 4 : at + 4 + (kind >> 16)], at + TAG_BYTES
    start = at + TAG_BYTES
    return kind, data[start : start + length], start + length + -length % 8


def _text(data: bytes | memoryview) -> str:
    return bytes(data).partition(b"\0")[0].decode("latin1")
