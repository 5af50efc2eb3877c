"""Plans from shapes alone, for jobs whose files do not exist yet."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from contractile.dask_interop.program import (
    layout_of,
    loads_of,
    machine_of,
    scratch_sink,
)
from contractile.ir import Load, Node, build
from contractile.ir.passes.pipeline import rewrite
from contractile.notation import from_subscripts
from contractile.partition import (
    Driver,
    Layout,
    Plan,
    Request,
    find_paths,
    plan_job,
)
from contractile.scheduler_config import find_resources
from contractile.scheduler_config.sizes import parse_count

if TYPE_CHECKING:
    from collections.abc import Sequence

    from numpy.typing import DTypeLike


def plan(
    subscripts: str,
    *shapes: Sequence[int],
    dtype: DTypeLike = "float64",
    workers: int | None = None,
    threads: int | None = None,
    memory: int | str | None = None,
) -> Plan:
    """Plan, from shapes alone, a job that reads files and writes a file.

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
        stored = partial(scratch_sink, "chunks" if resources.hosts > 1 else "file")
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
