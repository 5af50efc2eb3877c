"""The node for one pass of a radix selection, which finds ranks without holding a row.

The values of a row stand for keys (``along_axis.keys``), whose bits are taken as
digits. Each pass counts the next digit of the keys that begin as the wanted one does.
The counts tell which digit that key has, so a few passes find all of it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from contractile.contraction import Shape
from contractile.ir.along_axis.keys import keys_of
from contractile.ir.along_axis.rows import row_pieces
from contractile.ir.labels import Labels, axis_labels
from contractile.ir.ops.base import Describe, Node
from contractile.ir.reducers import Reducer, Sum
from contractile.ir.slice_functions import SliceFunction

# So many values are turned into keys at a time, which then stay in cache.
_PIECE = 2**15
# The bytes for each of those: its key, its row, its place and their temporaries.
_PIECE_BYTES = 88
_LEAST_TABLE = 2**13
# It is odd, so its multiples differ in their last bits.
_ROW_FACTOR = 0x9E3779B1
_VALUE_SECONDS, _PIECE_SECONDS, _COUNT_SECONDS = 3e-9, 5e-5, 1e-9


@dataclass(frozen=True, eq=False, repr=False)
class DigitCounts(Node):
    """For each row and each wanted key, how many values have each next digit.

    A row is the last ``rank`` axes of the first operand. The second operand has, for
    each row, the first ``known`` bits of each wanted key. Of several that are alike,
    only the first gets counts. If no bits are known, there is no second operand, and
    NaN is not counted. The length of the last axis gives the width of the digit.
    """

    rank: int
    known: int

    has_labels = True
    reduces = True
    may_hold_data = False

    def facts(self) -> Hashable:
        return self.rank, self.known

    def digest_facts(self, describe: Describe) -> Any:
        return "digit counts", self.rank, self.known

    def evaluate(self, *operands: np.ndarray) -> Any:
        counts = np.empty(self.shape, self.dtype)
        self.slice_function().run(operands, [counts], False)
        return counts

    def text(self, operands: Sequence[str]) -> str:
        return f"counts of the digit after {self.known} bits of {', '.join(operands)}"

    def labels(self) -> Labels:
        rows = self.operands[0]
        values = axis_labels(rows.ndim)
        loops, own = values[: rows.ndim - self.rank], ("key", "digit")
        size = dict(zip((*values, *own), (*rows.shape, *self.shape[-2:]), strict=True))
        inputs = (values, (*loops, "key"))[: len(self.operands)]
        return Labels(inputs, (*loops, *own), size, own)

    @property
    def points(self) -> int:
        return max(self.size, self.operands[0].size)

    def slice_function(self) -> SliceFunction:
        return _CountDigits(self.rank, self.known)


def digit_counts(rows: Node, rank: int, bits: int, known: int, *prefixes: Node) -> Node:
    """Count a digit of so many bits, of which there are at least eight at first."""
    wanted = prefixes[0].shape[-1] if prefixes else 1
    shape = (*rows.shape[: rows.ndim - rank], wanted, 2**bits)
    return DigitCounts(shape, np.dtype(np.int64), (rows, *prefixes), rank, known)


@dataclass(frozen=True)
class _CountDigits(SliceFunction):
    rank: int
    known: int

    @property
    def name(self) -> str:
        return "radix selection"

    @property
    def reducer(self) -> Reducer:
        return Sum()

    def workspace_bytes(self, shapes: Sequence[Shape]) -> int:
        values, state = shapes[0], shapes[-1]
        piece = min(prod(values), _PIECE) * _PIECE_BYTES
        wanted = prod(state[:-1])
        return piece + 8 * (prod(state) + _table_size(wanted) + 12 * wanted)

    def seconds(self, shapes: Sequence[Shape]) -> float:
        values, counts = prod(shapes[0]), prod(shapes[-1])
        return _PIECE_SECONDS + values * _VALUE_SECONDS + counts * _COUNT_SECONDS

    def run(
        self, operands: Sequence[np.ndarray], state: Sequence[np.ndarray], add: bool
    ) -> None:
        values, (counts,) = operands[0], state
        if not add:
            counts[...] = 0
        dense = counts if counts.flags.c_contiguous else np.zeros(counts.shape, "i8")
        loops, (wanted, digits) = counts.shape[:-2], counts.shape[-2:]
        bits, flat = digits.bit_length() - 1, dense.reshape(-1)
        below = 8 * values.itemsize - self.known - bits
        numbers = np.arange(prod(loops)).reshape(loops + (1,) * self.rank)
        search = _Prefixes(operands[1].reshape(-1, wanted)) if self.known else None
        for box in row_pieces(values, _PIECE):
            piece, rows = values[box], numbers[box[: len(loops)]]
            keys = keys_of(piece)
            keys >>= below
            if search is not None:
                for places in search.places(keys, rows, bits):
                    np.add.at(flat, places, 1)
                continue
            places = rows * digits + keys.astype(np.intp)
            missing = np.isnan(piece) if piece.dtype.kind == "f" else np.False_
            np.add.at(flat, places[~missing] if missing.any() else places.ravel("K"), 1)
        if dense is not counts:
            counts += dense


class _Prefixes:
    """A hash table that tells which of its row's prefixes a key has, if any.

    An entry is the flat position of a prefix among those of all rows. Two rows never
    give one prefix the same hash, so only the prefixes need be compared.
    """

    def __init__(self, prefixes: np.ndarray) -> None:
        self._mask = _table_size(prefixes.size) - 1
        self._prefixes = prefixes.astype(np.intp).ravel()
        rows = np.arange(prefixes.size) // prefixes.shape[1]
        hashes = self._hashes(self._prefixes, rows)
        entries = np.lexsort((self._prefixes, hashes))
        pairs = np.stack([hashes[entries], self._prefixes[entries]])
        entries = entries[np.r_[True, np.diff(pairs).any(0)]]  # The first of its like.
        is_next = np.diff(hashes[entries]) == 0
        self._following = np.full(prefixes.size, -1)
        self._following[entries[:-1][is_next]] = entries[1:][is_next]
        self._table = np.full(self._mask + 1, -1)
        firsts = entries[np.r_[True, ~is_next]]
        self._table[hashes[firsts]] = firsts

    def _hashes(self, prefixes: np.ndarray, rows: np.ndarray) -> np.ndarray:
        hashes = prefixes + rows * _ROW_FACTOR
        hashes &= self._mask
        return hashes  # type: ignore[no-any-return]

    def places(self, keys: np.ndarray, rows: np.ndarray, bits: int) -> Iterator[Any]:
        """Yield the flat positions of the counts to which these keys add."""
        order = np.argsort(keys.strides)[::-1]
        keys, rows = keys.transpose(order), rows.transpose(order)
        hashes = self._hashes((keys >> bits).astype(np.intp), rows)
        entries, keys = self._table.take(hashes).ravel(), keys.ravel()
        while len(hits := np.flatnonzero(entries >= 0)):
            entries, keys = entries[hits], keys[hits]
            found = self._prefixes[entries] == (keys >> bits).astype(np.intp)
            yield ((entries << bits) + (keys.astype(np.intp) & (2**bits - 1)))[found]
            entries = np.where(found, -1, self._following[entries])


def _table_size(entries: int) -> int:
    return max(_LEAST_TABLE, 8 << entries.bit_length())
