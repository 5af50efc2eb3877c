"""The first block of a truncated SVD: its width, and the search's memory."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from contractile.api.array import Array
from contractile.api.linalg.passes import WORTH_PLANNING, Passes
from contractile.driver import TooLargeError
from contractile.ir.reducers.base import double_of
from contractile.partition import amount

# The search's own arrays take up to the first share of the budget if they can, and
# never more than the second.
_USUAL_SHARE, _MOST_SHARE = 0.4, 0.8
# The blocks that a pass and the algebra after it hold beside the basis, in double
# precision, and the fewest and the most blocks of the basis itself.
_TEMPORARY_BLOCKS, FEWEST_BLOCKS, _MOST_BLOCKS = 5, 3, 8
# The matrices, square in the basis's columns, that finding Ritz pairs takes.
_SQUARES = 7
# A block twice as wide saves about a quarter of the passes. So it is taken if a pass
# then takes less than so many times as long.
_WORTH_WIDENING = 1.15


class Start(NamedTuple):
    block: np.ndarray
    capacity: int
    """The most columns that the basis may have."""
    held: int
    """The bytes of all the search's arrays, which the passes cannot use."""


def random_start(matrix: Array, k: int, seed: int, budget: int) -> Start:
    """Draw a block for a tall matrix, with spare columns that speed up convergence."""
    lanes = 16 if matrix.dtype == np.float32 else 8
    width = -(-(k + max(6, k // 4)) // lanes) * lanes
    start = _start(matrix, width, seed, budget)
    if start.held > _MOST_SHARE * budget:
        raise TooLargeError(
            f"truncated_svd: for k={k} and a shorter side of {matrix.shape[1]:,} its "
            f"vectors take {amount(start.held, 'B')}, too much of the budget of "
            f"{amount(budget, 'B')}: lower k, or raise memory="
        )
    return start


def widened(start: Start, matrix: Array, seed: int, budget: int) -> Start:
    """Double the block's width if a pass is mostly reading or making the matrix."""
    length, width = start.block.shape
    if 2 * width * _MOST_BLOCKS > length or 2 * start.held > _USUAL_SHARE * budget:
        return start
    seconds = Passes(matrix, budget - start.held, False).later_seconds(start.block)
    if seconds < WORTH_PLANNING:
        return start
    wider = _start(matrix, 2 * width, seed, budget)
    slower = Passes(matrix, budget - wider.held, False).later_seconds(wider.block)
    return wider if slower < _WORTH_WIDENING * seconds else start


def _start(matrix: Array, width: int, seed: int, budget: int) -> Start:
    """Draw a block, and give the basis as many more as fit."""
    length, itemsize = matrix.shape[1], double_of(matrix.dtype).itemsize
    width = min(width, length)
    for count in range(_MOST_BLOCKS, FEWEST_BLOCKS - 1, -1):
        columns = min(length, count * width)
        values = length * (columns + _TEMPORARY_BLOCKS * width) + _SQUARES * columns**2
        if (held := values * itemsize) <= _USUAL_SHARE * budget:
            break
    # A block that will be refused is not drawn.
    shape = (length, width) if held <= budget else (0, 0)
    block = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return Start(block.astype(matrix.dtype, copy=False), columns, held)
