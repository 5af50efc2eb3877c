"""Signals as an exception, so that a job ends in good order."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = ("SIGINT", "SIGTERM", "SIGUSR1")


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """The first signal stops the job. After it, only another Ctrl-C is heeded."""
    stopping = False

    def stop(number: int, _: object) -> None:
        nonlocal stopping
        if not stopping or number == signal.SIGINT:
            stopping = True
            raise KeyboardInterrupt(
                "the job has stopped; store it with resume=True to continue"
            )

    before = {}
    if threading.current_thread() is threading.main_thread():
        for number in (getattr(signal, x) for x in _SIGNALS if hasattr(signal, x)):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                before[number] = signal.signal(number, stop)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
