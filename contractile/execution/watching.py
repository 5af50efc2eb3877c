"""What a job's tasks and its driver tell each other, in each process that runs them."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import psutil

from contractile.runtime.tiles import Watch

_WAIT_SECONDS = 0.002


class Report(NamedTuple):
    running: int
    flops: float
    peak: int
    """The most resident bytes at the end of a panel, counted as the promise counts."""


@dataclass
class _State:
    running: int = 0
    flops: float = 0.0
    peak: int = 0
    idle: int | None = None
    """Resident bytes before the first task, and those of the results since."""
    stopping: bool = False
    turns: dict[str, threading.Semaphore] = field(default_factory=dict)
    unfetched: dict[str, set[object]] = field(default_factory=dict)
    """For each worker in the process, the keys of tiles that it makes or holds."""
    lock: threading.Lock = field(default_factory=threading.Lock)


_LOOKUP = threading.Lock()


@lru_cache(256)
def _states(job: str) -> _State:
    return _State()


def _state(job: str) -> _State:
    with _LOOKUP:  # or two first callers would each make their own
        return _states(job)


@dataclass(frozen=True)
class JobWatch(Watch):
    job: str
    interval: float
    measuring: bool = False
    at_once: int | None = None
    """The tasks that a worker may run together, if fewer than it has threads."""

    @contextmanager
    def running(self) -> Iterator[None]:
        state = _state(self.job)
        with self._turn(state):
            with state.lock:
                state.running += 1
                if self.measuring and state.idle is None:
                    state.idle = _resident()
            try:
                yield
            finally:
                with state.lock:
                    state.running -= 1

    def _turn(self, state: _State) -> AbstractContextManager[object]:
        if self.at_once is None:
            return nullcontext()
        from distributed import get_worker

        with state.lock:
            turns = threading.Semaphore(self.at_once)
            return state.turns.setdefault(get_worker().address, turns)

    def await_room(self, hold: bool) -> None:
        """Dask counts tasks, not bytes, and would let tiles pile up for the driver.

        Each thread may have one tile waiting while it computes the next.
        """
        from distributed import get_worker

        worker, state = get_worker(), _state(self.job)
        while not state.stopping:
            with state.lock:
                keys = state.unfetched.setdefault(worker.address, set())
                keys -= {key for key in keys if key not in worker.state.tasks}
                if len(keys) < 2 * (self.at_once or worker.state.nthreads):
                    if hold:
                        keys.add(worker.get_current_task())
                    return
            time.sleep(_WAIT_SECONDS)

    def hold(self) -> None:
        from distributed import get_worker

        worker, state = get_worker(), _state(self.job)
        with state.lock:
            keys = state.unfetched.setdefault(worker.address, set())
            keys.add(worker.get_current_task())

    def advance(self, flops: float, returned: int = 0) -> None:
        if self.measuring:
            state, resident = _state(self.job), _resident()
            with state.lock:
                state.flops += flops
                state.idle = (state.idle or 0) + returned
                state.peak = max(state.peak, resident - state.idle)

    def stopping(self) -> bool:
        return _state(self.job).stopping


def _resident() -> int:
    return psutil.Process().memory_info().rss


def report(job: str, stop: bool = False) -> Report:
    """This process's part in a job, whose tasks here are first told to ``stop``."""
    state = _state(job)
    state.stopping |= stop
    return Report(state.running, state.flops, state.peak)
