"""A lazy array's own tasks, which are pure and run under any scheduler."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from dask.task_spec import Task

from contractile.contraction import Chunks
from contractile.dask_interop.builder import Builder
from contractile.dask_interop.chunking import auto_chunks
from contractile.dask_interop.program import (
    layout_of,
    loads_of,
    machine_of,
    scratch_sink,
)
from contractile.ir import Node
from contractile.ir.passes.pipeline import rewrite
from contractile.ir.signatures import signature_of
from contractile.partition import Driver, Pipeline, Request, Sink, plan_job
from contractile.partition.plan_cache import REPEATED, cache_for
from contractile.scheduler_config import Resources, active_client, find_resources
from contractile.storage import extent
from contractile.worker.arrays import Grid
from contractile.worker.tiles import Watch


def planned_chunks(node: Node, memory: int | None) -> Chunks:
    """Return as chunks the tiles of the plan for the resources at hand."""
    if not node.size:
        return auto_chunks(node.shape, node.dtype)
    resources = find_resources(memory)
    try:
        signature = signature_of(rewrite([node]))
    except ValueError:  # The program is too long to plan.
        return auto_chunks(node.shape, node.dtype)
    layouts = tuple(map(layout_of, signature.loads))
    key = planned_chunks, signature.key, layouts, machine_of(resources)
    return cache_for(signature, REPEATED).get(
        key, partial(_planned_chunks, node, resources)
    )


def _planned_chunks(node: Node, resources: Resources) -> Chunks:
    for driver in (None, Driver(partial(scratch_sink, "file"))):
        with suppress(ValueError):  # Scratch storage may yet make it fit.
            _, plan = _plan(node, resources, Sink("blocks"), driver)
            number, result = plan.places[0]
            return plan.stages[number].chunks(result)
    return auto_chunks(node.shape, node.dtype)


def resources_for_later(memory: int | None) -> Callable[[], Resources]:
    """Ask any cluster for its resources now, for tasks that are made later.

    A client asks for tasks while it holds a lock that its event loop may be waiting
    for. A question to the scheduler would then never be answered.
    """
    if (client := active_client()) is None:
        return partial(find_resources, memory)
    asked, known = client.id, find_resources(memory)
    return lambda: (
        known
        if getattr(active_client(), "id", None) == asked
        else find_resources(memory)
    )


def own_tasks(
    node: Node,
    name: str,
    chunks: Chunks,
    resources: Callable[[], Resources],
    planned: bool,
) -> dict[Any, Any]:
    """Return the tasks of a node's blocks.

    Unless its chunks were ``planned``, no tile is much larger than a chunk, so that
    Dask can compute a few blocks without the rest.
    """
    if not node.size:
        grid = Grid(chunks)
        shapes = {(name, *index): extent(grid.region(index)) for index in grid}
        return {key: Task(key, np.zeros, x, node.dtype) for key, x in shapes.items()}
    largest = () if planned else _largest_tile(chunks, node.dtype)
    try:
        request, plan = _plan(node, resources(), Sink("blocks", largest=largest), None)
    except ValueError as error:
        raise ValueError(
            f"{name.partition('-')[0]}: {error}. contractile.compute and "
            "contractile.store, which have scratch storage, need less"
        ) from None
    builder = Builder(plan, request.layouts, {}, {}, {}, Watch())
    builder.rechunk(name, chunks)
    return builder.tasks


def _largest_tile(chunks: Chunks, dtype: np.dtype) -> tuple[int, ...]:
    """Return the longest sides of a tile.

    Small chunks are joined, since each task has a cost of its own.
    """
    sides = [max(axis) for axis in chunks]
    lengths = [sum(axis) for axis in chunks]
    while np.prod(sides, dtype=float) * dtype.itemsize < 2**24 and sides != lengths:
        sides = [
            min(2 * side, length) for side, length in zip(sides, lengths, strict=True)
        ]
    return tuple(sides)


def _plan(
    node: Node, resources: Resources, sink: Sink, driver: Driver | None
) -> tuple[Request, Pipeline]:
    roots = rewrite([node])
    layouts: dict[Node, Any] = {load: layout_of(load) for load in loads_of(roots)}
    request = Request(tuple(roots), (sink,), layouts)
    return request, plan_job(request, machine_of(resources), driver)
