"""The texts and digests by which a resume record describes a job and its inputs."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping, Sequence

from contractile.ir import Load, Node, in_order
from contractile.ir.digests import Digests
from contractile.storage.older import Fingerprint

TARGET = "the result for this target"


class Description:
    """Describes the results of a job, given the text for each of its loads.

    ``text`` returns None for a load whose changes cannot be detected. Such a load, and
    any function of the user's, is described by ``unknown(node, number)``, where
    ``number`` counts these nodes. ``stand_ins`` are as in a ``Job``.
    """

    def __init__(
        self,
        results: Sequence[Node],
        text: Callable[[Load], str | None],
        unknown: Callable[[Node, int], str],
        stand_ins: Mapping[Node, Node],
    ) -> None:
        self._results, self._stand_ins = results, stand_ins
        self._state_of = _StateTexts(text, unknown, stand_ins)
        self.digests = Digests(self._state_of)
        self._program = " ".join(self.digests.of(result) for result in results)
        self._arithmetic = self._arithmetic_on_loads()
        inputs = {self._state_of(x) + more: x for x, more in self._arithmetic.items()}
        self.inputs = list(inputs.items())
        """The text of each input, and one of the loads that read it."""
        self._state_of.stop_counting()

    @property
    def loads(self) -> list[Load]:
        return list(self._arithmetic)

    def fingerprint(self, number: int, job_id: str | None) -> Fingerprint:
        """Describe the job for one result, under keys that a message can show."""
        return {
            "job_id": job_id or "",
            **{f"input {n}": text for n, (text, _) in enumerate(self.inputs)},
            "the program": self._program,
            "the dtype": str(self._results[number].dtype),
            TARGET: str(number),
        }

    def digests_given(self, loads: Mapping[Load, str]) -> Digests:
        """Return the nodes' digests, with those of some loads fixed by ``loads``."""
        known = {self._stand_ins.get(x, x): text for x, text in loads.items()}
        return _DigestsGiven(self._state_of, known | dict(loads.items()))

    def _arithmetic_on_loads(self) -> dict[Load, str]:
        """Describe the arithmetic on each load alone, so that a message can name it."""
        source: dict[Node, Load | None] = {}
        found: dict[Load, str] = {}
        for node in in_order(self._results):
            beneath = {source.get(x) for x in node.operands}
            if isinstance(node, Load):
                source[node], found[node] = node, ""
            elif (node.is_elementwise or node.is_view) and len(beneath) == 1:
                source[node] = load = beneath.pop()
                if load is not None and node.is_elementwise:
                    found[load] = f", then arithmetic {self.digests.of(node)}"
        return found


class _StateTexts:
    """Gives each load, and each call of a user's function, one lasting text."""

    def __init__(
        self,
        text: Callable[[Load], str | None],
        unknown: Callable[[Node, int], str],
        stand_ins: Mapping[Node, Node],
    ) -> None:
        self._text, self._unknown = text, unknown
        self._originals = {y: x for x, y in stand_ins.items()}
        self._states: dict[object, str] = {}
        self._unknown_count: int | None = 0

    def stop_counting(self) -> None:
        """Take any node that has not been seen yet for one that the planner made."""
        self._unknown_count = None

    def __call__(self, node: Node) -> str:
        if (call := node.function_call) is not None:
            function = call.function  # Rewrites make other nodes that call it.
            if function not in self._states:
                self._states[function] = self._stand_in(node)
            return self._states[function]
        node = self._originals.get(node, node)
        if node not in self._states:
            assert isinstance(node, Load)
            text = self._text(node) or self._stand_in(node)
            self._states[node] = f"{node.shape} {node.dtype}, {text}"
        return self._states[node]

    def _stand_in(self, node: Node) -> str:
        # The planner made this node, and the next plan may make a different one.
        if self._unknown_count is None:
            return uuid.uuid4().hex
        self._unknown_count += 1
        return self._unknown(node, self._unknown_count)


class _DigestsGiven(Digests):
    def __init__(self, state: Callable[[Node], str], known: Mapping[Node, str]) -> None:
        super().__init__(state)
        self._known.update(known)
