"""Reducing a slice with a generated loop."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from contractile.contraction import Shape
from contractile.ir import Reducer
from contractile.ir.formula import Formula
from contractile.ir.reducers import State, Variance
from contractile.kernels.llvm.formula_parts import stages
from contractile.kernels.llvm.launches import plan_launch
from contractile.kernels.llvm.nests import Reduction
from contractile.kernels.numpy.blocked_loops import Runner, plan_blocked_loop
from contractile.kernels.numpy.pieces import boxes, extents, layouts
from contractile.kernels.numpy.reducer_states import BLOCK
from contractile.kernels.numpy.routines import cast
from contractile.kernels.workspace import Workspace

# How often a sum in single precision may be added to, before a wider one stands in.
_VISITS = 16


def fold(
    formula: Formula,
    arrays: Sequence[np.ndarray],
    axes: Shape,
    reducer: Reducer,
    state: State,
    starts: Sequence[int],
    sizes: Sequence[int],
    workspace: Workspace,
    fresh: bool,
) -> None:
    """Fold a slice into a state of the arrays' rank.

    The state may be ``fresh``, and so overwritten, only if it is a single array.
    """
    if not isinstance(reducer, Variance) and formula.dtype != state[0].dtype:
        formula = cast(formula, state[0].dtype)
    shape = tuple(map(max, zip(*[x.shape for x in (*arrays, state[0])], strict=True)))
    weights, first = [0] * len(shape), 0
    if reducer.needs_indices:
        for n, axis in enumerate(axes):
            weights[axis] = int(prod(sizes[n + 1 :]))
            first += int(starts[n]) * weights[axis]
    reduction = Reduction(reducer.name, reducer.skip_nan)  # type: ignore[arg-type]
    narrow = reducer.adds and state[0].dtype.char in "fF"
    accumulator, tail, reads = stages(formula)
    targets = tuple([x.dtype for x in state])
    if accumulator is None:
        given = [*[arrays[n] for n in reads], *state]
        laid = (*layouts(*given), (shape, tuple(weights)))
        launch = plan_launch(tail, reduction, targets, laid, axes)
        if narrow and launch.visits > _VISITS:
            _widely(formula, arrays, axes, reducer, state[0], workspace, fresh)
            return
        launch(given, workspace.recorder, first, fresh)
        return
    workspace.recorder.invalidate()
    laid = layouts(*arrays, *state)
    blocked_loop = plan_blocked_loop(
        accumulator, laid, axes, reducer, formula.dtype, generated=True
    )
    walk = blocked_loop.walk
    if (
        narrow
        and prod(-(-walk.shape[n] // blocked_loop.sides[n]) for n in walk.axes)
        > _VISITS
    ):
        _widely(formula, arrays, axes, reducer, state[0], workspace, fresh)
        return
    views = blocked_loop.views((*arrays, *state))
    runner = Runner(blocked_loop, views[: len(arrays)], workspace)
    steps = tuple(weights[group[-1]] if group else 0 for group in walk.groups)
    for block, pieces in blocked_loop.blocks():
        target = [x[block] for x in views[len(arrays) :]]
        for number, box in enumerate(pieces):
            values = runner.values(box)
            given = [*[values[n] for n in reads], *target]
            laid = (
                *layouts(*given),
                (values[-1].shape, steps),
            )
            offset = sum(x.start * step for x, step in zip(box, steps, strict=True))
            launch = plan_launch(tail, reduction, targets, laid, walk.axes)
            launch(given, workspace.recorder, first + offset, fresh and not number)


def _widely(
    formula: Formula,
    arrays: Sequence[np.ndarray],
    axes: Shape,
    reducer: Reducer,
    state: np.ndarray,
    workspace: Workspace,
    fresh: bool,
) -> None:
    """Sum through a state in double precision, a block of the state at a time."""
    workspace.recorder.invalidate()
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
            for x in arrays
        ]
        total = np.empty_like(target, wide)
        fold(formula, parts, axes, reducer, [total], (), (), workspace, True)
        np.add(total, 0 if fresh else target, out=target)
