"""Stack inspection, to point warnings at user code and to tell who is calling."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import FrameType

_LIBRARIES = ("contractile", "dask", "opt_einsum", "xarray")


def callers_level() -> int:
    """Find the ``stacklevel`` of the first frame that is the user's own code."""
    frames = enumerate(_frames(), 1)
    return next((n for n, frame in frames if _package(frame) not in _LIBRARIES), 1)


def callers_line() -> str:
    """Give the file and the line of the user's own code that is running."""
    for frame in _frames():
        if _package(frame) not in _LIBRARIES:
            return f"{frame.f_code.co_filename}, line {frame.f_lineno}"
    return "an unknown line"


def calling_module() -> str:
    """Give the name of the module whose code called into contractile."""
    frame = inspect.currentframe()
    while frame is not None and _package(frame) == "contractile":
        frame = frame.f_back
    return "" if frame is None else _module(frame)


def _frames() -> Iterator[FrameType]:
    """Go up the stack, from the first frame outside this module."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals is not globals():
            yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _package(frame: FrameType) -> str:
    return _module(frame).partition(".")[0]
