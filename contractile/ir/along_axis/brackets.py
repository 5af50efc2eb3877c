"""Exact quantiles of long rows of floats in two passes, after Munro and Paterson.

The first pass sorts each *block* of a row, and keeps every so many of its values. These
samples give two limits for each quantile, between which it must lie, with only a few
other values. The second pass collects those, and counts the values below them.

Each sample vouches for ``step`` values of its block that are no larger than itself. So
at least ``step * n`` values of the row are at most its n-th smallest sample, and at
most the row's *slack* more than that are below the next one.
"""

from __future__ import annotations

from math import ceil, isqrt, prod
from typing import Any, NamedTuple

import numpy as np

from contractile.ir import Map, astype, build, in_order
from contractile.ir.along_axis.quantiles import RESULT_BYTES, between, ranks_of
from contractile.ir.along_axis.rows import contiguous_rows
from contractile.ir.along_axis.sorts import sort_seconds
from contractile.ir.ops.apply import Apply, Output, apply, costs
from contractile.ir.ops.base import Node
from contractile.ir.ops.candidates import COUNTS, candidates
from contractile.ir.ops.window import window

# The second pass compares each value with the limits of each quantile.
_MOST_QUANTILES = 5
_LEAST_STEP = 16
_EXACT = (
    *(np.add, np.subtract, np.multiply, np.divide, np.square, np.sqrt),
    *(np.negative, np.absolute, np.maximum, np.minimum, np.where, astype),
    *(np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal),
)


class Sampling(NamedTuple):
    """How the rows of a quantile's node are sampled."""

    node: Apply
    axis: int
    """The axis of the rows that is cut into blocks."""
    blocks: int
    step: int

    @property
    def length(self) -> int:
        """The number of values in a row."""
        rows = self.node.operands[0]
        return prod(rows.shape[rows.ndim - self.node.core_ranks[0] :])

    @property
    def block_size(self) -> int:
        side = self.node.operands[0].shape[self.axis]
        return side // self.blocks * (self.length // side)

    @property
    def slack(self) -> int:
        """The values that no sample may vouch for, with those after the last block."""
        return self.length - self.blocks * (self.block_size - self.step + 1)

    @property
    def most_candidates(self) -> int:
        """The most values that can lie between two limits."""
        # Where NaN is left out, the first pass knows a row's length only to the slack.
        # And ranks are computed in the dtype of q.
        skip_nan, q = self.node.call.arguments[4], self.node.operands[1]
        rounding = ceil(8 * self.length * float(np.finfo(q.dtype).eps))
        return (2 + skip_nan) * self.slack + rounding + 2


def sampling_for(node: Apply, axis: int, side: int, room: int) -> Sampling | None:
    """Sample blocks of about this side so that ``room`` bytes hold all candidates, and
    the samples of one row. Return None if that cannot be done, or would be slow."""
    rows, q = node.operands
    if rows.dtype.kind != "f" or q.size > _MOST_QUANTILES or not _is_repeatable(rows):
        return None
    # Blocks of one length must leave fewer positions over than make another.
    length = rows.shape[axis]
    found = Sampling(node, axis, length // (length // ceil(length / side)), 1)
    step = isqrt(found.block_size // (2 * q.size))
    while step >= _LEAST_STEP:
        found = found._replace(step=step)
        if 8 * node.size * found.most_candidates <= room:
            return found if found.length // step * rows.dtype.itemsize <= room else None
        step = step * 3 // 4
    return None


def _is_repeatable(rows: Node) -> bool:
    """Tell whether both passes get the same bits, though their kernels differ, and
    whether the first can do so with no large intermediate."""
    nodes = in_order([rows])
    small = {x for x in nodes if x.reduces and x.size * _LEAST_STEP <= rows.size}
    return all(
        x.call.function in _EXACT if isinstance(x, Map) else x in small or not x.reduces
        for x in in_order([rows], small)
    )


def by_brackets(sampling: Sampling) -> tuple[Node, list[Node]]:
    """Rewrite a quantile, and return it with the nodes that each need a stage."""
    node, axis, count, step = sampling
    (rows, q), (rank, method, skip_nan, dtype) = node.operands, node.call.arguments[2:]
    side, length, loops = rows.shape[axis] // count, sampling.length, rows.ndim - rank
    steps = [side if n == axis else 1 for n in range(rows.ndim)]
    blocks = window(rows, [side], [axis], steps)
    others = [n for n in range(loops, rows.ndim) if n != axis]
    blocks = build.transpose(blocks, [*range(loops), axis, rows.ndim, *others])
    output = Output((sampling.block_size // step,), rows.dtype)
    (samples,) = apply(sorted_samples, [blocks, rank, step], [rank], [output])
    least = 1 if skip_nan else length
    given = [samples, q, method, step, sampling.slack, least, length]
    (limits,) = apply(limits_of, given, [2, 1], [Output((q.size, 2), rows.dtype)])
    found = candidates(rows, rank, limits, sampling.most_candidates)
    given = [found, limits, q, method, least, length, dtype]
    (result,) = apply(bracketed_quantiles, given, [2, 2, 1], node.outputs)
    return result, [samples, limits, found]


# Stored digests hold the names of the functions below.


@costs(workspace=lambda x, *_: x.nbytes, seconds=lambda x, *_: sort_seconds(x) / 2)
def sorted_samples(blocks: np.ndarray, rank: int, step: int) -> np.ndarray:
    values = contiguous_rows(blocks, rank)
    values.sort()
    return values[:, step - 1 :: step].reshape(*blocks.shape[:-rank], -1)


def _limits_bytes(samples: Output, q: Output, *_: Any) -> int:
    rows = prod(samples.shape[:-2])
    return samples.nbytes + samples.size + 2 * rows * q.size * RESULT_BYTES


@costs(workspace=_limits_bytes, seconds=lambda x, *_: 1e-4 + sort_seconds(x))
def limits_of(
    samples: np.ndarray,
    q: np.ndarray,
    method: str,
    step: int,
    slack: int,
    least: int,
    length: int,
) -> np.ndarray:
    """Find the limits, for rows with from ``least`` to ``length`` values beside NaN."""
    values = contiguous_rows(samples, 2)
    values.sort()
    count = values.shape[1] - np.isnan(values).sum(1)
    fewest, most = ((step * count + more).clip(least, length) for more in (0, slack))
    first = (ranks_of(fewest, q, method).low - slack) // step
    places = np.stack([first, ranks_of(most, q, method).high // step], -1)
    rows = np.arange(len(values))[:, None, None]
    limits = values[rows, places.clip(0, values.shape[1] - 1)]
    limits[places >= count[:, None, None]] = np.inf
    limits[places < 0] = -np.inf
    return limits.reshape(*samples.shape[:-2], len(q), 2)


@costs(
    workspace=lambda found, limits, *_: limits.size * RESULT_BYTES,
    seconds=lambda found, limits, *_: 1e-4 + 1e-8 * limits.size,
)
def bracketed_quantiles(
    found: np.ndarray,
    limits: np.ndarray,
    q: np.ndarray,
    method: str,
    least: int,
    length: int,
    dtype: np.dtype,
) -> np.ndarray:
    """Finish the search. A row with fewer than ``least`` values gives NaN."""
    below, missing = (found[..., n].astype(np.intp) for n in range(COUNTS))
    present, values = length - missing[..., 0], found[..., COUNTS:]
    (low, high), room = np.moveaxis(limits, -1, 0), values.shape[-1]

    def at(rank: np.ndarray) -> np.ndarray:
        place = rank - below
        value = np.take_along_axis(values, place.clip(0, room - 1)[..., None], -1)
        value = np.minimum(value[..., 0].astype(limits.dtype), high)
        return np.select([place < 0, place < room], [low, value], high)

    ranks = ranks_of(present, q, method)
    result = between(at(ranks.low), at(ranks.high), ranks, method, dtype)
    result[present < least] = np.nan
    return result
