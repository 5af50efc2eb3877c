"""The IR of a stage before it is tiled: its ops, and where its arrays lie.

It holds no node and no data, so equal stages share their search, and tasks carry it.
Slots number the inputs first, and then the ops.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import ceil, lcm, prod
from typing import Literal, NamedTuple

import numpy as np

from contractile.contraction import Label, Shape, Term
from contractile.ir import Reducer
from contractile.ir.entries import (
    LEAST_ENTRIES,
    PIECE_ENTRIES,
    REWORKED_ENTRIES,
    reworking_bytes,
)
from contractile.ir.formula import Formula, Places
from contractile.ir.slice_functions import Parts, SliceFunction
from contractile.kernels import Backend
from contractile.partition.request import Layout, Sink, Sparsity
from contractile.recipe import Axes, Slide, slice_shapes

# A sparse slice is kept if it has up to so many times the mean of entries.
_UNEVEN = 1.4


class Share(NamedTuple):
    """What some inputs have in common whose panels are views of one read."""

    first: int
    """The slot of the first of them, which stands for all."""
    along: Axes
    """The axes along which they move together. A panel has all of the others."""
    copies: float
    """The size of the panels that cannot be views, as a share of that read's."""


class Input(NamedTuple):
    shape: Shape
    layout: Layout
    share: Share | None = None

    @property
    def nbytes(self) -> int:
        return self.layout.values_held(self.shape) * self.layout.dtype.itemsize

    @property
    def block_bytes(self) -> int:
        """The bytes of the Dask blocks that reading all of it takes."""
        layout = self.layout
        if layout.home == "tasks":
            return self.nbytes
        # Many reads of a virtual source may fetch the same small block.
        return min(ceil(self.nbytes * layout.fetched), layout.blocks_beneath)

    @property
    def axes(self) -> Axes:
        """The axes that are longer than 1. Ops see no others."""
        return _long_axes(self.shape)

    @property
    def sparsity(self) -> Sparsity:
        assert self.layout.sparsity is not None
        return self.layout.sparsity

    def mean_entries(self, spans: Sequence[int]) -> float:
        """Return a sparse input's entries in a slice of these lengths on ``axes``."""
        return self.sparsity.entries * prod(spans) / prod(self.shape)

    def share_of_lines(self, spans: Sequence[int]) -> float:
        """Return the share of a sparse input that must be read for such a slice."""
        axis = self.layout.order[0]
        return (
            spans[self.axes.index(axis)] / self.shape[axis] if axis in self.axes else 1
        )

    def room_for_entries(self, spans: Sequence[int]) -> int:
        """Return how many entries such a slice may hold. A line counts as two."""
        lines = self.share_of_lines(spans) * self.shape[self.layout.order[0]]
        scanned = self.sparsity.scanned * self.share_of_lines(spans)
        room = max(_UNEVEN * self.mean_entries(spans), min(scanned, REWORKED_ENTRIES))
        return LEAST_ENTRIES + int(min(room, self.sparsity.scanned) + 2 * lines)

    def sparse_slice_bytes(self, spans: Sequence[int]) -> int:
        """Return the memory of such a slice: what is kept, and a piece being read."""
        room = self.room_for_entries(spans)
        reading = min(room, PIECE_ENTRIES) * self.sparsity.entry_bytes
        reading += reworking_bytes(room, self.layout.dtype)
        return room * (8 + self.layout.dtype.itemsize) + reading


@lru_cache(1024)
def _long_axes(shape: Shape) -> Axes:
    return tuple(n for n, length in enumerate(shape) if length > 1)


class Op(NamedTuple):
    """An operation on the values in ``slots``.

    Its first ``rank`` labels are its result's, and it reduces the others. ``terms``
    gives the axes of each operand, as positions among the labels.
    """

    kind: Literal["product", "cross", "sparse", "formula", "select", "function"]
    slots: tuple[int, ...]
    terms: tuple[Axes, ...]
    labels: Term
    sizes: Shape
    rank: int
    dtype: np.dtype
    formula: Formula | None = None
    reducer: Reducer | None = None
    whole: Axes = ()
    """The labels that no slice may cut."""
    halved: Axes = ()
    """The labels that the caller wants cut up and looped over."""
    batch: tuple[Axes, int] | None = None
    """Labels, and the most points of them together that a slice may have."""
    conjugate: bool = False
    function: SliceFunction | None = None
    node_axes: tuple[Places, ...] = ()
    """For a function: where the axes of each operand's node, and last those of the
    result's, lie among the labels. An axis of length 1 has None."""
    slides: tuple[Slide, ...] = ()
    """For a reduction over sliding windows that can share their terms, one for each
    reduced label."""

    @property
    def extra(self) -> Axes:
        """The labels of the axes that a reducer adds, as ``topk`` does."""
        has_one = self.reducer is not None and self.reducer.extra > (1,)
        return (self.rank - 1,) if has_one else ()

    @property
    def points(self) -> int:
        """The size of the op's iteration space, or of a function's largest array."""
        if self.function is not None:
            return max(map(prod, slice_shapes(self.node_axes, self.sizes)))
        return prod(n for axis, n in enumerate(self.sizes) if axis not in self.extra)

    @property
    def least_points(self) -> int:
        """The points, with each value of sliding windows counted only for its scans."""
        widths = [(self.sizes[x.within], 3 * x.step) for x in self.slides]
        return self.points // prod(x for x, _ in widths) * prod(map(min, widths))

    @property
    def parts(self) -> Parts:
        """The arrays of the op's state, before a long sum is widened."""
        if self.function is not None:
            return self.function.parts(self.dtype)
        if self.reducer is not None and self.formula is not None:
            return self.reducer.parts(self.formula.dtype, self.dtype)
        return ((self.dtype, ()),)

    @property
    def sums(self) -> bool:
        """Whether the op adds its slices' results, so that its state may be widened."""
        if self.function is not None:
            return False  # It chooses its own state.
        return self.reducer is None or self.reducer.adds


class Accumulator(NamedTuple):
    """An op whose result a task collects for its whole tile."""

    slot: int
    labels: Term
    """The labels of its state, without any axis that the reducer adds."""
    reduced: Term
    """The stage's labels that it reduces. Empty if each slice gives final values."""
    parts: Parts
    """The dtype and the extra axes of each array of its state."""
    reducer: Reducer | None = None
    """What merges two states. If there is none, they are added."""


class Result(NamedTuple):
    output: Term
    dtype: np.dtype
    sink: Sink
    accumulators: tuple[int, ...]
    terms: tuple[Term, ...]
    """The labels of each of those accumulators' final values."""
    epilogue: StageIR | None = None
    """Maps on the finished tile. Its first inputs are those final values."""


@dataclass(frozen=True)
class StageIR:
    inputs: tuple[Input, ...]
    ops: tuple[Op, ...]
    accumulators: tuple[Accumulator, ...]
    results: tuple[Result, ...]
    sizes: tuple[tuple[Label, int], ...]
    mirror: tuple[tuple[Label, Label], ...] = ()
    """Pairs of labels whose exchange changes nothing, as in ``x.T @ x``."""
    ragged: bool = False
    """Whether a task may be left with part of a label that the plan does not cut."""

    @cached_property
    def size(self) -> dict[Label, int]:
        return dict(self.sizes)

    @property
    def distinct_inputs(self) -> list[Input]:
        """The inputs, with only the first of those that share their reads."""
        numbered = enumerate(self.inputs)
        return [x for n, x in numbered if x.share is None or x.share.first == n]

    @cached_property
    def swap(self) -> dict[Label, Label]:
        return {x: y for pair in self.mirror for x, y in (pair, pair[::-1])}

    @cached_property
    def parallel(self) -> Term:
        """The labels that all accumulators have. Tiles divide the results by them."""
        common = set.intersection(
            *(set(accumulator.labels) for accumulator in self.accumulators)
        )
        return tuple(x for x in self.results[0].output if x in common)

    @cached_property
    def summed(self) -> Term:
        """The other labels of the iteration space. Tasks share a tile along them."""
        labels = (
            x
            for accumulator in self.accumulators
            for x in accumulator.labels + accumulator.reduced
        )
        return tuple(x for x in dict.fromkeys(labels) if x not in self.parallel)

    def cell(self, label: Label) -> int:
        """Return the number at whose multiples writes along a parallel label begin."""
        sinks = (x for x in self.results if x.sink.cells)
        return lcm(*(x.sink.cells[x.output.index(label)] for x in sinks))

    def op(self, slot: int) -> Op:
        return self.ops[slot - len(self.inputs)]

    def sparse_inputs(self, op: Op) -> tuple[Input, ...]:
        inputs = (self.inputs[x] for x in op.slots if x < len(self.inputs))
        return tuple(x for x in inputs if x.layout.home == "sparse")

    def dtype(self, slot: int) -> np.dtype:
        if slot < len(self.inputs):
            return self.inputs[slot].layout.dtype.newbyteorder("=")
        return self.op(slot).dtype

    def shape(self, result: Result) -> Shape:
        return tuple(self.size[label] for label in result.output)

    def is_plain(self, accumulator: Accumulator) -> bool:
        """Whether an accumulator's state is already its final values."""
        reducer, dtype = accumulator.reducer, self.op(accumulator.slot).dtype
        simple = reducer is None or not reducer.needs_finish(dtype)
        return simple and accumulator.parts == ((dtype, ()),)

    @cached_property
    def in_one_array(self) -> bool:
        """Whether one array serves as the only state and as the only result."""
        (accumulator, *others), (result, *more) = self.accumulators, self.results
        return (
            not (others or more)
            and self.is_plain(accumulator)
            and accumulator.parts[0][0] == result.dtype
        )

    @property
    def selects(self) -> bool:
        """Whether its result is a selection, which has a state of its own kind."""
        return not self.accumulators[0].parts

    @cached_property
    def is_packed(self) -> bool:
        """Whether a checkpoint must put several arrays of state into one."""
        return [
            extra for accumulator in self.accumulators for _, extra in accumulator.parts
        ] != [()]

    @cached_property
    def is_direct(self) -> bool:
        """Whether a task that has a tile to itself accumulates in the output array."""
        return self.in_one_array and self.results[0].sink.kind == "memory"

    @cached_property
    def input_backend(self) -> Backend | None:
        """The back end that must be loaded to make its inputs, if any."""
        return next((x.backend for x in self._layouts() if x.backend), None)

    @property
    def fetches(self) -> bool:
        """Whether its tasks need blocks that lie on a cluster's workers."""
        return any(x.home == "tasks" or x.fetched for x in self._layouts())

    @property
    def pass_bytes(self) -> float:
        """The bytes that come from storage if each input is read once."""
        stored = (x for x in self.inputs if x.layout.home == "stored")
        return sum(x.nbytes * x.layout.spread for x in stored)

    @cached_property
    def block_bytes(self) -> int:
        """The bytes of the Dask blocks that its tasks depend on."""
        epilogues = (x.epilogue for x in self.results if x.epilogue is not None)
        return sum(x.block_bytes for each in (self, *epilogues) for x in each.inputs)

    def _layouts(self) -> list[Layout]:
        stage_irs = (
            self,
            *(x.epilogue for x in self.results if x.epilogue is not None),
        )
        return [x.layout for stage_ir in stage_irs for x in stage_ir.inputs]

    @property
    def whole_axes_note(self) -> str:
        """Words for a refusal that name the axes which no plan can cut, if any."""
        notes = [
            f"{op.function.name} needs whole axes of length "
            + ", ".join(dict.fromkeys(f"{op.sizes[axis]:,}" for axis in op.whole))
            for op in self.ops
            if op.function is not None and op.whole
        ]
        functions = (op.function for op in self.ops if op.function is not None)
        advice = "".join(dict.fromkeys(f"; {x.advice}" for x in functions if x.advice))
        return f", in which {' and '.join(notes)}{advice}" if notes else ""

    @cached_property
    def flops(self) -> int:
        """The arithmetic, with each value counted once and symmetry left unused."""
        after = (x.epilogue.flops for x in self.results if x.epilogue is not None)
        return sum(map(self.op_flops, self.ops)) + sum(after)

    def op_flops(self, op: Op) -> int:
        if op.kind == "sparse":
            points = prod(op.sizes[x] for x in set().union(*op.terms))
            shares = (
                x.sparsity.entries / prod(x.shape) for x in self.sparse_inputs(op)
            )
            return round(points * prod(shares)) * (1 if op.reducer else len(op.slots))
        if op.formula is None:
            return op.points * {"cross": 3, "select": 1, "function": 1}.get(op.kind, 2)
        counted = [x for x in op.formula.operations if not x.call.is_cast]
        return op.least_points * (len(counted) + (op.reducer is not None))
