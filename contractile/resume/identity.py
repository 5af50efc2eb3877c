"""What must be the same for one run to continue another."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence

from contractile.ir import Load, Map, Node, View, in_order
from contractile.ir.digests import Digests
from contractile.partition import Stage, Wiring
from contractile.partition.work import Head
from contractile.resume.migration import Legacy, converted
from contractile.resume.version1 import Wording, wordings
from contractile.storage import Partial


class Identity:
    """``state`` gives text that changes when a load's values may have, if any does.
    ``describe`` names a load for the user. ``stand_ins`` are as in a ``Job``."""

    def __init__(
        self,
        state: Callable[[Load], str | None],
        describe: Callable[[Node], str],
        stand_ins: Mapping[Node, Node],
        job_id: str | None,
        resume: bool,
    ) -> None:
        self._state, self._describe = state, describe
        self._job_id, self._resume = job_id, resume
        self._states: dict[object, str] = {}
        self._originals = {y: x for x, y in stand_ins.items()}
        self._unknown: int | None = 0
        self._digests = Digests(self._state_of)
        self._legacies: Mapping[Node, Legacy] = {}

    def fingerprints(self, results: Sequence[Node]) -> list[dict[str, str]]:
        """One for each result. The keys are words for the message that says what
        has changed."""
        digests = [self._digests.of(result) for result in results]
        states = dict.fromkeys(self._inputs(results))
        self._unknown = None
        job = {
            "job_id": self._job_id or "",
            **{f"input {n}": state for n, state in enumerate(states)},
            "the program": " ".join(digests),
        }
        return [
            job | {"the dtype": str(result.dtype), "the result for this target": str(n)}
            for n, result in enumerate(results)
        ]

    def _inputs(self, results: Sequence[Node]) -> Iterator[str]:
        """Each with the arithmetic on it alone, so that a message can point to it."""
        source: dict[Node, Node | None] = {}
        prepared: dict[Node, str] = {}
        for node in in_order(results):
            beneath = {source.get(x) for x in node.operands}
            if isinstance(node, Load):
                source[node], prepared[node] = node, ""
            elif isinstance(node, Map | View) and len(beneath) == 1:
                source[node] = load = beneath.pop()
                if load is not None and isinstance(node, Map):
                    prepared[load] = f", then arithmetic {self._digests.of(node)}"
        return (self._state_of(load) + text for load, text in prepared.items())

    def older(self, results: Sequence[Node], stopped: bool) -> Iterator[Wording]:
        """The ways in which version 1 of the record may have described the job."""
        return wordings(results, self._state, self._job_id, stopped)

    def inherit(self, legacies: Mapping[Node, Legacy]) -> None:
        """Note what version 1 has left of some of the plan's nodes."""
        self._legacies = legacies

    def inherited(self, stage: Stage, wiring: Wiring) -> list[Partial]:
        """The partial sums of version 1 that a stage can use."""
        legacy = self._legacies.get(wiring.heads[0])
        return converted(legacy, wiring.heads[0], stage.work) if legacy else []

    def of_array(self, node: Node) -> str:
        """The key of an intermediate in scratch storage."""
        legacy = self._legacies.get(node)
        return (legacy and legacy.key) or self._digests.of(node)

    def of_totals(self, stage: Stage, wiring: Wiring) -> str:
        """The key of a stage's checkpoints: its heads, and how they lie in its box."""
        work = stage.work
        heads = [
            (self._digests.of(node), head.labels, head.reduced, _parts(head))
            for node, head in zip(wiring.heads, work.heads, strict=True)
        ]
        return f"{heads} along {work.kept}"

    def _state_of(self, node: Node) -> str:
        if isinstance(node, Map):  # Rewriting makes other nodes of the same function.
            function = node.call.function
            if function not in self._states:
                self._states[function] = self._stand_in(node)
            return self._states[function]
        node = self._originals.get(node, node)
        if node not in self._states:
            assert isinstance(node, Load)
            text = self._state(node) or self._stand_in(node)
            self._states[node] = f"{node.shape} {node.dtype}, {text}"
        return self._states[node]

    def _stand_in(self, node: Node) -> str:
        if self._unknown is None:  # A plan made it, and the next may make another.
            return uuid.uuid4().hex
        self._unknown += 1
        if self._job_id:
            return f"number {self._unknown} of those that job_id names"
        if not self._resume:
            return f"unknown, in the run {uuid.uuid4().hex[:8]} without a job_id"
        what = (
            f"the function {getattr(node.call.function, '__name__', '')} is not "
            "NumPy's or SciPy's"
            if isinstance(node, Map)
            else f"{self._describe(node)} is computed by Dask or by a function, may be "
            "written to, or is a large array in memory"
        )
        raise ValueError(
            f"store: {what}, so nothing shows whether it has changed between runs: "
            "pass job_id=, a name that you change whenever it does"
        )


def _parts(head: Head) -> list[tuple[str, tuple[int, ...]]]:
    """Packed states are bytes, which mean nothing without this."""
    return [(dtype.str, extra) for dtype, extra in head.parts]
