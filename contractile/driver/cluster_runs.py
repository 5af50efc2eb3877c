"""The driver's dealings with a cluster: checks, submitting, fetching and stopping."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, Any

import dask
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from contractile.driver.watching import Status, status
from contractile.storage import Source, Target
from contractile.storage.at_once import for_each

if TYPE_CHECKING:
    from distributed import Client

_POLL_SECONDS = 10
_WIND_DOWN_SECONDS = 120
_FEW_BLOCKS = 5


class ClusterLostError(ConnectionError):
    """A job has ended because of its workers or scheduler, and not its input."""


def require_visible(client: Client, places: Sequence[Source | Target]) -> None:
    """Refuse, before any work, files that a worker does not see as we do."""
    if not client.nthreads():  # An adaptive cluster starts a worker for this.
        _result(client.submit(int, pure=False))
    if places:
        found = _within(_POLL_SECONDS * 6, client, _problem, places)
        for worker, problem in sorted(found.items()):
            if problem:
                raise FileNotFoundError(
                    f"the worker {worker} cannot see a path: {problem}. "
                    "Inputs, outputs and contractile.scratch (--scratch) must be on "
                    "storage that all workers share, under the same path, or on an "
                    "object store"
                )


def on_cluster(
    client: Client,
    graph: dict[Any, Any],
    seats: Mapping[Any, int | None],
    ends: list[str],
    writers: Mapping[Any, Callable[[Any], None]],
    job: str,
) -> None:
    """Run the graph, giving each key of ``writers`` to its writer as it arrives."""
    from distributed import as_completed

    keys = [*ends, *writers]
    # Dask would hash every task of a plain dictionary, at a few milliseconds each.
    layered = HighLevelGraph({job: MaterializedLayer(graph)}, {job: set()})
    with dask.annotate(**_placed(client, seats)):
        futures = client.get(layered, keys, sync=False) if keys else []
    unreleased = {future.key: future for future in futures}
    try:
        for future in as_completed(futures):
            if future.key in writers:
                writers[future.key](_result(future))
                unreleased.pop(future.key).release()
            else:
                _result(future)
    except BaseException:
        if client.status == "running":
            # Cancelling a released future makes the scheduler drop this client.
            _wind_down(client, list(unreleased.values()), job)
        raise


def ask_workers(client: Client, job: str, stop: bool = False) -> dict[str, Status]:
    return _within(_POLL_SECONDS, client, status, job, stop)


def _placed(client: Client, seats: Mapping[Any, int | None]) -> dict[str, Any]:
    """Return annotations that give tasks their workers, for as long as those live."""
    workers = sorted(client.nthreads()) if seats else []
    if not workers or "workers" in dask.get_annotations():
        return {}
    # Dask takes tasks that have so few blocks among them for readers of files, and
    # queues them for any worker, unless they have a restriction. Naming all will do.
    anywhere = workers if len(workers) < _FEW_BLOCKS else []
    chosen = defaultdict[Any, list[str]](list)
    for key, seat in seats.items():
        chosen[key] = anywhere if seat is None else [workers[seat % len(workers)]]
    return {"workers": chosen.__getitem__, "allow_other_workers": True}


def _problem(places: Sequence[Source | Target]) -> str | None:
    try:
        for_each(lambda x: x.check(), [x for x in places if isinstance(x, Source)])
        for target in (x for x in places if not isinstance(x, Source)):
            target.check()
    except (OSError, ValueError, ImportError) as error:
        return str(error)
    return None


def _result(future: Any) -> Any:
    from distributed import KilledWorker
    from distributed.comm import CommClosedError
    from distributed.scheduler import NoWorkerError

    try:
        return future.result()
    except KilledWorker as error:
        raise ClusterLostError(
            "workers died again and again while they ran one task. If they ran out of "
            "memory, lower the budget or raise their limit"
        ) from error
    except NoWorkerError as error:
        raise ClusterLostError(
            f"the cluster has had no worker for {error.timeout:g} s"
        ) from error
    except (CancelledError, CommClosedError) as error:
        raise ClusterLostError(
            "the job was cancelled, or has lost its scheduler or the only worker that "
            "held an operand"
        ) from error


def _wind_down(client: Client, futures: list[Any], job: str) -> None:
    """Start no more tasks, and give those that run the time to save their sums."""
    client.cancel(futures)
    deadline = time.monotonic() + _WIND_DOWN_SECONDS
    while time.monotonic() < deadline:
        if not any(x.running for x in ask_workers(client, job, True).values()):
            return
        time.sleep(0.1)


def _within(
    seconds: float, client: Client, function: Callable[..., Any], *arguments: Any
) -> dict[str, Any]:
    """Call a function on every worker, with a time limit.

    ``client.run`` alone would wait long for a worker that has been cut off.
    """
    answers: dict[str, Any] = {}

    def ask() -> None:
        try:
            answers.update(client.run(function, *arguments, on_error="ignore"))
        except (OSError, RuntimeError):  # The cluster has gone; the job itself says so.
            return

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(seconds)
    return dict(answers)
