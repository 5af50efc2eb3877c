"""Signals as an exception, so that a job ends in good order."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SIGNALS = ("SIGINT", "SIGTERM", "SIGUSR1")


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Raise KeyboardInterrupt on the first signal, and after that only on Ctrl-C."""
    stopping = False

    def stop(number: int, _: object) -> None:
        nonlocal stopping
        if not stopping or number == signal.SIGINT:
            stopping = True
            raise KeyboardInterrupt(
                "the job has stopped; store it with resume=True to continue"
            )

    with _handled_by(stop):
        yield


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Defer signals during a short step that an exception would leave half done."""
    received: list[int] = []
    with _handled_by(lambda number, _: received.append(number)):
        yield
    if received:
        signal.raise_signal(received[0])


@contextmanager
def _handled_by(handler: Callable[[int, object], None]) -> Iterator[None]:
    before = {}
    if threading.current_thread() is threading.main_thread():
        for number in (getattr(signal, x) for x in _SIGNALS if hasattr(signal, x)):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                before[number] = signal.signal(number, handler)
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)
