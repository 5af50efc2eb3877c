"""Names for nodes that are the same in every process and every release.

Stopped jobs hold them, so a change to what goes into one needs a new ``VERSION``.
They hold no address, no Dask name, and nothing that only steers the planner.
"""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from contractile.ir.nodes import (
    Call,
    Concat,
    Contract,
    Load,
    Map,
    Node,
    Reduce,
    Select,
    View,
)
from contractile.ir.walking import in_order

VERSION = 2
_LIBRARIES = ("numpy", "scipy.special")


class Digests:
    """``state`` gives the text for a load, or for a map whose function has no name
    that vouches for it."""

    def __init__(self, state: Callable[[Node], str]) -> None:
        self._state = state
        self._known: dict[Node, str] = {}

    def of(self, root: Node) -> str:
        for node in () if root in self._known else in_order([root], self._known):
            if node not in self._known:
                below = [self._known[x] for x in node.operands]
                parts = VERSION, node.shape, node.dtype.name, self._facts(node), below
                digest = hashlib.sha256(repr(parts).encode())
                self._known[node] = digest.hexdigest()[:24]
        return self._known[root]

    def _facts(self, node: Node) -> Any:
        if isinstance(node, Load):
            return "load", self._state(node)
        if isinstance(node, View):
            return "view", [(axis, _index(index)) for axis, index in node.picks]
        if isinstance(node, Map):
            name = known_name(node.call) or self._state(node)
            keywords = [(key, _scalar(value)) for key, value in node.call.keywords]
            return "map", name, list(map(_scalar, node.call.arguments)), keywords
        if isinstance(node, Contract):
            stated = node.contraction
            terms = (*stated.inputs, stated.output, (stated.component,))
            number = {x: n for n, x in enumerate(dict.fromkeys(sum(terms, ())))}
            numbered = [[number[label] for label in term] for term in terms]
            return "contract", numbered, sorted(stated.conjugate)
        if isinstance(node, Reduce):
            how = node.reducer
            return "reduce", node.axes, how.name, how.skip_nan, float(how.ddof), how.k
        if isinstance(node, Concat):
            return "concat", node.axis
        return ("select", node.form) if isinstance(node, Select) else "reshape"


def known_name(call: Call) -> str | None:
    """Anyone can give a function any name, so only a library's own has one here."""
    function = call.function
    name = getattr(function, "__name__", "")
    for library in _LIBRARIES:
        if getattr(sys.modules.get(library), name, None) is function:
            return f"{library}.{name}"
    ours = str(getattr(function, "__module__", "")).startswith("contractile.")
    return f"contractile.{name}" if ours else None


def _index(index: Any) -> Any:
    return (
        (index.start, index.step, len(index))
        if isinstance(index, range)
        else index.digest
    )


def _scalar(value: Any) -> str:
    """NumPy's own ``repr`` follows its print options."""
    if isinstance(value, np.generic | np.ndarray):
        if value.dtype.char == "G":  # Its ``item`` is a NumPy scalar again.
            with np.printoptions(legacy=False):
                return f"{value.dtype.name} {value.item()!r}"
        exact: Any = np.format_float_scientific if value.dtype.char == "g" else None
        return f"{value.dtype.name} {exact(value) if exact else repr(value.item())}"
    return value.name if isinstance(value, np.dtype) else repr(value)
