"""Contractions over axes that the caller names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from contractile.api.contractions.arguments import Axes, Memory, as_axes, as_integer
from contractile.api.contractions.call import Call, numbered
from contractile.api.contractions.dtypes import Casting, check_casting
from contractile.notation import from_sublists, from_subscripts, spare_labels

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from contractile.api.array import Array


def einsum(
    subscripts: Any,
    *operands: Any,
    casting: Casting = "safe",
    optimize: Any = "auto",
    dtype: DTypeLike | None = None,
    memory: Memory = None,
    chunks: Any = None,
) -> Array:
    """Contract operands as Einstein's summation convention says, lazily.

    Parameters
    ----------
    subscripts
        Anything that ``np.einsum`` takes, the interleaved form included. Letters of
        any alphabet are labels. An ellipsis left out of the output is summed.
    *operands
        Dask, NumPy, Zarr or h5py arrays, lists, scalars or paths, or SciPy sparse
        arrays.
    casting
        Which casts of operands to the result's dtype are allowed, as in NumPy.
    optimize
        The order of the pairwise steps: ``False`` for left to right, or ``True``, the
        name of an opt_einsum strategy, a path or an optimizer object.
    dtype
        The result's dtype, to which each operand is cast first. By default
        ``np.result_type`` of the operands.
    memory
        The budget of one worker process, such as ``"2GB"``.
    chunks
        The result's chunks. By default the planner chooses.

    Examples
    --------
    >>> import contractile as ct
    >>> ct.einsum("ik,kj->ij", [[1, 2], [3, 4]], [[1, 0], [1, 1]]).compute()
    array([[3, 2],
           [7, 4]])
    >>> ct.einsum([[1, 2], [3, 4]], [0, 0], [0]).compute()
    array([1, 4])
    """
    check_casting("einsum", casting)
    if isinstance(subscripts, bytes):
        subscripts = subscripts.decode()
    if not operands:
        raise ValueError(
            "einsum: needs subscripts and at least one operand, "
            "as in einsum('ik,kj->ij', a, b)"
        )
    if isinstance(subscripts, str):
        call = Call("einsum", numbered(*operands), dtype, casting)
        contraction = from_subscripts(subscripts, call.shapes, call.dtype)
    else:
        pairs = [subscripts, *operands]
        output = pairs.pop() if len(pairs) % 2 else None
        call = Call("einsum", numbered(*pairs[::2]), dtype, casting)
        contraction = from_sublists(pairs[1::2], output, call.shapes, call.dtype)
    return call.result(contraction, memory, chunks, optimize=optimize)


def tensordot(
    a: Any,
    b: Any,
    axes: int | Sequence[Axes] = 2,
    *,
    broadcast: bool = True,
    dtype: DTypeLike | None = None,
    memory: Memory = None,
    chunks: Any = None,
) -> Array:
    """Sum products over pairs of axes, as ``np.tensordot`` does, lazily.

    Parameters
    ----------
    a, b
        The operands. The result has the other axes of ``a``, then those of ``b``.
    axes
        A number n, for the last n axes of ``a`` with the first n of ``b``, or a pair:
        the axes of ``a`` and the axes of ``b``.
    broadcast
        Whether a contracted axis of length 1 may meet a longer one, as in PyTorch.
    dtype, memory, chunks
        As for `einsum`.

    Examples
    --------
    >>> import contractile as ct
    >>> ct.tensordot([[1, 2, 3], [4, 5, 6]], [1, 1, 1], ([-1], [0])).compute()
    array([ 6, 15])
    """
    call = Call("tensordot", numbered(a, b), dtype)
    labels = spare_labels(call.rank(0) + call.rank(1))
    left, right = labels[: call.rank(0)], list(labels[call.rank(0) :])
    summed = set()
    for axis_a, axis_b in _axis_pairs(call, axes):
        stretches = 1 in (call.shapes[0][axis_a], call.shapes[1][axis_b])
        if not (broadcast and stretches):
            remedy = "; broadcast=True would allow it" if stretches else ""
            call.require_equal("contracted lengths", (0, axis_a), (1, axis_b), remedy)
        right[axis_b] = left[axis_a]
        summed.add(left[axis_a])
    output = tuple(label for label in (*left, *right) if label not in summed)
    return call.result(call.state([left, tuple(right)], output), memory, chunks)


def _axis_pairs(call: Call, axes: Any) -> list[tuple[int, int]]:
    if not np.iterable(axes):
        count = as_integer(axes, "tensordot: axes, unless it is a pair,")
        if count < 0:
            raise call.error(f"axes={count} counts axes, so it cannot be negative")
        axes = range(-count, 0), range(count)
    sides = list(axes)
    if len(sides) != 2:
        raise call.error(
            "axes must be a number or a pair, the axes of operand 0 and those of "
            f"operand 1, but has {len(sides)} entries"
        )
    left, right = (
        as_axes(side, call.rank(n), f"tensordot: axes of {call.describe(n)}")
        for n, side in enumerate(sides)
    )
    if len(left) != len(right):
        raise call.error(
            f"axes are contracted in pairs, but there are {len(left)} for operand 0 "
            f"and {len(right)} for operand 1"
        )
    return list(zip(left, right, strict=True))


def sumproduct_pair(
    left: Any,
    right: Any,
    sum_dims: Axes,
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
    memory: Memory = None,
    chunks: Any = None,
) -> Array:
    """``(left * right).sum(sum_dims)``, lazily and without forming the product.

    Parameters
    ----------
    left, right
        Operands of equal rank. Axes of length 1 broadcast.
    sum_dims
        The axes to sum. An empty sequence gives the plain product.
    keepdim
        Whether the summed axes stay in the result, with length 1.
    dtype, memory, chunks
        As for `einsum`.

    Examples
    --------
    >>> import contractile as ct
    >>> ct.sumproduct_pair([[1, 2], [3, 4]], [[10, 1]], [1], keepdim=True).compute()
    array([[12],
           [34]])
    """
    call = Call("sumproduct_pair", {"left": left, "right": right}, dtype)
    call.require_equal_ranks(0, 1, "; insert axes of length 1 to match them")
    rank = call.rank(0)
    summed = as_axes(sum_dims, rank, "sumproduct_pair: sum_dims")
    labels = spare_labels(2 * rank)
    term, ones = labels[:rank], labels[rank:]
    output = tuple(
        ones[axis] if axis in summed else term[axis]
        for axis in range(rank)
        if keepdim or axis not in summed
    )
    return call.result(call.state([term, term], output), memory, chunks)
