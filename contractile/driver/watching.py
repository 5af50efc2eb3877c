"""What a job's tasks and its driver tell each other, in each process that runs them."""

from __future__ import annotations

import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import psutil

from contractile.kernels.interrupts import Interrupt
from contractile.worker.tiles import Watch

_WAIT_SECONDS = 0.002
# Asking for the resident memory holds the GIL for as long as a small panel takes.
_SAMPLE_SECONDS = 0.2
# After a stop, tasks have this long to finish their panels before they are interrupted.
_GRACE_SECONDS = 0.3


class Report(NamedTuple):
    running: int
    flops: float
    peak: int
    """The most resident bytes seen between panels, counted as the promise counts."""


@dataclass
class _State:
    flops: float = 0.0
    peak: int = 0
    idle: int | None = None
    """Resident bytes before the first task, and those of the results since."""
    due: float = 0.0
    """When they are next measured."""
    stopping: bool = False
    interrupts: set[Interrupt] = field(default_factory=set)
    """One for each task that is running."""
    busy: Counter[str] = field(default_factory=Counter)
    """For each worker in the process, the threads that its tasks hold."""
    unfetched: dict[str, set[object]] = field(default_factory=dict)
    """For each worker in the process, the keys of tiles that it makes or holds."""
    lock: threading.Condition = field(default_factory=threading.Condition)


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
    threads: int = 1
    """Those that the plan counts on in each worker, which may have more."""
    distributed: bool = False
    spare_bytes: int = 0

    @contextmanager
    def running(self, threads: int) -> Iterator[None]:
        state, worker, interrupt = _state(self.job), self._worker(), Interrupt()
        with state.lock:
            state.lock.wait_for(lambda: state.busy[worker] + threads <= self.threads)
            state.busy[worker] += threads
            state.interrupts.add(interrupt)
            if self.measuring and state.idle is None:
                state.idle = _resident()
        try:
            with interrupt.heeded():
                yield
        finally:
            with state.lock:
                state.busy[worker] -= threads
                state.interrupts.remove(interrupt)
                state.lock.notify_all()

    def _worker(self) -> str:
        if not self.distributed:
            return ""
        from distributed import get_worker

        return get_worker().address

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
                if len(keys) < 2 * min(self.threads, worker.state.nthreads):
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
            state, now, resident = _state(self.job), time.monotonic(), 0
            if now >= state.due and (flops or state.flops):
                state.due, resident = now + _SAMPLE_SECONDS, _resident()
            with state.lock:
                state.flops += flops
                state.idle = (state.idle or 0) + returned
                state.peak = max(state.peak, resident - state.idle)

    def stopping(self) -> bool:
        return _state(self.job).stopping


def _resident() -> int:
    return _process(os.getpid()).memory_info().rss


_process = lru_cache(1)(psutil.Process)


def report(job: str, stop: bool = False) -> Report:
    """This process's part in a job, whose tasks here are first told to ``stop``."""
    state = _state(job)
    if stop and not state.stopping:
        state.stopping = True
        timer = threading.Timer(_GRACE_SECONDS, _interrupt_tasks, [state])
        timer.daemon = True
        timer.start()
    return Report(len(state.interrupts), state.flops, state.peak)


def _interrupt_tasks(state: _State) -> None:
    with state.lock:
        for interrupt in state.interrupts:
            interrupt.request()
