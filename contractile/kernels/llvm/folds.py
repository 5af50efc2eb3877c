"""Reducing a slice with a generated loop."""

from __future__ import annotations

from math import prod

import numpy as np

from contractile.contraction import Shape
from contractile.ir import Reducer
from contractile.ir.formula import Formula
from contractile.ir.reducers import (
    Variance,
)
from contractile.kernels.command_buffers import AT_ONCE, Queue
from contractile.kernels.executor import Fold
from contractile.kernels.llvm.formula_parts import stages
from contractile.kernels.llvm.launches import plan_launch
from contractile.kernels.llvm.nests import Reduction
from contractile.kernels.numpy.blocked_loops import Runner, plan_blocked_loop
from contractile.kernels.numpy.pieces import boxes, extents, layouts
from contractile.kernels.numpy.reducer_states import BLOCK
from contractile.kernels.numpy.routines import cast
from contractile.kernels.workspace import Workspace

# The most additions to a single-precision sum before double precision is used.
_VISITS = 16


def fold_in_one_loop(fold: Fold, queue: Queue) -> bool:
    """Queue one call that folds the whole slice, or return False if none can."""
    _, arrays, axes, reducer, state = fold[:5]
    head, tail, reads = stages(_in_dtype_of_state(fold))
    if head is not None:
        return False
    shape = tuple(map(max, zip(*[x.shape for x in (*arrays, state[0])], strict=True)))
    weights, first = _flat_index(fold)
    given = [*[arrays[n] for n in reads], *state]
    laid = (*layouts(*given), (shape, weights))
    targets = tuple([x.dtype for x in state])
    launch = plan_launch(tail, _reduction(reducer), targets, laid, axes)
    if _would_drift(fold, launch.visits):
        return False
    launch(given, queue, first, fold.overwrite)
    return True


def fold_in_pieces(fold: Fold, workspace: Workspace) -> None:
    """Fold a slice that needs NumPy for some operation, or a wider sum."""
    _, arrays, axes, reducer, state = fold[:5]
    formula = _in_dtype_of_state(fold)
    head, tail, reads = stages(formula)
    if head is None:
        _widely(fold._replace(formula=formula), workspace)
        return
    laid = layouts(*arrays, *state)
    loop = plan_blocked_loop(head, laid, axes, reducer, formula.dtype, generated=True)
    walk = loop.walk
    if _would_drift(fold, prod(-(-walk.shape[n] // loop.sides[n]) for n in walk.axes)):
        _widely(fold._replace(formula=formula), workspace)
        return
    views = loop.views((*arrays, *state))
    runner = Runner(loop, views[: len(arrays)], workspace)
    weights, first = _flat_index(fold)
    steps = tuple(weights[group[-1]] if group else 0 for group in walk.groups)
    reduction, targets = _reduction(reducer), tuple([x.dtype for x in state])
    for block, pieces in loop.blocks():
        target = [x[block] for x in views[len(arrays) :]]
        for number, box in enumerate(pieces):
            values = runner.values(box)
            given = [*[values[n] for n in reads], *target]
            laid = (*layouts(*given), (values[-1].shape, steps))
            offset = sum(x.start * step for x, step in zip(box, steps, strict=True))
            launch = plan_launch(tail, reduction, targets, laid, walk.axes)
            launch(given, AT_ONCE, first + offset, fold.overwrite and not number)


def _in_dtype_of_state(fold: Fold) -> Formula:
    formula, dtype = fold.formula, fold.state[0].dtype
    if isinstance(fold.reducer, Variance) or formula.dtype == dtype:
        return formula
    return cast(formula, dtype)


def _reduction(reducer: Reducer) -> Reduction:
    return Reduction(reducer.name, reducer.skip_nan)  # type: ignore[arg-type]


def _flat_index(fold: Fold) -> tuple[Shape, int]:
    """Return the flat index's step along each axis, and its first value."""
    weights, first = [0] * fold.arrays[0].ndim, 0
    if fold.reducer.needs_indices:
        for n, axis in enumerate(fold.axes):
            weights[axis] = int(prod(fold.sizes[n + 1 :]))
            first += int(fold.starts[n]) * weights[axis]
    return tuple(weights), first


def _would_drift(fold: Fold, visits: int) -> bool:
    return fold.reducer.adds and fold.state[0].dtype.char in "fF" and visits > _VISITS


def _widely(fold: Fold, workspace: Workspace) -> None:
    """Sum through a state in double precision, a block of the state at a time."""
    (state,) = fold.state
    wide = np.promote_types(state.dtype, np.float64)
    for box in boxes(state.shape, extents(state.shape, BLOCK)):
        target = state[box]
        parts = [
            x[
                tuple(
                    slice(None) if 1 in (n, m) else span
                    for span, n, m in zip(box, x.shape, state.shape, strict=True)
                )
            ]
            for x in fold.arrays
        ]
        total = np.empty_like(target, wide)
        block = fold._replace(arrays=parts, state=[total], overwrite=True)
        if not fold_in_one_loop(block, AT_ONCE):
            fold_in_pieces(block, workspace)
        np.add(total, 0 if fold.overwrite else target, out=target)
