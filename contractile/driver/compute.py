"""Computing results into memory."""

from __future__ import annotations

import os
from math import nan
from typing import TYPE_CHECKING, Any

import dask.array as da
import numpy as np
from dask.base import unpack_collections

from contractile.dask_interop import as_lazy
from contractile.dask_interop.internals import meta_of, record_of
from contractile.driver.executable import Executable
from contractile.driver.history import note_computed
from contractile.driver.in_memory import InMemory
from contractile.driver.job import Job
from contractile.driver.out_arrays import check_out, outs_for
from contractile.driver.reports import reporting
from contractile.ir import Node
from contractile.kernels.copying import copy
from contractile.scheduler_config.resources import AT_HAND, Imagined

if TYPE_CHECKING:
    from collections.abc import Sequence


def compute(
    *xs: Any,
    out: Any = None,
    memory: int | str | None = None,
    progress: bool | None = None,
    report: str | os.PathLike[str] | None = None,
) -> Any:
    """Compute lazy arrays into C-ordered NumPy arrays, inside a memory budget.

    Parameters
    ----------
    *xs
        Results, or any other Dask arrays. Several share their work and the budget.
        Tuples, lists and dictionaries of them come back in the same form.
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
    report
        A ``.json`` or ``.html`` file to write, with each stage's planned and measured
        times and memory, and a timeline of the workers. A job that fails or is stopped
        writes it too.

    Returns
    -------
    One array, or a tuple if several were given.

    Examples
    --------
    >>> import contractile as ct
    >>> ct.compute(ct.matmul([[1.0, 2.0]], [3.0, 4.0]) / 2)
    array([5.5])
    """
    if report is not None:
        with reporting("compute", report):
            return compute(*xs, out=out, memory=memory, progress=progress)
    if out is None and any(map(_holds_lazy_arrays, xs)):
        arrays, repack = unpack_collections(*xs)
        values = compute(*arrays, memory=memory, progress=progress)
        nested = repack(values if len(arrays) > 1 else [values])
        return nested[0] if len(xs) == 1 else tuple(nested)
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
        job = Job("compute", list(ours.values()), memory)
        note_computed("compute", job.nodes)
        arrays = Executable(job).run((), InMemory([outs[n] for n in ours]), progress)
        found.update(zip(ours, arrays, strict=True))
    results = [found[n] for n in range(len(xs))]
    _check_outs(outs, results)
    for n, array in enumerate(outs):
        if array is not None and array is not results[n]:
            copy(np.asarray(array), results[n])
            results[n] = array
    return results[0] if len(results) == 1 else tuple(results)


def _holds_lazy_arrays(x: Any) -> bool:
    """Tell whether a value is a container with a lazy array in it, at any depth."""
    if not isinstance(x, tuple | list | dict):
        return False
    items = x.values() if isinstance(x, dict) else x
    return any(isinstance(y, da.Array) or _holds_lazy_arrays(y) for y in items)


def _check_outs(outs: Sequence[Any], results: Sequence[Any]) -> None:
    for n, (out, x) in enumerate(zip(outs, results, strict=True)):
        if out is not None:
            shape = x.shape
            if isinstance(x, Node) and not x.has_known_shape:
                shape = (nan, *shape[1:])
            what = f"compute: out {n}" if len(outs) > 1 else "compute: out"
            check_out(out, shape, x.dtype, what)


def executable_for(
    arrays: Sequence[Any],
    memory: int | str | None = None,
    caller: str = "compute",
    imagined: Imagined = AT_HAND,
) -> Executable:
    """Return the executable that computes these arrays on the resources at hand. For
    ``imagined`` ones it can only explain."""
    return Executable(Job(caller, arrays, memory, imagined=imagined))


def _is_foreign(x: Any) -> bool:
    """Return whether a Dask array has blocks or lengths that only Dask can join."""
    if not isinstance(x, da.Array) or record_of(x) is not None:
        return False
    return (
        x.dtype.kind not in "biufc"
        or not isinstance(meta_of(x), np.ndarray | np.generic)
        or isinstance(meta_of(x), np.ma.MaskedArray)
        or bool(np.isnan(x.size * 1.0))
    )
