"""Lets a job's reads stop it, once two workers are at work on it."""

import os
import signal
import time

import numpy as np


class ReadLog:
    """Notes which process reads how many rows. It is made in the driver."""

    def __init__(self, folder):
        self.path, self._signalled = folder / "reads", folder / "signalled"
        self._driver = os.getpid()

    def note(self, rows):
        with self.path.open("a") as file:
            file.write(f"{os.getpid()} {rows}\n")

    @property
    def rows(self):
        return self._entries()[:, 1].sum()

    @property
    def workers(self):
        return {*self._entries()[:, 0]} - {self._driver}

    def stop_driver(self):
        """Send SIGTERM, once. Wait for a second worker first, which may start late."""
        try:
            self._signalled.touch(exist_ok=False)
        except FileExistsError:
            return
        deadline = time.monotonic() + 30
        while len(self.workers) < 2 and time.monotonic() < deadline:
            time.sleep(0.01)
        os.kill(self._driver, signal.SIGTERM)

    def _entries(self):
        return np.loadtxt(self.path, int, ndmin=2)
