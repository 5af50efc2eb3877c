"""All that the package assumes of Dask's private names.

``tests/dask_interop/test_dask_internals.py`` has a test for each assumption.
"""

from __future__ import annotations

import operator
from functools import cache
from typing import TYPE_CHECKING, Any, Protocol, Self

import dask.array as da
import numpy as np
from dask.array import chunk, core, reductions
from dask.blockwise import Blockwise
from dask.layers import ArraySliceDep
from dask.task_spec import Task, TaskRef

if TYPE_CHECKING:
    from contractile.dask_interop.lazy import Lazy

ASTYPE = chunk.astype
SQRT = reductions._sqrt
GETITEMS = (chunk.getitem, operator.getitem)
NEVER_STOLEN = "rechunk-split"
"""A cluster's scheduler leaves a task whose name begins so beside its input."""


def meta_of(array: da.Array) -> Any:
    """Return an empty array of the blocks' type."""
    return array._meta


def queued(task: Task) -> Task:
    """Mark a task, so that a cluster's scheduler keeps it until a worker has room.

    Otherwise it would go at once to the worker that has its dependency, even if that
    only says that an earlier stage is done. Dask marks its own readers of files so.
    """
    return Task(task.key, task.func, *task.args, _data_producer=True)


def takes_blocks_in_order(layer: Blockwise) -> bool:
    """Return whether a layer's task is one call, with an argument for each of its
    indices."""
    places = [f"__dask_blockwise__{n}" for n in range(len(layer.indices))]
    return (
        isinstance(task := layer.task, Task)
        and [isinstance(x, TaskRef) and x.key for x in task.args] == places
        and task.dependencies == set(places)
        and not layer.new_axes
        and not layer.io_deps
    )


def slices_plainly(layer: Blockwise) -> bool:
    """Return whether a layer is that of ``da.from_array``, with no lock or getter of
    its own."""
    return (
        isinstance(task := layer.task, Task)
        and task.func in (core.getter, core.getter_nofancy, chunk.getitem)
        and len(task.args) == 2
        and not task.kwargs.get("lock")
        and [type(x) for x in layer.io_deps.values()] == [ArraySliceDep]
    )


def elementwise_call(task: Task) -> tuple[Any, dict[str, Any], np.dtype | None]:
    """Return a task's function and keywords, and any dtype that Dask casts to."""
    keywords = dict(task.kwargs)
    if task.func is not core._enforce_dtype:
        return task.func, keywords, None
    function = keywords.pop("enforce_dtype_function")
    return function, keywords, np.dtype(keywords.pop("enforce_dtype"))


class _CountsAsDask(type):
    """xarray refuses to compute variables together unless their types are equal."""

    _apart = False

    def __eq__(cls, other: object) -> bool:
        return other is cls or (other is da.Array and not cls._apart)

    def __hash__(cls) -> int:
        return id(cls) if cls._apart else hash(da.Array)


@cache
def _apart(kind: type) -> type:
    """Return a subclass of the same name that is not equal to Dask's class."""
    names = {"__module__": kind.__module__, "__slots__": (), "_apart": True}
    return type(kind)(kind.__name__, (kind,), names)


class Alias(Protocol):
    """The tie between an array and those that NumPy would keep in the same memory."""

    def refresh(self, array: Any) -> None:
        """Bring the array up to date with what has been written to the others."""

    def leave(self) -> None:
        """Make the others raise when used, since Dask has changed this array alone."""


def _state(attribute: str, recorded: str, follows_writes: bool = False) -> Any:
    """Make an attribute that Dask sets when it changes an array in place."""

    def read(self: DeferredArray) -> Any:
        if follows_writes:
            self._refresh()
        if self._plain is not None:
            return getattr(self._plain, attribute)
        return getattr(self._record, recorded)

    def write(self: DeferredArray, value: Any) -> None:
        if self._plain is None:
            self._plain = plain(self)
        setattr(self._plain, attribute, value)
        if follows_writes and self._alias is not None:
            self._alias.leave()
            self._alias = None
        self._record = self._cached_keys = None
        self._reset_cache()

    return property(read, write)


# With Dask's query planning on, da.Array is another class, and imports must still work.
class DeferredArray(core.Array, metaclass=_CountsAsDask):
    """A Dask array whose chunks and graph are made when they are asked for.

    It stands on a record or on a plain Dask array of its own. A change in place goes
    to the plain array, and the record is dropped.
    """

    __slots__ = ("_alias", "_plain", "_record")
    _alias: Alias | None
    _plain: da.Array | None
    _record: Lazy | None

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        return standing_on(cls, None, da.Array(*arguments, **keywords))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """opt_einsum and ``singledispatch`` remember by this what an array is."""
        return type(self) if type(self)._apart else _apart(type(self))

    dask = _state("dask", "graph", follows_writes=True)
    _name = _state("_name", "name", follows_writes=True)
    _chunks = _state("_chunks", "chunks")
    _meta = _state("_meta", "meta")

    def _refresh(self) -> None:
        if self._alias is not None:
            self._alias.refresh(self)

    def __dask_keys__(self) -> Any:
        # This catches up with any write, since Dask caches the keys. It also makes the
        # layer before a client takes its lock: see ``resources_for_later``.
        _ = self.dask.layers
        return super().__dask_keys__()

    @property
    def _key_array(self) -> np.ndarray:
        return np.array(self.__dask_keys__(), dtype=object)

    @core.Array.name.getter  # type: ignore[attr-defined]
    def name(self) -> str:
        return self._name

    @core.Array.chunks.getter  # type: ignore[attr-defined]
    def chunks(self) -> Any:
        return self._chunks

    @property
    def shape(self) -> Any:
        return (self._record if self._plain is None else self._plain).shape  # type: ignore[union-attr]

    @property
    def ndim(self) -> int:  # type: ignore[override]
        """The rank, for which a selection need not be counted."""
        return len(self.shape) if self._record is None else self._record.node.ndim


def standing_on(kind: type[Any], record: Lazy | None, own: da.Array | None) -> Any:
    array = object.__new__(kind)
    array._record, array._plain = record, own
    array._cached_keys = array._alias = None
    return array


def take_values(array: DeferredArray, other: DeferredArray) -> None:
    """Make ``array`` stand on what ``other`` stands on, and keep its aliases."""
    array._record = record_of(other)
    array._plain = plain(other) if array._record is None else None
    array._cached_keys = None
    array._reset_cache()


def assigned_by_dask(array: da.Array, key: Any, value: Any) -> da.Array:
    """Do Dask's own ``array[key] = value`` on a copy, and return the copy."""
    copy = plain(array)
    copy[key] = value
    blocks = value._meta if isinstance(value, da.Array) else value
    if isinstance(blocks, np.ma.MaskedArray):  # Dask does not always note it.
        copy._meta = np.ma.masked_array(copy._meta)
    return copy


def defers_to(array: da.Array, other: object) -> bool:
    """Tell whether ``other`` is of a type, such as xarray's, that handles Dask's."""
    return core._should_delegate(array, other)


def record_of(array: da.Array) -> Lazy | None:
    if not isinstance(array, DeferredArray):
        return None
    array._refresh()
    return array._record


def remember(array: da.Array, record: Lazy) -> None:
    """Note what an array was found to be, if it will tell when that changes."""
    if isinstance(array, DeferredArray):
        array._record = record


def plain(array: da.Array) -> da.Array:
    """Return a new array of Dask's own class, with the same tasks."""
    return da.Array(array.dask, array.name, array.chunks, meta=array._meta)
