"""The work in a slice that is not a matrix product: maps, and their reductions."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from contractile.ir import Combiner
from contractile.ir.formula import Formula
from contractile.kernels import combiners, folding
from contractile.kernels.combiners import INDEXED, RANKED, State
from contractile.kernels.costs import element_seconds, run_seconds, workspace_bytes
from contractile.kernels.pieces import Laid, boxes
from contractile.kernels.ranking import fold_ranked
from contractile.kernels.steps import cast
from contractile.kernels.sweeps import Runner, plan_sweep
from contractile.kernels.workspace import Workspace

__all__ = [
    "compiles",
    "element_seconds",
    "evaluate",
    "fold",
    "run_seconds",
    "workspace_bytes",
]


def compiles(formula: Formula, combiner: Combiner | None) -> bool:
    return False


def evaluate(
    formula: Formula,
    arrays: Sequence[np.ndarray],
    out: np.ndarray,
    workspace: Workspace,
    compiled: bool = False,
) -> None:
    """Write the formula's values into ``out``.

    The arrays have its rank, and broadcast to it. One of them may be the same memory
    with the same strides and itemsize.
    """
    if not out.size:
        return
    laid = tuple([Laid(x.shape, x.strides) for x in (*arrays, out)])
    sweep = plan_sweep(formula, laid, (), None, out.dtype)
    *inputs, target = sweep.views((*arrays, out))
    values_at = Runner(sweep, inputs, workspace)
    for box in boxes(sweep.walk.shape, sweep.sides):
        values_at(box, target[box])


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
    plain = combiner.name in ("sum", "prod", "min", "max")
    empty = not all(x.size for x in (*arrays, state[0]))
    if fresh and (empty or not plain):
        combiners.reset(combiner, state)
    if empty:
        return
    index = (*[None if n in axes else slice(None) for n in range(rank)], ...)
    state = [x[index] for x in state]
    if fresh and plain and not axes:
        if formula.dtype != state[0].dtype:
            formula = cast(formula, state[0].dtype)
        evaluate(formula, arrays, state[0], workspace, compiled)
        return
    laid = tuple([Laid(x.shape[:rank], x.strides[:rank]) for x in (*arrays, *state)])
    sweep = plan_sweep(formula, laid, axes, combiner, state[0].dtype)
    views = sweep.views((*arrays, *state))
    values_at = Runner(sweep, views[: len(arrays)], workspace)
    state = views[len(arrays) :]
    if combiner.name in INDEXED + RANKED:
        count = folding.Counter(sweep.walk, axes, starts, sizes)
        finder = fold_ranked if combiner.name in RANKED else folding.fold_indexed
        finder(sweep, values_at, combiner, state, count)
    elif combiner.name == "var":
        folding.fold_moments(sweep, values_at, combiner, state)
    else:
        folding.fold_plain(sweep, values_at, combiner, state[0], fresh)
