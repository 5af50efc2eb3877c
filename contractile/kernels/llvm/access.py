"""Loads and stores of one vector's worth of an array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from contractile.kernels.llvm.bodies import part_dtype
from contractile.kernels.llvm.vectors import (
    LINE,
    Code,
    Integer,
    Vector,
    element_type,
    filled,
)

_BYTE = np.dtype(np.uint8)
# A processor's own prefetching stops at the end of each page.
_AHEAD = 2048


class Tail(NamedTuple):
    """The end of a run, which fills only some lanes."""

    mask: Vector
    last: str
    """The index of the last lane that is filled."""


class Access:
    """Emits the loads and stores of one vector of an array.

    ``steps`` are the lanes' offsets in bytes, or a register with their stride. A
    complex value is a vector of real parts and one of imaginary parts.
    """

    def __init__(
        self, code: Code, dtype: np.dtype, lanes: int, steps: Sequence[int] | str
    ) -> None:
        self._code, self._dtype, self._lanes, self._steps = code, dtype, lanes, steps
        self._stored = _BYTE if dtype.kind == "b" else part_dtype(dtype)
        self._parts = 1 + (dtype.kind == "c")
        size = dtype.itemsize
        self._packed = list(steps) == list(range(0, lanes * size, size))
        self.repeats = list(steps) == [0] * lanes

    def load(self, address: str, tail: Tail | None = None) -> list[Vector]:
        code, steps, size = self._code, self._steps, self._dtype.itemsize
        lanes: Sequence[int] = range(self._lanes)
        if isinstance(steps, str):
            whole = self._gather(address, self._offsets(tail))
        elif self._packed:
            whole = self._run(address, self._lanes, tail)
        else:
            distinct = sorted(set(steps))
            span = range(distinct[0], distinct[-1] + size, size)
            # The gaps lie inside the array, so loading them is safe.
            if len(span) <= 3 * len(distinct):
                whole = self._run(code.at(address, span[0]), len(span), None)
                distinct = list(span)
            else:
                whole = self._gather(address, distinct)
            lanes = [distinct.index(step) for step in steps]
        return [
            code.cast(
                code.shuffle(whole, [self._parts * n + part for n in lanes]),
                part_dtype(self._dtype),
            )
            for part in range(self._parts)
        ]

    def look_ahead(self, address: str) -> None:
        """Prefetch what later vectors will load, if they follow this one in memory."""
        if not (isinstance(self._steps, str) or self.repeats):
            span = self._dtype.itemsize * len(set(self._steps))
            for offset in range(_AHEAD, _AHEAD + span, LINE):
                self._code.prefetch(self._code.at(address, offset))

    def store(self, address: str, parts: Sequence[Vector], tail: Tail | None) -> None:
        code, count = self._code, self._lanes
        parts = [code.cast(x, part_dtype(self._dtype)) for x in parts]
        x = code.cast(parts[0], self._stored)
        if self._parts == 2:
            x = code.shuffle(
                x, [n // 2 + n % 2 * count for n in range(2 * count)], parts[1]
            )
        if self._packed and tail:
            name = f"masked.store.{x.suffix}.p0"
            code.intrinsic(name, "void", x, f"ptr {address}", "i32 1", self._mask(tail))
        elif self._packed:
            code.store(x.type, x.name, address)
        else:
            # Lanes past the tail are stored at its last element. Going backwards lets
            # that element's own lane overwrite them.
            for n, offset in reversed(list(enumerate(self._offsets(tail)))):
                lanes = range(n * self._parts, (n + 1) * self._parts)
                code.store_lanes(x, lanes, code.at(address, offset))

    def _offsets(self, tail: Tail | None) -> Sequence[Integer]:
        code, steps = self._code, self._steps
        if not isinstance(steps, str):
            return steps
        lanes = [code.least(n, tail.last) if tail else n for n in range(self._lanes)]
        return [code.integer("mul", n, steps) for n in lanes]

    def _mask(self, tail: Tail) -> Vector:
        lanes = range(self._lanes * self._parts)
        return self._code.shuffle(tail.mask, [n // self._parts for n in lanes])

    def _run(self, address: str, count: int, tail: Tail | None) -> Vector:
        x = Vector("", self._stored, count * self._parts)
        if not tail:
            return x._replace(name=self._code.load(x.type, address))
        given = f"ptr {address}", "i32 1", self._mask(tail), filled(0, x)
        name = self._code.intrinsic(f"masked.load.{x.suffix}.p0", x.type, *given)
        return x._replace(name=name)

    def _gather(self, address: str, offsets: Sequence[Integer]) -> Vector:
        """Load the lanes one by one, which is mostly faster than a gather."""
        kind, size = element_type(self._stored), self._stored.itemsize
        places = [
            self._code.at(self._code.at(address, offset), part * size)
            for offset in offsets
            for part in range(self._parts)
        ]
        scalars = [self._code.load(kind, x) for x in places]
        return self._code.packed(scalars, self._stored)
