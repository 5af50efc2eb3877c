"""The linear, bilinear and trilinear maps of neural networks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from numpy.exceptions import AxisError

from contractile.api.contractions.arguments import (
    Axes,
    Memory,
    as_axes,
    as_integer,
    as_integers,
)
from contractile.api.contractions.call import Call, batch_labels
from contractile.contraction import Shape, Term
from contractile.notation import spare_labels

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from contractile.api.array import Array


def linear(
    input: Any,
    weight: Any,
    bias: Any = None,
    *,
    dtype: DTypeLike | None = None,
    memory: Memory = None,
    chunks: Any = None,
) -> Array:
    """``input @ weight.T + bias``, lazily.

    Parameters
    ----------
    input
        Shape ``(..., in)``.
    weight
        Shape ``(out, in)``, or ``(in,)`` for a result without the last axis.
    bias
        Anything that broadcasts to the result, or ``None``.
    dtype, memory, chunks
        As for `einsum`.

    Examples
    --------
    >>> import contractile as ct
    >>> ct.linear([[1, 2]], [[1, 0], [0, 1], [1, 1]], bias=[10, 20, 30]).compute()
    array([[11, 22, 33]])
    """
    call = Call("linear", _with_bias({"input": input, "weight": weight}, bias), dtype)
    call.require_rank(0, 1)
    if call.rank(1) not in (1, 2):
        raise call.error(
            f"{call.describe(1)}, has rank {call.rank(1)}, but must be a matrix "
            "(out, in) or a vector (in,)"
        )
    call.require_equal("feature lengths", (0, -1), (1, -1))
    if bias is not None:
        _require_bias_fits(call, call.shapes[0][:-1] + call.shapes[1][:-1])
    batch = batch_labels(call.rank(0) - 1)
    features = ("o",) if call.rank(1) == 2 else ()
    terms = [(*batch, "i"), (*features, "i")]
    return call.result(call.state(terms, batch + features), memory, chunks)


def trilinear(
    i1: Any,
    i2: Any,
    i3: Any,
    expand1: Axes,
    expand2: Axes,
    expand3: Axes,
    sumdim: Axes,
    unroll_dim: int | None = None,
    *,
    dtype: DTypeLike | None = None,
    memory: Memory = None,
    chunks: Any = None,
) -> Array:
    """Multiply three operands with broadcasting and sum, lazily.

    Parameters
    ----------
    i1, i2, i3
        The operands.
    expand1, expand2, expand3
        Where each operand gets axes of length 1, as ``np.expand_dims`` inserts them.
        All three must then have the same rank.
    sumdim
        The axes of the product to sum.
    unroll_dim
        The axis, in ``[0, rank)``, that is cut up and looped over. It may be kept or
        summed, and never changes the values. By default the planner picks.
    dtype, memory, chunks
        As for `einsum`.

    Examples
    --------
    The form ``x @ w @ y`` for each of two matrices ``w``:

    >>> import contractile as ct
    >>> w = [[[1, 0], [0, 1]], [[0, 1], [0, 0]]]
    >>> ct.trilinear([1, 2], w, [3, 4], [0, 2], [], [0, 1], [1, 2]).compute()
    array([11,  4])
    """
    call = Call("trilinear", {"i1": i1, "i2": i2, "i3": i3}, dtype)
    rank, inserted = _inserted_axes(call, [expand1, expand2, expand3])
    summed = as_axes(sumdim, rank, "trilinear: sumdim")
    labels = spare_labels(rank)
    terms = [_without(labels, axes) for axes in inserted]
    contraction = call.state(terms, _without(labels, summed))
    if unroll_dim is not None:
        axis = as_integer(unroll_dim, "trilinear: unroll_dim")
        if not 0 <= axis < rank:
            raise AxisError(f"trilinear: unroll_dim must be in [0, {rank}), not {axis}")
        # An axis that all three operands lack leaves nothing to loop over.
        if any(labels[axis] in term for term in terms):
            contraction = replace(contraction, unroll=labels[axis])
    return call.result(contraction, memory, chunks)


def bilinear(
    input1: Any,
    input2: Any,
    weight: Any,
    bias: Any = None,
    *,
    dtype: DTypeLike | None = None,
    memory: Memory = None,
    chunks: Any = None,
) -> Array:
    """``out[..., o] = input1[..., :] @ weight[o] @ input2[..., :] + bias[o]``, lazily.

    Parameters
    ----------
    input1, input2
        Shapes ``(..., in1)`` and ``(..., in2)``, with equal leading axes.
    weight
        Shape ``(out, in1, in2)``.
    bias
        Shape ``(out,)``, or ``None``.
    dtype, memory, chunks
        As for `einsum`.

    Examples
    --------
    >>> import contractile as ct
    >>> ct.bilinear([[1, 2]], [[3, 4]], [[[1, 0], [0, 1]]], bias=[100]).compute()
    array([[111]])
    """
    values = {"input1": input1, "weight": weight, "input2": input2}
    call = Call("bilinear", _with_bias(values, bias), dtype)
    terms, output = bilinear_terms(call)
    if bias is not None and call.shapes[3] != call.shapes[1][:1]:
        raise call.error(
            f"bias must have shape {call.shapes[1][:1]}, one value for each output "
            f"of {call.describe(1)}, but has shape {call.shapes[3]}"
        )
    return call.result(call.state(terms, output), memory, chunks)


def _with_bias(values: dict[str, object], bias: object) -> dict[str, object]:
    return values if bias is None else values | {"bias": bias}


def _require_bias_fits(call: Call, result: Shape) -> None:
    bias = call.shapes[-1]
    aligned = zip(reversed(bias), reversed(result), strict=False)
    if len(bias) > len(result) or any(n not in (1, full) for n, full in aligned):
        raise call.error(
            f"bias, shape {bias}, does not broadcast to the result, shape {result}"
        )


def _without(labels: Term, axes: Sequence[int]) -> Term:
    return tuple(label for axis, label in enumerate(labels) if axis not in axes)


def _inserted_axes(
    call: Call, expands: Sequence[Axes]
) -> tuple[int, list[tuple[int, ...]]]:
    """Return the common rank of trilinear's operands, and the axes that each lacks."""
    whats = [f"trilinear: expand{number}" for number in (1, 2, 3)]
    given = list(map(as_integers, expands, whats))
    ranks = [call.rank(n) + len(axes) for n, axes in enumerate(given)]
    for n in (1, 2):
        if ranks[n] != ranks[0]:
            first, other = (
                f"{call.describe(m)}, with expand{m + 1}={list(given[m])} "
                f"has rank {ranks[m]}"
                for m in (0, n)
            )
            raise call.error(f"the expanded ranks differ: {first} but {other}")
    return ranks[0], list(map(as_axes, given, ranks, whats))


def bilinear_terms(call: Call) -> tuple[list[Term], Term]:
    """Check the first operands, input1, weight and input2, and label them."""
    call.require_rank(0, 1)
    call.require_equal_ranks(0, 2)
    if call.rank(1) != 3:
        raise call.error(
            f"{call.describe(1)}, has rank {call.rank(1)}, but must have rank 3: "
            "(out, in1, in2)"
        )
    for axis in range(call.rank(0) - 1):
        call.require_equal("leading lengths", (0, axis), (2, axis))
    call.require_equal("first feature lengths", (0, -1), (1, 1))
    call.require_equal("second feature lengths", (2, -1), (1, 2))
    batch = batch_labels(call.rank(0) - 1)
    return [(*batch, "i"), ("o", "i", "j"), (*batch, "j")], (*batch, "o")
