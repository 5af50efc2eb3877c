"""What a job's tasks and its driver tell each other, in each process that runs them."""

from __future__ import annotations

import os
import threading
import time
import uuid
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from functools import cached_property, lru_cache
from math import inf
from typing import Any, NamedTuple, NoReturn
from weakref import WeakValueDictionary

import psutil

from contractile.kernels import interrupts
from contractile.kernels.interrupts import Interrupt
from contractile.worker.tiles import Watch

_WAIT_SECONDS = 0.002
# Asking for the resident memory holds the GIL for as long as a small panel takes.
_SAMPLE_SECONDS = 0.2
# After a stop, tasks have this long to finish their panels before they are interrupted.
_GRACE_SECONDS = 0.3
# Those that would lose their totals by an interrupt have this long.
_FINISHING_SECONDS = 1.5
# A task waits so long for its worker's threads before it looks for another worker. On a
# large cluster that is longer, so that the scheduler sees at most 200 of them a second.
_LEAST_PATIENCE, _PATIENCE_PER_THREAD = 0.25, 0.005
# Idle slice loops fit in what every plan allows each thread beside its buffers.
_IDLE_BYTES_PER_THREAD = 2**20


class Report(NamedTuple):
    running: int
    flops: float
    peak: int
    """The most resident bytes seen between panels, counted as the promise counts."""


@dataclass
class _State:
    """What one job's tasks in one process share."""

    flops: float = 0.0
    peak: int = 0
    idle: int | None = None
    """Resident bytes before the first task, and those of the results since."""
    due: float = 0.0
    """When they are next measured."""
    stopping: bool = False
    interrupts: set[Interrupt] = field(default_factory=set)
    """One for each task that is running."""
    finishing: set[Interrupt] = field(default_factory=set)
    """Those of tasks that would now lose their totals by an interrupt."""
    busy: Counter[str] = field(default_factory=Counter)
    """For each worker in the process, the threads that its tasks hold."""
    unfetched: dict[str, set[object]] = field(default_factory=dict)
    """For each worker in the process, the keys of tiles that it makes or holds."""
    lock: threading.Condition = field(default_factory=threading.Condition)


# A job's state lasts as long as one of its tasks or its driver is in this process. The
# latest states are kept beyond that, since a worker may be idle between a job's tasks.
_STATES: WeakValueDictionary[str, _State] = WeakValueDictionary()
_LATEST: deque[_State] = deque(maxlen=256)
_LOOKUP = threading.Lock()


def new_job_name() -> str:
    return uuid.uuid4().hex


def _state_of(job: str) -> _State:
    with _LOOKUP:
        if (state := _STATES.get(job)) is None:
            state = _STATES[job] = _State()
            _LATEST.append(state)
        return state


@dataclass(frozen=True)
class JobWatch(Watch):
    """Counts a job's work, limits its threads, and passes on a request to stop."""

    job: str
    interval: float = inf
    measuring: bool = False
    threads: int = 1
    """Those that the plan counts on in each worker, which may have more."""
    distributed: bool = False
    spare_bytes: int = 0
    all_threads: int = 1

    @cached_property
    def _state(self) -> _State:
        return _state_of(self.job)

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave the state behind, since each process has its own."""
        return JobWatch, tuple(getattr(self, each.name) for each in fields(self))

    @property
    def idle_bytes(self) -> int:
        if self.distributed:  # Each task arrives with a recipe of its own.
            return 0
        return self.threads * min(_IDLE_BYTES_PER_THREAD, self.spare_bytes // 2)

    def report(self, stop: bool = False) -> Report:
        """Report on the job's tasks in this process, or tell them to ``stop``."""
        return _report(self._state, stop)

    @contextmanager
    def running(self, threads: int, movable: bool = False) -> Iterator[None]:
        state, worker, interrupt = self._state, self._worker(), Interrupt()
        patience = max(_LEAST_PATIENCE, _PATIENCE_PER_THREAD * self.all_threads)
        with state.lock:
            if not state.lock.wait_for(
                lambda: state.busy[worker] + threads <= self.threads,
                patience if movable and self.distributed else None,
            ):
                self._give_back()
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

    def _give_back(self) -> NoReturn:
        """Have the scheduler give this task to the worker that is now least busy.

        Dask starts a task on each of a worker's threads, though a team needs them all,
        and no other worker can steal a task that has started.
        """
        from distributed import Reschedule, get_worker

        worker = get_worker()
        held = self._state.unfetched.get(worker.address, set())
        held.discard(worker.get_current_task())
        raise Reschedule

    @contextmanager
    def finishing(self) -> Iterator[None]:
        state, interrupt = self._state, interrupts.current()
        with state.lock:
            state.finishing.add(interrupt)
        try:
            yield
        finally:
            with state.lock:
                state.finishing.remove(interrupt)

    def _worker(self) -> str:
        if not self.distributed:
            return ""
        from distributed import get_worker

        return get_worker().address

    def await_room(self, hold: bool) -> None:
        """Wait for the driver to fetch tiles, which Dask would let pile up.

        Each thread may have one tile waiting while it computes the next.
        """
        from distributed import get_worker

        worker, state = get_worker(), self._state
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

        worker, state = get_worker(), self._state
        with state.lock:
            keys = state.unfetched.setdefault(worker.address, set())
            keys.add(worker.get_current_task())

    def advance(self, flops: float, returned: int = 0) -> None:
        if self.measuring:
            state, now, resident = self._state, time.monotonic(), 0
            if now >= state.due and (flops or state.flops):
                state.due, resident = now + _SAMPLE_SECONDS, _resident()
            with state.lock:
                state.flops += flops
                state.idle = (state.idle or 0) + returned
                state.peak = max(state.peak, resident - state.idle)

    def stopping(self) -> bool:
        return self._state.stopping


def _resident() -> int:
    return _process(os.getpid()).memory_info().rss


_process = lru_cache(1)(psutil.Process)


def report(job: str, stop: bool = False) -> Report:
    """Report on a job's tasks on this worker, or tell them to ``stop``."""
    return _report(_state_of(job), stop)


def _report(state: _State, stop: bool) -> Report:
    if stop and not state.stopping:
        state.stopping = True
        threading.Thread(target=_interrupt_tasks, args=[state], daemon=True).start()
    return Report(len(state.interrupts), state.flops, state.peak)


def _interrupt_tasks(state: _State) -> None:
    time.sleep(_GRACE_SECONDS)
    with state.lock:
        for interrupt in state.interrupts - state.finishing:
            interrupt.request()
    time.sleep(_FINISHING_SECONDS - _GRACE_SECONDS)
    with state.lock:
        for interrupt in state.interrupts:
            interrupt.request()
