"""``groupby`` and ``resample`` without flox, and arithmetic by group with or without.

Without flox, xarray reduces each group by itself and joins the results. Here one group
shows what the result looks like, and all are reduced together.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from contractile.api.array import lazy_if_possible
from contractile.api.creation import asarray
from contractile.api.numpy.handlers import as_ours
from contractile.api.numpy.table import Function, require
from contractile.xarray.hooks.grouped import REDUCTIONS, Groups
from contractile.xarray.hooks.installing import holds_ours, hook, is_ours

_MODULE = "xarray.core.groupby"


@hook(_MODULE, "GroupBy._binary_op")
def _arithmetic(
    original: Function, groups: Any, other: Any, f: Function, reflexive: bool = False
) -> Any:
    """Make the other operand ours, or xarray would give Dask a chunk for each group."""
    require(holds_ours(groups._obj) and isinstance(other, xr.DataArray | xr.Dataset))
    if isinstance(other, xr.DataArray):
        other = other.copy(deep=False, data=_as_ours(other.data))
    else:
        data = {name: _as_ours(x.data) for name, x in other.data_vars.items()}
        other = other.copy(deep=False, data=data)
    return original(groups, other, f, reflexive)


def _as_ours(data: Any) -> Any:
    if isinstance(data, da.Array):
        return data if lazy_if_possible(data) is None else asarray(data)
    if isinstance(data, np.ndarray) and data.dtype.kind in "biufc":
        return as_ours(data)
    return data


@hook(_MODULE, "DataArrayGroupByBase.reduce")
@hook(_MODULE, "DatasetGroupByBase.reduce")
def _reduce(
    original: Function,
    groups: Any,
    func: Function,
    dim: Any = None,
    *,
    axis: Any = None,
    keep_attrs: bool | None = None,
    shortcut: bool = True,
    numeric_only: bool = False,
    **options: Any,
) -> Any:
    require(axis is None and _involves_ours(groups))
    require(options.keys() <= {"skipna", "ddof", "min_count"})
    name = getattr(func, "__name__", "")
    how = name.removeprefix("array_")
    require(how in REDUCTIONS and func is getattr(xr.core.duck_array_ops, name, None))

    def reduce(obj: Any, dims: list[Hashable]) -> Any:
        choice = {"numeric_only": numeric_only} if isinstance(obj, xr.Dataset) else {}
        keep = (
            xr.core.options._get_keep_attrs(True) if keep_attrs is None else keep_attrs
        )
        return obj.reduce(func, dims, keep_attrs=keep, **choice, **options)

    return _Reduction(groups, dim, reduce, how, options).result()


@hook(_MODULE, "GroupBy.quantile")
def _quantile(
    original: Function,
    groups: Any,
    q: Any,
    dim: Any = None,
    *,
    method: str = "linear",
    keep_attrs: bool | None = None,
    skipna: bool | None = None,
) -> Any:
    require(_involves_ours(groups))
    has_flox = xr.get_options()["use_flox"] and xr.core.utils.module_available("flox")
    require(method != "linear" or not has_flox)
    options = {"q": np.asarray(q, np.float64), "method": method, "skipna": skipna}

    def reduce(obj: Any, dims: list[Hashable]) -> Any:
        return obj.quantile(dim=dims, keep_attrs=keep_attrs, **options)

    return _Reduction(groups, dim, reduce, "quantile", options).result()


def _involves_ours(groups: Any) -> bool:
    return holds_ours(groups._obj) or holds_ours(groups.encoded.codes)


class _Reduction:
    """One reduction of all groups, with the labels that xarray would give it.

    ``reduce`` is xarray's own reduction of one group over some dimensions.
    """

    def __init__(
        self,
        groups: Any,
        dim: Any,
        reduce: Callable[[Any, list[Hashable]], Any],
        how: str,
        options: dict[str, Any],
    ) -> None:
        self._groups, self._obj = groups, groups._obj
        self._reduce, self._how, self._options = reduce, how, options
        encoded = groups.encoded
        (self._name,) = encoded.unique_coord.dims
        self._is_lazy = groups._by_chunked
        codes = (encoded.codes if self._is_lazy else groups.group1d).variable
        self._size = encoded.unique_coord.size
        if not self._is_lazy:  # xarray leaves the empty groups out, until the end.
            met = np.unique(codes.values[codes.values >= 0])
            require(len(met) == self._size)
            numbers = np.where(codes.values < 0, -1, np.searchsorted(met, codes.values))
            codes = xr.Variable(codes.dims, numbers)
        self._codes = codes
        if dim is None or dim is ...:
            dim = codes.dims if dim is None else self._obj.dims
        self._dims = [dim] if isinstance(dim, str) else list(dim)
        require(set(codes.dims) <= set(self._dims) <= set(self._obj.dims))
        require(all(self._obj.sizes.values()))

    def result(self) -> Any:
        groups, obj = self._groups, self._obj
        one = obj.isel({dim: slice(1) for dim in self._codes.dims})
        example = self._reduce(one, self._dims)
        require(self._name not in example.dims)
        coordinates = example.coords.to_dataset().drop_vars(self._name, errors="ignore")
        result: Any
        if isinstance(obj, xr.DataArray):
            variable = self._variable(obj.variable, example.variable)
            result = xr.DataArray(variable, coordinates.coords, name=obj.name)
        else:
            variables = {
                name: self._variable(obj.variables[name], x.variable)
                for name, x in example.data_vars.items()
            }
            result = xr.Dataset(variables, coordinates.coords, example.attrs)
        # From here on, this is what ``GroupBy._combine`` and ``Resample.map`` do.
        if isinstance(obj, xr.DataArray):
            result = groups._restore_dim_order(result)
        result = result.assign_coords(groups.encoded.coords)
        result = groups._maybe_reindex(groups._maybe_unstack(result))
        if self._name == xr.groupers.RESAMPLE_DIM:
            result = result.rename({self._name: groups._dim})
        return result

    def _variable(self, variable: xr.Variable, example: xr.Variable) -> xr.Variable:
        """Reduce one variable, with the groups as its first dimension."""
        codes, dims = self._codes, (self._name, *example.dims)
        if set(codes.dims).isdisjoint(variable.dims):
            return example.set_dims(dims, (self._size, *example.shape))
        if not (is_ours(variable._data) or self._is_lazy):
            parts = [
                self._reduce(variable[{codes.dims[0]: x}], self._reduced_dims(variable))
                for x in self._groups.encoded.group_indices
                if x
            ]
            return xr.Variable.concat(parts, self._name)
        require(
            variable.dtype.kind in "biufc" and set(codes.dims) <= set(variable.dims)
        )
        reduced = self._reduced_dims(variable)
        values = self._values(
            variable.transpose(..., *reduced).data,
            codes.set_dims(reduced).data,
            example.dtype,
        )
        return xr.Variable(dims, np.moveaxis(values, -1, 0), example.attrs)

    def _reduced_dims(self, variable: xr.Variable) -> list[Hashable]:
        return [x for x in variable.dims if x in self._dims]

    def _values(self, data: Any, codes: Any, dtype: np.dtype) -> Any:
        options, groups = dict(self._options), Groups(codes, self._size)
        skipna, min_count = options.pop("skipna", None), options.pop("min_count", None)
        skip_nan = data.dtype.kind in "fc" if skipna is None else skipna
        values = groups.reduce(data, self._how, skip_nan, **options).astype(dtype)
        if min_count and skip_nan:
            is_short = groups.reduce(data, "count", True) < min_count
            values = np.where(is_short, np.nan, values)
        elif self._is_lazy and self._how == "count":  # Lazy labels follow flox.
            values = np.where(values == 0, np.nan, values)
        elif self._is_lazy and self._how not in ("sum", "prod"):
            values = groups.where_empty(np.nan, values)
        return values


@hook(_MODULE, "GroupBy._flox_scan")
def _scan(
    original: Function,
    groups: Any,
    dim: Any,
    *,
    func: str,
    skipna: bool | None = None,
    keep_attrs: bool | None = None,
) -> Any:
    """Plan ``cumsum`` within groups along one dimension."""
    codes = groups.encoded.codes.variable
    require(_involves_ours(groups) and codes.ndim == 1 and not groups._by_chunked)
    require(groups._parse_dim(dim) == codes.dims and codes.values.min() >= 0)
    obj = groups._original_obj.transpose(..., *codes.dims)
    variables = obj.data_vars.values() if isinstance(obj, xr.Dataset) else [obj]
    require(
        all(x.dtype.kind in "iufc" and x.dims[-1:] == codes.dims for x in variables)
    )

    def scan(data: Any) -> Any:
        skip_nan = data.dtype.kind in "fc" if skipna is None else skipna
        how = f"nan{func}" if skip_nan else func
        return Groups(codes.values, len(groups)).scan(data, how)

    keep = xr.core.options._get_keep_attrs(True) if keep_attrs is None else keep_attrs
    return xr.apply_ufunc(scan, obj, dask="allowed", keep_attrs=keep)
