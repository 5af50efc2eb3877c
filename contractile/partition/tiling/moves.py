"""The moves by which the search goes from one tiling to its neighbours."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import permutations
from math import ceil, lcm

from contractile.partition.cost.tile_model import TileModel
from contractile.partition.tiling.descent import Moves
from contractile.partition.tiling.tile_shapes import PANEL, SLICE, TILE, Rules, Tiling

_MOST_RECOUNTS = 24

Knob = tuple[int, int]
"""One length of a tiling: its level, and the number of its loop."""


class Neighbours:
    """Makes valid tilings that differ from a given one in one or two lengths."""

    def __init__(self, model: TileModel, rules: Rules) -> None:
        self._model, self._rules, self._sizes = model, rules, rules.sizes

    def steps(self, levels: Sequence[int], tiling: Tiling) -> Iterator[Tiling]:
        """Halve or double one length, or divide it among all threads. A tiling that is
        over the budget only shrinks."""
        factors = [0.5]
        if self._model.fits(tiling):
            factors += [2, 1 / max(self._model.machine.slots, 2)]
        for level in levels:
            for n in self._rules.open(tiling, level):
                yield from self.scaled((level, n), factors, tiling)

    def slice_moves(self, tiling: Tiling) -> Iterator[Moves]:
        """Yield a set of moves for each loop: its slices are halved, doubled, or made
        as short or as long as they can be."""

        def moves(n: int, tiling: Tiling) -> list[Tiling]:
            ends = (self._rules.set(tiling, SLICE, n, x) for x in (1, self._sizes[n]))
            return [*self.scaled((SLICE, n), (0.5, 2), tiling), *ends]

        for n in self._rules.open(tiling, SLICE):
            yield partial(moves, n)

    def trades(self, tiling: Tiling) -> Iterator[Moves]:
        """Yield moves that grow one length and shrink another, or change one a little.
        They follow the edge of the budget, which any single step would cross."""

        def trade(
            grown: Knob, shrunk: Knob, factor: float, tiling: Tiling
        ) -> Iterator[Tiling]:
            for first in self.scaled(grown, (factor,), tiling):
                yield from self.scaled(shrunk, (1 / factor,), first)

        levels = TILE, PANEL, SLICE
        knobs = [(x, n) for x in levels for n in self._rules.open(tiling, x)]
        pairs = sorted(permutations(knobs, 2), key=lambda x: x[0][0] != x[1][0])
        for factor in (2, 1.3):
            for grown, shrunk in pairs:
                yield partial(trade, grown, shrunk, factor)
            for knob in knobs:
                yield partial(self.scaled, knob, (factor**0.4, factor**-0.4))

    def recounts(self, tiling: Tiling) -> Iterator[Tiling]:
        """Cut a few more tiles along one loop, which may fill the last wave."""
        more = min(self._model.machine.slots, _MOST_RECOUNTS)
        for n in set(self._rules.open(tiling, TILE)) & set(self._rules.tiled):
            count = -(-self._sizes[n] // tiling.tile[n])
            for parts in range(count + 1, count + more):
                yield self._rules.set(tiling, TILE, n, -(-self._sizes[n] // parts))

    def scaled(
        self, knob: Knob, factors: Iterable[float], tiling: Tiling
    ) -> Iterator[Tiling]:
        """Multiply one length by about each factor. When it grows, the levels beneath
        that were as long either stay as they are or grow with it."""
        (level, n), rules = knob, self._rules
        if level == TILE and n not in rules.tiled:
            return
        now = tiling[level][n]
        for factor in factors:
            for length in self._lengths(tiling, level, n, factor):
                if (move := rules.set(tiling, level, n, length)) == tiling:
                    continue
                yield move
                if length > now and level < SLICE and tiling[level + 1][n] == now:
                    for below in range(level + 1, SLICE + 1):
                        if tiling[below][n] == now:
                            move = rules.set(move, below, n, length)
                    yield move

    def _lengths(self, tiling: Tiling, level: int, n: int, factor: float) -> list[int]:
        """Return lengths near ``factor`` times the present one: one that divides the
        level above evenly, and those that line up with the chunks of the arrays."""
        nested = level != TILE and n in self._rules.tiled
        span = tiling[level - 1][n] if nested else self._sizes[n]
        count = ceil(span / tiling[level][n])
        parts = round(count / factor)
        parts = min(parts, count - 1) if factor > 1 else max(parts, count + 1)
        if not 0 < parts <= 2 * span:
            return []
        even = -(-span // parts)
        cell = self._rules.cells[n] if level == TILE else 1
        lengths = {even, max(cell, even // cell * cell)}
        for chunk in self._rules.grains[n]:
            grain = lcm(chunk, cell)
            if even >= grain:
                lengths.add(round(even / grain) * grain)
            else:
                lengths.add(-(-grain // round(grain / even)))
        return sorted(lengths)
