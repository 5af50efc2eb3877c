"""NumPy's QR and SVD, and what follows from them, for matrices with one short side."""

from __future__ import annotations

from typing import Any

import numpy as np

from contractile.api.array import Array
from contractile.api.linalg.calls import ITERATIVE_SOLVER, ITERATIVE_SVD, LinalgCall
from contractile.api.numpy.handlers import as_ours
from contractile.api.numpy.table import composed, require
from contractile.ir import Node, build
from contractile.ir.linalg import lapack, tsqr
from contractile.ir.linalg.lapack import real_dtype, result_dtype, transposed
from contractile.ir.ops.apply import Output, apply

_QRResult: Any = type(np.linalg.qr([[1]]))
_SVDResult: Any = type(np.linalg.svd([[1]]))
_NOT_GIVEN: Any = object()


@composed(np.linalg.qr)
def qr(a: Any, mode: str = "reduced") -> Any:
    require(mode in ("reduced", "complete", "r"))
    call = LinalgCall(np.linalg.qr, ITERATIVE_SVD)
    matrix = call.matrices(a)
    (rows, columns), dtype = matrix.shape[-2:], result_dtype(matrix)
    if tsqr.is_tall(transposed(matrix)):  # The first columns determine Q.
        whole = call.array(matrix, dtype)
        q = qr(whole[..., :rows]).Q
        r = np.triu(q.conj().mT @ whole)
        return r if mode == "r" else _QRResult(q, r)
    if mode == "r":
        return call.array(tsqr.triangle(matrix), dtype)
    if mode == "complete" and rows > columns:
        call.advice = 'Pass mode="reduced" for the thin factors'
    elif tsqr.is_tall(matrix):
        tree = tsqr.Tree(matrix)
        orthonormal = tree.q_times(build.load(np.eye(columns)), dtype)
        return _QRResult(call.array(orthonormal), call.array(tree.r, dtype))
    return _QRResult(*map(call.array, lapack.qr(matrix, mode == "complete")))


@composed(np.linalg.svd)
def _svd(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    call = LinalgCall(np.linalg.svd, ITERATIVE_SVD)
    matrix = call.matrices(a, square=bool(hermitian))
    if not compute_uv:
        return call.array(singular_values(matrix, bool(hermitian)))
    if full_matrices and matrix.shape[-1] != matrix.shape[-2]:
        call.advice = f"Pass full_matrices=False for the thin factors. {ITERATIVE_SVD}"
        factors = lapack.svd(matrix, full=True)
    else:
        factors = thin_svd(matrix, bool(hermitian))
    return _SVDResult(*map(call.array, factors))


def thin_svd(a: Node, hermitian: bool = False) -> list[Node]:
    if tsqr.is_tall(transposed(a)):
        u, s, vh = thin_svd(transposed(a))
        return [transposed(vh), s, transposed(u)]
    if not tsqr.is_tall(a):
        return lapack.svd(a, hermitian=hermitian)
    tree, dtype = tsqr.Tree(a), result_dtype(a)
    u, s, vh = lapack.svd(tree.r)
    return [tree.q_times(u, dtype), build.cast(s, real_dtype(a)), build.cast(vh, dtype)]


def singular_values(a: Node, hermitian: bool = False) -> Node:
    tall = transposed(a) if tsqr.is_tall(transposed(a)) else a
    return build.cast(lapack.svdvals(tsqr.condensed(tall), hermitian), real_dtype(a))


@composed(np.linalg.svdvals)
def _svdvals(x: Any, /) -> Array:
    call = LinalgCall(np.linalg.svdvals, ITERATIVE_SVD)
    return call.array(singular_values(call.matrices(x)))


@composed(np.linalg.pinv)
def _pinv(
    a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = _NOT_GIVEN
) -> Array:
    call = LinalgCall(np.linalg.pinv, ITERATIVE_SOLVER)
    matrix = call.matrices(a, square=bool(hermitian))
    if rtol is _NOT_GIVEN:
        rcond = 1e-15 if rcond is None else rcond
    elif rcond is not None:
        raise ValueError("`rtol` and `rcond` can't be both set.")
    elif rtol is None:
        rcond = max(matrix.shape[-2:]) * np.finfo(matrix.dtype).eps
    else:
        rcond = rtol
    cutoff, stack = call.operand(rcond), matrix.shape[:-2]
    require(np.broadcast_shapes(cutoff.shape, stack) == stack)
    return call.array(_pseudo_inverse(matrix, cutoff, bool(hermitian)))


def _pseudo_inverse(a: Node, rcond: Node, hermitian: bool) -> Node:
    if tsqr.is_tall(transposed(a)):
        return transposed(_pseudo_inverse(transposed(a), rcond, False))
    if not tsqr.is_tall(a):
        return lapack.pinv(a, rcond, hermitian)
    tree = tsqr.Tree(a)
    return _adjoint(tree.q_times(_adjoint(lapack.pinv(tree.r, rcond)), result_dtype(a)))


def _adjoint(a: Node) -> Node:
    return transposed(build.elementwise(np.conjugate, a) if a.dtype.kind == "c" else a)


@composed(np.linalg.matrix_rank)
def _matrix_rank(
    A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None
) -> Any:
    if rtol is not None and tol is not None:
        raise ValueError("`tol` and `rtol` can't be both set.")
    if (given := as_ours(A)).ndim < 2:
        return (given != 0).any().astype(np.intp)
    call = LinalgCall(np.linalg.matrix_rank, ITERATIVE_SVD)
    matrix = call.matrices(given, square=bool(hermitian))
    values = call.array(singular_values(matrix, bool(hermitian)))
    if tol is not None:
        limit = as_ours(tol)[..., None]
    elif rtol is not None:
        limit = values[..., :1] * as_ours(rtol)[..., None]
    else:
        limit = values[..., :1] * (max(matrix.shape[-2:]) * np.finfo(values.dtype).eps)
    return np.count_nonzero(values > limit, axis=-1)


@composed(np.linalg.cond)
def _cond(x: Any, p: Any = None) -> Any:
    """Plan the condition number in the 2-norm. The others are of square matrices."""
    require(p is None or (np.isscalar(p) and p in (2, -2)))
    call = LinalgCall(np.linalg.cond, ITERATIVE_SVD)
    values = singular_values(call.matrices(x))
    output = Output((), values.dtype)
    return call.array(apply(condition_number, [values, p == -2], [1], [output])[0])


def condition_number(values: np.ndarray, inverted: bool) -> np.ndarray:
    largest, smallest = values[..., 0], values[..., -1]
    with np.errstate(all="ignore"):
        ratio = smallest / largest if inverted else largest / smallest
    return np.where(largest == 0, np.inf, ratio)
