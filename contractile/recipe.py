"""The planner's instructions to the kernels.

Terms here are bare: they name each label once, and no label of length 1.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Literal

import numpy as np
from threadpoolctl import get_cached_controller

from contractile.contraction import Label, Term

Kernel = Literal["matmul", "tiny", "loop", "cross", "skipna", "sparse"]
Box = dict[Label, tuple[int, int]]
"""A part of a contraction's work: ``(start, stop)`` for each label."""

_PAGE, _CACHE_LINE = 4096, 64
_AVX512 = ("SkylakeX", "Cooperlake", "SapphireRapids")


@dataclass(frozen=True)
class Matrices:
    """How a pairwise step is read as a stack of matrix products."""

    loops: Term
    rows: Term
    columns: Term
    inner: Term


@dataclass(frozen=True)
class Step:
    """One kernel call on a slice."""

    kernel: Kernel
    slots: tuple[int, ...]
    """Its inputs. The operands are numbered first, then the steps' results."""
    result: Term
    matrices: Matrices | None = None


@dataclass(frozen=True)
class Cut:
    """How the loop over slices divides one label."""

    label: Label
    length: int
    edges: tuple[int, ...] = ()
    """Positions that no slice crosses, so that it is a view of one chunk."""


@dataclass(frozen=True)
class Recipe:
    """A loop over slices, and the steps to run on each."""

    terms: tuple[Term, ...]
    steps: tuple[Step, ...]
    cuts: tuple[Cut, ...]
    """One for each label, outermost loop first."""
    casts: tuple[np.dtype, ...]
    """The dtype that each operand is rounded to before anything else."""
    dtype: np.dtype
    conjugate: frozenset[int] = frozenset()
    twins: tuple[int, ...] = ()
    """For each operand, the first that is the same array."""
    component: Label | None = None
    compiled: bool = False

    @property
    def output(self) -> Term:
        return self.steps[-1].result

    @property
    def writes_rows(self) -> bool:
        """Whether the output's last label is, alone, one side of a matrix."""
        groups = self.steps[-1].matrices if self.steps else None
        if groups is None or not (groups.rows and groups.columns):
            return False
        return self.output[-1:] in (groups.rows, groups.columns)


@cache
def has_direct_kernel() -> bool:
    """Whether BLAS multiplies small matrices without first rearranging them.

    On AVX-512, OpenBLAS does so for real products of up to a million points.
    """
    libraries = get_cached_controller().select(internal_api="openblas").info()
    return any(library["architecture"] in _AVX512 for library in libraries)


def strip_height(inner: int, columns: int, dtype: np.dtype) -> int:
    """The rows of a tall matrix to multiply at once by a small one; 0 for all.

    Strips bring a product within reach of the direct kernel, which saves 10 to 40%.
    Without that kernel they would cost up to a fifth more.
    """
    height = min(256, 10**6 // (inner * columns) // 16 * 16)
    suits = dtype.char in "fd" and 1 < columns <= 128 and height >= 32
    return height if suits and has_direct_kernel() else 0


def worth_copying(small: int, tall: int) -> bool:
    """Whether strips repay a dense copy of the small matrices, by their elements."""
    return 8 * small <= tall


def padded_row(length: int, dtype: np.dtype) -> int:
    """The elements to set aside for each row of a matrix that BLAS writes.

    Rows a whole number of pages apart share their lines of the cache, which costs a
    product 2 to 5%.
    """
    crowded = length > 0 and length * dtype.itemsize % _PAGE == 0
    return length + crowded * _CACHE_LINE // dtype.itemsize


def with_padding(nbytes: int) -> int:
    """The most that such a matrix takes."""
    return nbytes + nbytes * _CACHE_LINE // _PAGE
