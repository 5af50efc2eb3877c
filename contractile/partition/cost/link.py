"""A worker's network link, which its running tasks share evenly.

It carries what the worker gets from the others and from remote storage, and what it
gives them. A worker's tasks start together and so want the link together, which makes
their time on it add to that of their kernels, unless they read ahead.
"""

from __future__ import annotations

from math import ceil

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
    return layout.spread if layout.concurrent or machine.several_hosts else 0.0


def carries_writes(sink: Sink, machine: Machine) -> bool:
    """Tell whether a task waits for the link when it delivers a tile to this sink."""
    return sink.kind == "stored" and (sink.remote or machine.several_hosts)


def fetching_seconds(machine: Machine, nbytes: int, stage: float, waves: int) -> float:
    """Return how long after a stage's end the driver has fetched its results.

    They all cross the driver's link, which is taken to be like a worker's. It starts
    on each wave's tiles when that wave ends.
    """
    fetching = nbytes / machine.link_rate
    return max(fetching / waves, fetching - stage * (1 - 1 / waves))
