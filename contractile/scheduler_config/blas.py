"""BLAS on one thread while tasks run."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy  # noqa: F401  (threadpoolctl finds only libraries that are loaded)
from threadpoolctl import LibController, OpenBLASController, get_cached_controller

Settings = list[tuple[LibController, int]]


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Keep BLAS on one thread while any thread is inside; restore it afterwards.

    Re-entrant and thread-safe. Every task enters it for itself, because some
    libraries keep a setting for each calling thread.
    """
    per_thread = _PROCESS_LIMIT.acquire()
    try:
        before = _limit(per_thread)
        try:
            yield
        finally:
            _restore(before)
    finally:
        _PROCESS_LIMIT.release()


def blas_threads() -> int:
    """Return the most threads that any loaded BLAS library would now use."""
    libraries = get_cached_controller().lib_controllers
    counts = (x.get_num_threads() or 1 for x in libraries if x.user_api == "blas")
    return max(counts, default=1)


@contextmanager
def blas_of_one_caller(threads: int) -> Iterator[None]:
    """Let one caller at a time use threaded BLAS, if it has at most ``threads``.

    Any other caller gets one thread, as tasks do, since threaded BLAS has given wrong
    products when it was called from several threads at once.
    """
    if blas_threads() <= threads and _THREADED_CALLER.acquire(blocking=False):
        try:
            yield
        finally:
            _THREADED_CALLER.release()
    else:
        with single_threaded_blas():
            yield


class _ProcessLimit:
    """Limits process-wide libraries from the first holder's entry to the last exit."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._before: Settings = []
        self._per_thread: list[LibController] = []

    def acquire(self) -> list[LibController]:
        """Return the libraries that the calling thread must still limit itself."""
        with self._lock:
            if not self._holders:
                found = get_cached_controller().lib_controllers
                blas = [library for library in found if library.user_api == "blas"]
                self._per_thread = [lib for lib in blas if _is_per_thread(lib)]
                self._before = _limit([lib for lib in blas if not _is_per_thread(lib)])
            self._holders += 1
            return self._per_thread

    def release(self) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                _restore(self._before)


_PROCESS_LIMIT = _ProcessLimit()
_THREADED_CALLER = threading.Lock()


def _is_per_thread(library: LibController) -> bool:
    return library.internal_api == "mkl" or (
        library.internal_api == "openblas" and library.threading_layer == "openmp"
    )


def _limit(libraries: list[LibController]) -> Settings:
    """Put the libraries on one thread and return the settings that this changed."""
    current = ((library, library.get_num_threads()) for library in libraries)
    before = [(library, count) for library, count in current if count not in (None, 1)]
    for library, _ in before:
        _set_threads(library, 1)
    return before


def _restore(before: Settings) -> None:
    for library, count in before:
        _set_threads(library, count)


def _set_threads(library: LibController, count: int) -> None:
    # threadpoolctl lets the first thread that sets OpenBLAS own it, and silently
    # ignores all others. The first task in and the last task out are different
    # threads, so ownership is taken for this one call and not kept.
    OpenBLASController.clear_controlling_thread(force=True)
    library.set_num_threads(count)
    OpenBLASController.clear_controlling_thread()
