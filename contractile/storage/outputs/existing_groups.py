"""The arrays of a Zarr group that exists, in either format, as an append sees them."""

from __future__ import annotations

import base64
import json
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from contractile.contraction import Shape
from contractile.storage.checks import BadFileError
from contractile.storage.formats.zarr import transfers
from contractile.storage.formats.zarr.chunk_names import metadata_file
from contractile.storage.outputs.inherited_permissions import write_like
from contractile.storage.outputs.output_labels import MEANING, Attributes, plain
from contractile.storage.places import Local, Place


@dataclass(frozen=True)
class StoredArray:
    place: Place
    file: Place
    """Its ``zarr.json`` or ``.zarray``."""
    fields: dict[str, Any]

    @cached_property
    def array(self) -> Any:
        import zarr

        store = transfers.store_at(self.place, read_only=True)
        return zarr.open_array(store, mode="r", zarr_format=self.fields["zarr_format"])

    @property
    def shape(self) -> Shape:
        return tuple(self.fields["shape"])

    @property
    def dtype(self) -> np.dtype:
        dtype: np.dtype = self.array.dtype
        return dtype if dtype.isnative else dtype.newbyteorder("=")

    @property
    def cells(self) -> Shape:
        return tuple(self.array.shards or self.array.chunks)

    @property
    def dims(self) -> tuple[str, ...]:
        names = self.fields.get("dimension_names")
        return tuple(names or self.array.attrs.get("_ARRAY_DIMENSIONS", ()))

    @property
    def attributes(self) -> dict[str, Any]:
        """Its attributes, with the ``_FillValue`` as a number."""
        found = dict(self.array.attrs)
        if self.fields["zarr_format"] == 2 and self.fields.get("fill_value"):
            found["_FillValue"] = self.array.fill_value  # 0 is only Zarr's default.
        elif self.dtype.kind == "f" and isinstance(
            text := found.get("_FillValue"), str
        ):
            (found["_FillValue"],) = struct.unpack("<d", base64.b64decode(text))
        return found

    def length(self, dim: str) -> int:
        return self.shape[self.dims.index(dim)]

    def read_file(self, name: str) -> bytes | None:
        return (self.place / name).read()

    def check_joins(
        self, dims: tuple[str, ...], shape: Shape, dtype: np.dtype | None, dim: str
    ) -> None:
        """Raise unless such values are like the array, but for their ``dim``."""
        if dims != self.dims:
            raise self.mismatch("dimensions", self.dims, dims)
        for name, old, new in zip(dims, self.shape, shape, strict=True):
            if name != dim and old != new:
                raise self.mismatch(f"length along {name}", old, new)
        if dtype is not None and dtype != self.dtype:
            raise self.mismatch("dtype", self.dtype, dtype)

    def check_meaning(self, attributes: Attributes) -> None:
        """Raise if values with these attributes would mean something else here."""
        old = self.attributes
        for key, new in plain({x: attributes.get(x) for x in MEANING}).items():
            if new is not None and new != old.get(key):
                raise self.mismatch(key, old.get(key), new)

    def mismatch(self, what: str, old: Any, new: Any) -> BadFileError:
        return BadFileError(
            f"cannot append to {self.place}: it has the {what} {old}, but the new "
            f"values have {new}"
        )

    def in_memory(self, files: dict[str, Any], shape: Shape) -> Any:
        """Make an empty array like it, of this shape, whose chunks go to ``files``."""
        import zarr
        from zarr.storage import MemoryStore, StorePath

        config: Any = {"write_empty_chunks": True}
        metadata = self.array.metadata.update_shape(shape)
        path = StorePath(MemoryStore(files))
        return zarr.Array(zarr.AsyncArray(metadata, path, config))

    def write_chunk(self, key: str, stored: bytes) -> None:
        """Write a chunk's file in one step, so that it outlasts a crash."""
        folder = self.place
        for name in key.split("/")[:-1] if isinstance(folder, Local) else ():
            if not (folder := folder / name).exists():
                folder.make_folder()
                folder.parent.flush()
        chunk = self.place / key
        is_replaced = isinstance(chunk, Local) and chunk.exists()
        write_like(chunk, stored, chunk if is_replaced else self.file)


def arrays_of(group: Place) -> dict[str, StoredArray]:
    """Return a group's arrays by their own metadata, whatever is consolidated."""
    fields = json.loads((group / "zarr.json").read() or b"{}")
    if fields.get("node_type") != "group" and not (group / ".zgroup").exists():
        raise BadFileError(
            f"cannot append to {group}: there is no Zarr group. Store the first part "
            "without append_dim"
        )
    found = {}
    for name in group.names():
        is_file = name.startswith(".") or name == "zarr.json"
        if not is_file and (file := metadata_file(group / name)):
            fields = json.loads(file.read() or b"{}")
            if "shape" in fields:
                found[name] = StoredArray(group / name, file, fields)
    return found


def grown(
    group: Place,
    arrays: Mapping[str, StoredArray],
    dim: str,
    lengths: Mapping[str, int],
) -> list[tuple[Place, bytes]]:
    """Return each file of metadata that changes with these lengths, and its contents.

    The consolidated metadata is last, so its readers see all arrays change at once.
    """
    shapes, files = {}, []
    for name, length in lengths.items():
        old = arrays[name]
        sizes = zip(old.dims, old.shape, strict=True)
        shapes[name] = [length if x == dim else n for x, n in sizes]
        files.append((old.file, old.fields | {"shape": shapes[name]}))
    for file, suffix in (group / "zarr.json", ""), (group / ".zmetadata", "/.zarray"):
        fields = json.loads(file.read() or b"{}")
        copies = (fields.get("consolidated_metadata") or fields).get("metadata", {})
        for name, shape in shapes.items():
            copies.get(name + suffix, {})["shape"] = shape
        if copies:
            files.append((file, fields))
    return [(file, json.dumps(fields, indent=2).encode()) for file, fields in files]
