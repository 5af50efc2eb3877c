"""Running a plan on local threads or on a cluster, and ending it in good order."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import dask
import dask.local
import dask.threaded
import dask.utils
import numpy as np

from contractile.contraction import Region
from contractile.execution.job import Outputs
from contractile.execution.progress import Poll, Progress
from contractile.execution.watching import JobWatch, report
from contractile.execution.workers import (
    ClusterLostError,
    ask_workers,
    on_cluster,
    require_visible,
)
from contractile.graph.builder import Builder, Destination
from contractile.graph.operands import Blocks
from contractile.graph.tasks import write_image
from contractile.partition import Plan
from contractile.scheduler_config import single_threaded_blas
from contractile.storage import Scratch

if TYPE_CHECKING:
    from distributed import Client

_INSTANT_SECONDS = 0.02


def run(
    outputs: Outputs,
    plan: Plan,
    destinations: Sequence[Destination],
    scratch: Scratch,
    progress: bool | None,
) -> None:
    """Fill each output's destination."""
    resumable = any(each.journal for each in destinations)
    written = outputs.in_scratch(plan, scratch, resumable=resumable)
    fetched: dict[int, Destination] = {}
    for output, destination in zip(outputs.jobs, destinations, strict=True):
        number = outputs.stage_of(plan, output)
        by_tasks = plan._stages[number].work.sink.kind != "driver"
        (written if by_tasks else fetched)[number] = destination
    if outputs.client is None:
        _on_threads(outputs, plan, written, progress)
    else:
        _on_workers(outputs.client, outputs, plan, written, fetched, scratch, progress)


def _on_threads(
    outputs: Outputs, plan: Plan, written: dict[int, Destination], progress: bool | None
) -> None:
    instant = sum(stage.seconds for stage in plan._stages) < _INSTANT_SECONDS
    instant = instant and not any(isinstance(x, Blocks) for x in outputs.leaves)
    if instant and not progress:
        progress = False
    watch = _new_watch(progress)
    builder = Builder(outputs.program, plan, written, outputs.pinned, watch)
    with _shown(lambda: {"": report(watch.job)}, plan, builder, progress):
        if instant and plan.tasks == 1:
            dask.local.get_sync(builder.graph(), builder.ends)
            return
        # A pool of our own, so that no task is still writing when this returns.
        threads = ThreadPoolExecutor(plan._machine.threads, "contractile")
        with single_threaded_blas(), threads as pool:
            try:
                dask.threaded.get(builder.graph(), builder.ends, pool=pool)
            except BaseException:
                report(watch.job, stop=True)
                raise


def _on_workers(
    client: Client,
    outputs: Outputs,
    plan: Plan,
    written: dict[int, Destination],
    fetched: dict[int, Destination],
    scratch: Scratch,
    progress: bool | None,
) -> None:
    """Dask makes up for a lost worker, but for operands that only we can send again."""
    shipping, arrived = outputs.shipping, set()

    def receive(number: int, region: Region, values: np.ndarray) -> None:
        target = fetched[number].target
        target.write(region, values)
        write_image(plan._stages[number], target, region, region, values)
        arrived.add((number, region))

    require_visible(client, [x.target for x in written.values() if not x.complete])
    retries = dask.config.get("distributed.scheduler.allowed-failures")
    while True:
        moved = outputs.pinned | shipping.send(client, scratch)
        watch = _new_watch(progress)
        require_visible(client, shipping.staged)
        builder = Builder(outputs.program, plan, written, moved, watch)
        writers = {
            key: partial(receive, number, region)
            for number in fetched
            for key, region in builder.blocks[number].items()
            if (number, region) not in arrived
        }
        poll = partial(ask_workers, client, watch.job)
        try:
            with _shown(poll, plan, builder, progress):
                return on_cluster(
                    client, builder.graph(), builder.ends, writers, watch.job
                )
        except ClusterLostError:
            if not (retries and shipping.is_lost() and client.status == "running"):
                raise
        retries -= 1
        written = {
            number: replace(each, journal=each.journal and each.journal.next_run())
            for number, each in written.items()
        }


def _new_watch(progress: bool | None) -> JobWatch:
    setting = dask.config.get("contractile.checkpoint-interval", 300)
    interval = dask.utils.parse_timedelta(setting)
    return JobWatch(uuid.uuid4().hex, interval, progress is None or bool(progress))


def _shown(
    poll: Poll, plan: Plan, builder: Builder, progress: bool | None
) -> AbstractContextManager[None]:
    if progress is None or progress:
        return Progress(poll, plan.flops, builder.done_flops, forced=bool(progress))
    return nullcontext()
