"""The identity of a job: what must be the same for one run to continue another.

The digests of nodes hold only the names of files, and the state of each file is a
separate entry of the fingerprint. So saved work keeps its keys when a password is
renewed, or when an input is shown to be unchanged by other evidence than last time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import dask

from contractile.ir import Load, Node
from contractile.partition import Bindings, Stage
from contractile.partition.lowering.stage_ir import Accumulator
from contractile.resume.descriptions import TARGET, Description
from contractile.resume.input_names import InputNames, named_by_job_id, only_in_this_run
from contractile.resume.migrations.version1 import Wording, wordings
from contractile.resume.migrations.version1_work import Legacy, converted
from contractile.resume.migrations.version2 import FormerTexts, with_recorded_program
from contractile.storage import Partial, Source, states
from contractile.storage.input_changes import Inputs
from contractile.storage.older import Fingerprint, Older, Reading
from contractile.storage.staging import Record
from contractile.storage.urls import redacted_values


class Identity(Older):
    """The fingerprints of a job, and the keys under which its work is saved.

    ``source_of`` gives what a load reads, and ``describe`` names a load for the user.
    ``stand_ins`` are as in a ``Job``.
    """

    def __init__(
        self,
        results: Sequence[Node],
        inputs: Inputs,
        source_of: Callable[[Load], Any],
        describe: Callable[[Node], str],
        stand_ins: Mapping[Node, Node],
        job_id: str | None,
        resume: bool,
    ) -> None:
        self._results, self._inputs, self._stand_ins = results, inputs, stand_ins
        self._source_of, self._job_id, self._resume = source_of, job_id, resume
        self._names = names = InputNames(results, source_of, describe, job_id, resume)
        self._files, self._states = names.files, names.states
        self._description = Description(results, names.known, names.unknown, stand_ins)
        self._digests = self._description.digests
        self._legacies: Mapping[Node, Legacy] = {}

    def fingerprints(self) -> list[Fingerprint]:
        """Return a fingerprint for each result."""
        budget = _hashing_budgets()[0 if self._resume else 1]
        entries = self._state_entries(self._states.within(budget))
        return [
            self._description.fingerprint(number, self._job_id) | entries
            for number in range(len(self._results))
        ]

    def stopped(self, job: Fingerprint, found: Record) -> Iterator[Reading]:
        if found.version == 1:
            yield from self._readings_of_version_1(found)
        elif found.version == 2:
            yield (exact := self._reading_of_version_2(job, found))
            if dask.config.get("contractile.trust-program", False):
                given = with_recorded_program(exact.fingerprint, found.fingerprint)
                yield exact._replace(fingerprint=given, input_digests=None)
        else:
            trust = bool(dask.config.get("contractile.trust-times", False))
            entries = {
                key: self._states.comparable(source, found.fingerprint[key], trust)
                for key, source in self._state_keys().items()
                if key in found.fingerprint
            }
            yield Reading(job | entries, found.taken_up, found.input_digests)

    def finished(self, job: Fingerprint) -> Iterator[Fingerprint]:
        for budget in _hashing_budgets():
            yield job | self._state_entries(self._states.within(budget))
        former = self._as_in_version_2({}, self._job_id)
        yield former.fingerprint(int(job[TARGET]), self._job_id)
        yield from (x.fingerprint for x in self._wordings(self._results, {}, False))

    def older(self, results: Sequence[Node], stopped: bool) -> Iterator[Wording]:
        """Yield the descriptions that version 1 of the record may have given the job.

        Secrets are redacted, as they are in a record that has been migrated.
        """
        for wording in self._wordings(results, {}, stopped):
            yield wording._replace(fingerprint=redacted_values(wording.fingerprint))

    def keep_keys(self, input_digests: Mapping[str, str] | None) -> None:
        """Keep version 2's keys for saved work, if the job began under that version."""
        if input_digests:
            today = self._description
            given = {x: input_digests[today.digests.of(x)] for x in today.loads}
            self._digests = self._as_in_version_2({}, self._job_id).digests_given(given)

    def inherit(self, legacies: Mapping[Node, Legacy]) -> None:
        """Record the work that version 1 saved for some of the plan's nodes."""
        self._legacies = legacies

    def inherited(self, stage: Stage, bindings: Bindings) -> list[Partial]:
        """Return the partial sums of version 1 that a stage can use."""
        legacy = self._legacies.get(bindings.accumulators[0])
        return (
            converted(legacy, bindings.accumulators[0], stage.stage_ir)
            if legacy
            else []
        )

    def of_array(self, node: Node) -> str:
        """Return the key of an intermediate in scratch storage."""
        legacy = self._legacies.get(node)
        return (legacy and legacy.key) or self._digests.of(node)

    def of_totals(self, stage: Stage, bindings: Bindings) -> str:
        """Return the key of a stage's checkpoints, from its accumulators and labels."""
        stage_ir = stage.stage_ir
        accumulators = [
            (
                self._digests.of(node),
                accumulator.labels,
                accumulator.reduced,
                _parts(accumulator),
            )
            for node, accumulator in zip(
                bindings.accumulators, stage_ir.accumulators, strict=True
            )
        ]
        return f"{accumulators} along {stage_ir.parallel}"

    def _state_keys(self) -> dict[str, Source]:
        return {
            f"the state of input {number}": self._files[load]
            for number, (_, load) in enumerate(self._description.inputs)
            if load in self._files and self._states.is_known(self._files[load])
        }

    def _state_entries(self, known: Mapping[Source, str]) -> Fingerprint:
        return {key: known[source] for key, source in self._state_keys().items()}

    def _former_text(self, recorded: Fingerprint) -> Callable[[Load], str | None]:
        texts = FormerTexts(recorded)
        return lambda load: texts.of(
            self._source_of(load), self._names.fingerprint(load)
        )

    def _former_unwatched(self, recorded: Fingerprint) -> str:
        texts = FormerTexts(recorded)
        return self._inputs.formerly_unwatched(lambda x: texts.of(x, x.fingerprint()))

    def _as_in_version_2(
        self, recorded: Fingerprint, job_id: str | None
    ) -> Description:
        def unknown(_: Node, number: int) -> str:
            return named_by_job_id(number) if job_id else only_in_this_run()

        text = self._former_text(recorded)
        return Description(self._results, text, unknown, self._stand_ins)

    def _reading_of_version_2(self, job: Fingerprint, found: Record) -> Reading:
        recorded, job_id = found.fingerprint, self._job_id
        if not recorded.get("job_id") and self._names.has_lost_a_state():
            job_id = None
        former, today = self._as_in_version_2(recorded, job_id), self._description
        return Reading(
            former.fingerprint(int(job[TARGET]), job_id),
            found.taken_up and redacted_values(found.taken_up),
            {today.digests.of(x): former.digests.of(x) for x in today.loads},
            self._former_unwatched(recorded),
        )

    def _readings_of_version_1(self, found: Record) -> Iterator[Reading]:
        unwatched = self._former_unwatched(found.fingerprint)
        for wording in self._wordings(self._results, found.fingerprint, True):
            each = wording.fingerprint
            yield Reading(each, redacted_values(each), None, unwatched)

    def _wordings(
        self, results: Sequence[Node], recorded: Fingerprint, stopped: bool
    ) -> Iterator[Wording]:
        text = self._former_text(recorded)
        has_lost_a_state = self._names.has_lost_a_state()
        for wording in wordings(results, text, self._job_id, stopped):
            yield wording
            if stopped and has_lost_a_state:
                yield wording._replace(fingerprint=wording.fingerprint | {"job_id": ""})


def _hashing_budgets() -> tuple[int, int]:
    """Return the bytes that a run hashes with ``resume=True``, and without."""
    return states.RESUMABLE_HASHED_BYTES, states.ALWAYS_HASHED_BYTES


def _parts(accumulator: Accumulator) -> list[tuple[str, tuple[int, ...]]]:
    """Describe a state's arrays, without which its packed bytes mean nothing."""
    return [(dtype.str, extra) for dtype, extra in accumulator.parts]
