"""The node that joins arrays along an axis."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from contractile.ir.indices import (
    Index,
    Part,
    Positions,
    as_index,
)
from contractile.ir.ops.base import Describe, Node
from contractile.ir.ops.map import cast

MOST_PIECES = 64
"""The most pieces into which a rewrite takes a join apart."""


@dataclass(frozen=True, eq=False, repr=False)
class Concat(Node):
    """Operands of the node's own dtype, side by side."""

    axis: int

    is_virtual_source = True
    may_hold_data = False
    recompute_limit = 16

    def facts(self) -> Hashable:
        return self.axis

    def digest_facts(self, describe: Describe) -> Any:
        return "concat", self.axis

    def evaluate(self, *operands: np.ndarray) -> Any:
        return np.concatenate(operands, self.axis)

    def text(self, operands: Sequence[str]) -> str:
        return f"concat({', '.join(operands)}) along axis {self.axis}"

    @cached_property
    def is_sparse(self) -> bool:
        beneath = (x.operands[0] if x.is_view else x for x in self.operands)
        matrices = self.ndim == 2 and all(x.ndim == 2 for x in beneath)
        return matrices and all(x.is_sparse for x in self.operands)

    @property
    def edges(self) -> list[int]:
        """Where each operand starts along the axis, and then where the last ends."""
        return list(accumulate((x.shape[self.axis] for x in self.operands), initial=0))

    def can_compute_part(self, part: Part) -> bool:
        if isinstance(index := part[self.axis], range):
            return index.step > 0
        changes = int(np.count_nonzero(np.diff(self._owners(index))))
        return changes < min(MOST_PIECES, len(self.operands))

    def operand_parts(self, part: Part) -> list[tuple[Node, Part]]:
        before, after = part[: self.axis], part[self.axis + 1 :]
        return [
            (self.operands[n], (*before, as_index(local), *after))
            for n, local in self._runs(part[self.axis])
        ]

    def part_from(self, part: Part, operands: Sequence[Node]) -> Node:
        return concat(operands, self.axis)

    def _runs(self, index: Index) -> list[tuple[int, Any]]:
        """Split an index into runs: an operand's number, and positions within it."""
        edges = self.edges
        runs: list[tuple[int, Any]] = []
        if isinstance(index, range):
            for n, span in enumerate(pairwise(edges)):
                first, last = (len(range(index.start, x, index.step)) for x in span)
                if run := index[first:last]:
                    start, stop = run.start - edges[n], run.stop - edges[n]
                    runs.append((n, range(start, stop, run.step)))
            return runs
        owners = self._owners(index)
        changes = (np.flatnonzero(np.diff(owners)) + 1).tolist()
        for first, last in pairwise([0, *changes, len(index)]):
            n = int(owners[first])
            runs.append((n, index.indices[first:last] - edges[n]))
        return runs

    def _owners(self, index: Positions) -> np.ndarray:
        """Return the number of the operand in which each position lies."""
        return np.searchsorted(self.edges, index.indices, "right") - 1


def concat(nodes: Sequence[Node], axis: int) -> Node:
    dtype = np.result_type(*{x.dtype for x in nodes})
    parts = [x for x in nodes if x.shape[axis]] or [nodes[0]]
    if len(parts) == 1:
        return cast(parts[0], dtype)
    shape = list(parts[0].shape)
    shape[axis] = sum(x.shape[axis] for x in parts)
    return Concat(tuple(shape), dtype, tuple(cast(x, dtype) for x in parts), axis)
