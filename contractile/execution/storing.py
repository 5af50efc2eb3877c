"""Results written to files, by a job that can be stopped and resumed."""

from __future__ import annotations

from typing import Any

from contractile.execution.fingerprints import States, fingerprint
from contractile.execution.job import Outputs, scratch_folder
from contractile.execution.running import run
from contractile.graph.builder import Destination
from contractile.graph.operands import Blocks
from contractile.graph.recognition import sources_beneath
from contractile.partition import Plan, Sink
from contractile.scheduler_config.signals import stopping_on_signals
from contractile.storage import Output, Source
from contractile.storage.inputs import Inputs, is_opaque
from contractile.storage.publishing import check_targets, publishing


def store(
    x: Any,
    target: Any,
    *,
    memory: int | str | None = None,
    overwrite: bool = False,
    resume: bool = False,
    job_id: str | None = None,
    progress: bool | None = None,
) -> None:
    """Compute a lazy array into a file, inside a memory budget.

    Parameters
    ----------
    x
        A result or any other Dask array, or a list of them.
    target
        A ``.zarr``, ``.npy`` or ``.nc`` path, a variable as in ``group.zarr/name`` or
        ``file.nc:name``, the URL of a ``.zarr`` on an object store, or an existing
        Zarr array; a list if ``x`` is one.
    memory, progress
        As for ``compute``.
    overwrite
        Whether to replace an output that exists. It stays until the new one is whole.
    resume
        Whether to continue what an earlier run of the same job has left, if anything.
        The budget and the workers may differ.
    job_id
        Stands for the inputs whose state cannot be derived, such as Dask arrays that
        are computed on the fly. Change it whenever they change.

    Raises
    ------
    KeyboardInterrupt
        After Ctrl-C, SIGTERM or SIGUSR1, once the tasks have saved their work.
    """
    if job_id is not None and not isinstance(job_id, str):
        raise TypeError(f"store: job_id must be a string, not {job_id!r}")
    outputs, files, plan = _prepare(x, target, memory, overwrite, resume)
    if not files:
        return
    outputs.check_sources()
    inputs = Inputs(outputs.sources, _read_by_dask(outputs))
    job = fingerprint(outputs, job_id, resume, States())
    with (
        stopping_on_signals(),
        publishing(files, job, inputs, scratch_folder) as scratch,
    ):
        destinations = [
            Destination(file.target, file.journal, complete=file.complete)
            for file in files
        ]
        run(outputs, plan, destinations, scratch, progress)


def explain_store(
    x: Any, target: Any, *, memory: int | str | None, overwrite: bool, resume: bool
) -> Plan:
    """The plan that ``store`` would run now, after the same checks."""
    return _prepare(x, target, memory, overwrite, resume)[2]


def _prepare(
    x: Any, target: Any, memory: int | str | None, overwrite: bool, resume: bool
) -> tuple[Outputs, list[Output], Plan]:
    several = isinstance(target, list | tuple)
    if several and not (isinstance(x, list | tuple) and len(x) == len(target)):
        raise ValueError(f"store: {len(target)} targets need a list of as many arrays")
    outputs = Outputs("store", x if several else [x], memory)
    computed = any(isinstance(x, Blocks) and not x.held for x in outputs.leaves)
    files = [
        Output(
            each,
            job.contraction.shape,
            job.contraction.dtype,
            overwrite=overwrite,
            resume=resume,
            several_hosts=outputs.several_hosts,
            chunks=job.cells,
            hidden_inputs=computed or any(map(is_opaque, outputs.sources)),
        )
        for job, each in zip(outputs.jobs, target if several else [target], strict=True)
    ]
    check_targets(files, outputs.sources + _read_by_dask(outputs))
    sinks = [
        Sink("stored", file.cells, file.overhead, file.contiguous)
        if file.portable or outputs.client is None
        else Sink("driver", file.cells)
        for file in files
    ]
    beside = bool(files and files[0].default_scratch)
    return outputs, files, outputs.plan(sinks, resumable=True, beside=beside)


def _read_by_dask(outputs: Outputs) -> list[Source]:
    graphs = (leaf.graph for leaf in outputs.leaves if isinstance(leaf, Blocks))
    return [source for graph in graphs for source in sources_beneath(graph)]
