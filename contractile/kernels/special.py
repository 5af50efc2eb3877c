"""Kernels that are not matrix products: plain loops, cross products, NaN skipping."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from math import prod
from types import ModuleType

import numpy as np

from contractile.contraction import Label, Term
from contractile.kernels.workspace import Workspace


@cache
def _compiled() -> ModuleType | None:
    """The Numba kernels. A worker may lack Numba though the planner's host has it."""
    try:
        return import_module("contractile.kernels.compiled")
    except ImportError:
        return None


def aligned(array: np.ndarray, term: Term, labels: Term) -> np.ndarray:
    """A view of ``array`` with its axes in the order of ``labels``, to broadcast."""
    moved = array.transpose([term.index(label) for label in labels if label in term])
    return moved[(*(slice(None) if label in term else None for label in labels), ...)]


def loop(
    arrays: Sequence[np.ndarray], terms: Sequence[Term], out: np.ndarray, result: Term
) -> None:
    """Any step, in NumPy's own loops: for steps with about one sum per element."""
    labels = list(dict.fromkeys(label for term in terms for label in term))
    if len(arrays) == 2 and len(labels) == len(result):
        a, b = (aligned(x, term, result) for x, term in zip(arrays, terms, strict=True))
        np.multiply(a, b, out=out)
    elif len(arrays) == 1:
        summed = tuple(label for label in labels if label not in result)
        moved = aligned(arrays[0], terms[0], summed + result)
        if summed:
            np.add.reduce(moved, tuple(range(len(summed))), out.dtype, out=out)
        else:
            np.copyto(out, moved)
    else:
        arguments: list[object] = []
        for array, term in zip(arrays, terms, strict=True):
            arguments += [array, [labels.index(label) for label in term]]
        np.einsum(*arguments, [labels.index(x) for x in result], out=out)  # type: ignore[call-overload]


def tiny(a: np.ndarray, b: np.ndarray, out: np.ndarray, compile_: bool) -> None:
    """``np.matmul`` for a long stack of very small matrices."""
    compiled = _compiled() if compile_ else None
    if compiled is None or out.ndim == 2:
        np.matmul(a, b, out=out)
        return
    sides = (out.shape[-2], a.shape[-1], out.shape[-1])
    a = np.broadcast_to(a, out.shape[:-2] + a.shape[-2:])
    b = np.broadcast_to(b, out.shape[:-2] + b.shape[-2:])
    if all(x.flags.c_contiguous for x in (a, b, out)):
        compiled.tiny_products_packed(*sides)(a.ravel(), b.ravel(), out.ravel())
        return
    longest = int(np.argmax(out.shape[:-2]))
    a, b, out = (np.moveaxis(x, longest, -3) for x in (a, b, out))
    for index in np.ndindex(out.shape[:-3]):
        compiled.tiny_products(*sides)(a[index], b[index], out[index])


def cross(
    arrays: Sequence[np.ndarray],
    terms: Sequence[Term],
    out: np.ndarray,
    result: Term,
    component: Label,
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


def skipna(
    arrays: Sequence[np.ndarray],
    terms: Sequence[Term],
    out: np.ndarray,
    result: Term,
    workspace: Workspace,
    compile_: bool,
) -> None:
    """The weighted sum into ``out[0]``, and the sum of weights into ``out[1]``."""
    data, weights = arrays
    if compile_ and _skipna_compiled(arrays, terms, out, result[1:]):
        return
    present = np.equal(data, data, out=workspace.like("present", data, np.bool_))
    clean = workspace.like("clean", data, data.dtype)
    if data.dtype.kind == "f" and data.itemsize <= 8:
        # Multiplying the bits by 0 or 1 has no branch to mispredict, unlike a mask.
        bits = f"i{data.itemsize}"
        np.multiply(data.view(bits), present, out=clean.view(bits))
    else:
        clean[...] = 0
        np.copyto(clean, data, where=present)
    loop((clean, weights), terms, out[0, ...], result[1:])
    np.copyto(clean, present)
    loop((clean, weights), terms, out[1, ...], result[1:])


def _skipna_compiled(
    arrays: Sequence[np.ndarray], terms: Sequence[Term], out: np.ndarray, kept: Term
) -> bool:
    """Run the compiled loop if the weights span just the data's summed, last axes."""
    compiled = _compiled()
    data, weights = arrays
    summed = tuple(label for label in terms[0] if label not in kept)
    if compiled is None or out.dtype.kind != "f" or not set(terms[1]) <= set(summed):
        return False
    data = aligned(data, terms[0], kept + summed)
    grid = data.shape[len(kept) :]
    try:
        rows = data.reshape(-1, prod(grid), copy=False)
    except ValueError:
        return False
    if rows.strides[1] != rows.itemsize:
        return False
    weights = np.broadcast_to(aligned(weights, terms[1], summed), grid).ravel()
    sums = np.empty((2, len(rows)), out.dtype)
    if rows.flags.c_contiguous:
        compiled.skipna_rows(rows, weights, sums)
    elif rows.shape[1] >= 4096:  # Numba vectorises only what is wholly contiguous
        for i in range(len(rows)):
            compiled.skipna_rows(rows[i : i + 1], weights, sums[:, i : i + 1])
    else:
        return False
    out[...] = sums.reshape(out.shape)
    return True
