"""The ways to read a pairwise product as a stack of matrix products.

A side of a matrix may join several labels if they lie next to each other in memory.
Copying an array lets any labels be joined, so larger matrices cost more copies.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from contractile.kernels.slice_layouts import Lying, common_end
from contractile.recipe import Axes, Matrices


class Stacks(NamedTuple):
    """One way to read two factors and their result as stacks of matrices."""

    matrices: Matrices
    copied: tuple[bool, ...]
    runs: tuple[Axes, ...]
    """For each array, the labels of one inner loop of its copy, or of a view's run."""
    transposed: tuple[bool, ...]


@lru_cache(4096)
def stackings(a: Lying, b: Lying, c: Lying) -> tuple[Stacks, ...]:
    """Return the largest matrices for each choice of arrays to copy, in ``c = a @ b``.

    There are none if nothing is summed.
    """
    arrays = (a, b, c)
    terms = [array.term for array in arrays]
    in_a, in_b, in_c = map(set, terms)
    inner = in_a & in_b - in_c
    if not inner:
        return ()
    sides = (
        ((0, 2), in_a & in_c - in_b),
        ((1, 2), in_b & in_c - in_a),
        ((0, 1), inner),
    )
    groups = [_groups(arrays, terms, pair, labels) for pair, labels in sides]
    found: dict[Matrices, Stacks] = {}
    for copied in product((False, True), repeat=3):
        choices = [
            each[copied[first], copied[second]]
            for each, ((first, second), _) in zip(groups, sides, strict=True)
        ]
        for rows, columns, summed in product(*choices):
            if len(summed) < len(inner):
                continue
            held = ((rows, summed), (summed, columns), (rows, columns))
            viewed = [_is_view(x, *pair) for x, pair in zip(arrays, held, strict=True)]
            if all(map(max, viewed, copied)):
                loops = tuple(x for x in terms[2] if x not in rows + columns)
                matrices = Matrices(loops, rows, columns, summed)
                if matrices not in found:
                    found[matrices] = _stacks(matrices, arrays, held, viewed)
                if all(viewed) and len(loops) == len(in_a & in_b & in_c):
                    return (found[matrices],)  # No copy could give larger ones.
    return tuple(found.values())


def _groups(
    arrays: Sequence[Lying],
    terms: list[Axes],
    pair: tuple[int, int],
    labels: set[int],
) -> dict[tuple[bool, bool], list[Axes]]:
    """Return the candidates for a matrix side, by which of its arrays are copied."""
    first, second = (_pieces(arrays[n].runs, labels) for n in pair)
    after = {run[n]: run[n + 1] for run in second for n in range(len(run) - 1)}
    both: list[Axes] = []
    for run in first:
        both.append(run[:1])
        for label in run[1:]:
            if after.get(both[-1][-1]) == label:
                both[-1] += (label,)
            else:
                both.append((label,))
    orders = (tuple(x for x in terms[n] if x in labels) for n in pair)
    return {
        (False, False): both or [()],
        (False, True): first or [()],
        (True, False): second or [()],
        (True, True): list(dict.fromkeys(orders)),
    }


def _pieces(runs: tuple[Axes, ...], labels: set[int]) -> list[Axes]:
    pieces: list[Axes] = []
    for run in runs:
        for n, label in enumerate(run):
            if label in labels and n and run[n - 1] in labels:
                pieces[-1] += (label,)
            elif label in labels:
                pieces.append((label,))
    return pieces


def _is_view(array: Lying, first: Axes, second: Axes) -> bool:
    for side in (first, second):
        if len(side) > 1:
            run = next(run for run in array.runs if side[0] in run)
            start = run.index(side[0])
            if run[start : start + len(side)] != side:
                return False
    if not first or not second:
        return True
    return array.unit and array.runs[-1][-1] in (first[-1], second[-1])


def _stacks(
    matrices: Matrices,
    arrays: Sequence[Lying],
    held: Sequence[tuple[Axes, Axes]],
    viewed: list[bool],
) -> Stacks:
    runs, transposed = [], []
    for array, (first, second), view in zip(arrays, held, viewed, strict=True):
        term = array.term
        speed = [max(map(term.index, side), default=-1) for side in (first, second)]
        laid = second + first if speed[0] > speed[1] else first + second
        run = common_end(laid, array.runs[-1]) if laid and array.unit else ()
        transposed.append(not run)
        if view and run and len(run) == len(laid):  # The matrices follow each other.
            run = array.runs[-1]
        runs.append(run if run or view else laid[-1:])
    copied = tuple(not view for view in viewed)
    return Stacks(matrices, copied, tuple(runs), tuple(transposed))
