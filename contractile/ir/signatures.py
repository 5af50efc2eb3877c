"""Programs without their data, so that one plan serves all programs that are alike."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from contractile.ir.calls import Call
from contractile.ir.ops.base import Node
from contractile.ir.ops.load import Load
from contractile.ir.ops.map import Map
from contractile.ir.ops.parameter import ParameterCall, parameter, varying_scalars
from contractile.ir.walking import in_order, program_nodes, transform


class Signature(NamedTuple):
    """A program, divided into what decides its plan and the values of one run."""

    key: Hashable
    """Equal for programs that differ only in their loads' origins and their scalars."""
    nodes: list[Node]
    """In an order that is the same for programs with equal keys."""
    loads: list[Load]
    scalars: list[Any]
    calls: dict[Node, ParameterCall]
    """For each map that has some of those scalars, its call with them as parameters."""
    holds_data: bool
    """Whether the key and any plan may keep a user's data alive, as a closure or an
    array of positions does."""

    def with_scalar_parameters(self, roots: Sequence[Node]) -> list[Node]:
        """Return the program with its scalars marked as parameters."""

        def rule(node: Node, operands: tuple[Node, ...]) -> Node:
            if node in self.calls:
                return Map(node.shape, node.dtype, operands, self.calls[node])
            return _on(node, operands)

        return transform(roots, rule) if self.calls else list(roots)

    def load_parameters(self) -> dict[Node, Node]:
        """Return the parameter that stands for each load."""
        return {x: parameter(n, x.shape, x.dtype) for n, x in enumerate(self.loads)}

    def template(self) -> list[Node]:
        """Return ``nodes`` with parameters for both the loads and the scalars."""
        marked = self.with_scalar_parameters(self.nodes)
        return exchanged(marked, self.load_parameters())

    def bound(self, roots: Sequence[Node], template: Sequence[Node]) -> list[Node]:
        """Give this program's loads and scalars to the parameters of some nodes.

        They are built on the ``template`` of any program with this key.
        """
        new = dict(zip(template, self.nodes, strict=True))
        for node in in_order([x for x in roots if x not in new], new):
            if node in new:
                continue
            operands = tuple([new[x] for x in node.operands])
            if isinstance(call := node.function_call, ParameterCall):
                call = call.bound(self.scalars)
                new[node] = Map(node.shape, node.dtype, operands, call)
            else:
                new[node] = _on(node, operands)
        return [new[x] for x in roots]


def signature_of(roots: Sequence[Node]) -> Signature:
    """Return the program's signature.

    Raises ValueError if the program is past the limit on operations.
    """
    number: dict[Node, int] = {}
    key: list[Hashable] = []
    loads, scalars, calls = [], _Scalars(), dict[Node, ParameterCall]()
    holds_data = False
    for node in program_nodes(roots):
        number[node] = len(number)
        if isinstance(node, Load):
            loads.append(node)
            key.append((node.shape, node.dtype))
            continue
        holds_data = holds_data or node.may_hold_data
        facts = node.facts()
        if isinstance(node, Map) and (varying := varying_scalars(node, node.call)):
            calls[node] = call = scalars.marked(node.call, [n for n, _ in varying])
            without_values = call.bound({n: None for _, n in call.parameters})
            facts = without_values, call.parameters, *varying
        operands = [number[x] for x in node.operands]
        key.append((type(node), node.shape, node.dtype, facts, *operands))
    whole_key = _Key((*key, *[number[x] for x in roots]))
    return Signature(whole_key, list(number), loads, scalars.values, calls, holds_data)


class _Key(tuple):
    """A long tuple whose hash is worked out once."""

    @cached_property
    def _hash(self) -> int:
        return tuple.__hash__(self)

    def __hash__(self) -> int:
        return self._hash


class _Scalars:
    """Numbers a program's scalars.

    Equal scalars in the same argument of the same function share a number, so that
    equal stages stay equal and are planned once.
    """

    def __init__(self) -> None:
        self.values: list[Any] = []
        self._numbers: dict[Hashable, int] = {}

    def marked(self, call: Call, positions: Sequence[int]) -> ParameterCall:
        parameters = []
        for position in positions:
            value = call.arguments[position]
            use = position, Call(call.function, (value,))  # Calls compare by bits.
            if use not in self._numbers:
                self._numbers[use] = len(self.values)
                self.values.append(value)
            parameters.append((position, self._numbers[use]))
        return ParameterCall(
            call.function, call.arguments, call.keywords, tuple(parameters)
        )


def exchanged(roots: Sequence[Node], new: Mapping[Node, Node]) -> list[Node]:
    """Return the program with other nodes in the place of some, and no other change."""
    return transform(roots, lambda node, operands: new.get(node) or _on(node, operands))


def _on(node: Node, operands: tuple[Node, ...]) -> Node:
    """Return the node on other operands, without simplifying it."""
    return node if operands == node.operands else replace(node, operands=operands)
