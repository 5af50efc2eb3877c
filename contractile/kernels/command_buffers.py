"""Calls of compiled code, recorded so that a loop can repeat them without Python.

A recorded address is a constant plus a register, which says how far the array's slice
has moved since. ``generated.playing`` gives the form of a command buffer, and plays it.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from contractile.contraction import Label
from contractile.kernels import interrupts

_MOST_WAITING = 256


class Native(NamedTuple):
    """A compiled function of one array of 64-bit integers."""

    address: int
    function: Callable[[int], None]

    def __call__(self, given: array[int]) -> None:
        self.function(given.buffer_info()[0])
        interrupts.check()  # If it was interrupted, its output is unfinished.


class Moving(NamedTuple):
    """An address, or a flat index, that changes from slice to slice."""

    register: int
    """From 1."""
    strides: Mapping[Label, int]


class Capture:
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
        """A command buffer for some turns of a loop, whose turn 0 this was."""
        pairs = [x for pair in moves.items() if pair[1] for x in pair]
        header = [0, first, stop, len(pairs), self.calls, interrupts.current().address]
        return array("q", header + pairs) + self.words


class Recorder:
    """Makes a task's calls, and records them while there is a take.

    Given a replayer, it puts calls off until something else must be done. Python then
    runs while it is in the cache, and gives up the GIL once for many calls.
    """

    def __init__(self, is_fixed: Callable[[int], bool]) -> None:
        self._is_fixed = is_fixed
        self._captures: list[Capture] = []
        self._moving: Mapping[int, Moving | None] = {}
        self._index: Moving | None = None
        self._waiting, self._defers, self._registers = Capture(), False, 1
        self.replayer: Native | None = None
        self.saved: dict[Hashable, tuple[Capture, Any]] = {}
        """Whole takes, each with where its arrays lay."""

    @property
    def recording(self) -> bool:
        """Whatever invalidates a take invalidates those around it."""
        return bool(self._captures) and self._captures[-1].whole

    def expect(self, moving: Mapping[int, Moving | None], index: Moving | None) -> None:
        """A step begins. Its arrays that move are given by address, with None for an
        address that several have."""
        self._moving, self._index = moving, index
        self._defers = self.replayer is not None

    def invalidate(self) -> None:
        """To be called before a step does anything with values but ``call``."""
        self.flush()
        self._abandon()

    def forget(self) -> None:
        """An array that was fixed is about to go."""
        self.invalidate()
        self.saved.clear()

    def flush(self) -> None:
        """Make the calls that were put off, and put off no more of this step's."""
        self._defers = False
        if self._waiting.calls:
            assert self.replayer is not None
            command_buffer, self._waiting = self._waiting.loop({}, 0, 1), Capture()
            registers = array("q", [0]) * self._registers
            command_buffer[0] = registers[0] = registers.buffer_info()[0]
            self.replayer(command_buffer)

    def call(
        self,
        function: Native,
        given: list[int],
        origins: Sequence[int],
        counts: bool = False,
    ) -> None:
        """``given`` is a flag, the addresses that are ``origins``, a flat index if the
        function ``counts``, and so on."""
        words = array("q", given)
        if self.recording:
            self._record(function, words, origins, counts)
        if not self._defers:
            return function(words)
        self._waiting.enter(function, [], words)
        return self.flush() if self._waiting.calls >= _MOST_WAITING else None

    def _record(
        self, function: Native, given: array[int], origins: Sequence[int], counts: bool
    ) -> None:
        known, changes = self._moving, list[int]()
        if not all(known[x] if x in known else self._is_fixed(x) for x in origins):
            return self._abandon()
        each = [*map(known.get, origins), self._index if counts else None]
        for place, moving in enumerate(each, 1):
            if moving is not None:
                register, strides = moving
                changes += [place, register, given[place]]
                self._registers = max(self._registers, register + 1)
                for take in self._captures:  # An array's blocks may differ in strides.
                    take.whole &= take.strides.setdefault(register, strides) == strides
        return self._captures[-1].enter(function, changes, given)

    def _abandon(self) -> None:
        for take in self._captures:
            take.whole = False

    @contextmanager
    def take(self) -> Iterator[Capture]:
        """If it is whole, only ``repeat`` puts its calls into the take around it."""
        self._captures.append(take := Capture())
        try:
            yield take
        finally:
            self._captures.pop()

    def repeat(self, take: Capture, moves: Mapping[int, int], turns: int) -> None:
        """Finish a loop whose first turn was the take."""
        assert self.replayer is not None
        own = [0, 0, 0]  # Register 0 holds the registers' address.
        self._waiting.enter(self.replayer, own, take.loop(moves, 1, turns))
        if self.recording:
            self._captures[-1].enter(self.replayer, own, take.loop(moves, 0, turns))
