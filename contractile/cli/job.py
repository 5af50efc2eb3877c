"""Run one command line, and turn its outcome into an exit status."""

from __future__ import annotations

import io
import json
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import dask.config

import contractile as ct
from contractile.cli import info
from contractile.cli.arguments import parse
from contractile.cli.remedies import with_flags
from contractile.cli.svd import SvdCommand
from contractile.driver import ClusterLostError, explain_store, reporting
from contractile.escaping import printable
from contractile.scheduler_config import connect, machine
from contractile.scheduler_config.resources import AT_HAND, Imagined
from contractile.scheduler_config.signals import stopping_on_signals
from contractile.storage.urls import redacted

BAD_INPUT = 2
RESUMABLE = 75  # EX_TEMPFAIL


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    typed = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack some letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with stopping_on_signals(), warnings.catch_warnings():
            warnings.showwarning = partial(_show_warning, typed)
            _run(parse(typed))
    except KeyboardInterrupt:
        # The signal may have come between Zarr's making a coroutine and running it.
        warnings.filterwarnings("ignore", "coroutine .* was never awaited")
        _say("stopped; run the same command with --resume to continue")
        return RESUMABLE
    except ClusterLostError as error:
        advice = "Run the same command with --resume to continue"
        _say(f"stopped: {error}. {advice}", typed)
        return RESUMABLE
    except (ValueError, TypeError, OSError, ImportError, MemoryError) as error:
        _say(f"error: {str(error) or type(error).__name__}", typed)
        return BAD_INPUT
    finally:
        try:
            sys.stderr.flush()
        except OSError:  # Or Python would fail to flush it too, and exit with 120.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    return 0


def _run(args: Namespace) -> None:
    if args.operation == "info":
        return info.show(args.paths)
    page, report = _page_path(args), _reporting(args)
    with dask.config.set(_settings(args)):
        # Before any worker starts, so that bad input is refused at once.
        command = SvdCommand(args) if args.operation == "svd" else _Contraction(args)
        imagined = _imagined(args)
        with nullcontext() if imagined.workers else _workers(args) as client:
            if client is not None and args.status_pages:
                _say(f"status pages are at {client.dashboard_link}")
            _show_plan(command.plan(imagined), page, args)
            if not args.dry_run:
                with report:
                    command.run()


def _settings(args: Namespace) -> dict[str, Any]:
    settings = {"contractile.scratch": args.scratch}
    if args.output is None:  # ct.explain takes its budget from here.
        settings["contractile.memory"] = args.memory
    if not (args.workers or args.slurm):
        settings["num_workers"] = args.threads
    return {key: value for key, value in settings.items() if value is not None}


class _Contraction:
    """A subcommand that stores the result of the library's function of its name."""

    def __init__(self, args: Namespace) -> None:
        # A path given twice is one operand, which a Gram matrix then reads only once.
        opened = {path: ct.open(path) for path in dict.fromkeys(args.inputs)}
        operands = [opened[path] for path in args.inputs]
        leading = [args.subscripts] if args.operation == "einsum" else []
        operation = getattr(ct, args.operation)
        self._args = args
        self._layout = {
            x: getattr(args, x) for x in ("chunks", "shards", "compression")
        }
        self._result = operation(*leading, *operands, dtype=args.dtype, **args.keywords)

    def plan(self, imagined: Imagined) -> ct.Plan:
        if (args := self._args).output is None:
            return ct.explain(self._result, **imagined._asdict())
        return explain_store(
            self._result,
            args.output,
            memory=args.memory,
            overwrite=args.overwrite,
            resume=args.resume,
            imagined=imagined,
            **self._layout,
        )

    def run(self) -> None:
        args = self._args
        ct.store(
            self._result,
            args.output,
            memory=args.memory,
            overwrite=args.overwrite,
            resume=args.resume,
            job_id=args.job_id,
            progress=not args.quiet,
            **self._layout,
        )


def _imagined(args: Namespace) -> Imagined:
    """Return the cluster of a dry run, if it has more threads than there are cores."""
    if not (args.dry_run and args.workers) or args.slurm or args.status_pages:
        return AT_HAND
    is_larger = args.workers * (args.threads or 1) > machine.cores()
    return Imagined(args.workers, args.threads) if is_larger else AT_HAND


def _workers(args: Namespace) -> AbstractContextManager[Any]:
    if args.scheduler or args.scheduler_file:
        return connect(address=args.scheduler, scheduler_file=args.scheduler_file)
    if args.workers or args.slurm:
        return ct.cluster(
            workers=args.workers,
            threads=args.threads,
            memory=args.memory,
            slurm=args.slurm,
            status_pages=args.status_pages,
        )
    return nullcontext()


def _page_path(args: Namespace) -> Path | None:
    if args.html is None:
        return None
    page = Path(args.html).expanduser()
    # The page replaces its file, and `--html A.npy` is an easy slip.
    if page.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--html takes a file ending in .html, not {args.html!r}")
    return page


def _reporting(args: Namespace) -> AbstractContextManager[None]:
    """Check ``--report``, and return what gathers all the command's jobs for it."""
    for flag, path in ("--html", args.html), ("--scheduler-file", args.scheduler_file):
        both = (os.path.realpath(os.path.expanduser(x)) for x in (path, args.report))
        if path and args.report and len(set(both)) == 1:
            raise ValueError(f"--report and {flag} name the same file")
    return reporting(args.operation, args.report, [args.output])


def _show_plan(plan: ct.Plan, page: Path | None, args: Namespace) -> None:
    if page is not None:
        page.write_text(plan._html_page(), encoding="utf-8")
    if args.json:
        print(json.dumps(plan._as_dict(), indent=2), flush=True)
    elif not args.quiet:
        print(plan, flush=True)


def _show_warning(
    typed: Sequence[str], message: Warning | str, *_: object, **__: object
) -> None:
    # Join the lines, but keep the spaces within each, which may belong to a path.
    lines = (line.strip() for line in str(message).splitlines())
    _say(f"warning: {' '.join(filter(None, lines))}", typed)


def _say(message: str, typed: Sequence[str] = ()) -> None:
    with suppress(OSError):
        shown = printable(redacted(with_flags(message, typed)))
        print(f"contractile: {shown}", file=sys.stderr, flush=True)
