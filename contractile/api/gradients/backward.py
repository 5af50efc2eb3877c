"""The walk from a result back to its variables, and the table of rules.

A node's *cotangent* is the gradient of the result with respect to that node, and has
its shape and dtype. A rule turns it into a term of one operand's cotangent.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple, TypeVar

import numpy as np

from contractile.api.array import as_array
from contractile.api.gradients.shifts import cancelling_shifts
from contractile.dask_interop import as_lazy
from contractile.dask_interop.inputs import from_node
from contractile.ir import Apply, Node, build
from contractile.ir.ops.apply import origin_of
from contractile.ir.tracing import NoGradientError, variable, varying, without


class Cotangent(NamedTuple):
    """A cotangent that is ``values`` where ``mask`` holds, and otherwise zero.

    The mask is applied as late as possible. So the derivative of a value that ``where``
    did not choose is dropped, where multiplying by zero would keep its NaN.
    """

    values: Node
    mask: Node | None = None

    @property
    def node(self) -> Node:
        if self.mask is None:
            return self.values
        return build.elementwise(np.where, self.mask, self.values, 0)


Rule = Callable[[Any, Cotangent, int], Node | Cotangent | None]
"""Takes a node, its cotangent and an operand's position. None stands for zero."""
R = TypeVar("R", bound=Rule)

_RULES: dict[type[Node], Rule] = {}


def rule(kind: type[Node]) -> Callable[[R], R]:
    """Register the gradient rule for a kind of node."""

    def register(function: R) -> R:
        _RULES[kind] = function
        return function

    return register


def pull_back(result: Node, cotangent: Node, variables: Sequence[Node]) -> list[Node]:
    """Return each variable's cotangent, given the result's."""
    ends = set(variables)
    order = varying([result], ends)
    moving = set(order) - cancelling_shifts(order)
    terms: dict[Node, list[Cotangent]] = defaultdict(list)
    terms[result].append(Cotangent(cotangent))
    for node in reversed(order):
        if node in ends or node not in terms or not node.size:
            continue
        total = added(terms.pop(node))
        for position, operand in enumerate(_producer(node).operands):
            if operand not in moving or not operand.size:
                continue
            if operand.dtype.kind == "c":
                first = next(x for x in varying([operand], ends) if x.dtype.kind == "c")
                raise NoGradientError(f"{name_of(first)} with a complex result")
            if (term := _term(node, total, position)) is not None:
                terms[operand].append(term)
    return [
        added(terms[x]).node if x in terms else build.full(x.shape, 0, x.dtype)
        for x in variables
    ]


def through(function: Callable[..., Any], g: Any, *arguments: Any, by: int = 0) -> Any:
    """Return the cotangent of the lazy argument ``by``, given that of the result.

    With this a rule states its operation again, in operations that have rules.
    """
    marked = variable(node_in(arguments[by]))
    result = node_in(function(*arguments[:by], lazy(marked), *arguments[by + 1 :]))
    terms = pull_back(result, build.cast(node_in(g), result.dtype), [marked])
    return lazy(without(terms, {marked})[0])


def lazy(node: Node) -> Any:
    """Wrap a node in an array, on which a rule can call NumPy's functions."""
    return as_array(from_node(node))


def node_in(array: Any) -> Node:
    return as_lazy(array, "a cotangent").node


def added(terms: Sequence[Cotangent]) -> Cotangent:
    if len(terms) == 1:
        return terms[0]
    masks = list(dict.fromkeys(x.mask for x in terms))
    values = [x.values if len(masks) == 1 else x.node for x in terms]
    total = reduce(partial(build.elementwise, np.add), values)
    if None in masks:
        return Cotangent(total)
    return Cotangent(total, reduce(partial(build.elementwise, np.logical_or), masks))


def name_of(node: Node) -> str:
    """Name a node's operation for an error."""
    if (call := _producer(node).function_call) is None:
        return type(node).__name__.lower()
    name = call.known_name or getattr(call.function, "__name__", repr(call.function))
    return name.removeprefix("contractile.").removeprefix("lapack_")


def _producer(node: Node) -> Node:
    """Return the node that computes this one, perhaps among other results."""
    return origin_of(node)[0] if isinstance(node, Apply) else node


def _term(node: Node, cotangent: Cotangent, position: int) -> Cotangent | None:
    operand = _producer(node).operands[position]
    if type(node) not in _RULES:
        raise NoGradientError(name_of(node))
    term = _RULES[type(node)](node, cotangent, position)
    if term is None:
        return None
    values, mask = Cotangent(term) if isinstance(term, Node) else term
    values = build.broadcast_to(build.cast(values, operand.dtype), operand.shape)
    return Cotangent(values, mask)
