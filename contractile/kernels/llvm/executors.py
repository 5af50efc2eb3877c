"""The two ways to run generated loops: encoded for later, or at once among NumPy's."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from contractile.ir import Reducer
from contractile.ir.formula import Formula
from contractile.ir.reducers import State, TopK
from contractile.kernels.command_buffers import Commands, NeedsPythonError, Queue
from contractile.kernels.executor import Executor, Fold, copy_formula
from contractile.kernels.llvm import folds, formula_parts, launches, ranks, transposes
from contractile.kernels.llvm.bodies import is_native
from contractile.kernels.llvm.formula_parts import compiles, routine_of, stages
from contractile.kernels.numpy.interpreter import Interpreter
from contractile.kernels.workspace import Workspace


class Encoder(Executor):
    """Turns operations into commands, and changes no value itself.

    It raises NeedsPythonError for any that is not a single native call.
    """

    def __init__(self, workspace: Workspace, commands: Commands) -> None:
        super().__init__(workspace)
        self.queue = commands

    def _evaluate(
        self, formula: Formula, arrays: Sequence[np.ndarray], out: np.ndarray
    ) -> None:
        if not _evaluate_in_one_loop(formula, arrays, out, self.queue):
            raise NeedsPythonError

    def _fold(self, fold: Fold) -> None:
        if not _fold_in_one_loop(fold, self.queue):
            raise NeedsPythonError

    def _finish(self, reducer: Reducer, state: State, out: np.ndarray) -> None:
        raise NeedsPythonError

    def _reset(self, reducer: Reducer, state: State) -> None:
        # These buffers are constants, so it does not matter when they are written.
        identity = [
            self.workspace.take(
                ("identity", reducer, n, x.dtype), (1,) * x.ndim, x.dtype
            )
            for n, x in enumerate(state)
        ]
        reducer.reset(identity)
        for part, value in zip(state, identity, strict=True):
            self.copy(part, value)


class MixedInterpreter(Interpreter):
    """Calls generated loops at once, and NumPy for what they cannot do."""

    def copy(self, out: np.ndarray, values: np.ndarray, add: bool = False) -> None:
        if compiles(copy_formula(values.dtype, out.dtype, add), None):
            Executor.copy(self, out, values, add)
        else:
            super().copy(out, values, add)

    def _evaluate(
        self, formula: Formula, arrays: Sequence[np.ndarray], out: np.ndarray
    ) -> None:
        if not _evaluate_in_one_loop(formula, arrays, out, self.queue):
            generated = compiles(formula, None)
            self._evaluate_routine(routine_of(formula), arrays, out, generated)

    def _fold(self, fold: Fold) -> None:
        if _fold_in_one_loop(fold, self.queue):
            return
        if _has_fold_loop(fold) and not isinstance(fold.reducer, TopK):
            folds.fold_in_pieces(fold, self.workspace)
        else:
            self._fold_routine(routine_of(fold.formula), fold)


def _evaluate_in_one_loop(
    formula: Formula, arrays: Sequence[np.ndarray], out: np.ndarray, queue: Queue
) -> bool:
    """Queue one call that evaluates a formula, or return False if none can."""
    if not compiles(formula, None) or (cut := stages(formula)).head is not None:
        return False
    given = [arrays[n] for n in cut.reads]
    copies = cut.tail == copy_formula(out.dtype, out.dtype, False)
    if not (copies and transposes.copy(out, given[0], queue)):
        launches.evaluate(cut.tail, given, out, queue)
    return True


def _has_fold_loop(fold: Fold) -> bool:
    combines = formula_parts.folds(fold.reducer, fold.formula.dtype)
    return combines and is_native(fold.state[0].dtype)


def _fold_in_one_loop(fold: Fold, queue: Queue) -> bool:
    """Queue one call that folds a slice, or return False if none can."""
    if not _has_fold_loop(fold):
        return False
    formula, arrays, axes, reducer, state, starts = fold[:6]
    if not isinstance(reducer, TopK):
        return folds.fold_in_one_loop(fold, queue)
    head, tail, reads = stages(formula)
    if head is not None or len(axes) != 1 or not reads:
        return False
    given = [arrays[n] for n in reads]
    # An input that is never read may be the only one along the axis.
    given[0] = np.broadcast_to(
        given[0], np.broadcast_shapes(*[x.shape for x in arrays])
    )
    ranks.rank(tail, given, axes[0], reducer, state, starts[0], queue)
    return True
