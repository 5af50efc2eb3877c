"""Merges stages that read or compute the same large array, so they share one pass."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from math import inf
from typing import NamedTuple

from contractile.ir import Node, in_order
from contractile.partition.lowering.op_builder import Ends

_log = logging.getLogger(__name__)
_MOST_RESULTS = 32
# An array is worth sharing if it is this large beside a stage's largest.
_LARGE_SHARE = 0.2
_LEAST_GAIN = 0.97
# A stage whose arrays all have fewer bytes is no pass over the data.
_PASS_BYTES = 2**20


class Goal(NamedTuple):
    """A node to make: one of the program's results, or else one to materialise."""

    node: Node
    output: int | None = None


Group = tuple[Goal, ...]
"""The goals of one stage."""


class _Level(NamedTuple):
    """How long the chain of stages is that ends with a stage."""

    passes: int = 0
    small_stages: int = 0
    """Those since the last pass. They keep no two passes from sharing a stage."""

    def after(self, arrays: Sequence[Node]) -> _Level:
        """Return the level of a next stage, given its large arrays."""
        if arrays and all(x.nbytes < _PASS_BYTES for x in arrays):
            return _Level(self.passes, self.small_stages + 1)
        return _Level(self.passes + 1)


def ends_of(group: Group, materialised: Collection[Node]) -> Ends:
    """Return the nodes that a stage reads, and does not compute."""
    own = {node for node, output in group if output is None}
    return Ends(lambda x: x in materialised and x not in own)


def needs(group: Group, materialised: Collection[Node]) -> list[Node]:
    """List the results of other stages that a stage reads."""
    found: list[Node] = []
    for node, output in group:
        if output is not None and node in materialised:
            found.append(node)
        else:
            below = in_order([node], materialised)
            found += [x for x in below if x in materialised and x is not node]
    return found


def merged(
    goals: Sequence[Goal],
    materialised: Collection[Node],
    seconds: Callable[[Group], float],
    forced: Callable[[], bool] | None = None,
) -> list[Group]:
    """Group the goals into stages, in an order in which those can run.

    ``goals`` are in such an order. Two may share a stage if they have a large array in
    common, and the same level. They do if ``seconds`` shows a gain or, where ``forced``
    is given, if that says so.
    """
    if len(goals) < 2:
        return [(goal,) for goal in goals]
    level: dict[Node, _Level] = {}
    groups: list[tuple[_Level, Group]] = []
    holding: dict[tuple[_Level, Node], list[int]] = defaultdict(list)
    for goal in goals:
        arrays, read = _large_arrays(goal, materialised), needs((goal,), materialised)
        ours = max((level[x] for x in read), default=_Level()).after(arrays)
        if goal.output is None:
            level[goal.node] = ours
        # Slices of one array may share their reads.
        sliced = (x.operands[0] for x in arrays if x.is_view)
        places = [(ours, x) for x in dict.fromkeys((*arrays, *sliced))]
        others = dict.fromkeys(n for place in places for n in holding[place][-2:])
        for number in others:
            theirs = groups[number][1]
            if _gains(theirs, goal, seconds, forced):
                groups[number] = ours, (*theirs, goal)
                break
        else:
            why = "no merge gains" if others else "none at its level shares an array"
            _log.debug("start a stage for %s: %s", goal.node, why)
            number = len(groups)
            groups.append((ours, (goal,)))
        for place in places:
            if number not in holding[place][-2:]:
                holding[place].append(number)
    if len(groups) < len(goals):
        groups.sort(key=lambda each: each[0])
    return [group for _, group in groups]


def _gains(
    group: Group,
    goal: Goal,
    seconds: Callable[[Group], float],
    forced: Callable[[], bool] | None,
) -> bool:
    if len(group) >= _MOST_RESULTS:
        _log.debug("do not merge %s with %s: it is full", goal.node, group[0].node)
        return False
    if forced is not None:
        return forced() and seconds((*group, goal)) < inf
    apart = seconds(group) + seconds((goal,))
    together = seconds((*group, goal))
    gains = together < _LEAST_GAIN * apart
    _log.debug(
        "%s %s with %s: %.3g s together, %.3g s apart",
        "merge" if gains else "do not merge",
        *(goal.node, group[0].node, together, apart),
    )
    return gains


def _large_arrays(goal: Goal, materialised: Collection[Node]) -> list[Node]:
    if not goal.node.has_known_shape:
        return []
    ends = ends_of((goal,), materialised)
    nodes = [goal.node] if goal.node in ends else in_order([goal.node], ends)
    nodes = [x for x in nodes if x in ends or not x.is_view]
    arrays = [x for x in nodes if x.operands or x in ends]
    least = _LARGE_SHARE * max(x.nbytes for x in arrays)
    # A file of bytes is not small beside its own values in a wider dtype.
    most_values = max(x.size for x in arrays)
    return [x for x in reversed(nodes) if x.nbytes >= least or x.size == most_values]
