"""The columns that the in-memory suites share."""

from __future__ import annotations

from statistics import geometric_mean

from benchmarks.measure import Timing, fastest_in_memory
from benchmarks.report import Row

ORDER = ("contractile", "plain", "numpy", "torch", "jax", "tblis", "dask", "xarray")


def ratios(timings: dict[str, Timing]) -> Row:
    """Times as multiples of the fastest peer that works in memory."""
    columns = {"contractile": "ratio", "plain": "plain ratio", "dask": "dask ratio"}
    return {
        column: timings[name].seconds / fastest_in_memory(timings)
        for name, column in columns.items()
        if name in timings
    }


def seconds(timings: dict[str, Timing]) -> Row:
    return {f"{name} s": timings[name].seconds for name in ORDER if name in timings}


def peaks(timings: dict[str, Timing]) -> Row:
    return {
        f"{name} MB": round(timings[name].peak_mb) for name in ORDER if name in timings
    }


def means(rows: list[Row]) -> Row:
    worst = max(rows, key=lambda row: row["ratio"])
    return {
        f"geometric mean of {column}": geometric_mean(row[column] for row in rows)
        for column in ("ratio", "plain ratio", "dask ratio")
        if all(column in row for row in rows)
    } | {"worst ratio": f"{worst['ratio']:.2f} ({worst['name']})"}
