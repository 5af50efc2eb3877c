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
_NUMPY_TILE, _NUMPY_SUM = 8, 2e-9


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
    """A stack's matrices take turns. Two factors with the same axes need none."""
    (a, b), sizes = link.terms, link.sizes
    seconds = link.points * rates.multiply_add(link.dtype)
    if set(a) == set(b):
        return seconds + prod(sizes[: link.rank]) * _NUMPY_SUM
    stack = {x for x in a if x in b and x < link.rank}
    m, n = (volume(tuple(set(x) - set(y)), sizes) for x, y in ((a, b), (b, a)))
    if not stack and min(m, n) > 1 and max(m, n) < _NUMPY_TILE:
        seconds *= _NUMPY_TILE**2 / (m * n)  # It is one tile, on one thread.
    elif not stack:
        seconds /= threads
    elif link.rank < len(sizes):
        locks = link.dtype.kind == "c" and min(m, n) > 1
        each = rates.LOCKING_BLAS_CALL if locks else _NUMPY_MATRIX
        seconds += volume(tuple(stack), sizes) * each
    return seconds + sum(_numpys_copy(link, x, stack) for x in (a, b))


def _numpys_copy(link: Link, term: Axes, stack: set[int]) -> float:
    """Of a factor that is no stack of matrices as it lies."""
    summed = [n for n, x in enumerate(term) if x >= link.rank]
    stacked = [n for n, x in enumerate(term) if x in stack]
    element = max(link.dtype.itemsize * _NUMPY_NEW_BYTE, 2 * rates.TRANSPOSE_ELEMENT)
    seconds = volume(term, link.sizes) * element
    if stack & set(term[-1:]):
        return 2 * seconds
    if _lie_apart(stacked) or (_lie_apart(summed) and not _is_with_a_vector(link)):
        return seconds
    if summed and not stack and summed[-1] < len(term) - 1:  # A loop would do too.
        return min(seconds, volume(term[: summed[0]], link.sizes) * _NUMPY_MATRIX)
    return 0.0


def _lie_apart(places: list[int]) -> bool:
    return any(m - n > 1 for n, m in pairwise(places))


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
