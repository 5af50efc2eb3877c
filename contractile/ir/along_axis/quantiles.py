"""Exact quantiles, by each of NumPy's methods and with NumPy's rounding.

A quantile lies between the values of two neighbouring *ranks*, which are positions in
sorted order. The methods are those of ``np.quantile``, and ``"median"``, which takes
the mean of the middle values as ``np.median`` does.
"""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

import numpy as np

from contractile.ir.along_axis.rows import contiguous_rows
from contractile.ir.along_axis.sorts import sort_seconds
from contractile.ir.ops.apply import Output, costs

# Hyndman and Fan's plotting positions, alpha and beta, for the continuous methods.
_PLOTTING_POSITIONS = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (0.5, 0.5),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
_ROUNDINGS = {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}
# Shorter rows are sorted whole, in less time than it takes to partition them twice.
_WORTH_PARTITIONING = 256
RESULT_BYTES = 160
"""The workspace for each quantile: its ranks, its values and their temporaries."""


class Ranks(NamedTuple):
    """Where quantiles lie. Each array has the quantiles along its last axis."""

    low: np.ndarray
    high: np.ndarray
    weight: np.ndarray | None
    """The share of the higher value, or None if the method picks the lower one."""


def ranks_of(counts: np.ndarray, q: np.ndarray, method: str) -> Ranks:
    """Find the ranks for a vector of quantiles, in rows with so many values each."""
    if not ((q >= 0) & (q <= 1)).all():
        raise ValueError("Quantiles must be in the range [0, 1]")
    counts = counts[..., None]
    last = np.maximum(counts - 1, 0)
    if method == "median":
        return Ranks(last // 2, (last + 1) // 2, last % 2 / 2)
    n, span = counts.astype(q.dtype), last.astype(q.dtype)
    weight = None
    if method in _ROUNDINGS:
        place = _ROUNDINGS[method](span * q)
    elif method == "inverted_cdf":
        place = np.ceil(n * q - 1)
    elif method == "closest_observation":  # A tie goes to the odd rank.
        place = n * q - 1 - 0.5
        place = np.floor(place) + (place % 2 != 1)
    elif method == "averaged_inverted_cdf":
        place = n * q - 1
        weight = np.where(place % 1 == 0, 0.5, 1)
    elif method == "midpoint":
        place = span * q
        weight = np.where(place % 1 == 0, 0, 0.5)
    else:
        if method == "linear":
            place = span * q
        else:
            alpha, beta = _PLOTTING_POSITIONS[method]
            place = n * q + (alpha + q * (1 - alpha - beta)) - 1
        weight = place - np.floor(place)
    low = np.floor(place).astype(np.intp)
    return Ranks(low.clip(0, last), (low + (weight is not None)).clip(0, last), weight)


def between(
    low: np.ndarray, high: np.ndarray, ranks: Ranks, method: str, dtype: np.dtype
) -> np.ndarray:
    """Compute quantiles of this dtype from the values at their ranks."""
    weight = ranks.weight
    with np.errstate(all="ignore"):
        if weight is None:
            found = low
        elif method == "median":
            total = np.add(low, high, dtype=np.promote_types(dtype, np.float32))
            found = np.where(weight, total / 2, low)
        else:  # Going from the nearer end keeps the result monotonic.
            rise = high - low
            up = low + rise * weight.astype(dtype)
            found = np.where(weight < 0.5, up, high - rise * (1 - weight).astype(dtype))
    return found.astype(dtype)


def _workspace(rows: Output, q: Output, rank: int, *_: Any) -> int:
    count = prod(rows.shape[: len(rows.shape) - rank])
    return rows.nbytes + rows.size + count * q.size * RESULT_BYTES


@costs(workspace=_workspace, seconds=lambda rows, *_: 6e-5 + sort_seconds(rows) / 2)
def quantile(
    rows: np.ndarray,
    q: np.ndarray,
    rank: int,
    method: str,
    skip_nan: bool,
    dtype: np.dtype,
) -> np.ndarray:
    """Reduce the last ``rank`` axes to one axis with a value for each of ``q``."""
    values = contiguous_rows(rows, rank)
    length = values.shape[1]
    counts = np.full(len(values), length)
    if rows.dtype.kind in "fc":
        counts -= _nans_in_rows(values)
    wanted = counts > 0 if skip_nan else counts == length
    found = np.empty((len(values), len(q)), dtype)
    if not wanted.all():
        found[...] = np.nan
    numbers = np.flatnonzero(wanted)
    ranks = ranks_of(counts[numbers], q, method)
    if len(numbers):
        _settle(values, int(ranks.low.min()), int(ranks.high.max()))
        low, high = (values[numbers[:, None], x] for x in ranks[:2])
        found[numbers] = between(low, high, ranks, method, dtype)
    return found.reshape(*rows.shape[: rows.ndim - rank], len(q))


def _nans_in_rows(values: np.ndarray) -> np.ndarray:
    """Count the NaN in each row, by bits, which is faster than adding booleans."""
    bits = np.packbits(np.isnan(values), -1)
    return np.bitwise_count(bits, out=bits).sum(-1, np.intp)


def _settle(values: np.ndarray, first: int, last: int) -> None:
    """Reorder each row so that the ranks from ``first`` to ``last`` are in place."""
    length = values.shape[1]
    if first >= _WORTH_PARTITIONING // 2:
        values.partition(first)
        values, last, length = values[:, first:], last - first, length - first
    if length - last >= _WORTH_PARTITIONING:
        values.partition(last)
        values = values[:, :last]
    values.sort()
