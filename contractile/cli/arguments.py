"""The command's subcommands, flags and help."""

from __future__ import annotations

import re
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any, NoReturn

from contractile.cli import values

EPILOG = """\
examples:
  contractile einsum 'ik,kj->ij' A.npy B.zarr -o C.zarr --memory 2GB
  contractile matmul A.npy B.npy --dry-run
  contractile linear x.npy model.safetensors:fc.weight -o y.npy --workers 4
  contractile einsum 'ni,nj->ij' G.zarr G.zarr -o K.zarr --slurm --resume
  contractile svd x.npy -k 20 --center --scale -o pca.zarr

inputs:
  a.npy  a.zarr  a.zarr/group/array  a.h5:/dataset  a.npz:name  a.safetensors:name
  a.nc:variable  a.mat:name  a.h5ad:X  a.mtx  a.bed  a.parquet:column  a.csv
  'months/*.nc:variable' (joined along the first axis; .bed files, by variants)

outputs:
  c.npy  c.zarr  c.nc  c.nc:variable  group.zarr/variable

exit status:
  0 the output is whole, 2 bad input, 75 stopped: run again with --resume
"""


@dataclass(frozen=True)
class Subcommand:
    """An operation of the library; each flag is a keyword of the same name."""

    summary: str
    example: str
    inputs: tuple[str, ...]
    """Names for the help. ``[NAME]`` may be left out; ``NAME...`` may repeat."""
    flags: dict[str, dict[str, Any]] = field(default_factory=dict)

    def takes(self, count: int) -> bool:
        least = sum(not name.startswith("[") for name in self.inputs)
        repeats = self.inputs[-1].endswith("...")
        return least <= count and (repeats or count <= len(self.inputs))


def _axes(help: str) -> dict[str, Any]:
    return {"type": values.axis_list, "default": [], "metavar": "AXES", "help": help}


SUBCOMMANDS = {
    "einsum": Subcommand(
        "any contraction, in NumPy's einsum notation",
        "'ik,kj->ij' A.npy B.zarr -o C.zarr --memory 2GB",
        ("INPUT...",),
        {
            "optimize": {
                "type": values.order,
                "default": "auto",
                "metavar": "STRATEGY",
                "help": "how to order the steps: auto (default), greedy, optimal, "
                "... or false for left to right",
            },
            "casting": {
                "choices": ["no", "equiv", "safe", "same_kind", "unsafe"],
                "default": "safe",
                "metavar": "RULE",
                "help": "the casts that --dtype may make: no, equiv, safe (default), "
                "same_kind or unsafe",
            },
        },
    ),
    "matmul": Subcommand(
        "matrix product, with broadcast batch axes", "A.npy B.npy -o C.zarr", ("A", "B")
    ),
    "tensordot": Subcommand(
        "sum over pairs of axes",
        "A.npy B.npy --axes 1,2:0,1 -o C.npy",
        ("A", "B"),
        {
            "axes": {
                "type": values.axis_pairs,
                "default": 2,
                "help": "a count (default 2), or the axes of A and of B: 1,2:0,1",
            },
            "no_broadcast": {
                "action": "store_false",
                "dest": "broadcast",
                "help": "refuse an axis of length 1 against a longer one",
            },
        },
    ),
    "linear": Subcommand(
        "INPUT @ WEIGHT.T + BIAS",
        "x.npy m.safetensors:fc.weight m.safetensors:fc.bias -o y.npy",
        ("INPUT", "WEIGHT", "[BIAS]"),
    ),
    "bilinear": Subcommand(
        "'...i,oij,...j->...o' plus BIAS",
        "x1.npy x2.npy weight.npy -o y.npy",
        ("INPUT1", "INPUT2", "WEIGHT", "[BIAS]"),
    ),
    "trilinear": Subcommand(
        "broadcast product of three inputs, summed",
        "x1.npy w.npy x2.npy -o y.npy \\\n"
        "      --expand1 1,3 --expand2 0 --expand3 1,2 --sumdim 2,3",
        ("I1", "I2", "I3"),
        {
            "expand1": _axes("where I1 gains axes of length 1, such as 1,3"),
            "expand2": _axes("the same for I2"),
            "expand3": _axes("the same for I3"),
            "sumdim": _axes("the axes to sum"),
            "unroll_dim": {
                "type": int,
                "metavar": "AXIS",
                "help": "the axis to loop over (default: the planner's choice)",
            },
        },
    ),
    "cross": Subcommand(
        "cross products of 3-vectors",
        "r.npy v.npy --axis -1 -o L.npy",
        ("A", "B"),
        {
            "axis": {
                "type": int,
                "default": -1,
                "help": "the axis of length 3 (default -1)",
            }
        },
    ),
    "svd": Subcommand(
        "the largest singular values and their vectors, or a PCA",
        "x.npy -k 20 --center --scale -o pca.zarr --resume",
        ("INPUT",),
        {
            "k": {"type": values.count, "required": True, "help": "how many values"},
            "center": {"action": "store_true", "help": "subtract each column's mean"},
            "scale": {
                "action": "store_true",
                "help": "divide each column by its standard deviation",
            },
            "tol": {
                "type": float,
                "default": 1e-4,
                "help": "the relative error of each value (default 1e-4)",
            },
            "seed": {"type": int, "default": 0, "help": "of the random start"},
        },
    ),
}


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see '{self.prog} --help')")


def parse(argv: Sequence[str]) -> Namespace:
    """Read a command line; ``keywords`` holds the operation's own arguments."""
    top, parsers = _parsers()
    if not argv or argv[0] not in parsers:
        top.parse_args(argv[:1])  # Gives the help or the version, or refuses.
        top.error("the subcommand must come first")
    name = argv[0]
    if name == "info":
        return parsers[name].parse_args(argv[1:], Namespace(operation=name))
    parser, command = parsers[name], SUBCOMMANDS[name]
    args = parser.parse_intermixed_args([_shield(word) for word in argv[1:]])
    if not command.takes(len(args.inputs)):
        parser.error(
            f"{name} takes the inputs {' '.join(command.inputs)}, but got "
            f"{len(args.inputs)}"
        )
    _check_combination(parser, args)
    keywords = [spec.get("dest", flag) for flag, spec in command.flags.items()]
    args.operation = name
    args.keywords = {keyword: getattr(args, keyword) for keyword in keywords}
    return args


def _shield(word: str) -> str:
    """Prefix a space to ``-1,-2`` or ``->``, so that argparse sees no flag in it."""
    return f" {word}" if re.fullmatch(r"-\d+[,:][-\d,:]*|->.*", word) else word


def _check_combination(parser: ArgumentParser, args: Namespace) -> None:
    if args.report is not None and args.dry_run:
        parser.error("--dry-run measures nothing for --report: --html writes the plan")
    if args.output is None and not args.dry_run:
        parser.error("give an output with -o, or --dry-run to see the plan")
    if (args.scheduler or args.scheduler_file) and (args.workers or args.threads):
        parser.error(
            "--workers and --threads cannot change a cluster that is already running"
        )
    if args.status_pages and not (args.workers or args.slurm):
        parser.error("--status-pages needs --workers or --slurm")


def _parsers() -> tuple[ArgumentParser, dict[str, ArgumentParser]]:
    style: dict[str, Any] = {
        "formatter_class": RawDescriptionHelpFormatter,
        "allow_abbrev": False,
    }
    top = _Parser(
        prog="contractile",
        description="Contract arrays of any size, from files to a file.",
        epilog=EPILOG,
        **style,
    )
    top.add_argument(
        "--version", action="version", version=f"contractile {version('contractile')}"
    )
    choices = top.add_subparsers(
        title="subcommands", metavar="SUBCOMMAND", required=True, prog="contractile"
    )
    parsers: dict[str, ArgumentParser] = {}
    for name, command in SUBCOMMANDS.items():
        parsers[name] = parser = choices.add_parser(
            name,
            help=command.summary,
            description=f"{name}: {command.summary}",
            epilog=f"example:\n  contractile {name} {command.example}",
            **style,
        )
        _add_operation(parser, name, command)
        _add_output(parser)
        _add_resources(parser)
        _add_reports(parser)
    summary = "list the arrays in files: shape, dtype, chunks, size and decoding"
    parsers["info"] = choices.add_parser(
        "info", help=summary, description=f"info: {summary}", **style
    )
    parsers["info"].add_argument(
        "paths", nargs="+", metavar="PATH", help="a file, one array in it, or a pattern"
    )
    return top, parsers


def _add_operation(parser: ArgumentParser, name: str, command: Subcommand) -> None:
    operands = " ".join(command.inputs)
    if name == "einsum":
        operands = f"SUBSCRIPTS {operands}"
        parser.add_argument(
            "subscripts",
            type=values.subscripts,
            metavar="SUBSCRIPTS",
            help="in quotes, such as 'ik,kj->ij'",
        )
    parser.usage = f"%(prog)s {operands} -o OUTPUT [options]"
    parser.add_argument(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="a.npy, a.zarr, a.zarr/group/array, a.h5:/dataset, a.nc:variable, "
        "a.mat:name, a.npz:name, a.safetensors:name, a.h5ad:X, a.mtx, a.bed, "
        "a.parquet:column or a.csv; a pattern in quotes joins its files",
    )
    for flag, spec in command.flags.items():
        dashes = "--" if len(flag) > 1 else "-"
        parser.add_argument(dashes + flag.replace("_", "-"), **spec)
    parser.add_argument(
        "--dtype", type=values.dtype, help="cast the inputs to this, and give this"
    )


def _add_output(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("output").add_argument
    add(
        "-o",
        "--output",
        help="a .zarr, .npy, .nc or .h5 path, c.nc:variable, c.h5:/dataset or "
        "group.zarr/variable",
    )
    add(
        "--chunks",
        type=values.sides,
        metavar="SIDES",
        help="the output's chunks, such as 512 or 100,-1, where -1 is a whole axis",
    )
    add(
        "--shards",
        type=values.sides,
        metavar="SIDES",
        help="what each file of a Zarr array holds: a multiple of the chunks",
    )
    add(
        "--compression",
        default="auto",
        metavar="NAME",
        help="zstd, gzip, blosc, lz4 or none, with a level if you like: zstd:9",
    )
    add("--overwrite", action="store_true", help="replace an existing output")
    add("--resume", action="store_true", help="continue a stopped job, if there is one")
    add("--job-id", metavar="NAME", help="a name that identifies the job on --resume")
    add("--scratch", metavar="FOLDER", help="where large intermediates go")


def _add_resources(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("resources")
    add = group.add_argument
    add("--memory", metavar="SIZE", help="the budget of each process, such as 2GB")
    add("--threads", type=values.count, metavar="N", help="threads of each process")
    add("--workers", type=values.count, metavar="N", help="start N worker processes")
    add(
        "--status-pages",
        action="store_true",
        help="serve Dask's status pages for --workers or --slurm, to every user of "
        "this machine",
    )
    add = group.add_mutually_exclusive_group().add_argument
    add("--scheduler", metavar="ADDRESS", help="use a running Dask cluster")
    add("--scheduler-file", metavar="FILE", help="the same, by its scheduler file")
    add("--slurm", action="store_true", help="start workers across the allocation")


def _add_reports(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("reports").add_argument
    add("--dry-run", action="store_true", help="print the plan and compute nothing")
    add("--json", action="store_true", help="print the plan as JSON")
    add("--html", metavar="FILE", help="write the plan as a web page")
    add(
        "--report",
        metavar="FILE",
        help="write where the time went, as .json or .html",
    )
    add("-q", "--quiet", action="store_true", help="print no plan, progress or summary")
