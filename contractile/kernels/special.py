"""Kernels that are not matrix products: plain loops and cross products."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from types import ModuleType

import numpy as np

from contractile.kernels.workspace import Workspace
from contractile.recipe import Axes


@cache
def _compiled() -> ModuleType | None:
    """The Numba kernels. A worker may lack Numba though the planner's host has it."""
    try:
        return import_module("contractile.kernels.compiled")
    except ImportError:
        return None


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
        np.einsum(arrays[0], terms[0], arrays[1], terms[1], result, out=out)


def cross(
    arrays: Sequence[np.ndarray],
    terms: Sequence[Axes],
    out: np.ndarray,
    result: Axes,
    component: int,
    workspace: Workspace,
    compile_: bool,
) -> None:
    labels = (*(label for label in result if label != component), component)
    a, b = (aligned(x, term, labels) for x, term in zip(arrays, terms, strict=True))
    out = aligned(out, result, labels)
    if compile_ and _cross_compiled(a, b, out):
        return
    plus = workspace.like("cross plus", out[..., 0], out.dtype)
    minus = workspace.like("cross minus", plus, out.dtype)
    for i, j, k in ((0, 1, 2), (1, 2, 0), (2, 0, 1)):
        np.multiply(a[..., j], b[..., k], out=plus)
        np.multiply(a[..., k], b[..., j], out=minus)
        np.subtract(plus, minus, out=out[..., i])


def _cross_compiled(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> bool:
    """Run a compiled loop if the arrays can be seen as lists of vectors."""
    compiled = _compiled()
    if compiled is None:
        return False
    a, b = np.broadcast_to(a, out.shape), np.broadcast_to(b, out.shape)
    try:
        a, b, out = (x.reshape(-1, 3, copy=False) for x in (a, b, out))
    except ValueError:
        return False
    if all(x.flags.c_contiguous for x in (a, b, out)):
        compiled.cross_packed(a.ravel(), b.ravel(), out.ravel())
    else:
        compiled.cross_strided(a, b, out)
    return True
