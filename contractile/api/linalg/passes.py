"""The passes of a truncated SVD over its matrix, each of them an ordinary program."""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property
from math import inf
from typing import Any

import numpy as np

from contractile import driver
from contractile.api.array import Array, as_array
from contractile.api.creation import asarray
from contractile.api.persisting import persist
from contractile.dask_interop.inputs import from_node
from contractile.driver.job import Job
from contractile.driver.worker_copies import WorkerCopy
from contractile.ir import Node

# The shares of the budget that a Gram matrix may take, and the matrix if it is held.
_GRAM_SHARE, _HELD_SHARE = 0.3, 0.4
# A matrix is held if a pass then takes under this share of the time.
_WORTH_HOLDING = 0.4
WORTH_PLANNING = 0.3
"""The seconds of a pass from which other ways to do it are worth estimating."""


class OutOfRange(Exception):
    """A product is not finite, or so small that its terms may have underflowed."""


class Passes:
    """Computes products of a tall matrix ``A``, inside a budget."""

    def __init__(self, matrix: Array, memory: int, progress: bool | None) -> None:
        self.matrix, self.memory, self._progress = matrix, memory, progress
        self._estimates: dict[Any, float] = {}
        self._may_hold = matrix.nbytes <= _HELD_SHARE * memory

    def gram(self, dtype: np.dtype) -> np.ndarray:
        """Compute ``A^H A``."""
        gram = self._computed(_gram(self.matrix, dtype), self._beside_gram(dtype))
        _check_range(gram.diagonal(), may_vanish=False)
        return gram

    def product(self, block: np.ndarray, is_first: bool) -> np.ndarray:
        """Compute ``A^H A @ block``, in the block's dtype."""
        product = self._computed(gram_times(self.matrix, block), self.memory)
        _check_range(product, may_vanish=not is_first)
        return product

    def largest(self) -> float:
        """Compute the largest magnitude of a real or imaginary part, or NaN."""
        sizes: Any = abs(self.matrix.real)
        if self.matrix.dtype.kind == "c":
            sizes = np.maximum(sizes, abs(self.matrix.imag))
        return float(self._computed(sizes.max(), self.memory))

    def hold_if_faster(self, block: np.ndarray) -> None:
        """Keep the matrix's values in memory, if they fit and are slow to come by.

        On a cluster, that is the memory of the workers that make them.
        """
        if self.later_seconds(block) < self.product_seconds(block):
            if self._copy is None:
                self.matrix = persist(self.matrix, memory=self.memory)
            else:
                with suppress(ValueError):  # Making it takes scratch storage.
                    self.matrix = _array_of(self._copy.start())
                    self.memory -= self._copy.bytes_per_worker
            self._may_hold = False
            self._estimates.clear()

    def later_seconds(self, block: np.ndarray) -> float:
        """Estimate the time of ``product`` after ``hold_if_faster``."""
        seconds = self.product_seconds(block)
        if not self._may_hold or seconds < WORTH_PLANNING:
            return seconds
        if (key := ("held", block.shape, block.dtype)) not in self._estimates:
            try:
                self._estimates[key] = self._held_seconds(block)
            except ValueError:  # No plan fits in the budget.
                self._estimates[key] = inf
        held = self._estimates[key]
        return held if held < _WORTH_HOLDING * seconds else seconds

    def lanczos_seconds(self, block: np.ndarray, count: float) -> float:
        """Estimate the time of so many products, and of holding the matrix for them."""
        first, later = self.product_seconds(block), self.later_seconds(block)
        return count * later + (first if later < first else 0)

    def gram_seconds(self, dtype: np.dtype) -> float:
        """Estimate the time of ``gram``, which is infinite if it does not fit."""
        if (room := self._beside_gram(dtype)) < (1 - _GRAM_SHARE) * self.memory:
            return inf
        if dtype not in self._estimates:
            try:
                self._estimates[dtype] = _seconds(_gram(self.matrix, dtype), room)
            except ValueError:  # No plan fits in the room.
                self._estimates[dtype] = inf
        return self._estimates[dtype]

    def product_seconds(self, block: np.ndarray) -> float:
        if (key := (block.shape, block.dtype)) not in self._estimates:
            product = gram_times(self.matrix, block)
            self._estimates[key] = _seconds(product, self.memory)
        return self._estimates[key]

    def _held_seconds(self, block: np.ndarray) -> float:
        if self._copy is None:  # This array is never touched.
            held = asarray(np.empty(self.matrix.shape, self.matrix.dtype))
            return _seconds(gram_times(held, block), self.memory)
        held = _array_of(self._copy.stand_in)
        room = self.memory - self._copy.bytes_per_worker
        return _seconds(gram_times(held, block), room)

    @cached_property
    def _copy(self) -> WorkerCopy | None:
        job = Job("truncated_svd", [self.matrix], self.memory)
        return None if job.client is None else WorkerCopy(job)

    def _beside_gram(self, dtype: np.dtype) -> int:
        return self.memory - self.matrix.shape[1] ** 2 * dtype.itemsize

    def _computed(self, x: Array, memory: int) -> np.ndarray:
        with np.errstate(all="ignore"):
            return driver.compute(x, memory=memory, progress=self._progress)


def gram_times(matrix: Array, block: np.ndarray) -> Array:
    matrix = matrix.astype(block.dtype)
    images = matrix @ asarray(np.ascontiguousarray(block))
    return _conjugate(matrix.T @ _conjugate(images))


def _array_of(node: Node) -> Array:
    return as_array(from_node(node))


def _gram(matrix: Array, dtype: np.dtype) -> Array:
    matrix = matrix.astype(dtype)
    return _conjugate(matrix).T @ matrix


def _seconds(x: Array, memory: int) -> float:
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
