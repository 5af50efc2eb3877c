"""What must be the same for one run to continue another."""

from __future__ import annotations

import uuid

from contractile.execution.job import Outputs, describe
from contractile.graph.arrays import SparseSource
from contractile.graph.operands import Narrow, Operand, Readable, Sparse
from contractile.storage import Source


class States:
    """The state of each input, taken once."""

    def __init__(self) -> None:
        self._found: dict[Source | SparseSource, str | None] = {}

    def of(self, source: Source | SparseSource) -> str | None:
        if source not in self._found:
            self._found[source] = source.fingerprint()
        return self._found[source]

    def require_unchanged(self) -> None:
        """Tasks see a local file change, but not a Zarr chunk or a remote object."""
        for source, before in self._found.items():
            stored = isinstance(source, Source) and source.locations()
            if stored and source.fingerprint() != before:
                raise OSError(
                    f"store: {source} has changed during the job, so the result may "
                    "mix old and new values. Pass overwrite=True, without resume, to "
                    "start again"
                )


def fingerprint(
    outputs: Outputs, job_id: str | None, resume: bool, states: States
) -> dict[str, str]:
    """The keys are words for the message that says what has changed."""
    program = outputs.program
    found = {"job_id": job_id or ""}
    known: dict[Operand, str] = {}

    def state(leaf: Operand, what: str) -> str:
        if (number := program.number(leaf)) is not None:
            return f"the result of contraction {number}"
        if leaf not in known:
            text = (
                states.of(leaf.source) if isinstance(leaf, Readable | Sparse) else None
            )
            if text is None and not job_id:
                if resume:
                    raise ValueError(
                        f"store: {what} is computed by Dask or is a large array in "
                        "memory, so nothing shows whether it has changed between runs: "
                        "pass job_id=, a name that you change whenever the data does"
                    )
                text = f"unknown, in the run {uuid.uuid4().hex[:8]} without a job_id"
            known[leaf] = f"{leaf.shape} {leaf.dtype}, {text or 'as job_id names it'}"
        return known[leaf]

    for number, job in enumerate(program.jobs):
        stated = job.contraction
        where = f" of contraction {number}" if len(program.jobs) > 1 else ""
        found[f"the equation{where}"] = (
            f"{stated.kind} {stated}, conjugating {sorted(stated.conjugate)}, "
            f"bias {stated.bias}, component {stated.component}"
        )
        found[f"the dtype{where}"] = str(stated.dtype)
        for position, operand in enumerate(job.operands):
            what = describe(job, position, operand)
            parts = [state(leaf, what) for leaf in operand.leaves()]
            if isinstance(operand, Narrow):
                parts.append(f"{operand.shape} {operand.dtype} {operand.expression}")
            found[f"input {position}{where}"] = "; ".join(parts)
    return found
