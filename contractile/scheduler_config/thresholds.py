"""The shares of its memory limit at which a Dask worker spills, pauses or is killed."""

from __future__ import annotations

from dataclasses import dataclass, fields

import dask

# A worker with NumPy, Dask and Zarr imported. An allowance, not a measurement, so
# that the same job on the same cluster always gets the same plan.
IDLE_WORKER = 150_000_000

# Dask's defaults for `target` and `pause`. They stand in for one that is off, since
# the memory is no larger for that.
_USUAL_TARGET = 0.6
_USUAL_PAUSE = 0.8

# To spill only slows a job. To pause or be killed can end it, so keep further away.
_MARGIN = 0.9


@dataclass(frozen=True)
class Thresholds:
    """Dask takes them in any order. One that is off is ``False``."""

    target: float = False
    spill: float = False
    pause: float = False
    terminate: float = False

    @classmethod
    def configured(cls) -> Thresholds:
        """Those that a worker started from this process would have."""
        section = dask.config.get("distributed.worker.memory", {})
        return cls(*(section.get(field.name) or False for field in fields(cls)))

    def budget_within(self, limit: int) -> int:
        """The budget that keeps a worker with this memory limit below them all."""
        room = round(limit * self._share())
        return max(room - IDLE_WORKER, room // 6)

    def limit_around(self, budget: int) -> int:
        """The memory limit under which this budget stays below them all."""
        return round((budget + IDLE_WORKER) / self._share())

    def most_within(self, limit: int) -> int:
        """The largest budget under which a worker keeps running, though it spills."""
        share = min(_USUAL_PAUSE, self.pause or 1, self.terminate or 1)
        return max(0, int(limit * share) - IDLE_WORKER)

    def _share(self) -> float:
        stopping = (_MARGIN * share for share in (self.pause, self.terminate) if share)
        return min(self.target or _USUAL_TARGET, self.spill or 1, _MARGIN, *stopping)
