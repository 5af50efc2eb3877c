"""The node that reduces one axis into the groups that another node names."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from contractile.contraction import Shape
from contractile.ir import grouping
from contractile.ir.labels import Labels, axis_labels
from contractile.ir.ops.base import Describe, Node
from contractile.ir.reducers import Reducer, Variance
from contractile.ir.reducers.base import double_of
from contractile.ir.slice_functions import Parts, SliceFunction

_GROUP = "group"
_ELEMENT_SECONDS, _LABEL_SECONDS, _MOMENTS_SECONDS = 2e-9, 1e-9, 3e-9
_LABEL_BYTES = 64
"""The bytes per label for converting it, and for finding a slice's groups."""


@dataclass(frozen=True, eq=False, repr=False)
class Scatter(Node):
    """A reduction of the first operand's ``axis`` to one value for each group.

    The second operand has the number of a group for each position along that axis. A
    negative number leaves the position out, and an empty group has the value that the
    reducer's empty state gives. The reducer is a variance, or has a ufunc.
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
        values, labels = operands
        grouping.require_below(labels, self.shape[self.axis])
        result = np.empty(self.shape, self.dtype)
        for group in range(self.shape[self.axis]):
            rows = np.moveaxis(values, self.axis, -1)[..., labels == group]
            reduce = self.reducer.evaluate if rows.size else self.reducer.in_one_update
            np.moveaxis(result, self.axis, 0)[group] = reduce(rows, self.dtype)
        return result

    def text(self, operands: Sequence[str]) -> str:
        values, labels = operands
        return (
            f"{self.reducer.full_name} of {values} along axis {self.axis} by {labels}"
        )

    def labels(self) -> Labels:
        values = axis_labels(self.ndim)
        size = dict(zip(values, self.operands[0].shape, strict=True))
        size[_GROUP] = self.shape[self.axis]
        output = (*values[: self.axis], _GROUP, *values[self.axis + 1 :])
        return Labels((values, (values[self.axis],)), output, size, (_GROUP,))

    @property
    def points(self) -> int:
        return max(self.size, self.operands[0].size)

    def value_of_nothing(self) -> Any:
        nothing = np.empty(0, self.operands[0].dtype)
        return self.reducer.in_one_update(nothing, self.dtype)

    def slice_function(self) -> SliceFunction:
        return GroupUpdate(self.axis, self.reducer, self.operands[0].dtype)


def scatter(
    values: Node, labels: Node, size: int, axis: int, reducer: Reducer, dtype: np.dtype
) -> Node:
    """Make a reduction of ``axis`` to ``size`` groups, whose result has this dtype."""
    if not (isinstance(reducer, Variance) or reducer.ufunc(values.dtype)):
        raise NotImplementedError(f"{reducer.full_name} cannot reduce into groups")
    shape = (*values.shape[:axis], size, *values.shape[axis + 1 :])
    return Scatter(shape, dtype, (values, labels), axis, reducer)


@dataclass(frozen=True)
class GroupUpdate(SliceFunction):
    """Adds a slice's rows to the states of their groups."""

    axis: int
    how: Reducer
    values_dtype: np.dtype

    @property
    def name(self) -> str:
        return f"{self.how.full_name} by group"

    @property
    def reducer(self) -> Reducer:
        return self.how

    @property
    def ufunc(self) -> np.ufunc | None:
        """The ufunc that updates the state, or None for a variance."""
        return self.how.ufunc(self.values_dtype)

    def parts(self, dtype: np.dtype) -> Parts:
        if self.how.adds and dtype.kind in "fc":  # A group's sum is a running one.
            return ((double_of(dtype), ()),)
        return self.how.parts(self.values_dtype, dtype)

    def workspace_bytes(self, shapes: Sequence[Shape]) -> int:
        values, (rows,), state = shapes
        size, width = state[self.axis], prod(values) // rows
        rows = min(rows, _block_rows(size))
        wide = double_of(self.values_dtype).itemsize
        # A copy of the rows, without those that have negative labels.
        nbytes = rows * (width * self.values_dtype.itemsize + _LABEL_BYTES)
        # Two pieces' indices and converted values, and the offsets within a row.
        nbytes += 2 * max(width, grouping.PIECE) * (wide + 16)
        if self.ufunc:
            return nbytes + (size * width * wide if size <= rows else 0)
        # A variance holds deviations, means and masks for the rows. For their groups,
        # it holds two states of three arrays, and what merging those takes.
        per_group = 6 * wide + self.how.merge_bytes(self.values_dtype)
        nbytes += size * np.dtype(np.intp).itemsize  # To renumber the groups.
        return nbytes + width * (rows * (2 * wide + 2) + min(rows, size) * per_group)

    def seconds(self, shapes: Sequence[Shape], each: float = _ELEMENT_SECONDS) -> float:
        """Estimate one call's time, if scattering an element takes ``each`` seconds."""
        each = each if self.ufunc else 2 * each + _MOMENTS_SECONDS
        return prod(shapes[0]) * each + prod(shapes[1]) * _LABEL_SECONDS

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
        values, labels = operands[0].swapaxes(self.axis, 0), operands[1]
        tables = [part.swapaxes(self.axis, 0) for part in state]
        grouping.require_below(labels, len(tables[0]))
        for start in range(0, len(labels), rows := _block_rows(len(tables[0]))):
            block = slice(start, start + rows)
            numbers = labels[block].astype(np.intp, copy=False)
            self._update(tables, numbers, values[block], scatter_rows)

    def _update(
        self,
        tables: Sequence[np.ndarray],
        labels: np.ndarray,
        values: np.ndarray,
        scatter_rows: grouping.ScatterRows,
    ) -> None:
        """Update the tables in a time that the rows bound, however many groups."""
        few_groups = len(tables[0]) <= len(labels)
        if few_groups:  # Columns that repeat, as those of a count do, are reduced once.
            values = values[:, *(slice(None if x else 1) for x in values.strides[1:])]
        if labels.min() < 0:
            values, labels = values[labels >= 0], labels[labels >= 0]
        if few_groups:
            self._merge_into(tables, labels, values, scatter_rows)
        elif self.ufunc:
            scatter_rows(self.ufunc, tables[0], labels, values)
        elif len(labels):
            met, labels = grouping.renumbered(labels, len(tables[0]))
            rows = [table[met] for table in tables]
            self._merge_into(rows, labels, values, scatter_rows)
            for table, updated in zip(tables, rows, strict=True):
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
        if self.ufunc:
            scatter_rows(self.ufunc, own[0], labels, values)
        else:
            grouping.moments(own, labels, values, self.how.skip_nan, scatter_rows)
        if shape != tables[0].shape:
            own = [np.broadcast_to(part, tables[0].shape) for part in own]
        self.how.merge(tables, own)


def _block_rows(groups: int) -> int:
    """Return the most rows to reduce by themselves, enough to repay merging them."""
    return max(2**16, 16 * groups)
