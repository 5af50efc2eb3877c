"""NumPy's reductions and Dask's ``topk``, as reducers and arithmetic."""

from __future__ import annotations

import inspect
import operator
import warnings
from collections.abc import Callable
from functools import lru_cache, partial
from math import inf, prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from contractile.api.array import Array, as_array
from contractile.api.numpy.handlers import SCALARS, Handler, function, method, node_of
from contractile.api.numpy.table import require
from contractile.api.numpy.views import diagonal
from contractile.contraction import Shape
from contractile.dask_interop import Lazy, as_lazy
from contractile.dask_interop.chunking import auto_chunks
from contractile.dask_interop.lazy import Chunking, derived
from contractile.ir import Node, Reducer, build
from contractile.ir.reducers import (
    ArgExtreme,
    ArgMax,
    ArgMin,
    ArgTopK,
    Max,
    Min,
    Product,
    Sum,
    TopK,
    Variance,
)

Axes = tuple[int, ...]
_INDEX = np.dtype(np.intp)


def _reduce(reducer: Reducer, node: Node, axes: Axes, dtype: np.dtype) -> Node:
    if not axes:  # Each value is reduced alone.
        node, axes = build.reshape(node, (*node.shape, 1)), (node.ndim,)
    return build.reduce(node, axes, reducer, dtype)


def _total(reducer: Reducer, node: Node, axes: Axes, dtype: np.dtype) -> Node:
    if not axes:
        return build.cast(node, dtype)
    return build.reduce(node, axes, reducer, dtype)


def _present(node: Node) -> Node:
    return build.elementwise(np.invert, build.elementwise(np.isnan, node))


def _filled(node: Node, value: float) -> Node:
    """Replace NaN with ``value``."""
    return build.elementwise(np.where, build.elementwise(np.isnan, node), value, node)


def _nan_total(reducer: Reducer, node: Node, axes: Axes, dtype: np.dtype) -> Node:
    return _total(reducer, _filled(node, reducer.identity(dtype)[0]), axes, dtype)


def _widened(dtype: np.dtype) -> np.dtype:
    """Widen half precision, in which a sum may overflow where the mean does not."""
    return np.dtype("float32") if dtype == np.float16 else dtype


def _mean(node: Node, axes: Axes, dtype: np.dtype) -> Node:
    total = _total(Sum(), node, axes, _widened(dtype))
    count = prod(node.shape[axis] for axis in axes)
    return build.cast(build.elementwise(np.divide, total, count), dtype)


def _nanmean(node: Node, axes: Axes, dtype: np.dtype) -> Node:
    total = _nan_total(Sum(), node, axes, _widened(dtype))
    count = _total(Sum(), _present(node), axes, _INDEX)
    return build.cast(build.elementwise(np.divide, total, count), dtype)


def _var(skip_nan: bool, node: Node, axes: Axes, dtype: np.dtype, ddof: Any) -> Node:
    require(dtype.kind == "f")
    if node.dtype.kind != "c":
        node = build.cast(node, np.promote_types(node.dtype, dtype))
    return _reduce(Variance(skip_nan, ddof), node, axes, dtype)


def _std(skip_nan: bool, node: Node, axes: Axes, dtype: np.dtype, ddof: Any) -> Node:
    return build.elementwise(np.sqrt, _var(skip_nan, node, axes, dtype, ddof))


def _truth(reducer: Reducer, node: Node, axes: Axes, dtype: np.dtype) -> Node:
    return _reduce(reducer, build.cast(node, bool), axes, dtype)


def _nanarg(reducer: ArgExtreme, node: Node, axes: Axes, dtype: np.dtype) -> Node:
    worst = reducer.identity(np.dtype(float))[0]
    index = _reduce(reducer, _filled(node, worst), axes, dtype)
    found = _truth(Max(), _present(node), axes, np.dtype(bool))
    return build.elementwise(index_if_found, index, found)


def index_if_found(index: np.ndarray, found: np.ndarray) -> np.ndarray:
    if not np.all(found):
        raise ValueError("All-NaN slice encountered")
    return index + np.zeros_like(found, _INDEX)


# For each name, the plain form and the one that skips NaN.
_FORMS: dict[str, tuple[Handler, Handler | None]] = {
    "sum": (partial(_total, Sum()), partial(_nan_total, Sum())),
    "prod": (partial(_total, Product()), partial(_nan_total, Product())),
    "mean": (_mean, _nanmean),
    "var": (partial(_var, False), partial(_var, True)),
    "std": (partial(_std, False), partial(_std, True)),
    "min": (partial(_reduce, Min()), partial(_reduce, Min(skip_nan=True))),
    "max": (partial(_reduce, Max()), partial(_reduce, Max(skip_nan=True))),
    "argmin": (partial(_reduce, ArgMin()), partial(_nanarg, ArgMin())),
    "argmax": (partial(_reduce, ArgMax()), partial(_nanarg, ArgMax())),
    "any": (partial(_truth, Max()), None),
    "all": (partial(_truth, Min()), None),
}


@lru_cache(maxsize=1024)
def _tried(name: str, shape: Shape, dtype: np.dtype, axis: Any, asked: Any) -> Any:
    """Run NumPy's reduction on at most one element, to get its dtype or its error."""
    keywords = {} if asked is None else {"dtype": asked}
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return np.asarray(getattr(np, name)(np.ones(shape, dtype), axis, **keywords))


def _reduction(name: str, node: Node, given: dict[str, Any]) -> Node:
    base = name.removeprefix("nan")
    axis, asked = given.pop("axis", None), given.pop("dtype", None)
    keepdims = given.pop("keepdims", False)
    more = [given.pop("ddof", 0)] if base in ("var", "std") else []
    require(given.pop("out", None) is None and not given)
    require(all(isinstance(x, SCALARS) for x in (keepdims, *more)))
    axis = tuple(axis) if isinstance(axis, list) else axis  # Dask takes a list.
    each = axis if isinstance(axis, tuple) else (axis,)
    require(
        axis is None or all(type(x) is int or isinstance(x, np.integer) for x in each)
    )
    least = tuple(min(n, 1) for n in node.shape)
    asked = None if asked is None else np.dtype(asked)
    # NumPy would drop the imaginary part of the mean, but not of the values.
    require(not (more and asked is not None and node.dtype.kind == "c"))
    tried = _tried(name, least, node.dtype, axis, asked)
    require(tried.dtype.kind in "biufc")
    whole = axis is None or not node.ndim
    axes = tuple(range(node.ndim)) if whole else normalize_axis_tuple(axis, node.ndim)
    if node.size:
        skips = name != base and node.dtype.kind in "fc"
        form: Any = _FORMS[base][skips]
        made = form(node, axes, tried.dtype, *(np.asarray(x).item() for x in more))
    else:
        shape = tuple(n for axis, n in enumerate(node.shape) if axis not in axes)
        made = build.full(shape, tried.flat[0] if tried.size else 0, tried.dtype)
    return _kept(made, node, axes) if keepdims else made


def _kept(made: Node, node: Node, axes: Axes) -> Node:
    shape = tuple(1 if axis in axes else n for axis, n in enumerate(node.shape))
    return build.reshape(made, shape)


def _handler(name: str, spelling: Callable[..., Any]) -> Handler:
    """Make a reduction's handler, with the parameters of the function ``spelling``."""
    names = list(inspect.signature(spelling).parameters)[1:]

    def handler(a: Any, *arguments: Any, **keywords: Any) -> Node:
        given = dict(zip(names, arguments, strict=False))
        require(len(given) == len(arguments) and not given.keys() & keywords.keys())
        return _reduction(name, node_of(a), given | keywords)

    return handler


for _name, _forms in _FORMS.items():
    for _full in [_name, f"nan{_name}"] if _forms[1] else [_name]:
        function(getattr(np, _full))(_handler(_full, getattr(np, _full)))
function(np.amin)(_handler("min", np.amin))
function(np.amax)(_handler("max", np.amax))


@function(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Node:
    given = {"axis": axis, "keepdims": keepdims}
    return _reduction("sum", build.cast(node_of(a), bool), given)


@function(np.trace)
def _trace(
    a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None
) -> Node:
    given = {"axis": -1, "dtype": dtype}
    return _reduction("sum", diagonal(a, offset, axis1, axis2).node, given)


@function(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Node:
    """Plan the norms of vectors, and the Frobenius norm of matrices."""
    node = node_of(x)
    node = node if node.dtype.kind in "fc" else build.cast(node, float)
    axes = range(node.ndim) if axis is None else normalize_axis_tuple(axis, node.ndim)
    vectors = len(axes) == 1 and isinstance(ord, int | float | None)
    frobenius = len(axes) == 2 and ord in (None, "fro")
    require(node.size and (vectors or frobenius or (ord is None and axis is None)))

    def over(name: str, values: Node) -> Node:
        return _reduction(name, values, {"axis": tuple(axes), "keepdims": keepdims})

    if ord in (None, 2, "fro"):
        return build.elementwise(np.sqrt, over("sum", _squares(node)))
    sizes = build.elementwise(np.absolute, node)
    if ord == 0:
        return over("sum", build.cast(build.cast(node, bool), sizes.dtype))
    if ord in (1, inf, -inf):
        return over({1: "sum", inf: "max", -inf: "min"}[ord], sizes)
    total = over("sum", build.elementwise(np.power, sizes, float(ord)))
    return build.elementwise(np.power, total, 1 / float(ord))


def _squares(node: Node) -> Node:
    if node.dtype.kind != "c":
        return build.elementwise(np.multiply, node, node)
    parts = (_squares(build.elementwise(part, node)) for part in (np.real, np.imag))
    return build.elementwise(np.add, *parts)


def reduce_with(
    reducer: Reducer, x: Any, axis: int | Axes | None, dtype: DTypeLike
) -> Array:
    """Reduce axes of an array with any reducer, to a lazy result of this dtype."""
    lazy = as_lazy(x, "the operand")
    node = lazy.dense()
    axes = normalize_axis_tuple(range(node.ndim) if axis is None else axis, node.ndim)
    made = _reduce(reducer, node, axes, np.dtype(dtype))
    chunking = Chunking(partial(auto_chunks, made.shape, made.dtype))
    return as_array(derived(reducer.full_name, made, chunking, lazy.memory))


def _top(
    kind: type[TopK], a: Lazy, k: int, axis: int = -1, split_every: Any = None
) -> Node:
    node, k = node_of(a), operator.index(k)
    axis = normalize_axis_index(axis, node.ndim)
    require(k and node.size and node.dtype.kind != "c")
    k = max(-node.shape[axis], min(k, node.shape[axis]))
    dtype = _INDEX if kind.needs_indices else node.dtype
    best = build.reduce(node, [axis], kind(k), dtype)
    last = node.ndim - 1
    return build.transpose(best, [*range(axis), last, *range(axis, last)])


method("topk")(partial(_top, TopK))
method("argtopk")(partial(_top, ArgTopK))
