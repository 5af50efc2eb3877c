"""The QR decomposition of one block of rows, by matrix products where that is stable.

Cholesky's method on the Gram matrix, done twice, is as accurate as Householder's if the
first round leaves the columns nearly orthonormal. That holds up to a condition number
of about 10^7, and is checked. It is several times as fast.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from contractile.ir.linalg.running_qr import (
    has_squares_in_range,
    householder_r,
    is_independent,
)

# A product with an inverse is corrected if its rounding errors may grow by more.
_MOST_GROWTH = 3
# One round is enough if the Gram matrix, with a unit diagonal, has no lower eigenvalue.
_LEAST_EIGENVALUE = 1 / 6


class Factors(NamedTuple):
    """A block as ``basis @ inv(correction) @ r``, of which the first two make Q."""

    basis: np.ndarray
    correction: np.ndarray
    r: np.ndarray


def block_r(block: np.ndarray) -> np.ndarray:
    factors = _by_cholesky(block)
    return householder_r(block) if factors is None else factors.r


def block_factors(block: np.ndarray, by_lapack: bool) -> Factors:
    """Decompose a block, with the same R as LAPACK gives, or else as `block_r`."""
    if not by_lapack and (factors := _by_cholesky(block)) is not None:
        return factors
    q, r = np.linalg.qr(block)
    return Factors(q, np.eye(len(r)), r)


def _by_cholesky(block: np.ndarray) -> Factors | None:
    with np.errstate(all="ignore"):
        if not has_squares_in_range(gram := block.conj().T @ block):
            return None
        try:
            first = np.linalg.cholesky(gram, upper=True)
        except np.linalg.LinAlgError:
            return None
        if is_independent(gram, _LEAST_EIGENVALUE):
            return Factors(block, first, first)
        inverse = np.linalg.inv(first)
        basis = block @ inverse
        squares = gram.diagonal().real
        errors = squares @ abs(inverse) ** 2 @ abs(first) ** 2
        if not (errors <= _MOST_GROWTH**2 * squares).all():
            basis += (block - basis @ first) @ inverse
        gram = basis.conj().T @ basis
        if not np.linalg.norm(gram - np.eye(len(gram))) < 0.01:
            return None
    second = np.linalg.cholesky(gram, upper=True)
    return Factors(basis, second, second @ first)
