"""The TCCG contractions, on NumPy operands, with C order demanded of every side."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks import cases, comparison, limits, peers
from benchmarks.measure import Agreement, chosen, ours, race
from benchmarks.options import Options
from benchmarks.report import Row

WORK = 0.25
"""Of the published arithmetic; `--scale 4` gives the published sizes."""


def rows(options: Options) -> Iterator[Row]:
    for case in cases.select(cases.tccg(), options, WORK):
        yield _measure(case, options)


def _measure(case: cases.Case, options: Options) -> Row:
    arrays = case.arrays()
    sides = chosen(peers.in_memory(case, arrays, options, c_order=True), options)
    sides.append(ours(lambda: case.contractile(arrays), options))
    timings = race(sides, Agreement(c_order=True), options.rounds)
    seconds = timings["contractile"].seconds
    return {
        "name": case.name,
        "equation": case.equation,
        **comparison.ratios(timings),
        **comparison.seconds(timings),
        **limits.share(case.flops, case.nbytes, case.dtype, seconds),
        **comparison.peaks(timings),
    }


def summary(rows: list[Row]) -> Row:
    return comparison.means(rows) | limits.summary()
