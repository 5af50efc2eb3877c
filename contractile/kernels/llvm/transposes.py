"""Copies between arrays whose contiguous axes differ, a square of registers at a time.

No processor foresees such strides, so each piece is fetched while the one before it is
copied. A last piece or square overlaps its neighbour, and so is never short.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from contractile.kernels.command_buffers import Native, Queue
from contractile.kernels.llvm.frames import Frame, stacked
from contractile.kernels.llvm.loading import compiled, processor
from contractile.kernels.llvm.vectors import Integer, Vector
from contractile.kernels.numpy.pieces import Laid, layouts, plan_walk
from contractile.kernels.processor import Processor

_FEWEST_LANES, _MOST_LANES = 4, 16
_SIDE_BYTES = 256
_MIRRORED_SIDE = 16


class _Square(NamedTuple):
    item: int
    lanes: int
    depth: int
    """The loops around the two that are exchanged."""


def copy(out: np.ndarray, values: np.ndarray, queue: Queue) -> bool:
    """Queue a copy of one dtype and rank, or return False if it is no transpose."""
    if (call := _plan(layouts(values, out), out.itemsize)) is not None:
        origins = [values.ctypes.data, out.ctypes.data]
        queue.call(call[0], [0, *origins, *call[1]], origins)
    return call is not None


@lru_cache(maxsize=1024)
def _plan(laid: tuple[Laid, ...], item: int) -> tuple[Native, list[int]] | None:
    walk = plan_walk(laid, ())
    if not all(item in steps for steps in walk.strides):
        return None
    read, written = axes = [steps.index(item) for steps in walk.strides]
    lengths = [walk.shape[n] for n in axes]
    most = max(_FEWEST_LANES, processor().register_bytes // item)
    lanes = 1 << min(*lengths, most, _MOST_LANES).bit_length() - 1
    if read == written or lanes < _FEWEST_LANES:
        return None
    counts = [max(1, round(n / max(lanes, _SIDE_BYTES // item))) for n in lengths]
    sides = [
        min(n, -(-n // (count * lanes)) * lanes)
        for n, count in zip(lengths, counts, strict=True)
    ]
    last = [n - 1 for n in walk.shape]
    for axis, side in zip(axes, sides, strict=True):
        last[axis] = walk.shape[axis] - side
    around = [n for n in range(len(walk.shape)) if n not in axes]
    given = [
        *(sum(map(int.__mul__, last, steps)) for steps in walk.strides),
        *(walk.strides[0][written], walk.strides[1][read]),
        *lengths,
        *sides,
        *stacked(*([x[n] for n in around] for x in (walk.shape, *walk.strides))),
    ]
    return compiled(assembly, _Square(item, lanes, len(around))), given


def assembly(square: _Square, processor: Processor) -> str:
    """Write a function that copies an array with two of its axes exchanged.

    Its arguments after the source and the target are, for each in turn: the offset of
    its last piece, the stride between its runs, their length, and their length in a
    piece.
    """
    code, (item, lanes, depth) = Frame(), square
    code.argument()
    origins = code.arguments(2, "ptr")
    lasts, strides, lengths, sides = (code.arguments(2) for _ in range(4))
    word = np.dtype(f"u{min(item, 8)}")
    like = Vector("", word, lanes * item // word.itemsize)

    @contextmanager
    def over(
        at: list[str], spans: list[str], steps: Sequence[Integer]
    ) -> Iterator[list[str]]:
        """Emit loops that move addresses of sources and targets, which alternate."""
        with code.loop(spans[0], steps[0]) as i, code.loop(spans[1], steps[1]) as j:
            starts = [
                code.least(n, code.integer("sub", span, step))
                for n, span, step in zip((i, j), spans, steps, strict=True)
            ]
            yield [
                code.along(
                    code.along(x, item, starts[n % 2]),
                    strides[n % 2],
                    starts[1 - n % 2],
                )
                for n, x in enumerate(at)
            ]

    fetched = [code.local("ptr") for _ in origins]
    for cell, origin, last in zip(fetched, origins, lasts, strict=True):
        code.store("ptr", code.at(origin, last), cell)
    with code.stack(origins, depth) as corners, over(corners, lengths, sides) as coming:
        piece = [code.load("ptr", cell) for cell in fetched]
        with over([*piece, *coming], sides, [lanes, lanes]) as at:
            source, target, *later = (
                [code.along(x, strides[n % 2], row) for row in range(lanes)]
                for n, x in enumerate(at)
            )
            for row in (x for rows in later for x in rows):
                code.prefetch(row)
                code.prefetch(code.at(row, lanes * item - 1))
            rows = [like._replace(name=code.load(like.type, x)) for x in source]
            for x, place in zip(transposed(code, rows), target, strict=True):
                code.store(x.type, x.name, place)
        for cell, address in zip(fetched, coming, strict=True):
            code.store("ptr", address, cell)
    return code.text(processor)


def transposed(code: Frame, rows: list[Vector]) -> list[Vector]:
    """Transpose a square whose side is a power of two. Elements may span lanes.

    Each round exchanges the corners of blocks half as large as the last's.
    """
    count = len(rows)
    parts = rows[0].lanes // count
    for side in (count >> n for n in range(1, count.bit_length())):
        upper = [n + (count - side) * bool(n & side) for n in range(count)]
        rows = [
            code.shuffle(
                rows[n & ~side],
                [(x + (n & side)) * parts + p for x in upper for p in range(parts)],
                rows[n | side],
            )
            for n in range(count)
        ]
    return rows


def mirror(
    code: Frame, matrix: str, side: str, strides: Sequence[Integer], item: int
) -> None:
    """Copy the upper triangle to the lower, a strip of rows at a time."""
    kind = f"<{item // 4} x i32>"

    def place(row: str, column: str) -> str:
        return code.along(code.along(matrix, strides[0], row), strides[1], column)

    with code.loop(side, _MIRRORED_SIDE) as top:
        bottom = code.least(code.integer("add", top, _MIRRORED_SIDE), side)
        height = code.integer("sub", bottom, top)
        with code.loop(bottom) as column, code.loop(height) as iteration:
            row = code.integer("add", top, iteration)
            with code.when(code.integer("icmp slt", column, row)):
                value = code.load(kind, place(column, row))
                code.store(kind, value, place(row, column))
