"""From jobs and their operands to the planner's requests."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.util import find_spec

import dask
import numpy as np

from contractile.contraction import Contraction, Shape
from contractile.graph.arrays import ArraySource
from contractile.graph.expressions import Pieces, arrange
from contractile.graph.operands import (
    Blocks,
    Job,
    LocalBlocks,
    Narrow,
    Operand,
    Readable,
    Result,
    Sparse,
)
from contractile.notation import spare_labels
from contractile.partition import Layout, Machine, Request, Sink, in_blocks
from contractile.scheduler_config import Resources
from contractile.storage import Scratch

Placing = Callable[[Operand], Layout | None]
"""Says where a leaf will lie, if the driver is going to move it."""


def machine_of(resources: Resources) -> Machine:
    compiled = bool(dask.config.get("contractile.compiled", True)) and _has_numba()
    return Machine(
        resources.workers,
        resources.threads,
        resources.memory,
        resources.distributed,
        compiled,
    )


@cache
def _has_numba() -> bool:
    return find_spec("numba") is not None


def scratch_sink(several_hosts: bool, shape: Shape, dtype: np.dtype) -> Sink:
    cells, overhead = Scratch.layout(shape, dtype, several_hosts)
    return Sink("stored", cells, overhead, contiguous=not several_hosts)


def copying(operand: Operand) -> Job:
    """The job that gives an operand's own values."""
    labels = spare_labels(len(operand.shape), ())
    sizes = tuple(zip(labels, operand.shape, strict=True))
    dtype = operand.dtype.newbyteorder("=")
    return Job("copy", Contraction((labels,), labels, sizes, dtype), (operand,), ((),))


def layout_of(operand: Operand) -> Layout:
    """Where a leaf lies now."""
    rank = tuple(range(len(operand.shape)))
    if isinstance(operand, Result):
        operand = operand.blocks
    if isinstance(operand, Blocks):
        return in_blocks("tasks", operand.chunks, operand.dtype)
    if isinstance(operand, Sparse):
        matrix = operand.source.matrix
        return Layout(
            "sparse",
            operand.dtype,
            rank,
            entries=matrix.nnz,
            crowding=tuple(map(operand.source.crowding, rank)),
        )
    assert isinstance(operand, Readable)
    source = operand.source
    if isinstance(operand, LocalBlocks):
        layout = in_blocks("blocks", operand.blocks.chunks, operand.dtype)
        return replace(layout, order=source.order)
    if isinstance(source, ArraySource):
        dense = source.array.transpose(source.order).flags.c_contiguous
        strided = not (dense and source.array.flags.aligned)
        return Layout("memory", source.array.dtype, source.order, strided=strided)
    return Layout(
        "stored",
        source.dtype,
        source.order,
        chunks=source.chunks,
        overhead=source.overhead,
        read_rate=source.read_rate,
        request_seconds=source.request_seconds,
    )


@dataclass
class Program:
    """Jobs in the order in which they run, each with its request."""

    jobs: list[Job]
    requests: list[Request] = field(default_factory=list)
    pieces: dict[Narrow, Pieces] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.numbers = {job: number for number, job in enumerate(self.jobs)}

    def describe(self, sinks: dict[Job, Sink], place: Placing) -> Program:
        """Fill in the requests. A result of a job that is not among ours is blocks."""
        self.requests = [
            Request(
                job.contraction,
                tuple(self._operand(operand, place) for operand in job.operands),
                job.twins,
                job.paths,
                sinks.get(job),
            )
            for job in self.jobs
        ]
        return self

    def number(self, operand: Operand) -> int | None:
        return self.numbers.get(operand.job) if isinstance(operand, Result) else None

    def _operand(self, operand: Operand, place: Placing) -> Layout | int:
        if (number := self.number(operand)) is not None:
            return number
        if not isinstance(operand, Narrow):
            return place(operand) or layout_of(operand)
        leaves = [place(part) or layout_of(part) for part in operand.parts]
        after = tuple(n for n in map(self.number, operand.parts) if n is not None)
        for n, part in enumerate(operand.parts):
            if self.number(part) is not None:  # at worst in scratch storage
                sink = scratch_sink(False, part.shape, part.dtype)
                order = leaves[n].order
                leaves[n] = Layout("stored", part.dtype, order, overhead=sink.overhead)
        self.pieces[operand], layout = arrange(operand.expression, leaves)
        return replace(layout, after=after)


def in_order(outputs: Sequence[Job]) -> list[Job]:
    """The outputs and all jobs beneath them, each after those that it reads."""
    done: dict[Job, None] = {}
    waiting = [(job, False) for job in reversed(outputs)]
    while waiting:
        job, ready = waiting.pop()
        if ready:
            done[job] = None
        elif job not in done:
            waiting.append((job, True))
            below = [x.job for x in job.leaves() if isinstance(x, Result)]
            waiting += [(each, False) for each in reversed(below)]
    return list(done)
