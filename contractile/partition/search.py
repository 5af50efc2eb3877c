"""The search for a stage's tiles, panels and slices."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import permutations
from math import ceil, lcm, log, prod

from contractile.contraction import Shape
from contractile.partition import rates
from contractile.partition.tiling import Cutting, TileModel

TILE, PANEL, SLICE = range(3)

_SMALL_SECONDS = 2.5e-3
_PANEL_SECONDS = 8.0
# Plans tried for each second of work. One takes about 0.1 ms.
_TRIES_PER_SECOND = 200
_MOST_TRIES = 1200
_LEAST_GAIN = 0.003
# BLAS gains nothing from longer sides.
_LONG_SIDE = 2048

Cost = Callable[[Cutting], float]

rank: ContextVar[int] = ContextVar("rank", default=0)


@contextmanager
def runner_up(place: int) -> Iterator[None]:
    """Take the plan that the model puts ``place`` places behind its best."""
    token = rank.set(place)
    try:
        yield
    finally:
        rank.reset(token)


def choose(model: TileModel, effort: float) -> Cutting:
    """The fastest cutting found that fits the budget, or else the smallest."""
    return Search(model, effort).best()


def rough_seconds(model: TileModel) -> float:
    """One thread's time with the best of a few obvious slices, to compare stages."""
    search = Search(model, 0)
    return min(map(search.slice_cost, search.seeds()))


class Search:
    """A descent in steps of about a factor of two, from a few starting points."""

    def __init__(self, model: TileModel, effort: float) -> None:
        self._model, self._work = model, model.work
        work = self._work
        self._sizes = tuple(work.size[label] for label in work.labels)
        self._free = [n for n, x in enumerate(work.labels) if x != work.component]
        cell = dict(zip(work.output, work.sink.cells, strict=False))
        self._cells = [cell.get(label, 1) for label in work.labels]
        self._grains: list[list[int]] = [[] for _ in work.labels]
        for each in work.inputs:
            for label, chunk in zip(each.term, each.layout.chunks, strict=False):
                if 1 < chunk < work.size[label]:
                    self._grains[work.labels.index(label)].append(chunk)
        self._partners = [work.labels.index(work.mirror.get(x, x)) for x in work.labels]
        self._whole = self.valid(Cutting(self._sizes, self._sizes, self._sizes))
        self._slots = model.machine.workers * model.machine.threads
        self._effort, self._tries = effort, 0
        self._seen = model.estimates
        self._strictness, self._smooth = 3.0, False

    def valid(self, cutting: Cutting) -> Cutting:
        """The nearest cutting that keeps the rules of the work."""
        work = self._work
        tile = [
            min(size, -(-cutting.tile[min(n, partner)] // cell) * cell)
            for n, (size, cell, partner) in enumerate(
                zip(self._sizes, self._cells, self._partners, strict=True)
            )
        ]
        panel = list(map(min, cutting.panel, tile))
        lengths = list(map(min, cutting.slice, panel))
        if work.component in work.labels:
            n = work.labels.index(work.component)
            tile[n] = panel[n] = lengths[n] = self._sizes[n]
        if work.unroll in work.labels:
            n = work.labels.index(work.unroll)
            lengths[n] = min(lengths[n], -(-self._sizes[n] // 2))
        if (room := work.batch_limit) is not None:
            for label in reversed(work.output[:-2]):
                if label in work.labels:
                    n = work.labels.index(label)
                    lengths[n] = min(lengths[n], room)
                    room //= lengths[n]
        return Cutting(tuple(tile), tuple(panel), tuple(lengths))

    def best(self) -> Cutting:
        model, budget = self._model, self._model.machine.memory
        if self._is_small() and model.estimate(self._whole).memory <= budget:
            return self._whole
        start = min(self.seeds(), key=self.slice_cost)
        seconds = self.slice_cost(start)
        tries = seconds / self._slots * _TRIES_PER_SECOND * self._effort
        tries = min(tries, _MOST_TRIES)
        self._tries = ceil(tries)
        start = self._sweep(start, lambda x: log(self.slice_cost(x)))

        stored = any(each.layout.home == "stored" for each in self._work.inputs)
        levels = [TILE, PANEL] if stored or seconds > _PANEL_SECONDS else [TILE]
        cutting, self._tries = start, int(tries / 3)
        if model.estimate(start).memory > budget:
            levels = [TILE, PANEL]
            cutting, self._tries = self._fitted(start, levels, tries), ceil(tries)
        cutting = self._sweep(self._descend(cutting, levels), self._cost)
        return self._ranked(self._traded(cutting, levels))

    def _fitted(self, start: Cutting, levels: list[int], tries: float) -> Cutting:
        """Get inside the budget, ignoring how tasks come out in waves.

        Waves make the cost so jagged that a descent would stop at any shape of tile.
        """
        self._smooth = True
        cutting = self._descend(start, levels)
        budget = self._model.machine.memory
        while self._seen[cutting].memory > budget and self._strictness < 1e4:
            cutting = self._descend(cutting, [TILE, PANEL, SLICE])
            self._strictness *= 6
        squarish = (self._squarish(start, ratio) for ratio in (1 / 12, 1 / 3, 1))
        cutting = min(cutting, *squarish, key=self._cost)
        self._tries = ceil(tries)
        cutting = self._traded(self._sweep(cutting, self._cost), levels)
        self._smooth = False
        return min(self._recounted(cutting), key=self._cost)

    def _recounted(self, cutting: Cutting) -> Iterator[Cutting]:
        """A few more tiles along one label, which may fill the last wave."""
        yield cutting
        for n in self._free:
            count = -(-self._sizes[n] // cutting.tile[n])
            for parts in range(count + 1, count + min(self._slots, 24)):
                yield self._set(cutting, TILE, n, -(-self._sizes[n] // parts))

    def _squarish(self, start: Cutting, ratio: float) -> Cutting:
        """The largest tile of equal sides that fits, which reads a product least.

        Panels and slices are ``ratio`` times as long along summed labels.
        """
        work, model = self._work, self._model
        summed = [work.labels.index(label) for label in work.summed]

        def capped(n: int, limit: float) -> int:
            grain = lcm(self._cells[n], *self._grains[n][:1])
            grain = grain if grain <= limit else self._cells[n]
            if limit >= self._sizes[n]:
                return self._sizes[n]
            return max(1, int(limit) // grain) * grain

        def with_side(side: float) -> Cutting:
            sides = [
                side * ratio if n in summed else side for n in range(len(self._sizes))
            ]
            panel = [capped(n, limit) for n, limit in enumerate(sides)]
            tile = [self._sizes[n] if n in summed else x for n, x in enumerate(panel)]
            tiles = prod(-(-n // x) for n, x in zip(self._sizes, tile, strict=True))
            if summed and tiles < self._slots:
                n = max(summed, key=self._sizes.__getitem__)
                tile[n] = -(-tile[n] // ceil(self._slots / tiles))
            lengths = tuple(min(x, _LONG_SIDE) for x in start.slice)
            return self.valid(Cutting(tuple(tile), tuple(panel), lengths))

        low, high = 1.0, max(self._sizes, default=1) / ratio
        while high > 1.05 * low:
            middle = (low * high) ** 0.5
            fits = model.estimate(with_side(middle)).memory <= model.machine.memory
            low, high = (middle, high) if fits else (low, middle)
        return with_side(low)

    def _traded(self, cutting: Cutting, levels: list[int]) -> Cutting:
        while (traded := self._trade(cutting)) != cutting:
            cutting = self._descend(traded, levels)
        return cutting

    def seeds(self) -> list[Cutting]:
        """Slices of the largest array, cut from its slow end to a few sizes."""
        work, labels = self._work, self._work.labels
        uncut = dict(zip(labels, self._sizes, strict=True))
        starts = [uncut]
        for each in work.inputs:
            if each.layout.home in ("blocks", "tasks"):
                chunk = dict(zip(each.term, each.layout.chunks, strict=True))
                starts[1:] = [
                    {x: min(n, chunk.get(x, n)) for x, n in starts[-1].items()}
                ]
        # Cutting a label that some step lacks would repeat that step.
        everywhere = set(labels) - {work.component}
        for link in work.links:
            everywhere &= {x for slot in link.slots for x in work.orders[slot]}
        made = work.orders[len(work.inputs) : -1] or work.orders
        largest = max(made, key=lambda x: prod(uncut[y] for y in x), default=())
        found = []
        for start in starts:
            lengths = dict(start)
            found.append(tuple(lengths.values()))
            for limit in (2**23, 2**19):
                for label in largest:
                    nbytes = prod(lengths[x] for x in largest) * work.dtype.itemsize
                    if label in everywhere and nbytes > limit:
                        lengths[label] = max(1, lengths[label] * limit // nbytes)
                found.append(tuple(lengths.values()))
            if len(work.links) > 1:  # Shrinking all kept labels alike keeps sides long.
                cut = [x for x in largest if x in everywhere and x in work.kept]
                nbytes = prod(start[x] for x in largest) * work.dtype.itemsize
                share = min(1, 2**21 / nbytes) ** (1 / max(1, len(cut)))
                found.append(
                    tuple(ceil(n * share) if x in cut else n for x, n in start.items())
                )
        return [self.valid(self._whole._replace(slice=x)) for x in dict.fromkeys(found)]

    def slice_cost(self, cutting: Cutting) -> float:
        """One thread's time, before there are tiles; buffers get a part of its room."""
        machine, sliced = self._model.machine, self._model.sliced(cutting)
        excess = max(1.0, 3 * sliced.memory * machine.threads / machine.memory)
        fresh = sliced.memory * rates.FRESH_BYTE * machine.threads
        return (sliced.seconds * (0.55 if sliced.halved else 1) + fresh) * excess**0.2

    def _is_small(self) -> bool:
        work = self._work
        points = sum(prod(work.size[x] for x in order) for order in work.orders)
        points += prod(work.size[x] for x in work.kept)
        seconds = work.flops * rates.multiply_add(work.dtype) / 2 + points * 2e-9
        return seconds < _SMALL_SECONDS and all(
            prod(map(len, each.layout.edges)) <= 256
            for each in work.inputs
            if each.layout.home == "tasks"
        )

    def _cost(self, cutting: Cutting) -> float:
        estimate = self._model.estimate(cutting)
        slow = max(0.0, log(estimate.panel_seconds / _PANEL_SECONDS))
        cost = log(estimate.seconds - self._smooth * estimate.idle_seconds) + slow / 10
        excess = log(estimate.memory / self._model.machine.memory)
        return cost + self._strictness * (excess + 0.1) if excess > 0 else cost

    def _sweep(self, cutting: Cutting, cost: Cost) -> Cutting:
        """Improve the slices one label at a time, for as long as the work repays it."""
        least, idle, turn = cost(cutting), 0, 0
        while idle < len(self._free) and self._tries > 0:
            n = self._free[turn % len(self._free)]
            moves = {*self._moves(cutting, SLICE, n, (0.5, 2))}
            moves |= {self._set(cutting, SLICE, n, x) for x in (1, self._sizes[n])}
            self._tries -= len(moves)
            move = min(sorted(moves), key=cost)
            if cost(move) < least - _LEAST_GAIN:
                cutting, least, idle = move, cost(move), 0
            else:
                idle, turn = idle + 1, turn + 1
        return cutting

    def _descend(self, cutting: Cutting, levels: list[int]) -> Cutting:
        machine, slots = self._model.machine, self._slots
        while True:
            least = self._cost(cutting)
            over = self._seen[cutting].memory > machine.memory
            factors = (0.5,) if over else tuple({0.5, 2, 1 / max(slots, 2)})
            moves = (
                move
                for level in levels
                for n in self._free
                for move in self._moves(cutting, level, n, factors)
            )
            move = min(moves, key=self._cost, default=cutting)
            if self._cost(move) >= least - _LEAST_GAIN:
                return cutting
            cutting = move
            hurried = self._tries <= 0 and not machine.distributed
            if hurried and levels == [TILE] and self._is_enough(cutting):
                return cutting

    def _is_enough(self, cutting: Cutting) -> bool:
        """Whether it fits and gives each thread as many tasks."""
        tasks = prod(-(-n // x) for n, x in zip(self._sizes, cutting.tile, strict=True))
        fits = self._seen[cutting].memory <= self._model.machine.memory
        return fits and tasks % self._slots == 0 and not self._work.mirror

    def _trade(self, cutting: Cutting) -> Cutting:
        """A better cutting with one length grown and another shrunk, or by a little."""
        least = self._cost(cutting) - _LEAST_GAIN
        for move in self._trades(cutting):
            self._tries -= move not in self._seen
            if self._tries < 0:
                break
            if self._cost(move) < least:
                return move
        return cutting

    def _trades(self, cutting: Cutting) -> Iterator[Cutting]:
        knobs = [(level, n) for level in (TILE, PANEL, SLICE) for n in self._free]
        pairs = sorted(permutations(knobs, 2), key=lambda x: x[0][0] != x[1][0])
        for factor in (2, 1.3):
            for grown, shrunk in pairs:
                for first in self._moves(cutting, *grown, (factor,)):
                    yield from self._moves(first, *shrunk, (1 / factor,))
            for knob in knobs:
                yield from self._moves(cutting, *knob, (factor**0.4, factor**-0.4))

    def _moves(
        self, cutting: Cutting, level: int, n: int, factors: Iterable[float]
    ) -> Iterator[Cutting]:
        now = cutting[level][n]
        span = cutting[level - 1][n] if level else self._sizes[n]
        unit = self._cells[n] if level == TILE else 1
        for factor in factors:
            count = ceil(span / now)
            parts = round(count / factor)
            parts = min(parts, count - 1) if factor > 1 else max(parts, count + 1)
            if not 0 < parts <= 2 * span:
                continue
            even = -(-span // parts)
            lengths = {even}
            if unit > 1:
                lengths.add(max(unit, even // unit * unit))
            for grain in self._grains[n]:
                grain = lcm(grain, unit)
                if even >= grain:
                    lengths.add(round(even / grain) * grain)
                else:
                    lengths.add(-(-grain // round(grain / even)))
            for length in sorted(lengths):
                move = self._set(cutting, level, n, length)
                if move != cutting:
                    yield move
                    if length > now and level < SLICE and cutting[level + 1][n] == now:
                        for inner in range(level + 1, SLICE + 1):
                            if cutting[inner][n] == now:
                                move = self._set(move, inner, n, length)
                        yield move

    def _set(self, cutting: Cutting, level: int, n: int, length: int) -> Cutting:
        lengths = list(cutting[level])
        lengths[n] = lengths[self._partners[n]] = length
        levels: list[Shape] = list(cutting)
        levels[level] = tuple(lengths)
        return self.valid(Cutting(*levels))

    def _ranked(self, best: Cutting) -> Cutting:
        """The best cutting or, for ``runner_up``, one that the model thinks slower."""
        if self._seen[best].memory > self._model.machine.memory:
            return min(self._seen, key=lambda x: self._seen[x].memory)
        for _ in range(rank.get()):
            slower = (x for x in self._seen if self._cost(x) > self._cost(best) + 0.01)
            best = min(slower, key=self._cost, default=best)
        return best
