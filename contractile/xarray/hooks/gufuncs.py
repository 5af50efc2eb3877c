"""``xr.apply_ufunc(dask="parallelized")``, and all that xarray builds on it."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import apply_infer_dtype

from contractile.api.array import lazy_if_possible
from contractile.api.gufuncs import apply_gufunc
from contractile.api.numpy.table import Function, require
from contractile.xarray.hooks.installing import hook, is_ours


@hook("xarray.computation.apply_ufunc", "apply_variable_ufunc")
def _whatever_the_chunks(
    original: Function,
    function: Function,
    /,
    *operands: Any,
    dask_gufunc_kwargs: Any = None,
    **keywords: Any,
) -> Any:
    """Allow core dimensions of several chunks, which never say how work is cut."""
    require(keywords.get("dask") == "parallelized")
    require(any(is_ours(getattr(x, "_data", x)) for x in operands))
    options = {"allow_rechunk": True} | dict(dask_gufunc_kwargs or {})
    return original(function, *operands, dask_gufunc_kwargs=options, **keywords)


@hook("xarray.namedarray.daskmanager", "DaskManager.apply_gufunc")
def _apply_gufunc(
    original: Function,
    manager: Any,
    function: Function,
    signature: str,
    *operands: Any,
    output_dtypes: Any = None,
    output_sizes: Any = None,
    vectorize: bool | None = None,
    allow_rechunk: bool = False,
    meta: Any = None,
) -> Any:
    require(any(map(is_ours, operands)))
    inputs, results = (re.findall(r"\(.*?\)", x) for x in signature.split("->"))
    arrays = [x if hasattr(x, "dtype") else np.asarray(x) for x in operands]
    require(all(x.size for x in arrays))
    dtypes = _stated_dtypes(output_dtypes, meta)
    if vectorize:
        function = np.vectorize(function, otypes=dtypes, signature=signature)
    if dtypes is None:
        count = len(results) if len(results) > 1 else None
        found = apply_infer_dtype(
            function, arrays, {}, "apply_gufunc", "output_dtypes", count
        )
        dtypes = list(found) if count else [found]
    require(all(x.kind in "biufc" for x in dtypes))

    # Coordinates of dates or text cannot be operands, so the function gets them whole.
    fixed = {n: x for n, x in enumerate(arrays) if not _is_plannable(x)}
    sizes = dict(output_sizes or {})
    for n, x in fixed.items():
        names = re.findall(r"\w+", inputs[n])
        require(x.ndim == len(names) and x.dtype.kind not in "biufc")
        sizes |= zip(names, x.shape, strict=True)
    if fixed:
        values = {n: np.array(x) for n, x in fixed.items()}
        function = partial(_with_fixed, function, values)
    terms = [x for n, x in enumerate(inputs) if n not in fixed]
    return apply_gufunc(
        function,
        f"{','.join(terms)}->{','.join(results)}",
        *(x for n, x in enumerate(arrays) if n not in fixed),
        output_dtypes=dtypes,
        output_sizes=sizes,
    )


def _stated_dtypes(output_dtypes: Any, meta: Any) -> list[np.dtype] | None:
    if meta is not None:
        metas = meta if isinstance(meta, tuple) else (meta,)
        require(output_dtypes is None and all(type(x) is np.ndarray for x in metas))
        return [x.dtype for x in metas]
    if output_dtypes is None:
        return None
    several = isinstance(output_dtypes, list | tuple)
    return [np.dtype(x) for x in (output_dtypes if several else [output_dtypes])]


def _is_plannable(array: Any) -> bool:
    if isinstance(array, da.Array):
        return lazy_if_possible(array) is not None
    return isinstance(array, np.ndarray | np.generic) and array.dtype.kind in "biufc"


def _with_fixed(function: Function, fixed: dict[int, Any], *operands: Any) -> Any:
    """Call the function with the ``fixed`` arguments at their positions."""
    arguments = list(operands)
    for position, value in fixed.items():
        arguments.insert(position, value)
    return function(*arguments)
