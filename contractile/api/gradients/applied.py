"""The gradient rule of `Apply`, which looks its function up in a table."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from contractile.api.gradients.backward import Cotangent, lazy, name_of, node_in, rule
from contractile.api.gradients.views import summed_to
from contractile.ir import Apply, Node, Slot
from contractile.ir.ops.apply import origin_of
from contractile.ir.tracing import NoGradientError


class Use(NamedTuple):
    """Says which derivative of a function is wanted."""

    g: Any
    """The cotangent of one result, as a lazy array."""
    value: Any
    """That result."""
    result: int
    """Its number."""
    operand: int
    """The number of the array argument whose cotangent is wanted."""


FunctionRule = Callable[..., Any]
"""Takes a `Use` and the function's arguments, with lazy arrays for its nodes. It
returns a lazy array to which the operand broadcasts, a `Cotangent` of the operand's
shape, or None for zero."""
F = TypeVar("F", bound=FunctionRule)

_RULES: dict[Callable[..., Any], FunctionRule] = {}


def function_rule(*functions: Callable[..., Any]) -> Callable[[F], F]:
    """Register the gradient rule for functions that `Apply` calls."""

    def register(each: F) -> F:
        _RULES.update(dict.fromkeys(functions, each))
        return each

    return register


@rule(Apply)
def _apply(node: Apply, cotangent: Cotangent, position: int) -> Node | Cotangent | None:
    applied, number = origin_of(node)
    call, operands = applied.call, applied.operands
    if call.function not in _RULES:
        raise NoGradientError(name_of(node))
    use = Use(lazy(cotangent.node), lazy(node), number, position)
    arguments = [lazy(operands[x]) if type(x) is Slot else x for x in call.arguments]
    term = _RULES[call.function](use, *arguments, **dict(call.keywords))
    if term is None or isinstance(term, Cotangent):
        return term
    return summed_to(node_in(term), operands[position].shape)
