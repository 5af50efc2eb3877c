"""Fits a job into its memory budget, by a list of things that it can give up."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from math import ceil, prod
from typing import NamedTuple

from contractile.kernels import processor
from contractile.partition.assembly import OverBudgetError, Stages
from contractile.partition.cost.memory import process_bytes
from contractile.partition.lowering.virtual_inputs import repays_compiling
from contractile.partition.pipeline import Pipeline
from contractile.partition.planner import Planner
from contractile.partition.request import Driver, Machine, Request
from contractile.partition.stage import Stage

_log = logging.getLogger(__name__)
# A plan would gain nothing from this share more of its budget.
_TRIFLING_SHARE = 0.02
# A stage may be starved of memory if it makes so many passes, in so many seconds. Fewer
# threads must then bring the time down to this share.
_STARVED_PASSES, _STARVED_SECONDS, _WORTH_THREADS = 1.5, 1.0, 0.8

Placed = Callable[[int, bool], tuple[Request, Driver | None]]
"""Returns a job with its operands placed to suit a budget, frugally or not."""


class _Attempt(NamedTuple):
    """The terms on which a job is planned."""

    machine: Machine
    frugal: bool = False


class _Outcome(NamedTuple):
    pipeline: Pipeline
    squeezed: bool = False
    """Whether making room for the back end has made it notably slower."""


class _NoRoomForBackendError(OverBudgetError):
    """The job would fit, but for the memory that it takes to load its back end."""


class _Fallback(NamedTuple):
    """Something that a job can give up to need less memory."""

    name: str
    steps: Callable[[_Attempt, Driver | None], list[_Attempt]]
    """The attempts that give it up, the mildest first. There may be none."""
    may_gain: Callable[[_Outcome, _Attempt, Driver | None], bool] = lambda *_: False
    """Whether to try its next step even though a plan fits without it."""
    gains: Callable[[Pipeline, Pipeline], bool] = lambda new, old: False
    """Whether the plan from that step is then the better one."""
    mends: type[OverBudgetError] = OverBudgetError
    """The failures after which it is tried."""


def _simpler_backend(attempt: _Attempt, driver: Driver | None) -> list[_Attempt]:
    machine = attempt.machine
    simpler = replace(machine, backend=machine.backend.fallback)
    offered = machine.memory - process_bytes(driver) >= machine.backend.least_memory
    return [attempt._replace(machine=simpler)] if offered and simpler != machine else []


def _fewer_threads(attempt: _Attempt, driver: Driver | None) -> list[_Attempt]:
    machine = attempt.machine
    counts = (machine.threads >> n for n in range(1, machine.threads.bit_length()))
    return [attempt._replace(machine=replace(machine, threads=n)) for n in counts]


def _through_storage(attempt: _Attempt, driver: Driver | None) -> list[_Attempt]:
    possible = attempt.machine.distributed and driver is not None
    return [attempt._replace(frugal=True)] if possible else []


def _is_starved(stage: Stage) -> bool:
    """Whether a stage spends much of its time reading chunks again, as one does whose
    threads have room only for panels that are a fraction of a chunk."""
    stage_ir, times = stage.stage_ir, stage.times
    return (
        any(
            x.layout.home == "stored" and prod(x.layout.chunks) > 1
            for x in stage_ir.inputs
        )
        and stage.bytes_read > _STARVED_PASSES * stage_ir.pass_bytes
        and times.reading > max(_STARVED_SECONDS, times.computing)
    )


def _is_cramped(outcome: _Outcome, attempt: _Attempt, driver: Driver | None) -> bool:
    """Whether blocks on the workers have cost a plan threads, or have made a stage
    many times slower than its arithmetic, by being read or by being fused away, or are
    cut into too many pieces for the scheduler."""
    machine = outcome.pipeline.machine
    if driver is None or not driver.shared:
        return False
    if outcome.pipeline.waits_for_pieces:
        return True
    for stage in outcome.pipeline.stages:
        ops, inputs = stage.stage_ir.ops, stage.stage_ir.inputs
        rate = processor.multiply_add(ops[-1].dtype)
        arithmetic = stage.stage_ir.flops / 2 * rate / machine.slots
        suspect = len(ops) > 1 or any(x.layout.home == "tasks" for x in inputs)
        if suspect and stage.seconds > 10 * (1 + arithmetic):
            return True
    return machine.threads < attempt.machine.threads


# In the order in which they are given up. Each step of one tries all those before it.
_FALLBACKS = (
    _Fallback(
        "a back end that takes no memory to load",
        _simpler_backend,
        may_gain=lambda outcome, *_: outcome.squeezed,
        gains=lambda new, old: (
            (new.scratch_bytes, new.seconds) < (old.scratch_bytes, old.seconds)
        ),
        mends=_NoRoomForBackendError,
    ),
    _Fallback(
        "fewer threads",
        _fewer_threads,
        may_gain=lambda outcome, *_: any(map(_is_starved, outcome.pipeline.stages)),
        gains=lambda new, old: new.seconds < _WORTH_THREADS * old.seconds,
    ),
    _Fallback(
        "scratch storage in place of blocks on the workers",
        _through_storage,
        may_gain=_is_cramped,
        gains=lambda new, old: 2 * new.seconds < old.seconds,
    ),
)


def plan_job(request: Request, machine: Machine, driver: Driver | None) -> Pipeline:
    """Plan a job whose operands lie where they are; see ``plan_for_budget``."""

    def job(budget: int, frugal: bool) -> tuple[Request, Driver | None]:
        return request, driver and replace(driver, frugal=frugal)

    return plan_for_budget(job, machine)


def plan_for_budget(job: Placed, machine: Machine) -> Pipeline:
    """Plan a job within the machine's budget.

    Raises ValueError if no plan fits, and names the smallest budget that would do.
    That is found by planning for ever larger ones, on one thread, which needs least.
    """
    try:
        return _Fitting(job, probing=False).plan(_Attempt(machine)).pipeline
    except OverBudgetError as error:
        over = error
    budget, growth = machine.memory, 0.01
    while True:
        budget = ceil(max(over.needed, budget * (1 + growth)) / 1e6) * 10**6
        _log.debug("nothing fits: look for the smallest budget, at %d bytes", budget)
        try:
            larger = replace(machine, memory=budget, threads=1)
            _Fitting(job, probing=True).plan(_Attempt(larger))
        except OverBudgetError as error:
            over, growth = error, 2 * growth
            continue
        raise ValueError(
            f"the memory budget of {machine.memory / 1e6:g} MB is too small for this "
            f"job ({over.stage}): the smallest that would do is "
            f"memory='{budget // 10**6}MB'"
        )


class _Fitting:
    """Plans one job for one budget. If ``probing``, it matters only whether it fits."""

    def __init__(self, job: Placed, probing: bool) -> None:
        self._job, self._probing = cache(job), probing
        self._stages: Stages = {}

    def plan(
        self, attempt: _Attempt, fallbacks: Sequence[_Fallback] = _FALLBACKS
    ) -> _Outcome:
        """Plan with as few of the fallbacks as will do, or raise OverBudgetError."""
        if not fallbacks:
            return self._with_backend(attempt)
        *earlier, fallback = fallbacks
        _, driver = self._job(attempt.machine.memory, attempt.frugal)
        steps = fallback.steps(attempt, driver)
        try:
            outcome = self.plan(attempt, earlier)
        except OverBudgetError as over:
            if not (steps and isinstance(over, fallback.mends)):
                raise
            _log.debug(
                "try %s: %s needs %d bytes", fallback.name, over.stage, over.needed
            )
            attempt, outcome = self._mildest(steps, earlier, over)
            steps = steps[steps.index(attempt) + 1 :]
        if self._probing or not (steps and fallback.may_gain(outcome, attempt, driver)):
            return outcome
        try:
            other = self.plan(steps[0], earlier)
        except OverBudgetError:
            _log.debug("refused %s: it does not fit", fallback.name)
            return outcome
        gains = fallback.gains(other.pipeline, outcome.pipeline)
        _log.debug(
            "%s %s: %.3g s, against %.3g s without",
            *("chose" if gains else "refused", fallback.name),
            *(other.pipeline.seconds, outcome.pipeline.seconds),
        )
        return other if gains else outcome

    def _mildest(
        self, steps: list[_Attempt], earlier: list[_Fallback], over: OverBudgetError
    ) -> tuple[_Attempt, _Outcome]:
        """Return the first of a fallback's steps that fits, with its plan."""
        try:
            last = self.plan(steps[-1], earlier)  # If it fails, so will the others.
        except OverBudgetError as error:
            raise min(error, over, key=lambda x: x.needed) from None
        for step in steps[:-1]:
            try:
                return step, self.plan(step, earlier)
            except OverBudgetError as error:
                _log.debug("refused a milder step: it needs %d bytes", error.needed)
        return steps[-1], last

    def _with_backend(self, attempt: _Attempt) -> _Outcome:
        """Plan once, counting the memory to load the back end if a stage uses it."""
        machine, backend = attempt.machine, attempt.machine.backend
        request, driver = self._job(machine.memory, attempt.frugal)
        reserved = process_bytes(driver)
        if backend.load_bytes and machine.memory - reserved < backend.least_memory:
            _log.debug("refused the back end %s: the budget is too small", backend.name)
            simpler = replace(machine, backend=backend.fallback)
            return self._with_backend(attempt._replace(machine=simpler))

        @cache
        def planned(load_bytes: int) -> Pipeline:
            held = reserved + load_bytes
            planner = Planner(
                request, machine, driver, held, self._probing, self._stages
            )
            return planner.plan()

        # A job that surely loads it is planned beside it first, which often suffices.
        if backend.load_bytes and repays_compiling(request.roots):
            is_trifle = backend.load_bytes < _TRIFLING_SHARE * machine.memory
            with suppress(OverBudgetError):
                if _reads_once(beside := planned(backend.load_bytes)) or is_trifle:
                    return _Outcome(beside)
        roomy = planned(0)
        if not any(stage.backend.load_bytes for stage in roomy.stages):
            return _Outcome(roomy)
        if (peak := roomy.peak_memory + backend.load_bytes) <= machine.memory:
            return _Outcome(replace(roomy, peak_memory=peak))
        try:
            beside = planned(backend.load_bytes)
        except OverBudgetError as over:
            raise _NoRoomForBackendError(over.needed, over.stage) from None
        return _Outcome(beside, squeezed=beside.seconds > 1.1 * roomy.seconds)


def _reads_once(pipeline: Pipeline) -> bool:
    """Whether a plan reads its files about once, so that more memory saves little."""
    once = sum(stage.stage_ir.pass_bytes for stage in pipeline.stages)
    return not pipeline.scratch_bytes and 0 < pipeline.bytes_read <= 1.1 * once
