"""The unrolled loop: a recipe's steps, run on one cache-sized slice after another."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import pairwise, product
from typing import Any

import numpy as np

from contractile.contraction import Region, Term
from contractile.kernels import sparse, special
from contractile.kernels.copying import copy
from contractile.kernels.exact import multiply_exactly
from contractile.kernels.matrices import Stacking, multiply
from contractile.kernels.workspace import Workspace
from contractile.recipe import Box, Cut, Recipe, Step

Fetch = Callable[[Region], Any]
"""Gives a region of an operand's bare term: an array, or sparse ``Entries``."""


class SliceLoop:
    """Runs a recipe for one task, keeping its buffers from one box to the next."""

    def __init__(self, recipe: Recipe, workspace: Workspace) -> None:
        self._recipe = recipe
        self._workspace = workspace
        self._terms = (*recipe.terms, *(step.result for step in recipe.steps))
        self._stackings = [self._stack(step) for step in recipe.steps]
        # A slot's value changes only with the labels that it was made from.
        self._made_from = list(recipe.terms)
        for step in recipe.steps:
            labels = (label for slot in step.slots for label in self._made_from[slot])
            self._made_from.append(tuple(dict.fromkeys(labels)))
        self._keys: list[Region | None] = []
        self._values: list[Any] = []
        self._stacks: dict[int, np.ndarray] = {}

    def run(
        self, fetches: Sequence[Fetch], box: Box, out: np.ndarray, *, add: bool
    ) -> None:
        """Write or add the work in ``box`` into ``out``, its part of the output."""
        recipe = self._recipe
        self._keys = [None] * len(self._terms)
        self._values = [None] * len(self._terms)
        labels = [cut.label for cut in recipe.cuts]
        summed = [label for label in labels if label not in recipe.output]
        last = len(self._terms) - 1
        for spans in product(*(_spans(cut, *box[cut.label]) for cut in recipe.cuts)):
            here = dict(zip(labels, spans, strict=True))
            for slot in range(last):
                self._refresh(slot, fetches, here)
            index: list[Any] = [
                slice(here[x][0] - box[x][0], here[x][1] - box[x][0])
                for x in recipe.output
            ]
            later = any(here[label][0] != box[label][0] for label in summed)
            self._step(last, here, out[(*index, ...)], add=add or later)

    def _refresh(self, slot: int, fetches: Sequence[Fetch], here: Box) -> None:
        key = tuple([here[label] for label in self._made_from[slot]])
        if key == self._keys[slot]:
            return
        self._keys[slot] = key
        self._stacks.pop(slot, None)
        if slot < len(fetches):
            self._values[slot] = None  # dropped before its successor is made
            self._values[slot] = self._operand(slot, fetches[slot], key)
        else:
            shape = tuple([here[x][1] - here[x][0] for x in self._terms[slot]])
            if self._values[slot] is None or self._values[slot].shape != shape:
                self._values[slot] = self._workspace.take(
                    slot, shape, self._recipe.dtype
                )
            self._step(slot, here, self._values[slot], add=False)

    def _operand(self, slot: int, fetch: Fetch, region: Region) -> Any:
        recipe = self._recipe
        twin, conjugate = recipe.twins[slot], slot in recipe.conjugate
        if (
            twin != slot
            and self._keys[twin] == region
            and conjugate == (twin in recipe.conjugate)
        ):
            self._keys[slot] = None  # borrowed: the twin may refill its buffer
            return self._values[twin]
        value = fetch(region)
        if isinstance(value, sparse.Entries):
            values = value.values.astype(recipe.casts[slot], copy=False)
            values = values.astype(recipe.dtype, copy=False)
            value.values = values.conj() if conjugate else values
            return value
        for stage, dtype in enumerate((recipe.casts[slot], recipe.dtype)):
            if value.dtype != dtype:
                cast = self._workspace.like(("cast", stage, slot), value, dtype)
                np.copyto(cast, value, casting="unsafe")
                value = cast
        if conjugate:
            room = self._workspace.like(("conjugate", slot), value, value.dtype)
            value = np.conjugate(value, out=room)
        return value

    def _step(self, slot: int, here: Box, out: np.ndarray, *, add: bool) -> None:
        number = slot - len(self._recipe.terms)
        step, stackings = self._recipe.steps[number], self._stackings[number]
        if stackings is None:
            room = self._workspace.like("sum", out, out.dtype) if add else out
            self._without_matrices(step, here, room)
        else:
            stack = None if add else stackings[2].view(out)
            room = out
            if stack is None:
                room, stack = stackings[2].buffer(
                    out, self._workspace, ("out", slot), padded=True
                )
            a, b = (self._read(step.slots[i], stackings[i]) for i in (0, 1))
            if step.kernel == "tiny":
                special.tiny(a, b, stack, self._recipe.compiled)
            elif out.dtype.kind in "biu":
                multiply_exactly(a, b, stack, self._workspace)
            else:
                multiply(a, b, stack)
        if room is not out:
            copy(out, room, add=add)

    def _read(self, slot: int, stacking: Stacking) -> np.ndarray:
        if slot not in self._stacks:
            value = self._values[slot]
            self._stacks[slot] = stacking.read(value, self._workspace, ("in", slot))
        return self._stacks[slot]

    def _without_matrices(self, step: Step, here: Box, out: np.ndarray) -> None:
        recipe, workspace = self._recipe, self._workspace
        arrays = [self._values[slot] for slot in step.slots]
        terms = [self._terms[slot] for slot in step.slots]
        given = (arrays, terms, out, step.result)
        if step.kernel == "cross":
            assert recipe.component is not None
            special.cross(*given, recipe.component, workspace, recipe.compiled)
        elif step.kernel == "skipna":
            special.skipna(*given, workspace, recipe.compiled)
        elif step.kernel == "sparse":
            sparse.contract(*given, {x: stop - at for x, (at, stop) in here.items()})
        else:
            special.loop(*given)

    def _stack(self, step: Step) -> tuple[Stacking, Stacking, Stacking] | None:
        if (groups := step.matrices) is None:
            return None
        terms: list[Term] = [self._terms[slot] for slot in step.slots]
        return (
            Stacking(terms[0], groups.loops, groups.rows, groups.inner),
            Stacking(terms[1], groups.loops, groups.inner, groups.columns),
            Stacking(step.result, groups.loops, groups.rows, groups.columns),
        )


def _spans(cut: Cut, start: int, stop: int) -> list[tuple[int, int]]:
    """Even slices of at most the cut's length, none crossing an edge."""
    inside = cut.edges[bisect_right(cut.edges, start) : bisect_left(cut.edges, stop)]
    spans: list[tuple[int, int]] = []
    for low, high in pairwise((start, *inside, stop)):
        count = -(-(high - low) // cut.length)
        # Rounded up, so that the first slice sizes the buffers for all.
        marks = [low - (-(high - low) * i // count) for i in range(count + 1)]
        spans += pairwise(marks)
    return spans
