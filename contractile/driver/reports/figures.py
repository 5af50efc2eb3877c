"""A report's figures: for each stage of each job, the planned and the measured."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from contractile.driver.forecast import busy_threads, expected_of
from contractile.driver.reports.timeline import Timeline
from contractile.escaping import printable
from contractile.partition import Pipeline, Stage
from contractile.storage.urls import redacted
from contractile.worker.meters import Lap, Tally

_MOST_FORECASTS = 256
_THIS_PROCESS = "this process"


class Figures:
    """Gathers the jobs of one call. Times are in seconds since it began."""

    def __init__(self) -> None:
        self.begin()
        self.timeline = Timeline()
        self.files: dict[str, None] = {}
        self.jobs: list[dict[str, Any]] = []
        self.stages: list[dict[str, Any]] = []

    def begin(self) -> None:
        self.began, self._date = time.monotonic(), datetime.now().astimezone()

    def as_dict(self, error: BaseException | None) -> dict[str, Any]:
        """Return all that a report holds, given the exception that ended the call."""
        seconds = time.monotonic() - self.began
        outcome, message = "finished", None
        if error is not None:
            outcome = "failed" if isinstance(error, Exception) else "stopped"
            message = _safe(f"{type(error).__name__}: {error}")
        return {
            "outcome": outcome,
            "error": message,
            "began": self._date.isoformat(timespec="seconds"),
            "seconds": round(seconds, 6),
            "files": list(map(_safe, self.files)),
            "jobs": self.jobs,
            "stages": self.stages,
            "workers": self.timeline.totals(),
            "timeline": self.timeline.rows(seconds),
        }


class JobReport:
    """Adds one job to the figures. Its methods take times by ``time.monotonic``."""

    def __init__(
        self,
        figures: Figures,
        pipeline: Pipeline,
        before: Sequence[float],
        began: float,
        eager_seconds: float,
    ) -> None:
        self._figures, self._pipeline, self._before = figures, pipeline, before
        self._began, self._eager_seconds = began, eager_seconds
        self._workers: set[str] = set()
        self._forecasts: list[tuple[float, float]] = []

    def add(self, worker: str, laps: Iterable[Lap], shift: float) -> None:
        """Take a worker's answer, whose clock is behind ours by ``shift``."""
        timeline, shift = self._figures.timeline, shift - self._figures.began
        self._add_worker(worker)
        for lap in laps:  # Workers that share a process answer for each other.
            name = self._add_worker(lap.worker)
            start, end = lap.start + shift, lap.end + shift
            timeline.add(name, lap.phase, lap.threads, start, end)

    def note_forecast(self, now: float, seconds_left: float) -> None:
        if len(self._forecasts) >= _MOST_FORECASTS:
            del self._forecasts[1::2]
        self._forecasts.append((self._since(now), round(seconds_left, 6)))

    def end(self, now: float, tallies: Mapping[int, Tally]) -> None:
        figures, pipeline = self._figures, self._pipeline
        stages, job = pipeline.stages, len(figures.jobs) + 1
        threads = max(len(self._workers), pipeline.machine.workers)
        threads *= pipeline.machine.threads
        planned, ready = 0.0, self._began
        for number in range(len(stages) or 1):
            tally = tallies.get(number)
            if stages:
                entry = self._planned(stages[number], self._before[number])
                busy = busy_threads(stages[number], threads)
            else:
                entry, busy = self._eager(), 1
            planned += entry["planned"]["seconds"]
            entry["measured"] = tally and self._measured(tally, busy, ready)
            ready = max(ready, tally.end) if tally else ready
            figures.stages.append({"job": job, "stage": number + 1} | entry)
        figures.jobs.append(
            {
                "start": self._since(self._began),
                "seconds": round(now - self._began, 6),
                "planned_seconds": round(planned, 6),
                "budget": pipeline.machine.memory,
                "forecasts": list(self._forecasts),
            }
        )

    def _add_worker(self, worker: str) -> str:
        name = worker or _THIS_PROCESS
        if name not in self._workers:
            self._workers.add(name)
            self._figures.timeline.add_worker(name, self._pipeline.machine.threads)
        return name

    def _planned(self, stage: Stage, before: float) -> dict[str, Any]:
        expected = expected_of(stage, self._pipeline.machine, before)
        reading, computing, sending, writing = (
            x * (1 - before) for x in expected.times
        )
        times = _times(reading, sending, computing, writing)
        memory = stage.task_memory + stage.held_bytes
        return {
            "equation": printable(stage.equation),
            "bytes_read": stage.bytes_read,
            "bytes_sent": stage.bytes_sent,
            "done_before": round(before, 6),
            "reads_in_kernels": expected.in_kernels,
            "planned": times | {"memory": memory, "tasks": stage.tasks},
        }

    def _eager(self) -> dict[str, Any]:
        """Describe an eager job as one stage."""
        times, memory = _times(0, 0, self._eager_seconds, 0), self._pipeline.peak_memory
        return {
            "equation": "eager",
            "bytes_read": 0,
            "bytes_sent": 0,
            "done_before": 0.0,
            "reads_in_kernels": False,
            "planned": times | {"memory": memory, "tasks": 1},
        }

    def _measured(self, tally: Tally, threads: int, ready: float) -> dict[str, Any]:
        """Part a stage's time as the plan does: by the mean of the threads that it can
        keep busy. It begins when the stages before it were ``ready``, if not sooner."""
        start = min(ready, tally.start)
        seconds = tally.end - start
        scale = 1 / max(threads, tally.busy / seconds if seconds > 0 else 0)
        times = _times(
            tally.reading * scale,
            max(0.0, seconds - tally.busy * scale),
            tally.computing * scale,
            tally.writing * scale,
        )
        return times | {
            "memory": tally.peak,
            "tasks": tally.tasks,
            "start": self._since(start),
            "done": round(min(1.0, tally.computed), 6),
        }

    def _since(self, moment: float) -> float:
        return round(moment - self._figures.began, 6)


def _times(*parts: float) -> dict[str, Any]:
    names = "seconds", "reading", "waiting", "computing", "writing"
    return {x: round(y, 6) for x, y in zip(names, (sum(parts), *parts), strict=True)}


def _safe(text: str) -> str:
    return printable(redacted(text))
