"""Labels, which describe an operation as a nest of loops, as einsum's subscripts do."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from contractile.contraction import Label, Term

UNIT = "1"
"""The label of an operand's axis of length 1 that broadcasts."""


class Labels(NamedTuple):
    """A label for each axis of an operation's operands and of its result.

    Each label has one of three roles: it is parallel, reduced or whole.
    """

    inputs: tuple[Term, ...]
    output: Term
    size: Mapping[Label, int]
    whole: Term = ()
    """The labels that cannot be split: the operation needs all of each at once."""

    @property
    def parallel(self) -> Term:
        """The labels along which parts of the result can be computed separately."""
        return tuple(x for x in self.output if x not in self.whole)

    @property
    def reduced(self) -> Term:
        """The labels that can be split if the partial results are then merged."""
        others = {*self.output, *self.whole, UNIT}
        return tuple(x for x in self.size if x not in others)


@cache
def axis_labels(rank: int) -> Term:
    """Return the default labels for the axes of an array."""
    letters = "ijklmnpqrs"
    return tuple(letters[n] if n < len(letters) else f"x{n}" for n in range(rank))
