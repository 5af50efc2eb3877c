"""Plans that are kept, without their data, for calls that repeat."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cache, lru_cache, partial
from math import inf
from typing import Any, TypeVar

from contractile.ir import Node
from contractile.ir.formula import Formula, shared_formula
from contractile.ir.ops.parameter import ParameterCall
from contractile.ir.signatures import Signature, exchanged
from contractile.partition.pipeline import Pipeline
from contractile.partition.request import Machine, Sink
from contractile.partition.stage import Stage
from contractile.recipe import Cut, Read, Recipe, Value

T = TypeVar("T")


class Recent:
    """A cache of the values that were last asked for, which threads can share."""

    def __init__(self, most: int) -> None:
        self._most, self._lock = most, threading.Lock()
        self._cells: OrderedDict[Hashable, list[Any]] = OrderedDict()
        self.generation = object()
        """Another object after each ``clear``."""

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
            self.generation = object()


REPEATED = Recent(128)
"""The eager programs and templates of ``compute``, ``store`` and ``explain``."""

_MOST_WITH_DATA = 8


def cache_for(signature: Signature, usual: Recent) -> Recent:
    """Return the cache in which a program's plans belong.

    Plans that may hold data are kept by the program's largest load, and so go with it.
    A table of weak keys would never let go of a load that a closure refers to.
    """
    if not signature.holds_data:
        return usual
    largest = max(signature.loads, key=lambda x: x.nbytes)
    caches = vars(largest).setdefault("caches", {})
    if caches.get("generation") is not usual.generation:
        caches.update(generation=usual.generation, plans=Recent(_MOST_WITH_DATA))
    return caches["plans"]  # type: ignore[no-any-return]


# Most of a pipeline is of these types, which hold no node or formula.
_NEVER_VARIABLE = {int, float, bool, str, type(None), Cut, Machine, Read, Sink, Value}

_Rebuild = Callable[[Mapping[Any, Any]], Any]
"""Returns a copy of some record, given what replaces each of its nodes and formulas."""


@dataclass
class Timing:
    """What the runs of one plan have shown."""

    last: float = inf
    """The seconds of the latest run on threads."""


class Template:
    """A pipeline that holds no load, and serves every program of one signature.

    The pipeline must have been planned for the program ``with_scalar_parameters``.
    """

    def __init__(self, pipeline: Pipeline, signature: Signature) -> None:
        self.timing, self._program = Timing(), signature.template()
        _, self._formulas, self._rebuild_stages = _variable_parts(pipeline.stages)
        self._latest: tuple[list[Formula], tuple[Stage, ...]] = [], pipeline.stages
        """The formulas and stages of the last run, which a loop often has again."""
        nodes, _, rebuild = _variable_parts(replace(pipeline, stages=()))
        without_data = exchanged(nodes, signature.load_parameters())
        new: dict[Any, Any] = dict(zip(nodes, without_data, strict=True))
        self._nodes, _, self._rebuild = _variable_parts(rebuild(new))

    def bound(self, signature: Signature) -> Pipeline:
        """Return the pipeline for a program's own loads and scalars."""
        formulas = [_bound_formula(x, signature.scalars) for x in self._formulas]
        latest, stages = self._latest
        if formulas != latest:
            stages = self._rebuild_stages(
                dict(zip(self._formulas, formulas, strict=True))
            )
            self._latest = formulas, stages
        bound = signature.bound(self._nodes, self._program)
        nodes = dict(zip(self._nodes, bound, strict=True))
        return replace(self._rebuild(nodes), stages=stages)  # type: ignore[no-any-return]


def _bound_formula(formula: Formula, scalars: Sequence[Any]) -> Formula:
    operations = tuple(
        each._replace(call=each.call.bound(scalars))
        if isinstance(each.call, ParameterCall)
        else each
        for each in formula.operations
    )
    return shared_formula(formula.inputs, operations)


def _variable_parts(pipeline: object) -> tuple[list[Node], list[Formula], _Rebuild]:
    """Find the nodes in a part of a pipeline, and its formulas that have parameters.

    A pipeline is a tree of dataclasses, tuples and dicts, which is searched as such, so
    that a new kind of op or instruction needs no code here.
    """
    nodes: dict[Node, None] = {}
    formulas: dict[Formula, None] = {}
    rebuild = _rebuilder(pipeline, nodes, formulas) or (lambda new: pipeline)
    return list(nodes), list(formulas), rebuild


def _rebuilder(
    value: Any, nodes: dict[Node, None], formulas: dict[Formula, None]
) -> _Rebuild | None:
    """Add a value's nodes and formulas to those found. Return None if it has none."""
    if isinstance(value, Node):
        nodes[value] = None
    elif isinstance(value, Recipe):
        own: dict[Formula, None] = {}
        rebuild = _rebuilder_of_parts(value, nodes, own)
        formulas.update(own)
        return rebuild and _remembering(rebuild, list(own))
    elif not isinstance(value, Formula):
        return _rebuilder_of_parts(value, nodes, formulas)
    elif any(isinstance(x.call, ParameterCall) for x in value.operations):
        formulas[value] = None
    else:
        return None
    return lambda new: new.get(value, value)


def _rebuilder_of_parts(
    value: Any, nodes: dict[Node, None], formulas: dict[Formula, None]
) -> _Rebuild | None:
    parts = {
        n: found
        for n, x in _parts(value)
        if type(x) not in _NEVER_VARIABLE and (found := _rebuilder(x, nodes, formulas))
    }
    return partial(_rebuilt, value, parts) if parts else None


def _remembering(rebuild: _Rebuild, formulas: Sequence[Formula]) -> _Rebuild:
    """Give the same recipe again while its own scalars stay, whatever others do, so
    that tasks find the slice loops of the last round."""

    @lru_cache(1)
    def latest(*bound: Formula) -> Any:
        return rebuild(dict(zip(formulas, bound, strict=True)))

    return lambda new: latest(*[new[x] for x in formulas])


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, tuple | list):
        return enumerate(value)
    if isinstance(value, dict):
        return value.items()
    return [(name, getattr(value, name)) for name in _field_names(value.__class__)]


@cache
def _field_names(kind: type) -> list[str]:
    return [x.name for x in fields(kind) if x.init] if is_dataclass(kind) else []


def _rebuilt(value: Any, parts: Mapping[Any, _Rebuild], new: Mapping[Any, Any]) -> Any:
    changes = {name: rebuild(new) for name, rebuild in parts.items()}
    if isinstance(value, dict):
        return value | changes
    if isinstance(value, tuple | list):
        items = (changes.get(n, x) for n, x in enumerate(value))
        return getattr(value, "_make", type(value))(items)
    return replace(value, **changes)
