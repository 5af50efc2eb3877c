"""Counting what a long read from remote storage has delivered so far."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_COUNTER: ContextVar[Callable[[int], None] | None] = ContextVar("counter", default=None)


@contextmanager
def counted_by(counter: Callable[[int], None]) -> Iterator[None]:
    """Tell ``counter`` the bytes of values that the reads in this block deliver."""
    token = _COUNTER.set(counter)
    try:
        yield
    finally:
        _COUNTER.reset(token)


def note(nbytes: int) -> None:
    """Say that the present read has put so many more bytes into its array."""
    if (counter := _COUNTER.get()) is not None:
        counter(nbytes)
