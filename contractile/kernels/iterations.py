"""A task's loops over slices, most of whose iterations a command buffer replays.

Along a label, the iterations between the first and a short last one differ only in
where their arrays lie. So one of them is captured, and native code does the others. A
whole panel is captured too, and serves for later panels of its shape.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import pairwise

from contractile.kernels.command_buffers import Recorder
from contractile.recipe import Box, Cut, even_length

# A capture may be invalidated by chance, as where two slices of one array coincide.
_ATTEMPTS = 3

Anchors = Mapping[int, tuple[int, Hashable]]
"""For each register, its value at the corner of a box, and its strides."""


class Iterations:
    """Loops over slices, updating ``here``. Nothing is replayed without a recorder."""

    def __init__(self, here: Box, recorder: Recorder | None) -> None:
        self._here, self._recorder = here, recorder

    def each(self, cuts: Sequence[Cut], box: Box, work: Callable[[], None]) -> None:
        """Call ``work`` on each slice of a part of the iteration space."""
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
            done, first = 0, run is runs[0]
            while done < len(run):
                here[label] = run[done], min(run[done] + length, run.stop)
                if recorder is None or not first <= done <= min(_ATTEMPTS, full - 2):
                    self._nest(inner, work)
                else:
                    with recorder.capture() as capture:
                        self._nest(inner, work)
                    if capture.whole:
                        strides = capture.strides.items()
                        moves = {n: x.get(label, 0) * length for n, x in strides}
                        recorder.replay(capture, moves, full - done)
                        done = full - 1
                done += 1
        return None

    def whole(
        self,
        cuts: Sequence[Cut],
        box: Box,
        work: Callable[[], None],
        manner: Hashable,
        anchors: Callable[[], Anchors | None],
    ) -> None:
        """Run `each`, or replay an earlier run with the same shape and ``manner``."""
        if (recorder := self._recorder) is None:
            return self.each(cuts, box, work)
        key = manner, *(_shape(cut, *box[cut.label]) for cut in cuts)
        if key in recorder.saved and (now := anchors()) is not None:
            capture, then = recorder.saved[key]
            if all(now[n][1] == then[n][1] for n in capture.strides):
                moves = {n: now[n][0] - then[n][0] for n in capture.strides}
                return recorder.replay(capture, moves, 2)
        with recorder.capture() as capture:
            self.each(cuts, box, work)
        if capture.whole and (now := anchors()) is not None:
            recorder.saved[key] = capture, now
        return None


def _runs(cut: Cut, start: int, stop: int) -> Iterator[range]:
    """Yield the starts of even slices between one edge and the next."""
    inside = cut.edges[bisect_right(cut.edges, start) : bisect_left(cut.edges, stop)]
    for low, high in pairwise((start, *inside, stop)):
        yield range(low, high, even_length(high - low, cut.length))


def _shape(cut: Cut, start: int, stop: int) -> Hashable:
    return tuple([run.stop - start for run in _runs(cut, start, stop)])
