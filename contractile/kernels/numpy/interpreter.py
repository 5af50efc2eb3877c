"""The executor that runs formulas at once, as NumPy calls on cache-sized pieces."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from contractile.ir import Reducer
from contractile.ir.formula import Formula
from contractile.ir.reducers import State
from contractile.kernels import copying
from contractile.kernels.executor import Executor, Fold
from contractile.kernels.numpy import dots, folding, reducer_states
from contractile.kernels.numpy.blocked_loops import Runner, plan_blocked_loop
from contractile.kernels.numpy.exponentials import SUM
from contractile.kernels.numpy.fold_kernels import Pieces, fold_kernel
from contractile.kernels.numpy.pieces import boxes, layouts
from contractile.kernels.numpy.routines import Routine, routine


class Interpreter(Executor):
    def copy(self, out: np.ndarray, values: np.ndarray, add: bool = False) -> None:
        copying.copy(out, values, add=add)

    def _reset(self, reducer: Reducer, state: State) -> None:
        reducer.reset(state)

    def _finish(self, reducer: Reducer, state: State, out: np.ndarray) -> None:
        reducer_states.finish(reducer, state, out)

    def _evaluate(
        self, formula: Formula, arrays: Sequence[np.ndarray], out: np.ndarray
    ) -> None:
        self._evaluate_routine(routine(formula), arrays, out)

    def _fold(self, fold: Fold) -> None:
        formula, arrays, axes, reducer, state = fold[:5]
        new_sum = fold.overwrite and reducer == SUM
        if not (
            new_sum and dots.write_sum(formula, arrays, axes, state[0].squeeze(axes))
        ):
            self._fold_routine(routine(formula), fold)

    def _evaluate_routine(
        self,
        steps: Routine,
        arrays: Sequence[np.ndarray],
        out: np.ndarray,
        generated: bool = False,
    ) -> None:
        laid = layouts(*arrays, out)
        loop = plan_blocked_loop(steps, laid, (), None, out.dtype, generated=generated)
        *inputs, target = loop.views((*arrays, out))
        values_at = Runner(loop, inputs, self.workspace)
        with loop.unbuffered():
            for box in boxes(loop.walk.shape, loop.sides):
                values_at(box, target[box])

    def _fold_routine(self, steps: Routine, fold: Fold) -> None:
        formula, arrays, axes, reducer, state, starts, sizes, overwrite = fold
        dtype, rank = formula.dtype, arrays[0].ndim
        held = state[0].dtype
        if reducer.casts_values and (held.kind != dtype.kind or held > dtype):
            dtype = held
        laid = tuple([(x.shape[:rank], x.strides[:rank]) for x in (*arrays, *state)])
        loop = plan_blocked_loop(steps, laid, axes, reducer, dtype)
        views = loop.views((*arrays, *state))
        values_at = Runner(loop, views[: len(arrays)], self.workspace)
        state = views[len(arrays) :]
        kernel = fold_kernel(reducer, dtype)
        count = (
            folding.Counter(loop.walk, axes, starts, sizes) if kernel.counts else None
        )
        with loop.unbuffered():
            kernel.run(Pieces(loop, values_at, count), state, overwrite)
