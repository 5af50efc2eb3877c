"""The leading singular values and vectors of any program."""

from __future__ import annotations

import os
from math import frexp, isfinite
from numbers import Real
from typing import Any

import numpy as np

from contractile import driver
from contractile.api.array import Array
from contractile.api.contractions.arguments import as_integer
from contractile.api.contractions.call import Call
from contractile.api.creation import asarray
from contractile.api.linalg.checkpoints import Checkpoint
from contractile.api.linalg.krylov import Estimates
from contractile.api.linalg.passes import OutOfRange, Passes
from contractile.api.linalg.search import Search
from contractile.api.numpy.constructors import eye
from contractile.api.statistics import small_reductions, with_values
from contractile.dask_interop.inputs import from_node
from contractile.driver import TooLargeError
from contractile.driver.job import Job
from contractile.ir import Node
from contractile.partition import amount

# The shares of the budget that the small reductions and the basis may take.
_STATISTICS_SHARE, _BASIS_SHARE = 0.3, 0.4
# The blocks that a pass and the algebra after it hold beside the basis, in double
# precision, and the fewest and the most blocks of the basis itself.
_TEMPORARY_BLOCKS, _FEWEST_BLOCKS, _MOST_BLOCKS = 5, 3, 8
# Below this share of the largest value, rounding spoils a left vector's orthogonality.
_WELL_DETERMINED = 1e-5


def truncated_svd(
    x: Any,
    k: int,
    *,
    tol: float = 1e-4,
    seed: int = 0,
    memory: int | str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    job_id: str | None = None,
) -> tuple[Array, Array, Array]:
    """The ``k`` largest singular values of a matrix, and their vectors.

    It runs at the call, in a few passes over ``x``, whose values are never stored.

    Parameters
    ----------
    x
        A matrix: a file, an array, or any program.
    k
        The number of values, from 1 to the length of the shorter side.
    tol
        The relative error that each value may have.
    seed
        Fixes the random vectors from which the iteration starts.
    memory
        As for ``compute``.
    checkpoint
        A folder in which each pass is saved. The same call goes on from what it finds
        there. The folder stays until you remove it.
    job_id
        As for ``store``: stands for inputs whose changes a checkpoint cannot detect.

    Returns
    -------
    u, s, vt
        As from ``np.linalg.svd``, with ``k`` columns, values and rows. The vectors of
        the longer side are lazy, and cost one more pass. In each vector of the shorter
        side (``vt``, if ``x`` is square), the entry of largest magnitude is positive.

    Raises
    ------
    numpy.linalg.LinAlgError
        If ``x`` has NaN or infinity, or the values do not converge.

    Examples
    --------
    >>> import contractile as ct
    >>> u, s, vt = ct.linalg.truncated_svd([[3.0, 0.0], [0.0, 2.0], [4.0, 0.0]], 1)
    >>> s.compute().round(6), vt.compute().round(6) + 0
    (array([5.]), array([[1., 0.]]))
    """
    call = Call("truncated_svd", {"x": x}, None)
    k, seed = _checked(call, k, tol, seed)
    given = call.finish(call.operands[0], memory)
    job = Job(call.operation, [given], None)
    saved = Checkpoint(checkpoint, job, {"k": k, "tol": tol, "seed": seed}, job_id)
    node, held = _with_statistics(call.operands[0], job.resources.memory, saved)
    matrix = call.finish(node, memory)
    is_wide = node.shape[0] < node.shape[1]
    tall = matrix.T if is_wide else matrix
    long, values, short = _of_tall(
        tall, k, float(tol), seed, job.resources.memory - held, saved
    )
    if is_wide:
        return asarray(short.conj()), asarray(values), long.T
    return long, asarray(values), asarray(short.conj().T)


def _checked(call: Call, k: Any, tol: Any, seed: Any) -> tuple[int, int]:
    if call.rank(0) != 2:
        raise np.linalg.LinAlgError(
            f"truncated_svd: {call.describe(0)}, must be a matrix"
        )
    if call.dtype.char in "gG":
        raise TypeError(f"truncated_svd: {call.dtype} is unsupported in linalg")
    k, most = as_integer(k, "truncated_svd: k"), min(call.shapes[0])
    if not 1 <= k <= most:
        raise call.error(
            f"k is {k}, but must be at least 1 and at most the shorter side of "
            f"{call.describe(0)}"
        )
    if not isinstance(tol, Real) or not 0 < float(tol) < 1:
        raise call.error(f"tol is {tol!r}, but must be a number between 0 and 1")
    if (seed := as_integer(seed, "truncated_svd: seed")) < 0:
        raise call.error(f"seed is {seed}, but must not be negative")
    return k, seed


def _with_statistics(node: Node, budget: int, saved: Checkpoint) -> tuple[Node, int]:
    """Return the matrix with its small reductions computed, and their bytes."""
    arrays = saved.load("statistics")
    if arrays is None:
        small = small_reductions(node, int(_STATISTICS_SHARE * budget))
        room = budget - sum(x.nbytes for x in small.values())
        lazies = list(map(from_node, small.values()))
        values = driver.executable_for(lazies, room).run(progress=None) if small else []
        arrays = dict(zip(map(str, small), values, strict=True))
        saved.save("statistics", arrays)
    held = min(sum(x.nbytes for x in arrays.values()), budget // 2)
    return with_values(node, {int(n): x for n, x in arrays.items()}), held


def _of_tall(
    matrix: Array, k: int, tol: float, seed: int, budget: int, saved: Checkpoint
) -> tuple[Array, np.ndarray, np.ndarray]:
    """Return the lazy left vectors, the values and the right vectors, as columns."""
    exact = matrix.dtype.kind in "biu"
    dtype = np.dtype(float) if exact else np.promote_types(matrix.dtype, np.float32)
    start = _random_block(matrix.shape[1], k, dtype, seed)
    capacity, held = _room_for_basis(start, k, budget)
    matrix, scale = matrix.astype(dtype), 1.0

    def search() -> Estimates:
        passes = Passes(matrix, budget - held)
        return Search(passes, k, tol, start, capacity, saved).run()

    if (known := saved.load("scale")) is None:
        try:
            found = search()
        except OutOfRange:
            known = {"scale": np.array(_scale(Passes(matrix, budget), dtype))}
            saved.save("scale", known)
    if known is not None:
        if not (scale := float(known["scale"])):
            return _of_zeros(matrix, k)
        matrix = matrix * scale
        found = search()
    values, right = found.values, found.right
    leading = right[abs(right).argmax(0), range(k)]
    phases = leading.conj() / abs(leading)
    left = _left_vectors(matrix, values, found.coefficients * phases)
    real = np.finfo(dtype).dtype
    return left, (values / scale).astype(real), (right * phases).astype(dtype)


def _random_block(length: int, k: int, dtype: np.dtype, seed: int) -> np.ndarray:
    """Draw the first block, with spare columns that speed up convergence."""
    lanes = 64 // max(dtype.itemsize, 8) * (2 if dtype == np.float32 else 1)
    width = min(length, -(-(k + max(6, k // 4)) // lanes) * lanes)
    rng = np.random.default_rng(seed)
    return rng.standard_normal((length, width), np.float32).astype(dtype, copy=False)


def _room_for_basis(start: np.ndarray, k: int, budget: int) -> tuple[int, int]:
    """Return the bytes that the basis may take, and that the whole search holds."""
    block = start.size * np.promote_types(start.dtype, float).itemsize
    blocks = min(_MOST_BLOCKS, int(_BASIS_SHARE * budget) // block - _TEMPORARY_BLOCKS)
    capacity = max(blocks, _FEWEST_BLOCKS) * block
    held = capacity + _TEMPORARY_BLOCKS * block
    if held > 0.8 * budget:
        raise TooLargeError(
            f"truncated_svd: for k={k} and a shorter side of {len(start):,} its "
            f"vectors take {amount(held, 'B')}, too much of the budget of "
            f"{amount(budget, 'B')}: lower k, or raise memory="
        )
    return capacity, held


def _scale(passes: Passes, dtype: np.dtype) -> float:
    """Return a power of two that brings the entries near 1, or 0 if they are all 0."""
    if not isfinite(largest := passes.largest()):
        raise np.linalg.LinAlgError(
            f"truncated_svd: x has {'NaN' if np.isnan(largest) else 'infinity'}, so "
            "the SVD did not converge. A column without variance gives NaN when it is "
            "scaled; np.nan_to_num replaces that with 0"
        )
    limit = np.finfo(dtype).maxexp - 2
    return 2.0 ** max(-limit, min(limit, -frexp(largest)[1])) if largest else 0.0


def _of_zeros(matrix: Array, k: int) -> tuple[Array, np.ndarray, np.ndarray]:
    (rows, columns), dtype = matrix.shape, matrix.dtype
    left = eye(rows, k, dtype=dtype)
    return left, np.zeros(k, np.finfo(dtype).dtype), np.eye(columns, k, dtype=dtype)


def _left_vectors(matrix: Array, values: np.ndarray, coefficients: np.ndarray) -> Array:
    """Return the lazy product that gives the left vectors."""
    left = matrix.astype(coefficients.dtype) @ asarray(coefficients)
    if values[-1] < _WELL_DETERMINED * values[0]:
        q, r = np.linalg.qr(left)
        left = q * np.where(r.diagonal().real < 0, -1, 1).astype(q.dtype)
    return left.astype(matrix.dtype)
