"""Results in memory, and plans to look at."""

from __future__ import annotations

import uuid
from dataclasses import replace
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any

import dask.array as da
import numpy as np

from contractile.execution.job import Outputs, scratch_folder
from contractile.execution.running import run
from contractile.graph.arrays import ArrayTarget
from contractile.graph.builder import Destination
from contractile.graph.program import machine_of, scratch_sink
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
from contractile.scheduler_config import available_memory, find_resources
from contractile.scheduler_config.sizes import parse_count
from contractile.storage import Scratch

if TYPE_CHECKING:
    from collections.abc import Sequence

    from numpy.typing import DTypeLike

# Asking the system how much memory is left takes longer than a small job does.
_SURELY_FITS = 2**24


class _TooLargeError(ValueError, MemoryError):
    pass


def compute(
    *xs: Any, memory: int | str | None = None, progress: bool | None = None
) -> Any:
    """Compute lazy arrays into C-ordered NumPy arrays, inside a memory budget.

    Parameters
    ----------
    *xs
        Results, or any other Dask arrays. Several share their work and the budget.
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
    ours = [x for x in xs if not _is_foreign(x)]
    arrays = iter(_compute(ours, memory, progress) if ours else ())
    results = tuple(x.compute() if _is_foreign(x) else next(arrays) for x in xs)
    return results[0] if len(results) == 1 else results


def explain(x: Any) -> Plan:
    """The plan that ``compute`` would run now, for the threads or cluster at hand."""
    outputs = Outputs("explain", [x], None)
    return outputs.plan([_sink(outputs)])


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
    lengths = [_shape(shape, number) for number, shape in enumerate(shapes)]
    contraction = from_subscripts(subscripts, lengths, kind, "plan")
    try:
        resources = find_resources(memory)
        if (count := parse_count("workers", workers)) is not None:
            resources = replace(resources, workers=count, hosts=count, distributed=True)
        count = parse_count("threads", threads) or resources.threads
        resources = replace(resources, threads=count)
        stored = partial(scratch_sink, resources.hosts > 1)
        layouts = tuple(
            Layout(
                "stored",
                kind,
                tuple(range(len(shape))),
                overhead=stored(shape, kind).overhead,
            )
            for shape in lengths
        )
        paths, sink = find_paths(contraction, "auto"), stored(contraction.shape, kind)
        request = Request(contraction, layouts, tuple(range(len(layouts))), paths, sink)
        return plan_job([request], machine_of(resources), Driver(stored))
    except ValueError as error:
        raise ValueError(f"plan: {error}") from None


def _shape(shape: Any, number: int) -> tuple[int, ...]:
    lengths = shape if isinstance(shape, tuple | list) else [shape]
    if not all(isinstance(n, int | np.integer) and n >= 0 for n in lengths):
        raise ValueError(
            f"plan: shape {number} must be a tuple of lengths, such as (1000, 500), "
            f"not {shape!r}"
        )
    return tuple(map(int, lengths))


def _is_foreign(x: Any) -> bool:
    """Whether a Dask array has blocks or lengths that only Dask can put together."""
    return isinstance(x, da.Array) and (
        x.dtype.kind not in "biufc"
        or not isinstance(x._meta, np.ndarray | np.generic)
        or isinstance(x._meta, np.ma.MaskedArray)
        or np.isnan(x.size * 1.0)
    )


def _sink(outputs: Outputs) -> Sink:
    return Sink("memory" if outputs.client is None else "driver")


def _compute(
    xs: Sequence[Any], memory: int | str | None, progress: bool | None
) -> list[np.ndarray]:
    outputs = Outputs("compute", xs, memory)
    results = [job.contraction for job in outputs.jobs]
    nbytes = sum(prod(each.shape) * each.dtype.itemsize for each in results)
    if nbytes > _SURELY_FITS and nbytes > (left := available_memory()):
        raise _TooLargeError(
            f"compute: the result takes {amount(nbytes, 'B')}, but this machine has "
            f"{amount(left, 'B')} of memory left: write it to a file with "
            "contractile.store"
        )
    planned = outputs.plan([_sink(outputs)] * len(results))
    outputs.check_sources()
    arrays = [np.empty(each.shape, each.dtype) for each in results]
    scratch = Scratch(scratch_folder(), uuid.uuid4().hex)
    try:
        run(
            outputs,
            planned,
            [Destination(ArrayTarget(x)) for x in arrays],
            scratch,
            progress,
        )
    finally:
        scratch.remove()
    return arrays
