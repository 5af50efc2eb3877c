"""Stages that read or compute the same large array become one, and share the pass."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from contractile.ir import Node, Select, View, in_order
from contractile.partition.lowering.op_builder import Ends

_MOST_RESULTS = 32
# An array is worth sharing if it is this large beside a stage's largest.
_LARGE_SHARE = 0.2
_LEAST_GAIN = 0.97


class Goal(NamedTuple):
    """A node to make: one of the program's results, or else one to keep."""

    node: Node
    output: int | None = None


Group = tuple[Goal, ...]


def ends_of(group: Group, kept: Collection[Node]) -> Ends:
    own = {node for node, output in group if output is None}
    return Ends(lambda x: x in kept and x not in own)


def needs(group: Group, kept: Collection[Node]) -> list[Node]:
    """The results of other stages that a stage reads."""
    found: list[Node] = []
    for node, output in group:
        if output is not None and node in kept:
            found.append(node)
        else:
            found += [x for x in in_order([node], kept) if x in kept and x is not node]
    return found


def merged(
    goals: Sequence[Goal], kept: Collection[Node], seconds: Callable[[Group], float]
) -> list[Group]:
    """The stages, in an order in which they can run. ``goals`` are in such an order."""
    if len(goals) < 2:
        return [(goal,) for goal in goals]
    level: dict[Node, int] = {}
    groups: list[tuple[int, Group]] = []
    holding: dict[tuple[int, Node], list[int]] = defaultdict(list)
    for goal in goals:
        ours = 1 + max((level[x] for x in needs((goal,), kept)), default=0)
        if goal.output is None:
            level[goal.node] = ours
        places = [(ours, x) for x in _large_arrays(goal, kept)]
        others = dict.fromkeys(n for place in places for n in holding[place][-2:])
        for number in others:
            theirs = groups[number][1]
            if len(theirs) < _MOST_RESULTS and _gains(theirs, goal, seconds):
                groups[number] = ours, (*theirs, goal)
                break
        else:
            number = len(groups)
            groups.append((ours, (goal,)))
        for place in places:
            holding[place] += [number] * (number not in holding[place][-2:])
    if len(groups) < len(goals):
        groups.sort(key=lambda each: each[0])
    return [group for _, group in groups]


def _gains(group: Group, goal: Goal, seconds: Callable[[Group], float]) -> bool:
    apart = seconds(group) + seconds((goal,))
    return seconds((*group, goal)) < _LEAST_GAIN * apart


def _large_arrays(goal: Goal, kept: Collection[Node]) -> list[Node]:
    if isinstance(goal.node, Select):
        return []
    ends = ends_of((goal,), kept)
    nodes = [goal.node] if goal.node in ends else in_order([goal.node], ends)
    nodes = [x for x in nodes if x in ends or not isinstance(x, View)]
    least = _LARGE_SHARE * max(x.nbytes for x in nodes if x.operands or x in ends)
    return [x for x in reversed(nodes) if x.nbytes >= least]
