"""The triangular factor of the rows seen so far, mostly at the speed of a Gram matrix.

Cholesky's factor of a Gram matrix is as accurate as Householder's R if the columns,
scaled to one length, are far from dependent. Where they are not, the rows are first
turned by the right singular vectors of the earlier rows, which makes them so; a
rotation loses no accuracy. Each batch of rows is checked, and one that fails goes
through Householder's method, whose result gives the next rotation.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum

import numpy as np

_EPS = float(np.finfo(float).eps)
# The least eigenvalue that a Gram matrix with a unit diagonal may have. Rounding errors
# grow by at most its inverse root. Results in single precision have digits to spare.
_LEAST_EIGENVALUE, _LEAST_FOR_SINGLE = 1 / 32, 1e-7
# How many times its own rounding error a rotation may add to a column.
_MOST_GROWTH = 4
# A column counts as empty below this share of a typical column's length.
_EMPTY = 2.0**-40
_SQUARES_RANGE = 1e-200, 1e200
_PIECE_VALUES, _BATCH_VALUES = 2**15, 2**21

Rows = Sequence[np.ndarray]
"""Some rows of a matrix, as arrays of its columns that lie side by side."""
GramOf = Callable[[Rows, np.ndarray | None], np.ndarray]
"""The type of `gram_of`, of which a back end may have a faster form."""


class Form(IntEnum):
    """What the two matrices of a state mean. Checkpoints store the numbers."""

    FACTOR = 0
    """``basis`` is a factor of the rows. Zeros are the state of no rows."""
    GRAM = 1
    """``gram`` is the Gram matrix of the rows."""
    TURNED = 2
    """``gram`` is that of ``rows @ inv(basis)``. The basis is a unitary matrix times
    the lengths that the columns had."""


def householder_r(matrices: np.ndarray) -> np.ndarray:
    return np.asarray(np.linalg.qr(matrices, "r"))


def piece_rows(columns: int) -> int:
    """Return how many rows are multiplied or reflected at a time."""
    return max(2 * columns, _PIECE_VALUES // columns)


def batch_rows(columns: int) -> int:
    """Return how many rows are checked at a time."""
    return max(8 * columns, _BATCH_VALUES // columns)


def gram_of(rows: Rows, turn: np.ndarray | None) -> np.ndarray:
    """Return the Gram matrix of the rows, or of their product with ``turn``."""
    columns = sum(x.shape[1] for x in rows)
    gram = np.zeros((columns, columns), np.promote_types(rows[0].dtype, float))
    for piece in runs(rows, piece_rows(columns)):
        values = joined(piece) if turn is None else joined(piece) @ turn
        gram += values.conj().T @ values
    return gram


class RunningQR:
    """Updates one matrix's state in place. ``form`` is an array of one `Form`."""

    def __init__(self, form: np.ndarray, gram: np.ndarray, basis: np.ndarray) -> None:
        self._form, self._gram, self._basis = form, gram, basis

    def add(self, rows: Rows, may_turn: bool, gram_of: GramOf) -> None:
        """Take in more rows. ``may_turn`` says that enough follow to repay an SVD."""
        is_single = rows[0].dtype.char in "fF"
        least = _LEAST_FOR_SINGLE if is_single else _LEAST_EIGENVALUE
        if self._form[0] == Form.FACTOR and not self._basis.any():
            self._form[0], self._gram[...] = Form.GRAM, 0
        for batch in runs(rows, batch_rows(len(self._gram))):
            if self._add_to_gram(batch, least, gram_of):
                continue
            # The first rows may be enough to find a basis that suits the rest.
            head = 2 * piece_rows(len(self._gram))
            if may_turn and len(batch[0]) > 3 * head:
                self.reflect([x[:head] for x in batch])
                self._choose_basis(least)
                batch = [x[head:] for x in batch]
                if self._add_to_gram(batch, least, gram_of):
                    continue
            self.reflect(batch)
            if may_turn:
                self._choose_basis(least)

    def reflect(self, rows: Rows) -> None:
        """Take in more rows by Householder's method, which leaves a triangle."""
        factor = self.factor()
        for piece in runs(rows, 2 * piece_rows(len(self._gram))):
            # Beneath a heavy factor, each of many light rows would be rounded away.
            factor = householder_r(np.vstack([factor, householder_r(joined(piece))]))
        self._form[0], self._basis[...] = Form.FACTOR, factor

    def factor(self) -> np.ndarray:
        """Return a square matrix that has the rows' Gram matrix."""
        if self._form[0] == Form.FACTOR:
            return self._basis
        if not self._gram.any():
            return self._gram
        if self._form[0] == Form.GRAM:
            return np.linalg.cholesky(self._gram, upper=True)
        factor = np.linalg.cholesky(_floored(self._gram), upper=True) @ self._basis
        # A column of zeros has only the floor, which would count towards the rank.
        floor = _EPS * np.sqrt(self._gram.trace().real) * _lengths(self._basis)
        factor[:, _lengths(factor) <= _MOST_GROWTH * floor] = 0
        return factor

    def _add_to_gram(self, rows: Rows, least: float, gram_of: GramOf) -> bool:
        """Add the rows' Gram matrix, unless that would lose accuracy."""
        if self._form[0] == Form.FACTOR:
            return False
        turn = self._inverse_basis() if self._form[0] == Form.TURNED else None
        added = gram_of(rows, turn)
        added += self._gram
        if turn is None:
            is_accurate = is_independent(added, least)
        else:
            is_accurate = is_independent(_floored(added), least)
            is_accurate = is_accurate and self._keeps_columns(added)
        if is_accurate:
            self._gram[...] = added
        return is_accurate

    def _inverse_basis(self) -> np.ndarray:
        lengths = _lengths(self._basis)
        return np.ascontiguousarray((self._basis / lengths / lengths).conj().T)

    def _keeps_columns(self, gram: np.ndarray) -> bool:
        """Tell whether no column gets rounding errors from much longer ones."""
        scales = _lengths(self._basis)
        weights = abs(self._basis / scales) ** 2
        squares = gram.diagonal().real @ weights
        # Those that had values began at 1. `_floored` gives each a share of them all.
        if squares.mean() > _MOST_GROWTH**2 * squares[squares > 0.5].min():
            return False
        errors = weights @ squares @ weights
        lengths = np.sqrt(squares) * scales
        allowed = _MOST_GROWTH * lengths + 2**10 * _EMPTY * np.median(lengths)
        return bool((np.sqrt(errors) * scales <= allowed).all())

    def _choose_basis(self, least: float) -> None:
        """Go from a factor to the Gram matrix in a basis that suits its rows."""
        factor = self._basis
        lengths = _lengths(factor)
        if not (np.isfinite(lengths).all() and lengths.any()):
            return
        gram = factor.conj().T @ factor
        if is_independent(gram, 2 * least):
            self._form[0], self._gram[...] = Form.GRAM, gram
            return
        lengths[lengths == 0] = _EMPTY * np.median(lengths[lengths > 0])
        if 1e-290 < lengths.min() <= lengths.max() < 1e290:
            self._gram[...], right = _turned(factor / lengths, least)
            self._form[0], self._basis[...] = Form.TURNED, right * lengths


def _turned(factor: np.ndarray, least: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the Gram matrix in the basis of the right singular vectors, and those.

    An SVD has tens of roundings' error, and a job may need many. So the vectors are
    made orthonormal by a step of Newton's method, and the rows are turned anew.
    """
    values, right = np.linalg.svd(factor)[1:]
    right += (np.eye(len(right)) - right @ right.conj().T) / 2 @ right
    turned = factor @ right.conj().T
    gram = turned.conj().T @ turned
    return gram if is_independent(_floored(gram), least) else np.diag(values**2), right


def runs(rows: Rows, most: int) -> Iterator[list[np.ndarray]]:
    """Cut the rows into runs of nearly equal length."""
    length = len(rows[0])
    count = -(-length // most)
    for number in range(count):
        start, stop = number * length // count, (number + 1) * length // count
        yield [x[start:stop] for x in rows]


def joined(rows: Rows) -> np.ndarray:
    """Return the rows as one array in double precision."""
    dtype = np.promote_types(rows[0].dtype, float)
    if len(rows) == 1:
        return rows[0].astype(dtype, copy=False)
    return np.concatenate(rows, 1, dtype=dtype)


def _lengths(matrix: np.ndarray) -> np.ndarray:
    """Return the columns' lengths, whose squares may be out of range."""
    sizes = abs(matrix)
    largest = sizes.max(0)
    sizes /= np.where(largest, largest, 1)
    return largest * np.sqrt(np.einsum("ij,ij->j", sizes, sizes))


def _floored(gram: np.ndarray) -> np.ndarray:
    """Add the square of a rotation's rounding error to the diagonal.

    That is within the error that the rows have already. It keeps the columns that are
    only rounding errors, as in a matrix of deficient rank, from seeming dependent.
    """
    floored = gram.copy()
    np.einsum("ii->i", floored)[...] += _EPS**2 * gram.trace().real
    return floored


def has_squares_in_range(gram: np.ndarray) -> bool:
    """Tell whether a Gram matrix is finite, and has lost nothing to underflow."""
    squares = gram.diagonal().real
    return _SQUARES_RANGE[0] < squares.min() <= squares.max() < _SQUARES_RANGE[1]


def is_independent(gram: np.ndarray, least: float) -> bool:
    """Tell whether all eigenvalues, for a unit diagonal, are above ``least``."""
    if not has_squares_in_range(gram):
        return False
    shifted = gram.copy()
    np.einsum("ii->i", shifted)[...] *= 1 - least
    try:
        np.linalg.cholesky(shifted)
    except np.linalg.LinAlgError:
        return False
    return True
