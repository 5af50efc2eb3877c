"""Options that override the decisions of the planner and the driver.

They are not part of the public interface. Tests and benchmarks use them to run a
program under plans that the planner would not choose, which must give the same values::

    with using_options(eager=False, tiling=lambda sizes: (sizes, sizes, sizes)):
        ct.compute(x)
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from contractile.contraction import Shape
from contractile.ir import Node


@dataclass(frozen=True, eq=False)
class Options:
    """The defaults leave every decision to the planner.

    Options compare by identity and are part of each ``Machine``, so a plan that was
    cached under some options is never used under others.
    """

    eager: bool = True
    """Whether a small job in memory may run at once, without a plan or tasks."""
    tiling: Callable[[list[int]], Iterable[Shape]] | None = None
    """Replaces the tiling search. It gets the lengths of a stage's loops, outermost
    first, and returns the lengths of a tile, a panel and a slice. These are then
    adjusted to the nearest valid ones."""
    materialise: Callable[[Node], bool] | None = None
    """Says whether an intermediate that could be fused gets a stage of its own."""
    merge: Callable[[], bool] | None = None
    """Says whether two stages that could share a pass over an array do so."""
    teams: Callable[[], bool] | None = None
    """Says whether a worker's threads share each task of a stage that allows it."""
    shuffle: Callable[[], tuple[int, int]] | None = None
    """Makes a shuffle of each gather that could be one. It returns the lengths of a
    bucket of the table and of a block of the indices."""
    ring_reduction: bool = False
    """Whether partial sums are added in a ring wherever they can be, and not only
    where the budget has no room to add them whole."""
    reduce_scatter: bool = False
    """Whether partial sums are added by a reduce-scatter wherever they can be, and not
    only where that is faster."""
    materialised_share: float = 0.4
    """The share of the budget that may hold intermediates between stages. Those that
    do not fit go to scratch storage."""
    saved_by_a_piece: int = 2**16
    """The bytes of traffic that repay a task which cuts a piece out of a block."""
    whole_axes_room: int | None = None
    """Replaces a task's share of the budget where that decides whether a scan or a
    quantile holds whole axes, and whether a function of whole axes reads a copy."""
    compile_seconds: float = 0.05
    """A stage that NumPy would run in less time is not worth loading the compiler."""
    streamed_run_bytes: int = 2**16
    """The shortest contiguous run that a kernel reads straight from a file."""
    large_result: int = 2**18
    """From this many values, the maps after a short sum run on each slice of it."""
    long_sum: int = 2**16
    """A sum of this many terms, into no more values, is kept in double precision."""


_current = Options()


def current_options() -> Options:
    """Return the options that jobs started now will use."""
    return _current


@contextmanager
def using_options(**changes: Any) -> Iterator[None]:
    """Change some options for the jobs that any thread starts inside the block."""
    global _current
    before, _current = _current, replace(_current, **changes)
    try:
        yield
    finally:
        _current = before
