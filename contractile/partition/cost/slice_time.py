"""The time that one thread takes over a panel: its reads, its calls, and Python's."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from contractile.ir.entries import PIECE_ENTRIES
from contractile.kernels.processor import COPY_BYTE, reach
from contractile.kernels.slice_layouts import scatter, volume
from contractile.partition.cost import rates
from contractile.partition.cost.slice_steps import SliceCall, SliceRead

# How many times as long Python takes over a call that it may capture.
_CAPTURING = 2
# What comes from memory with an element that has gaps around it, as a multiple.
_GAPS = 3
# The time for each entry of a line to leave out those beyond a slice.
_CROPPED_ENTRY = 3e-9
_LAST_CACHE_SHARES = 16


def panel_seconds(
    steps: Sequence[SliceRead | SliceCall],
    reads: Sequence[SliceRead],
    calls: Sequence[SliceCall],
    python_share: float,
) -> float:
    """Return the time of one panel, once that is in memory.

    ``steps`` are the reads and calls in order. Python runs ``python_share`` of the
    iterations, and the others are replayed.
    """
    seconds = arrays_handled = 0.0
    for read in reads:
        seconds += read.runs * _read_seconds(read)
        arrays_handled += read.runs
    for call in calls:
        seconds += call.times * _call_seconds(call) + _operand_seconds(call, steps)
        arrays_handled += 3 * call.times
    if any(call.estimate.kernel.replayable for call in calls):
        python_share *= _CAPTURING
    return seconds + arrays_handled * (python_share * rates.PYTHON + rates.REPLAYED)


def _read_seconds(read: SliceRead) -> float:
    """Return the time to bring one slice of an input into the cache."""
    item, layout, sides = read.item, read.source.layout, read.sides
    if read.streamed:
        return 0.0  # It counts as storage's time.
    count, itemsize = prod(sides), layout.dtype.itemsize
    if layout.home == "sparse":
        return _sparse_seconds(read)
    held = count
    if layout.halo and not read.source.share:  # Windows bring each value once.
        lengths = dict(zip(read.source.axes, item.places, strict=True))
        axes = range(len(read.source.shape))
        held = layout.values_held(
            [sides[lengths[n]] if n in lengths else 1 for n in axes]
        )
    seconds = held * itemsize * reach(prod(read.whole) * itemsize)
    seconds *= scatter(read.origin, sides, itemsize)
    if layout.strided or len(item.places) > item.rank:
        seconds *= _GAPS
    if read.block:
        blocks = prod(-(-n // x) for n, x in zip(sides, read.block, strict=True))
        run = min(sides[item.order[-1]], read.block[item.order[-1]])
        seconds += blocks * rates.PYTHON / 2 + count * rates.GATHERED_RUN / run
    if read.converted:
        nbytes = volume(item.places, sides) * itemsize
        seconds += nbytes * (COPY_BYTE + reach(nbytes))
    return seconds


def _sparse_seconds(read: SliceRead) -> float:
    """Return the time to read a slice's entries, from storage too: it has no panel."""
    source, spans = read.source, [read.sides[n] for n in read.item.places]
    sparsity, share = source.sparsity, source.share_of_lines(spans)
    entries = source.mean_entries(spans)
    seconds = sparsity.call_seconds * max(1, entries / PIECE_ENTRIES)
    seconds += share * sparsity.seconds
    if entries < 0.999 * share * sparsity.entries:
        seconds += share * sparsity.scanned * _CROPPED_ENTRY
    nbytes = entries * (4 + source.layout.dtype.itemsize)
    # They are gone through in order, so only the last cache makes a difference.
    return seconds + nbytes * reach(nbytes / _LAST_CACHE_SHARES) / 2


def _call_seconds(call: SliceCall) -> float:
    """Return the time of the kernel, and of going through its result."""
    seconds, nbytes = call.estimate.seconds, call.value_bytes
    if call.item.accumulator is None:  # It is written, and then read by the next op.
        seconds += 2 * nbytes * reach(nbytes)
    else:
        far = reach(prod(call.room[: call.item.rank]) * call.itemsize)
        touched = nbytes * call.estimate.result_share
        seconds += touched * far * scatter(call.result, call.sides, call.itemsize)
    if call.adds_by_copy:
        seconds += nbytes * (COPY_BYTE + 2 * reach(nbytes))
    return seconds


def _operand_seconds(call: SliceCall, steps: Sequence[SliceRead | SliceCall]) -> float:
    """Return a panel's time for copying a call's operands, or reading them again."""
    seconds, operands = 0.0, call.item.operands
    for n, copying in enumerate(call.estimate.copies):
        times = steps[operands[n]].runs if call.keeps_copy[n] else call.times
        seconds += times * copying
    if call.estimate.kernel.rereads_operands:
        # An operand that has not changed may have left the cache all the same.
        for operand in (steps[n] for n in operands):
            nbytes = operand.value_bytes
            seconds += (call.times - operand.runs) * nbytes * reach(nbytes)
    return seconds
