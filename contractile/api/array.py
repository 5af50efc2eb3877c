"""The lazy array that every operation returns."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from contractile import driver
from contractile.dask_interop import Lazy, as_lazy
from contractile.dask_interop.internals import (
    DeferredArray,
    plain,
    record_of,
    standing_on,
)
from contractile.ir import Load


class Array(DeferredArray):
    """A Dask array whose arithmetic, products and reductions are planned together.

    NumPy's functions, operators, methods and indexing give NumPy's answer, or raise.
    Views, elementwise operations, joins, contractions, reductions and selections are
    planned. Dask's own methods, such as ``map_blocks``, work as in Dask.

    Examples
    --------
    >>> import contractile as ct
    >>> x = ct.asarray([[1.0, 2.0], [3.0, 4.0]])
    >>> ((x - x.mean(axis=0)) @ x.T).max(axis=1).compute()
    array([-3.,  7.])
    """

    # The package ``operations`` adds the methods that build nodes.
    __slots__ = ()

    def compute(
        self,
        *,
        out: Any = None,
        memory: int | str | None = None,
        progress: bool | None = None,
        **keywords: Any,
    ) -> Any:
        """As `contractile.compute`, unless Dask's keywords, like ``scheduler``, are
        given: then Dask runs the array's own graph."""
        lazy = None if keywords else lazy_if_possible(self, selections=True)
        if lazy is None:
            if out is not None or memory is not None or progress is not None:
                raise TypeError(
                    "compute: out=, memory= and progress= are for contractile's "
                    "driver, but Dask's keywords or this array's blocks need Dask's own"
                )
            return plain(self).compute(**keywords)
        values = driver.compute(self, out=out, memory=memory, progress=progress)
        # At rank 0, the operations that Dask has too give a scalar, as they do there.
        ours = lazy.planned or lazy.cells is not None or isinstance(lazy.node, Load)
        return values if ours or values.ndim or values is out else values[()]

    def copy(self) -> Array:
        """An array of the same values, which a change to this one leaves alone."""
        record = record_of(self)
        return as_array(plain(self) if record is None else record)

    def conj(self) -> Any:
        """As ``np.ndarray.conj``, which gives a real array itself."""
        return np.conjugate(self) if self.dtype.kind == "c" else self

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
        """As ``np.diagonal``."""
        return np.diagonal(self, offset, axis1, axis2)

    @property
    def mT(self) -> Any:
        """With the last two axes swapped."""
        return np.matrix_transpose(self)

    def __array__(  # type: ignore[override]  # NumPy passes nothing else.
        self, dtype: Any = None, copy: bool | None = None
    ) -> np.ndarray:
        if copy is False:
            raise ValueError("a lazy array has no memory to share, so copy=False fails")
        return np.asarray(self.compute(), dtype)

    def __iter__(self) -> Iterator[Any]:
        """Give the rows as views. Dask's own method would give copies."""
        return (self[n] for n in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))

    def __len__(self) -> int:
        known = self.shape and not np.isnan(self.shape[0])
        return self.shape[0] if known else super().__len__()

    def __reduce__(self) -> tuple[Any, ...]:
        return as_array, (record_of(self) or plain(self),)

    def __dask_postpersist__(self) -> tuple[Callable[..., Array], tuple[Any, ...]]:
        rebuild, state = plain(self).__dask_postpersist__()
        return partial(_rebuilt, rebuild), state


def as_array(value: Lazy | da.Array) -> Array:
    """The array of a record, or of a plain Dask array that nobody else holds."""
    if isinstance(value, Lazy):
        return standing_on(Array, value, None)
    return standing_on(Array, None, value)


def lazy_if_possible(array: da.Array, *, selections: bool = False) -> Lazy | None:
    """None if only Dask can work with the array's blocks or lengths."""
    try:
        return as_lazy(array, "an array", selections=selections)
    except (TypeError, ValueError):
        return None


def _rebuilt(rebuild: Callable[..., da.Array], *state: Any, **keywords: Any) -> Array:
    return as_array(rebuild(*state, **keywords))
