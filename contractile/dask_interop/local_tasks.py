"""Running a job's tasks on local threads.

Dask's threaded scheduler first sorts the graph, and then passes every task through the
calling thread, which together take a large part of a short job. The builder's tasks are
in a good order already, and here a thread that finishes one goes on with the next.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from queue import SimpleQueue
from typing import Any

import dask.threaded
from dask.callbacks import Callback
from dask.task_spec import DataNode

_THREAD = threading.local()
"""Has the schedule whose task a thread runs, until the task secedes from it."""


def run_tasks(
    graph: Mapping[Any, Any],
    keys: Sequence[Any],
    pool: Executor,
    threads: int,
    *,
    is_ours: bool,
) -> Sequence[Any]:
    """Return the values of these keys, or raise the first error of any task.

    After an error no further task starts, but some may still be running. Dask takes a
    graph unless it ``is_ours`` alone, and also while one of its diagnostics is active.
    """
    if not is_ours or Callback.active:
        return dask.threaded.get(graph, list(keys), pool=pool)
    return _Schedule(graph, keys, pool, threads).run()


def pool_size(threads: int, may_secede: bool, is_ours: bool) -> int:
    """Return the threads that ``run_tasks`` needs. Dask would use any that it got."""
    return threads * (2 if may_secede and is_ours and not Callback.active else 1)


def secede() -> None:
    """Let another task start on any spare thread of the pool, as this one will wait."""
    if (schedule := getattr(_THREAD, "schedule", None)) is not None:
        _THREAD.schedule = None
        schedule.add_thread()


class _Schedule:
    """Runs tasks in the order of the graph, but first those that have just become
    ready, which free the values that they read."""

    def __init__(
        self,
        graph: Mapping[Any, Any],
        keys: Sequence[Any],
        pool: Executor,
        threads: int,
    ) -> None:
        self._keys, self._pool, self._idle_threads = keys, pool, threads
        self._uses = _uses(graph, keys)
        """For each key, how many have yet to read it, with the caller."""
        needed = [(key, x) for key, x in graph.items() if key in self._uses]
        self._values = {key: x.value for key, x in needed if isinstance(x, DataNode)}
        self._tasks = {key: x for key, x in needed if key not in self._values}
        """Those that have not finished."""
        self._readers: dict[Any, list[Any]] = {key: [] for key in self._tasks}
        self._awaited: dict[Any, int] = {}
        """For each task, how many of its dependencies have not finished."""
        for key, task in reversed(self._tasks.items()):
            awaited = [x for x in task.dependencies if x in self._tasks]
            self._awaited[key] = len(awaited)
            for dependency in awaited:
                self._readers[dependency].append(key)
        self._ready = [key for key, count in self._awaited.items() if not count]
        """A stack, whose last task is the next."""
        self._lock, self._stopped = threading.Lock(), False
        self._outcome: SimpleQueue[BaseException | None] = SimpleQueue()

    def run(self) -> list[Any]:
        try:
            with self._lock:
                self._start_threads()
            if (error := self._outcome.get() if self._awaited else None) is not None:
                raise error
            return [self._values[key] for key in self._keys]
        finally:
            # Threads may hold this object for a moment longer, and a traceback this
            # frame, but neither must keep the job's arrays.
            error = None
            with self._lock:
                self._stopped = True
                self._values.clear()
                self._tasks.clear()

    def add_thread(self) -> None:
        with self._lock:
            self._idle_threads += 1
            if not self._stopped:
                self._start_threads()

    def _start_threads(self) -> None:
        while self._ready and self._idle_threads:
            self._idle_threads -= 1
            self._pool.submit(self._work, self._ready.pop())

    def _work(self, key: Any) -> None:
        _THREAD.schedule = self
        try:
            while key is not None and self._compute(key):
                key = self._finish(key, has_seceded=_THREAD.schedule is None)
        except BaseException as error:
            with self._lock:
                if not self._stopped:
                    self._stopped = True
                    self._outcome.put(error)
        finally:
            _THREAD.schedule = None

    def _compute(self, key: Any) -> bool:
        """Run a task and return True, unless the job has stopped."""
        with self._lock:
            if self._stopped:
                return False
            task = self._tasks[key]
            inputs = {x: self._values[x] for x in task.dependencies}
        self._values[key] = task(inputs)
        return True

    def _finish(self, key: Any, has_seceded: bool) -> Any:
        """Free what only this task read, and return the thread's next one or None."""
        with self._lock:
            if self._stopped:
                return None
            for dependency in self._tasks.pop(key).dependencies:
                self._uses[dependency] -= 1
                if not self._uses[dependency]:
                    del self._values[dependency]
            for reader in self._readers.pop(key):
                self._awaited[reader] -= 1
                if not self._awaited[reader]:
                    self._ready.append(reader)
            if has_seceded or not self._ready:
                self._idle_threads += not has_seceded
                self._start_threads()
                if not self._tasks:
                    self._outcome.put(None)
                return None
            following = self._ready.pop()
            self._start_threads()
            return following


def _uses(graph: Mapping[Any, Any], keys: Sequence[Any]) -> dict[Any, int]:
    """Count the readers of these keys, and of all that they depend on."""
    uses: dict[Any, int] = {}
    wanted = list(keys)
    while wanted:
        key = wanted.pop()
        if key not in uses:
            wanted += graph[key].dependencies
        uses[key] = uses.get(key, 0) + 1
    return uses
