"""Checksums that tell whether an operand has changed since the line that used it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache
from math import gcd, prod
from typing import Any

import numpy as np
import xxhash

from contractile.contraction import Shape
from contractile.ir import Load, Node
from contractile.storage import Source
from contractile.storage.regions import batches, whole
from contractile.worker.arrays import read_block

_PIECE_VALUES = 2**16
# The sample of an array in memory is all of it up to so many bytes, which take under a
# millisecond, and otherwise so many values.
_WHOLE_BYTES, _SAMPLE_VALUES = 2**23, 2**14
# A sample of a file is this many runs of values, since each costs a request.
_SAMPLE_RUNS, _RUN_VALUES = 128, 512
# Square roots of primes, whose multiples fall evenly, and independently of each other.
_IRRATIONALS = np.sqrt([2, 3, 5, 7, 11, 13, 17, 19]) % 1


class Checksum:
    """The key of a load whose values the user could change before the job runs.

    ``measure`` gives a digest of the values as they are now, ``operand`` describes
    them in the error, and ``identity`` tells the array from others. Checksums of an
    unchanged array are equal, so two uses of it are one load.
    """

    def __init__(
        self, measure: Callable[[], bytes], operand: str, identity: Hashable = None
    ) -> None:
        self._measure, self._operand = measure, operand
        self._digest, self._identity = measure(), identity

    def verify(self) -> None:
        if self._measure() != self._digest:
            raise ValueError(
                f"{self._operand} has changed since the line that used it, and it "
                "was not copied, to save memory. Compute the result before you change "
                "the array, or pass a copy. To have it read as it is when the job "
                "runs, wrap it in ct.asarray"
            )

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Checksum)
            and self._digest == other._digest
            and self._identity == other._identity
        )

    def __hash__(self) -> int:
        return hash(self._digest)

    def __reduce__(self) -> tuple[Any, ...]:
        """Verify the values and pickle as None, since a pickle copies them."""
        self.verify()
        return type(None), ()


def checksums_of(nodes: Iterable[Node]) -> list[Checksum]:
    return [x.key for x in nodes if isinstance(x, Load) and isinstance(x.key, Checksum)]


def verify(*checksums: Checksum | None) -> None:
    """Raise ValueError if an operand has changed. None was verified when pickled."""
    for checksum in checksums:
        if checksum is not None:
            checksum.verify()


def digest_of_array(array: np.ndarray) -> bytes:
    """Hash all the values in C order, without copying more than a small piece."""
    if array.flags.c_contiguous:
        return xxhash.xxh3_128_digest(array.reshape(-1).view(np.uint8).data)
    pieces = np.nditer(  # type: ignore[call-overload]  # The stubs lack "contig".
        array,
        ["external_loop", "buffered", "zerosize_ok"],
        [["readonly", "contig"]],
        order="C",
        buffersize=_PIECE_VALUES,
    )
    return _digest_of_pieces(pieces)


def digest_of_array_sample(array: np.ndarray) -> bytes:
    if array.nbytes <= _WHOLE_BYTES:
        return digest_of_array(array)
    # Rising flat indices are quicker, but ``take`` would copy any other layout whole.
    if array.flags.c_contiguous and array.flags.aligned:
        return digest_of_array(array.take(_flat_spread(array.shape)))
    return digest_of_array(array[_spread(array.shape, _SAMPLE_VALUES)])


def digest_of_source(source: Source) -> bytes:
    """Hash all the values, which are read a small piece at a time."""
    rank = len(source.shape)
    laid = tuple(source.shape[axis] for axis in source.order)
    regions = (
        tuple(region[source.order.index(axis)] for axis in range(rank))
        for region in batches(whole(laid), (1,) * rank, _PIECE_VALUES)
    )
    return _digest_of_pieces(read_block(source, region) for region in regions)


def digest_of_source_sample(source: Source) -> bytes:
    if prod(source.shape) <= _SAMPLE_RUNS * _RUN_VALUES:
        return digest_of_source(source)
    runs = [
        _RUN_VALUES if n == source.order[-1] else 1 for n in range(len(source.shape))
    ]
    regions = (
        tuple(
            (int(start), min(int(start) + run, length))
            for start, run, length in zip(corner, runs, source.shape, strict=True)
        )
        for corner in zip(*_spread(source.shape, _SAMPLE_RUNS), strict=True)
    )
    return _digest_of_pieces(read_block(source, region) for region in regions)


def _digest_of_pieces(pieces: Iterable[np.ndarray]) -> bytes:
    digest = xxhash.xxh3_128()
    for piece in pieces:
        digest.update(piece.reshape(-1).view(np.uint8).data)
    return digest.digest()


@lru_cache(maxsize=16)
def _flat_spread(shape: Shape) -> np.ndarray:
    return np.sort(np.ravel_multi_index(_spread(shape, _SAMPLE_VALUES), shape))


@lru_cache(maxsize=16)
def _spread(shape: Shape, count: int) -> tuple[np.ndarray, ...]:
    """Choose ``count`` points evenly over an array, from its first to its last value.

    Along each axis they advance by a step that shares no factor with its length, so
    they meet every index of an axis that is shorter than ``count``. A change to any
    one row or column is then seen.
    """
    indices = []
    for axis, length in enumerate(shape):
        step = int(length * _IRRATIONALS[axis % len(_IRRATIONALS)])
        while gcd(step, length) != 1:
            step += 1
        indices.append(np.append(np.arange(count - 1) * step % length, length - 1))
    return tuple(indices)
