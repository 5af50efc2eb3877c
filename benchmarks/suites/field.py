"""Contractions from users' fields, on NumPy operands, with C order demanded of all."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks import cases, comparison, peers
from benchmarks.measure import IN_MEMORY, Agreement, chosen, ours, race
from benchmarks.options import Options
from benchmarks.report import Row


def rows(options: Options) -> Iterator[Row]:
    for case in cases.select(cases.field(), options):
        yield _measure(case, options)


def _measure(case: cases.Case, options: Options) -> Row:
    arrays = case.arrays()
    others = [
        *peers.in_memory(case, arrays, options, c_order=True),
        *peers.compiled(case, arrays, options),
    ]
    sides = [*chosen(others, options), ours(lambda: case.contractile(arrays), options)]
    timings = race(sides, Agreement(c_order=True), options.rounds)
    rivals = [name for name in IN_MEMORY if name in timings]
    return {
        "name": case.name,
        "equation": case.equation,
        **comparison.ratios(timings),
        "fastest peer": min(rivals, key=lambda name: timings[name].seconds),
        **comparison.seconds(timings),
    }


def summary(rows: list[Row]) -> Row:
    return comparison.means(rows)
