"""The unrolled loop: a recipe's steps, run on one cache-sized slice after another."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np

from contractile.contraction import Region, Shape
from contractile.ir import Combiner
from contractile.kernels import combiners
from contractile.kernels.calls import Kernels, State
from contractile.kernels.workspace import Workspace
from contractile.recipe import Box, Cut, Read, Recipe, Step

_SUM = Combiner("sum")

Fetch = Callable[[Read, Box], Any]
"""Gives a slice of an input: a bare array, or sparse ``Entries``."""


class Total(NamedTuple):
    """What a task has made so far of one result: a combiner's state, or values."""

    state: Any
    origin: Shape
    """Where it begins along each of its axes."""


class SliceLoop:
    """Runs a recipe for one task, keeping its buffers from one box to the next."""

    def __init__(self, recipe: Recipe, workspace: Workspace) -> None:
        self._recipe, self._workspace = recipe, workspace
        self._kernels = Kernels(recipe, workspace)
        self._keys: list[Region | None] = []
        self._values: list[Any] = []
        self._rooms: dict[int, np.ndarray] = {}
        self._here: Box = {label: (0, n) for label, n in recipe.size.items()}
        outer = [cut.label for cut in recipe.cuts]
        self._lacking = {
            slot: [x for x in outer if x not in step.value.labels + step.reduced]
            for slot, step in enumerate(recipe.steps)
            if isinstance(step, Step) and step.head is not None
        }

    def run(self, fetch: Fetch, box: Box, out: Sequence[Total], *, add: bool) -> None:
        """Write or add a panel's work into the totals."""
        self._run(fetch, box, out, add)

    def run_epilogue(self, fetch: Fetch, box: Box, out: Total) -> None:
        self._run(fetch, box, [out], False)

    def _run(self, fetch: Fetch, box: Box, out: Sequence[Total], add: bool) -> None:
        recipe = self._recipe
        self._keys = [None] * len(recipe.steps)
        self._values = [None] * len(recipe.steps)
        for _ in self._slices(recipe.cuts, box):
            for slot in recipe.body:
                if slot in self._lacking:
                    self._head(slot, box, out, add)
                else:
                    self._refresh(slot, fetch)

    def _slices(self, cuts: Sequence[Cut], box: Box | None) -> Iterator[None]:
        """Move to each slice in turn, of a box or of whole labels."""
        size, labels = self._recipe.size, [cut.label for cut in cuts]
        ends = (box[x] if box is not None else (0, size[x]) for x in labels)
        for spans in product(*map(_spans, cuts, ends)):
            self._here.update(zip(labels, spans, strict=True))
            yield

    def _head(self, slot: int, box: Box, out: Sequence[Total], add: bool) -> None:
        step, here = self._recipe.steps[slot], self._here
        assert isinstance(step, Step) and step.head is not None
        if any(here[label][0] for label in self._lacking[slot]):
            return  # The first slice along that label has brought all that there is.
        state, origin = out[step.head]
        if step.kernel != "select":
            spans = zip(step.value.labels, origin, strict=False)
            index = (*[slice(here[x][0] - at, here[x][1] - at) for x, at in spans], ...)
            state = tuple([part[index] for part in state])
            self._values[slot] = state[0]
            self._kernels.forget(slot)
        add = add or any(here[x][0] != box[x][0] for x in step.reduced)
        self._step(slot, state, add)

    def _refresh(self, slot: int, fetch: Fetch) -> None:
        step, here = self._recipe.steps[slot], self._here
        value = step.value
        key = tuple([here[label] for label in value.depends])
        if key == self._keys[slot]:
            return
        self._kernels.forget(slot)
        if value.twin is not None and self._is_like(slot, value.twin):
            self._keys[slot] = None  # borrowed: the twin may refill its buffer
            self._values[slot] = self._values[value.twin]
            return
        self._keys[slot] = key
        if isinstance(step, Read):
            self._values[slot] = None  # dropped before its successor is made
            self._values[slot] = fetch(step, here)
            return
        room = self._room(slot)
        if not step.parts:
            return self._into(slot, fetch, (room,))
        combiner = step.combiner or _SUM
        shape = room.shape[: room.ndim - (combiner.extra > (1,))]
        state = tuple(
            self._workspace.take(("state", slot, n), shape + extra, dtype)
            for n, (dtype, extra) in enumerate(step.parts)
        )
        self._into(slot, fetch, state)
        combiners.finish(
            combiner, state, room[..., None] if combiner.extra == (1,) else room
        )
        self._values[slot] = room

    def _is_like(self, slot: int, twin: int) -> bool:
        steps, here = self._recipe.steps, self._here
        pairs = zip(steps[slot].value.labels, steps[twin].value.labels, strict=True)
        return all(here[ours] == here[theirs] for ours, theirs in pairs)

    def _room(self, slot: int) -> np.ndarray:
        value, here = self._recipe.steps[slot].value, self._here
        shape = tuple([here[x][1] - here[x][0] for x in value.labels])
        room = self._rooms.get(slot)
        if room is None or room.shape != shape:
            name = ("value", value.buffer)
            room = self._workspace.take(name, shape, value.dtype, value.order)
            self._rooms[slot] = room
        return room

    def _into(self, slot: int, fetch: Fetch, state: State) -> None:
        """All of a step, with its own loops, in place of what the state holds."""
        step = self._recipe.steps[slot]
        assert isinstance(step, Step)
        self._values[slot] = state[0]
        self._kernels.forget(slot)
        if not step.loops:
            return self._step(slot, state, False)
        for each in step.body:
            self._keys[each] = None
        for turn, _ in enumerate(self._slices(step.loops, None)):
            for each in step.body:
                self._refresh(each, fetch)
            self._step(slot, state, turn > 0)

    def _step(self, slot: int, state: Any, add: bool) -> None:
        self._kernels.run(slot, self._values, self._here, state, add)


def _spans(cut: Cut, ends: tuple[int, int]) -> list[tuple[int, int]]:
    """Even slices of at most the cut's length, none crossing an edge."""
    start, stop = ends
    inside = cut.edges[bisect_right(cut.edges, start) : bisect_left(cut.edges, stop)]
    spans: list[tuple[int, int]] = []
    for low, high in pairwise((start, *inside, stop)):
        count = -(-(high - low) // cut.length)
        # Rounded up, so that the first slice sizes the buffers for all.
        marks = [low - (-(high - low) * i // count) for i in range(count + 1)]
        spans += pairwise(marks)
    return spans
