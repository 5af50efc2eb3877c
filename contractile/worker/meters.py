"""Measuring where a task's time goes, and how far it has come."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from math import inf
from typing import Literal, NamedTuple

from contractile.partition import Layout, Stage
from contractile.recipe import Read
from contractile.storage.base import REMOTE_SECONDS
from contractile.storage.places import arrivals

Phase = Literal["reading", "computing", "writing"]
PHASES: tuple[Phase, ...] = ("reading", "computing", "writing")


@dataclass(slots=True)
class Tally:
    """What some tasks of one stage have done so far.

    Times are in seconds of one thread, and shares are of the whole stage.
    """

    reading: float = 0.0
    """The time for which tasks waited for their panels."""
    computing: float = 0.0
    writing: float = 0.0
    fetching: float = 0.0
    """The time with a remote read under way, whether or not its task waited."""
    asked: float = 0.0
    """The share of the remote reads that has begun."""
    arrived: float = 0.0
    begun: float = 0.0
    """The share of the arithmetic that has begun."""
    computed: float = 0.0
    written: float = 0.0
    tasks: int = 0
    """Those that have ended."""
    peak: int = 0
    """The most resident bytes seen in one process, counted as the promise counts."""
    start: float = inf
    """When the first task began, by ``time.monotonic``."""
    end: float = -inf
    """The last moment at which one is known to have run."""

    @property
    def busy(self) -> float:
        return self.reading + self.computing + self.writing


_SUMMED = [x for x in Tally.__slots__ if x not in ("peak", "start", "end")]


def combined(tallies: Iterable[Tally]) -> Tally:
    total = Tally()
    for each in tallies:
        for name in _SUMMED:
            setattr(total, name, getattr(total, name) + getattr(each, name))
        total.peak = max(total.peak, each.peak)
        total.start, total.end = min(total.start, each.start), max(total.end, each.end)
    return total


class Lap(NamedTuple):
    """A stretch of time that a task spent in one phase."""

    worker: str
    phase: Phase
    threads: int
    start: float
    end: float


class Meter:
    """Is told what a task does. This base class, for a job that nobody watches, does
    nothing. Shares are of the whole stage."""

    is_on = False

    def turn_to(self, phase: Phase) -> None:
        return

    def begin(self, share: float) -> None:
        """Turn to computing a share of the arithmetic."""
        return

    def computed(self) -> None:
        """Count the share that was last begun as done."""
        return

    def written(self, share: float) -> None:
        return

    def expect(self, share: float, nbytes: int) -> None:
        """State the task's share of the remote reads, and the bytes that they give."""
        return

    def fetching(self, nbytes: int) -> AbstractContextManager[object]:
        """Follow one of those reads, on whichever thread it runs."""
        return nullcontext()


CURRENT: ContextVar[Meter] = ContextVar("meter", default=Meter())  # noqa: B039
"""The meter of the task that this thread runs."""


class TaskMeter(Meter):
    """Adds a task's times and shares to a tally, which ``lock`` guards."""

    is_on = True

    def __init__(
        self,
        tally: Tally,
        lock: threading.Condition,
        worker: str,
        threads: int,
        on_lap: Callable[[Lap], None] | None,
        on_computed: Callable[[Tally], None],
    ) -> None:
        self.tally, self._lock = tally, lock
        self._worker, self._threads = worker, threads
        self._on_lap, self._on_computed = on_lap, on_computed
        self._phase: Phase = "computing"
        self._since = time.monotonic()
        self._reads = 0
        self._share = self._byte_share = 0.0
        tally.start = min(tally.start, self._since)

    def settle(self) -> None:
        """Add the time since the last call to the tally. The caller holds the lock."""
        tally, phase, now = self.tally, self._phase, time.monotonic()
        seconds = (now - self._since) * self._threads
        setattr(tally, phase, getattr(tally, phase) + seconds)
        if self._reads:
            tally.fetching += seconds
        if self._on_lap is not None:
            self._on_lap(Lap(self._worker, phase, self._threads, self._since, now))
        self._since = tally.end = now

    def turn_to(self, phase: Phase) -> None:
        with self._lock:
            self.settle()
            self._phase = phase

    def begin(self, share: float) -> None:
        with self._lock:
            self.turn_to("computing")
            self.tally.begun += share
            self._share = share

    def computed(self) -> None:
        with self._lock:
            self.tally.computed += self._share
        self._on_computed(self.tally)

    def written(self, share: float) -> None:
        with self._lock:
            self.tally.written += share

    def expect(self, share: float, nbytes: int) -> None:
        self._byte_share = share / max(1, nbytes)

    @contextmanager
    def fetching(self, nbytes: int) -> Iterator[None]:
        left = nbytes

        def count(delivered: int) -> None:
            nonlocal left
            with self._lock:
                delivered = min(delivered, left)
                self.tally.arrived += delivered * self._byte_share
                left -= delivered

        with self._lock:
            self.settle()
            self._reads += 1
            self.tally.asked += nbytes * self._byte_share
        try:
            with arrivals.counted_by(count):
                yield
            count(left)  # Only some sources count as they go.
        finally:
            with self._lock:
                self.settle()
                self._reads -= 1


def reads_remotely(stage: Stage) -> bool:
    return any(_is_remote(x.layout) for x in stage.stage_ir.inputs)


def reads_in_kernels(stage: Stage) -> bool:
    """Tell whether a stage reads a stored input a slice at a time, and not in panels.

    A meter cannot part that reading from computing. Beside a remote input, the local
    ones do not matter.
    """
    inputs, is_remote = stage.stage_ir.inputs, reads_remotely(stage)
    reads = (x for x in stage.recipe.steps if isinstance(x, Read))
    layouts = (inputs[x.source].layout for x in reads if x.streamed or x.panel is None)
    return any(
        x.home in ("stored", "sparse") and _is_remote(x) == is_remote for x in layouts
    )


def _is_remote(layout: Layout) -> bool:
    call = layout.sparsity.call_seconds if layout.sparsity else layout.request_seconds
    return layout.concurrent or call >= REMOTE_SECONDS
