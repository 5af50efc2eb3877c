"""Running a plan on local threads or on a cluster, and ending it in good order."""

from __future__ import annotations

import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import dask
import dask.local
import dask.threaded
import dask.utils

from contractile.execution.job import Outputs
from contractile.execution.progress import Poll, Progress
from contractile.execution.watching import JobWatch, Report, report
from contractile.graph.builder import Builder, Destination
from contractile.graph.operands import Blocks
from contractile.partition import Plan
from contractile.scheduler_config import single_threaded_blas
from contractile.storage import Scratch, Source, Target

if TYPE_CHECKING:
    from distributed import Client

_INSTANT_SECONDS = 0.02
_POLL_SECONDS = 10
_WIND_DOWN_SECONDS = 120


def run(
    outputs: Outputs,
    plan: Plan,
    destinations: Sequence[Destination],
    scratch: Scratch,
    progress: bool | None,
) -> None:
    """Fill each output's destination."""
    client, job = outputs.client, uuid.uuid4().hex
    resumable = any(each.journal for each in destinations)
    instant = (
        client is None
        and sum(stage.seconds for stage in plan._stages) < _INSTANT_SECONDS
        and not any(isinstance(leaf, Blocks) for leaf in outputs.leaves)
    )
    showing = progress or (progress is None and not instant)
    interval = dask.config.get("contractile.checkpoint-interval", 300)
    watch = JobWatch(job, dask.utils.parse_timedelta(interval), bool(showing))

    written = outputs.in_scratch(plan, scratch, resumable=resumable)
    received: dict[int, Destination] = {}
    for output, destination in zip(outputs.jobs, destinations, strict=True):
        number = outputs.stage_of(plan, output)
        by_tasks = plan._stages[number].work.sink.kind != "blocks"
        (written if by_tasks else received)[number] = destination
    moved = {}
    if client is not None:
        targets = [each.target for each in written.values() if not each.complete]
        require_visible(client, targets)
        moved = outputs.shipping.send(client, scratch)
        require_visible(client, outputs.shipping.staged)
    builder = Builder(outputs.program, plan, written, moved, watch)
    ends = [
        key for n, key in builder.ends.items() if plan._stages[n].keeping == "output"
    ]

    poll: Poll = lambda: {"": report(job)}  # noqa: E731
    if client is not None:
        poll = partial(_ask_workers, client, job, False)
    shown: AbstractContextManager[None] = nullcontext()
    if showing:
        shown = Progress(poll, plan.flops, builder.done_flops, forced=bool(progress))
    with shown:
        if client is not None:
            writers = {
                key: partial(destination.target.write, region)
                for number, destination in received.items()
                for key, region in builder.blocks[number].items()
            }
            _on_cluster(client, builder.graph(), ends, writers, job)
        elif instant and plan.tasks == 1:
            dask.local.get_sync(builder.graph(), ends)
        else:
            _on_threads(builder.graph(), ends, plan._machine.threads, job)


def require_visible(client: Client, places: Sequence[Source | Target]) -> None:
    """Refuse, before any work, files that a worker does not see as we do."""
    if not client.nthreads():  # An adaptive cluster starts a worker for this.
        client.submit(int, pure=False).result()
    if places:
        found = _within(_POLL_SECONDS * 6, client, _problem, places)
        for worker, problem in sorted(found.items()):
            if problem:
                raise FileNotFoundError(
                    f"the worker {worker} cannot see a path: {problem}. "
                    "Inputs, outputs and contractile.scratch (--scratch) must be on "
                    "storage that all workers share, under the same path"
                )


def _problem(places: Sequence[Source | Target]) -> str | None:
    try:
        for place in places:
            place.check()
    except (OSError, ValueError, ImportError) as error:
        return str(error)
    return None


def _on_threads(graph: dict[Any, Any], keys: list[str], threads: int, job: str) -> None:
    # A pool of our own, so that no task is still writing when this returns.
    with single_threaded_blas(), ThreadPoolExecutor(threads, "contractile") as pool:
        try:
            dask.threaded.get(graph, keys, pool=pool)
        except BaseException:
            report(job, stop=True)
            raise


def _on_cluster(
    client: Client,
    graph: dict[Any, Any],
    ends: list[str],
    writers: Mapping[Any, Callable[[Any], None]],
    job: str,
) -> None:
    from distributed import as_completed

    keys = [*ends, *writers]
    futures = client.get(graph, keys, sync=False) if keys else []
    try:
        for future in as_completed(futures):
            value = future.result()
            if future.key in writers:
                writers[future.key](value)
                future.release()
    except BaseException:
        if client.status == "running":
            _wind_down(client, futures, job)
        raise


def _wind_down(client: Client, futures: list[Any], job: str) -> None:
    """Start no more tasks, and give those that run the time to save their sums."""
    client.cancel(futures)
    deadline = time.monotonic() + _WIND_DOWN_SECONDS
    while time.monotonic() < deadline:
        if not any(x.running for x in _ask_workers(client, job, True).values()):
            return
        time.sleep(0.1)


def _ask_workers(client: Client, job: str, stop: bool) -> dict[str, Report]:
    return _within(_POLL_SECONDS, client, report, job, stop)


def _within(
    seconds: float, client: Client, function: Callable[..., Any], *arguments: Any
) -> dict[str, Any]:
    """``client.run``, which would wait long for a worker that has been cut off."""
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
