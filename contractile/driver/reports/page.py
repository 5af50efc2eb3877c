"""A report as one HTML page of bounded size, with no scripts and nothing to fetch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from itertools import groupby
from math import floor, log10
from typing import Any

import numpy as np

from contractile.partition.report.description import amount, counted, duration

Entry = Mapping[str, Any]

_PARTS = "reading", "waiting", "computing", "writing"
_MOST_STAGES, _MOST_FILES, _MOST_LETTERS = 100, 12, 2000
_UNITS = ("h", 3600), ("min", 60), ("s", 1), ("ms", 1e-3)
_LEVELS = 50
"""A row of the timeline shows so many different shares."""
_STYLE = """
body { font: 14px/1.5 system-ui, sans-serif; margin: 1.5em auto; max-width: 70em;
  padding: 0 1em; }
h1 { font-size: 1.4em; } h2 { font-size: 1.1em; margin: 1.6em 0 .4em; }
p, code { overflow-wrap: anywhere; }
.note, .planned, .axis { opacity: .75; }
.error { border-left: 4px solid #d64545; padding-left: .8em; }
.reading { background: #e69f00; fill: #e69f00; }
.waiting, .lane svg { background: #8884; }
.computing { background: #3b82d6; fill: #3b82d6; }
.writing { background: #009e73; fill: #009e73; }
.key { display: inline-block; width: .8em; height: .8em; margin-right: .35em; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
td, th { padding: .1em .6em; text-align: right; white-space: nowrap; }
tbody { border-top: 1px solid #8886; }
tbody th { text-align: left; font-weight: normal; white-space: normal; min-width: 9em;
  max-width: 18em; padding-left: 0; }
td.parts { width: 28%; min-width: 6em; }
.parts div { display: flex; height: .9em; }
.timeline { display: grid; grid-template-columns: minmax(4em, max-content) 1fr;
  gap: 2px .8em; font-size: 12px; line-height: 1.2; align-items: center; }
.lane { display: contents; }
.lane svg { width: 100%; display: block; }
.axis, .spans { position: relative; height: 1.5em; }
.spans { overflow: hidden; }
.axis span, .spans span { position: absolute; white-space: nowrap; height: 100%; }
.axis span { border-left: 1px solid; padding-left: 3px; }
.spans span { background: #8883; box-shadow: inset 1px 0 #888; overflow: hidden;
  text-align: center; line-height: 1.5em; }
"""


def document(report: Entry) -> str:
    """Lay out the dictionary that a report in JSON holds."""
    title = f"The job {report['outcome']} after {duration(report['seconds'])}"
    stages = _longest(report["stages"])
    several = len(report["jobs"]) > 1
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta name="color-scheme" content="light dark">'
        f"<title>{title}</title><style>{_STYLE}</style></head><body><h1>{title}</h1>"
        + "".join(_summary(report))
        + "".join(_table(stages, len(report["stages"]), several))
        + "".join(_timeline(report, stages, several))
        + "</body></html>\n"
    )


def _summary(report: Entry) -> Iterator[str]:
    if report["error"]:
        yield f'<p class="error">{_text(report["error"])}</p>'
    jobs, files, workers = report["jobs"], report["files"], report["workers"]
    planned = sum(x["planned_seconds"] for x in jobs)
    running = sum(x["seconds"] for x in jobs)
    threads = counted(sum(x["threads"] for x in workers), "thread")
    yield (
        f"<p>It began at {report['began'].replace('T', ' ')}, on "
        f"{counted(len(workers), 'worker')} with {threads} in all. "
        f"Its stages took {duration(running)}, and were planned to take "
        f"{duration(planned)}. The rest went into planning, checks and publishing.</p>"
    )
    if files:
        named = ", ".join(f"<code>{_text(x)}</code>" for x in files[:_MOST_FILES])
        more = len(files) - _MOST_FILES
        yield f"<p>It read {named}{f' and {more:,} more' * (more > 0)}.</p>"


def _longest(stages: Sequence[Entry]) -> list[Entry]:
    """Return the stages that the page shows, in their order."""
    numbers = sorted(range(len(stages)), key=lambda n: -_seconds(stages[n]))
    return [stages[n] for n in sorted(numbers[:_MOST_STAGES])]


def _seconds(stage: Entry) -> float:
    return float((stage["measured"] or stage["planned"])["seconds"])


def _table(stages: Sequence[Entry], count: int, several: bool) -> Iterator[str]:
    heads = "".join(f'<th><span class="key {x}"></span>{x}</th>' for x in _PARTS)
    yield (
        '<h2>Stages</h2><div class="scroll"><table><thead><tr><td></td><td></td>'
        f"<td></td><th>time</th>{heads}<th>memory</th><th>tasks</th></tr></thead>"
    )
    sides = [x[y] for x in stages for y in ("planned", "measured") if x[y]]
    longest = max((x["seconds"] for x in sides), default=0) or 1
    for stage in stages:
        yield (
            '<tbody><tr class="planned"><th rowspan="2">'
            f"<b>{_name(stage, several)}</b> <code>{_text(stage['equation'])}</code>"
            f"<br>{', '.join(_remarks(stage))}</th>"
            f"<td>planned</td>{_cells(stage['planned'], longest)}</tr>"
            f"<tr><td>measured</td>{_cells(stage['measured'], longest)}</tr></tbody>"
        )
    yield '</table></div><p class="note">'
    if count > len(stages):
        yield f"These are the {len(stages)} longest of {count:,} stages. "
    yield (
        "Times are means over a stage's threads. Reading that ran ahead, beside the "
        "kernels, does not count. A thread waits while it has no task: for data from "
        "other workers, for the scheduler, or for the last tasks to end.</p>"
    )


def _remarks(stage: Entry) -> Iterator[str]:
    if stage["bytes_read"]:
        how = " while computing" * stage["reads_in_kernels"]
        yield f"reads {amount(stage['bytes_read'], 'B')}{how}"
    if stage["bytes_sent"]:
        yield f"sends {amount(stage['bytes_sent'], 'B')}"
    if before := stage["done_before"]:
        yield f"{before:.0%} done earlier"
    if stage["measured"] and (done := before + stage["measured"]["done"]) < 0.995:
        yield f"<b>ended at {done:.0%}</b>"


def _cells(side: Entry | None, longest: float) -> str:
    if side is None:
        return '<td class="parts" style="text-align: left">did not run</td>'
    bar = "".join(
        f'<span class="{x}" style="width: {side[x] / longest:.2%}"></span>'
        for x in _PARTS
    )
    figures = [duration(round(side[x], 4)) for x in ("seconds", *_PARTS)]
    figures += [amount(side["memory"], "B"), f"{side['tasks']:,}"]
    cells = "".join(f"<td>{x}</td>" for x in figures)
    return f'<td class="parts"><div>{bar}</div></td>{cells}'


def _timeline(report: Entry, stages: Sequence[Entry], several: bool) -> Iterator[str]:
    seconds, rows = report["seconds"], report["timeline"]["rows"]
    yield '<h2>Workers</h2><div class="timeline"><div>stage</div><div class="spans">'
    for stage in stages:
        if side := stage["measured"]:
            place = f"left: {side['start'] / seconds:.2%}; "
            place += f"width: {side['seconds'] / seconds:.2%}"
            name = _name(stage, several)
            yield f'<span style="{place}" title="Stage {name}">{name}</span>'
    yield "</div>"
    width = seconds / report["timeline"]["step"]
    height = min(90, max(14, 360 // max(1, len(rows))))
    for row in rows:
        name = _text(row["first_worker"])
        name += f" +{row['workers'] - 1:,}" * (row["workers"] > 1)
        yield (
            f'<div class="lane"><div>{name}</div><svg viewBox="0 0 {width:.2f} '
            f'{_LEVELS}" height="{height}" preserveAspectRatio="none" role="img" '
            f'aria-label="What {name} did over time">{_areas(row)}</svg></div>'
        )
    yield f'<div></div><div class="axis">{"".join(_ticks(seconds))}</div></div>'
    yield '<p class="note">Height is the share of a row\'s threads that were '
    yield ", ".join(f'<span class="key {x}"></span>{x}' for x in _PARTS) + "."
    if len(report["workers"]) > len(rows):
        yield " Workers share rows, with those that were longest in tasks at the top."
    yield "</p>"


def _areas(row: Entry) -> str:
    """Draw a row's phases on top of each other, as steps."""
    phases = "computing", "reading", "writing"
    levels = (np.cumsum([row[x] for x in phases], 0).clip(0, 1) * _LEVELS).round()
    paths = []
    for phase, heights in zip(phases, levels.astype(int).tolist(), strict=True):
        steps = "".join(f"V{_LEVELS - y}h{len(list(x))}" for y, x in groupby(heights))
        paths.append(f'<path class="{phase}" d="M0 {_LEVELS}{steps}V{_LEVELS}z"/>')
    return "".join(reversed(paths))


def _ticks(seconds: float) -> Iterator[str]:
    name, unit = next((x, n) for x, n in _UNITS if seconds > 3 * n or n < 1)
    power = unit * 10.0 ** floor(log10(seconds / unit / 6))
    step = next(power * n for n in (1, 2, 5, 10) if seconds / (power * n) <= 7)
    for at in np.arange(0, 0.88 * seconds, step):
        yield f'<span style="left: {at / seconds:.2%}">{at / unit:g} {name}</span>'


def _name(stage: Entry, several: bool) -> str:
    return f"{stage['job']}." * several + str(stage["stage"])


def _text(words: str) -> str:
    return escape(words[:_MOST_LETTERS] + "…" * (len(words) > _MOST_LETTERS))
