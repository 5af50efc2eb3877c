"""``groupby`` and ``resample`` where xarray hands them to flox, which labels them."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from contractile.api.creation import asarray
from contractile.api.numpy.table import Function, require
from contractile.xarray.hooks.grouped import REDUCTIONS, Groups
from contractile.xarray.hooks.installing import hook, is_ours

_NAN_OF_NOTHING = ("mean", "var", "std", "min", "max", "median", "quantile")


# ``flox.xarray`` copies the name, which it may do before or after these are installed.
@hook("flox.core", "groupby_reduce")
@hook("flox.xarray", "groupby_reduce")
def _reduce(
    original: Function,
    array: Any,
    *by: Any,
    func: Any,
    axis: tuple[int, ...],
    expected_groups: Any,
    isbin: Any,
    fill_value: Any,
    min_count: int | None,
    dtype: Any,
    finalize_kwargs: dict[str, Any],
    sort: bool,
    method: Any,
    engine: Any,
    reindex: Any,
) -> tuple[Any, ...]:
    """Reduce the last axes by xarray's codes, as flox does for NumPy's arrays.

    ``method``, ``engine`` and ``reindex`` only choose how flox would work.
    """
    require(any(map(is_ours, (array, *by))) and array.dtype.kind in "biufc")
    require(isinstance(func, str) and (how := func.removeprefix("nan")) in REDUCTIONS)
    require(array.size and finalize_kwargs.keys() <= {"ddof", "q"} and not any(isbin))
    require(all(map(_are_codes, by, expected_groups)))
    sizes = [len(x) for x in expected_groups]
    kept = array.shape[-by[0].ndim : -len(axis)]
    if min_count is None:
        min_count = 1 if kept or fill_value is not None else 0
    if fill_value is None and min_count:
        fill_value = np.nan
    if how in ("any", "all") and fill_value != fill_value:
        sample = np.array([np.nan])  # Of flox's engines, only numbagg takes this.
    else:  # A tiny call shows the dtype, and what an empty group gets.
        sample, _ = original(
            np.ones(1, array.dtype),
            np.zeros(1, int),
            func=func,
            expected_groups=np.arange(2),
            fill_value=fill_value,
            min_count=min(min_count, 1),
            dtype=dtype,
            finalize_kwargs=finalize_kwargs,
            engine="flox" if how == "quantile" else "numpy",
        )
    fill = sample.ravel()[-1]

    groups = Groups(_combined(by, sizes, kept), prod(kept) * prod(sizes))
    values = array if dtype is None else array.astype(dtype)
    result = groups.reduce(values, how, func != how, **finalize_kwargs)
    result = result.astype(sample.dtype)
    is_implied = min_count == 1 and how in _NAN_OF_NOTHING and np.isnan(fill)
    if min_count and not is_implied:
        result = np.where(groups.reduce(array, "count", True) < min_count, fill, result)
    elif not (groups.are_lazy and how in ("sum", "prod")):  # These keep 0 and 1.
        result = groups.where_empty(fill, result)
    return result.reshape(*result.shape[:-1], *kept, *sizes), *expected_groups


def _are_codes(labels: Any, expected: Any) -> bool:
    """Tell whether the groups are 0, 1, 2 and so on, as xarray numbers them."""
    return labels.dtype.kind == "i" and np.array_equal(expected, range(len(expected)))


def _combined(by: tuple[Any, ...], sizes: list[int], kept: tuple[int, ...]) -> Any:
    """Give one code to each combination of groups, at each place of the kept axes."""
    reduced = (1,) * (by[0].ndim - len(kept))
    codes: Any = np.arange(prod(kept)).reshape(kept + reduced)
    is_lazy = not all(isinstance(x, np.ndarray) for x in by)
    for labels, size in zip(by, sizes, strict=True):
        labels = asarray(labels) if is_lazy else labels
        is_valid = (codes >= 0) & (labels >= 0) & (labels < size)
        codes = np.where(is_valid, codes * size + labels, -1)
    return codes
