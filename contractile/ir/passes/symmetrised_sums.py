"""Adds the terms of a sum before their transposes, which are then needed only once.

``(a + a.T) + (b + b.T)`` becomes ``s + s.T`` for ``s = a + b``, and likewise for any
signs and permutations that the terms have in common. Only the order of a sum changes.
A factor moves with its term only if it is a power of two, which rounds nothing.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from math import frexp
from typing import Any, NamedTuple

import numpy as np

from contractile.ir import build
from contractile.ir.calls import Slot
from contractile.ir.formula import Places, in_place, operands_of
from contractile.ir.ops.base import Node
from contractile.ir.ops.map import Map
from contractile.ir.walking import in_order, transform

# Smaller terms may as well be materialised one by one.
LARGE_BYTES = 2**20
_SIGNS = {np.add: (1, 1), np.subtract: (1, -1), np.negative: (-1,)}


class _Term(NamedTuple):
    factor: float
    node: Node
    places: Places


Pattern = frozenset[tuple[float, Places]]
"""The factors and axes with which an array appears in a sum, relative to the first."""


def add_before_transposing(roots: Sequence[Node]) -> list[Node]:
    """Regroup each large sum in which several terms are transposed alike."""
    nodes = in_order(roots)
    if not any(x.is_view and x.ndim > 1 and _is_large_result(x) for x in nodes):
        return list(roots)
    readers = Counter([*roots, *(x for node in nodes for x in node.operands)])
    inner = {
        x
        for node in filter(_is_linear, nodes)
        for x in node.operands
        if _is_linear(x) and readers[x] == 1 and x.shape == node.shape
    }
    new: dict[Node, Node] = {}

    def rule(node: Node, operands: tuple[Node, ...]) -> Node:
        regrouped = None
        if _is_linear(node) and node not in inner and _is_large_result(node):
            terms = [x._replace(node=new[x.node]) for x in _terms(node, inner)]
            regrouped = _regrouped(node, terms)
        new[node] = regrouped or node.with_operands(operands)
        return new[node]

    return transform(roots, rule)


def _is_large_result(node: Node) -> bool:
    beneath = node.operands[0] if node.is_view else node
    return beneath.nbytes >= LARGE_BYTES and bool(beneath.operands)


def _factors(node: Node) -> list[tuple[int, float]] | None:
    """Return each operand's factor, if the node is a sum of them with exact factors."""
    if not isinstance(node, Map) or node.call.keywords or node.dtype.char not in "fdFD":
        return None
    function: Any = node.call.function
    arguments = node.call.arguments
    scalars = [x for x in arguments if type(x) is not Slot]
    if any(x.dtype != node.dtype for x in node.operands):
        return None
    if function is np.add or function is np.subtract or function is np.negative:
        pairs = zip(arguments, _SIGNS[function], strict=True)
        return None if any(scalars) else [x for x in pairs if type(x[0]) is Slot]
    if len(scalars) != 1 or not _is_power_of_two(scalar := scalars[0]):
        return None
    if function is np.multiply:
        return [(0, float(scalar))]
    divides = function is np.divide and type(arguments[0]) is Slot
    return [(0, 1 / float(scalar))] if divides else None


def _is_power_of_two(scalar: Any) -> bool:
    is_real = isinstance(scalar, int | float | np.integer | np.floating)
    return is_real and 2**-8 <= abs(scalar) <= 2**8 and abs(frexp(scalar)[0]) == 0.5


def _is_linear(node: Node) -> bool:
    return _factors(node) is not None


def _terms(top: Node, inner: set[Node]) -> list[_Term]:
    """List a sum's terms in the order in which they were written."""
    terms, waiting = [], [_Term(1, *in_place(top))]
    while waiting:
        term = factor, node, places = waiting.pop()
        if node is top or node in inner:
            assert isinstance(node, Map)
            operands = operands_of(node, places)
            scaled = reversed(_factors(node) or [])
            waiting += [_Term(factor * own, *operands[n]) for n, own in scaled]
        else:
            terms.append(term)
    return terms


def _regrouped(top: Node, terms: Sequence[_Term]) -> Node | None:
    uses: dict[Node, list[_Term]] = defaultdict(list)
    for term in terms:
        uses[term.node].append(term)
    alike: dict[Pattern, list[_Term]] = defaultdict(list)
    for node, own in uses.items():
        if (pattern := _pattern(top, own)) and _is_large_result(node):
            alike[pattern].append(own[0])
    shared = {pattern: firsts for pattern, firsts in alike.items() if len(firsts) > 1}
    if not shared or not all(2**-16 <= abs(x.factor) <= 2**16 for x in terms):
        return None
    taken = {term.node for firsts in shared.values() for term in firsts}
    rest = [term for term in terms if term.node not in taken]
    for pattern, firsts in shared.items():
        total = _sum(firsts, top)
        ordered = sorted(pattern, key=lambda x: [n or 0 for n in x[1]])
        rest += [_Term(factor, total, places) for factor, places in ordered]
    return _sum(rest, top)


def _pattern(top: Node, uses: Sequence[_Term]) -> Pattern | None:
    """Describe the uses of one array, if they are several different transposes."""
    first, axes = uses[0], in_place(top)[1]
    wanted = Counter(x for x in axes if x is not None)
    pattern = set()
    for factor, _, places in uses:
        if Counter(x for x in places if x is not None) != wanted:
            return None
        moved = dict(zip(first.places, places, strict=True))
        pattern.add((factor / first.factor, tuple(moved.get(x) for x in axes)))
    distinct = len({places for _, places in pattern})
    return frozenset(pattern) if distinct == len(uses) > 1 else None


def _sum(terms: Iterable[_Term], like: Node) -> Node:
    total = None
    for factor, node, places in terms:
        term = build.move(node, places, like.shape)
        if total is not None and factor == -1:
            total = build.elementwise(np.subtract, total, term)
            continue
        term = term if factor == 1 else build.elementwise(np.multiply, term, factor)
        total = term if total is None else build.elementwise(np.add, total, term)
    assert total is not None
    return total
