"""What each worker did when, in a size that does not grow with the tasks."""

from __future__ import annotations

from typing import Any

import numpy as np

from contractile.worker.meters import PHASES, Phase

STEPS, MOST_ROWS = 256, 48
_FIRST_STEP = 2**-16


class Timeline:
    """Adds up each worker's thread-seconds by phase, in steps of equal length.

    The steps double whenever the time outgrows them.
    """

    def __init__(self) -> None:
        self._step = _FIRST_STEP
        self._seconds: dict[str, np.ndarray] = {}
        self._threads: dict[str, int] = {}

    @property
    def workers(self) -> int:
        return len(self._seconds)

    def add_worker(self, worker: str, threads: int) -> None:
        if worker not in self._seconds:
            self._seconds[worker] = np.zeros((len(PHASES), STEPS))
        self._threads[worker] = max(threads, self._threads.get(worker, 0))

    def add(
        self, worker: str, phase: Phase, threads: int, start: float, end: float
    ) -> None:
        self._reach(end)
        start, step = max(0.0, start), self._step
        if end <= start:
            return
        seconds = self._seconds[worker][PHASES.index(phase)]
        first, last = int(start / step), int(end / step)
        if last > first:
            seconds[first:last] += threads * step
        seconds[first] -= threads * (start - first * step)
        seconds[last] += threads * (end - last * step)

    def totals(self) -> list[dict[str, Any]]:
        """Return each worker's seconds in each phase, as a mean over its threads."""
        found = []
        for name, seconds in sorted(self._seconds.items()):
            threads = self._threads[name]
            means = (seconds.sum(1) / threads).round(6).tolist()
            found.append({"name": name, "threads": threads})
            found[-1] |= dict(zip(PHASES, means, strict=True))
        return found

    def rows(self, seconds: float) -> dict[str, Any]:
        """Return the share of a row's threads in each phase, for each step of so many
        ``seconds``.

        Many workers share rows. They are sorted by their time in tasks, so that the
        idle and the overworked ones still stand out.
        """
        self._reach(seconds)
        names, steps = sorted(self._seconds), int(seconds / self._step) + 1
        if len(names) > MOST_ROWS:
            names.sort(key=lambda x: -self._seconds[x].sum() / self._threads[x])
        count, rows = min(len(names), MOST_ROWS), []
        for number in range(count):
            first, last = (len(names) * n // count for n in (number, number + 1))
            group = names[first:last]
            room = self._step * sum(self._threads[x] for x in group)
            shares = np.sum([self._seconds[x][:, :steps] for x in group], 0) / room
            row = dict(zip(PHASES, shares.clip(0, 1).round(3).tolist(), strict=True))
            rows.append({"first_worker": group[0], "workers": len(group)} | row)
        return {"step": self._step, "rows": rows}

    def _reach(self, seconds: float) -> None:
        while seconds >= self._step * STEPS:
            self._step *= 2
            for each in self._seconds.values():
                each[:, : STEPS // 2] = each[:, ::2] + each[:, 1::2]
                each[:, STEPS // 2 :] = 0
