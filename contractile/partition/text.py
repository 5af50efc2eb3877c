"""A plan in words, 80 columns wide."""

from __future__ import annotations

import textwrap
from math import prod
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from contractile.partition.plan import Plan, Stage

MOST_STAGES = 24
_KEPT = {
    "output": "the output",
    "memory": "kept in memory",
    "blocks": "kept as Dask blocks",
    "scratch": "kept in scratch storage",
}


def amount(value: float, unit: str) -> str:
    """Three digits and a decimal prefix.

    >>> amount(1_234_567, "B"), amount(12, "FLOP"), amount(999_999, "B")
    ('1.23 MB', '12 FLOP', '1 MB')
    """
    for prefix in ("", *"kMGTPEZ"):
        if value < 999.5:
            return f"{value:.3g} {prefix}{unit}"
        value /= 1000
    return f"{value:.3g} Y{unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def headline(plan: Plan) -> str:
    machine = plan._machine
    threads = counted(machine.threads, "thread")
    if machine.distributed:
        return f"Plan for {counted(machine.workers, 'worker')} of {threads}"
    return f"Plan for {threads}"


def totals(plan: Plan) -> dict[str, str]:
    machine = plan._machine
    each = " per worker" if machine.distributed else ""
    budget = amount(machine.memory, "B")
    return {
        "work": f"{amount(plan.flops, 'FLOP')} in {counted(plan.tasks, 'task')}",
        "moved": amount(plan.bytes_moved, "B"),
        "memory": f"at most {amount(plan.peak_memory, 'B')}{each}, of {budget}",
    }


def details(stage: Stage) -> dict[str, str]:
    work = stage.work

    def lengths(of: dict[str, int], within: dict[str, int]) -> str:
        cut = (f"{x}={of[x]:,} of {within[x]:,}" for x in of if of[x] < within[x])
        return ", ".join(cut)

    schedule = f"map, {counted(stage.tasks, 'task')}"
    if stage.schedule == "reduce":
        schedule = (
            f"reduce, {counted(stage.tasks, 'task')}; {stage.shares:,} share a sum"
        )
    slices = {cut.label: cut.length for cut in stage.recipe.cuts}
    shape = " x ".join(f"{length:,}" for length in stage.shape) or "scalar"
    fused = ""
    if between := [prod(work.size[x] for x in link.result) for link in work.links[:-1]]:
        nbytes = amount(max(between) * work.dtype.itemsize, "B")
        fused = (
            f"{len(work.links)} steps, whose largest intermediate would take {nbytes}"
        )
    rows = {
        "fused": fused,
        "schedule": schedule,
        "tile": lengths(stage.tile, work.size) or "the whole",
        "panel": lengths(stage.panel, stage.tile),
        "unroll": lengths(slices, stage.panel),
        "kernels": "; ".join(dict.fromkeys(stage.kernels)),
        "result": f"{shape} {work.result_dtype}, {amount(stage.nbytes, 'B')}, "
        + _KEPT[stage.keeping],
    }
    return {name: value for name, value in rows.items() if value}


def describe(plan: Plan) -> str:
    def wrapped(start: str, words: str) -> list[str]:
        return textwrap.wrap(
            words, 80, initial_indent=start, subsequent_indent=" " * len(start)
        )

    def table(rows: dict[str, str]) -> list[str]:
        return [x for name, row in rows.items() for x in wrapped(f"  {name:10}", row)]

    lines = [headline(plan), *table(totals(plan))]
    for number, stage in enumerate(plan._stages[:MOST_STAGES], 1):
        lines += wrapped(f"Stage {number}: ", stage.equation) + table(details(stage))
    if (rest := len(plan._stages) - MOST_STAGES) > 0:
        lines.append(f"and {counted(rest, 'more stage')}")
    for note in plan._notes:
        lines += wrapped("Note: ", note)
    return "\n".join(lines)
