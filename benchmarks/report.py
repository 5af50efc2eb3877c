"""Print rows as Markdown, and keep the current ones in results/."""

from __future__ import annotations

import json
import platform
from collections.abc import Iterable
from datetime import date
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import psutil
from dask.system import CPU_COUNT
from threadpoolctl import threadpool_info

RESULTS = Path(__file__).parent / "results"
PACKAGES = {"contractile", "dask", "llvmlite", "numpy", "opt_einsum", "zarr"}
PACKAGES |= {"cubed", "jax", "pytblis", "torch", "xarray"}
PACKAGES |= {"flox", "scanpy", "scikit-learn", "scipy"}

Row = dict[str, Any]


def print_table(title: str, rows: Iterable[Row]) -> list[Row]:
    """Print each row as soon as it is measured."""
    print(f"\n## {title}\n", flush=True)
    done: list[Row] = []
    for row in rows:
        if not done or list(row) != list(done[-1]):
            print("\n" * bool(done) + _line(row))
            print(_line("---" for _ in row))
        print(_line(row.values()), flush=True)
        done.append(row)
    return done


def print_summary(summary: Row) -> None:
    print()
    for name, value in summary.items():
        print(f"- {name}: {_cell(value)}")


def print_saved(suites: list[str]) -> None:
    for suite in suites:
        if saved := load(suite):
            print_table(suite, saved["rows"])
            print_summary(saved["summary"])


def _line(values: Iterable[object]) -> str:
    return f"| {' | '.join(map(_cell, values))} |"


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)


def load(suite: str) -> Row:
    path = RESULTS / f"{suite}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def merged(suite: str, rows: list[Row]) -> list[Row]:
    """The saved rows, with those just measured in their places."""
    every = [*load(suite).get("rows", []), *rows]
    return list({row["name"]: row for row in every}.values())


def save(suite: str, rows: list[Row], summary: Row) -> None:
    RESULTS.mkdir(exist_ok=True)
    record = {"machine": _machine(), "summary": summary, "rows": rows}
    (RESULTS / f"{suite}.json").write_text(json.dumps(record, indent=1) + "\n")


def _machine() -> Row:
    pools = threadpool_info()
    return {
        "date": date.today().isoformat(),
        "processor": platform.machine(),
        "BLAS kernels": sorted({p.get("architecture") or "" for p in pools} - {""}),
        "cores": CPU_COUNT,
        "memory GB": round(psutil.virtual_memory().total / 1e9),
        "python": platform.python_version(),
        **{d.name: d.version for d in distributions() if d.name in PACKAGES},
    }
