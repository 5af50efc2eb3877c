"""The rule that every kind of output obeys.

An output appears only if all of it was computed from inputs that did not change, and
on the way nothing is overwritten that the job reads or that another target holds.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from contractile.storage.base import Source
from contractile.storage.checks import explained
from contractile.storage.input_changes import Inputs
from contractile.storage.older import NO_OTHERS, Older
from contractile.storage.outputs.output import Output
from contractile.storage.places import Place, lies_in
from contractile.storage.places.listings import Listings
from contractile.storage.scratch import Scratch


def check_targets(outputs: Sequence[Output], sources: Iterable[Source]) -> None:
    """Refuse outputs that would overwrite a known input, each other, or other data.

    Variables of one file or group are joined, to be published by the first of them.
    """
    sources = list(sources)
    for number, output in enumerate(outputs):
        if any(map(output.touches, sources)):
            raise ValueError(f"store: cannot write {output}, which the result reads")
        for other in outputs[:number]:
            if output.join(other):
                break
            if str(other) == str(output):
                raise ValueError(f"store: {output} is the target of two arrays")
            if output.overlaps(other):
                raise ValueError(
                    f"store: the targets {other} and {output} overlap, so writing one "
                    "would destroy the other"
                )
    for output in outputs:
        output.check_nothing_else_lost()


@contextlib.contextmanager
def publishing(
    outputs: Sequence[Output],
    fingerprints: Sequence[dict[str, str]],
    inputs: Inputs,
    scratch_folder: Place,
    older: Older = NO_OTHERS,
    listings: Listings | None = None,
) -> Iterator[Scratch]:
    """Open the outputs, for the body to write all that their journals lack.

    The body gets scratch storage in ``scratch_folder``, which lasts as the work does.
    ``listings`` are those that were in use when the outputs were made.
    """
    first, listings = outputs[0], listings or Listings()
    _check_scratch(Scratch(scratch_folder, "any"), outputs, inputs)
    with contextlib.ExitStack() as stack:
        with listings.in_use():
            for output, fingerprint in zip(outputs, fingerprints, strict=True):
                output.open(fingerprint, inputs.unwatched(), older)
                stack.callback(output.close)
        # Results that share a stage save their running totals in one journal.
        for readers in {x.readers for x in outputs if x.readers is not None}:
            for output in outputs:
                output.restrict(readers)
        scratch = Scratch(scratch_folder, first.attempt, first.is_new)
        scratch.check_private()
        scratch.before_use = partial(first.use_scratch, scratch.folder)
        if not first.is_new:
            scratch.before_use()
        try:
            yield scratch
        except BaseException:
            # If the inputs cannot be reached now, the next run will look at them.
            with contextlib.suppress(OSError, ValueError):
                _judge_work(outputs, inputs, scratch)
            _stop(outputs, scratch)
            raise
        if source := _judge_work(outputs, inputs, scratch):
            raise OSError(
                f"store: {source} has changed during the job, so the result may mix "
                "old and new values, and has been discarded"
            )
        if source := inputs.changed():
            _stop(outputs, scratch)
            raise OSError(
                f"store: {source} has changed during the job. Put it back and pass "
                "resume=True, or pass overwrite=True, without resume, to start again"
            )
        scratch.remove()
        listings.forget()
        with listings.in_use():
            _commit(outputs)


def _check_scratch(scratch: Scratch, outputs: Sequence[Output], inputs: Inputs) -> None:
    read = [location for x in inputs.sources for location in x.locations()]
    for location in (*read, *map(str, outputs)):
        if lies_in(str(scratch.folder), location):
            raise ValueError(
                f"store: scratch storage cannot lie in {location}, which the job "
                "reads or writes"
            )
    scratch.check()


def _judge_work(
    outputs: Sequence[Output], inputs: Inputs, scratch: Scratch
) -> Source | None:
    """Discard the work if an input has changed unnoticed, and tell which."""
    source = inputs.spoilt()
    for output in outputs:
        if source is None:
            output.vouch()
        else:
            output.discard()
    if source is not None:
        scratch.remove()
    return source


def _stop(outputs: Sequence[Output], scratch: Scratch) -> None:
    keep = True
    with contextlib.suppress(OSError), explained(f"read {scratch.folder}"):
        keep = scratch.has_work()  # Its store may be what has stopped the job.
    if not keep:
        scratch.remove()
    for output in outputs:
        output.close(keep=keep)


def _commit(outputs: Sequence[Output]) -> None:
    """Seal all outputs before publishing any, as the first may replace an input."""
    for output in outputs:
        if output.assemble is not None:
            output.assemble()
    # Such outputs replace nothing now, so a later run could still compute the rest.
    at_once = all(output.is_in_objects for output in outputs)
    for output in reversed(outputs):  # Each variable before the first of its file.
        output.seal(at_once)
    for output in outputs:
        output.publish()
    for output in outputs:
        output.commit()
