"""The lazy result of an operation, whose own graph runs under any scheduler."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import dask.array as da
from dask.array.core import normalize_chunks

from contractile.contraction import Contraction
from contractile.graph.arrays import ArraySource, Chunks
from contractile.graph.builder import Builder
from contractile.graph.layers import LazyLayer, lazy_array
from contractile.graph.operands import Blocks, Job, Operand, Readable, Result, Sparse
from contractile.graph.program import Program, machine_of, scratch_sink
from contractile.graph.tasks import Watch
from contractile.partition import Driver, Machine, Plan, Sink, find_paths, plan_job
from contractile.scheduler_config import find_resources, parse_memory


def lazy_result(
    operation: str,
    contraction: Contraction,
    operands: Sequence[Operand],
    *,
    memory: int | str | None,
    chunks: Any,
    optimize: Any,
) -> da.Array:
    try:
        _check_sparse(contraction, operands)
        budget = None if memory is None else parse_memory(memory)
        contraction, operands = _untransposed(contraction, operands)
        paths = find_paths(contraction, optimize)
        job = Job(operation, contraction, operands, paths, budget)
        machine = machine_of(find_resources(budget))
        planned = _planned_chunks(job, machine)
        if chunks is None:
            chunks = planned
        else:
            chunks = _asked_chunks(chunks, contraction)
            if all(set(x[:-1]) <= {x[0]} and x[-1] <= x[0] for x in chunks):
                job.cells = tuple(axis[0] for axis in chunks)
    except ValueError as error:
        raise ValueError(f"{operation}: {error}") from None
    name = f"{operation}-{uuid.uuid4().hex}"
    layer = LazyLayer(
        name, chunks, job, partial(_own_tasks, job, machine, name, chunks)
    )
    leaves = (x.blocks if isinstance(x, Result) else x for x in job.leaves())
    beneath = {x.name: x.graph for x in leaves if isinstance(x, Blocks)}
    return lazy_array(name, chunks, contraction.dtype, layer, beneath)


def _check_sparse(contraction: Contraction, operands: Sequence[Operand]) -> None:
    sparse = [n for n, operand in enumerate(operands) if isinstance(operand, Sparse)]
    if len(sparse) > 1:
        raise ValueError(f"only one operand may be sparse, but {len(sparse)} are")
    if sparse and (
        contraction.kind != "product" or sparse[0] >= len(contraction.inputs)
    ):
        raise ValueError(
            f"operand {sparse[0]} is sparse, which only a factor of a product may be"
        )


def _untransposed(
    contraction: Contraction, operands: Sequence[Operand]
) -> tuple[Contraction, tuple[Operand, ...]]:
    """Transposes as facts about labels, so that ``x.T`` and ``x`` are one array."""
    terms, plain = list(contraction.terms), list(operands)
    views: dict[object, tuple[Operand, tuple[int, ...]]] = {}
    for n, operand in enumerate(operands):
        found = operand.transposes
        if isinstance(operand, Readable) and isinstance(operand.source, ArraySource):
            order = operand.source.order
            memory = str(operand.source.array.transpose(order).__array_interface__)
            first, its = views.setdefault(memory, (operand, order))
            found = first, tuple(its[order.index(axis)] for axis in range(len(order)))
        if found is not None:
            plain[n], axes = found
            terms[n] = tuple(terms[n][axes.index(axis)] for axis in range(len(axes)))
    count = len(contraction.inputs)
    bias = None if contraction.bias is None else terms[count]
    return replace(contraction, inputs=tuple(terms[:count]), bias=bias), tuple(plain)


def _asked_chunks(chunks: Any, contraction: Contraction) -> Chunks:
    shape = contraction.shape
    try:
        found = normalize_chunks(chunks, shape, dtype=contraction.dtype)
    except (ValueError, TypeError, ArithmeticError) as error:
        raise ValueError(
            f"chunks={chunks!r} do not suit the result's shape {shape}: {error}"
        ) from None
    if tuple(map(sum, found)) != shape or any(n < 0 for axis in found for n in axis):
        raise ValueError(f"chunks={chunks!r} do not suit the result's shape {shape}")
    return found


def _plan(
    job: Job, machine: Machine, sink: Sink, driver: Driver | None
) -> tuple[Program, Plan]:
    program = Program([job]).describe({job: sink}, lambda _: None)
    return program, plan_job(program.requests, machine, driver)


def _planned_chunks(job: Job, machine: Machine) -> Chunks:
    """Where it can, this makes the plan that ``compute`` will find in the cache."""
    nbytes = prod(job.contraction.shape) * job.contraction.dtype.itemsize
    large = machine.distributed or nbytes > machine.memory // 8
    if large:
        with suppress(ValueError):  # Scratch storage may yet make it fit.
            return _plan(job, machine, Sink("blocks"), None)[1]._stages[-1].chunks
    driver = Driver(partial(scratch_sink, False))
    try:
        _, plan = _plan(job, machine, Sink("blocks" if large else "memory"), driver)
    except ValueError as error:
        raise ValueError(
            f"{error}, or more to store it or to run it with others"
        ) from None
    return plan._stages[-1].chunks


def _own_tasks(job: Job, machine: Machine, name: str, chunks: Chunks) -> dict[Any, Any]:
    try:
        program, plan = _plan(job, machine, Sink("blocks"), None)
    except ValueError as error:
        raise ValueError(
            f"{job.operation}: {error}. contractile.compute and contractile.store, "
            "which have scratch storage, need less"
        ) from None
    builder = Builder(program, plan, {}, {}, Watch())
    builder.rechunk(name, chunks)
    return builder.tasks
