"""One step of a recipe on one slice: its operands lined up, and its kernel called."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from contractile.kernels import formulas, interrupts
from contractile.kernels.llvm import gemm_calls
from contractile.kernels.llvm.loading import compiler
from contractile.kernels.numpy import plain_loops, slice_calls, sparse
from contractile.kernels.numpy.exact_integers import multiply_exactly
from contractile.kernels.numpy.matmul import Stacking, multiply, multiply_and_sum
from contractile.kernels.workspace import Workspace
from contractile.recipe import Axes, Box, Instruction, Recipe

State = tuple[np.ndarray, ...]


class Kernels:
    def __init__(self, recipe: Recipe, workspace: Workspace) -> None:
        self._recipe, self._workspace = recipe, workspace
        self._stackings: dict[int, tuple[Stacking, Stacking, Stacking]] = {}
        self._linings: dict[int, list[tuple[Axes, tuple[Any, ...]]]] = {}
        self._kept: dict[int, dict[tuple[int, int], Any]] = {}
        """For each value, the forms that its readers have made of it."""

    def forget(self, slot: int) -> None:
        """A step's value is about to change."""
        self._kept.pop(slot, None)

    def run(
        self, slot: int, values: Sequence[Any], here: Box, state: Any, add: bool
    ) -> None:
        """Write or add the step's work on the slice into ``state``."""
        interrupts.check()
        step = self._recipe.steps[slot]
        assert isinstance(step, Instruction)
        arrays = [values[n] for n in step.slots]
        if not _is_compiled(step):
            self._workspace.recorder.invalidate()
        if step.matrices is not None:
            self._product(slot, step, arrays, state[0], add)
        elif step.function is not None:
            slice_calls.run(step, arrays, here, state, add)
        elif step.formula is not None:
            self._formula(slot, step, arrays, here, state, add)
        elif step.kernel == "select":
            spans = [here[label] for label in step.reduced]
            shape = [stop - start for start, stop in spans]
            lined = self._lined_up(slot, step, arrays)
            state.gather(spans, *(np.broadcast_to(x, shape) for x in lined))
        else:
            (out,) = state
            dtype = step.value.dtype
            direct = not add and out.dtype == dtype
            room = out if direct else self._workspace.like("result", out, dtype)
            self._without_matrices(slot, step, arrays, here, room)
            if room is not out:
                formulas.copy(out, room, self._workspace, step.compiled, add)

    def _lined_up(
        self, slot: int, step: Instruction, arrays: list[np.ndarray]
    ) -> list[np.ndarray]:
        """Views that broadcast against each other, with the reduced axes last."""
        if slot not in self._linings:
            rank = len(step.value.labels)
            extra = step.reducer is not None and step.reducer.extra > (1,)
            axes = [*range(rank - extra), *range(rank, rank + len(step.reduced))]
            self._linings[slot] = [
                (
                    tuple(term.index(x) for x in axes if x in term),
                    (*(slice(None) if x in term else None for x in axes), ...),
                )
                for term in step.terms
            ]
        pairs = zip(arrays, self._linings[slot], strict=True)
        return [array.transpose(order)[index] for array, (order, index) in pairs]

    def _formula(
        self,
        slot: int,
        step: Instruction,
        arrays: list[np.ndarray],
        here: Box,
        state: State,
        add: bool,
    ) -> None:
        assert step.formula is not None
        lined, workspace = self._lined_up(slot, step, arrays), self._workspace
        if step.reducer is None:
            formulas.evaluate(step.formula, lined, state[0], workspace, step.compiled)
            return
        rank = lined[0].ndim
        kept = rank - len(step.reduced)
        if len({x for term in step.terms for x in term}) < rank:
            spans = (here[x] for x in (*step.value.labels[:kept], *step.reduced))
            lined[0] = np.broadcast_to(lined[0], [stop - at for at, stop in spans])
        formulas.fold(
            step.formula,
            lined,
            tuple(range(kept, rank)),
            step.reducer,
            state,
            tuple([here[label][0] for label in step.reduced]),
            tuple([self._recipe.size[label] for label in step.reduced]),
            workspace,
            step.compiled,
            fresh=not add,
        )

    def _product(
        self,
        slot: int,
        step: Instruction,
        arrays: list[Any],
        out: np.ndarray,
        add: bool,
    ) -> None:
        assert step.matrices is not None
        loops, rows, columns, inner = step.matrices
        if slot not in self._stackings:
            self._stackings[slot] = (
                Stacking(step.terms[0], loops, rows, inner),
                Stacking(step.terms[1], loops, inner, columns),
                Stacking(tuple(range(out.ndim)), loops, rows, columns),
            )
        stackings, workspace = self._stackings[slot], self._workspace
        dtype, room, compiled = step.value.dtype, out, _is_compiled(step)
        alike = step.slots[0] == step.slots[1]
        direct = out.dtype == dtype and (not add or (compiled and not alike))
        stack = stackings[2].view(out) if direct else None
        if stack is None:
            room, stack = stackings[2].buffer(out, dtype, workspace, "result", True)
        a, b = (self._stack(slot, step, n, arrays[n]) for n in (0, 1))
        if compiled:
            gemm_calls.multiply(a, b, stack, add and room is out, workspace, alike)
        elif step.kernel == "tiny":
            np.matmul(a, b, out=stack)
        elif dtype.kind in "biu":
            multiply_exactly(a, b, stack, workspace)
        elif looped := sum(x >= out.ndim for x in loops):
            multiply_and_sum(a, b, stack, looped, workspace)
        else:
            multiply(a, b, stack, self._recipe.strips)
        if room is not out:
            formulas.copy(out, room, workspace, compiled, add)

    def _stack(
        self, slot: int, step: Instruction, n: int, array: np.ndarray
    ) -> np.ndarray:
        """An operand as a stack of matrices, copied only if it must be."""
        stacking, workspace = self._stackings[slot][n], self._workspace
        keeps = step.kept_copies[n]
        kept = self._kept.setdefault(step.slots[n], {}) if keeps else {}
        if (slot, n) not in kept:
            if (stack := stacking.view(array)) is None:
                name = "operand", n, slot if keeps else None
                room, stack = stacking.buffer(
                    array, array.dtype, workspace, name, False
                )
                formulas.copy(room, array, workspace, step.compiled)
            kept[slot, n] = stack
        return kept[slot, n]

    def _without_matrices(
        self,
        slot: int,
        step: Instruction,
        arrays: list[Any],
        here: Box,
        out: np.ndarray,
    ) -> None:
        result = tuple(range(out.ndim))
        if step.kernel == "cross":
            assert step.component is not None
            given = (arrays, step.terms, out, result)
            plain_loops.cross(
                *given, step.component, self._workspace, _is_compiled(step)
            )
        elif step.kernel == "sparse":
            kept = self._kept.setdefault(step.slots[0], {})
            if (slot, 0) not in kept:
                kept[slot, 0] = arrays[0].along(
                    step.terms[0], out.dtype, step.conjugate
                )
            spans = (here[x] for x in step.value.labels + step.reduced)
            size = [stop - start for start, stop in spans]
            sparse.contract([kept[slot, 0], *arrays[1:]], step.terms, out, result, size)
        else:
            plain_loops.loop(arrays, step.terms, out, result)


def _is_compiled(step: Instruction) -> bool:
    return step.compiled and compiler() is not None
