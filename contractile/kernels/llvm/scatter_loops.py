"""A generated loop that combines rows into the rows of tables that labels name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from contractile.kernels.command_buffers import Native
from contractile.kernels.llvm.access import Access
from contractile.kernels.llvm.frames import Frame
from contractile.kernels.llvm.loading import compiled
from contractile.kernels.llvm.vectors import INDEX, Vector, filled
from contractile.kernels.numpy.pieces import layouts, plan_walk
from contractile.kernels.processor import Processor

_LANES = 16


class Update(NamedTuple):
    """How a value changes a state: by a ufunc of this name, or as a mean or a var."""

    name: str
    skip_nan: bool = False


class _Subject(NamedTuple):
    """Holds what the loop is specialised on."""

    update: Update
    labels: np.dtype
    values: np.dtype
    tables: tuple[np.dtype, ...]
    depth: int
    """The number of loops around the loop over rows."""
    single: bool
    """Whether the loop over rows is the innermost."""
    rest: int | None
    """The columns after the last whole vector, or None if they are not contiguous."""
    repeats: bool
    """Whether the values are the same along the innermost loop."""


def scatter_call(
    update: Update,
    tables: Sequence[np.ndarray],
    labels: np.ndarray,
    values: np.ndarray,
    fault: np.ndarray,
    first: int,
    size: int,
) -> tuple[Native, list[int]]:
    """Return the loop for these arrays, and its arguments.

    The values have the labels' axes and then the columns. The tables have the groups
    from ``first`` on, and then the columns. The loop passes over a row of any other
    group. For a label of ``size`` or more, it writes 1 and the label into ``fault``.
    """
    corner: Any = (*[0] * labels.ndim, ...)
    column: Any = (..., *[0] * (tables[0].ndim - 1))
    by_row = plan_walk(layouts(labels, values[column]), ())
    by_column = plan_walk(layouts(values[corner], *(x[0, ...] for x in tables)), ())
    # A loop is its length, and the strides of the labels, the values and the tables.
    still = [0] * len(tables)
    *outer, rows = (
        [*x, *still] for x in zip(by_row.shape, *by_row.strides, strict=True)
    )
    pairs = zip(by_column.shape, *by_column.strides, strict=True)
    columns = [[length, 0, *strides] for length, *strides in pairs]
    # The fastest columns go inside the loop over rows, unless the rows are faster.
    inside = abs(columns[-1][2]) <= abs(rows[2]) or columns[-1][0] == 1
    length, _, *steps = columns.pop() if inside else (1, 0, 0, *still)
    packed = steps[0] in (0, values.itemsize) and steps[1:] == [
        x.itemsize for x in tables
    ]
    rest = length % _LANES if packed else None
    given = [0, *(x.ctypes.data for x in (labels, values, *tables, fault)), first]
    given += [size, len(tables[0]), *rows[:3], *(x.strides[0] for x in tables)]
    given += [length - (rest or 0), *steps]
    given += [number for loop in (*columns, *outer) for number in loop]
    dtypes = labels.dtype, values.dtype, tuple(x.dtype for x in tables)
    depth = len(columns) + len(outer)
    subject = _Subject(update, *dtypes, depth, length == 1, rest, not steps[0])
    return compiled(_assembly, subject), given


def _assembly(subject: _Subject, processor: Processor) -> str:
    code, count = Frame(), len(subject.tables)
    code.argument()
    *origins, fault = code.arguments(3 + count, "ptr")
    first, size, groups, rows, label_step, row_step = code.arguments(6)
    group_steps = code.arguments(count)
    looped = code.argument()
    steps = code.arguments(1 + count)

    def access(dtype: np.dtype, lanes: int, repeats: bool = False) -> Access:
        step = 0 if repeats else dtype.itemsize
        return Access(code, dtype, lanes, [n * step for n in range(lanes)])

    def combine(row: Sequence[str], column: str | int, lanes: int) -> None:
        source, *targets = (
            code.along(*x, column) for x in zip(row, steps, strict=True)
        )
        (term,) = access(subject.values, lanes, subject.repeats).load(source)
        tables = [access(dtype, lanes) for dtype in subject.tables]
        old = [x.load(at)[0] for x, at in zip(tables, targets, strict=True)]
        new = _updated(code, subject.update, old, term)
        for table, at, x in zip(tables, targets, new, strict=True):
            table.store(at, [x], None)

    # Rows of other groups go to these cells, since a branch would be mispredicted.
    spares = [code.local("i64") for _ in subject.tables]
    for spare in spares:
        code.store("i64", 0, spare)
    with (
        code.stack(origins, subject.depth) as (labels, values, *tables),
        code.loop(rows) as number,
    ):
        place = code.along(labels, label_step, number)
        (loaded,) = access(subject.labels, 1).load(place)
        label = code.value(f"extractelement {code.cast(loaded, INDEX)}, i32 0")
        beyond = "icmp uge" if subject.labels.kind == "u" else "icmp sge"
        with code.when(code.integer(beyond, label, size)):
            code.store("i64", 1, fault)
            code.store("i64", label, code.at(fault, INDEX.itemsize))
        group = code.integer("sub", label, first)
        ours = code.integer("icmp ult", group, groups)
        source = code.along(values, row_step, number)
        targets = [code.along(*x, group) for x in zip(tables, group_steps, strict=True)]
        if subject.single:
            pairs = zip(targets, spares, strict=True)
            chosen = [
                code.value(f"select i1 {ours}, ptr {x}, ptr {y}") for x, y in pairs
            ]
            combine([source, *chosen], 0, 1)
        else:
            with code.when(ours):
                lanes = 1 if subject.rest is None else _LANES
                with code.loop(looped, lanes) as column:
                    combine([source, *targets], column, lanes)
                if subject.rest:
                    combine([source, *targets], looped, subject.rest)
    return code.text(processor)


def _updated(
    code: Frame, update: Update, state: Sequence[Vector], term: Vector
) -> list[Vector]:
    """Emit the state that follows one more value. A variance is Welford's."""
    apply, x = code.apply, code.cast(term, state[-1].dtype)
    if len(state) == 1:
        return [apply(update.name, state[0], x)]
    count = apply("add", state[0], filled(1, state[0]))
    if update.name == "mean":
        new = [count, apply("add", state[1], x)]
    else:
        delta = apply("subtract", x, state[1])
        mean = apply("add", state[1], apply("divide", delta, count))
        square = apply("multiply", delta, apply("subtract", x, mean))
        new = [count, mean, apply("add", state[2], square)]
    if not update.skip_nan:
        return new
    missing = code.is_nan(term)
    return [code.where(missing, *pair) for pair in zip(state, new, strict=True)]
