"""The only module that uses names which Zarr does not promise to keep.

tests/storage/test_storage_zarr.py says what is assumed of each.
"""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass, replace
from typing import Any

from zarr.abc.codec import BytesBytesCodec
from zarr.buffer import cpu
from zarr.codecs import ShardingCodec
from zarr.core.sync import sync
from zarr.storage import WrapperStore

from contractile.storage.formats.zarr.local_chunks import require_whole_blosc


def unwrapped(store: Any) -> Any:
    while isinstance(store, WrapperStore):
        store = store._store
    return store


def with_inner(store: Any, inner: Any) -> Any:
    """Put ``inner`` into copies of the wrappers that ``store`` has."""
    if not isinstance(store, WrapperStore):
        return inner
    wrapper = copy(store)
    wrapper._store = with_inner(store._store, inner)
    return wrapper


def read_key(path: Any) -> bytes | None:
    """Read the bytes at a ``StorePath``, on the loop that its client is tied to."""
    data = sync(path.get(cpu.buffer_prototype))
    return None if data is None else data.to_bytes()


def write_key(path: Any, data: bytes | None) -> None:
    """Store bytes at a ``StorePath``, or with None delete what is there."""
    sync(path.delete() if data is None else path.set(cpu.Buffer.from_bytes(data)))


@dataclass(frozen=True)
class _BeforeBlosc(BytesBytesCodec):
    """Sees each chunk just before Blosc does, also inside a shard."""

    is_fixed_size = True

    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        require_whole_blosc(chunk_data.as_numpy_array())
        return chunk_data

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        return input_byte_length


def guarding_blosc(codecs: Any) -> tuple[Any, ...]:
    """Add a check for truncation to each Blosc codec of a format 3 array to read."""
    guarded: list[Any] = []
    for codec in codecs:
        if isinstance(codec, ShardingCodec):
            guarded.append(replace(codec, codecs=guarding_blosc(codec.codecs)))
        elif codec.to_dict()["name"].removeprefix("numcodecs.") == "blosc":
            guarded += [codec, _BeforeBlosc()]
        else:
            guarded.append(codec)
    return tuple(guarded)


def is_open(store: Any) -> bool:
    return bool(store._is_open)


def mark_open(store: Any) -> None:
    """Let a store that needs no opening pass for open."""
    store._is_open = True


async def ensure_open(store: Any) -> None:
    await store._ensure_open()
