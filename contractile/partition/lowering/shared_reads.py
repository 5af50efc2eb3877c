"""Lets a stage read once for several slices of one stored array.

Columns of a file of short rows each cost a whole pass, and so do the shifted slices of
a stencil. If they move through the array side by side, one panel holds the box around
them all, their *hull*, and each is a view of it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import inf, prod
from typing import NamedTuple

from contractile.contraction import Label
from contractile.ir import Node, View, build
from contractile.ir.indices import Index, Part
from contractile.ir.ops.shared_slice import Reach, SharedSlice
from contractile.partition.lowering.loop_nest import LoopNestBuilder
from contractile.partition.lowering.stage_builder import Bindings
from contractile.partition.lowering.stage_ir import Input, Share, StageIR
from contractile.partition.request import Layout
from contractile.partition.virtual.base import read_unit
from contractile.partition.virtual.slices import span_of

# The hull of a single position may have so many bytes, or those of a chunk.
_MOST_HULL_BYTES = 2**18
# Sharing must bring the time of reading down to this part, since it ends streaming.
_LEAST_GAIN = 0.75


class _Slice(NamedTuple):
    slot: int
    indices: Part
    labels: tuple[Label | None, ...]
    """For each axis, the one label of the stage along which it is always read."""
    seconds: float
    """The time to read it alone."""


def with_shared_reads(
    stage_ir: StageIR, bindings: Bindings, layout: Callable[[Node], Layout]
) -> tuple[StageIR, Bindings]:
    """Replace the inputs that gain by sharing their reads."""
    of_array: dict[Node, list[int]] = defaultdict(list)
    for slot, node in enumerate(bindings.inputs):
        of_array[node.operands[0] if isinstance(node, View) else node].append(slot)
    arrays = [x for x, slots in of_array.items() if slots[1:] and _suits(layout(x))]
    if not arrays:
        return stage_ir, bindings
    nest_builder = LoopNestBuilder(stage_ir)
    inputs, nodes = list(stage_ir.inputs), list(bindings.inputs)
    for array in arrays:
        slices = [_slice(n, nodes[n], nest_builder) for n in of_array[array]]
        for group in _Grouping(array, layout).groups(slices):
            hull = _hull(group)
            along = tuple(n for n, reach in enumerate(hull) if reach.step)
            copies = sum(_copied_share(x.indices, hull) for x in group)
            share = Share(min(x.slot for x in group), along, copies)
            for slot, indices, *_ in group:
                shape = nodes[slot].shape
                nodes[slot] = SharedSlice(shape, array.dtype, (array,), indices, hull)
                inputs[slot] = Input(shape, layout(nodes[slot]), share)
    return (
        replace(stage_ir, inputs=tuple(inputs)),
        bindings._replace(inputs=tuple(nodes)),
    )


def _suits(layout: Layout) -> bool:
    return layout.home == "stored" and not (layout.halo or layout.scaling)


def _slice(slot: int, node: Node, nest_builder: LoopNestBuilder) -> _Slice:
    each = nest_builder.stage_ir.inputs[slot]
    met: list[set[Label]] = [set() for _ in node.shape]
    for read in (x for x in nest_builder.reads if x.slot == slot):
        for axis, place in zip(each.axes, read.places, strict=True):
            met[axis].add(read.labels[place])
    labels = (x.pop() if len(x) == 1 and x <= nest_builder.box else None for x in met)
    is_view = isinstance(node, View)
    indices = tuple(x.index for x in node.picks) if is_view else node.whole_part  # type: ignore[attr-defined]
    return _Slice(slot, indices, tuple(labels), node.nbytes / each.layout.read_rate)


class _Grouping:
    """Divides the slices of one array into groups that each share their reads."""

    def __init__(self, array: Node, layout: Callable[[Node], Layout]) -> None:
        self._array, self._layout = array, layout
        laid = layout(array)
        self._unit = read_unit(array, laid, {}, laid.gap)

    def groups(self, slices: Sequence[_Slice]) -> list[list[_Slice]]:
        """Put each slice in the first group to whose time it adds little."""
        groups: list[list[_Slice]] = []
        for each in sorted(slices, key=lambda x: -x.seconds):
            if sum(not isinstance(x, range) for x in each.indices) > 1:
                continue
            for group in groups:
                added = self._seconds([*group, each]) - self._seconds(group)
                if added < each.seconds / 2:
                    group.append(each)
                    break
            else:
                groups.append([each])
        return [
            group
            for group in groups
            if self._seconds(group) < _LEAST_GAIN * sum(x.seconds for x in group)
        ]

    def _seconds(self, group: Sequence[_Slice]) -> float:
        """Estimate one pass over a hull. It is infinite if no small panel can be."""
        if len(group) == 1:
            return group[0].seconds
        hull, itemsize = _hull(group), self._array.dtype.itemsize
        least = map(max, self._unit, (x.last + 1 - x.first for x in hull))
        if prod(least) > max(_MOST_HULL_BYTES // itemsize, prod(self._unit)):
            return inf
        pairs = zip(hull, group[0].indices, strict=True)
        box = build.take(self._array, [range(*x.covered(0, len(y))) for x, y in pairs])
        return box.nbytes / self._layout(box).read_rate


def _hull(group: Sequence[_Slice]) -> tuple[Reach, ...]:
    indices = zip(*(x.indices for x in group), strict=True)
    labels = zip(*(x.labels for x in group), strict=True)
    return tuple(map(_reach, indices, labels))


def _reach(indices: Sequence[Index], labels: Sequence[Label | None]) -> Reach:
    spans = list(map(span_of, indices))
    first = min(start for start, _ in spans)
    steps = {x.step if isinstance(x, range) else 0 for x in indices}
    if labels[0] and len(set(labels)) == len(steps) == 1 and min(steps) > 0:
        return Reach(first, max(start for start, _ in spans), min(steps))
    return Reach(first, max(stop for _, stop in spans) - 1, 0)


def _copied_share(indices: Part, hull: Sequence[Reach]) -> float:
    """Return the size of the copy that a slice needs, as a share of the hull's."""
    pairs = zip(indices, hull, strict=True)
    return sum(
        len(x) / (y.last + 1 - y.first) for x, y in pairs if not isinstance(x, range)
    )
