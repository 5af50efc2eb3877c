"""The time and traffic of what a task reads from storage and gets from Dask."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil, gcd, prod
from typing import NamedTuple

from contractile.partition.cost import link, rates, read_ahead
from contractile.partition.cost.task_inputs import (
    Received,
    StoredRead,
    TaskInputs,
    touched,
)
from contractile.partition.lowering.stage_ir import Input
from contractile.partition.request import Machine

# Dask's scheduler is slow with tasks that depend on more blocks than this.
_MOST_DEPENDENCIES = 512
_CUT_BYTE = 2 * rates.FRESH_BYTE


class Traffic(NamedTuple):
    """The input of one task. The bytes are a mean over all tasks."""

    reading: float
    """The seconds to read from storage."""
    waits: list[read_ahead.Wait]
    """The parts of those in which panels wait for the link or for remote storage."""
    receiving: float
    """The seconds to get blocks from Dask."""
    read: float
    """The bytes that come from storage."""
    sent: float
    """The bytes that come from other workers."""
    streamed: float
    """The bytes that kernels read by themselves in the course of one panel."""


def traffic_of(
    inputs: TaskInputs, machine: Machine, team: int, tasks: int, ahead: bool = False
) -> Traffic:
    """Return the traffic of one of ``tasks``, whose ``team`` shares its reads.

    ``ahead`` says that it reads its panels ahead.
    """
    reading = receiving = read = sent = streamed = 0.0
    waits = []
    link_byte = link.byte_seconds(machine, tasks)
    for each in inputs.stored:
        source = each.source
        # Each thread of a team reads a part, but together they have only one link.
        crossing = link.read_share(source.layout, machine) * link_byte * team
        once, nbytes = _reading(each, crossing, ahead)
        # The last tile along each axis may be shorter.
        spans = zip(each.spans, source.shape, strict=True)
        mean = prod(size / (-(-size // n) * n) for n, size in spans)
        reading += each.times * once / team
        if ahead and each.is_panel:
            busy = 0 if source.layout.concurrent else nbytes / source.layout.read_rate
            waits.append(read_ahead.Wait(each.times, (once - busy) / team))
        read += each.times * nbytes * mean * source.layout.spread
        streamed += each.streamed * nbytes
    largest = max(inputs.received, key=lambda x: x.nbytes, default=None)
    for received in inputs.received:
        seconds, nbytes = _receiving(received, machine, tasks, received is largest)
        receiving, sent = receiving + seconds, sent + nbytes
    return Traffic(reading, waits, receiving, read, sent, streamed)


def _reading(read: StoredRead, link_byte: float, ahead: bool) -> tuple[float, float]:
    """Return the seconds and bytes of one of a task's reads of an input, of which each
    byte takes ``link_byte`` seconds on the link."""
    each, spans = read.source, read.spans
    sides: Sequence[int] = read.sides
    steps = [
        0 if side == size else gcd(side, span) if side < span < size else side
        for side, span, size in zip(sides, spans, each.shape, strict=True)
    ]
    if (halo := each.layout.halo) is not None:
        each, sides = Input(halo.shape, halo.layout), halo.covered(sides)
        steps = list(halo.strides(steps))
    layout = each.layout
    if layout.home == "sparse":  # The time is counted with the slice's.
        share = each.share_of_lines([sides[axis] for axis in each.axes])
        nbytes = share * each.sparsity.stored_bytes
        return max(0.0, nbytes * link_byte - share * each.sparsity.seconds), nbytes
    nbytes, requests = float(layout.dtype.itemsize), 1.0
    if prod(layout.chunks) > 1:
        for side, step, chunk, size in zip(
            sides, steps, layout.chunks, each.shape, strict=True
        ):
            length = touched(side, step, chunk, size)
            nbytes, requests = nbytes * length, requests * max(1, length / chunk)
    else:
        nbytes, requests = _runs_of(each, sides)
    factor = layout.read_factor(sides)
    nbytes, requests = nbytes * factor, requests * factor
    seconds = nbytes / layout.read_rate
    if layout.concurrent:
        seconds += read_ahead.waiting_seconds(read, nbytes, requests, ahead)
    else:
        seconds += requests * layout.request_seconds
    # Decoding and later requests go on while the link is busy, but the first does not.
    first_request = 0.0 if ahead else layout.request_seconds
    seconds = max(seconds, nbytes * link_byte + first_request * bool(link_byte))
    if read.streamed:
        return seconds, nbytes
    along = zip(layout.pieces, sides, each.shape, strict=False)
    met = prod([max(1, count * side / size) for count, side, size in along])
    return seconds + rates.READ_CALL * (1 + 3 * (met - 1)), nbytes


def _runs_of(each: Input, sides: Sequence[int]) -> tuple[float, float]:
    """Return the bytes and the runs in which a box of an unchunked array is read."""
    run = stride = each.layout.dtype.itemsize
    runs = 1
    for axis in reversed(each.layout.order):
        if sides[axis] > 1 and (runs > 1 or stride - run > each.layout.gap):
            runs *= sides[axis]
        else:
            run += (sides[axis] - 1) * stride
        stride *= each.shape[axis]
    return run * runs, runs


def _receiving(
    each: Received, machine: Machine, tasks: int, is_largest: bool
) -> tuple[float, float]:
    """Return the seconds and bytes for the blocks that one task gets from Dask."""
    workers = machine.workers
    # A task goes to one block of its largest input, unless too few workers have any.
    holders = prod(map(len, each.source.layout.edges)) / min(workers, tasks)
    local = max(is_largest * each.block_bytes * min(1, holders), each.nbytes / workers)
    # A worker keeps what it has fetched.
    sent = min(each.nbytes - local, each.source.nbytes * (workers - 1) / tasks)
    seconds = each.blocks * rates.PYTHON * max(1, each.blocks / _MOST_DEPENDENCIES) ** 4
    seconds += min(1, sent / each.block_bytes) * rates.FETCH
    if each.pieces:  # All waves together wait for them once.
        copying = each.source.nbytes * _CUT_BYTE / min(machine.slots, each.pieces)
        seconds += (each.pieces * rates.PIECE + copying) / ceil(tasks / machine.slots)
    # If fewer workers have the blocks than want them, their links are the limit.
    return seconds + sent * link.byte_seconds(machine, tasks) / min(1, holders), sent
