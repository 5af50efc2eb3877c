"""Calls of compiled code, recorded so that a loop can repeat them without Python.

A recorded address is a constant plus a register, which says how far the array's slice
has moved since. ``generated.playing`` gives the form of a tape, and plays it.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from contractile.contraction import Label


class Native(NamedTuple):
    """A compiled function of one array of 64-bit integers."""

    address: int
    function: Callable[[int], None]

    def __call__(self, given: array[int]) -> None:
        self.function(given.buffer_info()[0])


class Moving(NamedTuple):
    """An address, or a flat index, that changes from slice to slice."""

    register: int
    """From 1."""
    strides: Mapping[Label, int]


class Take:
    """The calls of some stretch of work."""

    def __init__(self) -> None:
        self.calls, self.words = 0, array("q")
        self.strides: dict[int, Mapping[Label, int]] = {}
        self.whole = True
        """Whether those calls are all that the stretch did."""

    def enter(self, function: Native, changes: list[int], given: array[int]) -> None:
        self.calls += 1
        self.words.extend([function.address, len(changes), len(given), *changes])
        self.words.extend(given)

    def loop(self, moves: Mapping[int, int], first: int, stop: int) -> array[int]:
        """A tape for some turns of a loop, whose turn 0 this was."""
        pairs = [x for pair in moves.items() if pair[1] for x in pair]
        return array("q", [0, first, stop, len(pairs), self.calls, *pairs]) + self.words


class Recorder:
    """Makes a task's calls, and records them while there is a take."""

    def __init__(self, is_fixed: Callable[[int], bool]) -> None:
        self._is_fixed = is_fixed
        self._takes: list[Take] = []
        self._moving: Mapping[int, Moving | None] = {}
        self._index: Moving | None = None
        self.saved: dict[Hashable, tuple[Take, Any]] = {}
        """Whole takes, each with where its arrays lay."""

    @property
    def recording(self) -> bool:
        """Whatever spoils a take spoils those around it."""
        return bool(self._takes) and self._takes[-1].whole

    def spoil(self) -> None:
        """Something was done that a tape would leave out."""
        for take in self._takes:
            take.whole = False

    def forget(self) -> None:
        """An array that was fixed has gone."""
        self.spoil()
        self.saved.clear()

    def expect(self, moving: Mapping[int, Moving | None], index: Moving | None) -> None:
        """The next calls' arrays, by address. None is an address that several have."""
        self._moving, self._index = moving, index

    def call(
        self,
        function: Native,
        given: list[int],
        origins: Sequence[int],
        counts: bool = False,
    ) -> None:
        """``given`` is a flag, an address in each of the arrays that begin at
        ``origins``, a flat index if the function ``counts``, and so on."""
        words = array("q", given)
        function(words)
        if not self.recording:
            return None
        known = self._moving
        if not all(known[x] if x in known else self._is_fixed(x) for x in origins):
            return self.spoil()
        changes: list[int] = []
        each = [*map(known.get, origins), self._index if counts else None]
        for place, moving in enumerate(each, 1):
            if moving is not None:
                register, strides = moving
                changes += [place, register, given[place]]
                for take in self._takes:  # An array's blocks may differ in strides.
                    take.whole &= take.strides.setdefault(register, strides) == strides
        return self._takes[-1].enter(function, changes, words)

    @contextmanager
    def take(self) -> Iterator[Take]:
        """If it is whole, only ``repeat`` puts its calls into the take around it."""
        self._takes.append(take := Take())
        try:
            yield take
        finally:
            self._takes.pop()

    def repeat(
        self, player: Native, take: Take, label: Label, length: int, turns: int
    ) -> None:
        """Finish a loop along a label, whose first turn was the take."""
        moves = {n: x.get(label, 0) * length for n, x in take.strides.items()}
        play(player, take, moves, turns)
        if self.recording:
            self._takes[-1].enter(player, [0, 0, 0], take.loop(moves, 0, turns))


def play(player: Native, take: Take, moves: Mapping[int, int], turns: int) -> None:
    """All turns but the first, which was the take. Register 0 holds their address."""
    registers = array("q", [0]) * (1 + max(moves, default=0))
    tape = take.loop(moves, 1, turns)
    tape[0] = registers[0] = registers.buffer_info()[0]
    player(tape)
