"""A generated kernel for sums over all pairs of rows, such as squared distances.

``((x[:, None] - y) ** 2).sum(-1)`` has the shape of a matrix product, with another
formula in the place of the multiplication. So it is computed like one: a block of ``y``
is packed, and a tile of totals stays in registers. Each term is computed as it was
written, so near points keep their accuracy, which the spelling with a product loses.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import ceil, prod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from contractile.ir.formula import Formula
from contractile.kernels import interrupts
from contractile.kernels.base import Estimate, Kernel, SliceOp
from contractile.kernels.calls import Call
from contractile.kernels.llvm import rates
from contractile.kernels.llvm.access import Access, Tail
from contractile.kernels.llvm.bodies import Body, body_of
from contractile.kernels.llvm.emitting import emit_body, read_constants
from contractile.kernels.llvm.formula_kernel import FusedLoop, operation_seconds
from contractile.kernels.llvm.formula_parts import is_one_loop, stages
from contractile.kernels.llvm.frames import Frame, stacked
from contractile.kernels.llvm.loading import compiled, processor
from contractile.kernels.llvm.vectors import (
    INDEX,
    Integer,
    Vector,
    element_type,
    filled,
    literal,
)
from contractile.kernels.numpy.exponentials import SUM
from contractile.kernels.numpy.formula_kernel import Ufuncs, run_step
from contractile.kernels.processor import Processor
from contractile.recipe import Axes, Instruction

if TYPE_CHECKING:
    from contractile.partition.lowering.stage_ir import Op

BLOCK_TERMS = 96
"""The terms that are packed at once. With a tile's width they fill half an L1 cache."""
# A slice has at most so many terms, which bounds the drift of a single-precision sum.
_MOST_TERMS = 3072
_MOST_INPUTS, _MOST_ROWS = 6, 8


class PairwiseSums(Kernel):
    replayable = adds_in_place = rereads_operands = True

    def accepts(self, op: Op) -> bool:
        formula = op.formula
        if formula is None or op.reducer != SUM or len(op.labels) != op.rank + 1:
            return False
        return (
            all(x.char in "fd" for x in (*formula.inputs, formula.dtype))
            and len(formula.inputs) <= _MOST_INPUTS
            and any(_row_axes(op.terms, op.rank, x) for x in range(op.rank))
            and is_one_loop(formula, SUM)
        )

    def workspace_bytes(self, op: Op) -> int:
        return FusedLoop().workspace_bytes(op)  # Odd slices are left to that kernel.

    def estimates(self, work: SliceOp, processor: Processor) -> Iterator[Estimate]:
        formula, sides, result = work.op.formula, work.sides, work.arrays[-1]
        assert formula is not None
        terms = prod(sides[work.rank :])
        if not (result.runs and result.unit) or terms > _MOST_TERMS:
            return
        across = result.term[-1]
        if not (down := _row_axes(work.terms, work.rank, across)):
            return
        height, width = max(sides[x] for x in down), sides[across]
        tile = _tile(width, formula.dtype, processor)
        count = prod(sides[: work.rank]) // (height * width)
        height = ceil(height / tile.rows) * tile.rows
        width = ceil(width / tile.width) * tile.width
        each = rates.PAIRWISE_SHARE * operation_seconds(formula)
        storing = rates.PAIRWISE_STORE * formula.dtype.itemsize
        packed = sum(across in term for term in work.terms)
        seconds = height * (terms * each + storing) + terms * packed * rates.GATHER
        yield Estimate(count * width * seconds, self)

    def run(self, call: Call) -> None:
        formula, (out,) = call.step.formula, call.state
        assert formula is not None
        _, tail, reads = stages(formula)
        lined = call.lined_up()
        arrays = [lined[n] for n in reads]
        if compiled_call := _arranged(tail, arrays, out, call.sides[-1]):
            origins = [x.ctypes.data for x in (*arrays, out)]
            subject, fixed = compiled_call
            given = [not call.add, *origins, interrupts.current().address, *fixed]
            call.executor.queue.call(compiled(_assembly, subject), given, origins)
        else:
            run_step(call)

    def describe(self, step: Instruction) -> str:
        return "pairwise sums (compiled)"

    def stand_in(self) -> Kernel:
        return Ufuncs()


def _row_axes(terms: Sequence[Axes], rank: int, across: int) -> list[int]:
    """Return the result's axes that no operand has together with ``across``."""
    if not any(across in term for term in terms):
        return []
    return [
        axis
        for axis in range(rank)
        if not any(axis in term and across in term for term in terms)
    ]


class _Tile(NamedTuple):
    """The totals that stay in registers: rows of some vectors each."""

    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


@lru_cache(256)
def _tile(width: int, dtype: np.dtype, processor: Processor) -> _Tile:
    """Give half of the registers to totals, in no more vectors than are needed."""
    lanes = processor.register_bytes // dtype.itemsize
    vectors = processor.registers // 8
    while vectors > 1 and vectors // 2 * lanes >= width:
        vectors //= 2
    return _Tile(min(_MOST_ROWS, processor.registers // 2 // vectors), vectors, lanes)


class _Subject(NamedTuple):
    """What the code is specialised on."""

    body: Body
    dtypes: tuple[np.dtype, ...]
    """The inputs' and then the result's."""
    packed: tuple[bool, ...]
    """Whether each input varies along the result's rows."""
    tile: _Tile
    depth: int
    """The number of loops around each matrix."""
    block: int


def _arranged(
    formula: Formula, arrays: Sequence[np.ndarray], out: np.ndarray, terms: int
) -> tuple[_Subject, list[int]] | None:
    """Return the code's subject and its last arguments, if the slice has pairs."""
    long = [n for n, length in enumerate(out.shape) if length > 1]
    across = next((n for n in long if out.strides[n] == out.itemsize), None)
    axes = [tuple(n for n, length in enumerate(x.shape) if length > 1) for x in arrays]
    if across is None or not (rows := _row_axes(axes, out.ndim, across)):
        return None
    down = max(rows, key=out.shape.__getitem__)
    others = [n for n in long if n not in (down, across)]
    strides = [
        [step * (length > 1) for step, length in zip(x.strides, x.shape, strict=True)]
        for x in (*arrays, out[..., None])
    ]
    body, constants = body_of(formula)
    subject = _Subject(
        body,
        (*formula.inputs, out.dtype),
        tuple(across in x for x in axes),
        _tile(out.shape[across], formula.dtype, processor()),
        len(others),
        BLOCK_TERMS,
    )
    return subject, [
        *(out.shape[down], out.shape[across], terms),
        *(x[n] for x in strides for n in (down, across, -1)),
        *constants,
        *stacked(*([x[n] for n in others] for x in (out.shape, *strides))),
    ]


def _assembly(subject: _Subject, processor: Processor) -> str:
    code = Frame()
    _Emitter(code, subject, processor.register_bytes).emit()
    return code.text(processor)


class _Strides(NamedTuple):
    down: str
    across: str
    term: str


class _Emitter:
    def __init__(self, code: Frame, subject: _Subject, register_bytes: int) -> None:
        self.code, self.subject, self.register_bytes = code, subject, register_bytes
        self.tile, body = subject.tile, subject.body
        self.fresh = code.argument()
        self.origins = code.arguments(len(subject.dtypes), "ptr")
        self.interrupt = code.argument("ptr")
        self.height, self.width, self.terms = code.arguments(3)
        self.strides = [_Strides(*code.arguments(3)) for _ in subject.dtypes]
        self.constants = read_constants(code, body, self.tile.lanes)
        last = body.instructions[body.results[0]]
        self.total = Vector("", last.dtype, self.tile.lanes)
        # As in a matrix product, a last multiplication is fused with the addition.
        fuses = last.name == "multiply"
        self.body = body._replace(results=last.arguments) if fuses else body
        self.panels = {
            n: code.local(element_type(dtype), subject.block * self.tile.width)
            for n, dtype in enumerate(subject.dtypes[:-1])
            if subject.packed[n]
        }
        """For each packed input, a block in which each term has a run of values."""

    def emit(self) -> None:
        code, tile, block = self.code, self.tile, self.subject.block
        with (
            code.stack(self.origins, self.subject.depth) as at,
            code.loop(self.width, tile.width, interrupt=self.interrupt) as column,
            code.loop(self.terms, block) as first,
        ):
            terms = code.least(code.integer("sub", self.terms, first), block)
            pairs = zip(at, self.strides, strict=True)
            at = [code.along(address, step.term, first) for address, step in pairs]
            for n in self.panels:
                self._pack(n, at[n], column, terms)
            is_first = code.integer("icmp eq", first, 0)
            is_fresh = code.integer("icmp ne", self.fresh, 0)
            adds = code.value(f"select i1 {is_first}, i1 {is_fresh}, i1 false")
            adds = code.value(f"xor i1 {adds}, true")
            with code.loop(self.height, tile.rows) as row:
                totals = self._totals(at, row, terms)
                self._write(totals, at[-1], row, column, adds)

    def _clamped(self, start: str, offset: Integer, length: str) -> str:
        """Return an index. Past the end it is the last, whose values are harmless."""
        code = self.code
        last = code.integer("sub", length, 1)
        return code.least(code.integer("add", start, offset), last)

    def _pack(self, n: int, address: str, column: str, terms: str) -> None:
        code, dtype, step = self.code, self.subject.dtypes[n], self.strides[n]
        kind, size = element_type(dtype), dtype.itemsize
        with code.loop(str(self.tile.width)) as lane:
            index = self._clamped(column, lane, self.width)
            source = code.along(address, step.across, index)
            target = code.along(self.panels[n], size, lane)
            with code.loop(terms) as term:
                value = code.load(kind, code.along(source, step.term, term))
                code.store(
                    kind, value, code.along(target, self.tile.width * size, term)
                )

    def _totals(self, at: list[str], row: str, terms: str) -> list[list[Vector]]:
        """Sum a block of terms for one tile."""
        code, tile, total = self.code, self.tile, self.total
        cells = [
            [code.local(total.type) for _ in range(tile.vectors)]
            for _ in range(tile.rows)
        ]
        for cell in (x for each in cells for x in each):
            code.store(total.type, filled(0, total).name, cell)
        indices = [self._clamped(row, n, self.height) for n in range(tile.rows)]
        starts = [
            [
                code.along(x, y.down, index)
                for x, y in zip(at, self.strides, strict=True)
            ]
            for index in indices
        ]
        with code.loop(terms) as term:
            columns = [self._from_panels(term, n) for n in range(tile.vectors)]
            for start, row_cells in zip(starts, cells, strict=True):
                repeated = self._from_row(start, term)
                for packed, cell in zip(columns, row_cells, strict=True):
                    inputs = repeated | packed
                    self._accumulate(cell, [[inputs[n]] for n in sorted(inputs)])
        return [[self._vector(total.dtype, x) for x in each] for each in cells]

    def _from_panels(self, term: str, vector: int) -> dict[int, Vector]:
        code, tile, found = self.code, self.tile, {}
        for n, panel in self.panels.items():
            dtype = self.subject.dtypes[n]
            run = code.along(panel, tile.width * dtype.itemsize, term)
            address = code.at(run, vector * tile.lanes * dtype.itemsize)
            found[n] = self._vector(dtype, address)
        return found

    def _from_row(self, starts: list[str], term: str) -> dict[int, Vector]:
        code, found = self.code, {}
        for n, dtype in enumerate(self.subject.dtypes[:-1]):
            if n not in self.panels:
                address = code.along(starts[n], self.strides[n].term, term)
                value = code.load(element_type(dtype), address)
                found[n] = code.splat(value, dtype, self.tile.lanes)
        return found

    def _vector(self, dtype: np.dtype, address: str) -> Vector:
        x = Vector("", dtype, self.tile.lanes)
        return x._replace(name=self.code.load(x.type, address))

    def _accumulate(self, cell: str, inputs: list[list[Vector]]) -> None:
        code = self.code
        values = emit_body(code, self.body, inputs, self.constants, self.register_bytes)
        old = self._vector(self.total.dtype, cell)
        if len(values) == 2:
            new = code.intrinsic(f"fmuladd.{old.suffix}", old.type, *values, old)
        else:
            new = code.apply("add", old, *values).name
        code.store(old.type, new, cell)

    def _write(
        self, totals: list[list[Vector]], out: str, row: str, column: str, adds: str
    ) -> None:
        """Store a tile's totals. Only a tile at an edge needs masks and tests."""
        code, tile, dtype = self.code, self.tile, self.subject.dtypes[-1]
        size, down = dtype.itemsize, self.strides[-1].down
        access = Access(code, dtype, tile.lanes, range(0, tile.lanes * size, size))
        corner = code.along(code.along(out, down, row), size, column)
        rows_left = code.integer("sub", self.height, row)
        columns_left = code.integer("sub", self.width, column)

        def place(n: Integer, first: Integer) -> str:
            return code.along(code.along(corner, down, n), size, first)

        def put(address: str, total: Vector, tail: Tail | None, add: bool) -> None:
            total = code.cast(total, dtype)
            if add:
                total = code.apply("add", total, *access.load(address, tail))
            access.store(address, [total], tail)

        def put_all(add: bool) -> None:
            for n, each in enumerate(totals):
                for vector, total in enumerate(each):
                    put(place(n, vector * tile.lanes), total, None, add)

        fills = code.integer("icmp sge", columns_left, tile.width)
        fills = code.value(
            f"and i1 {fills}, {code.integer('icmp sge', rows_left, tile.rows)}"
        )
        overwrites = code.value(f"xor i1 {adds}, true")
        with code.when(fills):
            for condition, add in (adds, True), (overwrites, False):
                with code.when(condition):
                    put_all(add)
        with code.when(code.value(f"xor i1 {fills}, true")):
            kind = self.total.type
            spilled = code.local(kind, tile.rows * tile.vectors)
            item = self.total.dtype.itemsize
            for n, total in enumerate(x for each in totals for x in each):
                code.store(kind, total.name, code.at(spilled, n * tile.lanes * item))
            with (
                code.loop(code.least(rows_left, tile.rows)) as n_row,
                code.loop(code.least(columns_left, tile.width), tile.lanes) as first,
            ):
                kept = code.along(spilled, tile.width * item, n_row)
                total = self._vector(self.total.dtype, code.along(kept, item, first))
                tail = self._tail(code.integer("sub", columns_left, first))
                for condition, add in (adds, True), (overwrites, False):
                    with code.when(condition):
                        put(place(n_row, first), total, tail, add)

    def _tail(self, count: str) -> Tail:
        code, lanes = self.code, self.tile.lanes
        last = code.integer("sub", count, 1)
        bound = code.splat(last, INDEX, lanes)
        return Tail(code.apply("less_equal", literal(range(lanes), INDEX), bound), last)
