"""The refusals and error messages that all formats share."""

from __future__ import annotations

import base64
import contextlib
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

_LISTED = 30
_NEUTRAL = {
    "scale_factor": 1.0,
    "add_offset": 0.0,
    "_FillValue": np.nan,
    "missing_value": np.nan,
}


@contextlib.contextmanager
def explained(action: str) -> Iterator[None]:
    """Report what a file system, codec or client library raises as one OSError."""
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except OSError as error:
        if error.errno is not None:
            raise OSError(error.errno, f"cannot {action}: {error.strerror}") from error
        if str(error).startswith("cannot "):
            raise
        kind = type(error) if type(error).__module__ == "builtins" else OSError
        raise kind(f"cannot {action}: {error}") from error
    except Exception as error:
        if isinstance(error, Refusal):
            raise
        raise OSError(f"cannot {action}: {type(error).__name__}: {error}") from error


class Refusal(Exception):
    """An error of ours, whose message needs no more context."""


class BadFileError(Refusal, ValueError):
    """A file does not hold the array that was asked for."""


class BadDtypeError(Refusal, TypeError):
    """A file holds something other than numbers."""


def numeric(dtype: np.dtype, name: str) -> np.dtype:
    """``dtype`` in native byte order, if it is one that can be contracted."""
    if dtype.kind in "biufc":
        return np.dtype(dtype.str).newbyteorder("=")
    kinds = {"O": "Python objects", "V": "structured records"}
    kinds |= dict.fromkeys("SUT", "strings") | dict.fromkeys("mM", "dates or times")
    raise BadDtypeError(
        f"{name} holds {kinds.get(dtype.kind, 'no numbers')} (dtype {dtype}); only "
        "booleans, integers, floats and complex numbers are supported"
    )


def truncated(name: str, size: int, needed: int) -> BadFileError:
    return BadFileError(
        f"{name} is truncated: it has {size} bytes, but its array needs {needed}"
    )


def changed(name: str) -> BadFileError:
    return BadFileError(
        f"{name} has changed since it was opened and no longer holds an array of the "
        "same shape, dtype and layout: open it again"
    )


def unnamed(
    container: str, name: str | None, arrays: Iterable[str], separator: str = ":"
) -> BadFileError:
    """The error for a container opened without the name of one of its arrays."""
    names = sorted(arrays)
    if not names:
        return BadFileError(f"{container} holds no arrays")
    listing = ", ".join(names[:_LISTED])
    if len(names) > _LISTED:
        listing += f" and {len(names) - _LISTED} more"
    problem = f"has no array {name!r}" if name else "is a container of arrays"
    return BadFileError(
        f"{container} {problem}; it holds: {listing}. Name one, as in "
        f"'{container}{separator}{names[0]}'"
    )


def needless_name(file: str, name: str) -> BadFileError:
    return BadFileError(f"{file} holds one array, without a name: drop ':{name}'")


def refuse_packed(attributes: Mapping[str, Any], name: str) -> None:
    """Raise if the stored numbers are codes for other values, or for none."""
    found = [
        key
        for key, neutral in _NEUTRAL.items()
        if key in attributes and not _equals(attributes[key], neutral)
    ]
    if "_Unsigned" in attributes:
        found.append("_Unsigned")
    if found:
        raise BadFileError(
            f"{name} has packed or missing values ({', '.join(found)}), so its raw "
            "numbers would give a wrong result. Let xarray decode them: pass "
            "xarray.open_dataset(path, chunks={})[name].data, or use "
            "contractile.xarray"
        )


def _equals(value: Any, neutral: float) -> bool:
    try:
        numbers = np.asarray(_decoded(value), dtype=complex).real
    except (ValueError, TypeError):
        return False
    return np.array_equal(numbers, np.full(numbers.shape, neutral), equal_nan=True)


def _decoded(value: Any) -> Any:
    """In Zarr 3, xarray writes a float as the base64 text of its eight bytes."""
    if isinstance(value, list):
        return [_decoded(item) for item in value]
    if isinstance(value, str) and len(value) == 12 and value.endswith("="):
        return struct.unpack("<d", base64.b64decode(value).ljust(8)[:8])[0]
    return value
