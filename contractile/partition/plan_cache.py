"""Plans that are kept, without their data, for calls that repeat."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import cache, partial
from typing import Any, TypeVar

from contractile.ir import Node
from contractile.ir.formula import Formula, shared_formula
from contractile.ir.ops.parameter import ParameterCall
from contractile.ir.signatures import Signature, exchanged
from contractile.partition.pipeline import Pipeline
from contractile.partition.request import Machine, Sink
from contractile.recipe import Cut, Read, Value

T = TypeVar("T")


class Recent:
    """A cache of the values that were last asked for, which threads can share."""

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
"""The eager programs and templates of ``compute``, ``store`` and ``explain``."""

# Most of a pipeline is of these types, which hold no node or formula.
_NEVER_VARIABLE = {int, float, bool, str, type(None), Cut, Machine, Read, Sink, Value}

_Rebuild = Callable[[Mapping[Any, Any]], Any]
"""Returns a copy of some record, given what replaces each of its nodes and formulas."""


class Template:
    """A pipeline that holds no data, and serves every program of one signature.

    The pipeline must have been planned for the program ``with_scalar_parameters``.
    """

    def __init__(self, pipeline: Pipeline, signature: Signature) -> None:
        nodes, _, rebuild = _variable_parts(pipeline)
        without_data = exchanged(nodes, signature.load_parameters())
        new: dict[Any, Any] = dict(zip(nodes, without_data, strict=True))
        self._nodes, self._formulas, self._rebuild = _variable_parts(rebuild(new))

    def bound(self, signature: Signature) -> Pipeline:
        """Return the pipeline for a program's own loads and scalars."""
        nodes = zip(self._nodes, signature.bound(self._nodes), strict=True)
        new: dict[Any, Any] = dict(nodes)
        for formula in self._formulas:
            new[formula] = _bound_formula(formula, signature.scalars)
        return self._rebuild(new)  # type: ignore[no-any-return]


def _bound_formula(formula: Formula, scalars: Sequence[Any]) -> Formula:
    operations = tuple(
        each._replace(call=each.call.bound(scalars))
        if isinstance(each.call, ParameterCall)
        else each
        for each in formula.operations
    )
    return shared_formula(formula.inputs, operations)


def _variable_parts(pipeline: Pipeline) -> tuple[list[Node], list[Formula], _Rebuild]:
    """Find a pipeline's nodes, and its formulas that have parameters.

    A pipeline is a tree of dataclasses, tuples and dicts, which is searched as such, so
    that a new kind of op or instruction needs no code here.
    """
    nodes: dict[Node, None] = {}
    formulas: dict[Formula, None] = {}

    def visit(value: Any) -> _Rebuild | None:
        """Return None for a value that is the same in every run."""
        if isinstance(value, Node):
            nodes[value] = None
        elif not isinstance(value, Formula):
            parts = {
                n: found
                for n, x in _parts(value)
                if type(x) not in _NEVER_VARIABLE and (found := visit(x))
            }
            return partial(_rebuilt, value, parts) if parts else None
        elif any(isinstance(x.call, ParameterCall) for x in value.operations):
            formulas[value] = None
        else:
            return None
        return lambda new: new.get(value, value)

    rebuild = visit(pipeline) or (lambda new: pipeline)
    return list(nodes), list(formulas), rebuild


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
