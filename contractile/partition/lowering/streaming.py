"""Chooses the inputs that a task reads slice by slice, straight from their files.

A panel goes through main memory twice more, and needs Python. A slice that a command
buffer reads is still in the cache when it is used.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from math import prod

from contractile.contraction import Label
from contractile.partition.lowering.loop_nest import LoopNest, LoopNestBuilder, LoopOp
from contractile.partition.options import current_options

_MOST_SLICE_BYTES = 2**22
# Each stream keeps its file open in every task that runs.
_MOST_STREAMS = 4


class Streaming:
    def __init__(self, builder: LoopNestBuilder, possible: bool) -> None:
        self._builder, self._inputs = builder, builder.stage_ir.inputs
        # Shorter runs cost more in calls to the system than they save.
        self._least_run = current_options().streamed_run_bytes
        runs = [x.layout.streams * x.layout.dtype.itemsize for x in self._inputs]
        able = [n for n, run in enumerate(runs) if possible and run >= self._least_run]
        able.sort(key=lambda n: -self._inputs[n].nbytes)
        self.slots = frozenset(able[:_MOST_STREAMS])
        """The inputs that stream if their slices suit."""

    def reads(
        self, nest: LoopNest, lengths: Mapping[Label, int], cut: frozenset[Label]
    ) -> list[int]:
        """List the steps of a loop nest whose reads are streamed."""
        if not self.slots:
            return []
        loops = [x for x in self._builder.outer if x in cut]
        found = [(n, x) for n, x in enumerate(nest.items) if x.slot in self.slots]
        counts = Counter(item.slot for _, item in found)
        return [
            n
            for n, item in found
            if counts[item.slot] == 1 and self._suits(item, nest, lengths, loops)
        ]

    def _suits(
        self,
        item: LoopOp,
        nest: LoopNest,
        lengths: Mapping[Label, int],
        loops: list[Label],
    ) -> bool:
        """Tell whether the loops read an input once, in its order, in long runs."""
        labels = [item.labels[axis] for axis in item.order]
        along = [x for x in labels if x in item.depends]
        if not along or along != loops or len(item.places) > item.rank:
            return False
        sides = [lengths[nest.knob[x]] for x in labels]
        layout = self._inputs[item.slot].layout
        width = layout.dtype.itemsize
        run = min(layout.streams, prod(sides[labels.index(along[-1]) :])) * width
        return run >= self._least_run and prod(sides) * width <= _MOST_SLICE_BYTES
