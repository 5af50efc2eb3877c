"""Says when a worker adds its own partial sums before any of them moves.

Left to itself, Dask puts neighbouring tasks on different workers, so that nearly every
addition fetches a partial. If the tasks are *grouped*, each worker is given a run of
neighbours, and only the sums at the ends of the runs cross the network. An idle worker
can still steal them, but they no longer wait in the scheduler's queue.
"""

from __future__ import annotations

from math import gcd

from contractile.partition.lowering.stage_ir import StageIR
from contractile.partition.request import Machine

# Grouping must save this share of the time that the stage's tasks take.
_LEAST_GAIN = 0.02
# The blocks may be this share of what a worker reads, and of its budget.
_LIGHT_BLOCKS = 1 / 16


def worker_of(task: int, tasks: int, workers: int) -> int:
    """Return the number of a grouped task's worker. A tile's tasks are consecutive.

    >>> [worker_of(n, 7, 3) for n in range(7)]
    [0, 0, 0, 1, 1, 2, 2]
    """
    return task * workers // tasks


def crossing_sums(
    stage_ir: StageIR,
    machine: Machine,
    tiles: int,
    partials: int,
    nbytes: int,
    seconds: float,
) -> int:
    """Return how many partials of ``nbytes`` move, if each task takes so many seconds.

    That is fewer than the additions just if the tasks are grouped.
    """
    workers, sums = machine.workers, tiles * (partials - 1)
    if tiles * partials <= workers or not machine.all_running or stage_ir.selects:
        return sums
    # Grouped tasks do not go to their blocks, so each worker may fetch them all.
    inputs = sum(x.nbytes for x in stage_ir.inputs) // workers
    if stage_ir.block_bytes > _LIGHT_BLOCKS * min(inputs, machine.memory):
        return sums
    grouped = workers - gcd(workers, tiles)
    saved = (sums - grouped) * nbytes
    working = seconds * tiles * partials / machine.threads
    return grouped if saved / machine.link_rate > _LEAST_GAIN * working else sums
