"""How NetCDF-4 keeps its variables and dimensions in HDF5."""

from __future__ import annotations

from typing import Any

import numpy as np

from contractile.storage.base import Coordinate, Expected
from contractile.storage.coordinates import coordinate, repeats, text_coordinate
from contractile.storage.decoding import ATTRIBUTES, PACKING, default_fill, text
from contractile.storage.formats.hdf5.objects import Node, library

RENAMED = "_nc4_non_coord_"
"""NetCDF puts this before a variable that has the name of a dimension."""
_SUFFIXES = (".nc", ".nc4", ".cdf", ".netcdf")
_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_OF_FILES = (b"_NCProperties", b"_nc3_strict")
_OF_VARIABLES = (b"_Netcdf4Dimid", b"_Netcdf4Coordinates")
OF_DECODING = frozenset(name.encode() for name in ATTRIBUTES)
_OF_PACKING = frozenset(name.encode() for name in PACKING)
_OF_COORDINATES = OF_DECODING | {b"units", b"calendar"}

Scales = list[Node | None]
"""For each axis, the dataset that stands for its dimension."""


def is_only_a_dimension(node: Node) -> bool:
    return (text(node.attribute(b"NAME")) or "").startswith(_DIMENSION)


def scales_of(node: Node) -> Scales:
    scales: Scales = [None] * len(node.shape)
    listed = node.attribute(b"DIMENSION_LIST")
    if listed is not None and listed.dtype.hasobject:
        for axis, references in enumerate(listed[: len(scales)]):
            # Of several scales, NetCDF takes the last.
            if isinstance(references, np.ndarray):
                references = references[-1] if references.size else None
            if (target := node.follow(references)) is not None:
                scales[axis] = Node(target)
    elif scales and text(node.attribute(b"CLASS")) == "DIMENSION_SCALE":
        scales[0] = node
        numbers = node.attribute(b"_Netcdf4Coordinates")
        if numbers is not None and len(numbers) == len(scales):
            scales[1:] = [_numbered(node.dataset.parent, n) for n in numbers[1:]]
    return scales


def _numbered(group: Any, number: int) -> Node | None:
    """Find a dimension by number, which is how a scale names its other axes."""
    for item in filter(None, group.values()):
        if item.attrs.get("_Netcdf4Dimid") == number and "CLASS" in item.attrs:
            return Node(item.id)
    return None if group.name == "/" else _numbered(group.parent, number)


def is_netcdf(node: Node, scales: Scales, suffix: str) -> bool:
    if suffix in _SUFFIXES:
        return True
    nodes = [node, *filter(None, scales)]
    return any(not x.attributes.isdisjoint(_OF_VARIABLES) for x in nodes) or any(
        library().h5a.exists(node.id, name, obj_name=b"/") for name in _OF_FILES
    )


def dimension_names(scales: Scales) -> tuple[str, ...] | None:
    names = tuple([scale.name if scale else "" for scale in scales])
    return names if names and all(names) else None


def full_shape(node: Node, scales: Scales) -> tuple[int, ...]:
    """Return the shape, with each unlimited axis as long as its longest variable."""
    shape = list(node.shape)
    for axis, scale in enumerate(scales):
        if scale and node.is_unlimited(axis) and scale.is_unlimited(0):
            lengths = [shape[axis], scale.shape[0]]
            # A lone user of another dataset's scale is this variable.
            users = scale.attribute(b"REFERENCE_LIST", 1 if scale is node else 2)
            for reference, n in () if users is None else users.tolist():
                if (user := scale.follow(reference)) is not None:
                    lengths += user.shape[n : n + 1]
            shape[axis] = max(lengths)
    return tuple(shape)


def padding(attributes: dict[str, Any], dtype: np.dtype) -> Any:
    """Return the number that NetCDF gives beyond the end of a short variable."""
    fills = np.ravel(attributes.get("_FillValue", default_fill(dtype) or 0))
    return fills.astype(dtype)[0]


def coordinates_of(
    scales: Scales, label: str, expected: Expected
) -> dict[int, Coordinate]:
    found = {}
    for axis, scale in enumerate(scales):
        # A dimension without a variable has a scale that was never written.
        if not scale or not scale.id.get_storage_size() or len(scale.shape or ()) != 1:
            continue
        if (numbers := scale.numbers()) is None:
            if library().check_string_dtype(scale.dataset.dtype):
                found[axis] = text_coordinate(scale.dataset[...])
            continue
        if (
            axis in expected
            and repeats(expected[axis], numbers)
            and _OF_PACKING.isdisjoint(scale.attributes)
        ):
            found[axis] = expected[axis]
        else:
            attributes = scale.some_attributes(_OF_COORDINATES)
            found[axis] = coordinate(numbers, attributes, label)
    return found
