"""Move regions in and out of Zarr arrays, a few chunks at a time."""

from __future__ import annotations

import asyncio
import math
import threading
from collections.abc import Callable, Coroutine
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from contractile.contraction import Region, Shape
from contractile.storage.base import REMOTE_OVERHEAD, slices
from contractile.storage.formats.zarr.local_chunks import OnAbsent, compressor_names
from contractile.storage.places import Local, Place, Remote, place, place_on
from contractile.storage.regions import batches, within
from contractile.storage.urls import redacted

_LOCAL_BATCH_BYTES = 2**20
_REMOTE_BATCH_BYTES = 2**22
_BATCH_CHUNKS = 32
_OPENING = threading.Lock()


def store_at(where: Place, read_only: bool) -> Any:
    """Return a store for Zarr. That of a concurrent place only reads, in any case."""
    from zarr.storage import FsspecStore, LocalStore

    from contractile.storage.formats.zarr.stores import RemoteStore

    if isinstance(where, Remote):
        is_cached = where.original is not None
        if where.is_concurrent or (read_only and (where.is_on_the_web or is_cached)):
            return RemoteStore(where)
        mapper = where.fs.get_mapper(where.path)
        return FsspecStore.from_mapper(mapper, read_only=read_only)
    return LocalStore(where.path, read_only=read_only)


def place_of(array: Any) -> Place | None:
    """Return where an open array lies, if that is a folder or an fsspec URL."""
    from zarr.storage import FsspecStore, LocalStore

    from contractile.storage.formats.zarr.private_names import unwrapped

    store = unwrapped(array.store)
    if isinstance(store, LocalStore):
        return place((store.root / array.path).absolute())
    if not isinstance(store, FsspecStore):
        return None
    root = place_on(_blocking(store.fs), store.path)
    if not array.path:
        return root
    inner = root / array.path
    return place(inner.path) if isinstance(inner, Local) else inner


def _blocking(fs: Any) -> Any:
    """Copy Zarr's file system, whose clients answer only on Zarr's event loop."""
    if (wrapped := getattr(fs, "sync_fs", None)) is not None:
        return wrapped
    options = {**fs.storage_options, "asynchronous": False}
    # A cache has a client beneath it, which fsspec would share with the copy.
    own = {"asynchronous": False, "skip_instance_cache": True}
    if (inner := options.get("fs")) is not None:
        options["fs"] = type(inner)(*inner.storage_args, **inner.storage_options | own)
    elif "target_protocol" in options:
        options["target_options"] = (options.get("target_options") or {}) | own
    return type(fs)(*fs.storage_args, **options)


def anchored(array: Any) -> Any:
    """Reopen the array by an absolute path, as a worker may be in another folder."""
    import zarr
    from zarr.storage import FsspecStore, LocalStore, StorePath

    from contractile.storage.formats.zarr.private_names import unwrapped, with_inner

    store = unwrapped(array.store)
    if isinstance(store, LocalStore) and not store.root.is_absolute():
        store = copy(store)
        store.root = store.root.absolute()
    elif isinstance(store, FsspecStore) and isinstance(place_of(array), Local):
        store = copy(store)
        store.path = place(store.path).path
    else:
        return array
    path = StorePath(with_inner(array.store, store), array.path)
    return zarr.Array(zarr.AsyncArray(array.metadata, path, array.async_array.config))


def location_of(array: Any) -> str:
    return str(place_of(array) or redacted(str(array.store_path))).rstrip("/")


def is_portable(array: Any) -> bool:
    """Whether a pickled copy of the array is the same array, in any process."""
    from zarr.storage import ObjectStore

    where = place_of(array)
    return where.portable if where else isinstance(array.store, ObjectStore)


def is_local(array: Any) -> bool:
    """Whether its store needs no network client, nor Zarr's threads."""
    from zarr.storage import LocalStore, MemoryStore

    from contractile.storage.formats.zarr.stores import ReadingStore

    if isinstance(array.store, ReadingStore):
        return array.store.local
    return isinstance(array.store, LocalStore | MemoryStore)


def overhead(chunks: Shape, dtype: np.dtype, local: bool) -> int:
    """Estimate the bytes of chunks at each stage of decoding, and malloc's waste."""
    batch = _LOCAL_BATCH_BYTES if local else _REMOTE_BATCH_BYTES
    batch = max(batch, math.prod(chunks) * dtype.itemsize)
    if local:
        return 2 * 2**20 + 5 * batch
    return REMOTE_OVERHEAD + 8 * batch


def upload_bytes(chunks: Shape, dtype: np.dtype) -> int:
    """Return the bytes of plain chunks in flight that a remote ``overhead`` covers."""
    return 4 * max(_REMOTE_BATCH_BYTES, math.prod(chunks) * dtype.itemsize)


def read(
    array: Any,
    region: Region,
    out: np.ndarray,
    label: str = "a Zarr array",
    on_absent: OnAbsent | None = None,
) -> None:
    """Fill ``out``. If the store fails, the message starts "cannot read ``label``"."""
    from zarr.buffer.cpu import NDBuffer

    if inline := _runs_inline(array):
        _open_once(array.store)
    array = _strict(array, label, on_absent)
    if not region:
        out[...] = array[()]
        return
    parts = _batches(region, array.chunks, array.dtype, inline)
    views = (
        (slices(part), NDBuffer.from_numpy_array(out[within(part, region)]))
        for part in parts
    )
    if not inline:
        for selection, view in views:
            array.get_basic_selection(selection, out=view)
        return

    async def copy() -> None:
        for selection, view in views:
            await array.async_array.get_orthogonal_selection(selection, out=view)

    _run(copy())


def write(array: Any, region: Region, values: np.ndarray) -> None:
    if inline := _runs_inline(array):
        _open_once(array.store)
    parts = _batches(region, array.shards or array.chunks, array.dtype, inline)
    views = ((slices(part), values[within(part, region)]) for part in parts)
    if not inline:
        for selection, view in views:
            array[selection] = view
        return

    async def copy() -> None:
        for selection, view in views:
            await array.async_array.setitem(selection, view)

    _run(copy())


def _strict(array: Any, label: str, on_absent: OnAbsent | None) -> Any:
    """Put the array behind a ``StrictStore``, and refuse a cut Blosc chunk."""
    import zarr
    from zarr.storage import StorePath

    from contractile.storage.formats.zarr.private_names import guarding_blosc
    from contractile.storage.formats.zarr.stores import StrictStore

    metadata = array.metadata
    has_blosc = "blosc" in compressor_names(array)
    if metadata.zarr_format == 3 and (has_blosc or array.shards):
        metadata = replace(metadata, codecs=guarding_blosc(metadata.codecs))
    store = StrictStore(
        array, label, has_blosc and metadata.zarr_format == 2, on_absent
    )
    config: Any = {"read_missing_chunks": True}  # The store has decided that.
    return zarr.Array(zarr.AsyncArray(metadata, StorePath(store), config))


def _batches(region: Region, cells: Shape, dtype: np.dtype, inline: bool) -> Any:
    room = _LOCAL_BATCH_BYTES if inline else _REMOTE_BATCH_BYTES
    count = room // (math.prod(cells) * dtype.itemsize)
    return batches(region, cells, max(1, min(count, _BATCH_CHUNKS)))


class _InlineLoop(asyncio.SelectorEventLoop):
    """Decodes in the thread of the task.

    Zarr's shared loop hands chunks to a pool of up to 32 threads. Each of them keeps
    a few chunks in a malloc arena of its own, outside any budget, and together they
    take cores that the plan has given to other tasks. Two threads that read shards
    of 0.5 MB chunks with this loop took 0.58 s and 4 MB, against 0.74 s and 10 MB with
    Zarr's, on two cores.
    """

    def run_in_executor(  # type: ignore[override]
        self, executor: Any, func: Callable[..., Any], *args: Any
    ) -> asyncio.Future[Any]:
        future = self.create_future()
        future.set_result(func(*args))
        return future


def _runs_inline(array: Any) -> bool:
    """Tell whether the calling thread can run the transfer on a loop of its own.

    Network clients are tied to Zarr's loop, and a thread runs one loop at most.
    """
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return is_local(array)
    return False


def _open_once(store: Any) -> None:
    """Open a store under a lock: it fails if two threads' loops open it at once."""
    from contractile.storage.formats.zarr.private_names import ensure_open, is_open

    if not is_open(store):
        with _OPENING:
            _run(ensure_open(store))


def _run(work: Coroutine[Any, Any, None]) -> None:
    loop = _InlineLoop()
    try:
        loop.run_until_complete(work)
    finally:
        # After an error, the other chunks of the batch are still under way.
        if pending := asyncio.all_tasks(loop):
            loop.run_until_complete(asyncio.gather(*pending, return_exceptions=True))
        loop.close()
