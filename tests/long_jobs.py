"""Run one job whose first panels would take many seconds, and say when it has begun."""

import os
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import dask
import numpy as np
from forcing import planning_with

import contractile as ct
from contractile.kernels import SliceLoop


def announce_kernels(folder):
    run = SliceLoop.run

    def announced(*arguments, **keywords):
        Path(folder, "begun").touch()
        run(*arguments, **keywords)

    SliceLoop.run = announced


def vector(length):
    return ct.asarray(np.random.default_rng(0).uniform(0, 1e9, length))


def sines():
    x = vector(200_000)
    return np.sin(x[:, None] * x).sum()


def largest():
    x = vector(2_000_000)
    return (x[:, None] * x).max()


def product(dtype, side):
    a = ct.asarray(np.ones((side, side), dtype))
    return (a @ ct.asarray(np.ones((side, side), dtype))).max()


def one_slice(sizes):
    return (tuple(sizes),) * 3


def many_slices(sizes):
    return tuple(sizes), tuple(sizes), (200,) * len(sizes)


# Each has its program, and perhaps the lengths of its tiles, panels and slices.
JOBS = {
    "sines": (sines, None),
    "one loop": (largest, one_slice),
    "a tape": (largest, many_slices),
    "BLAS": (lambda: product("c16", 5000), one_slice),
    "no BLAS": (lambda: product("g", 2000), one_slice),
}

if __name__ == "__main__":
    # A shell's background job, as the tests may be, inherits that Ctrl-C is ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    (program, lengths), options = JOBS[sys.argv[1]], sys.argv[2:]
    with ExitStack() as stack:
        settings = {"contractile.compiled": "numpy" not in options}
        stack.enter_context(dask.config.set(settings))
        if lengths is not None:
            stack.enter_context(planning_with(lengths))
        if "workers" in options:
            client = stack.enter_context(ct.cluster(workers=1, threads=2))
            client.run(announce_kernels, os.getcwd())
        announce_kernels(os.getcwd())
        try:
            if "store" in options:
                ct.store(program(), "out.npy", memory="4GB")
            else:
                ct.compute(program(), memory="4GB")
        except KeyboardInterrupt:
            Path("stopped").touch()
