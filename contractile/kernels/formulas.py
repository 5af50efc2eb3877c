"""The work in a slice that is not a matrix product: maps, and their reductions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from contractile.ir import Call, Reducer, Slot
from contractile.ir.formula import Formula, Operation
from contractile.ir.reducers import State, SumExp, TopK
from contractile.kernels import copying
from contractile.kernels.llvm import folds, formula_parts, launches, ranks, transposes
from contractile.kernels.llvm.bodies import is_native
from contractile.kernels.llvm.formula_parts import compiles, routine_of
from contractile.kernels.llvm.loading import compiler
from contractile.kernels.numpy import dots, exponentials, folding, reducer_states
from contractile.kernels.numpy.blocked_loops import Runner, plan_blocked_loop
from contractile.kernels.numpy.exponentials import MAX, SUM
from contractile.kernels.numpy.fold_kernels import Pieces, fold_kernel
from contractile.kernels.numpy.pieces import boxes, layouts
from contractile.kernels.numpy.routines import cast
from contractile.kernels.workspace import Workspace


def evaluate(
    formula: Formula,
    arrays: Sequence[np.ndarray],
    out: np.ndarray,
    workspace: Workspace,
    compiled: bool = False,
) -> None:
    """Write the formula's values into ``out``.

    The arrays have its rank, and broadcast to it. One of them may be the same memory
    with the same strides and itemsize. Here and below, the workspace's recorder is
    told before NumPy touches any value.
    """
    if not out.size:
        return
    if not formula.operations:
        formula = cast(formula, formula.dtype)
    compiled = compiled and _generates(formula, None)
    if compiled and (cut := formula_parts.stages(formula)).accumulator is None:
        given = [arrays[n] for n in cut.reads]
        plain = cut.tail == _moving(out.dtype, out.dtype, False)
        if not (plain and transposes.copy(out, given[0], workspace.recorder)):
            launches.evaluate(cut.tail, given, out, workspace.recorder)
        return
    workspace.recorder.invalidate()
    laid = layouts(*arrays, out)
    steps = routine_of(formula, compiled)
    blocked_loop = plan_blocked_loop(
        steps, laid, (), None, out.dtype, generated=compiled
    )
    *inputs, target = blocked_loop.views((*arrays, out))
    values_at = Runner(blocked_loop, inputs, workspace)
    with blocked_loop.unbuffered():
        for box in boxes(blocked_loop.walk.shape, blocked_loop.sides):
            values_at(box, target[box])


def copy(
    out: np.ndarray,
    values: np.ndarray,
    workspace: Workspace,
    compiled: bool,
    add: bool = False,
) -> None:
    """Write or add the values, casting them as needed."""
    if compiled and _generates(formula := _moving(values.dtype, out.dtype, add), None):
        evaluate(formula, [values, out][: 1 + add], out, workspace, True)
    else:
        workspace.recorder.invalidate()
        copying.copy(out, values, add=add)


@lru_cache(256)
def _moving(source: np.dtype, target: np.dtype, add: bool) -> Formula:
    if not add:
        return cast(Formula((source,)), target)
    total = Operation(Call(np.add, (Slot(0), Slot(1))), np.result_type(source, target))
    return cast(Formula((source, target), (total,)), target)


def finish(
    reducer: Reducer,
    state: State,
    out: np.ndarray,
    workspace: Workspace,
    compiled: bool = False,
) -> None:
    """Write a state's final values."""
    if not reducer.needs_finish(state[0].dtype):
        return copy(out, state[-1], workspace, compiled)
    formula = reducer_states.finishing(reducer, tuple([x.dtype for x in state]))
    if formula is not None:
        return evaluate(cast(formula, out.dtype), state, out, workspace, compiled)
    workspace.recorder.invalidate()
    return reducer_states.finish(reducer, state, out)


def _reset(
    reducer: Reducer, state: State, workspace: Workspace, compiled: bool
) -> None:
    if not compiled:
        workspace.recorder.invalidate()
        reducer.reset(state)
        return
    # These always hold the same values, so a command buffer need not write them.
    blanks = [
        workspace.take(("blank", reducer, n, x.dtype), (1,) * x.ndim, x.dtype)
        for n, x in enumerate(state)
    ]
    reducer.reset(blanks)
    for part, blank in zip(state, blanks, strict=True):
        copy(part, blank, workspace, True)


def fold(
    formula: Formula,
    arrays: Sequence[np.ndarray],
    axes: Sequence[int],
    reducer: Reducer,
    state: State,
    starts: Sequence[int],
    sizes: Sequence[int],
    workspace: Workspace,
    compiled: bool = False,
    fresh: bool = False,
) -> None:
    """Reduce the formula's values over ``axes``, and combine them into ``state``.

    The slice begins at ``starts`` along those axes, whose whole lengths are
    ``sizes``. A ``fresh`` state holds nothing yet, and is overwritten. A sum or
    product is taken in the dtype of its state.
    """
    axes, rank = tuple(axes), arrays[0].ndim
    plain = reducer.ufunc(state[0].dtype) is not None
    empty = not all(x.size for x in (*arrays, state[0]))
    if fresh and (empty or not plain):
        _reset(reducer, state, workspace, compiled)
    if empty:
        return None
    if reducer == SumExp():
        return _fold_exponentials(formula, arrays, axes, state, workspace, compiled)
    new_sum = fresh and not compiled and reducer == SUM
    if not compiled:
        workspace.recorder.invalidate()
    if new_sum and dots.write_sum(formula, arrays, axes, state[0]):
        return None
    index = (*[None if n in axes else slice(None) for n in range(rank)], ...)
    state = [x[index] for x in state]
    if fresh and plain and not axes:
        if formula.dtype != state[0].dtype:
            formula = cast(formula, state[0].dtype)
        return evaluate(formula, arrays, state[0], workspace, compiled)
    compiled, dtype = compiled and _generates(formula, reducer), formula.dtype
    if compiled and formula_parts.folds(reducer, dtype) and is_native(state[0].dtype):
        if not isinstance(reducer, TopK):
            place = state, starts, sizes, workspace
            return folds.fold(formula, arrays, axes, reducer, *place, fresh and plain)
        accumulator, tail, reads = formula_parts.stages(formula)
        if accumulator is None and len(axes) == 1 and reads:
            given, ranking = [arrays[n] for n in reads], (reducer, state, starts[0])
            # An input that is never read may be the only one along the axis.
            shape = np.broadcast_shapes(*[x.shape for x in arrays])
            given[0] = np.broadcast_to(given[0], shape)
            return ranks.rank(tail, given, axes[0], *ranking, workspace.recorder)
    workspace.recorder.invalidate()
    held = state[0].dtype
    if reducer.casts_values and (held.kind != dtype.kind or held > dtype):
        dtype = held
    laid = tuple([(x.shape[:rank], x.strides[:rank]) for x in (*arrays, *state)])
    blocked_loop = plan_blocked_loop(
        routine_of(formula, compiled), laid, axes, reducer, dtype
    )
    views = blocked_loop.views((*arrays, *state))
    values_at = Runner(blocked_loop, views[: len(arrays)], workspace)
    state = views[len(arrays) :]
    kernel = fold_kernel(reducer, dtype)
    count = None
    if kernel.counts:
        count = folding.Counter(blocked_loop.walk, axes, starts, sizes)
    with blocked_loop.unbuffered():
        kernel.run(Pieces(blocked_loop, values_at, count), state, fresh)
    return None


def _fold_exponentials(
    formula: Formula,
    arrays: Sequence[np.ndarray],
    axes: tuple[int, ...],
    state: State,
    workspace: Workspace,
    compiled: bool,
) -> None:
    (largest, total), dtype = state, formula.dtype
    before, shift = (workspace.like(("sumexp", n), largest, dtype) for n in range(2))
    how = (), (), workspace, compiled
    copy(before, largest, workspace, compiled)
    fold(formula, arrays, axes, MAX, (largest,), *how)
    evaluate(exponentials.shift(dtype), [largest], shift, *how[2:])
    evaluate(exponentials.rescaled(dtype), [total, before, shift], total, *how[2:])
    given = [*arrays, np.expand_dims(shift, axes)]
    fold(exponentials.shifted(formula), given, axes, SUM, (total,), *how)


def _generates(formula: Formula, reducer: Reducer | None) -> bool:
    return compiles(formula, reducer) and compiler() is not None
