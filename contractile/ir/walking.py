"""Graph traversals that need no recursion, since programs can be very deep."""

from __future__ import annotations

from collections.abc import Callable, Container, Generator, Iterable, Sequence
from dataclasses import fields
from typing import Any, TypeVar

from contractile import limits
from contractile.ir.ops.base import Node

# A job walks its program some twenty times, so the root of a short one keeps its order.
_MOST_REMEMBERED = 64

T = TypeVar("T")
Recursion = Generator[Any, Any, T]
"""A recursive function written as a generator, which yields the calls it makes."""


def unwind(call: Recursion[T]) -> T:
    """Run such a function with an explicit stack, and return its value."""
    stack: list[Recursion[Any]] = [call]
    value = None
    while stack:
        try:
            stack.append(stack[-1].send(value))
            value = None
        except StopIteration as done:
            stack.pop()
            value = done.value
    return value  # type: ignore[return-value]


def in_order(roots: Iterable[Node], ends: Container[Node] = ()) -> list[Node]:
    """Return the roots and all nodes beneath them, each after its operands.

    The walk stops at nodes in ``ends``, unless they are roots.
    """
    done: dict[Node, None] = {}
    for root in roots:
        if not ends and (beneath := vars(root).get("beneath")) is not None:
            done.update(beneath)
            done[root] = None
            continue
        is_first = not done
        path = [] if root in done else [(root, iter(root.operands))]
        while path:
            for operand in path[-1][1]:
                if operand in done:
                    continue
                if operand not in ends and operand.operands:
                    path.append((operand, iter(operand.operands)))
                    break
                done[operand] = None
            else:
                done[path.pop()[0]] = None
        if is_first and not ends and len(done) <= _MOST_REMEMBERED:
            vars(root)["beneath"] = beneath = done.copy()
            del beneath[root]
    return list(done)


def program_nodes(roots: Iterable[Node]) -> list[Node]:
    """Return ``in_order(roots)``, or raise ValueError if the program is too long."""
    nodes = in_order(roots)
    if len(nodes) > limits.NODES:
        operations = sum(1 for node in nodes if node.operands)
        remedy = "compute or store a part first"
        limits.require(operations, limits.NODES, "operations", remedy)
    return nodes


def transform(
    roots: Sequence[Node], rule: Callable[[Node, tuple[Node, ...]], Node]
) -> list[Node]:
    """Give each node to ``rule`` with its new operands, from the loads upwards."""
    new: dict[Node, Node] = {}
    for node in in_order(roots):
        new[node] = rule(node, tuple([new[x] for x in node.operands]))
    return [new[root] for root in roots]


Flat = list[tuple[type[Node], dict[str, Any]]]


def flatten(root: Node) -> Flat:
    """Return the graph as a list, which pickles without recursion."""
    number = {node: n for n, node in enumerate(in_order([root]))}
    flat = []
    for node in number:
        state = {each.name: getattr(node, each.name) for each in fields(node)}
        state.pop("key", None)  # It may be an address in this process.
        state["operands"] = [number[x] for x in node.operands]
        flat.append((type(node), state))
    return flat


def unflatten(flat: Flat) -> Node:
    nodes: list[Node] = []
    for kind, state in flat:
        operands = tuple(nodes[n] for n in state["operands"])
        values: dict[str, Any] = state | {"operands": operands}
        nodes.append(kind(**values))
    return nodes[-1]
