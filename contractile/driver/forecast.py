"""The time that a running job has left: its plan, corrected by what is measured.

The plan does not know how fast a server is, and may be off for a kernel too. So each
stage's reading, computing and writing has a pace of its own. What has not begun takes
its correction from work of the same kind that has.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

from contractile.partition import Machine, Stage
from contractile.partition.cost.time import Times
from contractile.worker.meters import Tally, reads_in_kernels, reads_remotely

# A measurement of this many seconds replaces the plan. A shorter one only shifts it.
_CONVINCING_SECONDS = 0.4
# Kernels differ, so against what others have shown, a stage's own plan weighs as much
# as a measurement of this share of it would. A server is as fast for every stage.
_OWN_WEIGHT = 0.25
# Tasks that pause are not taken to run on less than this share of their threads.
_LEAST_OCCUPANCY = 0.1
_MOST_SAMPLES = 128
_WHOLE = 1 - 1e-6


class Expected(NamedTuple):
    """What the plan says of a stage, in the terms in which tasks measure it."""

    times: Times
    hidden: float = 0.0
    """The seconds of reading beside the kernels, which ``times`` leaves out."""
    threads: int = 1
    """How many its tasks keep busy, in all workers together."""
    is_remote: bool = False
    """Whether it reads from remote storage."""
    in_kernels: bool = False
    """Whether its reading is a part of its computing."""
    panels: int = 1
    """How many panels a task goes through while it reads ahead, or else 1."""
    nbytes: int = 0
    """Those that it reads."""
    before: float = 0.0
    """The share of it that earlier runs have done."""
    writes_remotely: bool = False


def expected_of(stage: Stage, machine: Machine, before: float) -> Expected:
    times, hidden = stage.times, stage.hidden_reading
    if in_kernels := reads_in_kernels(stage):
        times = times._replace(reading=0.0, computing=times.computing + times.reading)
    sides = (-(-stage.tile[x] // length) for x, length in stage.panel.items())
    return Expected(
        times,
        0.0 if in_kernels else hidden,
        busy_threads(stage, machine.workers * machine.threads),
        reads_remotely(stage),
        in_kernels,
        prod(sides) if stage.reads_ahead else 1,
        stage.bytes_read,
        before,
        any(x.sink.remote for x in stage.stage_ir.results),
    )


def busy_threads(stage: Stage, threads: int) -> int:
    """Return how many of so many threads a stage's tasks can keep busy."""
    tiles = prod(map(stage.parts, stage.stage_ir.parallel))
    side = prod(stage.parts(label) for label, _ in stage.stage_ir.mirror)
    tiles = tiles // side * (side + 1) // 2
    return min(threads, tiles * stage.shares * stage.threads)


class Outlook(NamedTuple):
    seconds_left: float
    share: float
    """Of the job's corrected time, the part that this run and earlier ones did."""
    stage: int
    """The number of the first stage that is not finished."""
    stages: int
    bytes_read: float
    """The plan's bytes, times the share of the reading that is done."""
    bytes_to_read: int


class _Point(NamedTuple):
    seconds: float
    share: float


class _Pace:
    """Estimates the seconds of one kind of work in one stage, as if all of it were done
    at the speed seen so far. Seconds are the mean over the stage's threads."""

    def __init__(self, planned: float, kind: str) -> None:
        self.planned, self.kind = max(planned, 1e-6), kind
        self.seconds = self.begun = 0.0
        self.first = self.last = _Point(0.0, 0.0)
        """When the work was first and last seen to advance."""
        self._step = 0.0

    def observe(self, seconds: float, begun: float, done: float) -> None:
        self.seconds, self.begun = seconds, max(begun, done)
        if done > self.last.share:
            self._step, self.last = done - self.last.share, _Point(seconds, done)
            self.first = self.first if self.first.share else self.last

    def evidence(self) -> tuple[float, float]:
        """Return the corrected and the planned seconds of the work so far."""
        share = self.last.share or self.begun
        return (share and share * self.total(self.planned)), share * self.planned

    def prior(self, corrected: float, planned: float) -> float:
        """Return the planned seconds, corrected as the rest of its kind of work was.

        The arguments are the evidence of all that work, with its own.
        """
        own = self.evidence()
        weight = 1e-9 + (self.kind != "remote") * _OWN_WEIGHT * self.planned
        corrected, planned = max(0.0, corrected - own[0]), max(0.0, planned - own[1])
        return self.planned * (corrected + weight) / (planned + weight)

    def total(self, prior: float) -> float:
        """Correct an estimate that was made without this work's own measurements."""
        first, last = self.first, self.last
        # What is under way takes at least as long as it has so far.
        least = self.seconds / self.begun if self.begun else 0.0
        if not last.share:
            return _between(prior, max(prior, least), self._trust(prior))
        mean = max(last.seconds / last.share, least)
        total = _between(prior, mean, self._trust(prior))
        if last is first:
            return total
        # The first advance came after compiling, connecting and reading indices. The
        # speed since then counts alone once it has been kept for half as long.
        share, seconds = last.share - first.share, self.seconds - first.seconds
        ahead = max(self._step, self.begun - last.share)
        later = max((last.seconds - first.seconds) / share, seconds / (share + ahead))
        enough = max(first.seconds, _CONVINCING_SECONDS) / 2
        # One tiny advance after a long pause must not stand for all the rest.
        return _between(total, min(later, 2 * mean), seconds / enough)

    def left(self, total: float, share: float) -> float:
        """Return the seconds until this ``share`` of the work is done."""
        under_way = (self.begun - self.last.share) * total
        # Work that is overdue is not therefore about to end.
        spent = min(self.seconds - self.last.seconds, 0.75 * under_way)
        return max(0.0, (share - self.last.share) * total - spent)

    def _trust(self, prior: float) -> float:
        return max(self.seconds, self.last.share * prior) / _CONVINCING_SECONDS


def _between(old: float, new: float, weight: float) -> float:
    """Interpolate geometrically, since an estimate is off by a factor."""
    weight = min(weight, 1.0)
    return float(max(old, 1e-9) ** (1 - weight) * max(new, 1e-9) ** weight)


class _Course:
    """Follows one stage."""

    def __init__(self, expected: Expected) -> None:
        self.expected, times = expected, expected.times
        self.tally = Tally()
        self._fetches = expected.is_remote and not expected.in_kernels
        reading = "remote" if self._fetches else "reading"
        is_remote = expected.is_remote and expected.in_kernels
        computing = "remote" if is_remote else "computing"
        self.paces = (
            _Pace(times.reading + expected.hidden, reading),
            _Pace(times.computing, computing),
            _Pace(times.writing, "remote" if expected.writes_remotely else "writing"),
        )

    def observe(self, tally: Tally) -> None:
        self.tally, threads = tally, self.expected.threads
        reading, computing, writing = self.paces
        if self._fetches:
            reading.observe(tally.fetching / threads, tally.asked, tally.arrived)
        else:
            reading.observe(tally.reading / threads, tally.begun, tally.begun)
        computing.observe(tally.computing / threads, tally.begun, tally.computed)
        writing.observe(tally.writing / threads, tally.computed, tally.written)

    @property
    def is_finished(self) -> bool:
        # Saved partial sums leave less to compute, but not less to write.
        share = _WHOLE - self.expected.before
        return min(self.tally.computed, self.tally.written) >= share

    def seconds(self, reading: float, computing: float, writing: float) -> float:
        """Return the time of so much work. Reading ahead hides the shorter kind of
        work behind the longer, but for one panel of each task."""
        shorter, longer = sorted((reading, computing))
        return longer + shorter / self.expected.panels + writing


class Forecast:
    """Takes the tallies of a job's stages from time to time, and says what is left."""

    def __init__(self, stages: Sequence[Expected]) -> None:
        self._courses = list(map(_Course, stages))
        self._samples: list[tuple[float, float]] = []
        """Times, each with the seconds that threads had been busy by then."""
        self._share = 0.0
        self._bytes = sum(x.nbytes for x in stages)

    def update(self, now: float, tallies: Mapping[int, Tally]) -> Outlook:
        """``now`` is on the clock of the tallies."""
        for number, tally in tallies.items():
            self._courses[number].observe(tally)
        evidence, stretch = self._evidence(), self._stretch(now)
        left = whole = undone = nbytes = 0.0
        for course in self._courses:
            expected, paces = course.expected, course.paces
            totals = [x.total(x.prior(*evidence[x.kind])) for x in paces]
            whole += course.seconds(*totals) + expected.times.sending
            read = expected.before + paces[0].last.share
            nbytes += expected.nbytes * min(1.0, read)
            if course.is_finished:
                continue
            share = 1 - expected.before
            parts = [x.left(y, share) for x, y in zip(paces, totals, strict=True)]
            work = course.seconds(*parts)
            sending = expected.times.sending * max(0.0, share - course.tally.written)
            # The share never falls, so it takes no read on trust that has not arrived.
            unread = max(0.0, share - paces[0].last.share) * totals[0]
            undone += course.seconds(unread, *parts[1:]) + sending
            factor = stretch * expected.threads if course.tally.busy else 1.0
            # Time without a task may already be that of the planned sending.
            left += max(work * factor, work * min(factor, 1.0) + sending)
        self._share = max(self._share, 1 - undone / whole if whole else 0.0)
        numbers = (n for n, x in enumerate(self._courses) if not x.is_finished)
        count = len(self._courses)
        stage = next(numbers, count - 1)
        return Outlook(left, self._share, stage, count, nbytes, self._bytes)

    def _evidence(self) -> dict[str, tuple[float, float]]:
        """Return the sum of the paces' evidence for each kind of work."""
        found: dict[str, tuple[float, float]] = defaultdict(lambda: (0.0, 0.0))
        for pace in (x for course in self._courses for x in course.paces):
            (corrected, planned), own = found[pace.kind], pace.evidence()
            found[pace.kind] = corrected + own[0], planned + own[1]
        return found

    def _stretch(self, now: float) -> float:
        """Return the seconds that lately passed for each second of a thread's work.

        That takes in the scheduler, transfers, and workers that join or leave.
        """
        busy, samples = sum(x.tally.busy for x in self._courses), self._samples
        if len(samples) >= _MOST_SAMPLES:
            del samples[1::2]
        samples.append((now, busy))
        running = [x for x in self._courses if x.tally.busy and not x.is_finished]
        if not running:
            return 1.0
        threads = max(x.expected.threads for x in running)
        start = max(x.tally.start for x in running)
        middle = bisect_right(samples, ((start + now) / 2,))
        then, before = samples[min(middle, len(samples) - 1)]
        if then >= now:
            return 1 / threads
        occupied = max((busy - before) / (now - then), _LEAST_OCCUPANCY * threads)
        return 1 / _between(threads, occupied, (now - then) / _CONVINCING_SECONDS)
