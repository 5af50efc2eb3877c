"""Draw the saved workload results as docs/performance.svg."""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks import report

CHART = Path(__file__).parents[1] / "docs" / "performance.svg"
SERIES = [
    ("ratio", "contractile", "#0b62a4"),
    ("plain ratio", "contractile without compiled loops", "#8fc1e8"),
    ("dask ratio", "best-tuned Dask", "#b0b0b0"),
]


def draw(path: Path = CHART) -> None:
    saved = report.load("workloads")
    if not saved:
        sys.exit("no saved results: run `python -m benchmarks workloads` first")
    rows = saved["rows"]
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
    figure.savefig(path, metadata={"Date": None})
    print(f"wrote {path}")
