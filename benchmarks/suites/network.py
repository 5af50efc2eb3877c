"""Jobs on 1 to 16 workers behind slow links, with their data on S3, beside Dask.

The README has the method, and derives each job's least traffic.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

from benchmarks.network.cluster import LINK_RATE, Cluster, site
from benchmarks.network.jobs import JOBS
from benchmarks.options import Options
from benchmarks.report import Row

# Clusters of up to so many workers leave the cores idle, and run side by side.
_FEW_WORKERS = 4


def rows(options: Options) -> Iterator[Row]:
    if not (names := list(filter(options.wants, JOBS))):
        return
    batches = _batches(names, options)
    with site(sum(x.workers for batch in batches for x in batch)) as place:
        place.write(names, options.scale)
        for batch in batches:
            place.measure(batch)
        for name in names:
            for workers in sorted(options.workers):
                yield _row(place.folder, name, workers)


def _batches(names: list[str], options: Options) -> list[list[Cluster]]:
    """Group the clusters that run at the same time."""
    sides = ["contractile", *(x for x in options.peers if x == "dask")]
    most, *others = sorted(set(options.workers), reverse=True)
    batches, few = [[Cluster(most, names, sides, options.rounds)]], []
    for workers in others:
        if workers > _FEW_WORKERS:
            batches.append([Cluster(workers, names, sides, 1)])
        else:  # One worker takes longest, so two such clusters share the jobs.
            shares = [names[::2], names[1::2]] if workers == 1 else [names]
            few += [Cluster(workers, x, [y], 1) for x in shares if x for y in sides]
    return [*batches, few]


def _row(folder: Path, name: str, workers: int) -> Row:
    def load(side: str, workers: int) -> Row:
        path = folder / f"{name}-{side}-{workers}.json"
        return json.loads(path.read_text()) if path.exists() else {}

    ours, one, dask = (
        load("contractile", workers),
        load("contractile", 1),
        load("dask", workers),
    )
    seconds, least = ours["seconds"], ours["least bytes"] / LINK_RATE
    return {
        "name": f"{name} on {workers}",
        "contractile s": seconds,
        "dask s": dask.get("seconds"),
        "least s": least,
        "expected s": ours["expected"],
        "speed-up": one["seconds"] / seconds if one else None,
        "over the least": seconds / least,
        "over dask": seconds / dask["seconds"] if dask else None,
        "expected over measured": ours["expected"] / seconds,
        "received MB": ours["received"] / 1e6,
        "sent MB": ours["sent"] / 1e6,
        "cores busy %": round(100 * ours["busy"]),
    }
