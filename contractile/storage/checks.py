"""The refusals and error messages that all formats share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import numpy as np

_LISTED = 30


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


class ContainerError(BadFileError):
    """A file holds arrays by name, and none of them was named."""

    def __init__(
        self, message: str, container: str = "", paths: tuple[str, ...] = ()
    ) -> None:
        super().__init__(message)
        self.container = container
        self.paths = paths
        """What opens each of its arrays."""


class BadDtypeError(Refusal, TypeError):
    """A file holds something other than numbers."""


def numeric(dtype: np.dtype, name: str) -> np.dtype:
    """``dtype`` in native byte order, if it is one that can be contracted."""
    if dtype.kind in "biufc":
        return np.dtype(dtype.str).newbyteorder("=")
    kinds = {"O": "Python objects", "V": "structured records"}
    kinds |= dict.fromkeys("SUT", "strings") | dict.fromkeys("mM", "dates or times")
    what = kinds.get(dtype.kind, "no numbers")
    if dtype.metadata and "vlen" in dtype.metadata:  # as h5py marks them
        what = "strings" if dtype.metadata["vlen"] in (str, bytes) else "ragged arrays"
    elif dtype.kind == "V" and dtype.names is None:
        what = "opaque bytes"
    raise not_numbers(name, f"{what} (dtype {dtype})")


def not_numbers(name: str, what: str) -> BadDtypeError:
    return BadDtypeError(
        f"{name} holds {what}; only booleans, integers, floats and complex numbers "
        "are supported"
    )


def truncated(name: str, size: int, needed: int) -> BadFileError:
    return BadFileError(
        f"{name} is truncated: it has {size} bytes, but its array needs {needed}"
    )


def changed(name: str) -> BadFileError:
    return BadFileError(
        f"{name} has changed since it was opened and no longer holds an array of the "
        "same shape, dtype, layout and packing: open it again"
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
    paths = tuple(f"{container}{separator}{each}" for each in names)
    message = (
        f"{container} {problem}; it holds: {listing}. Name one, as in '{paths[0]}'"
    )
    return BadFileError(message) if name else ContainerError(message, container, paths)


def needless_name(file: str, name: str) -> BadFileError:
    return BadFileError(f"{file} holds one array, without a name: drop ':{name}'")


def pickled(file: str) -> BadFileError:
    return BadFileError(
        f"{file} is a pickle, such as a PyTorch checkpoint, and loading one can run "
        "any code: save its arrays as safetensors or .npy"
    )
