"""The fractions of its memory limit at which a worker spills, pauses or is killed."""

from __future__ import annotations

from dataclasses import dataclass, fields

import dask

# The bytes of a worker with NumPy, Dask and Zarr imported. This is an allowance, not a
# measurement, so that the same job on the same cluster always gets the same plan.
IDLE_WORKER = 150_000_000

# Dask's defaults for `target` and `pause`. They also apply when a threshold is
# disabled, since disabling it gives the worker no more memory.
_USUAL_TARGET = 0.6
_USUAL_PAUSE = 0.8

# Spilling only slows a job. A pause or a kill can end it, so stay further from those.
_MARGIN = 0.9


@dataclass(frozen=True)
class Thresholds:
    """Holds a Dask worker's memory thresholds, as fractions of its limit.

    Dask does not require them to ascend. A disabled threshold is ``False``.
    """

    target: float = False
    spill: float = False
    pause: float = False
    terminate: float = False

    @classmethod
    def configured(cls) -> Thresholds:
        """Return the thresholds that a worker started from this process would have."""
        section = dask.config.get("distributed.worker.memory", {})
        return cls(*(section.get(field.name) or False for field in fields(cls)))

    def budget_within(self, limit: int) -> int:
        """Return the budget that is below all thresholds at this memory limit."""
        room = round(limit * self._share())
        return max(room - IDLE_WORKER, room // 6)

    def limit_around(self, budget: int) -> int:
        """Return the memory limit at which this budget is below all thresholds."""
        return round((budget + IDLE_WORKER) / self._share())

    def most_within(self, limit: int) -> int:
        """Return the largest budget at which a worker keeps running, if spilling."""
        share = min(_USUAL_PAUSE, self.pause or 1, self.terminate or 1)
        return max(0, int(limit * share) - IDLE_WORKER)

    def _share(self) -> float:
        stopping = (_MARGIN * share for share in (self.pause, self.terminate) if share)
        return min(self.target or _USUAL_TARGET, self.spill or 1, _MARGIN, *stopping)
