"""How slices lie in memory, as far as that decides what a kernel costs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from contractile.kernels.processor import CROSSED_ELEMENT, SCATTER, reach
from contractile.recipe import Axes

Lengths = Sequence[int]


class Lying(NamedTuple):
    """Describes a slice's layout in memory. Labels of length 1 are left out."""

    runs: tuple[Axes, ...]
    """Its labels from slowest to fastest, grouped where they merge into one axis."""
    unit: bool
    """Whether the fastest label steps from one element to the next."""

    @property
    def term(self) -> Axes:
        """Its labels from slowest to fastest."""
        return sum(self.runs, ())


def volume(term: Axes, lengths: Lengths) -> int:
    total = 1
    for label in term:
        total *= lengths[label]
    return total


def lying(order: Axes, lengths: Lengths, held: Lengths) -> Lying:
    """Describe a slice of ``lengths`` out of a dense array of the lengths ``held``."""
    runs: list[Axes] = []
    joined = False
    for label in order:
        length = lengths[label]
        if length > 1:
            if joined and length >= held[label]:
                runs[-1] += (label,)
            else:
                runs.append((label,))
            joined = True
        elif held[label] > 1:
            joined = False
    return Lying(tuple(runs), joined or not runs)


def inner_loop(
    arrays: Sequence[Lying], lengths: Lengths, item: int
) -> tuple[int, float]:
    """Describe the inner loop that runs along the largest of the arrays.

    Returns its length, and the seconds for each element that it loses on the arrays
    that it does not read in order.
    """
    terms = [array.term for array in arrays]
    sizes = [volume(term, lengths) for term in terms]
    runs = arrays[sizes.index(max(sizes))].runs
    run: Axes = runs[-1] if runs else ()
    lost = 0.0
    for array, term, size in zip(arrays, terms, sizes, strict=True):
        if run and run[-1] in term:
            theirs = next(each for each in array.runs if run[-1] in each)
            run = common_end(run, theirs[: theirs.index(run[-1]) + 1])
            if run[-1] != term[-1] or not array.unit:
                lost += CROSSED_ELEMENT + 32 * reach(size * item)
        elif run:
            met = [n for n, label in enumerate(run) if label in term]
            run = run[met[-1] + 1 :] if met else run
    return volume(run, lengths), lost


def common_end(one: Axes, other: Axes) -> Axes:
    """Return the longest common suffix of two sequences of labels."""
    count = 0
    while count < min(len(one), len(other)) and one[-count - 1] == other[-count - 1]:
        count += 1
    return one[len(one) - count :]


def scatter(array: Lying, sides: Lengths, width: int) -> float:
    """Return how much slower a slice is to bring into cache than a contiguous one."""
    run = volume(array.runs[-1], sides) if array.runs and array.unit else 1
    return 1 + SCATTER / (run * width)
