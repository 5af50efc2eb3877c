"""The search for a stage's tiles, panels and slices."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from itertools import islice, permutations
from math import ceil, lcm, log, prod

from contractile.kernels import processor
from contractile.partition.cost import rates
from contractile.partition.cost.bounds import is_near, least_seconds
from contractile.partition.cost.tile_model import TileModel
from contractile.partition.cost.time import writing_seconds
from contractile.partition.tiling.candidates import (
    candidate_tiles,
    even_tiles,
    within_blocks,
)
from contractile.partition.tiling.initial_slices import (
    best_candidate,
    first_slices,
    reading_seconds,
    slice_cost,
)
from contractile.partition.tiling.tile_shapes import PANEL, SLICE, TILE, Rules, Tiling

_SMALL_SECONDS = 2.5e-3
_PANEL_SECONDS = 8.0
# Plans tried for each second of work. One takes about 0.2 ms.
_TRIES_PER_SECOND = 200
# A shorter job gets fewer for each second, and any obvious plan that is nearly ideal.
_SHORT_SECONDS, _NEARLY_IDEAL = 20.0, 1.12
_BRIEF_SECONDS = 0.04
# About what a search takes, with panels and for tiles alone.
_FITTING_SECONDS, _TILING_SECONDS = 0.015, 0.005
_PANEL_BYTES = 2**25
_TASK_SECONDS = 2.0
_MOST_TRIES = 1200
_USUAL_STEPS, _USUAL_LABELS = 24, 10
_LEAST_GAIN = 0.003
# A plan that gives some of a cluster's threads no task must be so much faster.
_IDLE_WORKERS = 0.03
# BLAS gains nothing from longer sides.
_LONG_SIDE = 2048
_MOST_SHARES = 12
TRAFFIC_WEIGHT = 0.1
"""Storage is shared with others, so half the traffic is worth a little time."""

Cost = Callable[[Tiling], float]

rank: ContextVar[int] = ContextVar("rank", default=0)


def choose(model: TileModel, effort: float) -> Tiling:
    """The fastest tiling found that fits the budget, or else the smallest."""
    if (forced := model.machine.options.tiling) is not None:
        rules = Rules(model.unrolling)
        return rules.valid(Tiling(*forced(list(rules.sizes))))
    return Search(model, effort).best()


class Search:
    """A descent in steps of about a factor of two, from a few starting points."""

    def __init__(self, model: TileModel, effort: float) -> None:
        self._model, self._work = model, model.stage_ir
        self.rules = rules = Rules(model.unrolling)
        self._sizes = rules.sizes
        self._cells, self._grains = rules.cells, rules.grains
        self.valid, self._set = rules.valid, rules.set
        self._whole = self.valid(Tiling(self._sizes, self._sizes, self._sizes))
        self._slots = model.machine.workers * model.machine.threads
        # A stage of many steps or labels takes longer to estimate.
        steps = len(model.unrolling.reference.items)
        speed = min(
            1, _USUAL_STEPS / steps, (_USUAL_LABELS / (len(self._sizes) or 1)) ** 2
        )
        self._effort, self._tries = effort * speed, 0
        self._most = _MOST_TRIES * speed * min(1, 2 * effort)
        self._seen, self._least = model.estimates, least_seconds(model.stage_ir)
        self._strictness, self._smooth = 3.0, False

    def best(self) -> Tiling:
        model, budget = self._model, self._model.machine.memory
        if self._is_small() and model.estimate(self._whole).memory <= budget:
            return self._whole
        if (guess := self._first_guess()) is not None:
            return guess
        start = best_candidate(model, self.rules, self._least, rough=False)
        seconds = slice_cost(model, start)
        tries = seconds / self._slots * _TRIES_PER_SECOND * self._effort
        tries = min(tries, self._most)
        short = seconds < _SHORT_SECONDS * self._slots and not rank.get()
        least = self._least * short
        self._tries = int(tries * max(0.02, (1 - least / seconds) ** 2))
        self._tries = min(self._tries, ceil(self._most / 12)) if short else self._tries
        if not is_near(seconds, least, self._slots):
            start = self._swept(start)
        obvious, is_ideal = self._obvious(start) if short else (None, False)
        if obvious is not None and is_ideal:
            return obvious
        tries /= 4 if short else 1

        stored = any(each.layout.home == "stored" for each in self._work.inputs)
        levels = [TILE, PANEL] if stored or seconds > _PANEL_SECONDS else [TILE]
        tiling, self._tries = start, int(tries / 3)
        if obvious is not None and not self._rereads(obvious):
            tiling = obvious
        elif model.estimate(start).memory > budget:
            levels = [TILE, PANEL]
            tiling, self._tries = self._fitted(start, levels, tries), ceil(tries)
        tiling = self._descend(tiling, levels)
        if model.machine.distributed:
            # Fetching ceases only with the last of several cuts, which gain nothing.
            tile = tuple(within_blocks(model.unrolling).values())
            in_place = self.valid(tiling._replace(tile=tile))
            tiling = min(tiling, in_place, key=self._cost)
        if model.machine.seated:
            tiling = min(tiling, *self._in_full_waves(tiling), key=self._cost)
        tiling = self._sweep(tiling, self._cost)
        return self._ranked(self._traded(tiling, levels))

    def _first_guess(self) -> Tiling | None:
        """For a brief job on local arrays, one estimate may be all that is needed."""
        model, machine = self._model, self._model.machine
        local = not machine.distributed and machine.team == 1 and not rank.get()
        if not local or reading_seconds(self._work) or model.slices.known:
            return None
        if self._least > _BRIEF_SECONDS * self._slots:
            return None
        slices = first_slices(model)
        tiles = candidate_tiles(model.unrolling, slices, [self._slots], [], ())
        for tile, _ in islice(tiles, 1):
            found = model.estimate(guess := self.valid(Tiling(tile, tile, slices)))
            near = is_near(found.seconds * self._slots, self._least, self._slots)
            if near and found.memory <= machine.memory:
                return guess
        return None

    def _obvious(self, start: Tiling) -> tuple[Tiling | None, bool]:
        """The best obvious one that fits, and whether it does little more than compute,
        read and write everything once."""
        model, machine, stage_ir = self._model, self._model.machine, self._work
        if machine.distributed or machine.team > 1:
            return None, False
        ideal = (sliced := model.sliced(start)).seconds * (
            0.55 if stage_ir.mirror else 1
        )
        ideal += (reading := reading_seconds(stage_ir)) + sum(
            writing_seconds(x.sink, prod(stage_ir.shape(x)) * x.dtype.itemsize, 1)
            for x in stage_ir.results
        )
        ideal /= self._slots
        tasks = [2 * self._slots, self._slots][ideal < _TASK_SECONDS :]
        room = max(1, min(_PANEL_BYTES, machine.memory // (4 * machine.threads)))
        rooms = [-(-room // n) for n in (1, 2, 4)]
        fitting = []
        streamed = {sliced.unrolled.items[n].slot for n in sliced.streamed}
        for tile, panels in candidate_tiles(
            model.unrolling, start.slice, tasks, rooms, streamed
        ):
            tilings = (self.valid(Tiling(tile, x, start.slice)) for x in panels)
            found = model.estimate(tiling := min(tilings, key=self._cost))
            if found.memory > machine.memory or found.panel_seconds > _PANEL_SECONDS:
                continue
            fitting.append(tiling)
            spare = _FITTING_SECONDS if reading else _TILING_SECONDS
            spare += 2 * rates.LOCAL_TASK * found.tasks
            if found.seconds < _NEARLY_IDEAL * ideal + spare:
                return tiling, True
        return min(fitting, key=self._cost, default=None), False

    def _swept(self, candidate: Tiling) -> Tiling:
        """Good slices, before there are tiles."""

        def cost(tiling: Tiling) -> float:
            return log(slice_cost(self._model, tiling))

        def products(tiling: Tiling) -> int:
            steps = self._model.sliced(tiling).steps.values()
            return sum(step.matrices is not None for step in steps)

        found = self._sweep(candidate, cost)
        # Repeating a product may cease only when several labels are whole at once.
        if products(found) > products(self._whole):
            return min(found, self._sweep(self._whole, cost), key=cost)
        return found

    def _fitted(self, start: Tiling, levels: list[int], tries: float) -> Tiling:
        """Get inside the budget, ignoring how tasks come out in waves.

        Waves make the cost so jagged that a descent would stop at any shape of tile.
        """
        self._smooth = True
        tiling = self._descend(start, levels)
        if self._rereads(tiling):  # Tiles came first, and may cut across the rows.
            other = self._descend(self._descend(start, [PANEL]), levels)
            tiling = min(tiling, other, key=self._cost)
        budget = self._model.machine.memory
        while self._seen[tiling].memory > budget and self._strictness < 1e4:
            tiling = self._descend(tiling, [TILE, PANEL, SLICE])
            self._strictness *= 6
        squarish = (self._squarish(start, ratio) for ratio in (1 / 12, 1 / 3, 1))
        tiling = min(tiling, *squarish, key=self._cost)
        self._tries = ceil(tries)
        tiling = self._traded(self._sweep(tiling, self._cost), levels)
        self._smooth = False
        return min(self._recounted(tiling), key=self._cost)

    def _rereads(self, tiling: Tiling) -> bool:
        stored = (x for x in self._work.inputs if x.layout.home == "stored")
        nbytes = sum(x.nbytes for x in stored)
        return self._seen[tiling].bytes_read > 1.5 * nbytes

    def _recounted(self, tiling: Tiling) -> Iterator[Tiling]:
        """A few more tiles along one label, which may fill the last wave."""
        yield tiling
        for n in set(self.rules.open(tiling, TILE)) & set(self.rules.tiled):
            count = -(-self._sizes[n] // tiling.tile[n])
            for parts in range(count + 1, count + min(self._slots, 24)):
                yield self._set(tiling, TILE, n, -(-self._sizes[n] // parts))

    def _in_full_waves(self, like: Tiling) -> Iterator[Tiling]:
        """For each number of shares, the fewest waves of tiles that fit.

        With many workers, a descent would need several moves at once to reach these.
        """
        model, labels = self._model, self._model.unrolling.knobs
        kept = [n for n in self.rules.tiled if labels[n] in self._work.kept]
        summed = [n for n in self.rules.tiled if n not in kept]
        tiles = prod(-(-self._sizes[n] // like.tile[n]) for n in kept)
        for shares in range(1, 1 + min(self._slots, _MOST_SHARES if summed else 1)):
            at_once = self._slots // shares
            fewest = max(1, tiles * 3 // 4 // at_once)
            for waves in range(fewest, fewest + 3):
                tile = even_tiles(self._sizes, self._cells, kept, waves * at_once)
                tile = even_tiles(tile, self._cells, summed, shares)
                shorter = 1.0
                for _ in range(3):
                    panel = tuple(
                        x if n in kept else ceil(like.panel[n] / shorter)
                        for n, x in enumerate(tile)
                    )
                    yield (tiling := self.valid(Tiling(tile, panel, like.slice)))
                    found = model.estimate(tiling)
                    slow = found.panel_seconds / _PANEL_SECONDS
                    if slow <= 1 and found.memory <= model.machine.memory:
                        break
                    shorter *= 1.05 * slow if slow > 1 else 2

    def _squarish(self, start: Tiling, ratio: float) -> Tiling:
        """The largest tile of equal sides that fits, which reads a product least.

        Panels and slices are ``ratio`` times as long along summed labels.
        """
        stage_ir, model = self._work, self._model
        knobs = model.unrolling.knobs
        summed = [n for n, label in enumerate(knobs) if label not in stage_ir.kept]
        shared = [knobs.index(label) for label in stage_ir.summed]

        def capped(n: int, limit: float) -> int:
            grain = lcm(self._cells[n], *self._grains[n][:1])
            grain = grain if grain <= limit else self._cells[n]
            if limit >= self._sizes[n]:
                return self._sizes[n]
            return max(1, int(limit) // grain) * grain

        def with_side(side: float) -> Tiling:
            sides = [
                side * ratio if n in summed else side for n in range(len(self._sizes))
            ]
            panel = [capped(n, limit) for n, limit in enumerate(sides)]
            tile = [self._sizes[n] if n in summed else x for n, x in enumerate(panel)]
            tiles = prod(-(-n // x) for n, x in zip(self._sizes, tile, strict=True))
            if shared and tiles < self._slots:
                n = max(shared, key=self._sizes.__getitem__)
                tile[n] = -(-tile[n] // ceil(self._slots / tiles))
            lengths = tuple(min(x, _LONG_SIDE) for x in start.slice)
            return self.valid(Tiling(tuple(tile), tuple(panel), lengths))

        low, high = 1.0, max(self._sizes, default=1) / ratio
        while high > 1.05 * low:
            middle = (low * high) ** 0.5
            fits = model.estimate(with_side(middle)).memory <= model.machine.memory
            low, high = (middle, high) if fits else (low, middle)
        return with_side(low)

    def _traded(self, tiling: Tiling, levels: list[int]) -> Tiling:
        while (traded := self._trade(tiling)) != tiling:
            tiling = self._descend(traded, levels)
        return tiling

    def _is_small(self) -> bool:
        stage_ir = self._work
        points = sum(prod(each.shape) for each in stage_ir.inputs)
        seconds = 0.0
        for op in stage_ir.ops:
            points += prod(op.sizes[: op.rank]) * 2
            rate = processor.multiply_add(op.dtype) / 2
            seconds += stage_ir.op_flops(op) * (rate if op.formula is None else 5e-10)
        return seconds + points * 2e-9 < _SMALL_SECONDS and all(
            prod(map(len, each.layout.edges)) <= 256
            for each in stage_ir.inputs
            if each.layout.home == "tasks"
        )

    def _cost(self, tiling: Tiling) -> float:
        estimate = self._model.estimate(tiling)
        slow = max(0.0, log(estimate.panel_seconds / _PANEL_SECONDS))
        cost = log(estimate.seconds - self._smooth * estimate.idle_seconds) + slow / 10
        if self._model.machine.seated:
            cost += TRAFFIC_WEIGHT * log(1 + estimate.bytes_moved)
        elif self._model.machine.distributed and self._tasks(tiling) < self._slots:
            cost += _IDLE_WORKERS
        excess = log(estimate.memory / self._model.machine.memory)
        return cost + self._strictness * (excess + 0.1) if excess > 0 else cost

    def _sweep(self, tiling: Tiling, cost: Cost) -> Tiling:
        """Improve the slices one label at a time, for as long as the work repays it."""
        least, idle, turn = cost(tiling), 0, 0
        while idle < len(free := self.rules.open(tiling, SLICE)) and self._tries > 0:
            n = free[turn % len(free)]
            moves = {*self._moves(tiling, SLICE, n, (0.5, 2))}
            moves |= {self._set(tiling, SLICE, n, x) for x in (1, self._sizes[n])}
            if 2 * self._tries < len(moves):
                break
            self._tries -= len(moves)
            move = min(sorted(moves), key=cost)
            if cost(move) < least - _LEAST_GAIN:
                tiling, least, idle = move, cost(move), 0
            else:
                idle, turn = idle + 1, turn + 1
        return tiling

    def _descend(self, tiling: Tiling, levels: list[int]) -> Tiling:
        machine, slots = self._model.machine, self._slots
        while True:
            least = self._cost(tiling)
            over = self._seen[tiling].memory > machine.memory
            factors = (0.5,) if over else tuple({0.5, 2, 1 / max(slots, 2)})
            moves = (
                move
                for level in levels
                for n in self.rules.open(tiling, level)
                for move in self._moves(tiling, level, n, factors)
            )
            move = min(moves, key=self._cost, default=tiling)
            if self._cost(move) >= least - _LEAST_GAIN:
                return tiling
            tiling = move
            hurried = self._tries <= 0 and not machine.distributed
            if hurried and levels == [TILE] and self._is_enough(tiling):
                return tiling

    def _is_enough(self, tiling: Tiling) -> bool:
        """Whether it fits and gives each thread as many tasks."""
        fits = self._seen[tiling].memory <= self._model.machine.memory
        return fits and self._tasks(tiling) % self._slots == 0 and not self._work.mirror

    def _tasks(self, tiling: Tiling) -> int:
        return prod(-(-n // x) for n, x in zip(self._sizes, tiling.tile, strict=True))

    def _trade(self, tiling: Tiling) -> Tiling:
        """A better tiling with one length grown and another shrunk, or by a little."""
        least = self._cost(tiling) - _LEAST_GAIN
        for move in self._trades(tiling):
            self._tries -= move not in self._seen
            if self._tries < 0:
                break
            if self._cost(move) < least:
                return move
        return tiling

    def _trades(self, tiling: Tiling) -> Iterator[Tiling]:
        knobs = [
            (x, n) for x in (TILE, PANEL, SLICE) for n in self.rules.open(tiling, x)
        ]
        pairs = sorted(permutations(knobs, 2), key=lambda x: x[0][0] != x[1][0])
        for factor in (2, 1.3):
            for grown, shrunk in pairs:
                for first in self._moves(tiling, *grown, (factor,)):
                    yield from self._moves(first, *shrunk, (1 / factor,))
            for knob in knobs:
                yield from self._moves(tiling, *knob, (factor**0.4, factor**-0.4))

    def _moves(
        self, tiling: Tiling, level: int, n: int, factors: Iterable[float]
    ) -> Iterator[Tiling]:
        if level == TILE and n not in self.rules.tiled:
            return
        now = tiling[level][n]
        inner = n not in self.rules.tiled
        span = tiling[level - 1][n] if level and not inner else self._sizes[n]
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
                move = self._set(tiling, level, n, length)
                if move != tiling:
                    yield move
                    if length > now and level < SLICE and tiling[level + 1][n] == now:
                        for below in range(level + 1, SLICE + 1):
                            if tiling[below][n] == now:
                                move = self._set(move, below, n, length)
                        yield move

    def _ranked(self, best: Tiling) -> Tiling:
        """The best tiling or, for ``runner_up``, one that the model thinks slower."""
        budget = self._model.machine.memory
        fitting = [x for x in (best, *self._seen) if self._seen[x].memory <= budget]
        if not fitting:
            return min(self._seen, key=lambda x: self._seen[x].memory)
        best = min(fitting, key=self._cost)
        for _ in range(rank.get()):
            slower = (x for x in self._seen if self._cost(x) > self._cost(best) + 0.01)
            best = min(slower, key=self._cost, default=best)
        return best
