"""What `Array`'s methods and operators do where they are not NumPy's functions."""

from __future__ import annotations

import operator
from contextlib import suppress
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from contractile.api.array import METHODS, Array
from contractile.api.numpy import (  # noqa: F401  Some only fill the tables.
    aliases,
    averages,
    by_dask,
    by_numpy,
    constructors,
    counting,
    dask_functions,
    differences,
    distinct,
    fft,
    histograms,
    indexing,
    interpolation,
    norms,
    padding,
    products,
    quantiles,
    queries,
    rearranging,
    reductions,
    routing,
    scans,
    searching,
    sorting,
    stacks,
    stencils,
    views,
    windows,
    writes,
)
from contractile.api.numpy.handlers import PLANNED_METHODS, called_by_dask, dasks_method
from contractile.api.numpy.table import Unsupported, for_dask, from_dask
from contractile.dask_interop.internals import defers_to
from contractile.ir.operators import UFUNCS

# Where Dask does these, NumPy's result may be a view.
_VIEWS = (
    "transpose",
    "swapaxes",
    "reshape",
    "ravel",
    "squeeze",
    "real",
    "imag",
    "view",
)
# These are not NumPy's, so Dask's result is left as it is.
_DASKS_OWN = ("rechunk", "topk", "argtopk")
_COMPARISONS_AND_SIGNS = (
    "lt",
    "le",
    "eq",
    "ne",
    "ge",
    "gt",
    "neg",
    "pos",
    "abs",
    "invert",
)


def _method(name: str, array: Array, /, *arguments: Any, **keywords: Any) -> Any:
    """Plan a method or an operator, or else leave it to Dask."""
    if name in PLANNED_METHODS:
        with suppress(Unsupported):
            return PLANNED_METHODS[name](array, *arguments, **keywords)
    as_in_dask = name in _DASKS_OWN or called_by_dask()
    if name.startswith("__") and not as_in_dask:
        return _unplanned_operator(name, array, *arguments)
    result = dasks_method(name)(*for_dask((array, *arguments)), **for_dask(keywords))
    if as_in_dask:
        return result
    result = from_dask(result)
    if name in _VIEWS:
        aliases.link(result, array, "view or copy")
    return result


def _unplanned_operator(name: str, array: Array, *others: Any) -> Any:
    if any(defers_to(array, x) for x in others):
        return NotImplemented
    if not others:
        return UFUNCS[name.strip("_")](array)
    with suppress(Unsupported):
        return by_dask.operate(dasks_method(name), array, *others)
    plain_name = name.strip("_")
    if plain_name in (*UFUNCS, "matmul", "divmod"):
        operands = (array, *others)
    else:
        plain_name, operands = plain_name.removeprefix("r"), (*others, array)
    function = (
        divmod if plain_name == "divmod" else getattr(operator, f"__{plain_name}__")
    )
    return by_numpy.call(
        f"the operator {plain_name}", function, operands, {}, lazily=True
    )


def _in_place(name: str, ufunc: np.ufunc, array: Array, other: Any) -> Any:
    # NumPy's scalars and Dask's arrays are not changed: the name is bound anew.
    if aliases.is_scalar(array) or called_by_dask() or defers_to(array, other):
        return NotImplemented
    with suppress(Unsupported):
        result = _method(f"__{name}__", array, other)
        if isinstance(result, da.Array):
            return routing.store_result(ufunc, result, array)
    function = getattr(operator, f"__i{name}__")
    return by_numpy.call(
        f"the operator i{name}", function, (array, other), {}, lazily=True
    )


for _name in (*PLANNED_METHODS, "view", "__rdivmod__"):
    METHODS[_name] = partial(_method, _name)
for _name, _ufunc in (UFUNCS | {"matmul": np.matmul}).items():
    if _name not in _COMPARISONS_AND_SIGNS:
        METHODS[f"__i{_name}__"] = partial(_in_place, _name, _ufunc)
METHODS["__getitem__"] = indexing.getitem
METHODS["__setitem__"] = writes.setitem
METHODS["__array_function__"] = routing.array_function
METHODS["__array_ufunc__"] = routing.array_ufunc
