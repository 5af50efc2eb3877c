"""Whole analyses from files, in a 400 MB budget, beside tools that hold all in memory.

Each side runs in a process of its own. ``--scale 10`` gives ten times the rows, and
with ``--peers none`` only our side runs.
"""

from __future__ import annotations

import importlib
import resource
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import dask.config
import numpy as np

from benchmarks.analyses import ANALYSES, Analysis
from benchmarks.measure import ours
from benchmarks.options import Options
from benchmarks.report import Row
from benchmarks.rounds import Round, apart, run_rounds

BUDGET = 400 * 10**6
# A peer that is not the reference must still be within so many tolerances of it.
_ROUGHNESS = 10


class Outcome(NamedTuple):
    rounds: list[Round]
    answer: np.ndarray

    @property
    def seconds(self) -> float:
        return min(x.seconds for x in self.rounds)


def rows(options: Options) -> Iterator[Row]:
    for name, kind in ANALYSES.items():
        if options.wants(name):
            with tempfile.TemporaryDirectory() as folder:
                yield _measure(kind(Path(folder), options.scale), options)


def summary(rows: list[Row]) -> Row:
    if not (ratios := {row["name"]: row["ratio"] for row in rows if "ratio" in row}):
        return {}
    worst = max(ratios, key=ratios.get)
    return {
        "geometric mean of ratio": geometric_mean(ratios.values()),
        "worst ratio": f"{ratios[worst]:.2f} ({worst})",
    }


def _measure(analysis: Analysis, options: Options) -> Row:
    apart(analysis.write, np.random.default_rng(0))
    nbytes = sum(path.stat().st_size for path in analysis.folder.iterdir())
    mine = apart(_ours, analysis, options)
    if not options.peers:
        return _alone(analysis, mine, nbytes)
    theirs, their_peak = apart(_peer, analysis, options)
    if (reference := apart(analysis.reference)) is None:
        reference = theirs.answer
    _check(analysis.name, mine.answer, reference, analysis.tolerance)
    _check(
        analysis.peer_name, theirs.answer, reference, _ROUGHNESS * analysis.tolerance
    )
    return {
        "name": analysis.name,
        "peer": analysis.peer_name,
        "ratio": mine.seconds / theirs.seconds,
        "contractile s": mine.seconds,
        "first call s": mine.rounds[0].seconds,
        "peer s": theirs.seconds,
        "peak MB": round(max(x.peak for x in mine.rounds) / 1e6),
        "peer MB": round(their_peak / 1e6),
        "files MB": round(nbytes / 1e6),
        "read over files": mine.rounds[-1].read / nbytes,
    }


def _alone(analysis: Analysis, mine: Outcome, nbytes: int) -> Row:
    """Describe our side, whose answer is held to nothing but being finite."""
    assert np.isfinite(mine.answer).all(), f"{analysis.name} gave a wrong result"
    return {
        "name": analysis.name,
        "rows": analysis.rows,
        "contractile s": mine.seconds,
        "peak MB": round(max(x.peak for x in mine.rounds) / 1e6),
        "returned MB": round(analysis.returned_bytes / 1e6),
        "files MB": round(nbytes / 1e6),
        "read over files": mine.rounds[-1].read / nbytes,
    }


def _check(who: str, answer: np.ndarray, reference: np.ndarray, most: float) -> None:
    wrong = f"{who} gave a wrong result"
    assert answer.shape == reference.shape, f"{wrong}: {answer.shape}"
    error = np.abs(answer - reference).max() / np.abs(reference).max()
    assert error <= most, f"{wrong}: {error} off"


def _ours(analysis: Analysis, options: Options) -> Outcome:
    for module in analysis.imports:
        importlib.import_module(module)
    side = ours(analysis.ours, options)
    with dask.config.set({"contractile.memory": BUDGET}):
        return Outcome(*run_rounds(side.run, options.rounds, side.prepare))


def _peer(analysis: Analysis, options: Options) -> tuple[Outcome, int]:
    """Return the fastest variant's outcome, and its peak here or in a subprocess."""
    variants = [Outcome(*run_rounds(way, options.rounds)) for way in analysis.peers()]
    best = min(variants, key=lambda outcome: outcome.seconds)
    in_children = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    return best, max(in_children, *(x.peak for x in best.rounds))
