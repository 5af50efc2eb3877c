"""The node for a slice that a stage takes from one read, together with others."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from contractile.ir.indices import Part, as_array, index_text
from contractile.ir.ops.base import Describe, Node


class Reach(NamedTuple):
    """What some slices need of one axis, all together.

    With a ``step`` they move along it side by side, and begin between ``first`` and
    ``last``. With a step of 0, all their positions lie between those.
    """

    first: int
    last: int
    step: int

    def covered(self, start: int, stop: int) -> tuple[int, int]:
        """Return the span of the axis that holds this span of each slice."""
        return self.first + start * self.step, self.last + (stop - 1) * self.step + 1


@dataclass(frozen=True, eq=False, repr=False)
class SharedSlice(Node):
    """Its operand at an index for each axis. Only a stage's inputs are of this kind."""

    indices: Part
    hull: tuple[Reach, ...]
    """For each axis, the reach of this slice and of those that share its reads."""

    is_virtual_source = True

    def facts(self) -> Hashable:
        return self.indices, self.hull

    def digest_facts(self, describe: Describe) -> Any:
        return "shared slice", list(map(repr, self.indices))

    def evaluate(self, *operands: np.ndarray) -> Any:
        return operands[0][np.ix_(*map(as_array, self.indices))]

    def text(self, operands: Sequence[str]) -> str:
        return f"shared {operands[0]}[{', '.join(map(index_text, self.indices))}]"
