"""Facts that only a worker knows about itself, queried once for each worker."""

from __future__ import annotations

import asyncio
import threading
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from contractile.extras import can_compile
from contractile.scheduler_config import machine
from contractile.scheduler_config.thresholds import Thresholds
from contractile.system import processor

if TYPE_CHECKING:
    from distributed import Client

_PATIENCE_SECONDS = 10
_AT_ONCE = 32  # Each question holds a connection to the scheduler.


@dataclass(frozen=True)
class Traits:
    """A worker's settings, its memory and processor, and whether it compiles."""

    thresholds: Thresholds
    host_memory: int
    avx512: bool
    compiles: bool = True


# By address and folder: a new worker may take an old one's port, but not its folder.
_Questions = dict[tuple[str, str], Future[Traits | None]]
_ASKED: WeakKeyDictionary[Client, _Questions] = WeakKeyDictionary()
_LOCK = threading.Lock()


def traits_of(client: Client, workers: dict[str, Any]) -> list[Traits]:
    """Return the traits of the workers that ``scheduler_info`` lists, in its order.

    Each worker is queried separately, so that an unreachable one does not hide the
    others' answers. Only the first call waits for a worker. Until it answers, it has
    the `assumed` traits.
    """
    keys = [(address, x["local_directory"]) for address, x in workers.items()]
    turns = asyncio.Semaphore(_AT_ONCE)
    with _LOCK:
        before = _ASKED.get(client, {})
        asked = {key: before.get(key) or _ask(client, key[0], turns) for key in keys}
        _ASKED[client] = asked
    wait([asked[key] for key in keys if key not in before], _PATIENCE_SECONDS)
    return [_answer(question) or assumed() for question in asked.values()]


def assumed() -> Traits:
    """Guess the traits of a worker that has not answered, from this process's."""
    return Traits(Thresholds.configured(), machine.memory_limit(), avx512=False)


def _ask(
    client: Client, address: str, turns: asyncio.Semaphore
) -> Future[Traits | None]:
    async def question() -> Traits | None:
        async with turns:
            try:
                # On its own loop, a client's methods are coroutines.
                answers = await client.run(_own_traits, workers=[address])
            except Exception:  # The job's tasks will report the worker's fault.
                return None
        traits: Traits = answers[address]
        return traits

    assert client.loop is not None
    loop = client.loop.asyncio_loop  # type: ignore[attr-defined]
    return asyncio.run_coroutine_threadsafe(question(), loop)


def _answer(question: Future[Traits | None]) -> Traits | None:
    return question.result() if question.done() and not question.cancelled() else None


def _own_traits(dask_worker: Any) -> Traits:
    manager = dask_worker.memory_manager
    thresholds = Thresholds(
        manager.memory_target_fraction,
        manager.memory_spill_fraction,
        manager.memory_pause_fraction,
        # It is a nanny that kills, and a worker has its nanny's configuration.
        bool(dask_worker.nanny) and Thresholds.configured().terminate,
    )
    return Traits(
        thresholds, machine.memory_limit(), processor.has_avx512(), can_compile()
    )
