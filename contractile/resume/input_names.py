"""What a resume record calls each input of a job."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from typing import Any

from contractile.ir import Load, Node, in_order
from contractile.storage import Source, states
from contractile.storage.places import Remote


class InputNames:
    """Names the loads beneath ``results``. The arguments are those of ``Identity``."""

    def __init__(
        self,
        results: Sequence[Node],
        source_of: Callable[[Load], Any],
        describe: Callable[[Node], str],
        job_id: str | None,
        resume: bool,
    ) -> None:
        self._source_of, self._describe = source_of, describe
        self._job_id, self._resume = job_id, resume
        loads = [x for x in in_order(results) if isinstance(x, Load)]
        self.files = {x: y for x in loads if _is_in_files(y := source_of(x))}
        self.states = states.States(self.files.values())
        self._fingerprints: dict[Load, str | None] = {}

    def fingerprint(self, load: Load) -> str | None:
        if load not in self._fingerprints:
            self._fingerprints[load] = self._fingerprint_of(load)
        return self._fingerprints[load]

    def known(self, load: Load) -> str | None:
        """Name a file, or give the hash of an array in memory."""
        if (source := self.files.get(load)) is None:
            return self.fingerprint(load)
        if not self.states.is_known(source):
            return None
        return source.values_digest or source.identity()

    def unknown(self, node: Node, number: int) -> str:
        """Name what may change unseen, or raise if the job cannot be resumed so."""
        source = self.files.get(node) if isinstance(node, Load) else None
        is_remote = isinstance(getattr(source, "place", None), Remote)
        if self._job_id:
            return (f"{source}, " if is_remote else "") + named_by_job_id(number)
        if not self._resume:
            return only_in_this_run()
        if (call := node.function_call) is not None:
            name = getattr(call.function, "__name__", "")
            what = f"the function {name} is not NumPy's or SciPy's"
        elif is_remote:
            what = f"{source} lies where no version or time is given for its values"
        else:
            what = (
                f"{self._describe(node)} is computed by Dask or by a function, may be "
                "written to, or is a large array in memory"
            )
        raise ValueError(
            f"store: {what}, so nothing shows whether it has changed between runs: "
            "pass job_id=, a name that you change whenever it does"
        )

    def has_lost_a_state(self) -> bool:
        """Tell whether an input needs a job_id today that needed none before."""
        return any(self.fingerprint(x) and not self.known(x) for x in self.files)

    def _fingerprint_of(self, load: Load) -> str | None:
        if load in self.files:
            return self.states.fingerprint(self.files[load])
        source = self._source_of(load)
        return source.fingerprint() if hasattr(source, "fingerprint") else None


def named_by_job_id(number: int) -> str:
    return f"number {number} of those that job_id names"


def only_in_this_run() -> str:
    return f"unknown, in the run {uuid.uuid4().hex[:8]} without a job_id"


def _is_in_files(source: object) -> bool:
    return isinstance(source, Source) and bool(source.locations())
