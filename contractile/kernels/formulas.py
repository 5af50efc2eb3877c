"""The work in a slice that is not a matrix product: maps, and their reductions."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from contractile.ir import Combiner
from contractile.ir.formula import Formula
from contractile.kernels import combiners, dots, folding
from contractile.kernels.combiners import INDEXED, RANKED, State
from contractile.kernels.costs import element_seconds, run_seconds, workspace_bytes
from contractile.kernels.exponentials import SUM, fold_exponentials
from contractile.kernels.generated import folds, launches, stages
from contractile.kernels.generated.bodies import is_native
from contractile.kernels.generated.launches import Again
from contractile.kernels.generated.stages import compiles, routine_of
from contractile.kernels.pieces import boxes, layouts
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


# A smaller slice is an edge of some larger job, and not worth a loop of its own.
_WORTH_COMPILING = 1024


def evaluate(
    formula: Formula,
    arrays: Sequence[np.ndarray],
    out: np.ndarray,
    workspace: Workspace,
    compiled: bool = False,
) -> Again | None:
    """Write the formula's values into ``out``.

    The arrays have its rank, and broadcast to it. One of them may be the same memory
    with the same strides and itemsize.
    """
    if not out.size:
        return None
    compiled = compiled and _generates(formula, None, out.size)
    if compiled and (cut := stages.stages(formula)).head is None:
        launch = launches.evaluate(cut.tail, [arrays[n] for n in cut.reads], out)
        return Again(launch, cut.reads, False)
    laid = layouts(*arrays, out)
    steps = routine_of(formula, compiled)
    sweep = plan_sweep(steps, laid, (), None, out.dtype, generated=compiled)
    *inputs, target = sweep.views((*arrays, out))
    values_at = Runner(sweep, inputs, workspace)
    with sweep.unbuffered():
        for box in boxes(sweep.walk.shape, sweep.sides):
            values_at(box, target[box])
    return None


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
) -> Again | None:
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
        return None
    if combiner.name == "sumexp":

        def simply(of: Formula, given: Any, how: Combiner, out: np.ndarray) -> None:
            fold(of, given, axes, how, (out,), starts, sizes, workspace, compiled, True)

        fold_exponentials(formula, arrays, axes, combiner, state, simply)
        return None
    new_sum = fresh and not compiled and combiner == SUM
    if new_sum and dots.write_sum(formula, arrays, axes, state[0]):
        return None
    index = (*[None if n in axes else slice(None) for n in range(rank)], ...)
    state = [x[index] for x in state]
    if fresh and plain and not axes:
        if formula.dtype != state[0].dtype:
            compiled = compiled and compiles(formula, combiner)
            formula = cast(formula, state[0].dtype)
        return evaluate(formula, arrays, state[0], workspace, compiled)
    if compiled:
        size = prod(map(max, zip(*[x.shape for x in arrays], strict=True)))
        compiled = _generates(formula, combiner, size)
    dtype = formula.dtype
    if compiled and stages.folds(combiner, dtype) and is_native(state[0].dtype):
        place = state, starts, sizes, workspace
        again = folds.fold(formula, arrays, axes, combiner, *place, fresh and plain)
        return again if plain else None
    if plain and state[0].itemsize > dtype.itemsize:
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
        else:
            folding.fold_plain(sweep, values_at, combiner, state[0], fresh)
    return None


def _generates(formula: Formula, combiner: Combiner | None, elements: int) -> bool:
    worth = elements >= _WORTH_COMPILING and compiles(formula, combiner)
    return worth and launches.compiler() is not None
