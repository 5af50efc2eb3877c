"""``ct.persist``: lazy arrays whose values are computed once."""

from __future__ import annotations

from typing import Any

import dask
import dask.array as da

from contractile.api.array import METHODS, Array, as_array, lazy_if_possible
from contractile.dask_interop import Lazy, as_lazy
from contractile.dask_interop.inputs import from_node
from contractile.dask_interop.internals import plain
from contractile.dask_interop.lazy import Chunking, derived
from contractile.driver.persisting import can_persist, persisted
from contractile.ir import Node


def persist(*xs: Any, memory: int | str | None = None) -> Any:
    """Compute lazy arrays now, and return lazy arrays that read those values.

    The values stay in memory while all that is persisted takes at most half of the
    budget, and later jobs have that much less. Others go to scratch storage. Either
    is freed with the last array that reads it.

    Parameters
    ----------
    *xs
        Anything that ``compute`` takes. Several share their work.
    memory
        The budget, as for ``compute``.

    Returns
    -------
    One array, or a tuple if several were given.

    Examples
    --------
    >>> import contractile as ct
    >>> x = ct.persist(ct.asarray([1.0, 2.0]) / 2)
    >>> (x + x).compute()
    array([1., 2.])
    """
    arrays = [
        x if isinstance(x, da.Array) else as_array(as_lazy(x, f"persist: array {n}"))
        for n, x in enumerate(xs)
    ]
    ours = {
        n: lazy
        for n, x in enumerate(arrays if can_persist() else ())
        if (lazy := lazy_if_possible(x, selections=True)) is not None
    }
    loads = persisted("persist", list(ours.values()), memory) if ours else []
    results = dict(zip(ours, map(_in_place_of, ours.values(), loads), strict=True))
    theirs = {n: plain(x) for n, x in enumerate(arrays) if n not in ours}
    if theirs:
        held = dask.persist(*theirs.values())
        results.update(zip(theirs, map(as_array, held), strict=True))
    return results[0] if len(xs) == 1 else tuple(results[n] for n in range(len(xs)))


def _in_place_of(lazy: Lazy, load: Node) -> Array:
    """Give a load an array's chunks and budget, but nothing that holds its program."""
    if not lazy.node.has_known_shape:
        return as_array(from_node(load))
    chunks = lazy.chunks
    chunking = Chunking(lambda: chunks)
    return as_array(derived("persist", load, chunking, lazy.memory, lazy.cells))


METHODS["persist"] = persist
