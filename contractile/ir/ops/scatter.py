"""The node that reduces axes into the groups that another node names."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from contractile.contraction import Shape
from contractile.ir import grouping
from contractile.ir.indices import Part
from contractile.ir.labels import Labels, axis_labels
from contractile.ir.ops.base import Describe, Node
from contractile.ir.reducers import Mean, Reducer, Variance
from contractile.ir.reducers.base import double_of
from contractile.ir.slice_functions import Parts, SliceFunction

MOST_UNCUT_GROUPS = 2**15
"""One column of so many groups fits in any task, so their axis is never cut."""

_GROUP = "group"
_LABEL_SECONDS, _MASK_SECONDS, _MOMENTS_SECONDS = 1e-9, 1e-9, 5e-9
_SORTED_ELEMENT_SECONDS, _SORTED_LABEL_SECONDS = 1e-8, 6e-8
_LABEL_BYTES = 40
"""The bytes per label for converting it, and for finding its group in a slice."""
_BLOCK_ROWS = 2**15
"""The most rows that NumPy reduces at once."""
_ROWS_PER_MERGE = 8
"""From so many rows for each group, a block repays tables of its own."""


@dataclass(frozen=True, eq=False, repr=False)
class Scatter(Node):
    """A reduction of some of the first operand's axes to one value for each group.

    The second operand has the shape of those axes, which begin at ``axis``. It holds
    the number of each position's group, as a whole number of any real dtype. A negative
    number leaves the position out, and an empty group has the value that the reducer's
    empty state gives.

    A tile that has only some of the groups goes through all the rows, and passes over
    those of other groups.
    """

    axis: int
    reducer: Reducer

    has_labels = True
    reduces = True
    may_hold_data = False

    def facts(self) -> Hashable:
        return self.axis, self.reducer

    def digest_facts(self, describe: Describe) -> Any:
        return "scatter", self.axis, *self.reducer.digest_facts()

    def evaluate(self, *operands: np.ndarray) -> Any:
        values, labels = grouping.as_rows(operands[0], operands[1], self.axis)
        grouping.require_below(labels, self.shape[self.axis])
        result = np.empty(self.shape, self.dtype)
        for group in range(self.shape[self.axis]):
            (positions,) = np.nonzero(labels == group)
            rows = np.moveaxis(values[positions], 0, -1)
            if self.reducer.needs_indices or not rows.size:
                value = self.reducer.in_one_update(rows, self.dtype, positions)
            else:
                value = self.reducer.evaluate(rows, self.dtype)
            np.moveaxis(result, self.axis, 0)[group] = value
        return result

    def text(self, operands: Sequence[str]) -> str:
        values, labels = operands
        return (
            f"{self.reducer.full_name} of {values} along axis {self.axis} by {labels}"
        )

    def labels(self) -> Labels:
        (values, labels), axis = self.operands, self.axis
        names, after = axis_labels(values.ndim), axis + labels.ndim
        size = dict(zip(names, values.shape, strict=True))
        size[_GROUP] = self.shape[axis]
        output = (*names[:axis], _GROUP, *names[after:])
        whole = (_GROUP,) if size[_GROUP] <= MOST_UNCUT_GROUPS else ()
        return Labels((names, names[axis:after]), output, size, whole)

    def can_compute_part(self, part: Part) -> bool:
        # Fewer groups would have other numbers.
        all_groups = part[self.axis] == range(self.shape[self.axis])
        return all_groups and super().can_compute_part(part)

    @property
    def points(self) -> int:
        return max(self.size, self.operands[0].size)

    def value_of_nothing(self) -> Any:
        nothing = np.empty(0, self.operands[0].dtype)
        return self.reducer.in_one_update(nothing, self.dtype)

    def slice_function(self) -> SliceFunction:
        values, labels = self.operands
        count = np.promote_types(np.int16, np.min_scalar_type(-labels.size - 1))
        size = self.shape[self.axis]
        return GroupUpdate(self.axis, self.reducer, values.dtype, size, count)


def scatter(
    values: Node, labels: Node, size: int, axis: int, reducer: Reducer, dtype: np.dtype
) -> Node:
    """Make a reduction to ``size`` groups, whose result has this dtype.

    The labels have at least one axis, and lie along the values' axes from ``axis`` on.
    """
    if reducer.extra or (reducer.needs_indices and labels.ndim > 1):
        raise NotImplementedError(f"{reducer.full_name} cannot reduce into such groups")
    shape = (*values.shape[:axis], size, *values.shape[axis + labels.ndim :])
    return Scatter(shape, dtype, (values, labels), axis, reducer)


@dataclass(frozen=True)
class GroupUpdate(SliceFunction):
    """Adds a slice's rows to the states of their groups."""

    axis: int
    how: Reducer
    values_dtype: np.dtype
    size: int
    """The number of all groups, of which a slice may have only some."""
    count_dtype: np.dtype
    """A narrow dtype that can count all the rows."""
    first_group: int = 0
    first_row: int = 0

    @property
    def name(self) -> str:
        return f"{self.how.full_name} by group"

    @property
    def reducer(self) -> Reducer:
        return self.how

    @property
    def counted_axis(self) -> int:
        return self.axis

    def starting_at(self, starts: Sequence[Shape]) -> GroupUpdate:
        _, labels, state = starts
        return replace(self, first_group=state[self.axis], first_row=labels[0])

    def parts(self, dtype: np.dtype) -> Parts:
        if self.how.adds and dtype.kind in "fc":  # A group's sum is a running one.
            return ((double_of(dtype), ()),)
        parts = self.how.parts(self.values_dtype, dtype)
        if isinstance(self.how, Mean):
            return (self.count_dtype, ()), *parts[1:]
        return parts

    @property
    def sorts(self) -> bool:
        """Whether the reducer must be given the rows of each group together."""
        scatters = isinstance(self.how, Mean | Variance)
        return not scatters and self.how.ufunc(self.values_dtype) is None

    def workspace_bytes(self, shapes: Sequence[Shape]) -> int:
        values, labels, state = shapes
        size, width = state[self.axis], prod(values) // prod(labels)
        rows, itemsize = (
            min(prod(labels), _BLOCK_ROWS),
            self.values_dtype.itemsize,
        )
        wide = double_of(self.values_dtype).itemsize
        # A copy of the rows, without those of other groups.
        nbytes = rows * (width * itemsize + _LABEL_BYTES)
        if len(labels) > 1:  # Making one axis of several may copy the slice.
            nbytes += prod(values) * itemsize + prod(labels) * 8
        # Two pieces' indices and converted values, and the offsets within a row.
        nbytes += 2 * max(width, grouping.PIECE) * (wide + 16)
        own = size * width if size * _ROWS_PER_MERGE <= rows else 0
        if self.how.ufunc(self.values_dtype):
            return nbytes + own * wide
        if isinstance(self.how, Mean):  # The rows without NaN, and where it was.
            nbytes += rows * width * (itemsize + 2) * self.how.skip_nan
            return nbytes + own * (wide + 8)
        # For the groups that it meets, it holds two states of up to three arrays, and
        # what merging those takes. A variance has deviations, means and masks for rows.
        per_group = 6 * wide + self.how.merge_bytes(self.values_dtype)
        per_row = 2 * wide + 2
        if self.sorts:
            per_row = itemsize + self.how.update_bytes(self.values_dtype)
        # Sorting the labels, or renumbering them.
        nbytes += rows * 2 * _LABEL_BYTES + size * np.dtype(np.intp).itemsize
        return nbytes + width * (rows * per_row + min(rows, size) * per_group)

    def seconds(self, shapes: Sequence[Shape], each: float | None = None) -> float:
        """Estimate one call's time.

        ``each`` is the time to scatter an element, if a back end does it in place of
        NumPy.
        """
        values, rows = prod(shapes[0]), prod(shapes[1])
        if self.sorts:
            return values * _SORTED_ELEMENT_SECONDS + rows * _SORTED_LABEL_SECONDS
        if each is None:
            each = grouping.element_seconds(values // rows)
        if isinstance(self.how, Variance):
            each = (2 + self.how.skip_nan) * each + _MOMENTS_SECONDS
        elif isinstance(self.how, Mean):
            each = 2 * each + _MASK_SECONDS * self.how.skip_nan
        return values * each + rows * _LABEL_SECONDS

    def run(
        self,
        operands: Sequence[np.ndarray],
        state: Sequence[np.ndarray],
        add: bool,
        scatter_rows: grouping.ScatterRows = grouping.scatter_rows,
    ) -> None:
        """Update the state. A back end may give a faster form of ``scatter_rows``."""
        if not add:
            self.how.reset(state)
        values, labels = grouping.as_rows(operands[0], operands[1], self.axis)
        tables = [np.moveaxis(part, self.axis, 0) for part in state]
        grouping.require_below(labels, self.size)
        groups = len(tables[0])
        for start in range(0, len(labels), _BLOCK_ROWS):
            block = slice(start, start + _BLOCK_ROWS)
            rows, numbers = values[block], labels[block].astype(np.intp, copy=False)
            kept: Any = slice(None)
            if groups < self.size or numbers.min() < 0:
                numbers = numbers - self.first_group
                kept = np.flatnonzero(numbers.view(np.uintp) < groups)
            if self.sorts:
                positions = np.arange(len(rows))[kept] + (self.first_row + start)
                grouping.sorted_update(
                    self.how, tables, numbers[kept], rows[kept], positions
                )
            else:
                self._update(tables, numbers[kept], rows, kept, scatter_rows)

    def _update(
        self,
        tables: Sequence[np.ndarray],
        labels: np.ndarray,
        rows: np.ndarray,
        kept: Any,
        scatter_rows: grouping.ScatterRows,
    ) -> None:
        """Scatter ``rows[kept]``, in a time that they bound, however many groups."""
        how, groups = self.how, len(tables[0])
        if groups * _ROWS_PER_MERGE <= len(labels):
            # Columns that repeat, as those of a count do, are reduced once.
            rows = rows[:, *(slice(None if x else 1) for x in rows.strides[1:])]
            self._merge_into(tables, labels, rows[kept], scatter_rows)
        elif not isinstance(how, Variance):
            grouping.scatter_into(how, tables, labels, rows[kept], scatter_rows)
        elif len(labels):
            met, labels = grouping.renumbered(labels, groups)
            own = [table[met] for table in tables]
            self._merge_into(own, labels, rows[kept], scatter_rows)
            for table, updated in zip(tables, own, strict=True):
                table[met] = updated

    def _merge_into(
        self,
        tables: Sequence[np.ndarray],
        labels: np.ndarray,
        values: np.ndarray,
        scatter_rows: grouping.ScatterRows,
    ) -> None:
        """Reduce the rows by themselves first, which keeps running sums short."""
        shape = (len(tables[0]), *values.shape[1:])
        own = [np.empty(shape, table.dtype) for table in tables]
        self.how.reset(own)
        if isinstance(self.how, Variance):
            grouping.moments(own, labels, values, self.how.skip_nan, scatter_rows)
        else:
            grouping.scatter_into(self.how, own, labels, values, scatter_rows)
        if shape != tables[0].shape:
            own = [np.broadcast_to(part, tables[0].shape) for part in own]
        self.how.merge(tables, own)
