"""Variables in MATLAB files of version 7.3, which are HDF5 with reversed axes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from contractile.contraction import Region, Shape
from contractile.extras import require
from contractile.storage import checks
from contractile.storage.base import Address, slices
from contractile.storage.decoding import text
from contractile.storage.formats.hdf5.datasets import reading
from contractile.storage.formats.hdf5.library_source import LibrarySource
from contractile.storage.regions import batches, within

_CLASSES = {"double": "f8", "single": "f4", "logical": "?"} | {
    name: name for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")
}
_SPARSE_STEP = 2**16


def dtype_of_class(name: str | None, is_complex: bool, label: str) -> np.dtype:
    if name not in _CLASSES:
        raise checks.not_numbers(label, f"a MATLAB {name or 'object'}")
    dtype = np.dtype(_CLASSES[name])
    if not is_complex:
        return dtype
    return np.dtype("c8" if name == "single" else "c16")


class Matlab73Source(LibrarySource):
    """A dense or sparse variable, or a field of a struct, as MATLAB shows it."""

    def __init__(self, address: Address) -> None:
        require("h5py", "matlab")
        self._address, self.place = address, address.place
        self.portable = address.place.portable
        with self._variable() as node:
            super().__init__(str(address), *_describe(node, str(address)))
            chunks, filtered = None, True
            if _is_sparse(node):
                self.encoding = "compressed columns"
                chunks = (max(1, self.shape[0]), 1)
            elif 0 not in self.shape:
                chunks = node.chunks and node.chunks[::-1]
                filtered = node.id.get_create_plist().get_nfilters() > 0
        self.stored_in(chunks, filtered)
        self.order = self.order[::-1]

    def read(self, region: Region, out: np.ndarray) -> None:
        with self._variable() as node:
            self._verify(node)
            if not out.size:
                return
            if _is_sparse(node):
                return _read_sparse(node, region, out)
            for part in self.parts(region):
                out[within(part, region)] = _numbers(node[slices(part)[::-1]]).T

    def parts(self, region: Region) -> Iterator[Region]:
        """Cut a region into batches in the file's order: the first axis is fastest."""
        turned = batches(region[::-1], self.chunks[::-1], self._batch)
        return (part[::-1] for part in turned)

    def check(self) -> None:
        with self._variable() as node:
            self._verify(node)

    def _verify(self, node: Any) -> None:
        if _describe(node, self.label) != (self.shape, self.dtype):
            raise checks.changed(self.label)

    @contextlib.contextmanager
    def _variable(self) -> Iterator[Any]:
        address = self._address
        with reading(address) as file:
            node = file.get(address.name or "/")
            if node is None or _is_struct(node):
                raise checks.unnamed(str(address.place), address.name, _names(file))
            yield node


def _class_of(node: Any) -> str | None:
    return text(node.attrs.get("MATLAB_class"))


def _is_sparse(node: Any) -> bool:
    return "MATLAB_sparse" in node.attrs


def _is_struct(node: Any) -> bool:
    is_group = isinstance(node, require("h5py", "matlab").Group)
    return is_group and _class_of(node) in ("struct", None) and not _is_sparse(node)


def _names(group: Any) -> Iterator[str]:
    for name, node in group.items():
        if node is not None and not name.startswith("#"):  # MATLAB's own bookkeeping
            yield from _names(node) if _is_struct(node) else [node.name.lstrip("/")]


def _describe(node: Any, label: str) -> tuple[Shape, np.dtype]:
    values = node.get("data") if _is_sparse(node) else node
    stored = getattr(values, "dtype", np.dtype("f8"))
    is_complex = stored.kind == "c" or stored.names == ("real", "imag")
    if (name := _class_of(node)) is None and not is_complex:
        dtype = checks.numeric(stored, label)  # Another program has added it.
    else:
        dtype = dtype_of_class(name or "double", is_complex, label)
    if _is_sparse(node):
        return (int(node.attrs["MATLAB_sparse"]), len(node["jc"]) - 1), dtype
    if node.attrs.get("MATLAB_empty", 0):  # The dataset holds the shape instead.
        return tuple(node[...].ravel().tolist()), dtype
    return node.shape[::-1], dtype


def _numbers(values: Any) -> np.ndarray:
    values = np.asarray(values)
    if values.dtype.names is None:
        return values
    numbers = values["real"].astype(
        np.result_type(values["real"], values["imag"], "c8")
    )
    numbers.imag = values["imag"]
    return numbers


def _read_sparse(node: Any, region: Region, out: np.ndarray) -> None:
    """Read a sparse matrix, with its columns' starts in ``jc`` and rows in ``ir``."""
    (top, bottom), (left, right) = region
    out[...] = 0
    for first in range(left, right, _SPARSE_STEP):
        starts = node["jc"][first : min(first + _SPARSE_STEP, right) + 1].astype("i8")
        for at in range(starts[0], starts[-1], _SPARSE_STEP):
            stop = min(at + _SPARSE_STEP, starts[-1])
            rows = node["ir"][at:stop].astype("i8")
            columns = np.searchsorted(starts, np.arange(at, stop), "right") - 1
            wanted = (top <= rows) & (rows < bottom)
            values = _numbers(node["data"][at:stop])[wanted]
            out[rows[wanted] - top, columns[wanted] + first - left] = values
