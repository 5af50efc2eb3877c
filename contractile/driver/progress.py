"""A bar on a terminal or in a notebook, plain lines in a log, and a summary."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import TracebackType

from tqdm import tqdm

from contractile.driver.watching import Report
from contractile.partition import amount

BAR_SECONDS = 0.5
LOG_SECONDS = 60.0
_QUIET_SECONDS = 2.0

Poll = Callable[[], Mapping[str, Report]]


class Progress:
    """Shows a running job on standard error; unless ``forced``, only a long one."""

    def __init__(
        self, poll: Poll, total: float, before: float, *, forced: bool
    ) -> None:
        self._poll, self._total, self._before = poll, max(total, 1), before
        self._forced = forced
        self._bar = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._shown = False
        # Kept for each worker, so that one that has left still counts.
        self._reports: dict[str, Report] = {}
        self._ended = threading.Event()
        self._began = time.monotonic()

    def __enter__(self) -> None:
        threading.Thread(
            target=self._show, name="contractile-progress", daemon=True
        ).start()

    def __exit__(
        self, kind: type | None, error: object, traceback: TracebackType | None
    ) -> None:
        self._ended.set()
        seconds = time.monotonic() - self._began
        if self._shown and self._bar:
            _write(f"\r{'':79}\r")
        if kind is None and (self._shown or self._forced):
            self._reports.update(self._poll())
            rate = amount((self._total - self._before) / seconds, "FLOP/s")
            peak = max((report.peak for report in self._reports.values()), default=0)
            memory = f", peak memory {max(0.1, peak / 1e6):,.1f} MB per process"
            took = (
                f"{seconds:.3g} s" if seconds < 100 else tqdm.format_interval(seconds)
            )
            _write(f"contractile: done in {took}, {rate}{memory}\n")

    def _show(self) -> None:
        pause = BAR_SECONDS if self._bar else LOG_SECONDS
        waiting = pause if self._forced else max(pause, _QUIET_SECONDS)
        while not self._ended.wait(waiting):
            self._reports.update(self._poll())
            if not self._ended.is_set():
                self._shown, waiting = True, pause
                _write(self._line())

    def _line(self) -> str:
        done = sum(report.flops for report in self._reports.values())
        words = "{percentage:.0f}%, {rate_noinv_fmt}, {remaining} left"
        meter = tqdm.format_meter(
            min(self._before + done, self._total),
            self._total,
            time.monotonic() - self._began,
            unit="FLOP",
            unit_scale=True,
            initial=self._before,
            ascii=" #",
            bar_format=f"[{{bar:24}}] {words}"
            if self._bar
            else f"contractile: {words}",
        )
        return f"\r{meter:79}" if self._bar else f"{meter}\n"


def _write(text: str) -> None:
    with suppress(OSError):  # A log that has gone must not cost the job its result.
        print(text, end="", file=sys.stderr, flush=True)
