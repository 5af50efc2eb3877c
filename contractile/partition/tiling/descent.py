"""The local search that chooses a stage's slices and tiles, and its stopping rule."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from math import inf
from typing import Protocol

from contractile.partition.tiling.tile_shapes import Tiling

# One estimate takes about 0.25 ms, so the search spends about 5% of what it may gain.
_TRIALS_PER_SECOND = 200
# However few trials a search has, it gets this many to get inside the budget.
_TRIALS_TO_FIT = 20
# A move must lower the cost, which is a logarithm, by this much.
_LEAST_GAIN = 0.003

Moves = Callable[[Tiling], Iterable[Tiling]]
"""Returns some neighbours of a tiling."""


class Objective(Protocol):
    def cost(self, tiling: Tiling) -> float:
        """Return the logarithm of the tiling's seconds, with any penalties."""

    def possible_gain(self, tiling: Tiling) -> float:
        """Return the seconds that a better tiling might save. They are infinite if
        this one does not fit the budget."""


class Descent:
    """Takes the best of some candidates, and improves it by moves while that pays.

    There is one stopping rule, checked after each trial: the search stops once its
    trials have cost a set share of the time that it could still save. So a short job
    is planned with one or two estimates, and a long one with up to ``most_trials``.
    A search that cannot get inside the budget gives up after an eighth of those.
    ``effort`` scales the share.
    """

    def __init__(self, objective: Objective, effort: float, most_trials: float) -> None:
        self._objective, self._most_trials = objective, most_trials
        self._trials_per_second = _TRIALS_PER_SECOND * effort
        self._costs: dict[Tiling, float] = {}
        self._trials = 0
        self.stopped = False
        """Whether the stopping rule ended it, and not a local minimum."""

    def run(
        self,
        candidates: Iterable[Tiling],
        neighbourhoods: Callable[[Tiling], Iterable[Moves]] = lambda tiling: (),
    ) -> Tiling:
        """Return the best tiling found. ``neighbourhoods`` gives the sets of moves for
        one pass. Each set is repeated while it gains, and so is the whole pass."""
        best, before = self._best_of(candidates, None), None
        while best != before and not self.stopped:
            before = best
            for moves in neighbourhoods(best):
                start = None
                while best != start and not self.stopped:
                    start, best = best, self._best_of(moves(best), best)
                if self.stopped:
                    break
        return best

    def _best_of(self, tilings: Iterable[Tiling], best: Tiling | None) -> Tiling:
        """Return the cheapest of the tilings, unless it is hardly below ``best``."""
        to_beat = inf if best is None else self._costs[best] - _LEAST_GAIN
        for tiling in tilings:
            if tiling in self._costs:
                continue
            cost = self._costs[tiling] = self._objective.cost(tiling)
            if best is None or cost < to_beat:
                best, to_beat = tiling, cost
            if self._should_stop(best):
                self.stopped = True
                break
        assert best is not None, "a search needs at least one candidate"
        return best

    def _should_stop(self, best: Tiling) -> bool:
        gain = self._objective.possible_gain(best)
        self._trials += 1
        if gain == inf:
            return self._trials >= _TRIALS_TO_FIT + self._most_trials / 8
        allowed = 1 + gain * self._trials_per_second
        return gain <= 0 or self._trials >= min(allowed, self._most_trials)
