"""A bar on a terminal or in a notebook, plain lines in a log, and a summary."""

from __future__ import annotations

import sys
import time
from contextlib import suppress

from tqdm import tqdm

from contractile.driver.forecast import Outlook
from contractile.partition import amount

BAR_SECONDS = 0.5
LOG_SECONDS = 60.0
_QUIET_SECONDS = 2.0
_WIDTH, _BAR_WIDTH = 79, 12


class Progress:
    """Shows a running job on standard error; unless ``forced``, only a long one.

    Times are in seconds since the job began.
    """

    def __init__(self, *, forced: bool) -> None:
        self._forced, self._shown = forced, False
        self._bar = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._pause = BAR_SECONDS if self._bar else LOG_SECONDS
        self.due = self._pause if forced else max(self._pause, _QUIET_SECONDS)
        """When it next has something to show."""

    def show(self, now: float, outlook: Outlook) -> None:
        if now < self.due:
            return
        self._shown, self.due = True, now + self._pause
        if self._bar:
            filled = "#" * int(outlook.share * _BAR_WIDTH)
            line = f"[{filled:{_BAR_WIDTH}}] {_words(outlook)}"
            _write(f"\r{line:{_WIDTH}.{_WIDTH}}")
        else:
            _write(f"contractile: {time.strftime('%H:%M:%S')} {_words(outlook)}\n")

    @property
    def has_summary(self) -> bool:
        return self._shown or self._forced

    def clear(self) -> None:
        if self._shown and self._bar:
            _write(f"\r{'':{_WIDTH}}\r")

    def summarise(self, seconds: float, flops: float, peak: int) -> None:
        rate = amount(flops / seconds, "FLOP/s")
        memory = f", peak memory {max(0.1, peak / 1e6):,.1f} MB per process"
        took = f"{seconds:.3g} s" if seconds < 100 else tqdm.format_interval(seconds)
        _write(f"contractile: done in {took}, {rate}{memory}\n")


def _words(outlook: Outlook) -> str:
    parts = [
        f"{int(100 * outlook.share)}%",
        f"stage {outlook.stage + 1} of {outlook.stages}",
    ]
    if outlook.bytes_to_read:
        read, whole = amount(outlook.bytes_read, "B"), outlook.bytes_to_read
        parts.append(f"{read} of {amount(whole, 'B')} read")
    parts.append(f"{tqdm.format_interval(round(outlook.seconds_left))} left")
    return ", ".join(parts)


def _write(text: str) -> None:
    with suppress(OSError):  # A log that has gone must not cost the job its result.
        print(text, end="", file=sys.stderr, flush=True)
