"""The time left, for simulated jobs whose true speeds the plan does not know."""

from dataclasses import dataclass, replace
from itertools import pairwise

import pytest

from contractile.driver.forecast import Expected, Forecast
from contractile.partition.cost.time import Times
from contractile.worker.meters import Tally

TICKS = 1000


@dataclass(frozen=True)
class Stage:
    """All its threads keep step. Times are those of the whole stage."""

    planned: tuple[float, float]
    """Reading and computing."""
    true: tuple[float, float]
    remote: bool = True
    panels: int = 20
    answers: int = 400
    """The bursts in which remote bytes arrive."""
    connecting: float = 0.0
    compiling: float = 0.0
    before: float = 0.0
    threads: int = 4
    working: float = 1.0
    """The share of its threads that really have tasks."""

    def expected(self):
        reading, computing = self.planned
        panels = self.panels if self.remote else 1
        hidden = min(reading, computing) * (1 - 1 / panels)
        times = Times(reading - hidden, computing, 0.0, 0.0)
        given = self.threads, self.remote, False, panels, 1000, self.before
        return Expected(times, hidden, *given)

    def ticks(self, now, tick):
        """Yield the time and the tally. A remote stage reads one panel ahead."""
        tally, whole = Tally(start=now), 1 - self.before
        panel, burst = 1 / self.panels, 1 / self.answers
        reading, computing = (x / self.working for x in self.true)
        read, computed = -self.connecting / reading, -self.compiling / computing
        seconds = tick * self.threads * self.working

        def floor(share, unit):
            return whole if share >= whole else max(0, (share + 1e-9) // unit * unit)

        while tally.computed < whole:
            tally.asked = min(whole, tally.computed + (1 + self.remote) * panel)
            can_compute = floor(read, panel) > tally.computed
            if read < tally.asked - 1e-9 or not can_compute:
                read += tick / reading
                tally.fetching += seconds
            if can_compute:
                tally.begun = min(whole, tally.computed + panel)
                computed += tick / computing
                tally.computing += seconds
            else:
                tally.reading += seconds
            computed = min(computed, tally.begun)
            tally.arrived = floor(read, burst)
            tally.computed = tally.written = floor(computed, panel)
            tally.end = now = now + tick
            yield now, replace(tally)


def followed(*stages, pause=0.1):
    """Return the job's time, and its outlooks as often as a driver would ask."""
    forecast = Forecast([x.expected() for x in stages])
    tick = sum(sum(x.true) / x.working for x in stages) / TICKS
    now, due, tallies, outlooks = 0.0, pause, {}, []
    for number, stage in enumerate(stages):
        for now, tallies[number] in stage.ticks(now, tick):  # noqa: B020
            if now >= due:
                outlooks.append((now, forecast.update(now, tallies)))
                due = now + max(pause, now / 20)
    return now, outlooks


LOCAL = {"remote": False, "planned": (0.1, 60), "true": (0.1, 80)}
JOBS = {
    "as planned": [Stage((60, 5), (60, 5))],
    "a server 400 times slower": [Stage((0.4, 0.1), (160, 0.1))],
    "a server 20 times faster": [Stage((1200, 2), (60, 2))],
    "a job of seconds": [Stage((0.2, 0.05), (6, 0.05), connecting=0.1)],
    "slow kernels": [Stage((5, 10), (5, 90))],
    "reading hidden behind the kernels": [Stage((3, 100), (80, 100))],
    "a faster server leaves the kernels": [Stage((500, 50), (5, 50))],
    "slow first requests": [Stage((2, 1), (60, 1), connecting=4)],
    "a slow start that the plan has right": [Stage((30, 1), (30, 1), connecting=2)],
    "slow compiling": [Stage((2, 20), (2, 20), compiling=1, panels=200)],
    "two long panels": [Stage((1, 1), (100, 1), panels=2)],
    "one long panel": [Stage((1, 30), (60, 30), panels=1)],
    "few long panels of arithmetic": [Stage((2, 70), (2, 100), panels=3)],
    "few bursts": [Stage((1, 1), (100, 1), panels=4, answers=16)],
    "two passes": [Stage((1, 0.2), (30, 0.2)), Stage((2, 1), (60, 1))],
    "a slow pass, then arithmetic": [Stage((1, 0.2), (50, 0.2)), Stage(**LOCAL)],
    "a fast pass, then arithmetic": [Stage((400, 0.2), (20, 0.2)), Stage(**LOCAL)],
    "a pass whose small kernels lag, then arithmetic": [
        Stage((1, 0.05), (30, 3), compiling=1),
        Stage(**LOCAL),
    ],
    "resumed": [Stage((4, 1), (400, 1), before=0.75)],
    "resumed after a stage": [
        Stage((9, 1), (900, 1), before=1.0),
        Stage((1, 1), (100, 1), before=0.25),
    ],
    "most workers have left": [Stage((5, 1), (30, 1), threads=64, working=0.25)],
    "workers have joined": [Stage((50, 1), (300, 1), threads=64, working=4)],
}


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("pause", [0.1, 0.5], ids=["threads", "cluster"])
def test_from_a_tenth_on_the_time_left_is_right_within_two(name, pause):
    seconds, outlooks = followed(*JOBS[name], pause=pause)
    ratios = [
        outlook.seconds_left / (seconds - now)
        for now, outlook in outlooks
        if 0.1 * seconds <= now <= 0.8 * seconds
    ]
    assert min(ratios) > 0.5 and max(ratios) < 2, ratios


@pytest.mark.parametrize("name", JOBS)
def test_the_share_and_the_bytes_rise_to_the_end(name):
    _, outlooks = followed(*JOBS[name])
    for (_, earlier), (_, later) in pairwise(outlooks):
        assert 0 <= earlier.share <= later.share <= 1
        assert earlier.bytes_read <= later.bytes_read <= later.bytes_to_read
        assert earlier.stage <= later.stage
    assert later.share > 0.8 and later.stage == len(JOBS[name]) - 1


def test_the_share_is_of_time_and_not_of_arithmetic():
    seconds, outlooks = followed(*JOBS["a slow pass, then arithmetic"])
    now, outlook = next(x for x in outlooks if x[1].stage == 1)
    assert outlook.share == pytest.approx(now / seconds, abs=0.1)
    assert outlook.share > 0.3


def test_a_resumed_job_begins_where_it_stopped():
    _, [(_, first), *_] = followed(*JOBS["resumed"])
    assert (first.share, first.bytes_read) == pytest.approx((0.75, 750), rel=0.02)


def test_before_anything_is_measured_the_plan_is_the_forecast():
    stages = [Expected(Times(1, 2, 3, 4)), Expected(Times(2, 0, 0, 0), before=0.5)]
    assert Forecast(stages).update(0, {}).seconds_left == pytest.approx(11, abs=1e-3)


def test_a_server_that_falls_silent_lengthens_the_forecast():
    stage = Stage((100, 1), (100, 1))
    forecast = Forecast([stage.expected()])
    for now, tally in stage.ticks(0, 1):
        left = forecast.update(now, {0: tally}).seconds_left
        if now == 20:
            break
    tally.fetching, tally.reading = (4 * 200,) * 2
    assert forecast.update(200, {0: tally}).seconds_left > 3 * left


def test_a_tiny_read_after_a_pause_does_not_set_the_pace():
    forecast = Forecast([Expected(Times(1, 0, 0, 0), is_remote=True)])
    for now, arrived in (5, 0.05), (9, 0.05001):
        tally = Tally(now, fetching=now, asked=0.2, arrived=arrived, start=0)
        left = forecast.update(now, {0: tally}).seconds_left
    assert 90 < left < 400
