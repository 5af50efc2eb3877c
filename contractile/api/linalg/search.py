"""The search of a truncated SVD: which pass comes next, and when to stop.

It starts in the matrix's own precision, with a Gram matrix or with block Lanczos,
whichever the planner expects to be faster. Both square the matrix, so values far below
the largest drown in rounding errors. Where that happens it starts again from the
vectors found so far, whose products each have errors in proportion to their own size.
Only if that is not enough does it go on in double precision.
"""

from __future__ import annotations

import logging
from itertools import count
from math import inf, log
from typing import Any

import numpy as np

from contractile.api.linalg.blocks import FEWEST_BLOCKS, Start
from contractile.api.linalg.checkpoints import Checkpoint
from contractile.api.linalg.krylov import ROUNDING_FACTOR, Estimates, KrylovSpace, Ritz
from contractile.api.linalg.passes import Passes
from contractile.ir.reducers.base import double_of

_log = logging.getLogger(__name__)
MOST_PASSES = 300
# Lanczos takes about so many passes if the leading values stand out.
_USUAL_PASSES = 4
# The estimates of errors are rough, so they must be this share of the tolerance.
_SAFETY = 0.5
# From the fourth pass on, the estimate of what more passes would change is about so
# many times the truth or more, on spectra with and without gaps.
_OVERESTIMATE = 3
# A Gram matrix is decomposed whole if so many copies of it fit, and its side is at most
# so many blocks longer than what Lanczos has multiplied without settling.
_EIGH_COPIES, _EIGH_BLOCKS = 6, 10


class Search:
    """Finds the ``k`` leading singular values and vectors of a tall matrix."""

    def __init__(
        self,
        passes: Passes,
        k: int,
        tol: float,
        start: Start,
        checkpoint: Checkpoint,
    ) -> None:
        self._passes, self._k, self._tol = passes, k, tol
        self._capacity, self._checkpoint = start.capacity, checkpoint
        self._own_eps = float(np.finfo(start.block.dtype).eps)
        self._count = 0
        """The passes so far."""
        self._may_use_gram = True
        self._gram: np.ndarray | None = None
        self._errors: list[float] = []
        """After each pass since the last start, the worst error over its allowance."""
        self._space = self._started(start.block)
        if saved := checkpoint.load("search"):
            self._restore(saved)

    def run(self) -> Estimates:
        while True:
            if self._gram is not None:
                found = self._from_gram(self._gram)
            else:
                found = self._from_space() if self._space.multiplied else None
            if found is not None:
                return found
            self._next_pass()
            self._save()

    def _next_pass(self) -> None:
        if self._count >= MOST_PASSES:
            error = max(self._errors[-1:], default=1) * _SAFETY * self._tol
            raise np.linalg.LinAlgError(
                f"truncated_svd did not converge in {MOST_PASSES} passes: the error is "
                f"about {error:.1g}, and tol is {self._tol:g}. "
                "Singular values near the k-th lie too close together: raise tol or k"
            )
        block = self._space.block
        if self._gram_is_faster():
            self._gram = self._passes.gram(block.dtype)
        else:
            if not self._count:
                self._passes.hold_if_faster(block)
            self._space.extend(self._passes.product(block, self._count == 0))
        self._count += 1
        kind = "a block" if self._gram is None else "the Gram matrix"
        _log.info("pass %d gave %s, in %s", self._count, kind, block.dtype)

    def _gram_is_faster(self) -> bool:
        block, passes = self._space.block, self._passes
        if not self._may_use_gram or (gram := passes.gram_seconds(block.dtype)) == inf:
            return False
        return gram < passes.lanczos_seconds(block, self._passes_left())

    def _passes_left(self) -> float:
        """Extrapolate how many more passes Lanczos needs."""
        if len(self._errors) < 3:
            return _USUAL_PASSES - len(self._errors)
        earlier, latest = self._errors[-2:]
        if not 1 < latest < earlier:
            return len(self._errors)
        return log(latest) / log(earlier / latest)

    def _from_space(self) -> Estimates | None:
        """Return the result if it is accurate. Start again if rounding prevents it."""
        space, k = self._space, self._k
        ritz = space.ritz()
        allowed, rounding = self._allowed(ritz.values), ritz.rounding[:k]
        errors = ritz.truncation[:k] / np.maximum(allowed, rounding)
        errors /= _OVERESTIMATE if len(self._errors) >= 3 else 1
        self._errors.append(float(errors.max()))
        is_first_block = space.multiplied == space.width and space.block.size
        if is_first_block or errors.max() > 1:
            return None
        if (rounding <= allowed).all():
            return space.estimates(ritz, k)
        self._start_again(ritz.values, space.vectors(ritz))
        return None

    def _from_gram(self, gram: np.ndarray) -> Estimates | None:
        """Return the result if it is accurate, and otherwise start again from it."""
        eps, k = float(np.finfo(gram.dtype).eps), self._k
        values, right = self._eigenpairs(gram, eps)
        rounding = eps * values[0] ** 2 / values[:k]
        if (rounding <= self._allowed(values)).all():
            coefficients = (right / values).astype(right.dtype)
            return Estimates(values[:k], right[:, :k], coefficients[:, :k])
        self._gram = None
        self._start_again(values, right)
        return None

    def _eigenpairs(
        self, gram: np.ndarray, eps: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the roots of a block's worth of eigenvalues, and their vectors."""
        space, width = self._space, self._space.width
        wide = double_of(gram.dtype)
        fits = _EIGH_COPIES * gram.size * wide.itemsize <= self._passes.memory
        for number in count():
            if fits and len(gram) <= (_EIGH_BLOCKS + number) * width:
                squares, vectors = np.linalg.eigh(gram.astype(wide, copy=False))
                values = np.sqrt(np.maximum(squares, eps * squares[-1]))[::-1]
                return values[:width], vectors[:, ::-1][:, :width].astype(gram.dtype)
            space.extend(gram @ space.block)
            ritz = space.ritz()
            # These products are cheap, so the vectors are made accurate too.
            goal = self._tol * (1e-2 if number < MOST_PASSES // 3 else _SAFETY)
            if not space.block.size or (
                number and _has_settled(ritz, self._k, goal, eps)
            ):
                break
            if number == 10 * MOST_PASSES:
                raise np.linalg.LinAlgError(
                    "truncated_svd did not converge: singular values near the k-th lie "
                    f"too close together for a tol of {self._tol:g}: raise tol or k"
                )
        return ritz.values, space.vectors(ritz)

    def _allowed(self, values: np.ndarray) -> np.ndarray:
        """Return the error that each of the first ``k`` values may have.

        A value below the rounding of the matrix's own entries need only be shown to be
        so small, and none is better known than double precision allows.
        """
        top, values = values[0], values[: self._k]
        zero = self._own_eps * top / 4
        allowed = np.where(values > zero, _SAFETY * self._tol * values, zero)
        return np.maximum(allowed, 16 * ROUNDING_FACTOR * np.finfo(float).eps * top)

    def _start_again(self, values: np.ndarray, vectors: np.ndarray) -> None:
        """Start from the vectors found, in double precision if single will not do."""
        dtype = vectors.dtype
        rounding = 1.5 * ROUNDING_FACTOR * float(np.finfo(dtype).eps) * values[0]
        is_enough = (rounding <= self._allowed(values)).all()
        wider = dtype if is_enough else double_of(dtype)
        self._may_use_gram = wider != dtype
        self._space, self._errors = self._started(vectors.astype(wider)), []

    def _started(self, block: np.ndarray) -> KrylovSpace:
        return KrylovSpace.starting_from(block, self._capacity)

    def _save(self) -> None:
        space = self._space
        arrays: dict[str, Any] = {"basis": space.basis, "images": space.images}
        arrays |= {"width": space.width, "passes": self._count, "errors": self._errors}
        arrays |= {"may_use_gram": self._may_use_gram}
        if self._gram is not None:
            arrays["gram"] = self._gram
        self._checkpoint.save("search", arrays)

    def _restore(self, saved: dict[str, np.ndarray]) -> None:
        basis, width = saved["basis"], int(saved["width"])
        # A run with another budget may have chosen another width.
        self._capacity = max(self._capacity, min(len(basis), FEWEST_BLOCKS * width))
        self._space = KrylovSpace(basis, saved["images"], width, self._capacity)
        self._count, self._errors = int(saved["passes"]), saved["errors"].tolist()
        self._may_use_gram, self._gram = bool(saved["may_use_gram"]), saved.get("gram")


def _has_settled(ritz: Ritz, k: int, tol: float, eps: float) -> bool:
    """Tell whether the values of a Gram matrix are as exact as they need or can be."""
    values = ritz.values[:k]
    rounding = eps * values[0] ** 2 / values
    return bool((ritz.truncation[:k] <= np.maximum(tol * values, rounding / 10)).all())
