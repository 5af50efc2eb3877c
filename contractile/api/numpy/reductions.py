"""NumPy's reductions and Dask's ``topk``, as reducers and arithmetic."""

from __future__ import annotations

import inspect
import operator
import warnings
from collections.abc import Callable
from functools import lru_cache, partial
from math import prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from contractile.api.array import Array, as_array
from contractile.api.numpy.handlers import (
    SCALARS,
    Handler,
    as_planned,
    function,
    method,
    node_of,
)
from contractile.api.numpy.table import composed, require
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
# What stands for a value that ``where=`` leaves out, if not the initial value.
_NEUTRAL = {"sum": 0, "prod": 1, "any": 0, "all": 1}
# What combines ``initial=`` with the result of each of the two forms.
_WITH_INITIAL = {
    "sum": (np.add, np.add),
    "prod": (np.multiply, np.multiply),
    "min": (np.minimum, np.fmin),
    "max": (np.maximum, np.fmax),
}


@lru_cache(maxsize=1024, typed=True)
def _tried(
    name: str,
    shape: Shape,
    dtype: np.dtype,
    axis: Any,
    asked: Any,
    initial: Any,
    is_masked: bool,
) -> Any:
    """Run NumPy's reduction on at most one element, to get its dtype or its error."""
    given = {"dtype": asked, "initial": initial}
    given["where"] = np.ones((), bool) if is_masked else None
    keywords = {key: value for key, value in given.items() if value is not None}
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return np.asarray(getattr(np, name)(np.ones(shape, dtype), axis, **keywords))


def _reduction(name: str, node: Node, given: dict[str, Any]) -> Node:
    base = name.removeprefix("nan")
    axis, asked = given.pop("axis", None), given.pop("dtype", None)
    keepdims, initial = given.pop("keepdims", False), given.pop("initial", None)
    mask = _mask(given.pop("where", True), node.shape)
    more, mean = [], None
    if base in ("var", "std"):
        more, mean = [_ddof(given)], given.pop("mean", None)
    require(given.pop("out", None) is None and not given)
    require(all(isinstance(x, SCALARS) for x in (keepdims, *more)))
    require(initial is None or isinstance(initial, SCALARS))
    axis = tuple(axis) if isinstance(axis, list) else axis  # Dask takes a list.
    each = axis if isinstance(axis, tuple) else (axis,)
    require(
        axis is None or all(type(x) is int or isinstance(x, np.integer) for x in each)
    )
    least = tuple(min(n, 1) for n in node.shape)
    asked = None if asked is None else np.dtype(asked)
    # NumPy would drop the imaginary part of the mean, but not of the values.
    require(not (more and asked is not None and node.dtype.kind == "c"))
    tried = _tried(name, least, node.dtype, axis, asked, initial, mask is not None)
    require((dtype := tried.dtype).kind in "biufc")
    whole = axis is None or not node.ndim
    axes = tuple(range(node.ndim)) if whole else normalize_axis_tuple(axis, node.ndim)
    if not node.size:
        shape = tuple(n for axis, n in enumerate(node.shape) if axis not in axes)
        made = build.full(shape, tried.flat[0] if tried.size else 0, dtype)
        return _kept(made, node, axes) if keepdims else made
    skips = name != base and node.dtype.kind in "fc"
    more = [np.asarray(x).item() for x in more]
    if initial is not None:  # NumPy converts it to the result's dtype.
        initial = np.max(np.empty(0, dtype), initial=initial)
    if more and (mask is not None or mean is not None):
        made = _var_in_two_passes(skips, node, axes, dtype, more[0], mask, mean)
        made = build.elementwise(np.sqrt, made) if base == "std" else made
    elif mask is not None and base == "mean":
        made = _mean_where(node, axes, dtype, _counted(node, mask, skips))
    else:
        form: Any = _FORMS[base][skips]
        made = form(
            _masked(node, mask, _NEUTRAL.get(base, initial)), axes, dtype, *more
        )
    if initial is not None:
        made = build.elementwise(_WITH_INITIAL[base][skips], initial, made)
    return _kept(made, node, axes) if keepdims else made


def _ddof(given: dict[str, Any]) -> Any:
    ddof = given.pop("ddof", 0)
    if "correction" not in given:
        return ddof
    if ddof != 0:
        raise ValueError("ddof and correction can't be provided simultaneously.")
    return given.pop("correction")


def _mask(where: Any, shape: Shape) -> Node | None:
    """Return the node of a ``where=``, with its full shape, or None if it is True."""
    if where is True:
        return None
    mask = node_of(where)
    require(mask.dtype == bool and np.broadcast_shapes(mask.shape, shape) == shape)
    return build.broadcast_to(mask, shape)


def _masked(node: Node, mask: Node | None, fill: Any) -> Node:
    if mask is None:
        return node
    return build.elementwise(np.where, mask, node, node.dtype.type(fill))


def _counted(node: Node, mask: Node | None, skip_nan: bool) -> Node:
    """Make the mask of the values that a reduction uses."""
    mask = build.full(node.shape, True, bool) if mask is None else mask
    return build.elementwise(np.logical_and, mask, _present(node)) if skip_nan else mask


def _mean_where(node: Node, axes: Axes, dtype: np.dtype, mask: Node) -> Node:
    total = _total(Sum(), _masked(node, mask, 0), axes, _widened(dtype))
    count = _total(Sum(), mask, axes, _INDEX)
    return build.cast(build.elementwise(np.divide, total, count), dtype)


def _var_in_two_passes(
    skip_nan: bool,
    node: Node,
    axes: Axes,
    dtype: np.dtype,
    ddof: Any,
    mask: Node | None,
    given_mean: Any,
) -> Node:
    """Make a variance with NumPy's ``where=`` or ``mean=``."""
    require(dtype.kind == "f")
    node = build.cast(node, _widened(np.promote_types(node.dtype, dtype)))
    mask = _counted(node, mask, skip_nan)
    if given_mean is None:
        mean = _kept(_mean_where(node, axes, node.dtype, mask), node, axes)
    else:
        mean = node_of(given_mean)
        require(np.broadcast_shapes(mean.shape, node.shape) == node.shape)
        require(np.can_cast(mean.dtype, dtype))  # A wider one would widen the result.
    sizes = build.elementwise(np.absolute, build.elementwise(np.subtract, node, mean))
    squares = _masked(build.elementwise(np.square, sizes), mask, 0)
    total = _total(Sum(), squares, axes, _widened(dtype))
    free = build.elementwise(np.subtract, _total(Sum(), mask, axes, _INDEX), ddof)
    has_freedom = build.elementwise(np.greater, free, 0)
    free = build.elementwise(np.where, has_freedom, free, np.nan if skip_nan else 0.0)
    return build.cast(build.elementwise(np.divide, total, free), dtype)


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


@composed(np.allclose)
def _allclose(
    a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Any:
    return np.all(np.isclose(a, b, rtol, atol, equal_nan))


@composed(np.ptp)
def _ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.subtract(
        np.max(a, axis, keepdims=keepdims), np.min(a, axis, keepdims=keepdims)
    )


@composed(np.array_equal)
def _array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> bool:
    a1, a2 = as_planned(a1), as_planned(a2)
    if a1.shape != a2.shape:
        return False
    same = a1 == a2
    return bool(np.all(same | (np.isnan(a1) & np.isnan(a2)) if equal_nan else same))


@function(np.trace)
def _trace(
    a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None
) -> Node:
    given = {"axis": -1, "dtype": dtype}
    return _reduction("sum", diagonal(a, offset, axis1, axis2).node, given)


def reduce_with(
    reducer: Reducer, x: Any, axis: int | Axes | None, dtype: DTypeLike
) -> Array:
    """Reduce axes of an array with any reducer, to a lazy result of this dtype."""
    lazy = as_lazy(x, "the operand")
    node = lazy.node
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
