"""The passes of a truncated SVD over its matrix, each of them an ordinary program."""

from __future__ import annotations

from math import inf
from typing import Any

import numpy as np

from contractile import driver
from contractile.api.array import Array
from contractile.api.creation import asarray


class OutOfRange(Exception):
    """A product is not finite, or so small that its terms may have underflowed."""


class Passes:
    """Computes products of a tall matrix ``A``, inside a budget."""

    def __init__(self, matrix: Array, memory: int) -> None:
        self.matrix, self._memory = matrix, memory

    def gram(self, dtype: np.dtype) -> np.ndarray:
        """Compute ``A^H A``."""
        gram = self._computed(self._gram(dtype))
        _check_range(gram.diagonal(), may_vanish=False)
        return gram

    def product(self, block: np.ndarray, is_first: bool) -> np.ndarray:
        """Compute ``A^H A @ block``, in the block's dtype."""
        product = self._computed(self._product(block))
        _check_range(product, may_vanish=not is_first)
        return product

    def largest(self) -> float:
        """Compute the largest magnitude of a real or imaginary part, or NaN."""
        sizes: Any = abs(self.matrix.real)
        if self.matrix.dtype.kind == "c":
            sizes = np.maximum(sizes, abs(self.matrix.imag))
        return float(self._computed(sizes.max()))

    def gram_seconds(self, dtype: np.dtype) -> float:
        """Estimate the time of ``gram``, which is infinite if it does not fit."""
        if self.matrix.shape[1] ** 2 * dtype.itemsize > self._memory // 3:
            return inf
        try:
            return self._seconds(self._gram(dtype), self._gram_budget(dtype))
        except ValueError:
            return inf

    def product_seconds(self, block: np.ndarray) -> float:
        return self._seconds(self._product(block), self._memory)

    def _gram(self, dtype: np.dtype) -> Array:
        matrix = self.matrix.astype(dtype)
        return _conjugate(matrix).T @ matrix

    def _gram_budget(self, dtype: np.dtype) -> int:
        return self._memory - self.matrix.shape[1] ** 2 * dtype.itemsize

    def _product(self, block: np.ndarray) -> Array:
        matrix = self.matrix.astype(block.dtype)
        images = matrix @ asarray(np.ascontiguousarray(block))
        return _conjugate(matrix.T @ _conjugate(images))

    def _computed(self, x: Array) -> np.ndarray:
        is_gram = x.shape == (self.matrix.shape[1],) * 2
        memory = self._gram_budget(x.dtype) if is_gram else self._memory
        with np.errstate(all="ignore"):
            return driver.compute(x, memory=memory)

    def _seconds(self, x: Array, memory: int) -> float:
        executable = driver.executable_for([x], memory, "truncated_svd")
        return executable.tiled_plan().pipeline.seconds


def _conjugate(x: Any) -> Any:
    return x.conj() if x.dtype.kind == "c" else x


def _check_range(values: np.ndarray, may_vanish: bool) -> None:
    """Raise unless the values, and their squares as doubles, are far from the ends of
    their range."""
    limits, size = np.finfo(values.dtype), float(abs(values).max())
    least = 0 if may_vanish else max(float(limits.tiny) ** 0.5, 1e-60)
    if not least <= size <= min(float(limits.max) / 1e6, 1e60):
        raise OutOfRange
