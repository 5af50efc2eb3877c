"""Groups of HDF5 or Zarr that are sparse matrices, as AnnData and 10x write them."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from typing import Any

from contractile.storage.base import Source
from contractile.storage.checks import BadFileError
from contractile.storage.decoding import text
from contractile.storage.formats.sparse.compressed import matrix_shape
from contractile.storage.formats.sparse.in_parts import PARTS, MatrixInParts, Vector
from contractile.storage.places import Place

_AXES = {"csr_matrix": 0, "csc_matrix": 1, "csr": 0, "csc": 1}


def is_matrix(attributes: Mapping[str, Any], members: Container[str]) -> bool:
    return _form(attributes) in _AXES or _is_10x(members)


def open_matrix(
    label: str,
    place: Place | None,
    attributes: Mapping[str, Any],
    members: Container[str],
    open_member: Callable[[str], Source],
) -> Source:
    """Open a group for which ``is_matrix`` holds."""
    for name in PARTS:
        if name not in members:
            raise BadFileError(
                f"{label} is not a valid sparse matrix: it has no {name!r}"
            )
    parts = list(map(open_member, PARTS))
    if (axis := _AXES.get(_form(attributes))) is not None:
        stated = attributes.get("shape", attributes.get("h5sparse_shape"))
        return MatrixInParts(label, place, matrix_shape(stated, label), axis, parts)
    lengths = open_member("shape")
    stated = Vector(lengths)(0, 2) if lengths.shape == (2,) else None
    matrix = MatrixInParts(label, place, matrix_shape(stated, label), 1, parts)
    matrix.note = f"{label} is features by barcodes, as 10x stores it"
    return matrix


def _form(attributes: Mapping[str, Any]) -> str:
    """Return the format that a group states, in AnnData's present or earlier way."""
    return (
        text(attributes.get("encoding-type", attributes.get("h5sparse_format"))) or ""
    )


def _is_10x(members: Container[str]) -> bool:
    return all(name in members for name in ("barcodes", "shape", *PARTS))
