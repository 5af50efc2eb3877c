"""Threads that are kept from one job to the next.

Starting a thread beside a busy one can take a whole tick of the system's scheduler,
which is a fifth of a short job.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")

_PREFIX = "contractile"
_IDLE: dict[int, ThreadPoolExecutor] = {}
"""The idle pools, by their number of threads."""
os.register_at_fork(after_in_child=_IDLE.clear)


class ReleasingPool(ThreadPoolExecutor):
    """Lets go of a call's arguments before it announces the result.

    A plain pool does so afterwards, so a job's arrays and scratch files could outlive
    the job, until the thread next had the GIL.
    """

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        held = [partial(fn, *args, **kwargs)]
        return super().submit(lambda: held.pop()())


@contextmanager
def borrowed_pool(threads: int) -> Iterator[ThreadPoolExecutor]:
    """Lend a thread pool for the caller's exclusive use.

    The caller must wait for the calls that it submits. After an error, the pool is shut
    down and waits for them, so that none is still writing.
    """
    pool = _IDLE.pop(threads, None) or ReleasingPool(threads, _PREFIX)
    try:
        yield pool
    except BaseException:
        pool.shutdown()
        raise
    if _IDLE.setdefault(threads, pool) is not pool:
        pool.shutdown()


def in_a_pool() -> bool:
    """Tell whether the calling thread works for a job: it belongs to one of these
    pools, or to another that is named after the package, as that of the readers is."""
    return threading.current_thread().name.startswith((f"{_PREFIX}_", f"{_PREFIX}-"))
