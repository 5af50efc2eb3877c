"""The base class of reducers, which states what each must provide."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import numpy as np

from contractile.contraction import Shape
from contractile.ir.calls import scalar_digest

State = Sequence[np.ndarray]
"""The arrays that hold what a reduction has seen so far."""
Parts = tuple[tuple[np.dtype, Shape], ...]
"""The dtype of each array of a state, and the axes that it has after the kept ones."""

INDEX = np.dtype(np.int64)
NO_INDEX = np.iinfo(np.int64).max
"""The index in a state that has seen no value. Every real index comes before it."""


def double_of(dtype: np.dtype) -> np.dtype:
    """Return the real or complex dtype of at least double precision for this one."""
    return np.promote_types(dtype, np.float64)


@dataclass(frozen=True)
class Reducer:
    """A way to reduce values that allows any split into parts, merged in any order.

    A reducer is a frozen dataclass whose fields are its parameters. It must define
    ``name``, ``parts``, ``identity``, ``update``, ``merge`` and ``finish``. That is all
    it needs to run in tiles, on a cluster and across a stop: the kernels call these
    methods on blocks that fit in cache, with NumPy's warnings off.
    """

    name: ClassVar[str]
    """Identifies the reducer in stored digests, so it is unique and never changes."""
    adds: ClassVar[bool] = False
    """Whether the state is one array of sums, which may be added to in place, kept in
    a wider dtype, and started as zeros."""
    casts_values: ClassVar[bool] = False
    """Whether the values are first cast to the result's dtype."""
    needs_indices: ClassVar[bool] = False
    """Whether ``update`` needs the position of each value."""

    skip_nan = False
    """Whether NaN is left out. A reducer that offers the choice makes this a field."""

    @property
    def extra(self) -> Shape:
        """The length of the axis, if any, that the result has after the kept axes."""
        return ()

    def parts(self, values: np.dtype, result: np.dtype) -> Parts:
        """Describe the state's arrays, given the dtypes of the values and the result.

        Checkpoints store the state, so its form never changes.
        """
        raise self._missing("parts")

    def identity(self, dtype: np.dtype) -> tuple[Any, ...]:
        """Return the value of each array in a state that has seen nothing.

        ``dtype`` is that of the first array.
        """
        raise self._missing("identity")

    def update(self, state: State, rows: np.ndarray, indices: Any) -> None:
        """Reduce the last axis of ``rows`` into ``state``, in place.

        The state has the other axes of the rows, of which there is at least one. The
        rows must not be written to. ``indices`` is None unless ``needs_indices``. Then
        it gives the position of each column in C order over all the reduced axes, and
        rises along the row.
        """
        raise self._missing("update")

    def merge(self, state: State, other: State) -> None:
        """Merge ``other`` into ``state``, in place. Both have at least one axis."""
        raise self._missing("merge")

    def finish(self, state: State) -> np.ndarray:
        """Return a state's final values, which the caller casts to the result's dtype.

        The state must not be written to.
        """
        raise self._missing("finish")

    def _missing(self, method: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} does not define {method}")

    def update_bytes(self, dtype: np.dtype) -> int:
        """Return the most that ``update`` allocates for each value of this dtype.

        The memory promise rests on this and on ``merge_bytes``. The default allows for
        three temporary arrays in double precision.
        """
        return 3 * double_of(dtype).itemsize

    def merge_bytes(self, dtype: np.dtype) -> int:
        """Return the most that a method allocates for each element of the state."""
        return 12 * double_of(dtype).itemsize

    def starting_seconds(self, length: int) -> float:
        """Return the time that ``length`` values take longer in a new state than in one
        that has seen many. Each task that shares a reduction spends it on each row."""
        return 0.0

    def ufunc(self, dtype: np.dtype) -> np.ufunc | None:
        """Return the ufunc that updates and merges a state of one array, if any does.

        ``dtype`` is that of the result or of the state's first array.
        """
        return None

    def needs_finish(self, dtype: np.dtype) -> bool:
        """Return False if ``finish`` only returns the state's last array."""
        return self.ufunc(dtype) is None

    def reset(self, state: State) -> None:
        """Fill a state with the identity."""
        for part, value in zip(state, self.identity(state[0].dtype), strict=True):
            part[...] = value

    def evaluate(self, rows: np.ndarray, dtype: np.dtype) -> Any:
        """Reduce the last axis of a whole array. This defines the reducer for tests."""
        return self.in_one_update(rows, dtype)

    def in_one_update(
        self, rows: np.ndarray, dtype: np.dtype, indices: np.ndarray | None = None
    ) -> np.ndarray:
        """Reduce the last axis of a whole array by this reducer's own methods.

        ``indices`` are the positions of its columns, by default 0, 1 and so on.
        """
        kept, length = (1, *rows.shape[:-1]), rows.shape[-1]
        parts = self.parts(rows.dtype, dtype)
        state = [np.empty(kept + extra, part_dtype) for part_dtype, extra in parts]
        self.reset(state)
        with np.errstate(all="ignore"):
            if length:
                indices = np.arange(length) if indices is None else indices
                self.update(state, rows[None], indices if self.needs_indices else None)
            return self.finish(state).astype(dtype)[0, ...]

    @property
    def full_name(self) -> str:
        """The name as NumPy would spell it, such as ``nanmax``."""
        return f"nan{self.name}" if self.skip_nan else self.name

    def digest_facts(self) -> tuple[Any, ...]:
        """Return the name and the parameters, as stopped jobs have them in digests.

        Every reducer has places for ``skip_nan``, ``ddof`` and ``k``.
        """
        given = {field.name: getattr(self, field.name) for field in fields(self)}
        skip_nan, ddof = given.pop("skip_nan", False), float(given.pop("ddof", 0))
        k = given.pop("k", 0)
        others = [(key, scalar_digest(value)) for key, value in given.items()]
        return self.name, skip_nan, ddof, k, *others


@dataclass(frozen=True)
class UfuncReducer(Reducer):
    """A reducer whose state is its result, into which ``ufunc`` combines the values.

    A subclass defines ``name``, ``ufunc`` and ``identity``.
    """

    def parts(self, values: np.dtype, result: np.dtype) -> Parts:
        return ((values, ()),)

    def update(self, state: State, rows: np.ndarray, indices: Any) -> None:
        ufunc: Any = self.ufunc(state[0].dtype)
        ufunc(state[0], ufunc.reduce(rows, -1, state[0].dtype), out=state[0])

    def merge(self, state: State, other: State) -> None:
        ufunc: Any = self.ufunc(state[0].dtype)
        ufunc(state[0], other[0], out=state[0])

    def finish(self, state: State) -> np.ndarray:
        return state[0]
