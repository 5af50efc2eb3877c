"""opt_einsum's named strategies for ordering a contraction, with a time limit."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from opt_einsum.paths import DynamicProgramming, get_path_fn, greedy

from contractile import limits

Strategy = Callable[..., Any]
"""Takes the inputs' labels, the output's labels and their sizes, and returns a path."""

_TRY_EVERY_ORDER = ("optimal", "branch-all")
_EXPONENTIAL = (*_TRY_EVERY_ORDER, "branch-2", "dp", "dynamic-programming")
# Every strategy orders this many operands within a few tenths of a second.
_FEW_OPERANDS = 7
# For more operands than this, "auto-hq" is a randomised greedy search.
_MOST_SEARCHED_BY_AUTO_HQ = 16


def named_strategy(name: str, operands: int) -> Strategy:
    """Return the strategy that ``optimize=name`` means for that many operands.

    It raises ValueError where an exhaustive search would take too long.
    """
    try:
        strategy: Strategy = get_path_fn(name)
    except KeyError as error:
        raise ValueError(f"optimize={name!r}: {error.args[0]}") from None
    if operands <= _FEW_OPERANDS:
        return strategy
    if name in _TRY_EVERY_ORDER:
        what, remedy = f"operands with optimize={name!r}", "use 'auto-hq' or 'greedy'"
        limits.require(operands, limits.SEARCHED_OPERANDS, what, remedy)
        # This finds a cheapest order too, and weighs each subset of operands only once.
        strategy = DynamicProgramming(search_outer=True)
    if name in _EXPONENTIAL:
        return partial(_in_time, strategy, partial(_refuse, name))
    if name == "auto-hq" and operands <= _MOST_SEARCHED_BY_AUTO_HQ:
        return partial(_in_time, strategy, greedy)
    return strategy


def _refuse(name: str, inputs: list[Any], *_: Any) -> None:
    raise ValueError(
        f"optimize={name!r} found no order for {len(inputs):,} operands within the "
        f"limit of {limits.SEARCH_SECONDS} s: use 'auto-hq' or 'greedy', or pass a "
        "path or an optimizer object, which may search for as long as it likes"
    )


def _in_time(strategy: Strategy, otherwise: Strategy, *arguments: Any) -> Any:
    """Call ``strategy``, or ``otherwise`` if that has not returned by the deadline.

    opt_einsum's searches take no time limit, so a trace function raises inside them.
    They run in a thread of their own, which leaves a debugger's trace function alone.
    """
    deadline = time.monotonic() + limits.SEARCH_SECONDS

    def on_each_call(*_: object) -> None:
        if time.monotonic() > deadline:
            raise TimeoutError

    def search() -> Any:
        sys.settrace(on_each_call)
        try:
            return strategy(*arguments)
        finally:
            sys.settrace(None)

    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(search).result()
        except TimeoutError:
            pass
    return otherwise(*arguments)
