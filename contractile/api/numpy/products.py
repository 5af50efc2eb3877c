"""NumPy's contractions, built on contractile's. Small integers wrap silently."""

from __future__ import annotations

from typing import Any

import numpy as np

from contractile.api.contractions.general import einsum, tensordot
from contractile.api.contractions.matrix_products import matmul
from contractile.api.numpy.handlers import Shared, function, method, node_of
from contractile.api.numpy.table import require
from contractile.dask_interop import Lazy, as_lazy
from contractile.dask_interop.inputs import from_node, is_scipy_sparse
from contractile.ir import Contract, Node, build


def _factor(value: Any) -> Lazy:
    if isinstance(value, Lazy) or is_scipy_sparse(value):
        return as_lazy(value, "an operand", check="all")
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


@method("__rmatmul__")
def _rmatmul(b: Any, a: Any) -> Node:
    return _matmul(a, b)


@function(np.tensordot)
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
