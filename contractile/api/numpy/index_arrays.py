"""Reading and writing through arrays of indices, composed from gathers.

The arrays of an index fall into *groups* that vary along different axes of their common
shape, as those of ``np.ix_`` do. Each group is one gather, from the axes that it
indexes merged into one. An array that only counts, like the rows in
``x[np.arange(n), labels]``, becomes a slice and an axis that the gather shares.

A write is a gather too: each position of the array takes the last value that is written
to it, or else keeps its own. So no plan can change which of several writes wins.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from math import inf, prod
from typing import NamedTuple

import numpy as np

from contractile.api.numpy.handlers import node_of
from contractile.api.numpy.index_items import IndexArray, ParsedIndex, basic_view
from contractile.api.numpy.last_writes import LONGEST_ROW, last_writes
from contractile.contraction import Shape
from contractile.dask_interop.snapshots import LARGEST_COPY
from contractile.ir import Load, Node, build, in_order
from contractile.ir.indices import as_range, as_slice, is_rising
from contractile.ir.ops.gather import checked_positions, gather, gather_along
from contractile.worker.ranges import RangeSource


class _Own(NamedTuple):
    """The label of an axis of the arrays' common shape. A view's axis is its number."""

    axis: int


class _Labelled(NamedTuple):
    """A node with a label for each axis. Those of length 1 may be left out."""

    node: Node
    labels: tuple[Hashable, ...]

    def along(self, labels: Sequence[Hashable]) -> Node:
        """View the node with an axis for each label, of length 1 where it has none."""
        size = dict(zip(self.labels, self.node.shape, strict=True))
        places = [labels.index(x) if size[x] != 1 else None for x in self.labels]
        return build.move(self.node, places, tuple(size.get(x, 1) for x in labels))


@dataclass(frozen=True)
class _Group:
    arrays: tuple[IndexArray, ...]
    """Those that are looked up. Their values have the rank of the common shape."""
    shared: dict[int, tuple[_Own, range]]
    """The label and the range of each view's axis that an array only counts along."""

    @property
    def axes(self) -> list[int]:
        return [axis for x in self.arrays for axis in x.axes]

    @property
    def labels(self) -> list[_Own]:
        """The axes along which the positions vary."""
        return sorted({label for x in self.arrays for label in _varying(x)})

    @property
    def unshared(self) -> list[_Own]:
        shared = [label for label, _ in self.shared.values()]
        return [label for label in self.labels if label not in shared]


class Indexing:
    """An index that has arrays, ready to read or write an array of a given shape."""

    def __init__(self, node: Node, index: ParsedIndex, writing: bool = False) -> None:
        self._index, self._lengths = index, basic_view(node, index.basic).shape
        rank = len(index.shape)
        arrays = [_with_rank(x, rank) for x in index.arrays]
        indexed = [axis for x in arrays for axis in x.axes]
        kept = [n for n in range(len(self._lengths)) if n not in indexed]
        own = list(map(_Own, range(rank)))
        self._labels = [*kept[: index.place], *own, *kept[index.place :]]
        self._size: dict[Hashable, int] = dict(enumerate(self._lengths))
        self._size |= zip(own, index.shape, strict=True)
        self.shape: Shape = tuple(self._size[x] for x in self._labels)
        """That of the values which are read or written."""
        longest = LONGEST_ROW if writing else inf
        parts = _connected(arrays) if prod(self.shape) else []
        self._groups = [self._group(x, longest) for x in parts]
        shared = {n: x for group in self._groups for n, x in group.shared.items()}
        self._view_labels = tuple(
            shared[n][0] if n in shared else n for n in range(len(self._lengths))
        )
        basic = list(index.basic)
        with_axes = [n for n, x in enumerate(basic) if not isinstance(x, int)]
        for axis, (_, places) in shared.items():
            basic[with_axes[axis]] = as_slice(places)
        self.basic = tuple(basic)
        """The index of the view that `read` and `written` take."""

    def read(self, view: Node) -> Node:
        if not self._groups:
            return build.view(view, (), self.shape)
        found = _Labelled(view, self._view_labels)
        for group in self._groups:
            positions = self._positions(group, checked=False)
            first = group.arrays[0]
            rising = first.rising and len(group.arrays) == 1
            found = _looked_up(
                found, group.axes, positions, group.labels, first.named_axis, rising
            )
        return found.along(self._labels)

    def written(self, view: Node, values: Node) -> Node:
        """Return the view with new values, which have the rank of `shape`."""
        new, is_written = _without_units(values, self._labels), None
        for group in self._groups:
            last = self._last_writes(group)
            here = build.elementwise(np.greater_equal, last.along(self._view_labels), 0)
            if is_written is not None:
                here = build.elementwise(np.logical_and, is_written, here)
            is_written = here
            if any(label in new.labels for label in group.unshared):
                new = self._repeated(new, group.unshared)
                # Where nothing is written, -1 takes a value that is not used.
                new = _looked_up(new, group.unshared, last.node, last.labels)
        if is_written is None:
            return view
        chosen = new.along(self._view_labels)
        return build.elementwise(np.where, is_written, chosen, view)

    def _group(self, arrays: list[IndexArray], longest: float) -> _Group:
        """Find the arrays that only count. They are kept if the others would then look
        up several positions at once, in a row of more than ``longest``."""
        others, shared = list[IndexArray](), dict[int, tuple[_Own, range]]()
        for each in arrays:
            labels, places = _varying(each), None
            is_new = len(labels) == 1 and all(
                labels[0] != x for x, _ in shared.values()
            )
            if len(arrays) > 1 and len(each.axes) == 1 and is_new:
                places = _counted(each.values, self._lengths[each.axes[0]])
            if places is None:
                others.append(each)
            else:
                shared[each.axes[0]] = labels[0], places
        group = _Group(tuple(others), shared)
        count = prod(self._size[x] for x in group.unshared)
        length = prod(self._lengths[n] for n in group.axes)
        fits = count == 1 or max(count, length) <= longest
        return group if fits else _Group(tuple(arrays), {})

    def _positions(self, group: _Group, checked: bool) -> np.ndarray | Node:
        """Return the group's indices into its merged axes, with an axis for each of its
        labels. If they are ``checked``, none is negative or out of range."""
        shape = tuple(self._size[x] for x in group.labels)
        lengths = [prod(self._lengths[n] for n in x.axes) for x in group.arrays]
        given = [x.values for x in group.arrays]
        if len(given) == 1 and not checked:
            return _reshaped(given[0], shape)
        if all(isinstance(x, np.ndarray) for x in given):
            signed = [np.asarray(x, np.intp) for x in given]
            return np.reshape(np.ravel_multi_index(signed, lengths, "wrap"), shape)
        flat = None
        for each, length in zip(group.arrays, lengths, strict=True):
            places = checked_positions(_as_node(each.values), length, each.named_axis)
            if flat is not None:
                start = build.elementwise(np.multiply, flat, length)
                places = build.elementwise(np.add, start, places)
            flat = places
        assert flat is not None
        return build.reshape(flat, shape)

    def _last_writes(self, group: _Group) -> _Labelled:
        """For each position of the group's axes, find the last index that names it."""
        positions, own = self._positions(group, checked=True), group.unshared
        shared = [label for label in group.labels if label not in own]
        if shared:
            labelled = _Labelled(_as_node(positions), tuple(group.labels))
            positions = labelled.along([*shared, *own])
        rows = tuple(self._size[x] for x in shared)
        lengths = tuple(self._lengths[n] for n in group.axes)
        flat = _reshaped(positions, (*rows, prod(self._size[x] for x in own)))
        last = build.reshape(last_writes(flat, prod(lengths)), rows + lengths)
        return _without_units(last, [*shared, *group.axes])

    def _repeated(self, values: _Labelled, labels: Sequence[_Own]) -> _Labelled:
        """Broadcast values along those of the labels that they lack."""
        all_labels = (*(x for x in labels if x not in values.labels), *values.labels)
        shape = tuple(self._size[x] for x in all_labels)
        return _Labelled(build.broadcast_to(values.node, shape), all_labels)


def _looked_up(
    table: _Labelled,
    merged: Sequence[Hashable],
    positions: np.ndarray | Node,
    labels: Sequence[Hashable],
    named_axis: int = 0,
    rising: bool = False,
) -> _Labelled:
    """Gather from a table's ``merged`` axes. The positions have axes with ``labels``,
    which are shared if the table has them too."""
    axis = min(map(table.labels.index, merged))
    before = table.labels[:axis]
    after = tuple(x for x in table.labels[axis:] if x not in merged)
    node = table.along([*before, *merged, *after])
    ahead, behind = node.shape[:axis], node.shape[axis + len(merged) :]
    length = prod(node.shape[axis : axis + len(merged)])
    own = tuple(x for x in labels if x not in table.labels)
    if len(own) == len(labels):
        node = build.reshape(node, (*ahead, length, *behind))
        node = _taken(node, positions, axis, named_axis, rising)
        return _Labelled(node, (*before, *own, *after))
    own = own or (object(),)
    result = (*before, *own, *after)
    node = build.reshape(node, (*ahead, length, *[1] * (len(own) - 1), *behind))
    indices = _Labelled(_as_node(positions), tuple(labels)).along(result)
    return _Labelled(gather_along(node, indices, axis, named_axis), result)


def _taken(
    table: Node, positions: np.ndarray | Node, axis: int, named_axis: int, rising: bool
) -> Node:
    """Make ``np.take``. Known positions give a view, which lets the planner compute
    only those, unless they are too many to copy."""
    if isinstance(positions, Node):
        rising = rising or _follows_order(positions)
        return gather(table, positions, axis, named_axis, rising)
    length = table.shape[axis]
    index: build.Index | None = _counted(positions, length)
    if index is None and positions.size * 8 > LARGEST_COPY["all"]:
        rising = rising or (positions.ndim == 1 and is_rising(positions))
        return gather(table, node_of(positions), axis, named_axis, rising)
    if index is None:
        index = build.as_index(positions.reshape(-1).astype(np.int64) % length)
    lengths = enumerate(table.shape)
    view = build.take(table, [index if n == axis else range(x) for n, x in lengths])
    shape = (*table.shape[:axis], *positions.shape, *table.shape[axis + 1 :])
    return view if shape == view.shape else build.reshape(view, shape)


def _follows_order(indices: Node) -> bool:
    """Tell whether indices are arithmetic on ascending integers, as those of a repeat,
    a roll or a mask are. Neighbours then mostly choose neighbours."""
    scaled, found = set[Node](), False
    for node in in_order([indices]):
        function = node.function_call and node.function_call.function
        if function is np.multiply or scaled.intersection(node.operands):
            scaled.add(node)
        if isinstance(node, Load) and node.size > 1:
            if not (found := getattr(node.origin, "ascends", False)):
                return False
        elif node.reduces or (function is np.remainder and node in scaled):
            return False
    return found


def _counted(values: np.ndarray | Node, length: int) -> range | None:
    """Return the range that a vector of indices counts through, if that is known."""
    if max(values.shape, default=1) != values.size:
        return None
    if isinstance(values, np.ndarray):
        return as_range(values.reshape(-1), length)
    load = values.operands[0] if values.only_moves_axes else values
    if not (isinstance(load, Load) and isinstance(load.origin, RangeSource)):
        return None
    places = load.origin.values
    inside = places.start >= 0 and places.stop <= length
    return places if inside and load.size == values.size else None


def _connected(arrays: Sequence[IndexArray]) -> list[list[IndexArray]]:
    """Divide arrays into the smallest sets that vary along no axis in common."""
    found: list[tuple[set[_Own], list[IndexArray]]] = []
    for each in arrays:
        labels = set(_varying(each))
        met = [x for x in found if x[0] & labels]
        found = [x for x in found if not x[0] & labels]
        members = sorted([each, *(y for _, x in met for y in x)], key=lambda x: x.axes)
        found.append((labels.union(*(x for x, _ in met)), members))
    return [members for _, members in found]


def _varying(array: IndexArray) -> list[_Own]:
    return [_Own(n) for n, length in enumerate(array.values.shape) if length != 1]


def _with_rank(array: IndexArray, rank: int) -> IndexArray:
    shape = (1,) * (rank - array.values.ndim) + array.values.shape
    return replace(array, values=_reshaped(array.values, shape))


def _without_units(node: Node, labels: Sequence[Hashable]) -> _Labelled:
    long = tuple(x for x, n in zip(labels, node.shape, strict=True) if n != 1)
    return _Labelled(_Labelled(node, tuple(labels)).along(long), long)


def _reshaped(values: np.ndarray | Node, shape: Shape) -> np.ndarray | Node:
    if isinstance(values, Node):
        return build.reshape(values, shape)
    return values.reshape(shape)


def _as_node(values: np.ndarray | Node) -> Node:
    return values if isinstance(values, Node) else node_of(values)
