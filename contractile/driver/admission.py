"""Lets jobs that run at once share a budget: each waits until its plan has room.

A job holds operands, intermediates and partial sums between its tasks, so it claims its
whole peak for as long as it runs. The claims on a cluster are listed in its scheduler's
process, where those of all clients meet, and those on local threads in this process.
"""

from __future__ import annotations

import asyncio
import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from contractile.driver.cluster_runs import ClusterLostError
from contractile.scheduler_config.pools import in_a_pool

if TYPE_CHECKING:
    from distributed import Client, Scheduler

_log = logging.getLogger(__name__)

# A job that waits asks again after a tenth of the time so far, within these bounds.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.005, 2.0
_RELEASE_SECONDS = 5


class _Claim(NamedTuple):
    job: str
    nbytes: int
    budget: int
    client: str | None


# By the scheduler's id, or None for local threads, and in the order of their arrival.
_CLAIMS: dict[str | None, list[_Claim]] = {}
_LOCK = threading.Lock()
os.register_at_fork(after_in_child=_CLAIMS.clear)
_IS_DRIVING: ContextVar[bool] = ContextVar("is driving", default=False)
"""Whether this thread runs a job, which may call a user's source or target."""


@contextmanager
def admitted(client: Client | None, nbytes: int, budget: int) -> Iterator[int]:
    """Wait until each worker has room for a job's ``nbytes`` beside earlier jobs.

    Together they may take the largest of their budgets. It gives the bytes that are
    then to spare, which the job may use beyond its plan.
    """
    if _IS_DRIVING.get() or (client is None and in_a_pool()):
        yield max(0, budget - nbytes)  # It is part of a job, which waits for it.
        return
    claim = _Claim(uuid.uuid4().hex, nbytes, budget, client.id if client else None)
    token = _IS_DRIVING.set(True)
    try:
        if (spare := _ask(client, _spare_bytes, claim)) is None:
            _log.info("waiting for earlier jobs to leave %d bytes free", nbytes)
            began = time.monotonic()
            while (spare := _ask(client, _spare_bytes, claim)) is None:
                pause = (time.monotonic() - began) / 10
                time.sleep(min(max(_SHORTEST_PAUSE, pause), _LONGEST_PAUSE))
        yield spare
    finally:
        _IS_DRIVING.reset(token)
        with suppress(ClusterLostError):  # The claims of a lost client lapse.
            _ask(client, _release, claim, _RELEASE_SECONDS)


def _ask(
    client: Client | None,
    function: Callable[[_Claim], Any],
    claim: _Claim,
    seconds: float | None = None,
) -> Any:
    """Call a function in the process that lists the claims."""
    if client is None:
        return function(claim)

    async def call() -> Any:  # On its own loop, a client's methods are coroutines.
        # A release that a timeout cancelled would keep later jobs waiting for ever.
        return await asyncio.shield(client.run_on_scheduler(function, claim))

    if client.status != "running":
        raise ClusterLostError("the job has lost its scheduler")
    try:
        return client.sync(call, callback_timeout=seconds)
    except (OSError, RuntimeError) as error:
        raise ClusterLostError("the job has lost its scheduler") from error


def _spare_bytes(claim: _Claim, dask_scheduler: Scheduler | None = None) -> int | None:
    """List a claim if it is new. If it fits beside those before it, return the rest."""
    with _LOCK:
        claims = _CLAIMS.setdefault(dask_scheduler.id if dask_scheduler else None, [])
        if dask_scheduler is not None:
            claims[:] = [x for x in claims if x.client in dask_scheduler.clients]
        if claim not in claims:
            claims.append(claim)
        first = claims[: claims.index(claim) + 1]
    spare = max(x.budget for x in first) - sum(x.nbytes for x in first)
    if spare < 0 and len(first) > 1:
        return None
    return max(0, min(spare, claim.budget - claim.nbytes))


def _release(claim: _Claim, dask_scheduler: Scheduler | None = None) -> None:
    with _LOCK, suppress(KeyError, ValueError):
        _CLAIMS[dask_scheduler.id if dask_scheduler else None].remove(claim)
