"""Runs a recipe's steps on one cache-sized slice after another.

Each step is either encoded whole as native calls, which can be captured and replayed,
or is interpreted. Before it interprets anything, this loop flushes the deferred calls
and invalidates its captures, so no kernel has to remember to do so.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from contractile.contraction import Region, Shape
from contractile.ir.reducers import Sum
from contractile.kernels import interrupts
from contractile.kernels.base import InFile, Kernel
from contractile.kernels.calls import Call, Derived
from contractile.kernels.command_buffers import (
    Commands,
    Moving,
    NeedsPythonError,
    Recorder,
)
from contractile.kernels.executor import Executor
from contractile.kernels.iterations import Anchors, Iterations
from contractile.kernels.workspace import Workspace
from contractile.recipe import Box, Instruction, Read, Recipe

_SUM = Sum()
# A step's registers are for the arrays of its state, and last for its flat index.
_REGISTERS = 4

State = tuple[np.ndarray, ...]
Fetch = Callable[[Read, Box], Any]
"""Gives a slice of an input: a bare array, a ``SparseSlice``, a place ``InFile``, or
None for a view that would lie in several blocks."""


class TileState(NamedTuple):
    """Holds a task's progress on one result: a reducer's state, or values."""

    state: Any
    origin: Shape
    """The position of the state's first element along each axis."""


class SliceLoop:
    """Runs a recipe on one thread, keeping its buffers from one panel to the next."""

    def __init__(self, recipe: Recipe, workspace: Workspace) -> None:
        self._recipe, self.workspace = recipe, workspace
        self._interrupt_flag = array("b", [0])
        self._keys: list[Region | None] = []
        self._values: list[Any] = []
        self._here: Box = {label: (0, n) for label, n in recipe.size.items()}
        self._everything = dict(self._here)
        self._recorder = Recorder(recipe.backend.replayer(), workspace.holds)
        workspace.before_freeing.append(self._recorder.forget)
        self._streamed: set[int] = set()
        """The read steps whose ``fetch`` has returned an `InFile`."""
        self._derived: Derived = {}
        self._calls = {
            slot: (
                step.kernel if self._recorder.replayer else step.kernel.stand_in(),
                Call(recipe, slot, self._here, workspace, self._derived),
            )
            for slot, step in enumerate(recipe.steps)
            if isinstance(step, Instruction)
        }
        # A twin's value is reused only in some iterations, which rules out replay.
        alike = all(x.value.twin is None for x in recipe.steps)
        replays = alike and self._recorder.replayer is not None
        self._iterations = Iterations(self._here, self._recorder if replays else None)
        outer = [cut.label for cut in recipe.cuts]
        self._lacking = {
            slot: [x for x in outer if x not in step.value.labels + step.reduced]
            for slot, step in enumerate(recipe.steps)
            if isinstance(step, Instruction) and step.accumulator is not None
        }

    @property
    def can_replay(self) -> bool:
        """Whether some whole panel has been captured."""
        return bool(self._recorder.saved)

    @contextmanager
    def for_one_task(self) -> Iterator[None]:
        """Run a task's panels in this block, so that later tasks can replay them."""
        with interrupts.current().through(self._interrupt_flag):
            yield
        self._values = []
        self._derived.clear()

    def run(
        self, fetch: Fetch, box: Box, out: Sequence[TileState], *, add: bool
    ) -> None:
        """Write or add a panel's work into the states."""
        self._run(fetch, box, out, add)

    def run_epilogue(self, fetch: Fetch, box: Box, out: TileState) -> None:
        self._run(fetch, box, [out], False)

    def _run(self, fetch: Fetch, box: Box, out: Sequence[TileState], add: bool) -> None:
        recipe = self._recipe
        self._keys = [None] * len(recipe.steps)
        self._values = [None] * len(recipe.steps)

        def work() -> None:
            for slot in recipe.body:
                if slot in self._lacking:
                    self._accumulator(slot, box, out, add)
                else:
                    self._refresh(slot, fetch)

        anchors = partial(self._anchors, fetch, self._everything | box, out)
        firsts = [box[x][0] == 0 for each in self._lacking.values() for x in each]
        self._iterations.whole(recipe.cuts, box, work, (add, *firsts), anchors)
        self._recorder.flush()
        for kernel, call in self._calls.values():
            kernel.check(call)

    def _accumulator(
        self, slot: int, box: Box, out: Sequence[TileState], add: bool
    ) -> None:
        step, here = self._recipe.steps[slot], self._here
        assert isinstance(step, Instruction) and step.accumulator is not None
        if any(here[label][0] for label in self._lacking[slot]):
            return  # The first slice along a label that it lacks did all the work.
        state = out[step.accumulator].state
        if not step.kernel.gathers:
            state = _part(out[step.accumulator], step, here)
            self._values[slot] = state[0]
            self._derived.pop(slot, None)
        add = add or any(here[x][0] != box[x][0] for x in step.reduced)
        self._step(slot, state, add)

    def _refresh(self, slot: int, fetch: Fetch) -> None:
        step, here = self._recipe.steps[slot], self._here
        value = step.value
        key = tuple([here[label] for label in value.depends])
        if key == self._keys[slot]:
            return
        self._derived.pop(slot, None)
        if value.twin is not None and self._is_like(slot, value.twin):
            self._keys[slot] = None  # The twin may refill the borrowed buffer.
            self._values[slot] = self._values[value.twin]
            return
        self._keys[slot] = key
        if isinstance(step, Read):
            return self._read(slot, step, fetch)
        room = self._room(slot)
        if not step.parts:
            return self._into(slot, fetch, (room,))
        reducer = step.reducer or _SUM
        shape = room.shape[: room.ndim - (reducer.extra > (1,))]
        state = tuple(
            self.workspace.take(("state", slot, n), shape + extra, dtype)
            for n, (dtype, extra) in enumerate(step.parts)
        )
        self._into(slot, fetch, state)
        final = room[..., None] if reducer.extra == (1,) else room
        kernel, _ = self._calls[slot]
        if commands := self._perform(kernel, lambda x: x.finish(reducer, state, final)):
            self._recorder.submit(commands, {}, None)
        self._values[slot] = room

    def _read(self, slot: int, step: Read, fetch: Fetch) -> None:
        self._values[slot] = None  # Free the old slice before fetching the next.
        buffered = step.value.buffer is not None
        if buffered and slot not in self._streamed:
            self._recorder.flush()  # Python may fill a buffer that deferred calls read.
        if not isinstance(found := fetch(step, self._here), InFile):
            self._values[slot] = found
            if buffered:
                self._recorder.invalidate()
            return
        self._streamed.add(slot)
        self._values[slot] = room = self._room(slot)
        self._recipe.backend.read_slice(found, room, commands := Commands())
        (address, file), (_, offset) = self._in_file(slot, found)
        self._recorder.submit(commands, {address: file}, offset)

    def _in_file(self, slot: int, place: InFile) -> list[tuple[int, Moving]]:
        """Return the two words of a read that move: its file's, and its offset."""
        strides = zip(self._recipe.steps[slot].value.labels, place.strides, strict=True)
        return [
            (place.file.buffer_info()[0], Moving(slot * _REGISTERS + 1, {})),
            (place.offset, Moving((slot + 1) * _REGISTERS, dict(strides))),
        ]

    def _is_like(self, slot: int, twin: int) -> bool:
        steps, here = self._recipe.steps, self._here
        pairs = zip(steps[slot].value.labels, steps[twin].value.labels, strict=True)
        return all(here[ours] == here[theirs] for ours, theirs in pairs)

    def _room(self, slot: int) -> np.ndarray:
        value, here = self._recipe.steps[slot].value, self._here
        shape = tuple([here[x][1] - here[x][0] for x in value.labels])
        name = ("value", value.buffer)
        return self.workspace.take(name, shape, value.dtype, value.order)

    def _into(self, slot: int, fetch: Fetch, state: State) -> None:
        """Run all of a step, with its own loops, overwriting the state."""
        step = self._recipe.steps[slot]
        assert isinstance(step, Instruction)
        self._values[slot] = state[0]
        self._derived.pop(slot, None)
        if not step.loops:
            return self._step(slot, state, False)
        for each in step.body:
            self._keys[each] = None

        def work() -> None:
            for each in step.body:
                self._refresh(each, fetch)
            self._step(slot, state, any(self._here[x.label][0] for x in step.loops))

        return self._iterations.each(step.loops, self._everything, work)

    def _step(self, slot: int, state: Any, add: bool) -> None:
        interrupts.check()
        kernel, call = self._calls[slot]
        call.arrays = [self._values[n] for n in call.step.slots]
        call.state, call.add = state, add

        def work(executor: Executor) -> None:
            call.executor = executor
            try:
                kernel.run(call)
            except NeedsPythonError:
                # The calls that would fill the derived arrays are discarded.
                call.forget_derived()
                raise

        if commands := self._perform(kernel, work):
            self._recorder.submit(commands, *self._movements(slot, state))
        call.arrays = call.state = ()  # Do not keep the slices' memory alive.

    def _perform(
        self, kernel: Kernel, work: Callable[[Executor], None]
    ) -> Commands | None:
        """Encode work as native calls, or else run it now and return None."""
        backend = self._recipe.backend
        if not kernel.replayable:
            backend = backend.fallback
        elif (commands := backend.encode(work, self.workspace)) is not None:
            return commands
        self._recorder.invalidate()
        work(backend.executor(self.workspace))
        return None

    def _movements(
        self, slot: int, state: Any
    ) -> tuple[dict[int, Moving | None], Moving | None]:
        """Return how a step's arrays, and its flat index, move with the slice."""
        if not self._recorder.recording:
            return {}, None
        steps, step = self._recipe.steps, self._calls[slot][1].step
        arrays = [(n, 0, self._values[n]) for n in step.slots]
        arrays += [(slot, n, part) for n, part in enumerate(state)]
        found: dict[int, Moving | None] = {}
        for owner, number, values in arrays:
            if steps[owner].value.buffer is None:
                address, moving = self._moving(owner, number, values)
                found[address] = (
                    moving if found.get(address, moving) == moving else None
                )
        return found, self._index(slot, step)

    def _moving(self, slot: int, number: int, view: np.ndarray) -> tuple[int, Moving]:
        strides = zip(self._recipe.steps[slot].value.labels, view.strides, strict=False)
        return view.ctypes.data, Moving(slot * _REGISTERS + number + 1, dict(strides))

    def _index(self, slot: int, step: Instruction) -> Moving | None:
        if step.function is not None:
            axis = step.function.counted_axis
            if axis is None or (place := step.node_axes[-1][axis]) is None:
                return None
            return Moving((slot + 1) * _REGISTERS, {step.value.labels[place]: 1})
        if step.reducer is None or not (
            step.reducer.needs_indices or step.reducer.extra
        ):
            return None
        sizes = [self._recipe.size[label] for label in step.reduced]
        weights = {x: prod(sizes[n + 1 :]) for n, x in enumerate(step.reduced)}
        return Moving((slot + 1) * _REGISTERS, weights)

    def _anchors(
        self, fetch: Fetch, box: Box, out: Sequence[TileState]
    ) -> Anchors | None:
        found: list[tuple[int, Moving]] = []
        for slot, step in enumerate(self._recipe.steps):
            if isinstance(step, Read):
                if step.entries:  # No call that reads a sparse slice is captured.
                    continue
                if step.value.buffer is None:
                    if (view := fetch(step, box)) is None:
                        return None
                    found.append(self._moving(slot, 0, view))
                # If a capture is valid, this fetch gives an InFile.
                elif step.streamed:
                    found += self._in_file(slot, fetch(step, box))
                continue
            if step.accumulator is not None:
                state = _part(out[step.accumulator], step, box)
                found += [self._moving(slot, n, x) for n, x in enumerate(state)]
            if (index := self._index(slot, step)) is not None:
                first = sum(box[x][0] * n for x, n in index.strides.items())
                found.append((first, index))
        return {register: (value, strides) for value, (register, strides) in found}


def _part(total: TileState, step: Instruction, box: Box) -> State:
    spans = zip(step.value.labels, total.origin, strict=False)
    index = (*[slice(box[x][0] - at, box[x][1] - at) for x, at in spans], ...)
    return tuple([part[index] for part in total.state])
