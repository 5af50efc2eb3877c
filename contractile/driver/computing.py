"""Results in memory, and plans to look at."""

from __future__ import annotations

import uuid
from dataclasses import replace
from functools import partial
from math import nan
from typing import TYPE_CHECKING, Any

import dask.array as da
import numpy as np

from contractile.dask_interop import as_lazy
from contractile.dask_interop.builder import Outlet
from contractile.dask_interop.internals import meta_of, record_of
from contractile.dask_interop.lazy import least
from contractile.dask_interop.program import (
    layout_of,
    loads_of,
    machine_of,
    scratch_sink,
)
from contractile.driver import selection_results
from contractile.driver.job import Job, scratch_folder
from contractile.driver.out_arrays import check_out, is_apart, is_dense, outs_for
from contractile.driver.prepared import run_if_small
from contractile.driver.running import run
from contractile.ir import Load, Node, Select, build
from contractile.ir.passes.pipeline import rewrite
from contractile.kernels.copying import copy
from contractile.notation import from_subscripts
from contractile.partition import (
    Driver,
    Layout,
    Plan,
    Request,
    Sink,
    amount,
    find_paths,
    plan_job,
)
from contractile.partition.plan_cache import REPEATED, Recent
from contractile.scheduler_config import available_memory, find_resources
from contractile.scheduler_config.machine import memory_limit
from contractile.scheduler_config.sizes import parse_count
from contractile.storage import Scratch
from contractile.storage.input_changes import unchanged
from contractile.worker.arrays import ArrayTarget

if TYPE_CHECKING:
    from collections.abc import Sequence

    from numpy.typing import DTypeLike

# Asking the system how much memory is left takes a millisecond, so it is not done for
# results under this share of all that the process may have.
_SURELY_FITS = 1 / 128


class TooLargeError(ValueError, MemoryError):
    """Something that must be whole in memory does not fit."""


def compute(
    *xs: Any,
    out: Any = None,
    memory: int | str | None = None,
    progress: bool | None = None,
) -> Any:
    """Compute lazy arrays into C-ordered NumPy arrays, inside a memory budget.

    Parameters
    ----------
    *xs
        Results, or any other Dask arrays. Several share their work and the budget.
    out
        A NumPy array of the result's shape and dtype to write into, or for several
        results a tuple, which may hold None. It may have any strides, and may overlap
        an input.
    memory
        The budget of one worker process, such as ``"2GB"``, beside the results
        themselves. By default the smallest that an operation was given, or else the
        setting ``contractile.memory``, or else what the machine or cluster allows.
    progress
        Whether to show progress and a summary on standard error. By default only
        a long job does.

    Returns
    -------
    One array, or a tuple if several were given.

    Examples
    --------
    >>> import contractile as ct
    >>> ct.compute(ct.matmul([[1.0, 2.0]], [3.0, 4.0]) / 2)
    array([5.5])
    """
    outs = outs_for(out, len(xs))
    ours = {
        n: as_lazy(x, f"compute: array {n}", selections=True)
        for n, x in enumerate(xs)
        if not _is_foreign(x)
    }
    _check_outs(outs, [ours[n].node if n in ours else x for n, x in enumerate(xs)])
    # These come first, since tasks may write into what they read.
    found = {n: da.Array.compute(x) for n, x in enumerate(xs) if n not in ours}
    if ours:
        arrays = _compute([*ours.values()], [outs[n] for n in ours], memory, progress)
        found.update(zip(ours, arrays, strict=True))
    results = [found[n] for n in range(len(xs))]
    _check_outs(outs, results)
    for n, array in enumerate(outs):
        if array is not None and array is not results[n]:
            copy(np.asarray(array), results[n])
            results[n] = array
    return results[0] if len(results) == 1 else tuple(results)


def _check_outs(outs: Sequence[Any], results: Sequence[Any]) -> None:
    for n, (out, x) in enumerate(zip(outs, results, strict=True)):
        if out is not None:
            shape = (nan, *x.shape[1:]) if isinstance(x, Select) else x.shape
            what = f"compute: out {n}" if len(outs) > 1 else "compute: out"
            check_out(out, shape, x.dtype, what)


def explain(x: Any, *xs: Any, memory: int | str | None = None) -> Plan:
    """The plan that ``compute`` would run now, for the threads or cluster at hand.

    It covers the whole program behind the arrays, which are as for ``compute``.
    """
    job = Job("explain", [x, *xs], memory)
    return job.explained(job.plan(sinks_in_memory(job)))


def plan(
    subscripts: str,
    *shapes: Sequence[int],
    dtype: DTypeLike = "float64",
    workers: int | None = None,
    threads: int | None = None,
    memory: int | str | None = None,
) -> Plan:
    """A plan from shapes alone, for a job that reads files and writes a file.

    Parameters
    ----------
    subscripts, *shapes
        As for ``einsum``, with each operand's shape in its place.
    dtype
        The dtype of the operands and of the result.
    workers, threads, memory
        An imagined cluster: its worker processes, and the threads and budget of each.
        What is left out is taken from the threads or cluster at hand.

    Examples
    --------
    >>> import contractile as ct
    >>> ct.plan("ik,kj->ij", (10**5, 10**5), (10**5, 10**5), workers=8).flops
    2000000000000000
    """
    kind = np.dtype(dtype)
    if kind.kind not in "biufc":
        raise TypeError(f"plan: dtype {kind} must hold numbers or booleans")
    lengths = [checked_shape(x, number, "plan") for number, x in enumerate(shapes)]
    contraction = from_subscripts(subscripts, lengths, kind, "plan")
    try:
        resources = find_resources(memory)
        if (count := parse_count("workers", workers)) is not None:
            resources = replace(resources, workers=count, hosts=count, distributed=True)
        count = parse_count("threads", threads) or resources.threads
        resources = replace(resources, threads=count)
        stored = partial(scratch_sink, resources.hosts > 1)
        kind = build.native(kind)
        layouts: dict[Node, Layout] = {
            Load(shape, kind, (), object()): Layout(
                "stored",
                kind,
                tuple(range(len(shape))),
                overhead=stored(shape, kind).overhead,
            )
            for shape in lengths
        }
        result = build.contract(
            contraction, list(layouts), find_paths(contraction, "auto")
        )
        roots = rewrite([result])
        layouts |= {x: layout_of(x) for x in loads_of(roots) if x not in layouts}
        request = Request(tuple(roots), (stored(result.shape, kind),), layouts)
        return plan_job(request, machine_of(resources), Driver(stored)).explain()
    except ValueError as error:
        raise ValueError(f"plan: {error}") from None


def checked_shape(shape: Any, number: int, caller: str) -> tuple[int, ...]:
    lengths = shape if isinstance(shape, tuple | list) else [shape]
    if not all(isinstance(n, int | np.integer) and n >= 0 for n in lengths):
        raise ValueError(
            f"{caller}: shape {number} must be a tuple of lengths, such as "
            f"(1000, 500), not {shape!r}"
        )
    return tuple(map(int, lengths))


def _is_foreign(x: Any) -> bool:
    """Whether a Dask array has blocks or lengths that only Dask can put together."""
    if not isinstance(x, da.Array) or record_of(x) is not None:
        return False
    return (
        x.dtype.kind not in "biufc"
        or not isinstance(meta_of(x), np.ndarray | np.generic)
        or isinstance(meta_of(x), np.ma.MaskedArray)
        or bool(np.isnan(x.size * 1.0))
    )


def sinks_in_memory(job: Job) -> list[Sink]:
    return [Sink("memory" if job.client is None else "driver")] * len(job.goals)


def _compute(
    xs: Sequence[Any], outs: list[Any], memory: int | str | None, progress: bool | None
) -> list[np.ndarray]:
    if memory is None:
        memory = least(x.memory for x in xs)
    try:
        resources = find_resources(memory)
    except ValueError as error:
        raise ValueError(f"compute: {error}") from None
    small = None if progress else run_if_small([x.node for x in xs], resources)
    return small or run_tasks(
        Job("compute", xs, memory, resources), outs, REPEATED, progress
    )


def run_tasks(
    job: Job, outs: Sequence[Any], plans: Recent | None, progress: bool | None
) -> list[np.ndarray]:
    """Each result is its entry of ``outs`` if tasks could write there, and otherwise
    a new array."""
    given = {
        number: out
        for number, out in zip(job.numbers, outs, strict=True)
        if out is not None
        and not isinstance(job.goals[number], Select)
        and is_apart(out, (x.origin for x in job.given))
    }
    _require_room(job, [x for n, x in enumerate(job.goals) if n not in given])
    sinks = sinks_in_memory(job)
    for number, out in given.items():
        if job.client is None and not is_dense(
            out
        ):  # Tiles are made apart, and copied.
            sinks[number] = Sink("stored")
    planned = job.plan(sinks, plans=plans)
    job.warn(planned)
    job.check_sources()
    scratch = Scratch(scratch_folder(), uuid.uuid4().hex)
    targets: list[Any] = [
        selection_results.overflow(scratch, job.selections(n), job.resources.memory)
        if isinstance(goal, Select)
        else ArrayTarget(
            np.asarray(given[n]) if n in given else np.empty(goal.shape, goal.dtype)
        )
        for n, goal in enumerate(job.goals)
    ]
    try:
        with unchanged(job.sources, job.read_by_dask):
            found = run(job, planned, list(map(Outlet, targets)), scratch, progress)
        arrays = []
        for node, number in zip(job.results, job.numbers, strict=True):
            target = targets[number]
            if isinstance(node, Select):
                shape = selection_results.shape_of(node, found.get(number))
                target = ArrayTarget(np.empty(shape, node.dtype))
                selection_results.write_selection(node, found.get(number), target)
            arrays.append(given.get(number, target.array))
    finally:
        scratch.remove()
    return arrays


def _require_room(job: Job, goals: Sequence[Node]) -> None:
    nbytes = sum(x.nbytes for x in goals if not isinstance(x, Select))
    if nbytes > _SURELY_FITS * memory_limit() and nbytes > (left := available_memory()):
        raise TooLargeError(
            f"{job.caller}: the result takes {amount(nbytes, 'B')}, but this machine "
            f"has {amount(left, 'B')} of memory left: write it to a file with "
            "contractile.store"
        )
