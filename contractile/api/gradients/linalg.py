"""The gradient rules of ``np.linalg``.

Like the functions, they read one triangle of a symmetric matrix. Those of singular and
eigenvectors need distinct values, and those of QR independent columns.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from contractile.api.gradients.applied import Use, function_rule
from contractile.api.gradients.backward import Cotangent, lazy, node_in, rule, through
from contractile.api.linalg.decompositions import condition_number
from contractile.ir import Node
from contractile.ir.linalg import lapack, tsqr
from contractile.ir.ops.apply import Output, apply
from contractile.ir.ops.row_factor import RowFactor
from contractile.ir.tracing import NoGradientError


def _over(x: Any, r: Any) -> Any:
    """Return ``x @ inv(r)``."""
    return np.linalg.solve(r.mT, x.mT).mT


def _folded(full: Any, is_upper: bool) -> Any:
    """Move a symmetric matrix's cotangent to the one triangle that was read."""
    lower = np.tril(full) + np.tril(full.mT, -1)
    return lower.mT if is_upper else lower


def _over_gaps(x: Any, values: Any) -> Any:
    """Divide ``x[i, j]`` by ``values[j] - values[i]``, and give 0 where that is 0."""
    gaps = values[..., None, :] - values[..., None]
    return np.where(gaps == 0, 0, x / gaps)


@function_rule(lapack.lapack_solve)
def _solve(use: Use, a: Any, rows: Any) -> Any:
    solved = _over(use.g, a[..., 0, :, :])
    return solved if use.operand else -(solved.mT @ use.value)[..., None, :, :]


@function_rule(lapack.lapack_inv)
def _inv(use: Use, a: Any) -> Any:
    return -use.value.mT @ use.g @ use.value.mT


@function_rule(lapack.lapack_det)
def _det(use: Use, a: Any) -> Any:
    matrices = node_in(a)
    output = Output(matrices.shape[-2:], matrices.dtype)
    return use.g[..., None, None] * lazy(apply(cofactors, [matrices], [2], [output])[0])


@lapack.lapack_costs(copies=7, buffers=7, flops=25)
def cofactors(a: np.ndarray) -> np.ndarray:
    """Return ``det(a) * inv(a).T``, which a singular matrix has too."""
    is_finite = np.isfinite(a).all((-2, -1), keepdims=True)
    found = np.empty(a.shape, a.dtype)
    a = np.where(is_finite, a, 0).astype(float)
    signs = np.linalg.slogdet(a).sign
    # Unlike the SVD, elimination stays accurate for rows of very unequal size.
    regular = a[signs != 0]
    inverses = np.linalg.inv(regular).mT
    found[signs != 0] = np.linalg.det(regular)[:, None, None] * inverses
    u, s, vh = np.linalg.svd(a[signs == 0])
    others = np.where(np.eye(a.shape[-1]), 1, s[:, None, :]).prod(-1)
    found[signs == 0] = u * (np.linalg.det(u @ vh)[:, None] * others)[:, None, :] @ vh
    return np.where(is_finite, found, np.nan)


@function_rule(cofactors)
def _cofactors(use: Use, a: Any) -> Any:
    def by_inverse(a: Any) -> Any:
        return np.linalg.det(a)[..., None, None] * np.linalg.inv(a).mT

    return through(by_inverse, use.g, a)


@function_rule(lapack.lapack_slogdet)
def _slogdet(use: Use, a: Any) -> Any:
    return use.g[..., None, None] * np.linalg.inv(a).mT if use.result else None


@function_rule(lapack.lapack_cholesky)
def _cholesky(use: Use, a: Any, upper: bool) -> Any:
    factor, g = (x.mT if upper else x for x in (use.value, use.g))
    inner = factor.mT @ g
    halved = (np.tril(inner) + np.tril(inner, -1)) / 2
    return _folded(_over(_over(halved, factor).mT, factor), upper)


@function_rule(lapack.lapack_eigh, lapack.lapack_eigvalsh)
def _eigh(use: Use, a: Any, triangle: Any) -> Any:
    values, vectors = np.linalg.eigh(a, triangle)
    if use.result:
        turned = vectors @ _over_gaps(vectors.mT @ use.g, values)
    else:
        turned = vectors * use.g[..., None, :]
    return _folded(turned @ vectors.mT, triangle.upper() == "U")


@function_rule(lapack.lapack_svdvals)
def _svdvals(use: Use, a: Any, hermitian: bool) -> Any:
    return _svd(use._replace(result=1), a, False, hermitian)


@function_rule(lapack.lapack_svd)
def _svd(use: Use, a: Any, full: bool, hermitian: bool) -> Any:
    if hermitian or (full and use.result != 1):
        raise NoGradientError("svd with hermitian=True or full_matrices=True")
    u, s, vh = map(lazy, lapack.svd(node_in(a)))
    rows, columns = s[..., None], s[..., None, :]
    if use.result == 1:
        return u * use.g[..., None, :] @ vh
    # The right vectors are the left ones of the transpose.
    left, right, g = (u, vh, use.g) if use.result == 0 else (vh.mT, u.mT, use.g.mT)
    inner = left.mT @ g
    term = left @ (_over_gaps(inner - inner.mT, s * s) * columns) @ right
    if left.shape[-2] > left.shape[-1]:
        term = term + (g - left @ inner) @ (right / rows)
    return term if use.result == 0 else term.mT


@function_rule(condition_number)
def _condition_number(use: Use, values: Any, inverted: bool) -> Any:
    above, below = (-1, 0) if inverted else (0, -1)
    return through(lambda s: s[..., above] / s[..., below], use.g, values)


def _mirrored(x: Any) -> Any:
    """Return the symmetric matrix that has this lower triangle."""
    return np.tril(x) + np.tril(x, -1).mT


def _from_triangle(g: Any, a: Any, r: Any) -> Any:
    """Return the cotangent of a matrix that is not wide, given that of its factor R."""
    return a @ _over(np.linalg.solve(r, _mirrored(r @ g.mT)), r.mT)


def _wide_factors(a: Any) -> tuple[Any, Any]:
    q = np.linalg.qr(a[..., : a.shape[-2]]).Q
    return q, np.triu(q.mT @ a)


@function_rule(lapack.lapack_qr)
def _qr(use: Use, a: Any, full: bool) -> Any:
    if full:
        raise NoGradientError('qr with mode="complete"')
    if a.shape[-1] > a.shape[-2]:
        return through(lambda a: _wide_factors(a)[use.result], use.g, a)
    q, r = map(lazy, lapack.qr(node_in(a), False))
    if use.result:
        return _over(q @ _mirrored(r @ use.g.mT), r.mT)
    return _over(use.g - q @ _mirrored(use.g.mT @ q), r.mT)


@function_rule(lapack.lapack_triangle, tsqr.block_triangles)
def _triangle(use: Use, a: Any) -> Any:
    if a.shape[-1] > a.shape[-2]:
        return through(lambda a: _wide_factors(a)[1], use.g, a)
    return _from_triangle(use.g, a, use.value)


@rule(RowFactor)
def _row_factor(node: RowFactor, cotangent: Cotangent, position: int) -> Node:
    a = np.concatenate([lazy(x) for x in node.operands], -1)
    square = (*a.shape[:-2], a.shape[-1], a.shape[-1])
    g, r = (lazy(x).reshape(square) for x in (cotangent.node, node))
    start = sum(x.shape[-1] for x in node.operands[:position])
    stop = start + node.operands[position].shape[-1]
    return node_in(_from_triangle(g, a, r)[..., start:stop])


@function_rule(tsqr.q_product)
def _q_product(use: Use, a: Any, r: Any, factor: Any, by_lapack: bool) -> Any:
    def product(a: Any, r: Any, factor: Any) -> Any:
        return a @ np.linalg.solve(r, factor)

    return through(product, use.g, a, r, factor, by=use.operand)


@function_rule(lapack.lapack_pinv)
def _pinv(use: Use, a: Any, rcond: Any, hermitian: bool) -> Any:
    if hermitian:
        raise NoGradientError("pinv with hermitian=True")
    if use.operand:
        return None
    p, g = use.value, use.g
    left, right = g.mT @ p @ p.mT, p.mT @ p @ g.mT
    return left - a @ (p @ left) + right - right @ p @ a - p.mT @ g @ p.mT


@function_rule(lapack.lapack_lstsq)
def _lstsq(use: Use, a: Any, b: Any, rcond: float) -> Any:
    def result(a: Any, b: Any) -> Any:
        x = np.linalg.pinv(a, rcond if 0 < rcond < 1 else np.finfo(float).eps / 2) @ b
        return x, ((b - a @ x) ** 2).sum(0), None, np.linalg.svdvals(a)

    return through(lambda a, b: result(a, b)[use.result], use.g, a, b, by=use.operand)
