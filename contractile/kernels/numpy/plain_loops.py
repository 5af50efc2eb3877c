"""Kernels that are not matrix products: plain loops and cross products."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from contractile.kernels.llvm import crosses
from contractile.kernels.numpy import dots
from contractile.kernels.workspace import Workspace
from contractile.recipe import Axes


def aligned(array: np.ndarray, term: Axes, labels: Axes) -> np.ndarray:
    """A view of ``array`` with its axes in the order of ``labels``, to broadcast."""
    moved = array.transpose([term.index(label) for label in labels if label in term])
    return moved[(*(slice(None) if label in term else None for label in labels), ...)]


def loop(
    arrays: Sequence[np.ndarray], terms: Sequence[Axes], out: np.ndarray, result: Axes
) -> None:
    """A pairwise step in NumPy's own loops: for about one sum per element."""
    if {*terms[0], *terms[1]} == set(result):
        a, b = (aligned(x, term, result) for x, term in zip(arrays, terms, strict=True))
        np.multiply(a, b, out=out)
    else:
        dots.einsum(arrays, terms, out, result)


def cross(
    arrays: Sequence[np.ndarray],
    terms: Sequence[Axes],
    out: np.ndarray,
    result: Axes,
    component: int,
    workspace: Workspace,
    compiled: bool,
) -> None:
    labels = (*(label for label in result if label != component), component)
    a, b = (aligned(x, term, labels) for x, term in zip(arrays, terms, strict=True))
    out = aligned(out, result, labels)
    if compiled:
        crosses.cross(a, b, out, workspace.recorder)
        return
    plus = workspace.like("cross plus", out[..., 0], out.dtype)
    minus = workspace.like("cross minus", plus, out.dtype)
    for i, j, k in ((0, 1, 2), (1, 2, 0), (2, 0, 1)):
        np.multiply(a[..., j], b[..., k], out=plus)
        np.multiply(a[..., k], b[..., j], out=minus)
        np.subtract(plus, minus, out=out[..., i])
