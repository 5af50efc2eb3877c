"""``explain``: the plan of a ``compute`` or a ``store``, of arrays or of xarray's."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from dask.base import unpack_collections

from contractile.driver import executable_for, explain_store
from contractile.partition import Plan
from contractile.scheduler_config.resources import Imagined
from contractile.storage.places import using_options


def explain(
    x: Any,
    *xs: Any,
    target: Any = None,
    workers: int | None = None,
    threads: int | None = None,
    memory: int | str | None = None,
    chunks: Any = None,
    shards: Any = None,
    compression: Any = "auto",
    encoding: Mapping[Any, Mapping[str, Any]] | None = None,
    append_dim: Hashable | None = None,
    overwrite: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> Plan:
    """Return the plan that ``compute`` or ``store`` would run. Nothing is written.

    It covers the whole program behind the arrays. A small job in memory runs eagerly,
    and its plan has no stages and no tasks.

    Parameters
    ----------
    x, *xs
        As for ``compute`` or ``store``. DataArrays and Datasets are taken too.
    target
        Where ``store`` would write them; a list if there are several arrays. Without
        one, the plan is that of ``compute``.
    workers, threads, memory
        An imagined cluster: its worker processes, each on a machine of its own, and the
        threads and budget of each. What is left out is taken from the threads or the
        cluster at hand. The setting ``contractile.link-rate`` gives its links.
    chunks, shards, compression, storage_options
        As for ``store``.
    encoding, append_dim
        As for ``contractile.xarray.store``.
    overwrite
        Whether the target may exist. If not, it is refused as ``store`` would do.

    Examples
    --------
    >>> import contractile as ct
    >>> x = ct.array_api.ones((200_000, 200_000))
    >>> plan = ct.explain((x @ x).max(0), workers=100, threads=16, memory="8GB")
    >>> 60 < plan.seconds < 600
    True
    """
    imagined, arrays = Imagined.checked("explain", workers, threads), [x, *xs]
    layout = {"chunks": chunks, "shards": shards, "compression": compression}
    labels: dict[str, Any] = {"encoding": encoding, "append_dim": append_dim}
    if target is None:
        given = {**layout, **labels, "storage_options": storage_options}
        given["compression"] = None if compression == "auto" else True
        _refuse(given | {"overwrite": None if overwrite else True}, "needs a target")
        arrays = [each for value in arrays for each in _arrays_in(value)]
        arrays = arrays or [np.zeros(0)]  # xarray's values may all be in memory.
        return executable_for(arrays, memory, "explain", imagined).explain()
    several = isinstance(target, list | tuple)
    if xs and not several:
        raise ValueError(
            f"explain: {len(arrays)} arrays need a list of as many targets"
        )
    with using_options(storage_options, target if several else [target], "explain"):
        if _is_labelled(x) and not xs:
            from contractile.xarray.storing import outputs_of

            x, target = outputs_of(x, target, memory=memory, **labels, **layout)
            layout = {}
        else:
            _refuse(labels, "is for one DataArray or Dataset")
            x = arrays if xs else x
        return explain_store(
            x,
            target,
            memory=memory,
            overwrite=overwrite,
            resume=False,
            imagined=imagined,
            **layout,
        )


def _refuse(arguments: Mapping[str, Any], why: str) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"explain: {name} {why}")


def _is_labelled(value: object) -> bool:
    xr = sys.modules.get("xarray")
    return xr is not None and isinstance(value, xr.DataArray | xr.Dataset)


def _arrays_in(value: Any) -> Sequence[Any]:
    """Return the lazy arrays of a container or a labelled array, or else the value."""
    if _is_labelled(value):
        from contractile.xarray.results import lazy_variables

        return [array for _, array in lazy_variables(value)]
    is_container = isinstance(value, tuple | list | dict)
    if is_container and (found := unpack_collections(value)[0]):
        return [each for item in found for each in _arrays_in(item)]
    return [value]
