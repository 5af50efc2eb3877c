"""What a job gives up to fit its budget: the compiler, threads, or kept blocks."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import ceil

from contractile.partition import rates
from contractile.partition.facts import Driver, Machine, Request
from contractile.partition.plan import Plan
from contractile.partition.planner import OverBudgetError, Planner, Stages

# Python objects, library pages touched for the first time, and the driver's threads.
_FIXED_BYTES = 4 * 10**6
# Loading the compiler, and compiling a formula's loops for a few layouts. Large
# programs have formulas that differ only in constants, and share their loops.
_COMPILER_BYTES = 80 * 10**6
_FORMULA_BYTES = 3 * 10**6
_MOST_COMPILER_BYTES = 110 * 10**6
_LEAST_FOR_COMPILER = 150 * 10**6

Placed = Callable[[int, bool], tuple[Request, Driver | None]]
"""A job with its operands placed to suit a budget, frugally or not."""
_Planning = Callable[[Machine, int], Plan]
"""Plans a job on a machine, of whose budget so many bytes are set aside."""


def plan_job(request: Request, machine: Machine, driver: Driver | None) -> Plan:
    """Raises ValueError, with the smallest budget that would do, if none fits."""

    def job(budget: int, frugal: bool) -> tuple[Request, Driver | None]:
        return request, driver and replace(driver, frugal=frugal)

    return plan_for_budget(job, machine)


def plan_for_budget(job: Placed, machine: Machine) -> Plan:
    """As ``plan_job``, for a job whose operands are placed to suit the budget."""
    budget, growth, stage = machine.memory, 0.01, ""
    while True:
        probing = budget != machine.memory
        if probing:
            machine = replace(machine, threads=1)  # which needs the least
        try:
            plan = _frugal_if_need_be(job, replace(machine, memory=budget), probing)
        except OverBudgetError as over:
            budget = ceil(max(over.needed, budget * (1 + growth)) / 1e6) * 10**6
            growth, stage = 2 * growth, over.stage
            continue
        if not probing:
            return plan
        raise ValueError(
            f"the memory budget of {machine.memory / 1e6:g} MB is too small for this "
            f"job ({stage}): the smallest that would do is "
            f"memory='{budget // 10**6}MB'"
        )


def _frugal_if_need_be(job: Placed, machine: Machine, probing: bool) -> Plan:
    """On a cluster, blocks go through storage if they and their copies do not fit,
    or fit only with tiles that make the job far slower."""

    def planned(request: Request, driver: Driver | None) -> Plan:
        planning = partial(_plan_stages, request, driver, probing, {})
        reserved = _FIXED_BYTES + (driver.resident if driver else 0)
        return _on_any_threads(planning, machine, reserved)

    request, driver = job(machine.memory, False)
    if not machine.distributed or driver is None:
        return planned(request, driver)
    try:
        plan = planned(request, driver)
    except OverBudgetError as first:
        try:
            return planned(*job(machine.memory, True))
        except OverBudgetError as second:
            raise min(first, second, key=lambda x: x.needed) from None
    if driver.shared and not probing and _is_cramped(plan):
        with suppress(OverBudgetError):
            other = planned(*job(machine.memory, True))
            if 2 * other._seconds < plan._seconds:
                return other
    return plan


def _is_cramped(plan: Plan) -> bool:
    """Whether a stage takes many times as long as its arithmetic, because it reads
    blocks or is fused to do without them."""
    slots = plan._machine.workers * plan._machine.threads
    for stage in plan._stages:
        rate = rates.multiply_add(stage.work.links[-1].dtype)
        arithmetic = stage.work.flops / 2 * rate / slots
        in_blocks = any(each.layout.home == "tasks" for each in stage.work.inputs)
        if (in_blocks or len(stage.work.links) > 1) and stage.seconds > 10 * (
            1 + arithmetic
        ):
            return True
    return False


def _on_any_threads(planning: _Planning, machine: Machine, reserved: int) -> Plan:
    """A job that does not fit on all of a worker's threads runs on fewer."""
    while True:
        try:
            return _with_compiler(planning, machine, reserved)
        except OverBudgetError:
            if machine.threads == 1:
                raise
            machine = replace(machine, threads=machine.threads // 2)


def _with_compiler(planning: _Planning, machine: Machine, reserved: int) -> Plan:
    if machine.memory - reserved < _LEAST_FOR_COMPILER:
        machine = replace(machine, compiled=False)
    plan = planning(machine, reserved)
    if not any(stage.compiles for stage in plan._stages):
        return plan
    compiler = _compiler_bytes(plan)
    if plan.peak_memory + compiler <= machine.memory:
        return replace(plan, peak_memory=plan.peak_memory + compiler)
    plans = []
    with suppress(OverBudgetError):
        plans.append(planning(machine, reserved + compiler))
    # The memory that it takes may cost more than its loops save.
    if not plans or plans[0]._seconds > 1.1 * plan._seconds:
        plans.append(planning(replace(machine, compiled=False), reserved))
    return min(plans, key=lambda x: (x.scratch_bytes, x._seconds))


def _compiler_bytes(plan: Plan) -> int:
    steps = (x for stage in plan._stages for x in stage.steps if x.compiled)
    formulas = len({(x.formula, x.combiner) for x in steps})
    formulas += 2 * any(stage.work.compiles_inputs for stage in plan._stages)
    return min(_COMPILER_BYTES + formulas * _FORMULA_BYTES, _MOST_COMPILER_BYTES)


def _plan_stages(
    request: Request,
    driver: Driver | None,
    probing: bool,
    stages: Stages,
    machine: Machine,
    reserved: int,
) -> Plan:
    return Planner(request, machine, driver, reserved, probing, stages).plan()
