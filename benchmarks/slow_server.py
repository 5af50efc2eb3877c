"""A web server on loopback that is as slow to answer as an object store.

It runs in a process of its own, so that it does not take the clients' GIL.
"""

from __future__ import annotations

import asyncio
import itertools
import multiprocessing
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

LATENCY = 0.06
FAILS_EVERY = 40
NARROW_RATE = 50e6


@contextmanager
def serving(folder: Path) -> Iterator[str]:
    """Yield the server's URL. It has the folder's files beneath ``/steady``, and again
    beneath ``/flaky``, where some requests get the status 503, and beneath ``/narrow``,
    where all answers share ``NARROW_RATE`` bytes a second."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        context = multiprocessing.get_context("spawn")
        process = context.Process(target=_serve, args=(listener, folder), daemon=True)
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.terminate()
            process.join()


def _serve(listener: socket.socket, folder: Path) -> None:
    from aiohttp import web

    files = {str(x.relative_to(folder)): x for x in folder.rglob("*") if x.is_file()}
    numbers, free_at = itertools.count(1), 0.0

    async def take_turn(nbytes: int) -> None:
        nonlocal free_at
        free_at = max(free_at, now := time.monotonic()) + nbytes / NARROW_RATE
        await asyncio.sleep(free_at - now)

    async def respond(request: Any) -> Any:
        await asyncio.sleep(LATENCY)
        if request.match_info["mode"] == "flaky" and not next(numbers) % FAILS_EVERY:
            return web.Response(status=503)
        file = files.get(request.match_info["name"])
        if file and request.match_info["mode"] == "narrow" and request.method == "GET":
            await take_turn(len(range(file.stat().st_size)[request.http_range]))
        return web.FileResponse(file) if file else web.Response(status=404)

    server = web.Application()
    server.add_routes([web.get("/{mode}/{name:.*}", respond)])
    web.run_app(server, sock=listener, backlog=1024, print=None, access_log=None)
