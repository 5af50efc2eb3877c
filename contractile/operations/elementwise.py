"""Operators, ufuncs and NumPy's other elementwise functions."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from contractile.array import Array
from contractile.graph import Lazy
from contractile.ir import Node, build
from contractile.ir.operators import UFUNCS, operate
from contractile.operations.dispatch import (
    SCALARS,
    Operation,
    Unsupported,
    for_dask,
    function,
    method,
    node_of,
    operation_of,
    require,
)


def _argument(value: Any) -> Any:
    """A node, or a scalar that keeps its type, on which the result's dtype depends."""
    if type(value) is np.ndarray and not value.ndim:
        value = value[()]
    if not isinstance(value, SCALARS):
        return node_of(value)
    require(not isinstance(value, np.timedelta64))  # NumPy counts it as an integer.
    return value


def _operator(name: str, *values: Any) -> Node:
    return operate(name, *map(_argument, values))


def _reflected(name: str, right: Any, left: Any) -> Node:
    return operate(name, _argument(left), _argument(right))


for _name in UFUNCS:
    method(f"__{_name}__", maps=True)(partial(_operator, _name))
    if hasattr(Array, f"__r{_name}__"):
        method(f"__r{_name}__", maps=True)(partial(_reflected, _name))


@method("__divmod__", maps=True)
def _divmod(a: Any, b: Any) -> Any:
    return tuple(
        Operation(name, partial(_operator, name), None)((a, b), {})
        for name in ("floordiv", "mod")
    )


def _ufunc(ufunc: np.ufunc, *values: Any, dtype: Any = None) -> Node:
    arguments = list(map(_argument, values))
    if dtype is not None:
        # The dtype chooses the loop, and NumPy casts the arguments to suit that.
        kinds = [
            type(x) if type(x) in (int, float, complex) else _dtype_of(x)
            for x in arguments
        ]
        signature = (*[None] * ufunc.nin, np.dtype(dtype))
        loop = ufunc.resolve_dtypes((*kinds, None), signature=signature)
        require(all(each.kind in "biufc" for each in loop))
        arguments = [
            build.cast(x, each) if isinstance(x, Node) else each.type(x)
            for x, each in zip(arguments, loop, strict=False)
        ]
    node = build.elementwise(ufunc, *arguments)
    require(dtype is None or node.dtype == dtype)
    return node


def _dtype_of(value: Any) -> np.dtype:
    return value.dtype if isinstance(value, Node) else np.result_type(value)


def _array_ufunc(
    self: Array, ufunc: np.ufunc, how: str, *inputs: Any, **keywords: Any
) -> Any:
    operation = operation_of(ufunc)
    if operation is None and ufunc.signature is None and ufunc.nout == 1:
        operation = Operation(ufunc.__name__, partial(_ufunc, ufunc), None)
    if operation is not None and how == "__call__":
        with suppress(Unsupported):
            return operation(inputs, keywords)
    inputs, keywords = for_dask(inputs), for_dask(keywords)
    return da.Array.__array_ufunc__(self, ufunc, how, *inputs, **keywords)


Array.__array_ufunc__ = _array_ufunc  # type: ignore[method-assign, assignment]


def where(condition: Any, x: Any, y: Any) -> Node:
    return build.elementwise(np.where, *map(_argument, (condition, x, y)))


@function(np.clip, maps=True)
@method("clip", maps=True)
def _clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Node:
    require((a_min is None or min is None) and (a_max is None or max is None))
    bounds = (min if a_min is None else a_min, max if a_max is None else a_max)
    given = (x if x is None else _argument(x) for x in bounds)
    return build.elementwise(np.clip, node_of(a), *given)


@function(np.nan_to_num, maps=True)
def _nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Node:
    values = {"nan": nan, "posinf": posinf, "neginf": neginf}
    require(copy and all(v is None or isinstance(v, SCALARS) for v in values.values()))
    return build.elementwise(np.nan_to_num, node_of(x), **values)


@function(np.round, np.around, maps=True)
@method("round", maps=True)
def _round(a: Any, decimals: int = 0) -> Node:
    require(isinstance(decimals, int | np.integer))
    return build.elementwise(np.round, node_of(a), decimals=int(decimals))


@function(np.real, maps=True)
@method("real", maps=True)
def _real(val: Any) -> Node:
    node = node_of(val)
    return build.elementwise(np.real, node) if node.dtype.kind == "c" else node


@function(np.imag, maps=True)
@method("imag", maps=True)
def _imag(val: Any) -> Node:
    return build.elementwise(np.imag, node_of(val))


@method("conj", maps=True)
def _conj(a: Lazy) -> Node:
    node = node_of(a)
    return build.elementwise(np.conjugate, node) if node.dtype.kind == "c" else node


@function(np.astype, maps=True)
@method("astype", maps=True)
def _astype(
    a: Lazy, dtype: Any, *, casting: Any = "unsafe", copy: bool = True, order: str = "K"
) -> Node:
    require((dtype := np.dtype(dtype)).kind in "biufc" and dtype.isnative)
    if dtype == a.node.dtype:
        return a.node
    np.empty(0, a.node.dtype).astype(dtype, casting=casting)  # for NumPy's errors
    return build.cast(node_of(a), dtype)


@function(np.full_like, maps=True)
def _full_like(a: Lazy, fill_value: Any, dtype: Any = None) -> Node:
    """xarray skips NaN with these constants."""
    require(isinstance(fill_value, SCALARS) and isinstance(a, Lazy))
    value = np.full_like(np.empty((), a.node.dtype), fill_value, dtype)
    return build.full(a.shape, value, value.dtype)


@function(np.zeros_like, maps=True)
def _zeros_like(a: Lazy, dtype: Any = None) -> Node:
    require(np.dtype(dtype).kind in "biufc")
    return _full_like(a, 0, dtype)


@function(np.ones_like, maps=True)
def _ones_like(a: Lazy, dtype: Any = None) -> Node:
    return _full_like(a, 1, dtype)


def _triangle(keeps: np.ufunc, m: Any, k: int = 0) -> Node:
    node = node_of(m)
    require(node.ndim and isinstance(k, int | np.integer))
    # As in NumPy, a vector stands for a square matrix of equal rows.
    height, width = (node.shape * 2)[-2:]
    rows = build.reshape(build.load(np.arange(height)), (height, 1))
    columns = build.load(np.arange(width) - int(k))
    kept = build.elementwise(keeps, rows, columns)
    return build.elementwise(np.where, kept, node, node.dtype.type(0))


function(np.tril, maps=True)(partial(_triangle, np.greater_equal))
function(np.triu, maps=True)(partial(_triangle, np.less_equal))
