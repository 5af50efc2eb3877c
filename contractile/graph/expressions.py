"""Elementwise arithmetic on views of sources, evaluated in the task that reads it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from contractile.contraction import Region, Shape
from contractile.graph.arrays import Viewable, require_dtype
from contractile.kernels import Workspace, copy
from contractile.kernels.special import aligned
from contractile.partition import Layout
from contractile.storage import Source, extent
from contractile.storage.regions import batches, within

_PIECE = 2**17
"""The most elements evaluated at once, so that temporaries stay in cache."""


class Pick(NamedTuple):
    """An axis of a leaf is at ``start + step * i``, where i is along ``axis``."""

    axis: int | None
    start: int
    step: int


class Slot(int):
    """Stands for a value: the leaves are numbered first, then the operations."""


class Operation(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


@dataclass(frozen=True)
class Expression:
    shape: Shape
    dtype: np.dtype
    views: tuple[tuple[Pick, ...], ...]
    """How each leaf is indexed."""
    operations: tuple[Operation, ...]
    """The last one gives the result; if there is none, the only leaf does."""

    def regions(self, region: Region) -> list[Region]:
        """What each leaf contributes to a region that is not empty."""
        return [tuple(_span(pick, region) for pick in view) for view in self.views]

    def __str__(self) -> str:
        operations = [
            (
                function.__name__,
                [f"${x:d}" if isinstance(x, Slot) else x for x in args],
                kw,
            )
            for function, args, kw in self.operations
        ]
        return f"{[list(map(tuple, view)) for view in self.views]} {operations}"


class Pieces(NamedTuple):
    """How an expression's regions are cut up to read each chunk of storage once."""

    order: tuple[int, ...]
    cells: Shape
    offsets: Shape
    limit: int
    at_once: int = 0
    """The elements of a piece that are evaluated together."""

    def of(self, region: Region) -> Iterator[Region]:
        order, offsets = self.order, self.offsets
        moved = tuple(
            (region[n][0] + offsets[n], region[n][1] + offsets[n]) for n in order
        )
        for piece in batches(moved, tuple(self.cells[n] for n in order), self.limit):
            spans = dict(zip(order, piece, strict=True))
            yield tuple(
                (spans[n][0] - x, spans[n][1] - x) for n, x in enumerate(offsets)
            )


def arrange(expression: Expression, leaves: Sequence[Layout]) -> tuple[Pieces, Layout]:
    """The pieces that suit the largest leaf, and the expression as a stored array."""
    shape = expression.shape

    def spanned(view: tuple[Pick, ...]) -> int:
        return prod(shape[pick.axis] for pick in view if pick.axis is not None)

    view, main = max(
        zip(expression.views, leaves, strict=True),
        key=lambda pair: (spanned(pair[0]), pair[1].home == "stored"),
    )
    cells, offsets = [1] * len(shape), [0] * len(shape)
    for pick, chunk in zip(
        view, main.chunks if main.home == "stored" else (), strict=False
    ):
        if pick.axis is not None:
            cells[pick.axis] = max(1, min(shape[pick.axis], chunk // abs(pick.step)))
            offsets[pick.axis] = pick.start % cells[pick.axis] if pick.step == 1 else 0
    stride = max(prod(abs(x.step) or 1 for x in each) for each in expression.views)
    count = len(expression.operations)
    at_once = _PIECE * 4 // max(4, count + len(leaves))
    limit = max(1, 4 * at_once // stride // prod(cells))
    met = [view[axis].axis for axis in main.order]
    order = (
        *(n for n in range(len(shape)) if n not in met),
        *(n for n in met if n is not None),
    )

    width = max(8, expression.dtype.itemsize, *(leaf.dtype.itemsize for leaf in leaves))
    overhead = (count + 1) * min(at_once, prod(shape)) * width
    overhead += max(leaf.overhead for leaf in leaves)
    byte_seconds = count / 8e9
    for each, leaf in zip(expression.views, leaves, strict=True):
        step = prod(abs(pick.step) or 1 for pick in each) * leaf.dtype.itemsize
        if leaf.home != "memory":
            overhead += min(limit * prod(cells), spanned(each)) * step
        rate = leaf.read_rate if leaf.home == "stored" else Viewable.read_rate
        share = spanned(each) / max(1, prod(shape))
        byte_seconds += share * step / expression.dtype.itemsize / rate
    layout = Layout(
        "stored",
        expression.dtype,
        order,
        chunks=tuple(cells),
        overhead=overhead,
        read_rate=1 / (byte_seconds + 1e-10),
        request_seconds=main.request_seconds if main.home == "stored" else 1e-8,
        copies=sum(leaf.copies for leaf in leaves),
    )
    return Pieces(order, tuple(cells), tuple(offsets), limit, at_once), layout


class ExpressionSource(Source):
    def __init__(self, expression: Expression, pieces: Pieces, *leaves: Source) -> None:
        self._expression, self._pieces, self._leaves = expression, pieces, leaves
        self.shape, self.dtype = expression.shape, expression.dtype
        self.chunks, self.order = pieces.cells, pieces.order

    def read(self, region: Region, out: np.ndarray) -> None:
        expression, workspace = self._expression, Workspace()
        ones = (1,) * len(region)
        fine = Pieces(self.order, ones, (0,) * len(region), self._pieces.at_once)
        for piece in self._pieces.of(region):
            leaves = [
                self._leaf(n, span, workspace)
                for n, span in enumerate(expression.regions(piece))
            ]
            for part in fine.of(piece):
                index = within(part, piece)
                values = [leaf[_broadcast(index, leaf.shape)] for leaf in leaves]
                for function, arguments, keywords in expression.operations:
                    given = (values[x] if isinstance(x, Slot) else x for x in arguments)
                    values.append(function(*given, **keywords))
                require_dtype(np.result_type(values[-1]), self.dtype)
                copy(
                    out[within(part, region)], np.broadcast_to(values[-1], extent(part))
                )

    def _leaf(self, number: int, region: Region, workspace: Workspace) -> np.ndarray:
        """A leaf's values, with the expression's axes."""
        source, view = self._leaves[number], self._expression.views[number]
        values = source.view(region) if isinstance(source, Viewable) else None
        if values is None:
            values = workspace.take(number, extent(region), source.dtype, source.order)
            source.read(region, values)
        index = (0 if x.axis is None else slice(None, None, x.step) for x in view)
        axes = tuple(str(pick.axis) for pick in view if pick.axis is not None)
        return aligned(
            values[(*index, ...)], axes, tuple(map(str, range(len(self.shape))))
        )


def _span(pick: Pick, region: Region) -> tuple[int, int]:
    if pick.axis is None:
        return pick.start, pick.start + 1
    start, stop = region[pick.axis]
    ends = (pick.start + pick.step * start, pick.start + pick.step * (stop - 1))
    return min(ends), max(ends) + 1


def _broadcast(index: tuple[Any, ...], shape: Shape) -> tuple[Any, ...]:
    return (
        *(x if n > 1 else slice(None) for x, n in zip(index, shape, strict=False)),
        ...,
    )
