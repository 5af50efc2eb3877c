"""The description of a tensor contraction, and the types for shapes and labels."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

Label = str
Term = tuple[Label, ...]
Shape = tuple[int, ...]
Region = tuple[tuple[int, int], ...]
"""A rectangular part of an array: ``(start, stop)`` for each axis."""
Chunks = tuple[tuple[int, ...], ...]
"""The lengths of an array's blocks along each axis, as Dask writes them."""
Path = tuple[tuple[int, ...], ...]
"""An order of pairwise steps, written as opt_einsum writes it."""


@dataclass(frozen=True)
class Contraction:
    """States what a contraction computes, but not how.

    A label has one length. An axis of length 1 that broadcasts against a longer
    one therefore carries a label of its own, of length 1. Labels of length 1 may
    stand anywhere, also in the output alone. A label repeated within an input
    takes its diagonal.
    """

    inputs: tuple[Term, ...]
    output: Term
    sizes: tuple[tuple[Label, int], ...]
    dtype: np.dtype
    conjugate: frozenset[int] = frozenset()
    """Positions of the inputs that are conjugated."""
    component: Label | None = None
    """If set, this is the cross product of two inputs along that label.

    Otherwise the inputs are multiplied, and labels not in the output are summed.
    """
    unroll: Label | None = None
    """A label that the caller wants cut up and looped over."""
    batch_limit: int | None = None
    """The most matrices per kernel call; the output's last two labels are a matrix."""

    @cached_property
    def size(self) -> dict[Label, int]:
        return dict(self.sizes)

    @property
    def shape(self) -> Shape:
        return tuple(self.size[label] for label in self.output)

    @property
    def work_dtype(self) -> np.dtype:
        """The dtype of intermediates: half precision is rounded only at the end."""
        return np.dtype("float32") if self.dtype == np.float16 else self.dtype

    def __str__(self) -> str:
        return equation(self.inputs, self.output)


def equation(inputs: tuple[Term, ...], *outputs: Term) -> str:
    """Write terms as subscripts, with spaces if any label is longer than a letter."""
    terms = (*inputs, *outputs)
    gap = " " if any(len(label) > 1 for term in terms for label in term) else ""
    return "->".join(",".join(map(gap.join, side)) for side in (inputs, outputs))
