"""A worker process of one thread that joins its scheduler at a moment's notice.

Starting Python takes longer than the first tenth of a benchmark's job, so the process
does its imports first, and then waits for a line on its standard input.
"""

from __future__ import annotations

import asyncio
import importlib
import logging
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from distributed import Worker


@contextmanager
def standby_worker(address: str, limit: str) -> Iterator[subprocess.Popen[str]]:
    """Start a process that waits for ``join``, and kill it when the block is left."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", __name__, address, limit, folder]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=Path(__file__).parents[1], **pipes) as child:
            try:
                child.stdout.readline()
                yield child
            finally:
                child.kill()


def join(process: subprocess.Popen[str]) -> None:
    print(file=process.stdin, flush=True)


async def _serve(address: str, limit: str, folder: str) -> None:
    async with Worker(
        address,
        nthreads=1,
        memory_limit=limit,
        local_directory=folder,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
    ) as worker:
        await worker.finished()


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for module in "contractile", "zarr", "llvmlite.binding":
        with suppress(ImportError):
            importlib.import_module(module)
    print("ready", flush=True)
    if sys.stdin.readline():
        asyncio.run(_serve(*sys.argv[1:]))
