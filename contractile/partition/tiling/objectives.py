"""What the search minimises: first the time of slices alone, then that of a stage."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import exp, inf, log

from contractile.partition.cost import rates
from contractile.partition.cost.bounds import possible_gain
from contractile.partition.cost.pieces import enough_sent
from contractile.partition.cost.sums import WORTH_SCATTERING
from contractile.partition.cost.tile_model import TileModel
from contractile.partition.tiling.tile_shapes import Tiling

MOST_PANEL_SECONDS = 8.0
"""A task can stop only between panels, so longer ones are penalised."""
TRAFFIC_WEIGHT = 0.1
"""Storage is shared with others, so half the traffic is worth a little time."""
SYMMETRIC_SHARE = 0.55
"""The share of a product's time that a matrix times its own transpose takes."""
# A plan that gives some of a cluster's threads no task must be this much faster. Where
# each task is given its worker, the estimate counts the idle ones more exactly.
_IDLE_WORKERS, _IDLE_SEATS = 0.05, 0.03
_SPARSE_SHARE = 0.6
# Tiles and panels usually add this much to the ideal time, so it is no gain to seek.
_FIXED_SLACK_SECONDS, _SLACK_SHARE, _MOST_SLACK_SECONDS = 0.008, 0.12, 0.5


@dataclass(frozen=True)
class SliceObjective:
    """One thread's time for the whole stage, before there are tiles or panels."""

    model: TileModel
    least: float
    """A lower bound on that time."""
    rough: bool = False
    """Whether the result serves only to compare stages."""

    def seconds(self, tiling: Tiling) -> float:
        """Return the time, with a mild penalty if the slices' buffers take more than a
        third of the budget, which would leave little for tiles and panels."""
        machine, sliced = self.model.machine, self.model.sliced(tiling)
        nbytes = sliced.memory * machine.threads * machine.team
        seconds = sliced.seconds * (SYMMETRIC_SHARE if sliced.halved else 1)
        excess = max(1.0, 3 * nbytes / machine.memory)
        if any(x.layout.sparsity for x in self.model.stage_ir.inputs):
            # A sparse input has no panels to shrink, so its slices must fit already.
            seconds *= max(1.0, nbytes / (_SPARSE_SHARE * machine.memory)) ** 3
        return (seconds + nbytes * rates.FRESH_BYTE) * excess**0.2

    def cost(self, tiling: Tiling) -> float:
        return log(self.seconds(tiling))

    def possible_gain(self, tiling: Tiling) -> float:
        slots = self.model.machine.slots
        return possible_gain(self.seconds(tiling), self.least, slots, self.rough)


@dataclass(frozen=True)
class TileObjective:
    """The stage's time on the whole machine, with a penalty if it is over budget."""

    model: TileModel
    least: float
    """One thread's time to compute, read and write everything once."""
    smooth: bool = False
    """Whether to ignore how tasks come out in waves. Waves make the cost so jagged that
    a descent from far over the budget would stop at almost any shape of tile."""
    strictness: float = 3.0
    """The power of the excess over the budget by which the time is multiplied."""
    hidden_weight: float = 0.5
    """How far reading counts on a cluster although it hides behind the kernels. It
    would show if the links were any slower."""

    def cost(self, tiling: Tiling) -> float:
        machine, estimate = self.model.machine, self.model.estimate(tiling)
        cost = self._log_seconds(tiling)
        hidden = estimate.hidden_reading / estimate.seconds
        cost += log(1 + machine.distributed * self.hidden_weight * hidden)
        if machine.seated:
            cost += TRAFFIC_WEIGHT * log(1 + estimate.bytes_moved)
        if estimate.memory > machine.memory:
            cost += self.strictness * (log(estimate.memory / machine.memory) + 0.1)
        return cost

    def possible_gain(self, tiling: Tiling) -> float:
        if not self.model.fits(tiling):
            return inf
        ideal = self.least / self.model.machine.slots
        slack = _FIXED_SLACK_SECONDS + min(_SLACK_SHARE * ideal, _MOST_SLACK_SECONDS)
        return exp(self._log_seconds(tiling)) - ideal - (0 if self.smooth else slack)

    def _log_seconds(self, tiling: Tiling) -> float:
        machine, estimate = self.model.machine, self.model.estimate(tiling)
        idle = estimate.idle_seconds if self.smooth else 0.0
        cost = log(estimate.seconds - idle)
        cost += max(0.0, log(estimate.panel_seconds / MOST_PANEL_SECONDS)) / 10
        if machine.distributed and self.model.tile_count(tiling) < machine.slots:
            cost += _IDLE_SEATS if machine.seated else _IDLE_WORKERS
        # A reduce-scatter must beat other tilings' trees by the same margin as its own.
        cost += WORTH_SCATTERING * (estimate.sums.method == "scatter")
        # Sending an array twice may spare the scheduler some pieces, but it loads a
        # network that others use too, and fills the workers' memory.
        return cost + log(max(1.0, estimate.bytes_sent / self._enough_sent))

    @cached_property
    def _enough_sent(self) -> float:
        return enough_sent(self.model.nest_builder, self.model.machine)
