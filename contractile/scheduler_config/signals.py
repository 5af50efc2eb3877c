"""Signals as an exception, so that a job ends in good order."""

from __future__ import annotations

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SIGNALS = ("SIGINT", "SIGTERM", "SIGUSR1")


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Raise KeyboardInterrupt on the first signal, and after that only on Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    stop = _Stop()
    with _handled_by(stop.on_signal):
        sys.unraisablehook = stop.on_dropped
        try:
            yield
        finally:
            sys.unraisablehook = stop.earlier_hook
            for sender in stop.senders:  # Unhandled, its signal would end the process.
                sender.join()


class _Stop:
    """Python drops the exception of a signal that comes while a finalizer runs. Such a
    signal is sent again."""

    def __init__(self) -> None:
        self.earlier_hook = sys.unraisablehook
        self.senders: list[threading.Thread] = []
        self._received: int | None = None
        self._in_hook = False

    def on_signal(self, number: int, _: object) -> None:
        if self._received is None or number == signal.SIGINT:
            self._received = number
            raise KeyboardInterrupt(
                "the job has stopped; store it with resume=True to continue"
            )

    def on_dropped(self, dropped: sys.UnraisableHookArgs) -> None:
        if self._received is None or dropped.exc_type is not KeyboardInterrupt:
            self.earlier_hook(dropped)
            return
        self._in_hook = True
        self.senders.append(threading.Thread(target=self._send, args=[self._received]))
        self.senders[-1].start()
        self._received, self._in_hook = None, False

    def _send(self, number: int) -> None:
        while self._in_hook:  # The exception would be dropped there too.
            time.sleep(0.001)
        signal.pthread_kill(threading.main_thread().ident or 0, number)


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
