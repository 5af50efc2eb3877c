"""Which of a stage's links are given to generated code."""

from __future__ import annotations

from itertools import pairwise
from math import prod

from contractile.ir import Combiner
from contractile.ir.formula import Formula
from contractile.kernels import exponentials, formulas
from contractile.kernels.generated.stages import is_one_loop
from contractile.partition import rates
from contractile.partition.facts import Machine
from contractile.partition.lowering import volume
from contractile.partition.work import Link, Work
from contractile.recipe import Axes

# What NumPy does in less time is not worth loading the compiler for.
_WORTH_COMPILING_SECONDS = 0.05
_NUMPY_READ_BYTE, _NUMPY_NEW_BYTE, _NUMPY_MATRIX = 6e-11, 2e-10, 1.5e-8
# Mapping a file that the system has cached.
_NUMPY_MAPPED_BYTE = 3e-11
_NUMPY_TILE = 8


def to_compile(work: Work, machine: Machine) -> list[bool]:
    wanted = machine.compiled and _repays_compiling(work, machine)
    return [wanted and _can_compile(link) for link in work.links]


def _repays_compiling(work: Work, machine: Machine) -> bool:
    """By the time that NumPy would take on a fast machine."""
    dense = (x for x in work.inputs if x.layout.home != "sparse")
    seconds = sum(x.nbytes for x in dense) * _NUMPY_READ_BYTE
    if machine.threads > 1 and all(map(_is_with_a_vector, work.links)):
        seconds /= 2
    stored = (x for x in work.inputs if x.layout.streams)
    seconds += sum(x.nbytes for x in stored) * _NUMPY_MAPPED_BYTE
    for link in work.links:
        seconds += prod(link.sizes[: link.rank]) * link.dtype.itemsize * _NUMPY_NEW_BYTE
        if link.formula is not None:
            each = sum(formulas.element_seconds(*x, False) for x in passes_of(link))
            seconds += link.points * each
        elif link.kind == "product":
            seconds += _numpys_product(link, machine.threads * machine.team)
    return seconds > _WORTH_COMPILING_SECONDS / (1 + 4 * work.compiles_inputs)


def _is_with_a_vector(link: Link) -> bool:
    """Whether it is one such product, for which BLAS reads with several threads."""
    summed = set(range(link.rank, len(link.sizes)))
    return link.kind == "product" and summed in map(set, link.terms)


def _numpys_product(link: Link, threads: int) -> float:
    """A stack's matrices take turns. A factor is copied if the stack's axis is its
    last, or if its summed axes lie apart or among others. Two factors with the same
    axes need no matrices."""
    a, b = link.terms
    if set(a) == set(b):
        return link.points * rates.multiply_add(link.dtype)
    stack = {x for x in a if x in b and x < link.rank}

    def copying(term: Axes) -> float:
        summed = [n for n, x in enumerate(term) if x >= link.rank]
        apart = any(m - n > 1 for n, m in pairwise(summed))
        fresh = link.dtype.itemsize * _NUMPY_NEW_BYTE
        seconds = volume(term, link.sizes) * max(fresh, 2 * rates.TRANSPOSE_ELEMENT)
        if (apart and not _is_with_a_vector(link)) or stack & set(term[-1:]):
            return seconds
        if summed and not stack and summed[-1] < len(term) - 1:
            return min(seconds, volume(term[: summed[0]], link.sizes) * _NUMPY_MATRIX)
        return 0.0

    m, n = (volume(tuple(set(x) - set(y)), link.sizes) for x, y in ((a, b), (b, a)))
    seconds = link.points * rates.multiply_add(link.dtype)
    if (
        not stack and min(m, n) > 1 and max(m, n) < _NUMPY_TILE
    ):  # It is one tile, on one thread.
        seconds *= _NUMPY_TILE**2 / (m * n)
    elif not stack:
        seconds /= threads
    if stack and len(stack) < link.rank and link.rank < len(link.sizes):
        seconds += volume(tuple(stack), link.sizes) * _NUMPY_MATRIX
    return seconds + copying(a) + copying(b)


def _can_compile(link: Link) -> bool:
    if link.formula is not None:
        plain = not link.formula.operations and link.combiner is None
        return plain or any(formulas.compiles(*x) for x in passes_of(link))
    return link.kind in ("cross", "product") and link.dtype.char in "fdFD"


def is_whole(link: Link) -> bool:
    """Whether it leaves nothing to NumPy."""
    return link.formula is None or all(is_one_loop(*x) for x in passes_of(link))


def passes_of(link: Link) -> list[tuple[Formula, Combiner | None]]:
    """What the kernels evaluate or fold for a formula's link."""
    assert link.formula is not None
    if link.combiner is None or link.combiner.name != "sumexp":
        return [(link.formula, link.combiner)]
    shifted = exponentials.shifted(link.formula)
    return [(link.formula, exponentials.MAX), (shifted, exponentials.SUM)]
