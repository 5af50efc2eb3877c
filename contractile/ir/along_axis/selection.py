"""Exact quantiles of rows of any length, by the passes of ``ops.digit_counts``.

Between passes, a row's *search* is an array of three rows of integers, with a column
for the lower rank of each quantile and then one for each higher rank. They hold the
bits of its key that are known, its rank among the keys that begin so, and the number
of the row's values that are not NaN.
"""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from contractile.ir.along_axis.keys import values_of
from contractile.ir.along_axis.quantiles import RESULT_BYTES, between, ranks_of
from contractile.ir.ops.apply import Apply, Output, apply, costs
from contractile.ir.ops.base import Node
from contractile.ir.ops.digit_counts import digit_counts

_SEARCH = np.dtype(np.uint64)


def by_selection(node: Apply, bits: int) -> tuple[Node, list[Node]]:
    """Rewrite an ``Apply`` of ``quantile`` as passes that find up to so many bits each.

    Return it with the nodes that each need a stage of their own.
    """
    (rows, q), (rank, method, skip_nan, dtype) = node.operands, node.call.arguments[2:]
    width, search_output = 8 * rows.dtype.itemsize, [Output((3, 2 * q.size), _SEARCH)]
    counts = digit_counts(rows, rank, min(bits, width), 0)
    (search,) = apply(begun_search, [counts, q, method], [2, 1], search_output)
    stages = [counts]
    for known in range(bits, width, bits):
        (prefixes,) = apply(known_bits, [search], [2], [Output((2 * q.size,), _SEARCH)])
        counts = digit_counts(rows, rank, min(bits, width - known), known, prefixes)
        stages += [search, counts]
        (search,) = apply(narrowed_search, [counts, search], [2, 2], search_output)
    least = 1 if skip_nan else prod(rows.shape[rows.ndim - rank :])
    arguments = [search, q, method, least, rows.dtype, dtype]
    (found,) = apply(searched_quantiles, arguments, [2, 1], node.outputs)
    return found, stages


def _step_bytes(counts: Output, other: Output, *_: Any) -> int:
    wanted = max(counts.shape[-2], 2 * other.shape[-1])
    return 8 * counts.shape[-1] + prod(counts.shape[:-2]) * wanted * RESULT_BYTES


def _step_seconds(counts: Output, *_: Any) -> float:
    return 1e-5 * prod(counts.shape[:-1]) + 2e-9 * counts.size


@costs(workspace=_step_bytes, seconds=_step_seconds)
def begun_search(counts: np.ndarray, q: np.ndarray, method: str) -> np.ndarray:
    """Start the search from the counts of the first digit."""
    present = counts[..., 0, :].sum(-1)
    ranks = np.concatenate(ranks_of(present, q, method)[:2], -1)
    parts = np.broadcast_arrays(0, ranks, present[..., None])
    return narrowed_search(counts, np.stack(parts, -2).astype(_SEARCH))


@costs(workspace=_step_bytes, seconds=_step_seconds)
def narrowed_search(counts: np.ndarray, search: np.ndarray) -> np.ndarray:
    """Add to each wanted key the digit among whose values its rank falls."""
    search, digits = search.copy(), counts.shape[-1]
    for row in np.ndindex(search.shape[:-2]):
        prefixes, ranks, _ = search[row]
        _, firsts, numbers = np.unique(prefixes, True, True)
        for number, first in enumerate(firsts):
            alike, own = numbers == number, counts[row][first]
            ends, wanted = np.cumsum(own), ranks[alike].astype(np.int64)
            # Only a row that has nothing but NaN has no such digit.
            digit = np.minimum(np.searchsorted(ends, wanted, "right"), digits - 1)
            ranks[alike] = wanted - (ends[digit] - own[digit])
            prefixes[alike] = prefixes[alike] * digits + digit.astype(_SEARCH)
    return search


@costs(workspace=lambda search: 0, seconds=lambda search: 1e-9 * search.size)
def known_bits(search: np.ndarray) -> np.ndarray:
    return search[..., 0, :]


@costs(
    workspace=lambda search, *_: search.size * RESULT_BYTES // 6,
    seconds=lambda search, *_: 1e-8 * search.size,
)
def searched_quantiles(
    search: np.ndarray,
    q: np.ndarray,
    method: str,
    least: int,
    values: np.dtype,
    dtype: np.dtype,
) -> np.ndarray:
    """Finish a search. A row with fewer than ``least`` values gives NaN."""
    present = search[..., 2, 0].astype(np.intp)
    low, high = np.split(values_of(search[..., 0, :], values), 2, -1)
    found = between(low, high, ranks_of(present, q, method), method, dtype)
    if values.kind == "f":
        found[present < least] = np.nan
    return found
