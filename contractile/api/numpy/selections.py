"""Selections by a lazy mask, whose length only the values decide.

As the last step of a job, a selection is one search, and needs no length. Any other use
*settles* it: a job of its own finds the values or their places, and the program goes on
with those as an ordinary array, which is in scratch storage unless it is small.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from math import prod
from typing import Any, TypeVar

import numpy as np

from contractile import driver
from contractile.api.array import Array, as_array
from contractile.api.numpy.handlers import function
from contractile.api.numpy.table import require
from contractile.dask_interop import Lazy, as_lazy
from contractile.dask_interop.checksums import digest_of_array
from contractile.dask_interop.inputs import from_node
from contractile.dask_interop.lazy import unsettled
from contractile.driver.searches import lasting_selection
from contractile.ir import Load, Node, Select, build, in_order
from contractile.scheduler_config import find_resources
from contractile.scheduler_config.resources import chosen_budget
from contractile.storage import Source
from contractile.storage.formats.numpy.npy import NpySource
from contractile.storage.places import Local
from contractile.storage.scratch_folders import chosen_scratch, scratch_folder

T = TypeVar("T")

_INDEX = np.dtype(np.intp)
_HELD_BYTES = 2**20
"""A settled selection of up to this size stays in memory."""
_MODEST_BUDGET = 24 * 10**6
"""The budget for settling if none is set, since the job that follows may bring one."""
_PLACES = weakref.WeakKeyDictionary[Node, tuple[Hashable, np.ndarray | Node]]()
"""For each mask that is still alive, the state of its inputs and its places."""


def selection(node: Select, memory: int | None) -> Array:
    return as_array(unsettled(node, memory, _settled))


def places_of(mask: Node, memory: int | None) -> np.ndarray | Node:
    """Compute ``np.flatnonzero(mask)`` now, unless it is known from an earlier use."""
    if not mask.size:
        return np.zeros(0, _INDEX)
    state = _state_of(mask)
    if state is None or _PLACES.get(mask, [None])[0] != state:
        operand = build.reshape(mask, mask.shape or (1,))
        search = Select((mask.size,), _INDEX, (operand,), "flat")
        _PLACES[mask] = state, _found(search, memory)
    return _PLACES[mask][1]


def computed_now(array: Array) -> np.ndarray:
    """Compute a small result that the program's shapes depend on."""
    memory = as_lazy(array, "an index", selections=True).memory
    return _within_budget(partial(driver.compute, array), memory)


def _settled(node: Node, memory: int | None) -> Node:
    assert isinstance(node, Select)
    if node.form == "values":
        return _as_node(_found(node, memory))
    shape = node.operands[0].shape
    flat = _as_node(places_of(node.operands[0], memory))

    def along(axis: int) -> Node:
        places, stride = flat, prod(shape[axis + 1 :])
        if stride > 1:
            places = build.elementwise(np.floor_divide, places, stride)
        return build.elementwise(np.remainder, places, shape[axis]) if axis else places

    if isinstance(node.form, int):
        return along(node.form)
    columns = [build.reshape(along(n), (flat.size, 1)) for n in range(len(shape))]
    return build.concat(columns, 1) if len(columns) > 1 else columns[0]


def _as_node(values: np.ndarray | Node) -> Node:
    if isinstance(values, Node):
        return values
    # The key says that nobody changes the array.
    return Load(values.shape, values.dtype, (), values, "settled")


def _found(node: Select, memory: int | None) -> np.ndarray | Node:
    """Run a search, and return its result or else the load of a file that holds it."""
    search = selection(node, memory)
    if node.nbytes <= _HELD_BYTES:
        return computed_now(search)
    if find_resources(memory).hosts > 1 and not chosen_scratch():
        return driver.compute(search)  # The workers might not see the file.
    if not isinstance(parent := scratch_folder(), Local):
        return _in_objects(node, memory)
    os.makedirs(parent.path, exist_ok=True)
    folder = tempfile.mkdtemp(prefix="contractile-selection-", dir=parent.path)
    path = os.path.join(folder, "values.npy")
    remove = partial(_remove, folder, os.getpid())
    try:
        _within_budget(partial(driver.store, search, path, overwrite=True), memory)
        source = _SettledFile(Local(path))
    except BaseException:
        remove()
        raise
    source.ascends = node.form == "flat"
    weakref.finalize(source, remove)
    load = build.load(source)
    return np.load(path) if load.nbytes <= _HELD_BYTES else load


def _in_objects(node: Select, memory: int | None) -> np.ndarray | Node:
    """Run a search, whose result goes to an object store unless it is small."""
    search = partial(lasting_selection, selection(node, memory), _HELD_BYTES)
    values = _within_budget(search, memory)
    if isinstance(values, np.ndarray):
        return values
    values.ascends = node.form == "flat"
    return build.load(values)


class _SettledFile(NpySource):
    def identity(self) -> str:
        """Name it by its values, since a resumed job finds them in another folder."""
        with self.place.open() as file:
            digest = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]
        return f"the selection {digest.hexdigest()}"


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked process must leave it.
        shutil.rmtree(folder, ignore_errors=True)


def _within_budget(run: Callable[..., T], memory: int | None) -> T:
    if chosen_budget(memory) is None:
        with suppress(ValueError):  # It may be too small.
            return run(memory=_MODEST_BUDGET)
    return run(memory=memory)


def _state_of(mask: Node) -> Hashable:
    """Return a key that changes if the mask's values may have, or else None."""
    states: list[Hashable] = []
    for load in (x for x in in_order([mask]) if isinstance(x, Load)):
        origin = load.origin
        if isinstance(origin, Source) and origin.locations() and not origin.is_opaque:
            states.append(origin.fingerprint())
        elif not isinstance(origin, np.ndarray):
            return None
        elif load.key is None:  # Nothing else watches it for changes.
            states.append(digest_of_array(origin))
    return None if None in states else tuple(states)


def _mask_of(a: Lazy) -> Node:
    require(isinstance(a, Lazy) and a.node.ndim)
    return build.cast(a.node, bool)


def _places(mask: Node, memory: int | None, form: Any, *columns: int) -> Array:
    if not mask.size:
        return as_array(from_node(build.load(np.zeros((0, *columns), _INDEX))))
    return selection(Select((mask.size, *columns), _INDEX, (mask,), form), memory)


@function(np.argwhere)
def _argwhere(a: Lazy) -> Array:
    mask = _mask_of(a)
    return _places(mask, a.memory, "argwhere", mask.ndim)


@function(np.nonzero)
def nonzero(a: Lazy) -> tuple[Array, ...]:
    mask = _mask_of(a)
    return tuple(_places(mask, a.memory, axis) for axis in range(mask.ndim))


@function(np.flatnonzero)
def _flatnonzero(a: Lazy) -> Array:
    return _places(build.reshape(_mask_of(a), (a.node.size,)), a.memory, 0)
