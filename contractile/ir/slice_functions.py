"""The interface by which a kind of node runs as a NumPy function on slices.

A kind that has labels and a `SliceFunction` needs no code in the planner: it is lowered
to one op, which is fused with its neighbours. A slice may cover any part of a label,
unless the node calls that label whole.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from contractile.contraction import Shape
from contractile.ir.reducers import Parts, Reducer


class SliceFunction(ABC):
    """Computes one slice of a node from slices of its operands.

    A subclass is a frozen dataclass that holds no node, since plans are cached by it
    and tasks carry it to the workers. In the methods, ``shapes`` are those of the
    operands' slices and, last, of the result's.
    """

    @property
    @abstractmethod
    def name(self) -> str:
        """What a plan calls this step."""

    @property
    def advice(self) -> str:
        """What a user can do instead, if the whole labels do not fit the budget."""
        return ""

    @property
    def reducer(self) -> Reducer | None:
        """The reducer that merges partial states and finishes them.

        It may be None only if every label that the result lacks is whole.
        """
        return None

    def starting_at(self, starts: Sequence[Shape]) -> SliceFunction:
        """Return the function for slices that begin at these positions in their nodes.

        Most functions do not depend on where a slice lies.
        """
        return self

    @property
    def counted_axis(self) -> int | None:
        """The result's axis, if any, along which native code is given a slice's start.

        That start is the call's flat index, which a command buffer moves.
        """
        return None

    def parts(self, dtype: np.dtype) -> Parts:
        """Describe the state for a result of this dtype: by default, the result."""
        return ((dtype, ()),)

    @abstractmethod
    def run(
        self, operands: Sequence[np.ndarray], state: Sequence[np.ndarray], add: bool
    ) -> None:
        """Write one slice's work into ``state``.

        Each array has the axes of its node, with any strides. The operands are
        read-only. If there is a reducer and ``add`` is true, the state holds the work
        of earlier slices; otherwise it is uninitialised.
        """

    @abstractmethod
    def workspace_bytes(self, shapes: Sequence[Shape]) -> int:
        """Return the most that one call allocates. The memory promise rests on it."""

    @abstractmethod
    def seconds(self, shapes: Sequence[Shape]) -> float:
        """Estimate the time of one call, by which the planner compares plans."""
