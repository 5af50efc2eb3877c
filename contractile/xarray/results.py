"""Labelled arrays computed into memory."""

from __future__ import annotations

import os
from typing import Any, TypeVar

from contractile import driver
from contractile.api.contractions.arguments import Memory
from contractile.xarray.variables import unloaded, xr

T = TypeVar("T", xr.DataArray, xr.Dataset)


def compute(
    obj: T,
    *,
    memory: Memory = None,
    progress: bool | None = None,
    report: str | os.PathLike[str] | None = None,
) -> T:
    """`contractile.compute` for a DataArray or a Dataset, which keeps its labels.

    The variables of a Dataset share their work and the budget.

    Examples
    --------
    >>> import xarray as xr
    >>> import contractile as ct
    >>> from contractile.xarray import compute
    >>> x = xr.DataArray(ct.asarray([1.0, 5.0]), coords={"site": ["a", "b"]})
    >>> compute(x - x.mean()).sel(site="b").data
    array(2.)
    """
    require_labelled("compute", obj)
    result: Any = obj.copy(deep=False)
    pairs = lazy_variables(result)
    lazy = [x for _, x in pairs]
    found = driver.compute(*lazy, memory=memory, progress=progress, report=report)
    arrays = [found] if len(pairs) == 1 else found
    for (variable, _), values in zip(pairs, arrays, strict=True):
        variable.data = values
    return result.load()


def lazy_variables(obj: Any) -> list[tuple[xr.Variable, Any]]:
    """Return each variable and coordinate that is not in memory, with its array."""
    variables = [*obj.coords.variables.values()]
    if isinstance(obj, xr.DataArray):
        variables.append(obj.variable)
    else:
        variables += [x.variable for x in obj.data_vars.values()]
    return [(x, y.data) for x in variables if (y := unloaded(x)).chunks is not None]


def require_labelled(caller: str, obj: object) -> None:
    if not isinstance(obj, xr.DataArray | xr.Dataset):
        raise TypeError(
            f"{caller}: needs a DataArray or a Dataset, not {type(obj).__name__}; "
            f"contractile.{caller} takes arrays without labels"
        )
