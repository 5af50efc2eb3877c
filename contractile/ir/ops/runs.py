"""The node for integers that count upwards in runs, which other nodes describe."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from contractile.ir.ops.base import Describe, Node


@dataclass(frozen=True, eq=False, repr=False)
class Runs(Node):
    """A vector of runs of consecutive integers. Only the planner makes this node.

    The operands are two matrices with an entry for each run, in C order: the position
    at which it starts, from 0 upwards, and its first value. The third operand is the
    first column of the starts, by which a reader finds the rows that it needs.
    """

    is_virtual_source = True
    may_hold_data = False

    def facts(self) -> Hashable:
        return None

    def digest_facts(self, describe: Describe) -> Any:
        return "runs"

    def evaluate(self, *operands: np.ndarray) -> Any:
        return counted(operands[0].ravel(), operands[1].ravel(), 0, self.size)

    def text(self, operands: Sequence[str]) -> str:
        return f"runs from {operands[1]} that start at {operands[0]}"


def counted(
    starts: np.ndarray, firsts: np.ndarray, start: int, stop: int
) -> np.ndarray:
    """Return the values at a span of positions, which begins within the runs."""
    lengths = np.diff(np.clip(starts, start, stop), append=stop)
    values = np.repeat(firsts - starts, lengths)
    values += np.arange(start, stop)
    return values
