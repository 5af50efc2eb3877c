"""The warning for a loop that computes its whole history again in each round.

In such a loop, the first round's nodes have been computed by every job, the second
round's by one job less, and so on. A part that all rounds merely share has one count.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from contractile.callers import callers_level, callers_line
from contractile.ir import Node

# The history must have grown in so many jobs in a row, all started by one line.
_ROUNDS = 4
# Less repeated work is not worth a warning. Planning a node counts as so many points.
_LEAST_POINTS, _NODE_POINTS = 200_000, 5000


@dataclass
class _Line:
    """What is known of the jobs that one line of the user's program has started."""

    depth: int = 0
    """The number of rounds of history that the last job went through."""
    growths: int = 0
    has_warned: bool = False


_TIMES_COMPUTED: WeakKeyDictionary[Node, int] = WeakKeyDictionary()
_LINES: dict[str, _Line] = {}


def note_computed(caller: str, nodes: Sequence[Node]) -> None:
    """Count a job's nodes, and warn once for each line that repeats a history."""
    before = {x: _TIMES_COMPUTED.get(x, 0) for x in nodes if x.operands}
    for node, times in before.items():
        _TIMES_COMPUTED[node] = times + 1
    if (depth := len(set(before.values()))) < 3:
        return
    line = _LINES.setdefault(callers_line(), _Line())
    line.growths = line.growths + 1 if depth > line.depth else 0
    line.depth = depth
    if line.has_warned or line.growths < _ROUNDS:
        return
    repeated = (x for x, times in before.items() if times and not x.is_view)
    if sum(x.points + _NODE_POINTS for x in repeated) >= _LEAST_POINTS:
        line.has_warned = True
        warnings.warn(
            f"{caller}: each round of this loop computes all the earlier rounds "
            "again, since an array that it updates stays lazy. End the round with "
            "x = ct.compute(x) if that array is small, or else x = ct.persist(x)",
            RuntimeWarning,
            stacklevel=callers_level(),
        )
