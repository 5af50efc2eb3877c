"""A task's loops over slices, most of whose turns are played from a command buffer.

Along a label, the turns between the first and a short last one differ only in where
their arrays lie. So one of them is recorded, and compiled code does the others. A
whole box is recorded too, and serves for later boxes of its shape.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import pairwise

from contractile.kernels.command_buffers import Recorder
from contractile.recipe import Box, Cut, even_length

# A take may be spoilt by chance, as where two slices of one array coincide.
_ATTEMPTS = 3

Anchors = Mapping[int, tuple[int, Hashable]]
"""For each register, its value at the corner of a box, and its strides."""


class Iterations:
    """Moves ``here``. Without a recorder, Python takes every turn."""

    def __init__(self, here: Box, recorder: Recorder | None) -> None:
        self._here, self._recorder = here, recorder

    def each(self, cuts: Sequence[Cut], box: Box, work: Callable[[], None]) -> None:
        """Do the work on each slice of a box."""
        loops = []
        for cut in cuts:
            start, stop = self._here[cut.label] = box[cut.label]
            runs = list(_runs(cut, start, stop))
            if len(runs) > 1 or len(runs[0]) > 1:
                loops.append((cut.label, runs))
        self._nest(loops, work)

    def _nest(
        self, loops: Sequence[tuple[str, list[range]]], work: Callable[[], None]
    ) -> None:
        if not loops:
            return work()
        ((label, runs), *inner), here, recorder = loops, self._here, self._recorder
        for run in runs:
            length, full = run.step, (run.stop - run.start) // run.step
            turn, first = 0, run is runs[0]
            while turn < len(run):
                here[label] = run[turn], min(run[turn] + length, run.stop)
                if recorder is None or not first <= turn <= min(_ATTEMPTS, full - 2):
                    self._nest(inner, work)
                else:
                    with recorder.take() as take:
                        self._nest(inner, work)
                    if take.whole:
                        strides = take.strides.items()
                        moves = {n: x.get(label, 0) * length for n, x in strides}
                        recorder.repeat(take, moves, full - turn)
                        turn = full - 1
                turn += 1
        return None

    def whole(
        self,
        cuts: Sequence[Cut],
        box: Box,
        work: Callable[[], None],
        manner: Hashable,
        anchors: Callable[[], Anchors | None],
    ) -> None:
        """As ``each``, for work that begins afresh and is alike if its manner is."""
        if (recorder := self._recorder) is None:
            return self.each(cuts, box, work)
        key = manner, *(_shape(cut, *box[cut.label]) for cut in cuts)
        if key in recorder.saved and (now := anchors()) is not None:
            take, then = recorder.saved[key]
            if all(now[n][1] == then[n][1] for n in take.strides):
                moves = {n: now[n][0] - then[n][0] for n in take.strides}
                return recorder.repeat(take, moves, 2)
        with recorder.take() as take:
            self.each(cuts, box, work)
        if take.whole and (now := anchors()) is not None:
            recorder.saved[key] = take, now
        return None


def _runs(cut: Cut, start: int, stop: int) -> Iterator[range]:
    """The starts of even slices between one edge and the next."""
    inside = cut.edges[bisect_right(cut.edges, start) : bisect_left(cut.edges, stop)]
    for low, high in pairwise((start, *inside, stop)):
        yield range(low, high, even_length(high - low, cut.length))


def _shape(cut: Cut, start: int, stop: int) -> Hashable:
    return tuple([run.stop - start for run in _runs(cut, start, stop)])
