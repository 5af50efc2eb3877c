"""Plans that are kept, without their data, for calls that repeat."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from contractile.ir import Node
from contractile.ir.signatures import blanks_for, exchanged, signature_of
from contractile.partition.pipeline import Pipeline
from contractile.partition.request import Machine, Request

T = TypeVar("T")


class Recent:
    """The values that were last asked for, by any thread."""

    def __init__(self, most: int) -> None:
        self._most, self._lock = most, threading.Lock()
        self._cells: OrderedDict[Hashable, list[Any]] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """Threads that ask for a new key at the same time may each make its value."""
        with self._lock:
            # A long key is slow to compare, so each call does that only once.
            cell = self._cells.pop(key, [])
            self._cells[key] = cell
            if len(self._cells) > self._most:
                self._cells.popitem(last=False)
        if not cell:
            cell.append(make())
        return cell[0]  # type: ignore[no-any-return]

    def clear(self) -> None:
        with self._lock:
            self._cells.clear()


REPEATED = Recent(128)
"""What plain calls have planned or prepared."""


def remembered(
    kept: Recent, request: Request, machine: Machine, make: Callable[[], Pipeline]
) -> Pipeline:
    """The plan that ``make`` gives, or gave for a request like this one."""
    if (signature := signature_of(request.roots)) is None:
        return make()
    layouts = tuple(request.layouts.get(load) for load in signature.loads)
    key = signature.key, layouts, request.sinks, machine
    blanks = blanks_for(signature.loads)
    made: list[Pipeline] = []

    def blanked() -> Pipeline:
        made.append(make())
        return _rewired(made[0], blanks)

    plan = kept.get(key, blanked)
    return made[0] if made else _rewired(plan, {x: load for load, x in blanks.items()})


def _rewired(plan: Pipeline, loads: Mapping[Node, Node]) -> Pipeline:
    nodes = [x for each in plan.bindings for x in (*each.accumulators, *each.results)]
    nodes += [x for each in plan.bindings for x in each.reads]
    new = dict(zip(nodes, exchanged(nodes, loads), strict=True))

    def among(old: tuple[Node, ...]) -> tuple[Node, ...]:
        return tuple(new[x] for x in old)

    all_bindings = (
        x._replace(
            inputs=among(x.inputs),
            accumulators=among(x.accumulators),
            results=among(x.results),
            after=tuple(map(among, x.after)),
        )
        for x in plan.bindings
    )
    return replace(plan, bindings=tuple(all_bindings))
