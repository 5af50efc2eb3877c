"""The ten nearest of FOLDER/points.npy to each of FOLDER/queries.npy.

The matrix of distances is never formed. Run it again to continue a stopped job.
"""

import argparse
from contextlib import nullcontext
from pathlib import Path

import numpy as np

import contractile as ct


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--memory", default="200MB", help="of each process")
    parser.add_argument("--workers", type=int, help="default: this process's threads")
    args = parser.parse_args()

    queries, points = (ct.open(args.folder / x) for x in ("queries.npy", "points.npy"))
    squares = (queries**2).sum(1)[:, None] - 2 * queries @ points.T + (points**2).sum(1)
    results = [squares.argtopk(-10, axis=1), np.sqrt(squares.topk(-10, axis=1).clip(0))]
    targets = [args.folder / "neighbours.npy", args.folder / "distances.npy"]
    with ct.cluster(workers=args.workers) if args.workers else nullcontext():
        print(ct.explain(*results, memory=args.memory))
        ct.store(results, targets, memory=args.memory, resume=True)


if __name__ == "__main__":
    main()
