"""Block Lanczos for the leading singular values of a matrix ``A``, in plain NumPy.

The caller multiplies each block of the basis by ``A^H A``. Everything here has at most
the length of A's short side.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

ROUNDING_FACTOR = 0.5
"""What rounding ``A @ q`` does to a singular value, in units of ``eps * norm(A)``."""
# Eigenvalues that span more than this are found from a triangular factor instead.
_EIGH_RANGE = 1e-7


class Estimates(NamedTuple):
    """The leading singular values and vectors, as far as a basis shows them."""

    values: np.ndarray
    right: np.ndarray
    """The right singular vectors, as columns."""
    coefficients: np.ndarray
    """The matrix that ``A`` multiplies to give the left singular vectors."""


class Ritz(NamedTuple):
    """The leading eigenpairs of ``A^H A`` within a basis, largest first."""

    values: np.ndarray
    """The roots of the eigenvalues, which estimate the singular values."""
    vectors: np.ndarray
    """The coordinates of the eigenvectors in the basis, as columns."""
    truncation: np.ndarray
    """The estimated error of each singular value that more passes would remove."""
    rounding: np.ndarray
    """The estimated error of each that the passes' rounding has left."""


class KrylovSpace:
    """An orthonormal basis ``Q``, and the matrix ``H`` for which
    ``A^H A Q[:, :p] = Q H``.

    The ``p`` columns have been multiplied, and those after them are the next block. A
    basis that would outgrow its ``capacity`` is cut back to its leading Ritz vectors.
    """

    def __init__(
        self, basis: np.ndarray, images: np.ndarray, width: int, capacity: int
    ) -> None:
        self.images, self.width = images, width
        """The matrix ``H``, and the number of columns in a block."""
        capacity = max(capacity, basis.shape[1])
        self._room = np.empty((len(basis), capacity), basis.dtype, order="F")
        self._room[:, : basis.shape[1]] = basis
        self._eps = ROUNDING_FACTOR * float(np.finfo(basis.dtype).eps)

    @classmethod
    def starting_from(cls, block: np.ndarray, capacity: int) -> KrylovSpace:
        """Make a space whose first block spans the same as these columns."""
        width = block.shape[1]
        images = np.empty((width, 0), np.promote_types(block.dtype, float))
        return cls(np.linalg.qr(block)[0], images, width, capacity)

    @property
    def basis(self) -> np.ndarray:
        return self._room[:, : len(self.images)]

    @property
    def multiplied(self) -> int:
        """The number of columns whose products are known."""
        return self.images.shape[1]

    @property
    def block(self) -> np.ndarray:
        """The columns to multiply next. There are none once the basis is complete."""
        return self.basis[:, self.multiplied :]

    def extend(self, product: np.ndarray) -> None:
        """Take in ``A^H A @ block``, and make the next block from what is new in it."""
        basis = self.basis
        length, count = basis.shape
        known = _adjoint(basis) @ product
        rest = product - basis @ known
        block = _orthogonal_to(basis, rest[:, : length - count])
        if length - count < self.width and count < length:
            block = np.linalg.qr(basis, "complete")[0][:, count:]
        column = np.vstack([known + _adjoint(basis) @ rest, _adjoint(block) @ rest])
        earlier = np.pad(self.images, [(0, block.shape[1]), (0, 0)])
        self.images = np.hstack([earlier, column])
        if len(self.images) > self._room.shape[1]:
            self._cut_back()
        self._room[:, self.multiplied : len(self.images)] = block

    def ritz(self) -> Ritz:
        """Return a block's worth of Ritz pairs, with the errors of their estimates."""
        values, vectors, sizes = self._eigenpairs()
        values, vectors = values[: self.width], vectors[:, : self.width]
        residuals = np.linalg.norm(self.images[self.multiplied :] @ vectors, axis=0)
        # A Ritz value is short by about residual**2 / gap, where the gap is to the rest
        # of the spectrum. ``estimates`` makes up residual**2 / value of that.
        squares = values**2
        rest = squares[-1] + residuals[-1]
        gaps = np.maximum(squares - rest, 0)
        separation = gaps * squares / _positive(residuals)
        missing = residuals * rest / np.maximum(separation, rest)
        truncation = np.sqrt(squares + missing) - values
        mixed = np.linalg.norm(vectors * sizes[:, None], axis=0)
        rounding = self._eps * values[0] * mixed / values
        return Ritz(values, vectors, truncation, rounding)

    def vectors(self, ritz: Ritz) -> np.ndarray:
        """Return the Ritz vectors, as columns."""
        return self._combined(ritz.vectors)

    def estimates(self, ritz: Ritz, k: int) -> Estimates:
        """Return the SVD of ``A`` projected onto the images of ``k`` Ritz vectors.

        That is half a pass more accurate than the Ritz pairs, and costs no pass.
        """
        scaled = ritz.vectors[:, :k] / ritz.values[:k]
        beyond = self.images[self.multiplied :] @ scaled
        right, values, left = np.linalg.svd(
            np.vstack([np.diag(ritz.values[:k]), beyond]), full_matrices=False
        )
        coordinates = np.vstack([ritz.vectors[:, :k] @ right[:k], right[k:]])
        coefficients = scaled @ _adjoint(left)
        return Estimates(
            values, self._combined(coordinates), self._combined(coefficients)
        )

    def _combined(self, coordinates: np.ndarray) -> np.ndarray:
        basis = self._room[:, : len(coordinates)]
        return basis @ coordinates.astype(basis.dtype)

    def _eigenpairs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return all Ritz values and vectors, and the length of ``A @ q`` for each
        multiplied column ``q``. No value is zero."""
        square = self.images[: self.multiplied]
        square = (square + _adjoint(square)) / 2
        squares, vectors = np.linalg.eigh(square)
        top = np.sqrt(squares[-1])
        sizes = np.sqrt(np.maximum(square.diagonal().real, (self._eps * top) ** 2))
        if squares[0] > _EIGH_RANGE * squares[-1]:
            return np.sqrt(squares[::-1]), vectors[:, ::-1], sizes
        # Each row's rounding is in proportion to its size. Cholesky's method keeps that
        # proportion, where ``eigh`` gives every value the error of the largest.
        while True:
            try:
                factor = np.linalg.cholesky(square + np.diag(self._eps * top * sizes))
            except np.linalg.LinAlgError:  # The smallest rows have larger errors.
                sizes = np.maximum(sizes, 4 * sizes.min())
            else:
                vectors, values, _ = np.linalg.svd(factor)
                return np.maximum(values, self._eps**2 * top), vectors, sizes

    def _cut_back(self) -> None:
        """Replace the multiplied columns by the leading Ritz vectors."""
        count = self.multiplied
        kept = max(self.width, (self._room.shape[1] - self.width) // 2)
        vectors = self._eigenpairs()[1][:, :kept]
        self._room[:, :kept] = self._combined(vectors)
        images = self.images @ vectors
        self.images = np.vstack([_adjoint(vectors) @ images[:count], images[count:]])


def _adjoint(matrix: np.ndarray) -> np.ndarray:
    return matrix.conj().T


def _positive(values: np.ndarray) -> np.ndarray:
    return np.maximum(values, np.finfo(float).tiny ** 0.5)


def _orthogonal_to(basis: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return orthonormal columns that span these, and are orthogonal to the basis.

    Where the columns are dependent, or only rounding errors, any direction will do.
    """
    rng = np.random.default_rng(0)
    block = np.linalg.qr(columns)[0]
    while block.shape[1]:
        overlap = _adjoint(basis) @ block
        size = np.linalg.norm(overlap)
        block -= basis @ overlap
        if size**2 < np.finfo(basis.dtype).eps:
            break
        if size < 0.5:
            factor = np.linalg.cholesky(_adjoint(block) @ block, upper=True)
            return block @ np.linalg.inv(factor)
        block, factor = np.linalg.qr(block)
        lost = abs(factor.diagonal()) < 1e-3
        if lost.any():
            block[:, lost] = rng.standard_normal((len(block), lost.sum()))
            block = np.linalg.qr(block)[0]
    return block
