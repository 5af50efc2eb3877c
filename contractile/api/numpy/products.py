"""NumPy's contractions, built on contractile's. Small integers wrap silently."""

from __future__ import annotations

import operator
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from contractile.api.contractions.cross_product import cross
from contractile.api.contractions.general import einsum, tensordot
from contractile.api.contractions.matrix_products import matmul
from contractile.api.numpy.handlers import Shared, as_planned, function, method, node_of
from contractile.api.numpy.table import composed, require
from contractile.dask_interop import Lazy, as_lazy
from contractile.dask_interop.inputs import from_node
from contractile.ir import Contract, Node, build

_EINSUM_LABELS = 52


def _factor(value: Any) -> Lazy:
    if isinstance(value, Lazy):
        return as_lazy(value, "an operand")
    return from_node(node_of(value))


def _common(*factors: Lazy) -> np.dtype:
    return np.result_type(*{x.node.dtype for x in factors})


def _node(result: Any) -> Node:
    return as_lazy(result, "a product").node


@function(np.matmul)
@method("__matmul__")
def _matmul(a: Any, b: Any, *, dtype: Any = None) -> Node:
    a, b = _factor(a), _factor(b)
    return _node(matmul(a, b, dtype=_common(a, b) if dtype is None else dtype))


@function(np.linalg.matmul)
def _matmul_of_linalg(x1: Any, x2: Any, /) -> Node:
    return _matmul(x1, x2)


@method("__rmatmul__")
def _rmatmul(b: Any, a: Any) -> Node:
    return _matmul(a, b)


@function(np.tensordot, np.linalg.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Node:
    a, b = _factor(a), _factor(b)
    return _node(tensordot(a, b, axes, broadcast=False, dtype=_common(a, b)))


@function(np.dot)
def _dot(a: Any, b: Any) -> Node:
    a, b = _factor(a), _factor(b)
    if not (a.node.ndim and b.node.ndim):
        return _tensordot(a, b, 0)
    return _tensordot(a, b, (-1, max(0, b.node.ndim - 2)))


def _flat(node: Node) -> Lazy:
    return from_node(build.reshape(node, (node.size,)))


@function(np.outer)
def _outer(a: Any, b: Any) -> Node:
    return _tensordot(_flat(node_of(a)), _flat(node_of(b)), 0)


@function(np.inner)
def _inner(a: Any, b: Any) -> Node:
    a, b = _factor(a), _factor(b)
    return _tensordot(a, b, (-1, -1) if a.node.ndim and b.node.ndim else 0)


@function(np.vdot)
def _vdot(a: Any, b: Any) -> Node:
    left = node_of(a)
    if left.dtype.kind == "c":
        left = build.elementwise(np.conjugate, left)
    return _tensordot(_flat(left), _flat(node_of(b)), 1)


@function(np.einsum)
def _einsum(
    *arguments: Any,
    dtype: Any = None,
    order: Any = "K",
    casting: Any = "safe",
    optimize: Any = False,
) -> Node | Shared:
    require(order in ("C", "F", "A", "K"))  # A lazy array has no layout to set.
    given = list(arguments)
    named = isinstance(given[0], str | bytes)
    places = range(1, len(given)) if named else range(0, len(given) - 1, 2)
    require(places)
    for n in places:
        given[n] = _factor(given[n])
    common = _common(*(given[n] for n in places))
    # NumPy's default, False, means one loop over all labels, and no order of steps.
    if optimize is False or (
        isinstance(optimize, tuple) and "einsum_path" not in optimize
    ):
        optimize = "auto"
    node = _node(
        einsum(
            *given,
            dtype=common if dtype is None else dtype,
            casting=casting,
            optimize=optimize,
        )
    )
    assert isinstance(node, Contract)
    first, *others = node.contraction.inputs
    # NumPy gives a view of a single operand if none of its labels is summed.
    if not others and node.ndim and set(first) <= set(node.contraction.output):
        require(node.dtype == common)  # Such a view ignores the dtype.
        return Shared(node, "view or copy")
    return node


@composed(np.linalg.outer)
def _outer_of_vectors(x1: Any, x2: Any, /) -> Any:
    require(np.ndim(x1) == np.ndim(x2) == 1)
    return np.outer(x1, x2)


def _over_last_axes(subscripts: str, x1: Any, x2: Any, dtype: Any) -> Any:
    """Multiply as a generalised ufunc does, whose summed axes do not broadcast."""
    terms = subscripts.partition("->")[0].replace("...", "").split(",")
    require(x1.ndim >= len(terms[0]) and x2.ndim >= len(terms[1]))
    require(x1.shape[-1] == x2.shape[-len(terms[1])])
    return np.einsum(subscripts, x1, x2, dtype=dtype, casting="same_kind")


@composed(np.vecdot)
def _vecdot(x1: Any, x2: Any, /, *, axis: int = -1, dtype: Any = None) -> Any:
    x1, x2 = (np.moveaxis(as_planned(x), operator.index(axis), -1) for x in (x1, x2))
    return _over_last_axes("...i,...i->...", x1.conj(), x2, dtype)


@composed(np.linalg.vecdot)
def _vecdot_of_linalg(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    return _vecdot(x1, x2, axis=axis)


@composed(np.matvec)
def _matvec(x1: Any, x2: Any, /, *, dtype: Any = None) -> Any:
    return _over_last_axes("...ji,...i->...j", as_planned(x1), as_planned(x2), dtype)


@composed(np.vecmat)
def _vecmat(x1: Any, x2: Any, /, *, dtype: Any = None) -> Any:
    x1, x2 = as_planned(x1).conj(), as_planned(x2)
    return _over_last_axes("...i,...ij->...j", x1, x2, dtype)


@composed(np.kron)
def _kron(a: Any, b: Any) -> Any:
    a, b = as_planned(a), as_planned(b)
    rank = max(a.ndim, b.ndim)
    left, right = ((1,) * (rank - x.ndim) + x.shape for x in (a, b))
    a = a.reshape([n for length in left for n in (length, 1)])
    b = b.reshape([n for length in right for n in (1, length)])
    return (a * b).reshape([m * n for m, n in zip(left, right, strict=True)]).copy()


@composed(np.cross)
def _cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: Any = None
) -> Any:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = np.moveaxis(as_planned(a), axisa, -1), np.moveaxis(as_planned(b), axisb, -1)
    require(a.shape[-1] == b.shape[-1] == 3)  # NumPy is giving up 2-vectors.
    product: Any = cross(a, b, dtype=np.result_type(a, b))
    return np.moveaxis(product, -1, normalize_axis_index(axisc, product.ndim)).copy()


@composed(np.linalg.cross)
def _cross_of_3_vectors(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    return _cross(x1, x2, axis=axis)


@composed(np.linalg.multi_dot)
def _multi_dot(arrays: Any) -> Any:
    """Make one contraction, whose order the planner chooses."""
    require(isinstance(arrays, list | tuple) and 2 <= len(arrays) < _EINSUM_LABELS)
    if len(arrays) == 2:
        return np.dot(*arrays)
    factors = list(map(as_planned, arrays))
    terms = [[n, n + 1] for n in range(len(factors))]
    if factors[0].ndim == 1:
        del terms[0][0]
    if factors[-1].ndim == 1:
        del terms[-1][-1]
    require(all(x.ndim == len(term) for x, term in zip(factors, terms, strict=True)))
    require(all(x.shape[-1] == y.shape[0] for x, y in pairwise(factors)))
    output = terms[0][:-1] + terms[-1][1:]
    arguments: list[Any] = [*chain(*zip(factors, terms, strict=True)), output]
    return np.einsum(*arguments)


@composed(np.linalg.diagonal)
def _diagonals(x: Any, /, *, offset: int = 0) -> Any:
    return np.diagonal(x, offset, -2, -1)


@composed(np.linalg.trace)
def _traces(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Any:
    return np.trace(x, offset, -2, -1, dtype)
