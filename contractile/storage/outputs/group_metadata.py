"""The small files of a Zarr group in format 3, as xarray reads them."""

from __future__ import annotations

import base64
import json
import struct
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from contractile.storage.checks import BadFileError
from contractile.storage.formats.zarr import transfers
from contractile.storage.formats.zarr.marks import JOB_FILE
from contractile.storage.outputs.destinations import stored_metadata
from contractile.storage.outputs.inherited_permissions import write_like
from contractile.storage.outputs.output_labels import (
    Attributes,
    Shared,
    StoredCoordinate,
    Variable,
    plain,
)
from contractile.storage.outputs.targets import zarr_keywords
from contractile.storage.places import Place

_CONSOLIDATED = "consolidated_metadata"


def encoded(attributes: Attributes, dtype: np.dtype) -> dict[str, Any]:
    """Encode attributes as xarray does, with a float's ``_FillValue`` as base64."""
    found = plain(attributes)
    if dtype.kind == "f" and found.get("_FillValue") is not None:
        found["_FillValue"] = _text(struct.pack("<d", found["_FillValue"]))
    return found


def additions(variables: list[Variable]) -> bytes:
    """Describe all but the variables, in a form that any later job can ``add``."""
    shared = Shared.of(variables)
    arrays = {name: _files(x) for name, x in shared.coordinates.items()}
    return json.dumps(
        {"arrays": arrays, "attributes": plain(shared.attributes)}
    ).encode()


def add(group: Place, what: bytes) -> None:
    """Make the group and those coordinates that it lacks."""
    fields = json.loads(what)
    found = stored_metadata(group)
    metadata = found or {
        "zarr_format": 3,
        "node_type": "group",
        _CONSOLIDATED: {"kind": "inline", "must_understand": False, "metadata": {}},
    }
    attributes = {**metadata.get("attributes", {}), **fields["attributes"]}
    if attributes != found.get("attributes"):
        _save(group, metadata | {"attributes": attributes})
    for name, files in fields["arrays"].items():
        if not (group / name / "zarr.json").exists():
            (group / name).make_folder()
            group.flush()
            for key in sorted(files, key="zarr.json".__eq__):  # The metadata last.
                (group / name / key).write(base64.b64decode(files[key]))


def consolidate(group: Place, without: str | None = None) -> None:
    """Renew the group's copy of its arrays' metadata, if it keeps one."""
    metadata = stored_metadata(group)
    if copy := metadata.get(_CONSOLIDATED):
        arrays = copy["metadata"] | arrays_in(group)
        arrays.pop(without, None)
        if arrays != copy["metadata"]:
            copy["metadata"] = arrays
            _save(group, metadata)


def arrays_in(group: Place) -> dict[str, dict[str, Any]]:
    names = (x for x in group.names() if x != "zarr.json")
    found = {name: stored_metadata(group / name) for name in names}
    return {name: x for name, x in found.items() if x.get("node_type") == "array"}


def check_fits(group: Place, variable: Variable) -> None:
    """Raise unless the arrays that are there agree with the variable's labels."""
    shared = Shared.of([variable])
    for name, metadata in arrays_in(group).items():
        if name == variable.name:
            continue
        if dims := metadata.get("dimension_names"):
            named = [x for x in zip(dims, metadata["shape"], strict=True) if x[0]]
            lengths = tuple(length for _, length in named)
            shared.add_lengths(str(group / name), [dim for dim, _ in named], lengths)
        ours = variable.coordinates.get(name)
        if ours is not None and not _is_stored(ours, group / name, dims or ()):
            raise BadFileError(
                f"cannot write {group / variable.name}: the group has another "
                f"coordinate {name}, which is never replaced. Choose another group"
            )


def _is_stored(ours: StoredCoordinate, place: Place, dims: Iterable[str]) -> bool:
    import zarr

    array = zarr.open_array(transfers.store_at(place, read_only=True), mode="r")
    return array.shape == ours.values.shape and ours.agrees_with(
        StoredCoordinate(tuple(dims), np.asarray(array[...]), dict(array.attrs))
    )


def _files(coordinate: StoredCoordinate) -> Mapping[str, str]:
    import zarr

    values, files = coordinate.values, dict[str, Any]()
    usual: dict[str, Any] = {"chunks": tuple(max(1, n) for n in values.shape)}
    zarr.create_array(
        files,
        shape=values.shape,
        dtype=str if values.dtype.kind == "O" else values.dtype,
        **usual | zarr_keywords(coordinate.layout),
        chunk_key_encoding={"name": "default", "separator": "."},
        dimension_names=coordinate.dims,
        attributes=encoded(coordinate.attributes, values.dtype),
        zarr_format=3,
    )[...] = values
    return {JOB_FILE: "", **{key: _text(x.to_bytes()) for key, x in files.items()}}


def _save(group: Place, metadata: dict[str, Any]) -> None:
    file = group / "zarr.json"
    write_like(file, json.dumps(metadata, indent=2).encode(), file)


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()
