"""The driver's thread that asks a running job's processes how far they have come."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from math import inf
from types import TracebackType

from contractile.driver.eager import EagerProgram
from contractile.driver.forecast import Forecast, expected_of
from contractile.driver.progress import Progress
from contractile.driver.reports import JobReport, current_report
from contractile.driver.watching import Status
from contractile.partition import Pipeline
from contractile.worker.meters import Tally, combined

Poll = Callable[[], Mapping[str, Status]]

# A pace shows early in a job, so pauses begin short and grow with its age.
_LOCAL_PAUSE, _CLUSTER_PAUSE, _SHARE_OF_AGE = 0.1, 0.5, 0.05
# What a worker did since it was last asked is lost to a report if the worker dies.
_REPORT_PAUSE = 5.0
# Asking thousands of workers takes their scheduler long. This bounds its load.
_PAUSE_PER_SECOND_OF_ASKING = 5
# A poll of a worker that has been cut off must not hold up the end of a job.
_MOST_JOIN_SECONDS = 0.5


class Monitor:
    """Follows a job for its progress, and for the report if one is being gathered.

    ``before`` has for each stage the share that earlier runs have done. An ``eager``
    job has a pipeline without stages.
    """

    def __init__(
        self,
        poll: Poll,
        pipeline: Pipeline,
        before: Sequence[float],
        progress: bool | None,
        eager: EagerProgram | None = None,
    ) -> None:
        self._poll, self._pipeline, self._before = poll, pipeline, before
        self._flops, self._began = eager.flops if eager else 0, time.monotonic()
        is_shown = progress is None or progress
        self._progress = Progress(forced=bool(progress)) if is_shown else None
        self._report: JobReport | None = None
        if (report := current_report()) is not None:
            seconds = eager.seconds if eager else 0.0
            self._report = JobReport(report, pipeline, before, self._began, seconds)
        self._tallies: dict[str, dict[int, Tally]] = {}
        """For each process, so that one that has left still counts."""
        self._ended, self._lock = threading.Event(), threading.Lock()
        self._thread: threading.Thread | None = None

    def __enter__(self) -> None:
        if self._pipeline.stages:
            name = "contractile-progress"
            self._thread = threading.Thread(target=self._follow, name=name, daemon=True)
            self._thread.start()

    def __exit__(
        self, kind: type | None, error: object, traceback: TracebackType | None
    ) -> None:
        self._ended.set()
        ended, progress = time.monotonic(), self._progress
        if self._thread is not None:  # It holds the job's arrays and scratch files.
            self._thread.join(_MOST_JOIN_SECONDS)
        has_summary = kind is None and progress is not None and progress.has_summary
        if has_summary or self._report is not None:
            with self._lock:
                tallies = self._ask()
            if self._report is not None:
                self._report.end(ended, tallies)
        if progress is not None:
            progress.clear()
            if has_summary:
                pairs = zip(self._pipeline.stages, self._before, strict=True)
                flops = self._flops + sum(x.stage_ir.flops * (1 - y) for x, y in pairs)
                peak = combined(tallies.values()).peak
                progress.summarise(ended - self._began, flops, peak)

    @cached_property
    def _forecast(self) -> Forecast:
        machine = self._pipeline.machine
        pairs = zip(self._pipeline.stages, self._before, strict=True)
        return Forecast([expected_of(x, machine, before) for x, before in pairs])

    def _follow(self) -> None:
        # On threads, the time that passes is mostly the tasks' own.
        distributed, asking = self._pipeline.machine.distributed, (0.0, 0.0)
        clock = time.monotonic if distributed else time.thread_time
        # One slow answer, as from workers that are still importing, says little.
        while not self._ended.wait(self._pause(min(asking))):
            with self._lock:
                if self._ended.is_set():
                    return
                asked = clock()
                tallies, now = self._ask(), time.monotonic()
            outlook = self._forecast.update(now, tallies)
            asking = asking[1], clock() - asked
            if self._report is not None:
                self._report.note_forecast(now, outlook.seconds_left)
            if self._progress is not None and not self._ended.is_set():
                self._progress.show(now - self._began, outlook)

    def _pause(self, asking: float) -> float:
        age = time.monotonic() - self._began
        least = _CLUSTER_PAUSE if self._pipeline.machine.distributed else _LOCAL_PAUSE
        pause = min(
            max(least, _SHARE_OF_AGE * age),
            _REPORT_PAUSE if self._report else inf,
            self._progress.due - age if self._progress else inf,
        )
        return max(pause, _PAUSE_PER_SECOND_OF_ASKING * asking)

    def _ask(self) -> dict[int, Tally]:
        """Return each stage's tally over all processes, on the driver's clock."""
        asked, wall = time.monotonic(), time.time()
        statuses, answered = self._poll(), time.monotonic()
        for worker, status in statuses.items():
            # Another host's time of day is believed only as far as it can be true.
            then = min(max(asked + status.time_of_day - wall, asked), answered)
            shift = then - status.clock
            self._tallies[status.process] = {
                number: replace(x, start=x.start + shift, end=x.end + shift)
                for number, x in status.tallies.items()
            }
            if self._report is not None:
                self._report.add(worker, status.laps, shift)
        by_stage = defaultdict(list)
        for tallies in self._tallies.values():
            for number, tally in tallies.items():
                by_stage[number].append(tally)
        return {number: combined(each) for number, each in by_stage.items()}
