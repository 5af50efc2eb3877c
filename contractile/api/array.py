"""The lazy array that every operation returns."""

# The methods have NumPy's parameters, where Dask's have others.
# mypy: disable-error-code="override"

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

Axis = int | tuple[int, ...] | None
Method = Callable[..., Any]

METHODS: dict[str, Method] = {}
"""The implementations of `Array`'s methods and operators, by name.

``api.numpy.methods`` fills the table, since that code makes arrays and so is imported
after this module.
"""


def _special(name: str) -> Method:
    """Make a special method that calls its entry in `METHODS`."""

    def method(self: Array, /, *arguments: Any, **keywords: Any) -> Any:
        return METHODS[name](self, *arguments, **keywords)

    method.__name__ = name
    return method


def _binary(name: str) -> tuple[Method, Method, Method]:
    """Make an operator's plain, reflected and in-place methods."""
    return _special(f"__{name}__"), _special(f"__r{name}__"), _special(f"__i{name}__")


def _reduce(
    function: Method, array: Array, axis: Axis, out: Any, keepdims: bool, **more: Any
) -> Any:
    """Call a NumPy reduction for a method, accepting Dask's argument order too."""
    if isinstance(out, bool):  # Dask has keepdims where NumPy has out.
        out, keepdims = None, out
    more.pop("split_every", None)  # This only shapes Dask's tree of tasks.
    return function(array, axis, out=out, keepdims=keepdims, **more)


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

    __slots__ = ()

    def compute(
        self,
        *,
        out: Any = None,
        memory: int | str | None = None,
        progress: bool | None = None,
        report: str | os.PathLike[str] | None = None,
        **keywords: Any,
    ) -> Any:
        """As `contractile.compute`, unless Dask's keywords, like ``scheduler``, are
        given: then Dask runs the array's own graph."""
        lazy = None if keywords else lazy_if_possible(self, selections=True)
        if lazy is None:
            if any(x is not None for x in (out, memory, progress, report)):
                raise TypeError(
                    "compute: report=, out=, memory= and progress= are for "
                    "contractile's driver, but Dask's keywords or this array's blocks "
                    "need Dask's own"
                )
            return plain(self).compute(**keywords)
        values = driver.compute(
            self, out=out, memory=memory, progress=progress, report=report
        )
        # A 0-d result is a scalar for the operations that Dask also has, as in Dask.
        ours = lazy.planned or lazy.cells is not None or isinstance(lazy.node, Load)
        return values if ours or values.ndim or values is out else values[()]

    def persist(self, *, memory: int | str | None = None, **keywords: Any) -> Array:
        """As `contractile.persist`, unless Dask's keywords are given: then Dask runs
        the array's own graph, and holds its blocks."""
        if not keywords:
            return METHODS["persist"](self, memory=memory)
        if memory is not None:
            raise TypeError(
                "persist: memory= is for contractile's driver, but Dask's keywords "
                "need Dask's own"
            )
        return super().persist(**keywords)

    def copy(self) -> Array:
        """An array of the same values, which a change to this one leaves alone."""
        record = record_of(self)
        return as_array(plain(self) if record is None else record)

    # Views

    @property
    def T(self) -> Array:
        """The view with the axes in reverse order."""
        return self.transpose()

    @property
    def mT(self) -> Any:
        """The view with the last two axes swapped."""
        return np.matrix_transpose(self)

    @property
    def real(self) -> Array:
        """The real part."""
        return METHODS["real"](self)

    @property
    def imag(self) -> Array:
        """The imaginary part."""
        return METHODS["imag"](self)

    def transpose(self, *axes: Any) -> Array:
        """As ``np.ndarray.transpose``."""
        return METHODS["transpose"](self, *axes)

    def swapaxes(self, axis1: int, axis2: int) -> Array:
        """As ``np.swapaxes``."""
        return METHODS["swapaxes"](self, axis1, axis2)

    def reshape(self, *shape: Any, **keywords: Any) -> Array:
        """As ``np.ndarray.reshape``. It takes Dask's keywords for the chunks too."""
        return METHODS["reshape"](self, *shape, **keywords)

    def ravel(self, order: str = "C") -> Array:
        """As ``np.ravel``, in the order ``"C"`` or ``"F"``."""
        return METHODS["ravel"](self, *() if order == "C" else (order,))

    def flatten(self, order: str = "C") -> Array:
        """As `ravel`, but a copy, which later writes leave alone."""
        return self.ravel(order).copy()

    def squeeze(self, axis: Axis = None) -> Array:
        """As ``np.squeeze``."""
        return METHODS["squeeze"](self, axis)

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
        """As ``np.diagonal``."""
        return np.diagonal(self, offset, axis1, axis2)

    def view(self, dtype: DTypeLike | None = None, order: str = "C") -> Array:
        """The same bytes as another dtype, as in Dask."""
        return METHODS["view"](self, dtype, order)

    def rechunk(self, *arguments: Any, **keywords: Any) -> Array:
        """As in Dask. An output gets these chunks; they never say how work is cut."""
        return METHODS["rechunk"](self, *arguments, **keywords)

    # Elementwise

    def astype(self, dtype: DTypeLike, **keywords: Any) -> Array:
        """As ``np.ndarray.astype``."""
        return METHODS["astype"](self, dtype, **keywords)

    def clip(self, min: Any = None, max: Any = None, out: Any = None) -> Any:
        """As ``np.clip``."""
        return np.clip(self, min, max, out=out)

    def round(self, decimals: int = 0, out: Any = None) -> Any:
        """As ``np.round``."""
        return np.round(self, decimals, out=out)

    def conj(self) -> Any:
        """As ``np.ndarray.conj``, which gives a real array itself."""
        return np.conjugate(self) if self.dtype.kind == "c" else self

    # Reductions and scans

    def sum(
        self,
        axis: Axis = None,
        dtype: DTypeLike | None = None,
        out: Any = None,
        keepdims: bool = False,
        **more: Any,
    ) -> Any:
        """As ``np.sum``."""
        return _reduce(np.sum, self, axis, out, keepdims, dtype=dtype, **more)

    def prod(
        self,
        axis: Axis = None,
        dtype: DTypeLike | None = None,
        out: Any = None,
        keepdims: bool = False,
        **more: Any,
    ) -> Any:
        """As ``np.prod``."""
        return _reduce(np.prod, self, axis, out, keepdims, dtype=dtype, **more)

    def mean(
        self,
        axis: Axis = None,
        dtype: DTypeLike | None = None,
        out: Any = None,
        keepdims: bool = False,
        **more: Any,
    ) -> Any:
        """As ``np.mean``."""
        return _reduce(np.mean, self, axis, out, keepdims, dtype=dtype, **more)

    def var(
        self,
        axis: Axis = None,
        dtype: DTypeLike | None = None,
        out: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
        **more: Any,
    ) -> Any:
        """As ``np.var``."""
        return _reduce(
            np.var, self, axis, out, keepdims, dtype=dtype, ddof=ddof, **more
        )

    def std(
        self,
        axis: Axis = None,
        dtype: DTypeLike | None = None,
        out: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
        **more: Any,
    ) -> Any:
        """As ``np.std``."""
        return _reduce(
            np.std, self, axis, out, keepdims, dtype=dtype, ddof=ddof, **more
        )

    def min(
        self, axis: Axis = None, out: Any = None, keepdims: bool = False, **more: Any
    ) -> Any:
        """As ``np.min``."""
        return _reduce(np.min, self, axis, out, keepdims, **more)

    def max(
        self, axis: Axis = None, out: Any = None, keepdims: bool = False, **more: Any
    ) -> Any:
        """As ``np.max``."""
        return _reduce(np.max, self, axis, out, keepdims, **more)

    def argmin(
        self, axis: Axis = None, out: Any = None, keepdims: bool = False, **more: Any
    ) -> Any:
        """As ``np.argmin``."""
        return _reduce(np.argmin, self, axis, out, keepdims, **more)

    def argmax(
        self, axis: Axis = None, out: Any = None, keepdims: bool = False, **more: Any
    ) -> Any:
        """As ``np.argmax``."""
        return _reduce(np.argmax, self, axis, out, keepdims, **more)

    def any(
        self, axis: Axis = None, out: Any = None, keepdims: bool = False, **more: Any
    ) -> Any:
        """As ``np.any``."""
        return _reduce(np.any, self, axis, out, keepdims, **more)

    def all(
        self, axis: Axis = None, out: Any = None, keepdims: bool = False, **more: Any
    ) -> Any:
        """As ``np.all``."""
        return _reduce(np.all, self, axis, out, keepdims, **more)

    def topk(self, k: int, axis: int = -1, split_every: Any = None) -> Array:
        """The ``k`` largest values along an axis, or else the ``-k`` smallest."""
        return METHODS["topk"](self, k, axis, split_every)

    def argtopk(self, k: int, axis: int = -1, split_every: Any = None) -> Array:
        """The indices of what `topk` gives, the lowest first among equal values."""
        return METHODS["argtopk"](self, k, axis, split_every)

    def trace(
        self,
        offset: int = 0,
        axis1: int = 0,
        axis2: int = 1,
        dtype: DTypeLike | None = None,
        out: Any = None,
    ) -> Any:
        """As ``np.trace``."""
        return np.trace(self, offset, axis1, axis2, dtype, out=out)

    def cumsum(
        self,
        axis: int | None = None,
        dtype: DTypeLike | None = None,
        out: Any = None,
        *,
        method: str = "sequential",
    ) -> Any:
        """As ``np.cumsum``. Dask's ``method`` is accepted, and changes no value."""
        return np.cumsum(self, axis, dtype, out=out)

    def cumprod(
        self,
        axis: int | None = None,
        dtype: DTypeLike | None = None,
        out: Any = None,
        *,
        method: str = "sequential",
    ) -> Any:
        """As ``np.cumprod``. Dask's ``method`` is accepted, and changes no value."""
        return np.cumprod(self, axis, dtype, out=out)

    # Sorts

    def argsort(self, axis: int | None = -1, *options: Any, **keywords: Any) -> Any:
        """As ``np.argsort``."""
        return np.argsort(self, axis, *options, **keywords)

    def argpartition(
        self, kth: Any, axis: int | None = -1, *options: Any, **keywords: Any
    ) -> Any:
        """As ``np.argpartition``."""
        return np.argpartition(self, kth, axis, *options, **keywords)

    def sort(self, axis: int = -1, *options: Any, **keywords: Any) -> None:
        """Sort this array in place, as ``np.ndarray.sort`` does."""
        self[...] = np.sort(self, operator.index(axis), *options, **keywords)

    def partition(
        self, kth: Any, axis: int = -1, *options: Any, **keywords: Any
    ) -> None:
        """Partition this array in place, as ``np.ndarray.partition`` does."""
        self[...] = np.partition(self, kth, operator.index(axis), *options, **keywords)

    # NumPy's other methods

    def dot(self, other: Any, out: Any = None) -> Any:
        """As ``np.dot``."""
        return np.dot(self, other, out=out)

    def nonzero(self) -> Any:
        """As ``np.nonzero``."""
        return np.nonzero(self)

    def repeat(self, repeats: Any, axis: int | None = None) -> Any:
        """As ``np.repeat``."""
        return np.repeat(self, repeats, axis)

    def take(
        self,
        indices: Any,
        axis: int | None = None,
        out: Any = None,
        mode: Any = "raise",
    ) -> Any:
        """As ``np.take``."""
        return np.take(self, indices, axis, out=out, mode=mode)

    def put(self, indices: Any, values: Any, mode: Any = "raise") -> None:
        """As ``np.put``."""
        np.put(self, indices, values, mode)  # type: ignore[arg-type]

    def compress(self, condition: Any, axis: int | None = None, out: Any = None) -> Any:
        """As ``np.compress``."""
        return np.compress(condition, self, axis, out=out)

    def choose(self, choices: Any, out: Any = None, mode: Any = "raise") -> Any:
        """As ``np.choose``."""
        return np.choose(self, choices, out=out, mode=mode)

    def item(self, *index: Any) -> Any:
        """Compute one value, as ``np.ndarray.item`` gives it."""
        index = index[0] if len(index) == 1 and type(index[0]) is tuple else index
        np.broadcast_to(False, self.shape).item(*index)  # for NumPy's errors
        if len(index) <= 1:
            flat = index[0] % self.size if index else 0
            index = np.unravel_index(flat, self.shape) if self.ndim else ()
        return self[index].compute().item()

    def tolist(self) -> Any:
        """Compute the values, as nested lists."""
        return self.compute().tolist()

    # The array API standard

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        """Give `contractile.array_api`."""
        return METHODS["__array_namespace__"](api_version)

    @property
    def device(self) -> str:
        """Always ``"cpu"``, as in NumPy."""
        return "cpu"

    def to_device(self, device: Any, /, *, stream: Any = None) -> Array:
        """Give this array itself, if the device is ``"cpu"``."""
        check_device(device)
        if stream is not None:
            raise ValueError("to_device: the CPU has no streams")
        return self

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Compute the values, and export them.

        No write to them reaches this array. So with ``copy=False`` they are read-only,
        unless the consumer's version of DLPack cannot say so.
        """
        values = np.asarray(self)
        if copy is False and max_version is not None and max_version[0] >= 1:
            values.flags.writeable = False
        return values.__dlpack__(
            stream=stream, max_version=max_version, dl_device=dl_device
        )

    def __dlpack_device__(self, /) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()

    # SciPy's linear operators, with NumPy arrays in and out

    def matvec(self, vector: Any) -> np.ndarray:
        """Compute ``self @ vector`` now, for a shape of ``(n,)`` or ``(n, 1)``."""
        return METHODS["matvec"](self, vector)

    def rmatvec(self, vector: Any) -> np.ndarray:
        """Compute ``self.conj().T @ vector`` now."""
        return METHODS["rmatvec"](self, vector)

    def matmat(self, matrix: Any) -> np.ndarray:
        """Compute ``self @ matrix`` now."""
        return METHODS["matmat"](self, matrix)

    def rmatmat(self, matrix: Any) -> np.ndarray:
        """Compute ``self.conj().T @ matrix`` now."""
        return METHODS["rmatmat"](self, matrix)

    # Operators

    __add__, __radd__, __iadd__ = _binary("add")
    __sub__, __rsub__, __isub__ = _binary("sub")
    __mul__, __rmul__, __imul__ = _binary("mul")
    __truediv__, __rtruediv__, __itruediv__ = _binary("truediv")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _binary("floordiv")
    __mod__, __rmod__, __imod__ = _binary("mod")
    __pow__, __rpow__, __ipow__ = _binary("pow")
    __and__, __rand__, __iand__ = _binary("and")
    __or__, __ror__, __ior__ = _binary("or")
    __xor__, __rxor__, __ixor__ = _binary("xor")
    __lshift__, __rlshift__, __ilshift__ = _binary("lshift")
    __rshift__, __rrshift__, __irshift__ = _binary("rshift")
    __matmul__, __rmatmul__, __imatmul__ = _binary("matmul")
    __divmod__ = _special("__divmod__")
    __rdivmod__ = _special("__rdivmod__")
    __lt__ = _special("__lt__")
    __le__ = _special("__le__")
    __eq__ = _special("__eq__")
    __ne__ = _special("__ne__")
    __ge__ = _special("__ge__")
    __gt__ = _special("__gt__")
    __neg__ = _special("__neg__")
    __pos__ = _special("__pos__")
    __abs__ = _special("__abs__")
    __invert__ = _special("__invert__")
    __getitem__ = _special("__getitem__")
    __setitem__ = _special("__setitem__")
    __array_function__ = _special("__array_function__")
    __array_ufunc__ = _special("__array_ufunc__")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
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


def check_device(device: Any) -> None:
    """Raise unless a ``device`` argument is None or the only device."""
    if device is not None and device != "cpu":
        raise ValueError(f'the only device is "cpu", not {device!r}')


def as_array(value: Lazy | da.Array) -> Array:
    """Wrap a `Lazy`, or a plain Dask array that nobody else holds, in an `Array`."""
    if isinstance(value, Lazy):
        return standing_on(Array, value, None)
    return standing_on(Array, None, value)


def lazy_if_possible(array: da.Array, *, selections: bool = False) -> Lazy | None:
    """Return the array's `Lazy`, or None if only Dask handles its blocks or lengths."""
    try:
        return as_lazy(array, "an array", selections=selections)
    except (TypeError, ValueError):
        return None


def _rebuilt(rebuild: Callable[..., da.Array], *state: Any, **keywords: Any) -> Array:
    return as_array(rebuild(*state, **keywords))
