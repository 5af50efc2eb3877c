"""The cross product of 3-vectors.

It has kernels of its own, since as a NumPy function on slices it takes about three
times as long as their one generated loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from contractile.api.contractions.arguments import Memory, as_axis, as_integer
from contractile.api.contractions.call import Call, batch_labels, last, numbered
from contractile.contraction import Contraction, Label, Term
from contractile.notation import describe_axis

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from contractile.api.array import Array


def cross(
    a: Any,
    b: Any,
    axis: int = -1,
    *,
    dtype: DTypeLike | None = None,
    memory: Memory = None,
    chunks: Any = None,
) -> Array:
    """The cross product, as ``np.cross(a, b, axis=axis)`` gives it, lazily.

    Parameters
    ----------
    a, b
        Arrays of 3-vectors. The other axes broadcast.
    axis
        The axis of length 3, in both operands and in the result. It may be chunked.
    dtype, memory, chunks
        As for `einsum`.

    Examples
    --------
    >>> import contractile as ct
    >>> ct.cross([[1, 0, 0], [0, 1, 0]], [0, 0, 1]).compute()
    array([[ 0, -1,  0],
           [ 1,  0,  0]])
    """
    call = Call("cross", numbered(a, b), dtype)
    axis = as_integer(axis, "cross: axis")
    batch = batch_labels(max(call.rank(0), call.rank(1), 1) - 1)
    terms = []
    for position in (0, 1):
        call.require_rank(position, 1)
        rank = call.rank(position)
        at = as_axis(axis, rank, f"cross: {call.describe(position)}")
        others = last(rank - 1, batch)
        terms.append((*others[:at], "i", *others[at:]))
    contraction = state_cross(call, terms, max(terms, key=len), "i")
    return call.result(contraction, memory, chunks)


def state_cross(
    call: Call, terms: Sequence[Term], output: Term, component: Label
) -> Contraction:
    """Describe the cross product of the call's two operands along ``component``."""
    for name, term, shape in zip(call.names, terms, call.shapes, strict=True):
        axis = term.index(component)
        if shape[axis] != 3:
            remedy = "; give 2-vectors a third component of 0" * (shape[axis] == 2)
            raise call.error(
                f"{describe_axis(name, shape, axis)}, but the vectors must have "
                f"3 components{remedy}"
            )
    if call.dtype.kind == "b":
        raise TypeError(
            f"{call.operation}: booleans cannot be subtracted; "
            "pass a numeric dtype=, such as 'int8'"
        )
    return replace(call.state(terms, output), component=component)
