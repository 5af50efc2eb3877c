"""The names, coordinates and attributes with which xarray opens an output."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from contractile.contraction import Shape
from contractile.escaping import printable
from contractile.storage.checks import BadDtypeError, BadFileError
from contractile.storage.outputs.layouts import OutputLayout
from contractile.storage.places import digest

Attributes = Mapping[str, Any]
MEANING = ("units", "calendar", "scale_factor", "add_offset")
"""The attributes that say what stored numbers stand for."""


@dataclass(frozen=True, eq=False)
class StoredCoordinate:
    """Numbers or strings, encoded as CF stores them: times are numbers with units."""

    dims: tuple[str, ...]
    values: np.ndarray
    attributes: Attributes = field(default_factory=dict)
    layout: OutputLayout = field(default_factory=OutputLayout)

    def identity(self) -> str:
        values = hashlib.sha256(repr(self.values.tolist()).encode()).hexdigest()
        if not self.layout.is_default:
            values += f"{self.layout.chunks}{self.layout.identity()}"
        return digest(tuple(self.dims), values, sorted(plain(self.attributes).items()))

    def agrees_with(self, other: StoredCoordinate) -> bool:
        """Tell whether both have the same dimensions, values and units."""
        floats = self.values.dtype.kind == other.values.dtype.kind == "f"
        ours, theirs = (
            plain({key: x.attributes.get(key) for key in MEANING})
            for x in (self, other)
        )
        return (
            tuple(self.dims) == tuple(other.dims)
            and np.array_equal(self.values, other.values, equal_nan=floats)
            and ours == theirs
        )


@dataclass(frozen=True, eq=False)
class Labels:
    """What is stored with an output's values. Every field may be left out."""

    name: str | None = None
    """A name in the target, as in ``a.nc:name`` or ``a.zarr/name``, goes before it."""
    dims: tuple[str, ...] | None = None
    attributes: Attributes = field(default_factory=dict)
    coordinates: Mapping[str, StoredCoordinate] = field(default_factory=dict)
    group_attributes: Attributes = field(default_factory=dict)
    """Those of the whole file or group."""


@dataclass(frozen=True, eq=False)
class LabelledPath:
    """A target that brings its labels along."""

    path: str
    labels: Labels
    layout: OutputLayout | None = None
    """In place of the one that ``store``'s arguments give."""
    append_dim: str | None = None
    """The dimension along which the values go after those that the group has."""

    def __fspath__(self) -> str:
        return self.path


@dataclass(frozen=True, eq=False)
class Variable:
    """An output with its labels, checked and with nothing left out."""

    name: str
    shape: Shape
    dtype: np.dtype
    dims: tuple[str, ...]
    attributes: Attributes
    coordinates: Mapping[str, StoredCoordinate]
    group_attributes: Attributes

    @classmethod
    def of(
        cls, labels: Labels | None, name: str | None, shape: Shape, dtype: np.dtype
    ) -> Variable:
        labels = labels or Labels()
        name = name or labels.name or "result"
        unnamed = (f"{name}_{axis}" for axis in range(len(shape)))
        dims = tuple(unnamed if labels.dims is None else labels.dims)
        coordinates = {
            key: _checked(key, each) for key, each in labels.coordinates.items()
        }
        _check_names(name, dims, shape)
        attributes = dict(labels.attributes)
        # Readers take any other array for data, unless it is named like its dimension.
        listed = [
            key
            for key, each in coordinates.items()
            if each.dims != (key,) and set(each.dims) <= set(dims)
        ]
        if listed:
            attributes.setdefault("coordinates", " ".join(listed))
        variable = cls(
            name, shape, dtype, dims, attributes, coordinates, labels.group_attributes
        )
        Shared.of([variable])
        return variable

    def identity(self) -> str:
        coordinates = {key: x.identity() for key, x in self.coordinates.items()}
        mappings = (plain(self.attributes), plain(self.group_attributes), coordinates)
        labels = digest(self.dims, [sorted(x.items()) for x in mappings])
        return f"{self.name} {self.shape} {self.dtype} labelled {labels}"


@dataclass(frozen=True, eq=False)
class Shared:
    """What the variables of one file or group have in common."""

    lengths: dict[str, int]
    coordinates: dict[str, StoredCoordinate]
    attributes: dict[str, Any]

    @classmethod
    def of(cls, variables: Sequence[Variable]) -> Shared:
        shared = cls({}, {}, {})
        for variable in variables:
            shared.add_lengths(variable.name, variable.dims, variable.shape)
            shared.attributes.update(variable.group_attributes)
            for name, each in variable.coordinates.items():
                shared.add_lengths(name, each.dims, each.values.shape)
                first = shared.coordinates.setdefault(name, each)
                if first is not each and first.identity() != each.identity():
                    raise BadFileError(
                        f"two variables differ in their coordinate {name}"
                    )
        names = [*shared.coordinates, *(variable.name for variable in variables)]
        if twice := [name for name in names if names.count(name) > 1]:
            raise BadFileError(f"two arrays of one file or group are named {twice[0]}")
        return shared

    def add_lengths(self, name: str, dims: Sequence[str], shape: Shape) -> None:
        for dim, length in zip(dims, shape, strict=True):
            if self.lengths.setdefault(dim, length) != length:
                raise BadFileError(
                    f"the dimension {dim} has length {length} in {name}, but "
                    f"{self.lengths[dim]} in another array of the same file or group"
                )


def plain(attributes: Attributes) -> dict[str, Any]:
    """Replace NumPy's numbers and arrays by Python's numbers and lists."""
    return {key: _plain(key, value) for key, value in attributes.items()}


def _plain(key: str, value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(key, item) for item in value]
    if isinstance(value, Mapping):
        return plain(value)
    if value is None or isinstance(value, str | int | float):
        return value
    raise BadDtypeError(
        f"the attribute {key} is a {type(value).__name__}, which cannot be stored"
    )


def _checked(name: str, coordinate: StoredCoordinate) -> StoredCoordinate:
    values, dims = np.asarray(coordinate.values), tuple(coordinate.dims)
    _check_names(name, dims, values.shape)
    if values.dtype.kind in "OUT" and all(isinstance(x, str) for x in values.flat):
        values = values.astype(object)
    elif values.dtype.kind not in "biuf":
        raise TypeError(
            f"the coordinate {name} has dtype {values.dtype}, but only real numbers "
            "and strings can be stored"
        )
    return replace(coordinate, dims=dims, values=values)


def _check_names(name: str, dims: tuple[str, ...], shape: Shape) -> None:
    if len(dims) != len(shape):
        raise BadFileError(f"{name} has shape {shape}, but the dimensions {dims}")
    for each in (name, *dims):
        # Each becomes the name of a folder, or of an object in HDF5.
        fits = isinstance(each, str) and each and not set(each) & set("/\\")
        if fits and printable(each) != each:
            raise BadFileError(
                f"{each!r} cannot name a variable or a dimension: it holds control "
                "characters, or bytes that are not UTF-8"
            )
        if not fits or each[0] == "." or each.endswith((".partial", "zarr.json")):
            raise BadFileError(f"{each!r} cannot name a variable or a dimension")
