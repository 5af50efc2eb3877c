"""A worker's network link, which its running tasks share evenly.

It carries what the worker gets from the others and from remote storage, and what it
gives them. A worker's tasks start together and so want the link together, which makes
their time on it add to that of their kernels, unless they read ahead.
"""

from __future__ import annotations

from math import ceil, prod

from contractile.partition.lowering.stage_ir import StageIR
from contractile.partition.request import Layout, Machine, Sink


def byte_seconds(machine: Machine, tasks: int) -> float:
    """Return how long one of a stage's ``tasks`` takes to move a byte over the link.

    That is a mean over its worker's waves, of which the last may have fewer tasks.
    """
    on_a_worker = ceil(tasks / machine.workers)
    at_once = on_a_worker / ceil(on_a_worker / machine.threads)
    return at_once / machine.link_rate


def read_share(layout: Layout, machine: Machine) -> float:
    """Return the bytes that cross the link for each byte that is read of an input."""
    crosses = layout.concurrent or machine.several_hosts
    return crosses * layout.spread * layout.stored_share


def carries_reads(stage_ir: StageIR, machine: Machine) -> bool:
    """Tell whether a stage reads any input from storage over the link."""
    stored = (x.layout for x in stage_ir.inputs if x.layout.home == "stored")
    return any(read_share(x, machine) for x in stored)


def carries_writes(sink: Sink, machine: Machine) -> bool:
    """Tell whether a task waits for the link when it delivers a tile to this sink."""
    return sink.kind == "stored" and (sink.remote or machine.several_hosts)


def fetching_seconds(stage_ir: StageIR, machine: Machine) -> float:
    """Return the time that the driver takes to fetch a stage's results.

    They all cross the driver's link, which is taken to be like a worker's. Of a
    symmetric result, half does.
    """
    fetched = (x for x in stage_ir.results if x.sink.kind == "driver")
    nbytes = sum(prod(stage_ir.shape(x)) * x.dtype.itemsize for x in fetched)
    share = 0 if stage_ir.selects else 0.5 if stage_ir.mirror else 1
    return share * nbytes / machine.link_rate
