"""How long a stage takes, from the time of one of its tasks."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil, log2, prod
from typing import NamedTuple

from contractile.kernels import processor
from contractile.partition.cost import rates
from contractile.partition.request import Machine, Sink

# The slowest of many threads finishes this many tasks' time after the mean.
_STRAGGLING = 0.03
_STRAGGLING_PER_DOUBLING = 0.005
# Of a last, short panel's time, this share is spent whatever its length.
_FIXED_SHARE_OF_PANEL = 0.05
_PANEL_SECONDS = 5e-4
_TEAM_PANEL_SECONDS = 2e-4
# The share of a product's time that BLAS saves on a matrix times its transpose.
_SYMMETRY_SAVING = 0.45


class Times(NamedTuple):
    """A stage's expected seconds, by what they are spent on. They add up to its time.

    Reading that is hidden behind the kernels does not count.
    """

    reading: float
    """Waiting for inputs from storage."""
    computing: float
    """Kernels, and starting and scheduling the tasks."""
    sending: float
    """Waiting for blocks and partial sums from other workers."""
    writing: float
    """Delivering results to memory, storage or the client."""


def task_seconds(panel_seconds: float, panels: Sequence[float]) -> float:
    """Return a task's kernel time, given how many panels it has along each label."""
    share = _FIXED_SHARE_OF_PANEL
    count = prod((1 - share) * n + share * ceil(n) for n in panels)
    return panel_seconds * count + _PANEL_SECONDS * prod(map(ceil, panels))


def meeting_seconds(panel_seconds: float, team: int) -> float:
    """Return what a team loses at each panel, as its threads wait for the slowest."""
    return (team > 1) * (_TEAM_PANEL_SECONDS * team + _STRAGGLING * panel_seconds)


def with_storage(seconds: float, read: float) -> float:
    """Return a smooth maximum of a stage's time and the storage's for its bytes."""
    return (seconds**12 + (read * rates.STORAGE_BYTE) ** 12) ** (1 / 12)


def symmetric_share(side: int) -> float:
    """Return the share of a mean tile's time left with ``side`` on the diagonal."""
    return 1 - _SYMMETRY_SAVING * 2 / (side + 1) * (1 if side == 1 else 0.5)


def writing_seconds(sink: Sink, nbytes: int, runs: int) -> float:
    if sink.kind != "stored":
        return nbytes * rates.FRESH_BYTE
    runs = runs if sink.contiguous else 1
    return nbytes * rates.WRITE_BYTE + runs * rates.WRITE_RUN + rates.WRITE_CALL


def stage_seconds(
    machine: Machine,
    task: float,
    writing: float,
    tiles: int,
    partials: int,
    total_bytes: int,
) -> float:
    """Return a stage's time if each tile's ``partials`` are added in a tree."""
    slots, tasks = machine.workers * machine.threads, tiles * partials
    starting = rates.CLUSTER_TASK if machine.distributed else rates.LOCAL_TASK
    waves = ceil(tasks / slots) + _straggling(slots)
    seconds = waves * (task + starting) + ceil(tiles / slots) * writing
    sums = tiles * (partials - 1)
    if sums:
        byte = _adding_byte(total_bytes)
        if machine.workers > 1:
            byte += 2 * machine.threads / machine.link_rate  # in and out
        in_turn = ceil(log2(partials)) + sums / slots
        seconds += in_turn * (total_bytes * byte + starting)
    scheduling = rates.SCHEDULER_TASK if machine.distributed else rates.LOCAL_TASK / 2
    return seconds + (tasks + sums) * scheduling


def ring_seconds(
    machine: Machine,
    task: float,
    writing: float,
    tiles: int,
    partials: int,
    total_bytes: int,
    parts: int,
) -> float:
    """Return a stage's time if a tile's workers add its sums in a ring, in parts."""
    workers = machine.slots
    byte = _adding_byte(total_bytes // parts) + 1 / machine.link_rate
    passing = total_bytes * byte + parts * rates.FETCH
    ending = passing * (1 + (partials - 2) / parts) + writing
    waves = ceil(tiles / (workers // partials))
    scheduling = tiles * partials * (parts + 1) * rates.SCHEDULER_TASK
    return (waves + _straggling(workers)) * task + waves * ending + scheduling


def _straggling(slots: int) -> float:
    return _STRAGGLING + _STRAGGLING_PER_DOUBLING * log2(slots)


def _adding_byte(nbytes: int) -> float:
    return rates.FRESH_BYTE + 3 * processor.reach(nbytes) + processor.COPY_BYTE
