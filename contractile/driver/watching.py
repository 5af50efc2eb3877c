"""What a job's tasks and its driver tell each other, in each process that runs them."""

from __future__ import annotations

import os
import threading
import time
import uuid
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, lru_cache, partial
from math import inf
from typing import Any, NamedTuple, NoReturn
from weakref import WeakValueDictionary

import psutil

from contractile.kernels import interrupts
from contractile.kernels.interrupts import Interrupt
from contractile.worker import meters
from contractile.worker.meters import Lap, Tally, TaskMeter
from contractile.worker.tiles import Watch

_WAIT_SECONDS = 0.002
# Asking for the resident memory holds the GIL for as long as a small panel takes.
_SAMPLE_SECONDS, _REPORT_SAMPLE_SECONDS = 0.2, 0.02
# No more are kept for a driver that has ceased to ask for them.
_MOST_LAPS = 2**16
# After a stop, tasks have this long to finish their panels before they are interrupted.
_GRACE_SECONDS = 0.3
# Those that would lose their totals by an interrupt have this long.
_FINISHING_SECONDS = 1.5
# A task waits so long for its worker's threads before it looks for another worker. On a
# large cluster that is longer, so that the scheduler sees at most 200 of them a second.
_LEAST_PATIENCE, _PATIENCE_PER_THREAD = 0.25, 0.005
# Idle slice loops fit in what every plan allows each thread beside its buffers.
_IDLE_BYTES_PER_THREAD = 2**20


class Status(NamedTuple):
    """What one process says of a job."""

    running: int
    process: str
    """Tells it from others. Several workers may share one."""
    tallies: dict[int, Tally]
    """By the number of the stage."""
    laps: list[Lap]
    """Those since its last answer, if the job has a report."""
    clock: float
    """When it answered, by the clock of its tallies and laps."""
    time_of_day: float


@dataclass
class _State:
    """What one job's tasks in one process share."""

    tallies: dict[int, Tally] = field(default_factory=partial(defaultdict, Tally))
    meters: set[TaskMeter] = field(default_factory=set)
    """Those of the tasks that are running, if the job is measured."""
    laps: deque[Lap] = field(default_factory=partial(deque, maxlen=_MOST_LAPS))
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
    threads_of: dict[Interrupt, int] = field(default_factory=dict)
    """The threads that each running task holds."""
    uploads: dict[str, dict[Interrupt, int]] = field(
        default_factory=partial(defaultdict, dict)
    )
    """For each worker in the process, the bytes of the tasks that hold no threads."""
    unfetched: dict[str, set[object]] = field(default_factory=dict)
    """For each worker in the process, the keys of tiles that it makes or holds."""
    lock: threading.Condition = field(default_factory=threading.Condition)

    @cached_property
    def process(self) -> str:
        return uuid.uuid4().hex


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
    reporting: bool = False
    """Whether the driver wants the tasks' laps too."""
    stage: int = 0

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

    def of_stage(self, number: int) -> JobWatch:
        return replace(self, stage=number) if self.measuring else self

    def status(self, stop: bool = False) -> Status:
        """Describe the job's tasks in this process, and perhaps ``stop`` them."""
        return _status(self._state, stop)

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
            state.threads_of[interrupt] = threads
            state.interrupts.add(interrupt)
            if self.measuring and state.idle is None:
                state.idle = _resident()
        try:
            with interrupt.heeded(), self._metered(worker, threads):
                yield
        finally:
            with state.lock:
                state.busy[worker] -= state.threads_of.pop(interrupt, 0)
                state.uploads[worker].pop(interrupt, None)
                state.interrupts.remove(interrupt)
                state.lock.notify_all()

    def uploading(self, nbytes: int) -> None:
        state, worker, task = self._state, self._worker(), interrupts.current()
        room = self.threads * self.spare_bytes // 2 - self.idle_bytes
        with state.lock:
            uploads = state.uploads[worker]
            if len(uploads) == self.threads or sum(uploads.values()) + nbytes > room:
                return
            uploads[task] = nbytes
            state.busy[worker] -= (threads := state.threads_of.pop(task))
            state.lock.notify_all()
        # The tasks that follow a team's have started already.
        if threads == 1 and self.distributed:
            from distributed import secede

            secede()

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

    def _metered(self, worker: str, threads: int) -> AbstractContextManager[object]:
        return self._with_meter(worker, threads) if self.measuring else nullcontext()

    @contextmanager
    def _with_meter(self, worker: str, threads: int) -> Iterator[None]:
        state = self._state
        on_lap = state.laps.append if self.reporting else None
        with state.lock:
            tally = state.tallies[self.stage]
            meter = TaskMeter(tally, state.lock, worker, threads, on_lap, self._sample)
            state.meters.add(meter)
        token = meters.CURRENT.set(meter)
        try:
            yield
            with state.lock:
                tally.tasks += 1
        finally:
            meters.CURRENT.reset(token)
            with state.lock:
                meter.settle()
                state.meters.remove(meter)

    def _sample(self, tally: Tally) -> None:
        """Note the resident memory, if that is due or a report lacks it."""
        state, now = self._state, time.monotonic()
        if now >= state.due or (self.reporting and not tally.peak):
            pause = _REPORT_SAMPLE_SECONDS if self.reporting else _SAMPLE_SECONDS
            state.due, resident = now + pause, _resident()
            with state.lock:
                tally.peak = max(tally.peak, resident - (state.idle or 0))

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

    def returned(self, nbytes: int) -> None:
        if self.measuring:
            state = self._state
            with state.lock:
                state.idle = (state.idle or 0) + nbytes

    def stopping(self) -> bool:
        return self._state.stopping


def _resident() -> int:
    return _process(os.getpid()).memory_info().rss


_process = lru_cache(1)(psutil.Process)


def status(job: str, stop: bool = False) -> Status:
    """Describe a job's tasks on this worker, and perhaps ``stop`` them."""
    return _status(_state_of(job), stop)


def _status(state: _State, stop: bool) -> Status:
    if stop and not state.stopping:
        state.stopping = True
        threading.Thread(target=_interrupt_tasks, args=[state], daemon=True).start()
    with state.lock:
        for meter in state.meters:
            meter.settle()
        tallies = {number: replace(x) for number, x in state.tallies.items()}
        # Whoever stops the job would not pass them on.
        laps = [state.laps.popleft() for _ in range(0 if stop else len(state.laps))]
        now = time.monotonic(), time.time()
        return Status(len(state.interrupts), state.process, tallies, laps, *now)


def _interrupt_tasks(state: _State) -> None:
    time.sleep(_GRACE_SECONDS)
    with state.lock:
        for interrupt in state.interrupts - state.finishing:
            interrupt.request()
    time.sleep(_FINISHING_SECONDS - _GRACE_SECONDS)
    with state.lock:
        for interrupt in state.interrupts:
            interrupt.request()
