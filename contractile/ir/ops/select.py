"""The node for what a mask picks, whose length depends on the data."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from contractile.ir.indices import (
    Part,
)
from contractile.ir.labels import Labels, axis_labels
from contractile.ir.ops.base import Describe, Node


@dataclass(frozen=True, eq=False, repr=False)
class Select(Node):
    """The values or positions where a mask is true, in C order.

    The operands are the mask and, for ``values``, an array of the same shape. The
    node's shape is the largest that the result may have, so no other node reads it.
    """

    form: Literal["values", "argwhere", "flat"] | int
    """A number stands for that one of the arrays of ``np.nonzero``, and "flat" for
    ``np.flatnonzero``."""

    has_labels = True
    reduces = True
    has_known_shape = False
    may_hold_data = False

    def facts(self) -> Hashable:
        return self.form

    def digest_facts(self, describe: Describe) -> Any:
        return "select", self.form

    def evaluate(self, *operands: np.ndarray) -> Any:
        mask = operands[0]
        if self.form == "values":
            return operands[1][mask]
        if self.form == "flat":
            return np.flatnonzero(mask)
        places = np.argwhere(mask)
        return places if self.form == "argwhere" else places[:, self.form]

    def text(self, operands: Sequence[str]) -> str:
        if self.form == "values":
            return f"select {operands[1]} where {operands[0]}"
        if self.form == "flat":
            return f"flatnonzero({operands[0]})"
        if self.form == "argwhere":
            return f"argwhere({operands[0]})"
        return f"nonzero({operands[0]})[{self.form}]"

    def labels(self) -> Labels:
        shape = self.operands[0].shape
        labels = axis_labels(len(shape))
        size = dict(zip(labels, shape, strict=True))
        return Labels((labels,) * len(self.operands), (), size)

    def can_compute_part(self, part: Part) -> bool:
        return False
