"""The leading singular values and vectors of any program."""

from __future__ import annotations

import os
from functools import cached_property
from math import frexp, isfinite
from numbers import Real
from typing import Any

import numpy as np

from contractile import driver
from contractile.api.array import Array
from contractile.api.contractions.arguments import as_integer
from contractile.api.contractions.call import Call
from contractile.api.creation import asarray
from contractile.api.linalg.blocks import random_start, widened
from contractile.api.linalg.checkpoints import Arrays, Checkpoint, Record, record_of
from contractile.api.linalg.passes import OutOfRange, Passes, gram_times
from contractile.api.linalg.search import Search
from contractile.api.linalg.stored_reductions import with_reductions_stored
from contractile.api.numpy.constructors import eye
from contractile.api.statistics import small_reductions, with_values
from contractile.dask_interop.inputs import from_node
from contractile.driver.job import Job
from contractile.ir import Node
from contractile.partition import Plan
from contractile.scheduler_config.blas import single_threaded_blas
from contractile.scheduler_config.resources import Imagined

# The share of the budget that the small reductions beneath the matrix may take.
_STATISTICS_SHARE = 0.3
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

    It runs at the call, in a few passes over ``x``, whose values need never be stored.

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
    job = TruncatedSvd(x, k, tol, seed, memory, checkpoint, job_id)
    if checkpoint is not None:
        job.checkpoint.claim(job.record)
    return job.run()


class TruncatedSvd:
    """One call of `truncated_svd`, with its arguments checked.

    It works on the matrix or its transpose, whichever is tall.
    """

    def __init__(
        self,
        x: Any,
        k: int,
        tol: float,
        seed: int,
        memory: int | str | None,
        checkpoint: str | os.PathLike[str] | None,
        job_id: str | None,
    ) -> None:
        self._call = call = Call("truncated_svd", {"x": x}, None)
        self._k, self._seed = _checked(call, k, tol, seed)
        if job_id is not None and not isinstance(job_id, str):
            raise TypeError(f"truncated_svd: job_id must be a string, not {job_id!r}")
        self._tol, self._memory, self._job_id = float(tol), memory, job_id
        self._job = Job(call.operation, [call.finish(call.operands[0], memory)], None)
        self._budget = self._job.resources.memory
        self._is_wide = call.shapes[0][0] < call.shapes[0][1]
        is_exact = call.dtype.kind in "biu"
        self.dtype = np.result_type(call.dtype, float if is_exact else np.float32)
        self.checkpoint = Checkpoint(checkpoint, self._job)
        self._has_checkpoint = checkpoint is not None

    @cached_property
    def record(self) -> Record:
        settings = {"k": self._k, "tol": self._tol, "seed": self._seed}
        return record_of(self._job, settings, self._job_id)

    def explain(self, imagined: Imagined) -> Plan:
        """Return the plan of the small reductions and one pass of block Lanczos."""
        tall = self._tall(self._call.operands[0])
        start = random_start(tall, self._k, self._seed, self._budget)
        product = gram_times(tall, start.block)
        budget = self._budget - start.held
        return driver.executable_for([product], budget, "explain", imagined).explain()

    def run(self, progress: bool | None = None) -> tuple[Array, Array, Array]:
        statistics = self._statistics(progress)
        places = {int(place): values for place, values in statistics.items()}
        tall = self._tall(with_values(self._call.operands[0], places))
        if (result := self.checkpoint.load("result")) is None:
            held = min(sum(x.nbytes for x in places.values()), self._budget // 2)
            stored = self._with_reductions_stored(tall, self._budget - held, progress)
            # BLAS's idle threads would spin beside the next pass.
            with single_threaded_blas():
                result = self._result(stored, self._budget - held, progress)
            if stored is not tall and self._may_read_stored():
                tall = stored
            self.checkpoint.check_inputs()
            self.checkpoint.save("result", result)
        long, short = _left_vectors(tall, result), result["right"].astype(self.dtype)
        values = result["values"] / (result["scale"] or 1)
        s = asarray(values.astype(np.finfo(self.dtype).dtype))
        if self._is_wide:
            return asarray(short.conj()), s, long.T
        return long, s, asarray(short.conj().T)

    def _may_read_stored(self) -> bool:
        """Tell whether vectors that read stored reductions are the same job in every
        run, so that a store of them can be resumed."""
        if self._has_checkpoint:  # A run that finds the result stores nothing.
            return False
        try:
            self._job.identity(None, resume=True)
        except ValueError:  # A change to some input would go unseen.
            return False
        return True

    def _tall(self, node: Node) -> Array:
        matrix = self._call.finish(node, self._memory).astype(self.dtype)
        return matrix.T if self._is_wide else matrix

    def _statistics(self, progress: bool | None) -> Arrays:
        """Compute the small reductions beneath the matrix, all in one job."""
        if (arrays := self.checkpoint.load("statistics")) is not None:
            return arrays
        room = int(_STATISTICS_SHARE * self._budget)
        arrays = {}
        if small := small_reductions(self._call.operands[0], room):
            budget = self._budget - sum(x.nbytes for x in small.values())
            lazies = list(map(from_node, small.values()))
            job = driver.executable_for(lazies, budget, self._call.operation)
            arrays = dict(zip(map(str, small), job.run(progress=progress), strict=True))
        self.checkpoint.save("statistics", arrays)
        return arrays

    def _with_reductions_stored(
        self, tall: Array, budget: int, progress: bool | None
    ) -> Array:
        start = random_start(tall, self._k, self._seed, budget)
        return with_reductions_stored(tall, start.block, budget - start.held, progress)

    def _result(self, tall: Array, budget: int, progress: bool | None) -> Arrays:
        """Search, with the matrix scaled if its squares prove to be out of range."""
        if (known := self.checkpoint.load("scale")) is None:
            try:
                return self._searched(tall, budget, progress) | {"scale": np.array(1.0)}
            except OutOfRange:
                scale = _scale(Passes(tall, budget, progress), self.dtype)
                self.checkpoint.save("scale", known := {"scale": np.array(scale)})
        if not known["scale"]:
            unit = np.eye(tall.shape[1], self._k)
            return known | {"values": np.zeros(self._k), "right": unit}
        return known | self._searched(tall * float(known["scale"]), budget, progress)

    def _searched(self, tall: Array, budget: int, progress: bool | None) -> Arrays:
        start = random_start(tall, self._k, self._seed, budget)
        start = widened(start, tall, self._seed, budget)
        passes = Passes(tall, budget - start.held, progress)
        search = Search(passes, self._k, self._tol, start, self.checkpoint)
        values, right, coefficients = search.run()
        leading = right[abs(right).argmax(0), range(self._k)]
        phases = leading.conj() / abs(leading)
        right, coefficients = right * phases, coefficients * phases
        return {"values": values, "right": right, "coefficients": coefficients}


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


def _left_vectors(tall: Array, result: Arrays) -> Array:
    """Return the lazy product that gives the left vectors."""
    values, scale = result["values"], float(result["scale"])
    if not scale:  # Any orthonormal vectors are those of a matrix of zeros.
        return eye(tall.shape[0], len(values), dtype=tall.dtype)
    coefficients = result["coefficients"]
    scaled = tall if scale == 1 else tall * scale
    left = scaled.astype(coefficients.dtype) @ asarray(coefficients)
    if values[-1] < _WELL_DETERMINED * values[0]:
        q, r = np.linalg.qr(left)
        left = q * np.where(r.diagonal().real < 0, -1, 1).astype(q.dtype)
    return left.astype(tall.dtype)
