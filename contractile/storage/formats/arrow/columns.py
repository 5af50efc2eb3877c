"""Which columns of a table form an array, and their values as NumPy's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from contractile.extras import require
from contractile.storage.base import Address
from contractile.storage.checks import BadFileError, listed, not_numbers, unnamed


def pyarrow(module: str = "") -> Any:
    return require(f"pyarrow.{module}".rstrip("."), "parquet")


@dataclass(frozen=True)
class Selection:
    """One column of lists, or any number of columns of numbers."""

    names: tuple[str, ...]
    has_lists: bool = False
    is_vector: bool = False
    skipped: tuple[str, ...] = ()
    """The columns that were left out of a table whose address named none."""


def select(schema: Any, address: Address) -> Selection:
    """Choose the columns that an address names, or else the table's numbers."""
    file, name = str(address.place), address.name
    types = {field.name: _plain(field.type) for field in schema}
    if repeated := [x for x, count in Counter(schema.names).items() if count > 1]:
        raise BadFileError(f"{file} has several columns named {listed(repeated)}")
    lists = [x for x, kind in types.items() if _is_list(kind) and _has_numbers(kind)]
    index = (schema.pandas_metadata or {}).get("index_columns", ())
    numeric = [x for x, kind in types.items() if _dtype(kind) and x not in index]
    if not name:
        if lists or not numeric:
            raise unnamed(file, None, lists)
        skipped = tuple(sorted(types.keys() - set(numeric)))
        return Selection(tuple(numeric), skipped=skipped)
    if name in lists:
        return Selection((name,), has_lists=True)
    names = (name,) if name in types else tuple(name.split(","))
    for each in names:
        if each not in types:
            raise unnamed(file, each, lists + numeric)
        if not _dtype(types[each]):
            raise not_numbers(f"{file}:{each}", f"values of the type {types[each]}")
    if len(set(names)) < len(names):
        raise BadFileError(f"{address} names a column twice")
    return Selection(names, is_vector=name in types)


def stored_dtype(kind: Any) -> np.dtype:
    """Return the dtype of a column's numbers, or of those in its lists."""
    kind = _plain(kind)
    return np.dtype(_dtype(kind.value_type if _is_list(kind) else kind))


def fixed_width(kind: Any) -> int | None:
    return getattr(_plain(kind), "list_size", None)


def first_width(lists: Any) -> int | None:
    """Return the length of the first list that is not null."""
    lengths = _storage(lists).value_lengths().drop_null()
    return lengths[0].as_py() if len(lengths) else None


def has_nulls(column: Any) -> bool:
    column = _storage(column)
    column.validate(full=True)
    inner = _is_list(column.type) and column.flatten().null_count
    return bool(column.null_count or inner)


def numbers(column: Any, dtype: np.dtype) -> np.ndarray:
    """Convert a column of numbers. Its nulls become NaN."""
    column = _storage(column)
    if pyarrow().types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if column.null_count and dtype.kind != "f":
        raise ValueError("it has nulls, although its statistics say that it has none")
    if pyarrow().types.is_decimal(column.type):  # A direct cast rounds twice.
        column = column.cast("string")
    column = column.cast(pyarrow().from_numpy_dtype(dtype), safe=False)
    return np.asarray(column.to_numpy(zero_copy_only=False))


def matrix(lists: Any, width: int, dtype: np.dtype, label: str, row: int) -> np.ndarray:
    """Convert a column of lists, which begins at ``row``. A null list is all NaN."""
    lists = _storage(lists)
    lengths = lists.value_lengths().fill_null(width).to_numpy()
    if (lengths != width).any():
        at = int(np.argmax(lengths != width))
        raise BadFileError(
            f"{label} has ragged lists: row {row + at} has {lengths[at]} values, but "
            f"the first has {width}"
        )
    present = len(lists) - lists.null_count
    values = numbers(lists.flatten(), dtype).reshape(present, width)
    if not lists.null_count:
        return values
    rows = np.full((len(lists), width), dtype.type(np.nan))
    rows[lists.is_valid().to_numpy(zero_copy_only=False)] = values
    return rows


@cache
def load_conversions() -> None:
    """Have pyarrow import what converting needs, before a job's memory is counted."""
    matrix(pyarrow().array([[0.0], None]), 1, np.dtype(float), "", 0)


def common_dtype(dtypes: Sequence[np.dtype], with_nulls: Sequence[bool]) -> np.dtype:
    """Promote as NumPy does, after integers with nulls have become float64."""
    pairs = zip(dtypes, with_nulls, strict=True)
    return np.result_type(*{np.dtype(float) if nulls else x for x, nulls in pairs})


def _plain(kind: Any) -> Any:
    return getattr(kind, "storage_type", kind)


def _storage(column: Any) -> Any:
    return getattr(column, "storage", column)


def _is_list(kind: Any) -> bool:
    types = pyarrow().types
    tests = types.is_list, types.is_large_list, types.is_fixed_size_list
    return any(test(kind) for test in tests)


def _has_numbers(lists: Any) -> bool:
    return bool(_dtype(lists.value_type))


def _dtype(kind: Any) -> str | None:
    types = pyarrow().types
    if types.is_dictionary(kind):
        return _dtype(kind.value_type)
    if types.is_decimal(kind) or types.is_null(kind):
        return "float64"
    if types.is_boolean(kind):
        return "bool"
    if types.is_floating(kind):
        return f"float{kind.bit_width}"
    return str(kind) if types.is_integer(kind) else None
