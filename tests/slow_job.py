"""The command, on a plan of many slow panels, noting each that it computes."""

import os
import signal
import sys
import time
from unittest import mock

import dask
from forcing import planning_with

from contractile.cli import main
from contractile.kernels import SliceLoop


def lengths_of(tile, panel):
    def lengths(sizes):
        return [tuple(-(-n // parts) for n in sizes) for parts in (tile, panel, panel)]

    return lengths


def noting(run, log, pause):
    def noted(self, fetches, box, out, *, add):
        run(self, fetches, box, out, add=add)
        os.write(log, f"{box}\n".encode())
        time.sleep(pause)

    return noted


if __name__ == "__main__":
    # A shell's background job, as the tests may be, inherits that Ctrl-C is ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    log, tile, panel, pause, interval, *arguments = sys.argv[1:]
    file = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    with (
        planning_with(lengths_of(int(tile), int(panel))),
        mock.patch.object(SliceLoop, "run", noting(SliceLoop.run, file, float(pause))),
        dask.config.set({"contractile.checkpoint-interval": float(interval)}),
    ):
        sys.exit(main(arguments))
