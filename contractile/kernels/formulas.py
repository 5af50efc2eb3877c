"""The work in a slice that is not a matrix product: maps, and their reductions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from contractile.ir import Call, Combiner, Slot
from contractile.ir.formula import Formula, Operation
from contractile.kernels import copying
from contractile.kernels.llvm import folds, formula_parts, launches, ranks, transposes
from contractile.kernels.llvm.bodies import is_native
from contractile.kernels.llvm.formula_parts import compiles, routine_of
from contractile.kernels.llvm.loading import compiler
from contractile.kernels.numpy import dots, exponentials, folding, reducer_states
from contractile.kernels.numpy.blocked_loops import Runner, plan_sweep
from contractile.kernels.numpy.exponentials import MAX, SUM
from contractile.kernels.numpy.formula_costs import (
    element_seconds,
    run_seconds,
    workspace_bytes,
)
from contractile.kernels.numpy.pieces import boxes, layouts
from contractile.kernels.numpy.ranking import fold_ranked
from contractile.kernels.numpy.reducer_states import INDEXED, RANKED, State
from contractile.kernels.numpy.routines import cast
from contractile.kernels.workspace import Workspace

__all__ = [
    "compiles",
    "copy",
    "element_seconds",
    "evaluate",
    "finish",
    "fold",
    "run_seconds",
    "workspace_bytes",
]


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
    if compiled and (cut := formula_parts.stages(formula)).head is None:
        given = [arrays[n] for n in cut.reads]
        plain = cut.tail == _moving(out.dtype, out.dtype, False)
        if not (plain and transposes.copy(out, given[0], workspace.recorder)):
            launches.evaluate(cut.tail, given, out, workspace.recorder)
        return
    workspace.recorder.spoil()
    laid = layouts(*arrays, out)
    steps = routine_of(formula, compiled)
    sweep = plan_sweep(steps, laid, (), None, out.dtype, generated=compiled)
    *inputs, target = sweep.views((*arrays, out))
    values_at = Runner(sweep, inputs, workspace)
    with sweep.unbuffered():
        for box in boxes(sweep.walk.shape, sweep.sides):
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
        workspace.recorder.spoil()
        copying.copy(out, values, add=add)


@lru_cache(256)
def _moving(source: np.dtype, target: np.dtype, add: bool) -> Formula:
    if not add:
        return cast(Formula((source,)), target)
    total = Operation(Call(np.add, (Slot(0), Slot(1))), np.result_type(source, target))
    return cast(Formula((source, target), (total,)), target)


def finish(
    combiner: Combiner,
    state: State,
    out: np.ndarray,
    workspace: Workspace,
    compiled: bool = False,
) -> None:
    """Write a state's final values."""
    scaled = reducer_states.is_scaled(combiner, state[0].dtype)
    if not (scaled or combiner.name in ("var", "sumexp")):
        return copy(out, state[-1], workspace, compiled)
    formula = reducer_states.finishing(combiner, tuple([x.dtype for x in state]))
    return evaluate(cast(formula, out.dtype), state, out, workspace, compiled)


def _reset(
    combiner: Combiner, state: State, workspace: Workspace, compiled: bool
) -> None:
    if not compiled:
        workspace.recorder.spoil()
        reducer_states.reset(combiner, state)
        return
    # These are only ever given the same values, so a tape need not write them.
    blanks = [
        workspace.take(("blank", combiner, n, x.dtype), (1,) * x.ndim, x.dtype)
        for n, x in enumerate(state)
    ]
    reducer_states.reset(combiner, blanks)
    for part, blank in zip(state, blanks, strict=True):
        copy(part, blank, workspace, True)


def fold(
    formula: Formula,
    arrays: Sequence[np.ndarray],
    axes: Sequence[int],
    combiner: Combiner,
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
    plain = reducer_states.is_plain(combiner, state[0].dtype)
    empty = not all(x.size for x in (*arrays, state[0]))
    if fresh and (empty or not plain):
        _reset(combiner, state, workspace, compiled)
    if empty:
        return None
    if combiner.name == "sumexp":
        return _fold_exponentials(formula, arrays, axes, state, workspace, compiled)
    new_sum = fresh and not compiled and combiner == SUM
    if not compiled:
        workspace.recorder.spoil()
    if new_sum and dots.write_sum(formula, arrays, axes, state[0]):
        return None
    index = (*[None if n in axes else slice(None) for n in range(rank)], ...)
    state = [x[index] for x in state]
    if fresh and plain and not axes:
        if formula.dtype != state[0].dtype:
            formula = cast(formula, state[0].dtype)
        return evaluate(formula, arrays, state[0], workspace, compiled)
    compiled, dtype = compiled and _generates(formula, combiner), formula.dtype
    if compiled and formula_parts.folds(combiner, dtype) and is_native(state[0].dtype):
        if combiner.name not in RANKED:
            place = state, starts, sizes, workspace
            return folds.fold(formula, arrays, axes, combiner, *place, fresh and plain)
        head, tail, reads = formula_parts.stages(formula)
        if head is None and len(axes) == 1 and reads:
            given, ranking = [arrays[n] for n in reads], (combiner, state, starts[0])
            # An input that is never read may be the only one along the axis.
            shape = np.broadcast_shapes(*[x.shape for x in arrays])
            given[0] = np.broadcast_to(given[0], shape)
            return ranks.rank(tail, given, axes[0], *ranking, workspace.recorder)
    workspace.recorder.spoil()
    scaled = reducer_states.is_scaled(combiner, state[0].dtype)
    if (plain or scaled) and state[0].itemsize > dtype.itemsize:
        dtype = state[0].dtype
    laid = tuple([(x.shape[:rank], x.strides[:rank]) for x in (*arrays, *state)])
    sweep = plan_sweep(routine_of(formula, compiled), laid, axes, combiner, dtype)
    views = sweep.views((*arrays, *state))
    values_at = Runner(sweep, views[: len(arrays)], workspace)
    state = views[len(arrays) :]
    with sweep.unbuffered():
        if combiner.name in INDEXED + RANKED:
            count = folding.Counter(sweep.walk, axes, starts, sizes)
            finder = fold_ranked if combiner.name in RANKED else folding.fold_indexed
            finder(sweep, values_at, combiner, state, count)
        elif combiner.name == "var":
            folding.fold_moments(sweep, values_at, combiner, state)
        elif scaled:
            folding.fold_scaled(sweep, values_at, state)
        else:
            folding.fold_plain(sweep, values_at, combiner, state[0], fresh)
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


def _generates(formula: Formula, combiner: Combiner | None) -> bool:
    return compiles(formula, combiner) and compiler() is not None
