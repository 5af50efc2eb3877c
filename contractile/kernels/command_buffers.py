"""Native calls, captured so that a loop can replay them without Python.

A captured address is a constant plus a register, which says how far the array's slice
has moved since. ``llvm.replay`` gives the form of a command buffer, and replays it.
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
        interrupts.check()  # An interrupted call leaves its output unfinished.


class Queue:
    """Receives native calls. This base class makes each call immediately."""

    defers = False

    def call(
        self,
        function: Native,
        given: list[int],
        origins: Sequence[int],
        counts: bool = False,
    ) -> None:
        """Call a native function with the argument words ``given``.

        The words are a flag, the array addresses that ``origins`` also lists, a flat
        index if ``counts`` is true, and then the function's other arguments.
        """
        function(array("q", given))


AT_ONCE = Queue()


class Commands(Queue):
    """Collects one step's calls, which run only once submitted to a recorder."""

    defers = True

    def __init__(self) -> None:
        self.calls: list[tuple[Native, array[int], Sequence[int], bool]] = []

    def call(
        self,
        function: Native,
        given: list[int],
        origins: Sequence[int],
        counts: bool = False,
    ) -> None:
        self.calls.append((function, array("q", given), origins, counts))


class NeedsPythonError(Exception):
    """A step cannot be encoded as native calls alone, and must be interpreted."""


class Moving(NamedTuple):
    """An address, or a flat index, that changes from slice to slice."""

    register: int
    """The number of the register that tracks the change, from 1."""
    strides: Mapping[Label, int]


class Capture:
    """Records the native calls of a stretch of work, for replay."""

    def __init__(self) -> None:
        self.calls, self.words = 0, array("q")
        self.strides: dict[int, Mapping[Label, int]] = {}
        self.whole = True
        """Whether the calls are all that the work did, so that replay is valid."""

    def enter(self, function: Native, changes: list[int], given: array[int]) -> None:
        self.calls += 1
        self.words.extend([function.address, len(changes), len(given), *changes])
        self.words.extend(given)

    def loop(self, moves: Mapping[int, int], first: int, stop: int) -> array[int]:
        """Build a command buffer for iterations ``first`` to ``stop`` of a loop.

        The captured calls are iteration 0. ``moves`` has each register's step.
        """
        pairs = [x for pair in moves.items() if pair[1] for x in pair]
        header = [0, first, stop, len(pairs), self.calls, interrupts.current().address]
        return array("q", header + pairs) + self.words


class Recorder:
    """Runs a task's encoded calls, and adds them to any open capture.

    Calls are deferred until something else must be done. Python's own code and data
    then stay in the cache, and the GIL is released once for many calls. Only the slice
    loop has a recorder: no kernel sees one.
    """

    def __init__(
        self, replayer: Native | None, is_fixed: Callable[[int], bool]
    ) -> None:
        """Make a recorder. ``is_fixed`` tells the addresses that never move."""
        self.replayer, self._is_fixed = replayer, is_fixed
        self._captures: list[Capture] = []
        self._waiting, self._registers = Capture(), 1
        self.saved: dict[Hashable, tuple[Capture, Any]] = {}
        """The valid captures, each with its arrays' positions when it was made."""

    @property
    def recording(self) -> bool:
        """Whether a capture is open, and can still be replayed."""
        return bool(self._captures) and self._captures[-1].whole

    def submit(
        self,
        commands: Commands,
        moving: Mapping[int, Moving | None],
        index: Moving | None,
    ) -> None:
        """Queue a step's calls, and record them in any open capture.

        ``moving`` maps the address of each array that moves to how it moves, or to None
        if several arrays share that address. ``index`` is how the step's flat index
        moves.
        """
        for function, given, origins, counts in commands.calls:
            if self.recording:
                self._record(
                    function, given, origins, moving, index if counts else None
                )
            self._waiting.enter(function, [], given)
        if self._waiting.calls >= _MOST_WAITING:
            self.flush()

    def invalidate(self) -> None:
        """Flush deferred calls and invalidate open captures, before Python works."""
        self.flush()
        self._abandon()

    def forget(self) -> None:
        """Invalidate the saved captures too, since a buffer is about to be freed."""
        self.invalidate()
        self.saved.clear()

    def flush(self) -> None:
        """Run the deferred calls."""
        if self._waiting.calls:
            assert self.replayer is not None
            command_buffer, self._waiting = self._waiting.loop({}, 0, 1), Capture()
            registers = array("q", [0]) * self._registers
            command_buffer[0] = registers[0] = registers.buffer_info()[0]
            self.replayer(command_buffer)

    def _record(
        self,
        function: Native,
        given: array[int],
        origins: Sequence[int],
        known: Mapping[int, Moving | None],
        index: Moving | None,
    ) -> None:
        if not all(known[x] if x in known else self._is_fixed(x) for x in origins):
            self._abandon()
            return
        changes: list[int] = []
        for place, moving in enumerate([*map(known.get, origins), index], 1):
            if moving is not None:
                register, strides = moving
                changes += [place, register, given[place]]
                self._registers = max(self._registers, register + 1)
                for each in self._captures:  # An array's blocks may differ in strides.
                    each.whole &= each.strides.setdefault(register, strides) == strides
        self._captures[-1].enter(function, changes, given)

    def _abandon(self) -> None:
        for capture in self._captures:
            capture.whole = False

    @contextmanager
    def capture(self) -> Iterator[Capture]:
        """Open a capture. Only ``replay`` adds its calls to the enclosing capture."""
        self._captures.append(capture := Capture())
        try:
            yield capture
        finally:
            self._captures.pop()

    def replay(self, capture: Capture, moves: Mapping[int, int], count: int) -> None:
        """Finish a loop of ``count`` iterations, the first of which was captured."""
        assert self.replayer is not None
        own = [0, 0, 0]  # Register 0 holds the registers' address.
        self._waiting.enter(self.replayer, own, capture.loop(moves, 1, count))
        if self.recording:
            self._captures[-1].enter(self.replayer, own, capture.loop(moves, 0, count))
