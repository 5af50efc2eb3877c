"""The most bytes that one worker holds in a stage. The promise rests here."""

from __future__ import annotations

from math import ceil, log2
from typing import NamedTuple

from contractile.partition.cost.io import Received
from contractile.partition.request import Machine

_THREAD_BYTES = 3 * 2**19
"""A thread's stack and heap, and the rounding of buffers to pages."""
# In less room, tiles are so small that a job takes thousands of times as long.
_LEAST_ROOM = 2**20
_GRAPH_BYTES_PER_TASK = 2500
# The busiest worker's tasks, as a multiple of the mean.
_IMBALANCE = 1.5


class Footprint(NamedTuple):
    """The bytes of one task."""

    slices: int
    """The values of its steps, and the kernels' own workspace."""
    panels: int
    """What it has read or fetched of its inputs."""
    totals: int
    """Its reducers' states; 0 if it works in the array that they are for."""
    finishing: int
    """What it makes from the totals: its results, or a checkpoint."""
    unfetched: int
    """A finished tile that waits for the driver."""
    overhead: int
    """The most that one read or write needs."""


def task_bytes(task: Footprint, shares: int, waves: int) -> int:
    nbytes = task.slices + task.panels + task.totals + task.finishing
    if shares > 1:
        # A thread may add two shares into a third, while an earlier one of its own
        # waits for its partner.
        nbytes = max(nbytes, 2 * task.totals + task.finishing) + task.totals * (
            waves > 1
        )
    return max(nbytes + task.unfetched, _LEAST_ROOM) + task.overhead + _THREAD_BYTES


def worker_bytes(
    task: Footprint,
    received: list[Received],
    machine: Machine,
    busy: int,
    tasks: int,
    shares: int,
) -> int:
    """With ``busy`` of the stage's ``tasks`` running at once."""
    nbytes = (machine.team - 1) * _THREAD_BYTES
    nbytes += busy * task_bytes(task, shares, ceil(tasks / busy))
    if shares > 1:  # A sum waits at each level of the tree.
        nbytes += (ceil(log2(shares)) - 1) * task.totals
    if not machine.distributed:
        nbytes += tasks * (1 + (shares > 1)) * _GRAPH_BYTES_PER_TASK
    return nbytes + _lingering(received, machine.workers, busy, tasks)


def banded_bytes(task: Footprint, machine: Machine, shares: int, band: float) -> int:
    """For a worker that has one task's totals, of which a ``band`` is that fraction.

    As many bands as shares are under way, and all may be here, beside one that has
    been added, its sum and a copy for sending.
    """
    adding = task.totals + ceil(band * ((shares + 3) * task.totals + task.finishing))
    working = task.slices + task.panels + task.totals + task.finishing
    return max(adding, working) + task.overhead + machine.team * _THREAD_BYTES


def _lingering(received: list[Received], workers: int, busy: int, tasks: int) -> int:
    """The blocks that a worker has fetched, beyond those of its running tasks."""
    count = ceil(min(tasks, _IMBALANCE * tasks / workers))
    # A task goes to one block of its largest input.
    largest = max(received, key=lambda x: x.nbytes, default=None)
    total = 0
    for each in received:
        fetched = each.nbytes - each.block * (each is largest)
        running = busy * (each.nbytes - each.block)
        total += max(0, min(each.copies, count * fetched) - running)
    return total
