"""Many objects on their way to a store at once, within a limit on their bytes."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait

from contractile.storage.places.ranges import MOST_REQUESTS
from contractile.storage.places.remote import Remote


def upload(objects: Iterable[tuple[Remote, bytes]], room: int) -> None:
    """Write objects, making each while about ``room`` bytes of others are under way.

    Nothing is still under way when this returns or raises.
    """
    sent: dict[Future[None], int] = {}

    def await_any() -> None:
        for future in wait(sent, return_when=FIRST_COMPLETED).done:
            del sent[future]
            future.result()

    try:
        for place, data in objects:
            if not place.is_concurrent:
                place.write(data)
                continue
            sent[place.send(data)] = len(data)
            del data
            while sent and (sum(sent.values()) >= room or len(sent) >= MOST_REQUESTS):
                await_any()
        while sent:
            await_any()
    finally:
        wait(sent)
