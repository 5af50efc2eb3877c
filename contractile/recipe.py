"""The planner's instructions to the kernels.

Arrays here are *bare*: they have no axis of length 1, and no label twice.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from contractile.contraction import Label, Shape, Term
from contractile.ir import Reducer
from contractile.ir.formula import Formula, Places
from contractile.ir.slice_functions import Parts, SliceFunction

if TYPE_CHECKING:
    from contractile.kernels import Backend, Kernel

Box = dict[Label, tuple[int, int]]
"""A part of a stage's iteration space: ``(start, stop)`` for each label."""
Axes = tuple[int, ...]
"""Positions among the labels of one step."""

PIECE_POINTS = 2**18
"""The most elements that a virtual source computes at once."""
LONGEST_RUNNING_SUM = 2048
WIDER = {np.dtype("f4"): np.dtype("f8"), np.dtype("c8"): np.dtype("c16")}
_FEW_SUMS = 512
_WORTH_SKIPPING_BYTES = 2**16
_PAGE, _CACHE_LINE = 4096, 64


class Matrices(NamedTuple):
    """Groups a pairwise step's labels so that it is a stack of matrix products."""

    loops: Axes
    rows: Axes
    columns: Axes
    inner: Axes


class Cut(NamedTuple):
    """Says how the loop over slices divides one label."""

    label: Label
    length: int
    edges: tuple[int, ...] = ()
    """Positions that no slice crosses, so that each slice is a view of one block."""


class Value(NamedTuple):
    """An array that exists one slice at a time."""

    labels: Term
    dtype: np.dtype
    order: Axes
    """Its axes from slowest to fastest."""
    depends: Term
    """The labels that it depends on: it changes when one moves to its next slice."""
    buffer: int | None
    """The number of its buffer, which other values may share. None for a view."""
    twin: int | None = None
    """An earlier step whose value can be reused when both cover the same slice."""


class Read(NamedTuple):
    """A step that takes a slice of an input. Without a buffer it is a view."""

    value: Value
    source: int
    term: tuple[Label | None, ...]
    """The label of each of the input's axes; None if its length is 1."""
    panel: int | None = None
    """The panel that it is a part of, if any."""
    streamed: bool = False
    """Whether native code reads it from the input's file into its buffer."""
    entries: int = 0
    """If the input is sparse, how many of its entries there is room for."""
    distinct: bool = True
    """Whether entries at one position must be added up before they are used."""


class Panel(NamedTuple):
    """Describes the part of a stored input that a task reads at once."""

    source: int
    term: tuple[Label | None, ...]
    """The label of each axis, or None for an axis that the panel covers whole."""
    order: Axes
    shared: int
    """Panels with the same number and term are made from one read."""


class Slide(NamedTuple):
    """Two labels of a reduction, along which its inputs are overlapping windows."""

    along: int
    """The label that counts the windows."""
    within: int
    """The reduced label, which runs through one window."""
    step: int
    """How many positions of the second lie between one window and the next."""

    def moved(self, places: Axes) -> Slide:
        return Slide(places[self.along], places[self.within], self.step)


class Instruction(NamedTuple):
    """One kernel call on a slice, or a loop of them."""

    value: Value
    kernel: Kernel
    slots: tuple[int, ...]
    """The steps whose values it reads."""
    reduced: Term
    terms: tuple[Axes, ...]
    """The axes of each operand, among the value's labels and then the reduced ones."""
    accumulator: int | None = None
    """The number of the accumulator whose state it updates, if any."""
    loops: tuple[Cut, ...] = ()
    """Reduced labels that this step alone loops over."""
    body: tuple[int, ...] = ()
    """The steps that run before it in each iteration of that loop."""
    matrices: Matrices | None = None
    kept_copies: tuple[bool, ...] = ()
    """For each operand, whether a rearranged copy of it outlasts the call."""
    formula: Formula | None = None
    reducer: Reducer | None = None
    component: int | None = None
    """For a cross product, the axis of the three components."""
    conjugate: bool = False
    """Whether a sparse operand is conjugated."""
    parts: Parts = ()
    """The arrays of its own state, if that is not simply its value."""
    function: SliceFunction | None = None
    node_axes: tuple[Places, ...] = ()
    """The label position of each axis of a slice function's operands and result.

    There is an entry for each operand's node, and then one for the result's. An axis of
    length 1 has None.
    """
    slides: tuple[Slide, ...] = ()


def slice_shapes(node_axes: Sequence[Places], sides: Sequence[int]) -> list[Shape]:
    """Return the shapes that a function sees, if the labels have these lengths."""
    return [tuple(1 if x is None else sides[x] for x in axes) for axes in node_axes]


@dataclass(frozen=True)
class Recipe:
    """A loop over slices, and the steps to run on each."""

    steps: tuple[Read | Instruction, ...]
    body: tuple[int, ...]
    """The steps that lie in no inner loop."""
    cuts: tuple[Cut, ...]
    """One for each label of the stage's iteration space, outermost loop first."""
    size: dict[Label, int]
    backend: Backend
    """The back end that a task must load to run it."""
    panels: tuple[Panel, ...] = ()
    symmetric: bool = False

    @property
    def writes_rows(self) -> bool:
        """Tell whether the result's fastest axis is alone the rows or the columns.

        This is false unless the last step is a product with both rows and columns.
        """
        step = self.steps[-1]
        groups = step.matrices if isinstance(step, Instruction) else None
        if groups is None or not (groups.rows and groups.columns):
            return False
        return step.value.order[-1:] in (groups.rows, groups.columns)


def padded_row(length: int, dtype: np.dtype) -> int:
    """Return the elements to set aside for each row of a matrix that BLAS writes.

    Rows that are a whole number of pages apart compete for the same cache sets, which
    slows a product by 2 to 5%.
    """
    crowded = length > 0 and length * dtype.itemsize % _PAGE == 0
    return length + crowded * _CACHE_LINE // dtype.itemsize


def with_padding(nbytes: int) -> int:
    """Return the most bytes that a matrix takes once its rows are padded."""
    return nbytes + nbytes * _CACHE_LINE // _PAGE


def skips_between(shape: Shape, order: Axes, axis: int, dtype: np.dtype) -> bool:
    """Tell whether a gather should read each position alone and skip the gaps."""
    faster = order[order.index(axis) + 1 :]
    return prod(shape[n] for n in faster) * dtype.itemsize >= _WORTH_SKIPPING_BYTES


def drifts(terms: int, dtype: np.dtype) -> bool:
    """Tell whether a running sum of so many terms would lose too many digits."""
    return terms > LONGEST_RUNNING_SUM and dtype in WIDER


def needs_blocks(rows: int, columns: int, terms: int, dtype: np.dtype) -> bool:
    """Tell whether a product must be summed in blocks to be accurate.

    BLAS keeps plain running sums when a product has few results.
    """
    return drifts(terms, dtype) and rows * columns <= _FEW_SUMS


def even_length(span: int, most: int) -> int:
    """Return the slice length that cuts ``span`` evenly into the fewest slices.

    The length is at most ``most``, and only the last slice is shorter. Long slices are
    rounded up to whole SIMD vectors where possible.
    """
    even = -(-span // -(-span // most))
    grain = 64 if even >= 256 else 16
    rounded = -(-even // grain) * grain
    return rounded if 2 * grain <= rounded <= min(most, span) else even
