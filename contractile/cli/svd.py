"""The subcommand ``svd``: a truncated SVD, or a PCA, from a file to a Zarr group."""

from __future__ import annotations

import json
import os
from argparse import Namespace
from typing import Any

import numpy as np

import contractile as ct
from contractile.api.linalg.truncated import TruncatedSvd
from contractile.driver import explain_store
from contractile.scheduler_config.resources import Imagined
from contractile.storage.outputs.output_labels import LabelledPath, Labels
from contractile.storage.places import Local, digest, place

_JOB = "contractile_svd"
"""The attribute of the output that identifies the job which made it."""
_DIMENSIONS = {
    "u": ("row", "component"),
    "s": ("component",),
    "vt": ("component", "column"),
    "mean": ("column",),
    "scale": ("column",),
}


class SvdCommand:
    """Finds the factors with a checkpoint, stores them, and removes the checkpoint."""

    def __init__(self, args: Namespace) -> None:
        self._args, self._folder = args, _checkpoint_folder(args)
        x = ct.open(args.inputs[0])
        x = x if args.dtype is None else x.astype(args.dtype)
        self._statistics = (
            _statistics(x, args.center, args.scale) if x.ndim == 2 else {}
        )
        x = x - self._statistics["mean"] if "mean" in self._statistics else x
        self._matrix = (
            x / self._statistics["scale"] if "scale" in self._statistics else x
        )
        self._job()  # It checks the arguments, before any worker starts.

    def plan(self, imagined: Imagined) -> ct.Plan:
        """Check the output, and return the plan of the statistics and one pass."""
        args, job = self._args, self._job()
        if args.output is not None:
            (rows, columns), k = self._matrix.shape, args.k
            shapes = {"u": (rows, k), "s": (k,), "vt": (k, columns)}
            blank = ct.asarray(np.zeros((), job.dtype))
            results = {name: np.broadcast_to(blank, x) for name, x in shapes.items()}
            explain_store(*self._outputs(results, ""), **self._flags())
        return job.explain(imagined)

    def run(self) -> None:
        args, job = self._args, self._job()
        mark, checkpoint = digest(sorted(job.record.items())), job.checkpoint
        if not self._may_start(job, mark):
            return
        checkpoint.claim(job.record)
        try:
            factors = job.run(progress=False if args.quiet else None)
        except ValueError as error:  # Resuming would meet the same error.
            if isinstance(error, np.linalg.LinAlgError) or not checkpoint.has_passes():
                checkpoint.remove()
            raise
        outputs = self._outputs(dict(zip(_DIMENSIONS, factors, strict=False)), mark)
        ct.store(*outputs, **self._flags(), job_id=args.job_id, progress=not args.quiet)
        checkpoint.remove()

    def _may_start(self, job: TruncatedSvd, mark: str) -> bool:
        """Apply ``--resume`` and ``--overwrite``. Return False if the job is done."""
        args = self._args
        if not args.resume and args.overwrite:
            job.checkpoint.remove()
        elif not args.resume and job.checkpoint.has_passes():
            raise FileExistsError(
                f"{self._folder} holds the passes of a stopped job: pass resume=True "
                "to continue it, or overwrite=True to start again"
            )
        group = place(args.output)
        if (metadata := (group / "zarr.json").read()) is None:
            return True
        is_ours = json.loads(metadata).get("attributes", {}).get(_JOB) == mark
        if not (args.overwrite or (args.resume and is_ours)):
            raise FileExistsError(
                f"{group} exists, and is not this job's: pass overwrite=True to "
                "replace it"
            )
        names = ["u", "s", "vt", *self._statistics]
        is_whole = all((group / name / "zarr.json").exists() for name in names)
        return not (args.resume and is_ours and is_whole) or job.checkpoint.has_passes()

    def _job(self) -> TruncatedSvd:
        args = self._args
        settings = args.k, args.tol, args.seed, args.memory, self._folder, args.job_id
        return TruncatedSvd(self._matrix, *settings)

    def _flags(self) -> dict[str, Any]:
        names = "memory", "overwrite", "resume", "chunks", "shards", "compression"
        return {x: getattr(self._args, x) for x in names}

    def _outputs(self, factors: dict[str, Any], mark: str) -> tuple[list, list]:
        """Return the arrays to store, and their targets."""
        arrays = factors | self._statistics
        labels = (Labels(x, _DIMENSIONS[x], {}, {}, {_JOB: mark}) for x in arrays)
        return [*arrays.values()], [LabelledPath(self._args.output, x) for x in labels]


def _statistics(x: ct.Array, center: bool, scale: bool) -> dict[str, ct.Array]:
    found = {"mean": x.mean(0)} if center else {}
    if scale:
        # A constant column's deviations are rounding errors, which must stay small.
        spread, size = x.std(0), abs(x.mean(0))
        is_constant = spread <= 8 * np.finfo(spread.dtype).eps * size
        found["scale"] = np.where(is_constant, 1, spread)
    return found


def _checkpoint_folder(args: Namespace) -> str | None:
    """Return the folder for the passes: in the scratch folder, or beside the output."""
    if args.output is None:
        return None
    output = place(args.output)
    if not output.name.lower().endswith(".zarr"):
        raise ValueError(f"svd writes a group of arrays: {output} must end in .zarr")
    if args.scratch is not None:
        return os.path.join(args.scratch, f"{output.name}.{digest(str(output))}.passes")
    path = output.path if isinstance(output, Local) else args.output
    return f"{path.rstrip('/')}.passes"
