"""The thirteen workloads, beside NumPy, PyTorch and best-tuned Dask.

contractile and Dask get persisted Dask arrays, the others whole arrays. The peers
may return any memory order.
"""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks import cases, comparison, limits, peers
from benchmarks.measure import Agreement, chosen, ours, race
from benchmarks.options import Options
from benchmarks.report import Row


def rows(options: Options) -> Iterator[Row]:
    for case in cases.select(cases.workloads(), options):
        yield _measure(case, options)


def _measure(case: cases.Case, options: Options) -> Row:
    arrays = case.arrays()
    operands = case.persisted(arrays)
    others = [
        *peers.in_memory(case, arrays, options),
        *peers.tuned_dask(case, operands),
        ours(lambda: case.contractile(operands), options, "plain"),
    ]
    sides = [
        *chosen(others, options),
        ours(lambda: case.contractile(operands), options),
    ]
    timings = race(sides, Agreement(), options.rounds)
    seconds = timings["contractile"].seconds
    return {
        "name": case.name,
        **comparison.ratios(timings),
        **comparison.seconds(timings),
        **limits.share(case.flops, case.nbytes, case.dtype, seconds),
        **comparison.peaks(timings),
    }


def summary(rows: list[Row]) -> Row:
    found = comparison.means(rows)
    if all("dask ratio" in row for row in rows):
        behind = [r["name"] for r in rows if r["ratio"] > 1.1 * r["dask ratio"]]
        found["more than 10% behind Dask"] = ", ".join(behind) or "none"
    return found | limits.summary()
