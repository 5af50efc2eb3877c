"""Contractions of labelled arrays, by dimension name."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from contractile.api.contractions.arguments import Memory
from contractile.api.contractions.call import Call, numbered
from contractile.api.contractions.cross_product import state_cross
from contractile.contraction import Label, Term
from contractile.ir import build
from contractile.notation import spare_labels
from contractile.xarray.variables import unloaded, xr

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from contractile.api.array import Array

_Dims = Hashable | Iterable[Hashable] | EllipsisType | None
_Join = Literal["inner", "outer", "left", "right", "exact", "override"]


def dot(
    *arrays: xr.DataArray,
    dim: _Dims = None,
    join: _Join | None = None,
    optimize: Any = "auto",
    dtype: DTypeLike | None = None,
    memory: Memory = None,
) -> xr.DataArray:
    """Multiply labelled arrays and sum over dimensions, as ``xr.dot`` does, lazily.

    Parameters
    ----------
    *arrays
        The DataArrays.
    dim
        The dimensions to sum, or ``...`` for all. By default those that occur in
        more than one array.
    join
        How coordinates are aligned, as in ``xr.align``. By default ``"inner"``, or
        ``"exact"`` if that is xarray's ``arithmetic_join`` option.
    optimize, dtype, memory
        As for `contractile.einsum`.

    Examples
    --------
    >>> import xarray as xr
    >>> from contractile.xarray import dot
    >>> x = xr.DataArray([1, 10], coords={"site": ["a", "b"]})
    >>> y = xr.DataArray([2, 30], coords={"site": ["b", "a"]})
    >>> int(dot(x, y))
    50
    """
    if not arrays:
        raise TypeError("dot: needs at least one DataArray")
    lazy = _lazy_arrays("dot", numbered(*arrays))
    labels = _labels(lazy)
    if dim is None:
        counts = Counter(name for array in lazy for name in array.dims)
        dim = [name for name, count in counts.items() if count > 1]
    kept = _kept_dims("dot", dim, labels)

    def contract(*data: object) -> Array:
        call = Call("dot", numbered(*data), dtype)
        terms = [_term(array.dims, labels) for array in lazy]
        contraction = call.state(terms, _term(kept, labels))
        return call.result(contraction, memory, optimize=optimize)

    return _apply(contract, lazy, kept, join or _default_join())


def weighted_mean(
    data: xr.DataArray,
    weights: xr.DataArray,
    dim: _Dims = None,
    *,
    memory: Memory = None,
) -> xr.DataArray:
    """``data.weighted(weights).mean(dim)``, lazily and in one read of the data.

    Parameters
    ----------
    data
        The values. NaN is skipped, and so is its weight.
    weights
        The weights, without NaN. Where they sum to zero the mean is NaN.
    dim
        The dimensions to average over. By default all.
    memory
        As for `contractile.einsum`.

    Examples
    --------
    >>> import xarray as xr
    >>> from contractile.xarray import weighted_mean
    >>> data = xr.DataArray([1.0, float("nan"), 5.0], dims="site")
    >>> float(weighted_mean(data, xr.DataArray([3, 7, 1], dims="site")))
    2.0
    """
    lazy = _lazy_arrays("weighted_mean", {"data": data, "weights": weights})
    # xarray refuses NaN weights here or, if they are lazy, when they are computed.
    lazy[1] = xr.DataArray(lazy[0]).weighted(xr.DataArray(lazy[1])).weights
    labels = _labels(lazy)
    kept = _kept_dims("weighted_mean", ... if dim is None else dim, labels)
    terms = [_term(array.dims, labels) for array in lazy]

    def average(values: object, factors: object) -> Array:
        call = Call("weighted_mean", {"data": values, "weights": factors}, None)
        return _mean(call, terms, _term(kept, labels), memory)

    mean = _apply(average, lazy, kept, _default_join())
    mean.name = getattr(data, "name", None)
    return mean


def cross(
    a: xr.DataArray,
    b: xr.DataArray,
    *,
    dim: Hashable,
    dtype: DTypeLike | None = None,
    memory: Memory = None,
) -> xr.DataArray:
    """The cross product of labelled 3-vectors, as ``xr.cross`` gives it, lazily.

    Parameters
    ----------
    a, b
        The DataArrays. Coordinates that they share must be equal.
    dim
        The dimension of length 3. It may be chunked.
    dtype, memory
        As for `contractile.einsum`.

    Examples
    --------
    >>> import xarray as xr
    >>> from contractile.xarray import cross
    >>> east = xr.DataArray([1, 0, 0], dims="xyz").chunk(1)
    >>> cross(east, xr.DataArray([0, 1, 0], dims="xyz"), dim="xyz").values
    array([0, 0, 1])
    """
    lazy = _lazy_arrays("cross", numbered(a, b))
    for position, array in enumerate(lazy):
        if array.sizes.get(dim) != 3:
            raise ValueError(
                f"cross: operand {position} needs a dimension {dim!r} of length 3, "
                f"but has {dict(array.sizes)}"
            )
    labels = _labels(lazy)

    def multiply(*data: object) -> Array:
        call = Call("cross", numbered(*data), dtype)
        terms = [_term(array.dims, labels) for array in lazy]
        output = tuple(labels.values())
        return call.result(state_cross(call, terms, output, labels[dim]), memory)

    return _apply(multiply, lazy, list(labels), "exact")


def _mean(call: Call, terms: Sequence[Term], output: Term, memory: Memory) -> Array:
    dtype = call.dtype if call.dtype.kind in "fc" else np.dtype("float64")
    # The sums may overflow half precision where their quotient does not.
    wide = np.promote_types(dtype, "float32")
    product = replace(call.state(terms, output), dtype=wide)
    data, weights = call.lazies[0].node, call.operands[1]
    present = build.full(data.shape, True, bool)
    if data.dtype.kind in "fc":
        present = build.elementwise(np.invert, build.elementwise(np.isnan, data))
        data = build.elementwise(np.where, present, data, 0)
    total, weight = (call.contract(product, [x, weights]) for x in (data, present))
    # Dividing by NaN, unlike dividing by zero, gives NaN whatever the total is.
    weighs = build.elementwise(np.not_equal, weight, 0)
    weight = build.elementwise(np.where, weighs, weight, np.nan)
    mean = build.elementwise(np.divide, total, weight)
    return call.finish(build.cast(mean, dtype), memory)


def _lazy_arrays(operation: str, values: Mapping[str, Any]) -> list[xr.DataArray]:
    for name, value in values.items():
        if not isinstance(value, xr.DataArray | xr.Variable):
            remedy = "; pick a variable" if isinstance(value, xr.Dataset) else ""
            raise TypeError(
                f"{operation}: {name} must be a DataArray, "
                f"not {type(value).__name__}{remedy}"
            )
    return [unloaded(value) for value in values.values()]


def _labels(arrays: Sequence[xr.DataArray]) -> dict[Hashable, Label]:
    """Give each dimension a label, in order of appearance: its name if possible."""
    dims = list(dict.fromkeys(name for array in arrays for name in array.dims))
    names = [name for name in dims if isinstance(name, str) and name]
    labels = names if len(names) == len(dims) else spare_labels(len(dims))
    return dict(zip(dims, labels, strict=True))


def _term(dims: Iterable[Hashable], labels: Mapping[Hashable, Label]) -> Term:
    return tuple(labels[name] for name in dims)


def _kept_dims(
    operation: str, dim: Any, labels: Mapping[Hashable, Label]
) -> list[Hashable]:
    if dim is ...:
        return []
    summed = [dim] if isinstance(dim, str) or not np.iterable(dim) else list(dim)
    for name in summed:
        if name not in labels:
            raise ValueError(
                f"{operation}: dimension {name!r} is in no operand; "
                f"the dimensions are {tuple(labels)}"
            )
    return [name for name in labels if name not in summed]


def _default_join() -> _Join:
    return "exact" if xr.get_options()["arithmetic_join"] == "exact" else "inner"


def _apply(
    function: Callable[..., Array],
    arrays: Sequence[xr.DataArray],
    kept: Sequence[Hashable],
    join: _Join,
) -> xr.DataArray:
    """Let xarray align the arrays and label the result of ``function``."""
    # With every dimension a core dimension, xarray transposes and broadcasts nothing.
    result: xr.DataArray = xr.apply_ufunc(
        function,
        *arrays,
        input_core_dims=[array.dims for array in arrays],
        output_core_dims=[kept],
        join=join,
        dask="allowed",
    )
    return result
