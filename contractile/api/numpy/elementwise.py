"""Operators, ufuncs and NumPy's other elementwise functions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from contractile.api.array import Array, as_array
from contractile.api.numpy.handlers import (
    SCALARS,
    Operation,
    Shared,
    as_ours,
    function,
    is_plain,
    method,
    node_of,
)
from contractile.api.numpy.table import composed, replaced, require
from contractile.dask_interop import Lazy
from contractile.dask_interop.inputs import from_node
from contractile.dask_interop.operands import load_range
from contractile.ir import Node, build
from contractile.ir.operators import UFUNCS, operate


def _argument(value: Any) -> Any:
    """Convert an operand to a node, unless it is a scalar.

    A scalar keeps its type, on which the result's dtype depends.
    """
    if is_plain(value) and not value.ndim:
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
        Operation(name, partial(_operator, name))(a, b) for name in ("floordiv", "mod")
    )


def apply_ufunc(
    ufunc: np.ufunc, *values: Any, dtype: Any = None, casting: Any = "same_kind"
) -> Node:
    require(ufunc.signature is None and ufunc.nout == 1)
    arguments = list(map(_argument, values))
    if dtype is not None or casting != "same_kind":
        # The dtype chooses the loop, and NumPy casts the arguments to suit that.
        kinds = [
            type(x) if type(x) in (int, float, complex) else _dtype_of(x)
            for x in arguments
        ]
        signature = (*[None] * ufunc.nin, None if dtype is None else np.dtype(dtype))
        loop = ufunc.resolve_dtypes(
            (*kinds, None), signature=signature, casting=casting
        )
    if dtype is not None:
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


def outer(ufunc: np.ufunc, a: Any, b: Any, *, dtype: Any = None) -> Any:
    a, b = as_ours(a), as_ours(b)
    return ufunc(a[(..., *[None] * b.ndim)], b, dtype=dtype)


def where(condition: Any, x: Any, y: Any) -> Node:
    return build.elementwise(np.where, *map(_argument, (condition, x, y)))


@composed(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    require(isinstance(condlist, list | tuple) and isinstance(choicelist, list | tuple))
    # NumPy checks the arguments and gives the dtype, from one value of each.
    dtype = np.select(*replaced((condlist, choicelist, default), _one_value)).dtype
    result: Any = as_ours(default).astype(dtype)
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        result = np.where(as_ours(condition), as_ours(choice).astype(dtype), result)
    return result


def _one_value(value: Any) -> Any:
    return (
        np.ones(1, value.dtype) if isinstance(value, da.Array | np.ndarray) else value
    )


@function(np.clip, maps=True)
def _clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Node:
    require((a_min is None or min is None) and (a_max is None or max is None))
    bounds = (min if a_min is None else a_min, max if a_max is None else a_max)
    given = (x if x is None else _argument(x) for x in bounds)
    return build.elementwise(np.clip, node_of(a), *given)


def _map(function: Callable[..., Any], x: Any, **scalars: Any) -> Node:
    require(all(v is None or isinstance(v, SCALARS) for v in scalars.values()))
    return build.elementwise(function, node_of(x), **scalars)


def _unary(function: Callable[..., Any], x: Any) -> Node:
    return _map(function, x)


for _function in (
    np.fix,
    np.i0,
    np.sinc,
    np.iscomplex,
    np.isreal,
    np.isneginf,
    np.isposinf,
):
    function(_function, maps=True)(partial(_unary, _function))


@composed(np.nan_to_num)
def _nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Array:
    operation = Operation("nan_to_num", partial(_map, np.nan_to_num))
    result = operation(x, nan=nan, posinf=posinf, neginf=neginf)
    if copy:
        return result
    require(isinstance(x, Array) and x.ndim)
    x[...] = result
    return x


@function(np.angle, maps=True)
def _angle(z: Any, deg: bool = False) -> Node:
    return _map(np.angle, z, deg=deg)


@function(np.isclose, maps=True)
def _isclose(
    a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Node:
    arguments = map(_argument, (a, b, rtol, atol))
    return build.elementwise(np.isclose, *arguments, equal_nan=bool(equal_nan))


@function(np.round, np.around, maps=True)
def _round(a: Any, decimals: int = 0) -> Node:
    require(isinstance(decimals, int | np.integer))
    return build.elementwise(np.round, node_of(a), decimals=int(decimals))


@function(np.real, maps=True)
@method("real", maps=True)
def _real(val: Any) -> Shared:
    if (node := node_of(val)).dtype.kind != "c":
        return Shared(node)
    return Shared(build.elementwise(np.real, node), "view or copy")


@function(np.imag, maps=True)
@method("imag", maps=True)
def _imag(val: Any) -> Node | Shared:
    node = node_of(val)
    part = build.elementwise(np.imag, node)
    return Shared(part, "view or copy") if node.dtype.kind == "c" else part


@function(np.astype, maps=True)
def _astype_function(x: Lazy, dtype: Any, /, *, copy: bool = True) -> Node | Shared:
    return _astype(x, dtype, copy=copy)


@method("astype", maps=True)
def _astype(
    a: Lazy, dtype: Any, *, casting: Any = "unsafe", copy: bool = True, order: str = "K"
) -> Node | Shared:
    require((dtype := np.dtype(dtype)).kind in "biufc" and dtype.isnative)
    if dtype == a.node.dtype:
        # Whether NumPy must copy to satisfy ``order`` depends on the layout.
        return (
            a.node
            if copy
            else Shared(a.node, "view" if order == "K" else "view or copy")
        )
    np.empty(0, a.node.dtype).astype(dtype, casting=casting)  # for NumPy's errors
    return build.cast(node_of(a), dtype)


@function(np.full_like)
def _full_like(
    a: Lazy, fill_value: Any, dtype: Any = None, order: Any = "K", *, shape: Any = None
) -> Node:
    require(isinstance(a, Lazy) and np.dtype(dtype).kind in "biufc")
    # NumPy checks the other arguments. A lazy array has no layout for the order to set.
    scalar = fill_value if isinstance(fill_value, SCALARS) else 0
    value = np.full_like(np.empty((), a.node.dtype), scalar, dtype, order)
    lengths = a.shape if shape is None else np.broadcast_to(value, shape).shape
    if isinstance(fill_value, SCALARS):
        return build.full(lengths, value, value.dtype)
    fill = build.cast(node_of(fill_value), value.dtype)
    require(np.broadcast_shapes(fill.shape, lengths) == lengths)
    return build.broadcast_to(fill, lengths)


@function(np.zeros_like, np.empty_like)
def _zeros_like(
    a: Lazy, dtype: Any = None, order: Any = "K", *, shape: Any = None
) -> Node:
    return _full_like(a, 0, dtype, order, shape=shape)


@function(np.ones_like)
def _ones_like(
    a: Lazy, dtype: Any = None, order: Any = "K", *, shape: Any = None
) -> Node:
    return _full_like(a, 1, dtype, order, shape=shape)


def positions(length: int) -> Array:
    """Make a lazy ``np.arange(length)``."""
    return as_array(from_node(load_range(0, length)))


def _triangle(keeps: np.ufunc, m: Any, k: int = 0) -> Node:
    node = node_of(m)
    require(node.ndim and isinstance(k, int | np.integer))
    # As in NumPy, a vector stands for a square matrix of equal rows.
    height, width = (node.shape * 2)[-2:]
    rows = build.reshape(load_range(0, height), (height, 1))
    columns = load_range(-int(k), width)
    kept = build.elementwise(keeps, rows, columns)
    return build.elementwise(np.where, kept, node, node.dtype.type(0))


function(np.tril, maps=True)(partial(_triangle, np.greater_equal))
function(np.triu, maps=True)(partial(_triangle, np.less_equal))
