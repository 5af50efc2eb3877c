"""Draw the saved results as docs/performance.svg and docs/scaling.svg."""

from __future__ import annotations

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks import report
from benchmarks.report import Row

DOCS = Path(__file__).parents[1] / "docs"
SERIES = [
    ("ratio", "contractile", "#0b62a4"),
    ("plain ratio", "contractile without compiled loops", "#8fc1e8"),
    ("dask ratio", "best-tuned Dask", "#b0b0b0"),
]
CURVES = [
    ("contractile s", "contractile", {"color": "#0b62a4", "marker": ".", "zorder": 3}),
    ("dask s", "tuned Dask", {"color": "#b0b0b0", "marker": "s", "markersize": 6}),
    ("least s", "the least traffic", {"color": "black", "linestyle": ":"}),
]


def draw(folder: Path = DOCS) -> None:
    charts = {"performance": ("workloads", _ratios), "scaling": ("network", _scaling)}
    for name, (suite, chart) in charts.items():
        if not (saved := report.load(suite)):
            sys.exit(f"no saved results: run `python -m benchmarks {suite}` first")
        path = folder / f"{name}.svg"
        chart(saved["rows"]).savefig(path, metadata={"Date": None})
        print(f"wrote {path}")


def _ratios(rows: list[Row]) -> Figure:
    figure = Figure(figsize=(7.5, 7), layout="constrained")
    axes = figure.subplots()
    places = np.arange(len(rows))
    for i, (column, label, colour) in enumerate(SERIES):
        ratios = np.array([row.get(column, np.nan) for row in rows])
        # Bars grow from 1, the peers' time, since a log axis has no zero.
        bars = axes.barh(
            places + 0.28 * (i - 1), ratios - 1, 0.27, 1, color=colour, label=label
        )
        axes.bar_label(bars, [f"{r:.2f}" for r in ratios], padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.use_sticky_edges = False
    axes.margins(x=0.08, y=0.01)
    axes.set_yticks(places, [row["name"] for row in rows])
    axes.invert_yaxis()
    axes.set_xlabel("time over the faster of NumPy and PyTorch (left of 1 is faster)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def _scaling(rows: list[Row]) -> Figure:
    """Plot each job's time against its workers, both on logarithmic axes."""
    jobs: dict[str, dict[int, Row]] = defaultdict(dict)
    for row in rows:
        name, _, workers = row["name"].rpartition(" on ")
        jobs[name][int(workers)] = row
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    panels = figure.subplots(1, len(jobs), sharey=True, squeeze=False)[0]
    for axes, (name, runs) in zip(panels, jobs.items(), strict=True):
        counts = sorted(runs)
        for column, label, style in CURVES:
            axes.plot(counts, [runs[n][column] for n in counts], label=label, **style)
        axes.loglog(base=2)
        axes.set_xticks(counts, map(str, counts))
        axes.yaxis.set_major_formatter("{x:g}")
        gain = runs[counts[0]]["contractile s"] / runs[counts[-1]]["contractile s"]
        axes.set_title(f"{name}\n{gain:.1f} times as fast on {counts[-1]}", fontsize=9)
        axes.grid(axis="y", color="#e8e8e8")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("seconds")
    figure.supxlabel("workers, each behind a slow link", fontsize=10)
    lines = panels[0].get_legend_handles_labels()
    figure.legend(*lines, loc="outside upper center", ncols=3, frameon=False)
    return figure
