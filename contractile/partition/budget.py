"""What a job gives up to fit its budget: the compiler, threads, or kept blocks."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from math import ceil
from typing import Any

from contractile.kernels import processor
from contractile.partition.lowering.virtual_inputs import repays_compiling
from contractile.partition.pipeline import Pipeline
from contractile.partition.planner import OverBudgetError, Planner, Stages
from contractile.partition.request import Driver, Machine, Request

# Python objects, library pages touched for the first time, and the driver's threads.
_FIXED_BYTES = 4 * 10**6

Placed = Callable[[int, bool], tuple[Request, Driver | None]]
"""A job with its operands placed to suit a budget, frugally or not."""
_Planning = Callable[[Machine, int], Pipeline]
"""Plans a job on a machine, of whose budget so many bytes are set aside."""


def plan_job(request: Request, machine: Machine, driver: Driver | None) -> Pipeline:
    """Raises ValueError, with the smallest budget that would do, if none fits."""

    def job(budget: int, frugal: bool) -> tuple[Request, Driver | None]:
        return request, driver and replace(driver, frugal=frugal)

    return plan_for_budget(job, machine)


def plan_for_budget(job: Placed, machine: Machine) -> Pipeline:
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


def _frugal_if_need_be(job: Placed, machine: Machine, probing: bool) -> Pipeline:
    """On a cluster, blocks go through storage if they and their copies do not fit,
    or fit only with tiles that make the job far slower."""

    def planned(request: Request, driver: Driver | None) -> Pipeline:
        planning = partial(_plan_stages, request, driver, probing, {})
        reserved = _FIXED_BYTES + (driver.resident if driver else 0)
        surely = repays_compiling(request.roots)
        return _on_any_threads(planning, machine, reserved, surely)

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
    fewer = plan.machine.threads < machine.threads
    if driver.shared and not probing and (fewer or _is_cramped(plan)):
        with suppress(OverBudgetError):
            other = planned(*job(machine.memory, True))
            if 2 * other.seconds < plan.seconds:
                return other
    return plan


def _is_cramped(plan: Pipeline) -> bool:
    """Whether a stage takes many times as long as its arithmetic, because it reads
    blocks or is fused to do without them."""
    slots = plan.machine.workers * plan.machine.threads
    for stage in plan.stages:
        rate = processor.multiply_add(stage.stage_ir.ops[-1].dtype)
        arithmetic = stage.stage_ir.flops / 2 * rate / slots
        in_blocks = any(each.layout.home == "tasks" for each in stage.stage_ir.inputs)
        if (in_blocks or len(stage.stage_ir.ops) > 1) and stage.seconds > 10 * (
            1 + arithmetic
        ):
            return True
    return False


def _on_any_threads(
    planning: _Planning, machine: Machine, reserved: int, surely: bool
) -> Pipeline:
    """A job that does not fit on all of a worker's threads runs on fewer."""

    def on(threads: int) -> Pipeline:
        return _with_compiler(
            planning, replace(machine, threads=threads), reserved, surely
        )

    try:
        return on(machine.threads)
    except OverBudgetError:
        if machine.threads == 1:
            raise
    alone = on(1)  # If that fails too, no number between need be tried.
    for halvings in range(1, machine.threads.bit_length() - 1):
        with suppress(OverBudgetError):
            return on(machine.threads >> halvings)
    return alone


def _with_compiler(
    planning: _Planning, machine: Machine, reserved: int, surely: bool
) -> Pipeline:
    """``surely`` says that the job would use it."""
    backend = machine.backend
    plain = replace(machine, backend=backend.fallback)
    if plain == machine or machine.memory - reserved < backend.least_memory:
        return planning(plain, reserved)

    @cache
    def beside_it() -> Pipeline | None:
        with suppress(OverBudgetError):
            return planning(machine, reserved + backend.load_bytes)
        return None

    if surely and (tight := beside_it()) is not None and _reads_once(tight):
        return tight
    plan = planning(machine, reserved)
    if not any(stage.backend.load_bytes for stage in plan.stages):
        return plan
    if plan.peak_memory + backend.load_bytes <= machine.memory:
        return replace(plan, peak_memory=plan.peak_memory + backend.load_bytes)
    if (tight := beside_it()) is None:
        return planning(plain, reserved)
    if tight.seconds <= 1.1 * plan.seconds:
        return tight
    # The memory that it takes may cost more than its loops save.
    plans = tight, planning(plain, reserved)
    return min(plans, key=lambda x: (x.scratch_bytes, x.seconds))


def _reads_once(plan: Pipeline) -> bool:
    """Whether more memory would save it little."""
    inputs = (x for stage in plan.stages for x in stage.stage_ir.inputs)
    stored = (x for x in inputs if x.layout.home == "stored")
    once = sum(x.nbytes * x.layout.spread for x in stored)
    return not plan.scratch_bytes and 0 < plan.bytes_read <= 1.1 * once


def _plan_stages(
    request: Request,
    driver: Driver | None,
    probing: bool,
    stages: Stages,
    machine: Machine,
    reserved: int,
) -> Pipeline:
    found: Any = Planner(request, machine, driver, reserved, probing, stages).plan()
    if isinstance(x := found, Pipeline):
        return x
    return Pipeline(
        x._stages, x._bindings, x._machine, x.peak_memory, x._frugal, x._marked
    )
