"""How long a stage takes, from the time of one of its tasks."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil, log2, prod
from typing import NamedTuple

from contractile.kernels import processor
from contractile.partition.cost import link, rates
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
# The partials that one task adds may take so long to fetch, and this share of the
# budget, which is within any plan's margin.
_WIDE_SUM_SECONDS, _WIDE_SUM_SHARE, _WIDEST_SUM = 0.1, 1 / 128, 16


class Times(NamedTuple):
    """The expected seconds of a stage or a task, by what they are spent on. They add up
    to its time.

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


def writing_seconds(
    sink: Sink, nbytes: int, runs: int, machine: Machine, tiles: int
) -> float:
    """Return the time to deliver one of a result's ``tiles``."""
    if sink.kind != "stored":
        return nbytes * rates.FRESH_BYTE
    runs, byte = runs if sink.contiguous else 1, rates.WRITE_BYTE
    if link.carries_writes(sink, machine):
        byte = max(byte, link.byte_seconds(machine, tiles))
    call = rates.REMOTE_WRITE_CALL if sink.remote else rates.WRITE_CALL
    return nbytes * byte + runs * rates.WRITE_RUN + call


def tree_times(
    machine: Machine,
    task: Times,
    tiles: int,
    partials: int,
    total_bytes: int,
    crossing: int,
    width: int,
) -> Times:
    """Return a stage's times if each tile's ``partials`` are added in a tree, in which
    so many additions are ``crossing`` from one worker to another, and a task adds
    up to ``width`` partials.

    Of a tile's tasks, only the last spends the ``task``'s time for writing.
    """
    slots, tasks = machine.slots, tiles * partials
    starting = rates.CLUSTER_TASK if machine.distributed else rates.LOCAL_TASK
    scheduling = rates.SCHEDULER_TASK if machine.distributed else rates.LOCAL_TASK / 2
    waves, sums = ceil(tasks / slots) + _straggling(slots), tasks - tiles
    adding_tasks = tiles * tree_tasks(partials, width)
    computing = waves * (task.computing + starting)
    computing += (tasks + adding_tasks) * scheduling
    sending = waves * task.sending
    if sums:
        in_turn = ceil(log2(partials) / log2(width)) + adding_tasks / slots
        adding = (width - 1) * total_bytes * _adding_byte(total_bytes)
        computing += in_turn * (adding + starting)
    if split := min(tiles, crossing):
        crossed = 1 + ceil(crossing / split)
        sending += _tree_sending(machine, split, crossed, total_bytes, width)
    writing = ceil(tiles / slots) * task.writing
    # A link's rate is steady, so none straggles for that.
    reads = ceil(tasks / slots) if machine.several_hosts else waves
    return Times(reads * task.reading, computing, sending, writing)


def fan_in(machine: Machine, nbytes: int) -> int:
    """Return how many partials of ``nbytes`` one task of a tree adds: a power of two.

    On a cluster, small ones cross the link in less time than more tasks would take.
    """
    if not (machine.distributed and nbytes):
        return 2
    in_time = 1 + _WIDE_SUM_SECONDS * machine.link_rate / nbytes
    in_memory = _WIDE_SUM_SHARE * machine.memory / (machine.threads * nbytes)
    return 2 ** int(log2(max(2, min(in_time, in_memory, _WIDEST_SUM))))


def tree_tasks(partials: int, width: int) -> int:
    """Return the number of tasks that add a tile's partials, ``width`` at a time."""
    count = 0
    while partials > 1:
        groups = ceil(partials / width)
        count, partials = count + groups - (partials % width == 1), groups
    return count


def _tree_sending(
    machine: Machine, tiles: int, partials: int, nbytes: int, width: int
) -> float:
    """Return the time for which the levels of a tree wait for partials of ``nbytes``.

    Each sum is made where one of its terms lies, and fetches the others.
    """
    seconds = 0.0
    while machine.workers > 1 and partials > 1:
        on_a_worker = ceil(tiles * max(1, partials // width) / machine.workers)
        fetched = on_a_worker * (min(width, partials) - 1) * nbytes
        seconds += fetched / machine.link_rate + rates.FETCH
        partials = ceil(partials / width)
    return seconds


def ring_times(
    machine: Machine,
    task: Times,
    tiles: int,
    partials: int,
    total_bytes: int,
    parts: int,
) -> Times:
    """Return a stage's times if a tile's workers add its sums in a ring, in parts."""
    waves = ceil(tiles / (machine.slots // partials))
    working = waves + _straggling(machine.slots)
    passes = waves * (1 + (partials - 2) / parts)
    adding = total_bytes * _adding_byte(total_bytes // parts)
    passing = total_bytes / machine.link_rate + parts * rates.FETCH
    scheduling = tiles * partials * (parts + 1) * rates.SCHEDULER_TASK
    return Times(
        working * task.reading,
        working * task.computing + passes * adding + scheduling,
        working * task.sending + passes * passing,
        waves * task.writing,
    )


def scatter_times(
    machine: Machine,
    task: Times,
    tasks: int,
    partials: int,
    total_bytes: int,
    share: float,
) -> Times:
    """Return the times of a stage of so many ``tasks`` in all, whose partials are made
    in one wave, if each worker adds and writes this ``share`` of a tile."""
    band_bytes = ceil(share * total_bytes)
    received = (partials - 1) * band_bytes
    computing = (1 + _straggling(machine.slots)) * task.computing
    computing += received * _adding_byte(band_bytes)
    computing += tasks * rates.SCHEDULER_TASK + (partials + 2) * rates.CLUSTER_TASK
    sending = task.sending + received / machine.link_rate + rates.FETCH
    return Times(task.reading, computing, sending, share * task.writing)


def _straggling(slots: int) -> float:
    return _STRAGGLING + _STRAGGLING_PER_DOUBLING * log2(slots)


def _adding_byte(nbytes: int) -> float:
    return rates.FRESH_BYTE + 3 * processor.reach(nbytes) + processor.COPY_BYTE
