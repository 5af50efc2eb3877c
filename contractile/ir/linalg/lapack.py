"""NumPy's ``linalg`` on matrices that fit in a slice, and on stacks of them.

Each is an `Apply` of a function that states its costs. Stopped jobs store those
functions' names. The builders take checked operands, none of which is empty.
"""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from contractile.ir import build
from contractile.ir.linalg import ITERATIVE_CALLS
from contractile.ir.ops.apply import F, Output, apply, costs
from contractile.ir.ops.base import Node

_MATRIX_SECONDS, _ELEMENT_SECONDS, _FLOP_SECONDS = 3e-7, 1e-8, 4e-11


def result_dtype(*arrays: Any) -> np.dtype:
    """Return the dtype of NumPy's results. It computes them all in double precision."""
    return np.result_type(*(x.dtype if x.dtype.kind in "fc" else float for x in arrays))


def real_dtype(*arrays: Any) -> np.dtype:
    return np.finfo(result_dtype(*arrays)).dtype


def double_dtype(*arrays: Any) -> np.dtype:
    return np.promote_types(result_dtype(*arrays), float)


def transposed(x: Node) -> Node:
    """Swap the last two axes."""
    return build.transpose(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def lapack_costs(copies: float, buffers: float, flops: float) -> Callable[[F], F]:
    """State the costs of a function whose first argument is a stack of matrices.

    It makes ``copies`` of its array arguments in double precision, and has ``buffers``
    of one matrix's size. It does ``flops`` for each element and each unit of the
    shorter side.
    """

    def arrays(arguments: tuple[Any, ...]) -> list[Output]:
        return [x for x in arguments if isinstance(x, Output)]

    def workspace(*arguments: Any, full: bool = False, **_: Any) -> float:
        given = arrays(arguments)
        *stack, rows, columns = given[0].shape
        values = copies * sum(x.size for x in given) + buffers * rows * columns
        values += 80 * (rows + columns) + 256
        if full and rows != columns:  # The square factor, a cast of it, and a buffer.
            values += (2 * prod(stack) + 1) * max(rows, columns) ** 2
        return values * double_dtype(*given).itemsize

    def seconds(*arguments: Any, **_: Any) -> float:
        given = arrays(arguments)
        *stack, rows, columns = given[0].shape
        each = _ELEMENT_SECONDS + flops * min(rows, columns) * _FLOP_SECONDS
        return prod(stack) * _MATRIX_SECONDS + each * sum(x.size for x in given)

    return costs(workspace=workspace, seconds=seconds, advice=ITERATIVE_CALLS)


def solve(a: Node, b: Node) -> Node:
    """Solve ``a @ x = b`` for matrices ``b``, whose columns may be any number."""
    spread = build.reshape(a, (*a.shape[:-2], 1, *a.shape[-2:]))
    output = Output((a.shape[-1],), result_dtype(a, b))
    return transposed(apply(lapack_solve, [spread, transposed(b)], [2, 1], [output])[0])


@lapack_costs(copies=3.5, buffers=1, flops=1)
def lapack_solve(a: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.linalg.solve(a[..., 0, :, :], rows.mT).mT


def inv(a: Node) -> Node:
    return apply(lapack_inv, [a], [2], [_like(a)])[0]


@lapack_costs(copies=2, buffers=2, flops=3)
def lapack_inv(a: np.ndarray) -> np.ndarray:
    return np.linalg.inv(a)


def cholesky(a: Node, upper: bool = False) -> Node:
    return apply(lapack_cholesky, [a, upper], [2], [_like(a)])[0]


@lapack_costs(copies=2, buffers=1, flops=0.5)
def lapack_cholesky(a: np.ndarray, upper: bool) -> np.ndarray:
    return np.linalg.cholesky(a, upper=upper)


def det(a: Node) -> Node:
    return apply(lapack_det, [a], [2], [Output((), result_dtype(a))])[0]


@lapack_costs(copies=2, buffers=1, flops=1)
def lapack_det(a: np.ndarray) -> Any:
    return np.linalg.det(a)


def slogdet(a: Node) -> list[Node]:
    outputs = [Output((), result_dtype(a)), Output((), real_dtype(a))]
    return apply(lapack_slogdet, [a], [2], outputs)


@lapack_costs(copies=2, buffers=1, flops=1)
def lapack_slogdet(a: np.ndarray) -> Any:
    return np.linalg.slogdet(a)


def eigh(a: Node, triangle: str = "L") -> list[Node]:
    outputs = [Output(a.shape[-1:], real_dtype(a)), _like(a)]
    return apply(lapack_eigh, [a, triangle], [2], outputs)


@lapack_costs(copies=2.5, buffers=3, flops=8)
def lapack_eigh(a: np.ndarray, triangle: Any) -> Any:
    return np.linalg.eigh(a, triangle)


def eigvalsh(a: Node, triangle: str = "L") -> Node:
    output = Output(a.shape[-1:], real_dtype(a))
    return apply(lapack_eigvalsh, [a, triangle], [2], [output])[0]


@lapack_costs(copies=2, buffers=1, flops=3)
def lapack_eigvalsh(a: np.ndarray, triangle: Any) -> np.ndarray:
    return np.linalg.eigvalsh(a, triangle)


def qr(a: Node, full: bool) -> list[Node]:
    rows, columns = a.shape[-2:]
    inner, dtype = rows if full else min(rows, columns), result_dtype(a)
    outputs = [Output((rows, inner), dtype), Output((inner, columns), dtype)]
    return apply(lapack_qr, [a], [2], outputs, full=inner > columns)


@lapack_costs(copies=4, buffers=2, flops=10)
def lapack_qr(a: np.ndarray, full: bool) -> Any:
    return np.linalg.qr(a, "complete" if full else "reduced")


def triangle(a: Node) -> Node:
    """Make the factor R of a QR decomposition, in double precision."""
    output = Output((min(a.shape[-2:]), a.shape[-1]), double_dtype(a))
    return apply(lapack_triangle, [a], [2], [output])[0]


@lapack_costs(copies=3, buffers=1, flops=5)
def lapack_triangle(a: np.ndarray) -> Any:
    return np.linalg.qr(a.astype(double_dtype(a), copy=False), "r")


def svd(a: Node, full: bool = False, hermitian: bool = False) -> list[Node]:
    (rows, columns), dtype = a.shape[-2:], result_dtype(a)
    inner = min(rows, columns)
    outputs = [
        Output((rows, rows if full else inner), dtype),
        Output((inner,), real_dtype(a)),
        Output((columns if full else inner, columns), dtype),
    ]
    return apply(lapack_svd, [a], [2], outputs, full=full, hermitian=hermitian)


@lapack_costs(copies=4, buffers=7, flops=20)
def lapack_svd(a: np.ndarray, full: bool, hermitian: bool) -> Any:
    return np.linalg.svd(a, full, hermitian=hermitian)


def svdvals(a: Node, hermitian: bool = False) -> Node:
    output = Output((min(a.shape[-2:]),), real_dtype(a))
    return apply(lapack_svdvals, [a, hermitian], [2], [output])[0]


@lapack_costs(copies=2, buffers=1, flops=8)
def lapack_svdvals(a: np.ndarray, hermitian: bool) -> np.ndarray:
    return np.linalg.svd(a, compute_uv=False, hermitian=hermitian)


def pinv(a: Node, rcond: Node, hermitian: bool = False) -> Node:
    """Make the pseudo-inverse. ``rcond`` broadcasts against the stack."""
    output = Output((a.shape[-1], a.shape[-2]), result_dtype(a))
    return apply(lapack_pinv, [a, rcond, hermitian], [2, 0], [output])[0]


@lapack_costs(copies=5, buffers=7, flops=22)
def lapack_pinv(a: np.ndarray, rcond: np.ndarray, hermitian: bool) -> np.ndarray:
    return np.linalg.pinv(a, rcond, hermitian)


def lstsq(a: Node, b: Node, rcond: float) -> list[Node]:
    """Make the solution, each column's squared residual, the rank and the values."""
    (rows, columns), real = a.shape, real_dtype(a, b)
    outputs = [
        Output((columns, b.shape[1]), result_dtype(a, b)),
        Output(b.shape[1:], real),
        Output((), np.dtype(np.int32)),
        Output((min(rows, columns),), real),
    ]
    return apply(lapack_lstsq, [a, b, rcond], [2, 2], outputs)


@lapack_costs(copies=4, buffers=2, flops=10)
def lapack_lstsq(a: np.ndarray, b: np.ndarray, rcond: float) -> Any:
    if not np.isfinite(a).all():  # LAPACK would print a complaint first, or hang.
        raise np.linalg.LinAlgError("SVD did not converge in Linear Least Squares")
    x, residuals, rank, values = np.linalg.lstsq(a, b, rcond)
    if rank == a.shape[1] and a.diagonal().all() and not np.tril(a, -1).any():
        # Substitution is more accurate than the SVD for columns of unequal length.
        x = np.linalg.solve(a[:rank], b[:rank])
    return x, residuals if residuals.size else np.zeros(b.shape[1]), rank, values


def _like(a: Node) -> Output:
    return Output(a.shape[-2:], result_dtype(a))
