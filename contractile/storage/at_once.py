"""Puts one question to many sources, without waiting for each remote one in turn."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from contractile.storage.base import Source
from contractile.storage.places import Remote, memo

T = TypeVar("T")

_THREADS = 32


def for_each(question: Callable[[Source], T], sources: Iterable[Source]) -> list[T]:
    """Return the answer for each source, or raise the error of the first that fails."""

    def ask(source: Source) -> T:
        with memo.remembering():
            return question(source)

    sources = list(sources)
    remote = [
        x for x in sources if isinstance(x.place, Remote) and x.place.is_concurrent
    ]
    if len(remote) < 2:
        return list(map(ask if remote else question, sources))
    pool = ThreadPoolExecutor(_THREADS, "contractile-checks")
    try:
        asked = {id(x): pool.submit(memo.carried().run, ask, x) for x in remote}
        return [
            asked[id(x)].result() if id(x) in asked else question(x) for x in sources
        ]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
