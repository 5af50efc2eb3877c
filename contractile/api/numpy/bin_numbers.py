"""The bin of each value among a histogram's edges, exactly as NumPy decides it.

Bin ``i`` has the values from ``edges[i]`` up to ``edges[i + 1]``, and the last bin has
its upper edge too. Any other value, and NaN, gets the number -1.
"""

from __future__ import annotations

from math import log2
from typing import Any, NamedTuple

import numpy as np

from contractile.api.array import Array
from contractile.api.numpy.handlers import node_of, result_of
from contractile.dask_interop import as_lazy
from contractile.ir import build
from contractile.ir.ops.apply import Output, apply, costs

_DOUBLE = np.dtype(np.float64)
_EXACT_INTEGERS = 2**52
_BLOCK = 2**14


def bin_numbers(values: Array, edges: np.ndarray, limits: Any = None) -> Array:
    """Number each value's bin, with whole numbers of some real dtype.

    Even bins are found by arithmetic, which fuses into one loop. Others are searched.
    ``limits`` are the first and the last edge before they were rounded, if known.
    """
    if (even := _as_even(edges, values.dtype, limits)) is not None:
        return even.numbers(values)
    dtype = np.promote_types(values.dtype, edges.dtype)
    given = [
        node_of(edges.astype(dtype)),
        build.cast(as_lazy(values, "a sample").node, dtype),
    ]
    (found,) = apply(search_bins, given, [1, 0], [Output((), np.dtype(np.intp))])
    return result_of("bins", found, values)


@costs(
    workspace=lambda edges, values: edges.nbytes + values.nbytes + 24 * values.size,
    seconds=lambda edges, values: 2e-9 * values.size * log2(1 + edges.size),
)
def search_bins(edges: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Search for the bins of one slice. Stored digests hold this function's name."""
    # All values take each step together. ``np.searchsorted`` would branch for each.
    numbers, span = np.zeros(values.shape, np.intp), len(edges) - 1
    while half := span // 2:
        numbers += half * (edges[half:].take(numbers, mode="clip") <= values)
        span -= half
    return np.where((values >= edges[0]) & (values <= edges[-1]), numbers, -1)


class _EvenBins(NamedTuple):
    """Edges from ``low`` to ``high``, which ``np.linspace`` computes from ``start`` and
    ``step`` and then rounds."""

    low: np.floating
    high: np.floating
    start: np.floating
    step: np.floating
    bins: int

    def numbers(self, values: Any) -> Any:
        """Guess each bin, and mend the guess by its edges. The values may be lazy."""
        low, high, start, step, bins = self
        values = values.astype(np.promote_types(values.dtype, low.dtype))
        guess = np.floor((values - start) * (1 / step)).astype(step.dtype)
        guess = np.clip(guess, 0, bins - 1)
        number = guess - (values < self._edge(guess))
        number = np.minimum(number + (values >= self._edge(guess + 1)), bins - 1)
        return np.where((values >= low) & (values <= high), number, -1)

    def _edge(self, number: Any) -> Any:
        return (number * self.step + self.start).astype(self.low.dtype)

    def matches(self, edges: np.ndarray, dtype: np.dtype) -> bool:
        """Tell whether the least and the greatest value of each bin get its number.

        The guesses rise with the values, so all the values between then do too.
        """
        for start in range(0, self.bins, _BLOCK):
            some = edges[start : start + _BLOCK + 1].astype(dtype)
            expected = np.arange(start, start + len(some) - 1)
            for ends in (some[:-1], np.nextafter(some[1:], -np.inf)):
                if not np.array_equal(self.numbers(ends), expected):
                    return False
        return True


def _as_even(edges: np.ndarray, values: np.dtype, limits: Any) -> _EvenBins | None:
    """Return arithmetic that gives values of a dtype these very bins, if any."""
    if edges.dtype.kind in "iu":
        if max(-int(edges[0]), int(edges[-1])) >= _EXACT_INTEGERS:
            return None
        edges = edges.astype(_DOUBLE)
    common = np.promote_types(values, edges.dtype)
    if edges.dtype.char not in "fd" or common.char not in "fd":
        return None
    low, high, bins = edges[0], edges[-1], len(edges) - 1
    with np.errstate(all="ignore"):
        for dtype in dict.fromkeys([edges.dtype, _DOUBLE]):
            start, stop = np.array((low, high) if limits is None else limits, dtype)
            step = (stop - start) / bins
            even = _EvenBins(low, high, start, step, bins)
            if 0 < step < np.inf and even.matches(edges, common):
                return even
    return None
