"""What a job gives up to fit its budget: Numba, threads, or blocks kept on workers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import ceil

from contractile.partition import rates
from contractile.partition.facts import Machine, Request
from contractile.partition.plan import Plan, Stage
from contractile.partition.planner import Driver, OverBudgetError, Planner

# Python objects, library pages touched for the first time, and the driver's threads.
_FIXED_BYTES = 4 * 10**6
# Importing Numba and compiling one loop.
_NUMBA_BYTES = 240 * 10**6

Placed = Callable[[int, bool], tuple[Sequence[Request], Driver | None]]
"""A job with its operands placed to suit a budget, frugally or not."""
_Planning = Callable[[Machine, int], Plan]
"""Plans a job on a machine, of whose budget so many bytes are set aside."""


def plan_job(
    requests: Sequence[Request], machine: Machine, driver: Driver | None
) -> Plan:
    """Raises ValueError, with the smallest budget that would do, if none fits."""

    def job(budget: int, frugal: bool) -> tuple[Sequence[Request], Driver | None]:
        return requests, driver and replace(driver, frugal=frugal)

    return plan_for_budget(job, machine)


def plan_for_budget(job: Placed, machine: Machine) -> Plan:
    """As ``plan_job``, for a job whose operands are placed to suit the budget."""
    budget, growth = machine.memory, 0.01
    while True:
        probing = budget != machine.memory
        if probing and not machine.distributed:
            machine = replace(machine, threads=1)  # which needs the least
        try:
            plan = _frugal_if_need_be(job, replace(machine, memory=budget), probing)
        except OverBudgetError as over:
            budget = ceil(max(over.needed, budget * (1 + growth)) / 1e6) * 10**6
            growth *= 2
            continue
        if not probing:
            return plan
        raise ValueError(
            f"the memory budget of {machine.memory / 1e6:g} MB is too small for this "
            f"job: the smallest that would do is memory='{budget // 10**6}MB'"
        )


def _frugal_if_need_be(job: Placed, machine: Machine, probing: bool) -> Plan:
    """On a cluster, blocks go through storage if they and their copies do not fit,
    or fit only with tiles that make the job far slower."""

    def planned(requests: Sequence[Request], driver: Driver | None) -> Plan:
        planning = partial(_plan_stages, requests, driver, probing)
        reserved = _FIXED_BYTES + (driver.resident if driver else 0)
        return _on_any_threads(planning, machine, reserved)

    requests, driver = job(machine.memory, False)
    if not machine.distributed or driver is None:
        return planned(requests, driver)
    try:
        plan = planned(requests, driver)
    except OverBudgetError as first:
        try:
            return planned(*job(machine.memory, True))
        except OverBudgetError as second:
            raise OverBudgetError(min(first.needed, second.needed)) from None
    if driver.shared and not probing and _is_cramped(plan):
        with suppress(OverBudgetError):
            other = planned(*job(machine.memory, True))
            if 2 * _seconds(other) < _seconds(plan):
                return other
    return plan


def _is_cramped(plan: Plan) -> bool:
    """Whether a stage that reads blocks takes many times as long as its arithmetic."""
    slots = plan._machine.workers * plan._machine.threads
    for stage in plan._stages:
        arithmetic = stage.work.flops / 2 * rates.multiply_add(stage.work.dtype) / slots
        in_blocks = any(each.layout.home == "tasks" for each in stage.work.inputs)
        if in_blocks and stage.seconds > 10 * (1 + arithmetic):
            return True
    return False


def _seconds(plan: Plan) -> float:
    return sum(stage.seconds for stage in plan._stages)


def _on_any_threads(planning: _Planning, machine: Machine, reserved: int) -> Plan:
    """A local job that does not fit on all threads runs on fewer."""
    while True:
        try:
            return _with_numba(planning, machine, reserved)
        except OverBudgetError:
            if machine.distributed or machine.threads == 1:
                raise
            machine = replace(machine, threads=machine.threads // 2)


def _with_numba(planning: _Planning, machine: Machine, reserved: int) -> Plan:
    if machine.memory - reserved < 2 * _NUMBA_BYTES:
        machine = replace(machine, compiled=False)
    plan = planning(machine, reserved)
    if not any(map(_loads_numba, plan._stages)):
        return plan
    if plan.peak_memory + _NUMBA_BYTES <= machine.memory:
        return replace(plan, peak_memory=plan.peak_memory + _NUMBA_BYTES)
    try:
        return planning(machine, reserved + _NUMBA_BYTES)
    except OverBudgetError:
        return planning(replace(machine, compiled=False), reserved)


def _plan_stages(
    requests: Sequence[Request],
    driver: Driver | None,
    probing: bool,
    machine: Machine,
    reserved: int,
) -> Plan:
    return Planner(machine, driver, reserved, probing).plan(requests)


def _loads_numba(stage: Stage) -> bool:
    kernels = {step.kernel for step in stage.recipe.steps}
    return stage.recipe.compiled and bool(kernels & {"tiny", "cross", "skipna"})
