"""Run a benchmark suite, check its values and print a Markdown table."""

from __future__ import annotations

import argparse
import importlib
import subprocess
import sys

from benchmarks import report
from benchmarks.options import PEERS, WORKERS, Options

SUITES = [
    "analyses",
    "programs",
    "workloads",
    "field",
    "tccg",
    "expression",
    "threshold",
    "gil",
    "backward",
    "sparse",
    "overhead",
    "scaling",
    "planned",
    "xarray",
    "climate",
    "remote",
    "network",
    "balance",
    "out_of_core",
]


def names(text: str) -> tuple[str, ...]:
    return tuple(name for name in text.split(",") if name not in ("", "none"))


def counts(text: str) -> tuple[int, ...]:
    return tuple(map(int, names(text)))


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suite", choices=[*SUITES, "against", "all", "chart", "tables"])
    add("--only", type=names, default=(), help="rows to run, such as square,cross")
    add("--scale", type=float, default=1.0, help="a multiple of the usual work")
    add("--rounds", type=int, default=3, help="report the best of so many (3)")
    add("--peers", type=names, default=PEERS, help=f"none, or of {','.join(PEERS)}")
    add("--no-fast", action="store_true", help="never use the compiled kernels")
    add("--cached-plans", action="store_true", help="keep plans between rounds")
    add("--cold", action="store_true", help="programs: start with no compiled loops")
    add("--against", metavar="PYTHON", help="against: the other installation's Python")
    add("--workers", type=counts, default=WORKERS, help="network: such as 1,4,16")
    add("--save", action="store_true", help="save the rows of a partial run too")
    args = parser.parse_args()
    if unknown := set(args.peers) - set(PEERS):
        parser.error(f"unknown peers: {', '.join(sorted(unknown))}")
    return args


def run(name: str, options: Options, save: bool) -> None:
    suite = importlib.import_module(f"benchmarks.suites.{name}")
    rows = report.print_table(name, suite.rows(options))
    if not rows:
        sys.exit(f"{name} has no row named {', '.join(options.only)}")
    summarise = getattr(suite, "summary", lambda rows: {})
    report.print_summary(summarise(rows))
    if options.standard:
        report.save(name, rows, summarise(rows))
    elif save:
        rows = report.merged(name, rows)
        report.save(name, rows, summarise(rows))


def main() -> None:
    args = parse()
    if args.suite == "all":
        # A process each, so that no suite inherits another's heap or threads.
        flags = [word for word in sys.argv[1:] if word != "all"]
        for name in SUITES:
            command = [sys.executable, "-m", "benchmarks", name, *flags]
            subprocess.run(command, check=True)
    elif args.suite == "chart":
        importlib.import_module("benchmarks.chart").draw()
    elif args.suite == "tables":
        report.print_saved(SUITES)
    else:
        options = Options(
            only=args.only,
            scale=args.scale,
            rounds=args.rounds,
            peers=args.peers,
            fast=not args.no_fast,
            cached_plans=args.cached_plans,
            cold=args.cold,
            against=args.against,
            workers=args.workers,
        )
        run(args.suite, options, args.save)


if __name__ == "__main__":
    main()
