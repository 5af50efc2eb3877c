"""Reading from storage that is slow to answer, but takes many requests at once.

A task that reads ahead has two panels of each input: while it works on one, or waits
for it, a thread fills the next.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from contractile.partition.cost import link
from contractile.partition.cost.task_inputs import StoredRead
from contractile.partition.lowering.stage_ir import StageIR
from contractile.partition.request import Layout, Machine
from contractile.storage.base import REMOTE_OVERHEAD
from contractile.storage.places.prefetching import LEAST_WINDOW
from contractile.storage.places.ranges import MOST_REQUESTS

_LEAST_SPARE, _MOST_WINDOW = 2**21, 2**26
_CLIENT_BYTES = REMOTE_OVERHEAD - LEAST_WINDOW
"""The part of a remote source's overhead that reads at the same time share."""
_BUDGET_SHARE = 0.45
"""A stage reads ahead if the overheads of its reads take no more of its budget."""
_REQUEST_SECONDS = 3e-4
"""The processor time of one request."""
HIDDEN_SHARE = 0.8
"""Reading takes a processor too, so it hides behind the kernels only so far."""


class Wait(NamedTuple):
    """How often a task waits for a new panel of one input, and for how long."""

    times: float
    seconds: float


def reads_ahead(stage_ir: StageIR, machine: Machine) -> bool:
    """Tell whether a stage has a slow input, and room to read its inputs ahead."""
    stored = [x.layout for x in stage_ir.inputs if x.layout.home == "stored"]
    if not any(x.concurrent for x in stored):
        return False
    nbytes = 2 * machine.threads * machine.team * sum(map(_own_overhead, stored))
    return nbytes <= _BUDGET_SHARE * machine.memory


def may_read_ahead(stage_ir: StageIR, machine: Machine) -> bool:
    """Tell whether a stage reads files over its link, so that it is for each tiling to
    say whether reading ahead repays its memory."""
    stored = [x.layout for x in stage_ir.inputs if x.layout.home == "stored"]
    is_remote = any(x.concurrent for x in stored)
    return not is_remote and link.carries_reads(stage_ir, machine)


def window_bytes(panel_bytes: int) -> int:
    """Return the room for answers that a panel's read gets, beyond that of any read.

    It is larger than the panel, since chunks reach over the panel's edges.
    """
    return min(panel_bytes + panel_bytes // 4 + _LEAST_SPARE, _MOST_WINDOW)


def ahead_bytes(reads: Sequence[StoredRead], team: int) -> int:
    """Return what reading ahead adds to a task's panels, with its reads' overheads."""
    nbytes = _CLIENT_BYTES
    for read in reads:
        layout = read.source.layout
        if not read.is_panel:
            nbytes += team * _own_overhead(layout)
            continue
        panel = _panel_bytes(read)
        reading = team * _own_overhead(layout.halo.layout if layout.halo else layout)
        reading += team * window_bytes(panel // team) * layout.concurrent
        nbytes += 2 * reading + panel if _changes(read) else reading
    return nbytes


def waiting_seconds(
    read: StoredRead, nbytes: float, requests: float, ahead: bool
) -> float:
    """Return the time that the requests of one read take, beside that of its bytes."""
    window, share = LEAST_WINDOW, 1.0
    if ahead and read.is_panel:
        window += window_bytes(_panel_bytes(read))
        share = (1 + 1 / max(1, read.times)) / 2  # Two are under way, but at the end.
    rounds = max(1, nbytes / window, requests / MOST_REQUESTS)
    latency = read.source.layout.request_seconds
    # A gather from chunks states no time for a request, as its rate includes them.
    return rounds * latency * share + requests * min(latency, _REQUEST_SECONDS)


def hidden_seconds(computing: float, panels: float, waits: Sequence[Wait]) -> float:
    """Return the time that a task saves by reading ahead.

    Each read but an input's first goes on beside the kernels of the one panel before.
    """
    panel = computing / max(1, panels)
    hidden = sum(max(0, x.times - 1) * min(x.seconds, panel) for x in waits)
    return HIDDEN_SHARE * min(hidden, computing - panel)


def _own_overhead(layout: Layout) -> int:
    return max(0, layout.overhead - _CLIENT_BYTES * layout.concurrent)


def _panel_bytes(read: StoredRead) -> int:
    layout = read.source.layout
    return layout.values_held(read.sides) * layout.dtype.itemsize


def _changes(read: StoredRead) -> bool:
    """Tell whether a task needs more than one panel of an input."""
    return read.times > 1 or read.sides != read.spans
