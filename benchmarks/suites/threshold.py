"""NumPy's time for the smallest size of each job at which contractile compiles."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np

import contractile as ct
from benchmarks import cases, peers
from benchmarks.cases import Case, Shape
from benchmarks.measure import Agreement, Side, race
from benchmarks.options import Options
from benchmarks.report import Row

MOST_BYTES = 4e9
# With more multiply-adds, einsum's own loop takes well over 50 ms.
MOST_PLAIN_POINTS = 5e8
# Each takes so many float32 or float64 matrices of one shape.
FORMULAS: dict[str, tuple[int, str, Callable[..., Any]]] = {
    "sum": (1, "f8", lambda a: a.sum(0)),
    "max": (1, "f4", lambda a: a.max(1)),
    "argmax": (1, "f4", lambda a: a.argmax(1)),
    "variance": (1, "f8", lambda a: a.var(0)),
    "nanmean": (1, "f4", lambda a: np.nanmean(a, 0)),
    "count": (1, "f4", lambda a: (a > 0).sum(1)),
    "scale": (1, "f4", lambda a: 2 * a),
    "exp": (1, "f8", np.exp),
    "multiply_add": (3, "f8", lambda a, b, c: a * b + c),
    "distance": (2, "f8", lambda a, b: ((a - b) ** 2).sum(1)),
    "centred": (1, "f8", lambda a: a - a.mean(0)),
    "rectifier": (1, "f4", lambda a: np.maximum(a @ a[:256].T, 0).sum(1)),
}


def rows(options: Options) -> Iterator[Row]:
    contractions = cases.field() | cases.workloads() | cases.tccg()
    for case in cases.select(contractions, options):
        yield from _contraction(case, options)
    for name in filter(options.wants, FORMULAS):
        yield from _formula(name, options)


def _contraction(case: Case, options: Options) -> Iterator[Row]:
    longest = max(case.sizes.values())

    def sized(length: int) -> Case:
        """Its longest axes are that long, and none is longer."""
        shapes = [
            tuple(length if n == longest else min(n, length) for n in shape)
            for shape in case.shapes
        ]
        return replace(case, shapes=shapes)

    def lazy(length: int) -> ct.Array:
        blanks = _blanks(sized(length).shapes, case.dtype)
        return case.lazy(blanks[:1] * 2 if case.same_operand else blanks)

    if length := _first_compiled(lazy, lambda n: sized(n).nbytes):
        found = sized(length)
        arrays, alone = found.arrays(), replace(options, peers=())
        sides = list(peers.in_memory(found, arrays, alone, c_order=True))
        if case.op == "einsum" and prod(found.sizes.values()) < MOST_PLAIN_POINTS:
            plain = partial(np.einsum, case.equation, *arrays)
            sides.append(Side("numpy", lambda: np.ascontiguousarray(plain())))
        yield _row(case.name, length, sides, options)


def _formula(name: str, options: Options) -> Iterator[Row]:
    count, dtype, function = FORMULAS[name]

    def lazy(length: int) -> ct.Array:
        return function(*map(ct.asarray, _blanks([(length, 1000)] * count, dtype)))

    if length := _first_compiled(lazy, lambda n: 16_000 * n * count):
        arrays = [cases.random((length, 1000), dtype) for _ in range(count)]
        yield _row(name, length, [Side("numpy", partial(function, *arrays))], options)


def _blanks(shapes: list[Shape], dtype: str) -> list[np.ndarray]:
    return [np.empty(shape, dtype) for shape in shapes]


def _first_compiled(
    lazy: Callable[[int], ct.Array], nbytes: Callable[[int], int]
) -> int | None:
    """Within 2% of the least such length, unless that is too large to run."""
    length = 8
    while nbytes(length) < MOST_BYTES:
        if _compiles(lazy(length)):
            while _compiles(lazy(int(length * 0.98))):
                length = int(length * 0.98)
            return length
        length = length * 5 // 4
    return None


def _compiles(array: ct.Array) -> bool:
    return "(compiled)" in repr(ct.explain(array))


def _row(name: str, length: int, sides: list[Side], options: Options) -> Row:
    timings = race(sides, Agreement(), options.rounds)
    return {"name": name, "longest axis": length, "numpy s": timings["numpy"].seconds}


def summary(rows: list[Row]) -> Row:
    times = [row["numpy s"] for row in rows]
    return {"least s": min(times), "median s": float(np.median(times))}
