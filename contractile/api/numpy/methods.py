"""Gives `Array` its methods, properties and operators, each with its fallback."""

from __future__ import annotations

import operator
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any

import dask.array as da
import numpy as np

from contractile.api.array import Array
from contractile.api.numpy import (  # noqa: F401  Some only fill the tables.
    aliases,
    by_dask,
    by_numpy,
    compositions,
    dask_functions,
    indexing,
    products,
    reductions,
    views,
    writes,
)
from contractile.api.numpy.handlers import METHODS, called_by_dask, dasks_method
from contractile.api.numpy.routing import store_result
from contractile.api.numpy.table import Unsupported, for_dask, from_dask
from contractile.dask_interop.internals import defers_to
from contractile.ir.operators import UFUNCS

# Where these are not planned, they are NumPy's functions of the same names.
_AS_FUNCTIONS = {
    *(
        "sum",
        "prod",
        "mean",
        "var",
        "std",
        "min",
        "max",
        "argmin",
        "argmax",
        "any",
        "all",
    ),
    *(
        "trace",
        "dot",
        "clip",
        "round",
        "nonzero",
        "cumsum",
        "cumprod",
        "repeat",
        "choose",
    ),
}
_DASKS_KEYWORDS = {"split_every", "method"}
# Where Dask does these, NumPy's result may be a view.
_VIEWS = {
    "T",
    "transpose",
    "swapaxes",
    "reshape",
    "ravel",
    "squeeze",
    "real",
    "imag",
    "view",
}
# These are not NumPy's, so Dask's result is left as it is.
_DASKS_OWN = {"rechunk", "topk", "argtopk"}
_COMPARISONS_AND_SIGNS = {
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
}


def _method(name: str) -> Callable[..., Any]:
    in_dask, planned = dasks_method(name), METHODS.get(name)

    @wraps(in_dask)
    def call(self: Array, *arguments: Any, **keywords: Any) -> Any:
        if keywords.get("out", ...) is None:
            del keywords["out"]
        if planned is not None:
            with suppress(Unsupported):
                return planned(self, *arguments, **keywords)
        if name in _DASKS_OWN or called_by_dask():
            return in_dask(*for_dask((self, *arguments)), **for_dask(keywords))
        if name in _AS_FUNCTIONS and _DASKS_KEYWORDS.isdisjoint(keywords):
            return getattr(np, name)(self, *arguments, **keywords)
        if name.startswith("__"):
            return _unplanned_operator(name, self, *arguments)
        return _by_dask(name, self, arguments, keywords)

    return call


def _by_dask(name: str, array: Array, arguments: Any, keywords: dict[str, Any]) -> Any:
    out = keywords.pop("out", None)
    result = from_dask(
        dasks_method(name)(*for_dask((array, *arguments)), **for_dask(keywords))
    )
    if name in _VIEWS:
        aliases.link(result, array, "view or copy")
    if out is None:
        return result
    np.copyto(out, result)
    return out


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


def _in_place(name: str, ufunc: np.ufunc) -> Callable[[Array, Any], Any]:
    def call(self: Array, other: Any) -> Any:
        # NumPy's scalars and Dask's arrays are not changed: the name is bound anew.
        if aliases.is_scalar(self) or called_by_dask() or defers_to(self, other):
            return NotImplemented
        with suppress(Unsupported):
            result = getattr(self, f"__{name}__")(other)
            if isinstance(result, da.Array):
                return store_result(ufunc, result, self)
        function = getattr(operator, f"__i{name}__")
        return by_numpy.call(
            f"the operator i{name}", function, (self, other), {}, lazily=True
        )

    call.__name__ = f"__i{name}__"
    return call


for _name in {*METHODS, *_AS_FUNCTIONS, *_VIEWS, "__rdivmod__"}:
    _is_property = isinstance(getattr(da.core.Array, _name), property)
    setattr(Array, _name, property(_method(_name)) if _is_property else _method(_name))
for _name, _ufunc in (UFUNCS | {"matmul": np.matmul}).items():
    if _name not in _COMPARISONS_AND_SIGNS:
        setattr(Array, f"__i{_name}__", _in_place(_name, _ufunc))
Array.__getitem__ = indexing.getitem  # type: ignore[method-assign, assignment]
Array.__setitem__ = writes.setitem  # type: ignore[method-assign, assignment]
