"""Abandoning a task's kernels promptly, however long they would take.

NumPy's kernels call ``check`` between pieces of work. Generated code polls a byte and
returns early, and its caller then calls ``check``, so its unfinished output is never
used. An interrupt cannot be taken back, except by ``deferred``.
"""

from __future__ import annotations

import threading
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class StoppingError(Exception):
    """A task has given up, because its job was asked to stop."""


class Interrupt:
    """A request to one task, which any thread may make."""

    def __init__(self) -> None:
        self._flag = array("b", [0])
        self._requested = self._deferred = False
        self._lock = threading.Lock()
        self.address = self._flag.buffer_info()[0]
        """The address of a byte that is 1 once the task's kernels must return."""

    def request(self) -> None:
        with self._lock:
            self._requested = True
            self._flag[0] = not self._deferred

    def check(self) -> None:
        if self._flag[0]:
            raise StoppingError

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Let the kernels in this block finish. A request takes effect after it."""
        with self._lock:
            self._deferred, self._flag[0] = True, False
        try:
            yield
        finally:
            with self._lock:
                self._deferred, self._flag[0] = False, self._requested

    @contextmanager
    def through(self, flag: array[int]) -> Iterator[None]:
        """Pass requests through another byte in this block.

        Command buffers that serve several tasks have that byte's address in them.
        """
        own = self._flag
        self._move_to(flag)
        try:
            yield
        finally:
            self._move_to(own)

    def _move_to(self, flag: array[int]) -> None:
        with self._lock:
            flag[0] = self._flag[0]
            self._flag, self.address = flag, flag.buffer_info()[0]

    @contextmanager
    def heeded(self) -> Iterator[None]:
        """Make this the interrupt that kernels heed, in the current context."""
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)


_NEVER_REQUESTED = Interrupt()
_CURRENT = ContextVar("interrupt", default=_NEVER_REQUESTED)


def current() -> Interrupt:
    return _CURRENT.get()


def check() -> None:
    """Raise StoppingError if the task that runs this code has been interrupted."""
    _CURRENT.get().check()
