"""The refusals and error messages that all formats share."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator
from http.client import responses
from typing import Any

import numpy as np

from contractile.storage.urls import redacted


@contextlib.contextmanager
def explained(action: str) -> Iterator[None]:
    """Report what a file system, codec or client library raises as one OSError.

    The message has no secret of a URL, and a cause that may show one is dropped.
    """
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        reported = _reported(error, action)
        if not any(map(_may_show_a_secret, _chain(error))):
            if reported is error:
                raise
            raise reported from error
        try:
            raise reported from None
        finally:  # Python sets the context even so, and Dask would send and log it.
            reported.__context__ = None


def _reported(error: Exception, action: str) -> Exception:
    """Return the error itself if it is one of ours, or else one that explains it."""
    is_ours = isinstance(error, OSError) and str(error).startswith("cannot ")
    if is_ours or isinstance(error, Refusal):
        return error
    # fsspec reports any status as a missing file, with the real answer as the cause.
    if answer := next(filter(_is_http_answer, _chain(error)), None):
        return status_error(answer.status, action)  # type: ignore[attr-defined]
    statuses = _s3_statuses(error)
    if status := next((x for x in statuses if x != 404), None):
        reported = status_error(status, action)
        return type(reported)(f"{reported} ({redacted(str(error))})")
    if not isinstance(error, OSError):
        message = redacted(str(error))
        return OSError(f"cannot {action}: {type(error).__name__}: {message}")
    answered = " (the server answered 404)" if statuses else ""
    if error.errno is not None:
        message = redacted(str(error.strerror))
        return OSError(error.errno, f"cannot {action}: {message}{answered}")
    kind = type(error) if type(error).__module__ == "builtins" else OSError
    return kind(f"cannot {action}: {redacted(str(error))}{answered}")


def _s3_statuses(error: Exception) -> list[int]:
    """List the HTTP statuses that s3fs leaves out of its message, from its causes."""
    kind = getattr(sys.modules.get("botocore.exceptions"), "ClientError", ())
    answers: list[Any] = [x for x in _chain(error) if isinstance(x, kind)]
    facts = (x.response.get("ResponseMetadata", {}) for x in answers)
    return [status for x in facts if (status := x.get("HTTPStatusCode"))]


def _chain(error: BaseException | None) -> list[BaseException]:
    """List an error and all that led to it."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def _is_http_answer(error: BaseException) -> bool:
    kind = getattr(sys.modules.get("aiohttp"), "ClientResponseError", ())
    return isinstance(error, kind) and getattr(error, "status", 0) >= 300


def _may_show_a_secret(error: BaseException) -> bool:
    """Tell whether it shows a URL's secret, or holds a request that has one."""
    library = type(error).__module__.partition(".")[0]
    return library == "aiohttp" or redacted(str(error)) != str(error)


def status_error(status: int, action: str) -> OSError:
    """Make the error for an HTTP status."""
    answer = f"the server answered {status} {responses.get(status, '')}".rstrip()
    if status == 404:
        return FileNotFoundError(f"cannot {action}: no such file ({answer})")
    kind = PermissionError if status in (401, 403) else OSError
    return kind(f"cannot {action}: {answer}")


class Refusal(Exception):
    """An error of ours, whose message needs no more context."""


class BadFileError(Refusal, ValueError):
    """A file does not hold the array that was asked for."""


class ContainerError(BadFileError):
    """A file holds arrays by name, and none of them was named."""

    def __init__(self, message: str, names: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.names = names
        """The names of all its arrays."""


class BadDtypeError(Refusal, TypeError):
    """A file holds something other than numbers."""


def numeric(dtype: np.dtype, name: str) -> np.dtype:
    """Return ``dtype`` in native byte order, or raise if it is not one of numbers."""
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


def listed(names: Iterable[str], most: int = 5) -> str:
    """Join the first few names for a message.

    >>> listed("abcdefg")
    'a, b, c, d, e and 2 more'
    """
    names = sorted(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def unnamed(
    container: str, name: str | None, arrays: Iterable[str], separator: str = ":"
) -> BadFileError:
    """Make the error that lists a file's arrays, when ``name`` is none of them."""
    names = sorted(arrays)
    if not names:
        return BadFileError(f"{container} holds no arrays")
    listing = listed(names, most=30)
    problem = f"has no array {name!r}" if name else "is a container of arrays"
    example = f"{container}{separator}{names[0]}"
    message = f"{container} {problem}; it holds: {listing}. Name one, as in '{example}'"
    return BadFileError(message) if name else ContainerError(message, tuple(names))


def other_names(ours: Iterable[str], first: Iterable[str]) -> str | None:
    """Describe the first column whose name is not that in the first file, if any."""
    for number, (name, expected) in enumerate(zip(ours, first, strict=False), 1):
        if name != expected:
            return f"its column {number} is {name!r}, not {expected!r}"
    return None


def needless_name(file: str, name: str) -> BadFileError:
    return BadFileError(f"{file} holds one array, without a name: drop ':{name}'")


def pickled(file: str) -> BadFileError:
    return BadFileError(
        f"{file} is a pickle, such as a PyTorch checkpoint, and loading one can run "
        "any code: save its arrays as safetensors or .npy"
    )
