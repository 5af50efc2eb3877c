"""Products of matrices and of batches of matrices."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from contractile.api.contractions.arguments import Memory, as_integer
from contractile.api.contractions.call import Call, batch_labels, last, numbered
from contractile.contraction import Contraction, Term

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from contractile.api.array import Array


def matmul(
    a: Any,
    b: Any,
    *,
    dtype: DTypeLike | None = None,
    memory: Memory = None,
    chunks: Any = None,
) -> Array:
    """The matrix product, as ``np.matmul`` gives it, lazily.

    Parameters
    ----------
    a, b
        Vectors, matrices or batches of matrices. Batch axes broadcast; the inner
        lengths must be equal.
    dtype, memory, chunks
        As for `einsum`.

    Examples
    --------
    >>> import contractile as ct
    >>> ct.matmul([[1, 2], [3, 4]], [1, 1]).compute()
    array([3, 7])
    """
    call = Call("matmul", numbered(a, b), dtype)
    for position in (0, 1):
        call.require_rank(position, 1, "; multiply by a scalar with * or einsum")
    left = ("i", "k") if call.rank(0) > 1 else ("k",)
    right = ("k", "j") if call.rank(1) > 1 else ("k",)
    return call.result(_product(call, left, right), memory, chunks)


def batch_matmul(
    x: Any,
    y: Any,
    *,
    adj_x: bool = False,
    adj_y: bool = False,
    unroll: int | None = None,
    dtype: DTypeLike | None = None,
    memory: Memory = None,
    chunks: Any = None,
) -> Array:
    """Multiply batches of matrices, as TensorFlow's BatchMatMul does, lazily.

    Parameters
    ----------
    x, y
        Operands of rank 2 or more. Batch axes broadcast.
    adj_x, adj_y
        Whether to use the conjugate transpose of that operand's matrices. For a plain
        transpose of complex data there is `batch_dot`.
    unroll
        The most matrices of the flattened batch that one kernel call is given.
    dtype, memory, chunks
        As for `einsum`.

    Examples
    --------
    >>> import contractile as ct
    >>> ct.batch_matmul([[[1j, 2]]], [[1j, 1]], adj_y=True).compute()
    array([[[3.+0.j]]])
    """
    call = Call("batch_matmul", numbered(x, y), dtype)
    for position in (0, 1):
        call.require_rank(position, 2, "; matmul takes vectors")
    if unroll is not None:
        unroll = as_integer(unroll, "batch_matmul: unroll")
        if unroll < 1:
            raise call.error(f"unroll must be at least 1, or None, not {unroll}")
    contraction = replace(
        _product(call, *_matrix_terms(adj_x, adj_y)),
        conjugate=call.complex_among([adj_x, adj_y]),
        batch_limit=unroll,
    )
    return call.result(contraction, memory, chunks)


def batch_dot(
    x: Any,
    y: Any,
    *,
    transpose_x: bool = False,
    transpose_y: bool = False,
    conjugate_x: bool = False,
    conjugate_y: bool = False,
    dtype: DTypeLike | None = None,
    memory: Memory = None,
    chunks: Any = None,
) -> Array:
    """Multiply equal batches of matrices, as XLA's BatchDot does, lazily.

    Parameters
    ----------
    x, y
        Operands of equal rank, 2 or more, with equal batch lengths.
    transpose_x, transpose_y
        Whether to swap that operand's last two axes.
    conjugate_x, conjugate_y
        Whether to conjugate that operand. It does nothing to real data.
    dtype, memory, chunks
        As for `einsum`.

    Examples
    --------
    >>> import contractile as ct
    >>> ct.batch_dot([[1j, 2]], [[1j, 1]], transpose_y=True).compute()
    array([[1.+0.j]])
    """
    call = Call("batch_dot", numbered(x, y), dtype)
    for position in (0, 1):
        call.require_rank(position, 2, "; matmul takes vectors")
    remedy = "; batch_matmul broadcasts batch axes"
    call.require_equal_ranks(0, 1, remedy)
    for axis in range(call.rank(0) - 2):
        call.require_equal("batch lengths", (0, axis), (1, axis), remedy)
    contraction = replace(
        _product(call, *_matrix_terms(transpose_x, transpose_y)),
        conjugate=call.complex_among([conjugate_x, conjugate_y]),
    )
    return call.result(contraction, memory, chunks)


def _matrix_terms(transpose_left: bool, transpose_right: bool) -> tuple[Term, Term]:
    return (
        ("k", "i") if transpose_left else ("i", "k"),
        ("j", "k") if transpose_right else ("k", "j"),
    )


def _product(call: Call, left: Term, right: Term) -> Contraction:
    """Build the contraction over ``k``, from the labels of each operand's last axes."""
    call.require_equal(
        "inner lengths",
        (0, left.index("k") - len(left)),
        (1, right.index("k") - len(right)),
    )
    depths = call.rank(0) - len(left), call.rank(1) - len(right)
    batch = batch_labels(max(depths))
    terms = [last(depths[0], batch) + left, last(depths[1], batch) + right]
    kept = tuple(label for label in left + right if label != "k")
    return call.state(terms, batch + kept)
