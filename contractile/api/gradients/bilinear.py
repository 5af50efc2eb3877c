"""The gradients of ``bilinear``, by the rule of contractions, for any dtype."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from contractile.api.contractions.arguments import Memory
from contractile.api.contractions.call import Call
from contractile.api.contractions.layers import bilinear_terms
from contractile.api.gradients.products import adjoint
from contractile.notation import from_terms

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from contractile.api.array import Array


def bilinear_backward(
    grad: Any,
    input1: Any,
    input2: Any,
    weight: Any,
    *,
    dtype: DTypeLike | None = None,
    memory: Memory = None,
) -> tuple[Array, Array, Array, Array]:
    """The gradients of `bilinear` for ``(input1, input2, weight, bias)``, lazily.

    Complex gradients are conjugated as PyTorch's are. Pass several to one `compute`
    or `store` to run them as one job.

    Parameters
    ----------
    grad
        The gradient for the result of `bilinear`, shape ``(..., out)``.
    input1, input2, weight
        As for `bilinear`.
    dtype, memory
        As for `einsum`. All four gradients have the same dtype.

    Examples
    --------
    >>> import contractile as ct
    >>> gradients = ct.bilinear_backward([1], [1, 2], [3, 4], [[[1, 0], [0, 1]]])
    >>> [gradient.tolist() for gradient in ct.compute(*gradients)]
    [[3, 4], [1, 2], [[[3, 4], [6, 8]]], [1]]
    """
    values = {"input1": input1, "weight": weight, "input2": input2, "grad": grad}
    call = Call("bilinear_backward", values, dtype)
    terms, output = bilinear_terms(call)
    expected = (*call.shapes[0][:-1], call.shapes[1][0])
    if call.shapes[3] != expected:
        raise call.error(
            f"grad must have the shape of bilinear's result, {expected}, "
            f"but has shape {call.shapes[3]}"
        )
    forward = call.state(terms, output)
    conjugated = call.complex_among([True, True, True])

    def gradient(position: int) -> Array:
        backward = adjoint(forward, position, output)
        backward = replace(backward, conjugate=conjugated - {position})
        factors = [3 if n == position else n for n in range(3)]
        return call.result(backward, memory, positions=factors)

    # The bias is broadcast over the leading axes, so its gradient is summed over them.
    total = from_terms([output], output[-1:], [expected], call.dtype, ["grad"])
    bias = call.result(total, memory, positions=[3])
    return gradient(0), gradient(2), gradient(1), bias
