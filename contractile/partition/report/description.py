"""A plan in words and figures, for its text and its page to lay out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import isfinite, prod
from typing import Any, NamedTuple

from contractile.escaping import printable
from contractile.partition.request import Machine
from contractile.partition.stage import Stage

_MOST_STAGES = 24
_MOST_FILES = 12
_TIME_UNITS = ("ms", 1e-3, 0.995), ("s", 1, 99.5), ("min", 60, 5970), ("h", 3600, 3.5e5)
# A stage's time is told in parts, but for those under this share of it.
_LEAST_PART = 0.05
_KEPT = {
    "output": "the output",
    "memory": "kept in memory",
    "blocks": "kept as Dask blocks",
    "scratch": "kept in scratch storage",
}


class Division(NamedTuple):
    """How tiles divide one label."""

    label: str
    parts: int
    share: float
    """Of the label's length, that of one tile."""
    summed: bool


class Section(NamedTuple):
    """One stage in words."""

    equation: str
    rows: dict[str, str]
    divisions: list[Division]
    """Along the two labels that are cut most."""


class Details(NamedTuple):
    """What a plan says beside its figures."""

    workers: int
    threads: int
    memory: int
    distributed: bool
    link_rate: float
    """It is infinite if the plan takes no link into account."""
    sections: list[Section]
    rest: str
    stages: list[dict[str, Any]]
    """Every stage, as the command's JSON has it."""
    files: tuple[str, ...]
    notes: tuple[str, ...]


class Description(NamedTuple):
    """A plan in the words that its text and its page lay out."""

    headline: str
    totals: dict[str, str]
    budget_share: float
    sections: list[Section]
    rest: str
    """About the stages that have no section. The totals include them."""
    notes: Sequence[str]


def amount(value: float, unit: str) -> str:
    """Write a value with three digits and a decimal prefix.

    >>> amount(1_234_567, "B"), amount(12, "FLOP"), amount(999_999, "B")
    ('1.23 MB', '12 FLOP', '1 MB')
    """
    for prefix in ("", *"kMGTPEZ"):
        if value < 999.5:
            return f"{value:.3g} {prefix}{unit}"
        value /= 1000
    return f"{value:.3g} Y{unit}"


def duration(seconds: float) -> str:
    """Write a time with about two digits, which is all that a plan can know.

    >>> duration(0.00123), duration(45.6), duration(754), duration(20_000)
    ('1.2 ms', '46 s', '13 min', '5.6 h')
    """
    for unit, length, limit in _TIME_UNITS:
        if seconds < limit:
            return f"{float(f'{seconds / length:.2g}'):g} {unit}"
    return f"{seconds / 86_400:,.0f} days"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def details_of(
    stages: Sequence[Stage],
    machine: Machine,
    files: Sequence[str],
    notes: Sequence[str],
) -> Details:
    """Put a job's stages into words. Labels, which users chose, are made printable."""
    sections = [
        Section(printable(stage.equation), _rows(stage), _divisions(stage))
        for stage in stages[:_MOST_STAGES]
    ]
    rest, hidden = "", stages[_MOST_STAGES:]
    if hidden:
        flops = amount(sum(stage.stage_ir.flops for stage in hidden), "FLOP")
        rest = f"and {counted(len(hidden), 'more stage')}, with {flops} of the work"
    as_data = [
        {
            "equation": stage.equation,
            "schedule": stage.schedule,
            "kernels": kernels(stage),
            "tile": dict(stage.tile),
            "tasks": stage.tasks,
            "result": stage.keepings[0],
            "seconds": stage.seconds,
            "times": stage.times._asdict(),
            "bytes_read": stage.bytes_read,
            "bytes_sent": stage.bytes_sent,
        }
        for stage in stages
    ]
    return Details(
        machine.workers,
        machine.threads,
        machine.memory,
        machine.distributed,
        machine.link_rate,
        sections,
        rest,
        as_data,
        tuple(files),
        tuple(notes),
    )


def describe(figures: Mapping[str, Any], details: Details) -> Description:
    """Put a plan's figures into words. Files and notes are made printable."""
    headline, each, files = counted(details.threads, "thread"), "", details.files
    if details.distributed:
        headline = f"{counted(details.workers, 'worker')} of {headline}"
        each = " per worker"
    named = printable(", ".join(files[:_MOST_FILES]))
    if len(files) > _MOST_FILES:
        named += f" and {len(files) - _MOST_FILES:,} more"
    peak, scratch = figures["peak_memory"], figures["scratch_bytes"]
    tasks, budget = counted(figures["tasks"], "task"), amount(details.memory, "B")
    totals = {
        "work": f"{amount(figures['flops'], 'FLOP')} in {tasks}",
        "read": amount(figures["bytes_read"], "B") + f", from {named}" * bool(files),
        "scratch": amount(scratch, "B") if scratch else "none",
        "moved": amount(figures["bytes_moved"], "B"),
        "sent": f"{amount(figures['bytes_sent'], 'B')} between workers",
        "memory": f"at most {amount(peak, 'B')}{each}, of {budget}",
        "time": f"about {duration(figures['seconds'])}",
    }
    if not details.distributed:
        del totals["sent"]
    if isfinite(details.link_rate):
        totals["time"] += f", with a link of {amount(details.link_rate, 'B/s')}{each}"
    return Description(
        f"Plan for {headline}",
        totals,
        peak / details.memory,
        details.sections,
        details.rest,
        list(map(printable, details.notes)),
    )


def kernels(stage: Stage) -> list[str]:
    """Name the kernel of each instruction."""
    half = ", symmetric" if stage.stage_ir.mirror else ""
    return [x.kernel.describe(x) + half * (x.formula is None) for x in stage.steps]


def _rows(stage: Stage) -> dict[str, str]:
    stage_ir, recipe = stage.stage_ir, stage.recipe

    def lengths(of: Mapping[str, int], within: Mapping[str, int]) -> str:
        cut = (f"{x}={of[x]:,} of {within[x]:,}" for x in of if of[x] < within[x])
        return ", ".join(cut)

    schedule = f"{stage.schedule}, {counted(stage.tasks, 'task')}"
    schedule += f" of {stage.threads} threads" * (stage.threads > 1)
    if stage.schedule == "reduce":
        schedule += f"; {stage.shares:,} share a total"
    schedule += ", added on each worker first" * stage.grouped
    for label, length in stage.band.items():
        schedule += f", added in bands of {label}={length:,}"
    schedule += ", one on each worker" * (stage.adding == "scatter")
    inner = [x for step in stage.steps for x in step.loops][:4]
    slices = {cut.label: cut.length for cut in (*recipe.cuts, *inner)}
    rows = {
        "fused": _fused(stage),
        "schedule": schedule,
        "tile": lengths(stage.tile, stage_ir.size) or "the whole",
        "panel": lengths(stage.panel, stage.tile),
        "reading": _reading(stage),
        "blocks": f"cut into {stage.pieces:,} pieces that move" * bool(stage.pieces),
        "unroll": lengths(slices, recipe.size | stage.panel),
        "kernels": "; ".join(dict.fromkeys(kernels(stage))),
        "result": "; ".join(_result(stage, n) for n in range(len(stage_ir.results))),
        "time": _time(stage),
    }
    return {name: printable(value) for name, value in rows.items() if value}


def _reading(stage: Stage) -> str:
    many = any(x.layout.concurrent for x in stage.stage_ir.inputs)
    return ("ahead" + ", with many requests at once" * many) * stage.reads_ahead


def _time(stage: Stage) -> str:
    shares = {x: n / stage.seconds for x, n in stage.times._asdict().items()}
    parts = (f"{n:.0%} {x}" for x, n in shares.items() if n >= _LEAST_PART)
    sent = f"; it sends {amount(stage.bytes_sent, 'B')}" * bool(stage.bytes_sent)
    return f"{duration(stage.seconds)}: {', '.join(parts)}{sent}"


def _fused(stage: Stage) -> str:
    stage_ir = stage.stage_ir
    accumulators = {accumulator.slot for accumulator in stage_ir.accumulators}
    between = [
        prod(op.sizes[: op.rank]) * op.dtype.itemsize
        for slot, op in enumerate(stage_ir.ops, len(stage_ir.inputs))
        if slot not in accumulators
    ]
    if not between:
        return ""
    words = f"{len(stage_ir.ops)} steps, whose largest intermediate would take "
    words += amount(max(between), "B")
    if stage.repetition > 1.15:
        words += f"; {stage.repetition:.2g} times the work, as some is repeated"
    return words


def _result(stage: Stage, number: int) -> str:
    stage_ir, result = stage.stage_ir, stage.stage_ir.results[number]
    if stage_ir.selects:
        return "as many as the mask picks"
    shape = " x ".join(f"{length:,}" for length in stage_ir.shape(result)) or "scalar"
    nbytes = amount(stage.nbytes(number), "B")
    return f"{shape} {result.dtype}, {nbytes}, {_KEPT[stage.keepings[number]]}"


def _divisions(stage: Stage) -> list[Division]:
    stage_ir, kept = stage.stage_ir, stage.stage_ir.parallel
    shown = sorted(stage.tile, key=lambda x: (-stage.parts(x), x not in kept))[:2]
    shown.sort(key=lambda x: kept.index(x) if x in kept else len(kept))
    return [
        Division(
            printable(x),
            stage.parts(x),
            stage.tile[x] / stage_ir.size[x],
            x not in kept,
        )
        for x in shown
    ]
