"""Running a tiled plan on local threads or on a cluster, and stopping it cleanly."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import dask
import dask.threaded
import dask.utils
from dask.task_spec import Task

from contractile.contraction import Region
from contractile.dask_interop.builder import Builder, Outlet, Place
from contractile.dask_interop.operands import Blocks
from contractile.driver.admission import admitted
from contractile.driver.cluster_runs import (
    ClusterLostError,
    ask_workers,
    on_cluster,
    require_visible,
)
from contractile.driver.job import Job
from contractile.driver.monitor import Monitor, Poll
from contractile.driver.reports import current_report
from contractile.driver.small_intermediates import SmallIntermediates
from contractile.driver.tiled_plans import TiledPlan
from contractile.driver.watching import JobWatch, new_job_name
from contractile.ir import Node
from contractile.partition import Pipeline
from contractile.resume.identity import Identity
from contractile.resume.migrations.folded_scalars import with_scalars_folded
from contractile.scheduler_config import single_threaded_blas
from contractile.scheduler_config.pools import borrowed_pool
from contractile.storage import Journal, Partial, Scratch, Target
from contractile.storage.regions import whole
from contractile.worker.arrays import ArrayTarget
from contractile.worker.selections import Found
from contractile.worker.tiles import Checkpoints, write_image

if TYPE_CHECKING:
    from distributed import Client

# A job that is known to take less time shows no progress unless asked to.
_BRIEF_SECONDS = 0.5
# A stage with less work than this, for each second between checkpoints, has none.
_WORTH_A_JOURNAL = 1e-3


@dataclass
class _Run:
    """The state of one run of a tiled plan."""

    job: Job
    plan: TiledPlan
    scratch: Scratch
    progress: bool | None
    written: dict[Place, Outlet] = field(default_factory=dict)
    fetched: dict[Place, Outlet] = field(default_factory=dict)
    """The outputs that the driver writes. Tasks write those in ``written``."""
    checkpoints: dict[int, Checkpoints] = field(default_factory=dict)
    inherited: dict[int, list[Partial]] = field(default_factory=dict)
    found: dict[Place, Found] = field(default_factory=dict)
    small: SmallIntermediates | None = None
    """What saves the intermediates in memory, if a later run can continue this one."""
    spare: int = 0
    """The bytes of the budget that neither its plan nor an earlier job has claimed."""

    @property
    def pipeline(self) -> Pipeline:
        return self.plan.pipeline

    def builder(self, moved: dict[Any, Any], watch: JobWatch) -> Builder:
        given = self.written, self.checkpoints, moved, watch, self.inherited
        return Builder(self.pipeline, self.plan.layouts, *given)

    def selects(self, place: Place) -> bool:
        return self.pipeline.stages[place[0]].stage_ir.selects


def run_tiles(
    job: Job,
    plan: TiledPlan,
    outlets: Sequence[Outlet],
    scratch: Scratch,
    progress: bool | None,
    identity: Identity | None = None,
) -> dict[int, Found]:
    """Fill each goal's outlet, and return what the selections among them have found.

    With an ``identity``, a later run can continue this one.
    """
    pipeline = plan.pipeline
    state = _Run(job, plan, scratch, progress)
    for goal, place in pipeline.places.items():
        sink = pipeline.stages[place[0]].stage_ir.results[place[1]].sink
        by_tasks = sink.kind != "driver" or state.selects(place)
        (state.written if by_tasks else state.fetched)[place] = outlets[goal]
    for number in range(len(pipeline.stages)):
        _prepare(state, number, identity)
    if identity is not None and plan.shares_scratch:
        state.small = SmallIntermediates(
            pipeline, scratch, job.several_hosts, identity.of_array, _interval()
        )
    claim = pipeline.peak_memory, pipeline.machine.memory
    with (
        admitted(job.client, *claim) as state.spare,
        state.small.saved_at_a_stop() if state.small else nullcontext(),
    ):
        if job.client is None:
            _on_threads(state)
        else:
            _on_workers(job.client, state)
    return {n: state.found[x] for n, x in pipeline.places.items() if x in state.found}


def _prepare(state: _Run, number: int, identity: Identity | None) -> None:
    """Make a stage's scratch arrays, and choose where its checkpoints go."""
    stage, bindings = state.pipeline.stages[number], state.pipeline.bindings[number]
    journal: Journal | None = None
    for n, node in enumerate(bindings.results):
        if stage.keepings[n] == "scratch":
            key = _array_key(state, node, identity) if identity else f"{number} {n}"
            cells = stage.stage_ir.results[n].sink.cells
            target, source, marks = state.scratch.in_cells(
                key, node.shape, node.dtype, state.job.several_hosts, cells
            )
            kept = marks if identity else None
            state.written[number, n] = Outlet(target, kept, source)
        if (outlet := state.written.get((number, n))) and not outlet.complete:
            journal = journal or outlet.journal
    if identity is None or stage.stage_ir.selects:
        return
    key = identity.of_totals(stage, bindings)
    if journal is None and state.plan.shares_scratch and "output" not in stage.keepings:
        needed = stage.seconds >= _WORTH_A_JOURNAL * _interval()
        journal = state.scratch.journal(key, make=needed)
    if journal is not None:
        state.checkpoints[number] = Checkpoints(journal, key)
        state.inherited[number] = [
            *identity.inherited(stage, bindings),
            *_totals_of_version_2(state, number, identity, journal),
        ]
        # An earlier plan may have made the output as an intermediate first.
        if stage.stage_ir.ragged and "output" in stage.keepings:
            other = state.scratch.journal(key, make=False)
            state.inherited[number] += other.partials(key) if other else []


def _array_key(state: _Run, node: Node, identity: Identity) -> str:
    """Return a scratch array's key, or version 2's if that has work under another."""
    (folded,) = with_scalars_folded([node])
    if folded is not node:
        find = state.scratch.begun(state.job.several_hosts)
        if find(key := identity.of_array(folded), node.shape, node.dtype):
            return key
    return identity.of_array(node)


def _totals_of_version_2(
    state: _Run, number: int, identity: Identity, journal: Journal
) -> list[Partial]:
    """Return the totals that version 2 saved for a stage under another key."""
    stage, bindings = state.pipeline.stages[number], state.pipeline.bindings[number]
    accumulators = with_scalars_folded(bindings.accumulators)
    if accumulators == bindings.accumulators:
        return []
    key = identity.of_totals(stage, bindings._replace(accumulators=accumulators))
    return (state.scratch.journal(key, make=False) or journal).partials(key)


def _on_threads(state: _Run) -> None:
    pipeline, progress = state.pipeline, state.progress
    known = not any(isinstance(x.origin, Blocks) for x in state.job.loads)
    # Storage may be far slower than the plan expects, but memory is not.
    timing, began = state.plan.timing, time.monotonic()
    seconds = pipeline.seconds if known and not pipeline.bytes_moved else timing.last
    if seconds < _BRIEF_SECONDS:
        progress = bool(progress)
    watch = _new_watch(progress, pipeline, state.spare)
    builder = state.builder(state.job.pinned, watch)
    selected = {x: key for x, keys in builder.blocks.items() for key in keys}
    keys = [*selected.values(), *builder.ends]
    for place, (target, done) in builder.buffers.items():
        if state.small and place in state.small.nodes:
            given = state.small, place, target, builder.tasks[done.key]
            builder.tasks[done.key] = Task(done.key, _hand_over, *given)
    graph, threads = builder.graph(), pipeline.machine.threads
    uploads = any(x.sink.remote for y in pipeline.stages for x in y.stage_ir.results)
    # Spare tasks wait in the watch until one that uploads gives up its thread. Dask's
    # own tasks would not wait.
    if uploads and graph is builder.tasks:
        threads *= 2
    with (
        _monitored(lambda: {"": watch.status()}, pipeline, builder, progress),
        single_threaded_blas(),
        borrowed_pool(threads) as pool,
    ):
        try:
            values = dask.threaded.get(graph, keys, pool=pool)
        except BaseException:
            watch.status(stop=True)
            raise
    timing.last = time.monotonic() - began
    state.found.update(zip(selected, values, strict=False))


def _hand_over(
    small: SmallIntermediates, place: Place, target: ArrayTarget, _: None
) -> None:
    small.receive(place, whole(target.array.shape), target.array)


def _on_workers(client: Client, state: _Run) -> None:
    """Run the tasks on a cluster. Dask recomputes what a lost worker held, except for
    operands that the driver sent: those are sent again, and the job goes on."""
    pipeline, shipping, arrived = state.pipeline, state.plan.shipping, set()

    def receive(place: Place, region: Region, values: Any) -> None:
        if state.selects(place):
            state.found[place] = values
        elif state.small and place in state.small.nodes:
            state.small.receive(place, region, values)
        else:
            target = state.fetched[place].target
            target.write(region, values)
            write_image(pipeline.stages[place[0]], target, region, region, values)
        arrived.add((place, region))

    targets = [x.target for x in state.written.values() if not x.complete]
    require_visible(client, [x for x in targets if isinstance(x, Target)])
    wanted = {*state.fetched, *(state.small.nodes if state.small else ())}
    retries = dask.config.get("distributed.scheduler.allowed-failures")
    while True:
        moved = state.job.pinned | shipping.send(client, state.scratch, state.spare)
        watch = _new_watch(state.progress, pipeline, state.spare)
        require_visible(client, shipping.staged)
        builder = state.builder(moved, watch)
        writers = {
            key: partial(receive, place, region)
            for place, blocks in builder.blocks.items()
            if place in wanted or state.selects(place)
            for key, region in blocks.items()
            if (place, region) not in arrived
        }
        poll = partial(ask_workers, client, watch.job)
        try:
            with _monitored(poll, pipeline, builder, state.progress):
                graph, seats = builder.graph(), builder.seats
                return on_cluster(
                    client, graph, seats, builder.ends, writers, watch.job
                )
        except ClusterLostError:
            if not (retries and shipping.is_lost() and client.status == "running"):
                raise
        retries -= 1
        state.written = {
            place: replace(each, journal=each.journal and each.journal.next_run())
            for place, each in state.written.items()
        }
        state.checkpoints = {
            number: Checkpoints(journal.next_run(), key)
            for number, (journal, key) in state.checkpoints.items()
        }


def _interval() -> float:
    setting = dask.config.get("contractile.checkpoint-interval", 300)
    return dask.utils.parse_timedelta(setting)


def _new_watch(progress: bool | None, pipeline: Pipeline, spare: int) -> JobWatch:
    measuring, reporting = _is_measured(progress), current_report() is not None
    threads, distributed = pipeline.machine.threads, pipeline.machine.distributed
    spare //= threads
    job = new_job_name()
    every = threads * pipeline.machine.workers
    return JobWatch(
        job, _interval(), measuring, threads, distributed, spare, every, reporting
    )


def _is_measured(progress: bool | None) -> bool:
    return progress is None or bool(progress) or current_report() is not None


def _monitored(
    poll: Poll, pipeline: Pipeline, builder: Builder, progress: bool | None
) -> AbstractContextManager[None]:
    if _is_measured(progress):
        return Monitor(poll, pipeline, builder.done_before, progress)
    return nullcontext()
