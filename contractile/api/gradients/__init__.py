"""Reverse-mode gradients, as a transform from nodes to more nodes.

``backward`` walks a program from its result, and asks a table for the rule of each
kind of node. The other modules fill that table. A gradient is an ordinary program, so
it is fused, budgeted and differentiated again like any other.
"""

from contractile.api.gradients import (  # noqa: F401  They fill the table of rules.
    along_axes,
    linalg,
    lookups,
    maps,
    products,
    reductions,
    views,
)
from contractile.api.gradients.bilinear import bilinear_backward
from contractile.api.gradients.functions import grad, value_and_grad

__all__ = ["bilinear_backward", "grad", "value_and_grad"]
