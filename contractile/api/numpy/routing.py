"""Dispatch of NumPy's functions and ufuncs on an `Array` to the routes in ``table``."""

from __future__ import annotations

import inspect
from contextlib import suppress
from functools import cache, partial
from typing import Any

import dask.array as da
import numpy as np
from dask.array.chunk_types import is_valid_chunk_type

from contractile import driver
from contractile.api.array import Array
from contractile.api.numpy import (
    by_dask,
    by_numpy,
    scans,
    ufunc_reductions,
    ufunc_scatters,
)
from contractile.api.numpy.elementwise import apply_ufunc, outer
from contractile.api.numpy.handlers import Operation, called_by_dask, is_plain
from contractile.api.numpy.table import (
    TABLE,
    Entry,
    Function,
    Unsupported,
    call_if_it_fits,
    for_dask,
    require,
)
from contractile.dask_interop.internals import defers_to


def array_function(
    self: Array, target: Function, types: Any, arguments: Any, keywords: Any
) -> Any:
    if not all(issubclass(x, da.Array) or is_valid_chunk_type(x) for x in types):
        return NotImplemented
    given = _without_defaults(target, keywords)
    out = given.pop("out", None)
    with suppress(Unsupported):
        result = _lazily(TABLE.get(target, Entry()), arguments, given)
        return result if out is None else _deliver_exactly(result, out)
    if called_by_dask():
        return da.Array.__array_function__(
            self, target, types, for_dask(arguments), for_dask(keywords)
        )
    name = by_numpy.name_of(target)
    return by_numpy.call(name, target, arguments, keywords, by_numpy.is_in_dask(name))


def array_ufunc(
    self: Array, ufunc: np.ufunc, how: str, *inputs: Any, **keywords: Any
) -> Any:
    if any(defers_to(self, x) for x in (*inputs, *keywords.get("out", ()))):
        return NotImplemented
    with suppress(Unsupported):
        if how == "__call__":
            return _call_ufunc(ufunc, inputs, dict(keywords))
        if how == "reduce":
            return _reduce_by_ufunc(ufunc, inputs, dict(keywords))
        if how == "accumulate":
            return scans.accumulate(ufunc, *inputs, **keywords)
        if how in ("at", "reduceat"):
            planned = getattr(ufunc_scatters, how)
            return call_if_it_fits(planned, (ufunc, *inputs), keywords)
        if how == "outer":
            return call_if_it_fits(outer, (ufunc, *inputs), keywords)
    name = by_numpy.name_of(ufunc) + ("" if how == "__call__" else f".{how}")
    return by_numpy.call(name, getattr(ufunc, how), inputs, keywords, lazily=True)


def _call_ufunc(ufunc: np.ufunc, inputs: Any, keywords: dict[str, Any]) -> Any:
    outs, where = keywords.pop("out", ()), keywords.pop("where", True)
    routes = TABLE.get(ufunc) or Entry(
        Operation(ufunc.__name__, partial(apply_ufunc, ufunc)),
        partial(by_dask.ufunc, ufunc),
    )
    if not outs:
        require(where is True)
        return _lazily(routes, inputs, keywords)
    require(len(outs) == 1 and _can_receive(outs[0]))
    casting = keywords.get("casting", "same_kind")
    return store_result(
        ufunc, _lazily(routes, inputs, keywords), outs[0], where, casting
    )


def _reduce_by_ufunc(ufunc: np.ufunc, inputs: Any, keywords: dict[str, Any]) -> Any:
    (out,) = keywords.pop("out", (None,))
    result = call_if_it_fits(ufunc_reductions.reduce, (ufunc, *inputs), keywords)
    return result if out is None else _deliver_exactly(result, out)


def store_result(
    ufunc: np.ufunc,
    result: Any,
    out: Any,
    where: Any = True,
    casting: Any = "same_kind",
) -> Any:
    """Put a ufunc's lazy result into ``out``, by NumPy's rules for shapes and casts."""
    if not np.can_cast(result.dtype, out.dtype, casting):
        raise TypeError(
            f"Cannot cast ufunc {ufunc.__name__!r} output from {result.dtype!r} to "
            f"{out.dtype!r} with casting rule {casting!r}"
        )
    if result.dtype != out.dtype:
        result = result.astype(out.dtype)
    if where is not True:
        require(hasattr(where, "dtype") and where.dtype.kind == "b")
        result = np.where(where, result, out)
    if not _same_shape(result.shape, out.shape):
        require(
            ufunc.signature is None and not np.isnan([*result.shape, *out.shape]).any()
        )
        if np.broadcast_shapes(result.shape, out.shape) != out.shape:
            raise ValueError(
                f"non-broadcastable output operand with shape {out.shape} doesn't "
                f"match the broadcast shape {result.shape}"
            )
        result = np.broadcast_to(result, out.shape)
    return _deliver(result, out)


def _lazily(routes: Entry, arguments: Any, keywords: Any) -> Any:
    if routes.planned is not None:
        with suppress(Unsupported):
            return call_if_it_fits(routes.planned, arguments, keywords)
    if routes.by_dask is None:
        raise Unsupported
    return by_dask.call(routes.by_dask, arguments, keywords)


def _deliver_exactly(result: da.Array, out: Any) -> Any:
    # NumPy's functions differ in how they treat an ``out`` of another shape or dtype.
    require(
        _can_receive(out) and (out.shape, out.dtype) == (result.shape, result.dtype)
    )
    return _deliver(result, out)


def _deliver(result: da.Array, out: Any) -> Any:
    if isinstance(out, da.Array):
        by_numpy.store_in(out, result)
    else:
        driver.compute(result, out=out)
    return out


def _can_receive(out: object) -> bool:
    return isinstance(out, da.Array) or is_plain(out)


def _same_shape(a: tuple[Any, ...], b: tuple[Any, ...]) -> bool:
    """Compare shapes whose unknown lengths are NaN."""
    return a == b or np.array_equal(a, b, equal_nan=True)


def _without_defaults(target: Function, keywords: dict[str, Any]) -> dict[str, Any]:
    """Drop keywords that repeat NumPy's defaults, so that routes need not list them."""
    defaults = _defaults(target) if keywords else {}
    return {
        name: value
        for name, value in keywords.items()
        if not (
            name in defaults
            and (
                value is defaults[name]
                or (type(value) is str and value == defaults[name])
            )
        )
    }


@cache
def _defaults(target: Function) -> dict[str, Any]:
    try:
        parameters = inspect.signature(target).parameters
    except ValueError:  # Before NumPy 2.4, functions written in C have no signature.
        return {}
    return {name: parameter.default for name, parameter in parameters.items()}
