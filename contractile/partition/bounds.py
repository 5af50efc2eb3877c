"""The least time that some work can take, and whether a plan is near enough to it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from math import prod
from typing import TypeVar

from contractile.ir import Contract, Node, in_order
from contractile.kernels.costs import element_seconds
from contractile.partition import rates
from contractile.partition.work import Work

T = TypeVar("T")
_NEAR, _MOST_SPARE_SECONDS, _WORTH_ANY_SEARCH = 0.25, 0.3, 20.0
# About what a few more estimates take of all threads' time.
_TRIFLE_SECONDS = 0.008
# The same for a few more stages, each with its own model.
_ROUGH_TRIFLE_SECONDS = 0.04


def least_seconds(work: Work) -> float:
    """One thread's time for the arithmetic, and to go through each input once."""
    dense = (x for x in work.inputs if x.layout.home != "sparse")
    seconds = sum(x.nbytes * rates.reach(x.nbytes) for x in dense)
    for link in work.links:
        if link.formula is not None:
            each = element_seconds(link.formula, None, True)
            seconds += link.points * each
        elif link.kind == "product":
            half = 0.5 if work.mirror else 1
            seconds += link.points * rates.multiply_add(link.dtype) * half
    return seconds


def least_for_products(top: Node, ends: Collection[Node]) -> float:
    """For the products that make a node, and to go through it and its inputs once."""
    seconds = top.nbytes * rates.reach(top.nbytes)
    for node in in_order([top], ends):
        if node is not top and (node in ends or not node.operands):
            seconds += node.nbytes * rates.reach(node.nbytes)
        elif isinstance(node, Contract):
            points = prod(node.contraction.size.values())
            seconds += points * rates.multiply_add(node.dtype)
    return seconds


def is_near(seconds: float, least: float, rough: bool = False) -> bool:
    """Whether looking further would likely cost more than it could save. ``rough``
    seconds serve to compare stages."""
    trifle = max(_TRIFLE_SECONDS, rough * min(least, _ROUGH_TRIFLE_SECONDS))
    spare = min(max(_NEAR * least, trifle), _MOST_SPARE_SECONDS)
    return seconds < least + spare and least < _WORTH_ANY_SEARCH


def good_enough(
    choices: Iterable[T], seconds: Callable[[T], float], least: float, rough: bool
) -> T:
    """The fastest, or the first that is near the least time."""
    tried: dict[T, float] = {}
    for choice in choices:
        tried[choice] = seconds(choice)
        if is_near(tried[choice], least, rough):
            break
    return min(tried, key=tried.__getitem__)
