"""Emits a loop nest as one function in LLVM's assembly.

The function takes an array of 64-bit integers: whether the state is fresh, each array's
address and the first flat index, the address of the task's interrupt, every loop's
length, every loop's strides, the constants, and the sides of a piece. Parallel loops
run outside reduced ones, so running totals stay in registers. If the lanes run along a
long parallel loop, a strip of totals stays in the L1 cache instead.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from contractile.kernels.llvm.access import Access, Tail
from contractile.kernels.llvm.bodies import BOOL, ELEMENTARY, Body
from contractile.kernels.llvm.elementary import Elementary
from contractile.kernels.llvm.frames import Frame
from contractile.kernels.llvm.nests import Nest
from contractile.kernels.llvm.reducer_loops import (
    PlainTotal,
    across,
    combine,
    passes_of,
)
from contractile.kernels.llvm.vectors import (
    INDEX,
    Code,
    Integer,
    Vector,
    element_type,
    filled,
    literal,
)
from contractile.kernels.processor import Processor

_STRIP = 2048
_GATHERED_LANES = 8
At = list[str]
"""Each array's address, and then the flat index."""


class _Loop(NamedTuple):
    reduced: bool
    length: Integer
    strides: list[Integer]


class Spot(NamedTuple):
    """Locates one vector of an inner loop."""

    at: At
    cell: Integer = 0
    tail: Tail | None = None


def assembly(nest: Nest, processor: Processor) -> str:
    code = Frame()
    Emitter(code, nest, processor.register_bytes).emit()
    return code.text(processor)


def read_constants(code: Frame, body: Body, lanes: int) -> list[Vector]:
    """Load a body's constants, which are the function's next arguments."""
    constants = []
    for name, dtype, _ in body.instructions:
        if name == "constant":
            stored = np.dtype(np.uint8) if dtype == BOOL else dtype
            x = code.splat(code.argument(element_type(stored)), stored, lanes)
            constants.append(code.cast(x, dtype))
    return constants


def emit_body(
    code: Code,
    body: Body,
    inputs: Sequence[Sequence[Vector]],
    constants: Sequence[Vector],
    register_bytes: int,
) -> list[Vector]:
    """Emit a body's arithmetic on the parts of its inputs, and return its results."""
    values: list[Vector] = []
    for name, dtype, given in body.instructions:
        if name == "input":
            values.append(inputs[given[0]][given[1]])
        elif name == "constant":
            values.append(constants[given[0]])
        elif name in ELEMENTARY:
            x = values[given[0]]
            values.append(getattr(Elementary(code, x, register_bytes), name)(x))
        elif name == "cast":
            values.append(code.cast(values[given[0]], dtype))
        else:
            values.append(code.apply(name, *(values[n] for n in given)))
    return [values[n] for n in body.results]


def _lanes(nest: Nest, register_bytes: int) -> int:
    if nest.is_tile:
        return prod(loop.length or 1 for loop in nest.inner)
    if None in nest.inner[0].strides[:-1]:
        return _GATHERED_LANES
    # Use two registers, so that one addition hides the latency of the other.
    widest = max(each.dtype.itemsize for each in nest.body.instructions)
    if nest.reduction is not None:
        widest = max(widest, 4 * nest.reduction.passes)
    return min(2 * register_bytes // widest, register_bytes)


class Emitter:
    def __init__(self, code: Frame, nest: Nest, register_bytes: int) -> None:
        self.code, self.nest, self.register_bytes = code, nest, register_bytes
        self.lanes = _lanes(nest, register_bytes)
        self.passes = passes_of(code, nest)
        self.crosswise = nest.inner[0].reduced
        """Whether the lanes are reduced into one element of the state."""
        self.stripped = not (self.crosswise or nest.is_tile)
        self._read_arguments()
        self.access = [self._access(n) for n in range(len(nest.dtypes))]

    def _read_arguments(self) -> None:
        code, nest, read = self.code, self.nest, self.code.argument

        def known(value: int | None) -> Integer:
            given = read()
            return given if value is None else value

        self.fresh = read()
        self.origin = [*(read("ptr") for _ in nest.dtypes), read()]
        self.interrupt = read("ptr")
        loops = (*nest.outer, *nest.inner)
        # All long loops but the innermost poll the interrupt.
        self.polling = [n for n, x in enumerate(loops) if x.length is None][:-1]
        lengths = [known(loop.length) for loop in loops]
        found = [
            _Loop(loop.reduced, length, [known(x) for x in loop.strides])
            for loop, length in zip(loops, lengths, strict=True)
        ]
        self.outer, self.inner = found[: len(nest.outer)], found[len(nest.outer) :]
        self.constants = read_constants(code, nest.body, self.lanes)

    def _points(self) -> list[tuple[int, ...]]:
        """Return where each lane lies along the inner loops."""
        return list(product(*(range(x.length or self.lanes) for x in self.nest.inner)))

    def _access(self, n: int) -> Access:
        dtype, strides = self.nest.dtypes[n], [x.strides[n] for x in self.inner]
        if n >= self.nest.inputs and self.crosswise:
            return Access(self.code, dtype, 1, [0])
        if isinstance(strides[0], str):
            return Access(self.code, dtype, self.lanes, strides[0])
        steps = [int(np.dot(point, strides)) for point in self._points()]
        return Access(self.code, dtype, self.lanes, steps)

    def emit(self) -> None:
        with self._pieces() as origin, self.loops(origin, reduced=False) as at:
            code, run = self.code, self.inner[0]
            if not any(loop.reduced for loop in self.outer + self.inner):
                self._map(at, run.length)
            elif self.stripped:
                with code.loop(run.length, _STRIP) as start:
                    length = code.least(code.integer("sub", run.length, start), _STRIP)
                    self._reduce(self._advance(at, run, start), length)
            else:
                self._reduce(at, run.length)

    @contextmanager
    def _pieces(self) -> Iterator[At]:
        """Emit loops over pieces. Inside them, the loops have a piece's lengths."""
        code, at = self.code, self.origin
        with ExitStack() as stack:
            for loops in (self.outer, self.inner) if self.nest.pieced else ():
                for n, loop in enumerate(loops):
                    side = code.argument()
                    if isinstance(loop.length, int):
                        continue
                    start = stack.enter_context(code.loop(loop.length, side))
                    at = self._advance(at, loop, start)
                    left = code.integer("sub", loop.length, start)
                    loops[n] = loop._replace(length=code.least(left, side))
                    if loop.reduced:
                        first = code.integer("icmp eq", start, 0)
                        self.fresh = code.value(
                            f"select i1 {first}, i64 {self.fresh}, i64 0"
                        )
            yield at

    def _advance(self, at: At, loop: _Loop, index: Integer) -> At:
        code = self.code
        *steps, counted = (code.integer("mul", index, x) for x in loop.strides)
        return [*map(code.at, at, steps), code.integer("add", at[-1], counted)]

    @contextmanager
    def loops(self, at: At, *, reduced: bool) -> Iterator[At]:
        with ExitStack() as stack:
            for n, loop in enumerate(self.outer):
                if loop.reduced == reduced:
                    flag = self.interrupt if n in self.polling else None
                    index = stack.enter_context(
                        self.code.loop(loop.length, interrupt=flag)
                    )
                    at = self._advance(at, loop, index)
            yield at

    def _run(self, at: At, length: Integer) -> Iterator[Spot]:
        """Emit the inner loop, yielding once for whole vectors, once for the tail."""
        code, lanes, run = self.code, self.lanes, self.inner[0]
        if self.nest.is_tile:
            yield Spot(at)
            return
        whole = code.integer("and", length, -lanes)

        def spot(start: str, tail: Tail | None = None) -> Spot:
            cell = code.integer("udiv", start, lanes) if self.stripped else 0
            return Spot(self._advance(at, run, start), cell, tail)

        with code.loop(whole, lanes) as start:
            yield spot(start)
        with code.when(code.integer("icmp slt", whole, length)):
            last = code.integer("sub", code.integer("sub", length, whole), 1)
            small = np.dtype(np.int32)
            bound = code.shuffle(
                code.cast(code.packed([last], INDEX), small), [0] * lanes
            )
            mask = code.apply("less_equal", literal(range(lanes), small), bound)
            yield spot(whole, Tail(mask, last))

    def values(self, at: At, length: Integer) -> Iterator[tuple[Spot, list[Vector]]]:
        inputs = self.access[: self.nest.inputs]
        # Hoist the loads of broadcast inputs: LLVM cannot prove that stores leave them
        # alone, and would repeat them.
        steady = [x.load(at[n]) if x.repeats else None for n, x in enumerate(inputs)]
        for spot in self._run(at, length):
            for access, address in zip(inputs, spot.at, strict=False):
                access.look_ahead(address)
            loaded = [
                steady[n] or x.load(spot.at[n], spot.tail) for n, x in enumerate(inputs)
            ]
            given = loaded, self.constants, self.register_bytes
            yield spot, emit_body(self.code, self.nest.body, *given)

    def _index(self, at: At) -> Vector:
        code = self.code
        index = code.splat(at[-1], INDEX, self.lanes)
        for loop, places in zip(
            self.inner, zip(*self._points(), strict=True), strict=True
        ):
            weight = code.splat(loop.strides[-1], INDEX, self.lanes)
            index = code.apply(
                "add", index, code.apply("multiply", weight, literal(places, INDEX))
            )
        return index

    def _map(self, at: At, length: Integer) -> None:
        reduction = self.nest.reduction
        for spot, values in self.values(at, length):
            if reduction is not None and reduction.name == "sum":
                # A sum starts from 0, so even one of a single term is never -0.
                values = [self.code.apply("add", x, filled(0, x)) for x in values]
            self._write(spot, values)

    def _reduce(self, at: At, length: Integer) -> None:
        code, passes = self.code, self.passes
        assert passes is not None
        size = _STRIP // self.lanes if self.stripped else 1
        lanes = self.lanes
        if (
            self.crosswise
            and passes.totals[0][0].dtype.itemsize > 4
            and self._is_single()
        ):
            lanes = min(lanes, 8)  # Widening is slow, so a few lanes are added first.
        known: list[Cells] = []
        for totals in passes.totals:
            cells = [Cells(code, x.dtype, lanes, size) for x in totals]
            for spot in self._kept(at, length):
                for each, total in zip(cells, totals, strict=True):
                    each.put(spot, filled(total.identity, each.like))
            with self.loops(at, reduced=True) as inside:
                for spot, values in self.values(inside, length):
                    earlier = [each.get(spot) for each in known]
                    terms = passes.terms(values, earlier, self._index(spot.at))
                    for each, total, term in zip(cells, totals, terms, strict=True):
                        self._accumulate(spot, each, total, term)
            for spot in self._kept(at, length):
                found = [each.get(spot) for each in cells]
                if self.crosswise:
                    found = [across(code, *x) for x in zip(totals, found, strict=True)]
                if known or len(passes.totals) == 1:
                    first = range(found[0].lanes)
                    earlier = [code.shuffle(each.get(spot), first) for each in known]
                    self._write(spot, [*earlier, *found])
                    continue
                for each, x in zip(cells, passes.carry(found), strict=True):
                    each.put(
                        spot, code.shuffle(x, [0] * self.lanes) if self.crosswise else x
                    )
            known = cells

    def _is_single(self) -> bool:
        return self.nest.dtypes[-1].char in "fF"

    def _kept(self, at: At, length: Integer) -> Iterator[Spot]:
        return self._run(at, length) if self.stripped else iter([Spot(at)])

    def _accumulate(
        self, spot: Spot, cells: Cells, total: PlainTotal, term: Vector
    ) -> None:
        if spot.tail and self.crosswise:
            term = self.code.where(spot.tail.mask, term, filled(total.identity, term))
        term = across(self.code, total, term, cells.like.lanes)
        term = self.code.cast(term, total.dtype)
        cells.put(spot, combine(self.code, total.ufunc, cells.get(spot), term))

    def _write(self, spot: Spot, found: Sequence[Vector]) -> None:
        code, passes, first = self.code, self.passes, self.nest.inputs
        targets = list(zip(self.access[first:], spot.at[first:], strict=False))
        if passes is None:
            targets[0][0].store(targets[0][1], found, spot.tail)
            return
        if len(targets) == 1:
            with code.when(code.integer("icmp ne", self.fresh, 0)):
                targets[0][0].store(targets[0][1], found, spot.tail)
        with code.when(code.integer("icmp eq", self.fresh, 0)):
            old = [access.load(address, spot.tail) for access, address in targets]
            for (access, address), new in zip(
                targets, passes.update(old, found), strict=True
            ):
                access.store(address, new, spot.tail)


class Cells:
    """Vectors on the stack. LLVM keeps a single one in registers."""

    def __init__(self, code: Code, dtype: np.dtype, lanes: int, size: int) -> None:
        self._code, self.like = code, Vector("", dtype, lanes)
        self._first = code.local(self.like.type, size)

    def _at(self, spot: Spot) -> str:
        text = f"getelementptr {self.like.type}, ptr {self._first}, i64 {spot.cell}"
        return self._code.value(text)

    def get(self, spot: Spot) -> Vector:
        return self.like._replace(name=self._code.load(self.like.type, self._at(spot)))

    def put(self, spot: Spot, x: Vector) -> None:
        self._code.store(x.type, x.name, self._at(spot))
