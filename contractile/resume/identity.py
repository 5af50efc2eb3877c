"""What must be the same for one run to continue another."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence

from contractile.ir import Load, Map, Node, in_order
from contractile.ir.digests import Digests
from contractile.partition import Stage, Wiring


class Identity:
    """``state`` gives text that changes when a load's values may have, if any does.
    ``describe`` names a load for the user."""

    def __init__(
        self,
        state: Callable[[Load], str | None],
        describe: Callable[[Node], str],
        job_id: str | None,
        resume: bool,
    ) -> None:
        self._state, self._describe = state, describe
        self._job_id, self._resume = job_id, resume
        self._states: dict[Node, str] = {}
        self._unknown = 0
        self._digests = Digests(self._state_of)

    def fingerprints(self, results: Sequence[Node]) -> list[dict[str, str]]:
        """One for each result. The keys are words for the message that says what
        has changed."""
        digests = [self._digests.of(result) for result in results]
        loads = (x for x in in_order(results) if isinstance(x, Load))
        states = dict.fromkeys(map(self._state_of, loads))
        job = {
            "job_id": self._job_id or "",
            **{f"input {n}": state for n, state in enumerate(states)},
            "the program": " ".join(digests),
        }
        return [
            job | {"the dtype": str(result.dtype), "the result for this target": str(n)}
            for n, result in enumerate(results)
        ]

    def of_array(self, node: Node) -> str:
        """The key of an intermediate in scratch storage."""
        return self._digests.of(node)

    def of_totals(self, stage: Stage, wiring: Wiring) -> str:
        """The key of a stage's checkpoints: its heads, and how they lie in its box."""
        work = stage.work
        heads = [
            (self._digests.of(node), head.labels, head.reduced)
            for node, head in zip(wiring.heads, work.heads, strict=True)
        ]
        return f"{heads} along {work.kept}"

    def _state_of(self, node: Node) -> str:
        if node not in self._states:
            text = self._state(node) if isinstance(node, Load) else None
            self._states[node] = (
                f"{node.shape} {node.dtype}, {text or self._stand_in(node)}"
            )
        return self._states[node]

    def _stand_in(self, node: Node) -> str:
        self._unknown += 1
        if self._job_id:
            return f"number {self._unknown} of those that job_id names"
        if not self._resume:
            return f"unknown, in the run {uuid.uuid4().hex[:8]} without a job_id"
        what = (
            f"the function {getattr(node.call.function, '__name__', '')} is not NumPy's or SciPy's"
            if isinstance(node, Map)
            else f"{self._describe(node)} is computed by Dask or by a function, may be "
            "written to, or is a large array in memory"
        )
        raise ValueError(
            f"store: {what}, so nothing shows whether it has changed between runs: "
            "pass job_id=, a name that you change whenever it does"
        )
