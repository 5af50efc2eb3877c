"""Results written to files, by a job that can be stopped and resumed."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from contractile.dask_interop.builder import Outlet
from contractile.driver.continuing import continuing
from contractile.driver.executable import Executable
from contractile.driver.job import Job
from contractile.driver.output_layouts import warn_unused, with_own_chunks
from contractile.driver.reports import reporting
from contractile.driver.searches import with_selections_found
from contractile.driver.tiled import run_tiles
from contractile.driver.tiled_plans import TiledPlan
from contractile.partition import Pipeline, Plan, Sink, amount
from contractile.resume.identity import Identity
from contractile.scheduler_config.resources import AT_HAND, Imagined
from contractile.scheduler_config.signals import stopping_on_signals
from contractile.storage import Output, Scratch
from contractile.storage.input_changes import Inputs
from contractile.storage.older import Fingerprint
from contractile.storage.outputs.layouts import RECHUNKED, OutputLayout
from contractile.storage.outputs.output_labels import LabelledPath
from contractile.storage.outputs.publishing import check_targets, publishing
from contractile.storage.places import place, using_options
from contractile.storage.places.listings import Listings

# Chunks up to this share of the budget are taken without a trial plan.
_SURELY_FITTING_SHARE = 1 / 64
# To a longer job, it does not matter how many requests its last task makes.
_BRIEF_SECONDS = 10


def store(
    x: Any,
    target: Any,
    *,
    chunks: int | Sequence[int | None] | None = None,
    shards: int | Sequence[int | None] | None = None,
    compression: Any = "auto",
    memory: int | str | None = None,
    overwrite: bool = False,
    resume: bool = False,
    job_id: str | None = None,
    progress: bool | None = None,
    report: str | os.PathLike[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Compute a lazy array into a file, inside a memory budget.

    Parameters
    ----------
    x
        A result or any other Dask array, or a list of them.
    target
        A ``.zarr``, ``.npy``, ``.nc`` or ``.h5`` path, a variable as in
        ``group.zarr/name``, ``file.nc:name`` or ``file.h5:/name``, the URL of a
        ``.zarr`` on an object store, or an existing Zarr array; a list if ``x`` is one.
    chunks
        A length, or one for each axis, where -1 is the whole axis. By default the
        chunks that ``x.rechunk`` gave, if it was called.
    shards
        Likewise, what each file of a Zarr array holds: a multiple of the chunks.
    compression
        ``"zstd"``, ``"gzip"``, ``"blosc"`` or ``"lz4"``, with a level if you like, as
        in ``"zstd:9"``; a codec of Zarr's, or a list of them; or None. By default only
        integers and booleans in Zarr are compressed.
    memory, progress, report
        As for ``compute``.
    overwrite
        Whether to replace an output that exists. It stays until the new one is whole.
    resume
        Whether to continue what an earlier run of the same job has left, if anything.
        The budget and the workers may differ.
    job_id
        Stands for the inputs whose state cannot be derived, such as Dask arrays that
        are computed on the fly. Change it whenever they change.
    storage_options
        For a target that is a URL, as for ``open``.

    Raises
    ------
    KeyboardInterrupt
        After Ctrl-C, SIGTERM or SIGUSR1, once the tasks have saved their work.
    """
    if job_id is not None and not isinstance(job_id, str):
        raise TypeError(f"store: job_id must be a string, not {job_id!r}")
    job, targets = _job(x, target, memory)
    options = _Options(overwrite, resume, chunks, shards, compression)
    with reporting("store", report, targets):
        if targets:
            with using_options(storage_options, targets, "store"):
                _run(job, targets, options, job_id, progress)


def _run(
    job: Job,
    targets: Sequence[Any],
    options: _Options,
    job_id: str | None,
    progress: bool | None,
) -> None:
    job.check_sources()
    identity, inputs = job.identity(job_id, options.resume)
    resumption = _Resumption(identity, identity.fingerprints(), inputs, Listings())
    with (
        stopping_on_signals(),
        _selected(job, targets, options, progress) as job,
    ):
        with resumption.listings.in_use():
            destination = _InFiles(_files(job, targets, options), resumption)
        Executable(job).run((), destination, progress)


def explain_store(
    x: Any,
    target: Any,
    *,
    memory: int | str | None,
    overwrite: bool,
    resume: bool,
    imagined: Imagined = AT_HAND,
    **layout: Any,
) -> Plan:
    """Return the plan that ``store`` would run from the start, after its checks."""
    job, targets = _job(x, target, memory, imagined)
    files = _files(job, targets, _Options(overwrite, resume, **layout))
    return Executable(job).explain(_InFiles(files))


class _Options(NamedTuple):
    """The arguments of ``store`` that bear on each output."""

    overwrite: bool
    resume: bool
    chunks: Any = None
    shards: Any = None
    compression: Any = "auto"


class _Resumption(NamedTuple):
    """What ties the runs of one job together, as it was before anything was read."""

    identity: Identity
    fingerprints: list[Fingerprint]
    inputs: Inputs
    listings: Listings
    """What an object store has said of the outputs."""


@dataclass(frozen=True)
class _InFiles:
    """The destination of results that are staged in files and then published."""

    files: list[Output]
    resumption: _Resumption | None = None
    """None for a job that is only explained."""
    takes_arrays = False

    @property
    def offers_scratch(self) -> bool:
        return bool(self.files and self.files[0].default_scratch)

    def sinks(self, job: Job) -> list[Sink]:
        return [
            Sink(
                "stored",
                file.cells,
                file.overhead,
                file.contiguous,
                remote=file.is_remote,
            )
            if file.portable or not job.resources.distributed
            else Sink("driver", file.cells)
            for file in self.files
        ]

    def fill(
        self, job: Job, plan: TiledPlan, progress: bool | None
    ) -> list[np.ndarray]:
        assert self.resumption is not None
        files, (identity, fingerprints, inputs, listings) = self.files, self.resumption
        with publishing(
            files, fingerprints, inputs, job.scratch_folder, identity, listings
        ) as scratch:
            for file in files:
                identity.keep_keys(file.input_digests)
            plan = continuing(job, plan, files, scratch, identity)
            outlets = _outlets(files, plan.pipeline)
            run_tiles(job, plan, outlets, scratch, progress, identity)
        return []


def _outlets(files: Sequence[Output], pipeline: Pipeline) -> list[Outlet]:
    stages = [pipeline.stages[n] for n in {n for n, _ in pipeline.places.values()}]
    tiles = sum(prod(map(x.parts, x.stage_ir.parallel)) for x in stages)
    is_one_write = tiles == 1 and pipeline.seconds < _BRIEF_SECONDS
    may_repeat = pipeline.machine.distributed
    return [
        Outlet(
            x.target, x.journal_for_tasks(may_repeat, is_one_write), complete=x.complete
        )
        for x in files
    ]


def _job(
    x: Any, target: Any, memory: int | str | None, imagined: Imagined = AT_HAND
) -> tuple[Job, Sequence[Any]]:
    several = isinstance(target, list | tuple)
    if several and not (isinstance(x, list | tuple) and len(x) == len(target)):
        raise ValueError(f"store: {len(target)} targets need a list of as many arrays")
    job = Job("store", x if several else [x], memory, imagined=imagined)
    return job, target if several else [target]


def _files(job: Job, targets: Sequence[Any], options: _Options) -> list[Output]:
    """Check the outputs, and give them the arrays' own chunks wherever that can be."""
    given = options.chunks, options.shards, options.compression
    stated, layouts = [], []
    for lazy, target in zip(job.lazies, targets, strict=True):
        own = target.layout if isinstance(target, LabelledPath) else None
        stated.append(layout := own or OutputLayout.of(lazy.node.shape, *given))
        is_appended = isinstance(target, LabelledPath) and target.append_dim is not None
        layouts.append(layout if is_appended else with_own_chunks(layout, lazy, target))
    files = _outputs(job, targets, layouts, options)
    chosen = [x for x, y in zip(files, layouts, strict=True) if y.is_rechunked]
    if chosen and (why := _why_not_rechunked(job, files, chosen, options.resume)):
        warn_unused(why)
        return _outputs(job, targets, stated, options)
    return files


def _why_not_rechunked(
    job: Job, files: list[Output], chosen: Sequence[Output], resume: bool
) -> str | None:
    """Say why the ``chosen`` outputs cannot have their arrays' chunks, if so."""
    begun = (x.staged_layout() for x in chosen) if resume else ()
    if any(x is not None and RECHUNKED not in x for x in begun):
        return "the stopped job began without them"
    nbytes = max(prod(x.cells) * x.dtype.itemsize for x in chosen)
    if nbytes > _SURELY_FITTING_SHARE * job.budget:
        try:
            Executable(job).explain(_InFiles(files))
        except ValueError:
            return f"one has {amount(nbytes, 'B')}, which is too much for the budget"
    return None


def _outputs(
    job: Job, targets: Sequence[Any], layouts: Sequence[OutputLayout], options: _Options
) -> list[Output]:
    files = [
        Output(
            each,
            lazy.node.shape,
            lazy.node.dtype,
            overwrite=options.overwrite,
            resume=options.resume,
            several_hosts=job.several_hosts,
            chunks=lazy.cells,
            hidden_inputs=bool(job.computed) or any(x.is_opaque for x in job.sources),
            labels=each.labels if isinstance(each, LabelledPath) else None,
            layout=layout,
            append_dim=each.append_dim if isinstance(each, LabelledPath) else None,
        )
        for lazy, each, layout in zip(job.lazies, targets, layouts, strict=True)
    ]
    check_targets(files, job.sources + job.read_by_dask)
    job.default_scratch = files[0].default_scratch if files else None
    return files


@contextmanager
def _selected(
    job: Job,
    targets: Sequence[Any],
    options: _Options,
    progress: bool | None,
) -> Iterator[Job]:
    """Run the job's selections first, since an output needs a length, and yield the
    job with their values as arrays."""
    if all(x.has_known_shape for x in job.results):
        yield job
        return
    paths = [x for x in targets if isinstance(x, str | os.PathLike)]
    if len(paths) == len(targets):  # Refuse a bad target before the search.
        _files(job, targets, options)
    first = place(paths[0]) if paths else None
    job.default_scratch = first.parent if first and first.portable else None
    scratch = Scratch.new(job.scratch_folder)
    try:
        lazies = with_selections_found(job, scratch, progress)
        rest = Job("store", lazies, job.budget)
        rest.check_sources()
        yield rest
    finally:
        scratch.remove()
