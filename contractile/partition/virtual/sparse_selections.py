"""Select a sparse piece's lines or entries by an index, which may repeat positions."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from contractile.ir.entries import REWORKED_ENTRIES, Entries
from contractile.ir.indices import Index, Positions, as_array

BATCH = 2**17
"""The most listed positions that are looked for at once."""
# Positions within so short a span are looked up in a table, and not searched for.
_LONGEST_TABLE = 2**17


class Selection:
    """Finds where an index puts each position of the axis that it takes from."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self.is_box = isinstance(index, range) and index.step == 1
        ends = index.indices if isinstance(index, Positions) else (index[0], index[-1])
        self.span = int(np.min(ends)), int(np.max(ends)) + 1

    @property
    def is_in_order(self) -> bool:
        index = self._index
        return isinstance(index, range) or bool((np.diff(index.indices) >= 0).all())

    @property
    def workspace_bytes(self) -> int:
        if isinstance(self._index, range):
            return 0
        table = min(_LONGEST_TABLE, self.span[1] - self.span[0])
        return 48 * min(BATCH, len(self._index)) + 24 * table

    def stretches(self, apart: float) -> list[tuple[int, int]]:
        """List spans that hold all positions, and no gap longer than ``apart``."""
        index = self._index
        if isinstance(index, range) and abs(index.step) - 1 <= apart:
            return [self.span]
        rising = self._sorted[0]
        ends = np.flatnonzero(np.diff(rising) - 1 > apart)
        starts = np.append(rising[0], rising[ends + 1])
        stops = np.append(rising[ends], rising[-1]) + 1
        return list(zip(starts.tolist(), stops.tolist(), strict=True))

    def of_lines(self, piece: Entries, start: int, shift: int) -> Iterator[Entries]:
        """Select lines that count from ``start``, and add ``shift`` to their places."""
        if self.is_box:
            yield piece._replace(lines=piece.lines + (start - self.span[0] + shift))
            return
        for part in piece.batches(REWORKED_ENTRIES):
            for chosen, places in self._rounds(part.lines, start):
                mask = np.zeros(len(part.lines), bool)
                mask[chosen] = True
                if len((some := part.of_lines(mask)).values):
                    yield some._replace(lines=places + shift)

    def of_indices(self, piece: Entries, start: int, shift: int) -> Iterator[Entries]:
        """Do the same for the positions within the lines."""
        if self.is_box:
            shift += start - self.span[0]
            yield (
                piece._replace(indices=piece.indices + np.int64(shift))
                if shift
                else piece
            )
            return
        for part in piece.batches(REWORKED_ENTRIES):
            for chosen, places in self._rounds(part.indices, start):
                yield part.only(chosen)._replace(indices=places + shift)

    def _rounds(
        self, positions: np.ndarray, start: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the numbers of the positions that are taken, and the place of each.

        Those that are taken again come again in a later round.
        """
        index = self._index
        if isinstance(index, range):
            places, rest = np.divmod(
                positions + np.int64(start - index.start), index.step
            )
            if len(chosen := np.flatnonzero(rest == 0)):
                yield chosen, places[chosen]
            return
        rising, order = self._sorted
        if self.span[1] - self.span[0] <= _LONGEST_TABLE:
            firsts, is_taken = (x[start - self.span[0] :] for x in self._table)
            chosen = np.flatnonzero(is_taken.take(positions))
            at = firsts.take(positions.take(chosen))
        else:
            wanted = positions + np.int64(start)
            at = np.searchsorted(rising, wanted)
            chosen = np.flatnonzero(rising[at] == wanted)
            at = at[chosen]
        while len(chosen):
            yield chosen, order.take(at)
            again = np.flatnonzero(self._is_repeated.take(at))
            chosen, at = chosen[again], at[again] + 1

    @cached_property
    def _sorted(self) -> tuple[np.ndarray, np.ndarray]:
        """The positions in rising order, and the place of each."""
        positions = as_array(self._index)
        order = np.argsort(positions)
        return positions[order], order

    @cached_property
    def _is_repeated(self) -> np.ndarray:
        """Whether each of the sorted positions is followed by itself."""
        return np.append(np.diff(self._sorted[0]) == 0, False)

    @cached_property
    def _table(self) -> tuple[np.ndarray, np.ndarray]:
        """For each position of the span, its first among the sorted ones, if it is."""
        rising, span = self._sorted[0], np.arange(*self.span)
        firsts = np.searchsorted(rising, span)
        return firsts, rising[firsts] == span
